"""Groups for which the shortcut loses digits, solved together by refinement on the other rows.

Such a group all but owns a few directions of θ. Their curvature without it is a small difference,
so it is measured on the other rows instead, and the shortcut serves only as a preconditioner.
Hat values sum to at most p, so there are O(p) such groups, and one pass serves many of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.linalg

from leverage.analysis.held_out.base import Refit
from leverage.analysis.held_out.batch import Batch, Stack
from leverage.analysis.held_out.inverse import Inverse
from leverage.analysis.held_out.masked import Masked
from leverage.analysis.held_out.primal import Primal
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.solution import TOLERANCE, ratio
from leverage.linalg.spectrum import Spectrum
from leverage.linalg.stacks import outer

WEAK = 1e-4
"""The share of a direction's curvature that must remain for a subtraction to give it."""
STEPS = 12


@dataclass
class Removal:
    """The curvature H_r without one group.

    Attributes:
        basis, gain: In whitened coordinates, I + basis · diag(gain) · basisᵀ inverts H_r on the
            directions that keep their curvature, and is zero on the weak ones.
        weak: (p, j), the weak directions V.
        inverse: (VᵀH_rV)⁻¹; None if no other row sees V, so that the penalty alone settles it.
    """

    group: int
    basis: Array
    gain: Array
    weak: Array
    inverse: Array | None = None

    @classmethod
    def of(cls, group: int, spectrum: Spectrum, weak_below: float, p: int) -> "Removal":
        """From the spectrum of the group's whitened rows."""
        values, basis = spectrum
        weak = 1 - values < weak_below
        gain = np.where(weak, -1.0, values / (1 - values))
        return cls(group, basis, gain, basis[:, weak] if weak.any() else np.empty((p, 0)))


def _spectra(inverse: Inverse, batch: Batch) -> list[Spectrum]:
    """Of each group's whitened rows, without the directions that it barely touches."""

    def white(stack: Stack) -> Array:
        return np.asarray(stack.root * inverse.white(stack))

    if batch.size > inverse.rank:
        spectra = map(Spectrum.of_matrix, *batch.total(lambda stack: (outer(white(stack).mT),)))
    else:
        spectra = map(Spectrum.of, white(*batch.stacks()))
    return [Spectrum(values[values > 1e-8], basis[:, values > 1e-8]) for values, basis in spectra]


class Refinement:
    """The refits of a few groups of a `Primal` route."""

    def __init__(self, route: Primal, removals: list[Removal]) -> None:
        self.route, self.problem, self.lead = route, route.problem, route.frame.lead
        self.scale = route.solution.scale[:, None]
        weak = [removal for removal in removals if removal.weak.size]
        self.removals = [removal for removal in removals if not removal.weak.size]
        if weak:
            self.removals += self._measured(weak)

    def _pass(self, removals: list[Removal], widths: Array) -> Masked:
        owners = np.repeat([removal.group for removal in removals], widths)
        return Masked(self.problem, self.route.groups.codes, owners)

    def _strong(self, removals: list[Removal], widths: Array, columns: Array) -> Array:
        """H_r⁻¹ columns, apart from the weak directions."""
        white = self.route.factor.whiten(columns.T).T
        for removal, part in zip(removals, _parts(white, widths), strict=True):
            part += removal.basis @ (removal.gain[:, None] * (removal.basis.T @ part))
        return self.route.factor.unwhiten(white)

    def _measured(self, removals: list[Removal]) -> list[Removal]:
        """Those whose weak directions have a curvature well above rounding, or none at all."""
        widths = np.array([removal.weak.shape[1] for removal in removals])
        rows = self._pass(removals, widths)
        weak = self.route.factor.unwhiten(np.hstack([removal.weak for removal in removals]))
        for _ in range(2):  # what rounding mixed in from the other directions would swamp it
            weak += self._strong(removals, widths, rows.descent(weak, None, False)[0])
        products = _parts(-rows.descent(weak, None, False)[0], widths)
        held, unseen = [], []
        for removal, part, product in zip(removals, _parts(weak, widths), products, strict=True):
            removal.weak, curvature = part, part.T @ product
            if not np.isfinite(curvature).all():
                continue
            noise = 1e5 * EPS * np.linalg.norm(self.scale * part)
            if np.linalg.eigvalsh(curvature)[0] > noise**2:
                removal.inverse = np.linalg.pinv(curvature, hermitian=True, rtol=0)
                held.append(removal)
            elif self._cleaned(removal):
                unseen.append(removal)
        if unseen:
            widths = np.array([removal.weak.shape[1] for removal in unseen])
            left = self._pass(unseen, widths).cancellation(np.hstack([r.weak for r in unseen]))
            cutoff = EPS * (2 + self.route.model.n**0.5)
            parts = _parts(left[None], widths)
            held += [r for r, part in zip(unseen, parts, strict=True) if part.max() <= cutoff]
        return held

    def _cleaned(self, removal: Removal) -> bool:
        """Give the weak directions exact zeros, and say whether they stay well apart.

        A column that only the group uses then meets zeros alone in the other rows, while one in
        which the group is merely huge does not.
        """
        scaled = self.scale * removal.weak
        _, upper, order = scipy.linalg.qr(scaled.T, mode="economic", pivoting=True)
        if not abs(upper[-1, len(upper) - 1]) > 1e-6 * abs(upper[0, 0]):
            return False
        mix = np.linalg.inv(scaled[order[: len(upper)]])
        removal.weak = (removal.weak @ mix) * (np.abs(scaled @ mix) > 1e-9)
        if (space := self.route.solution.space) is not None:
            removal.weak -= space.null_step(removal.weak[self.lead :])
        coef = removal.weak[self.lead :]
        return bool(norms(coef).all() and np.linalg.cond(coef / norms(coef)) < 1e3)

    def _step(self, removal: Removal, theta: Array, descent: Array, step: Array) -> None:
        """Add the move along the weak directions to `step`."""
        weak = removal.weak
        if (space := self.route.solution.space) is not None:
            # No gradient shows what the rounding of a large start left in the null space.
            step -= space.null_step((theta + step)[self.lead :])
        if removal.inverse is not None:
            step += weak @ (removal.inverse @ (weak.T @ descent))
        elif weak.size:  # least norm, whatever the penalty
            weak = weak / norms(weak[self.lead :])
            coef = weak[self.lead :]  # unlike a QR, the normal equations keep its zeros exact
            step -= weak @ np.linalg.solve(coef.T @ coef, coef.T @ (theta + step)[self.lead :])

    def _change(self, theta: Array, step: Array) -> float:
        """The relative size of a step, in the coefficients and in their columns' units."""
        views = ((self.lead, 1.0), (0, self.scale))
        return max(
            ratio(*(np.abs(units * a)[lead:].max(axis=0) for a in (step, theta)))
            for lead, units in views
        )

    def _blurred(self, removal: Removal, theta: Array, objective: Array) -> bool:
        """Whether plain rounding moves a weak direction. It repeats, so no step shows it."""
        if removal.inverse is None:
            return False
        noise = EPS * norms(self.scale * removal.weak)[:, None] * np.sqrt(np.abs(objective))
        return self._change(theta, np.abs(removal.weak @ removal.inverse) @ noise) > TOLERANCE

    def _converged(self) -> Iterator[tuple[Removal, Array, Array]]:
        """With θ and the objective: by plain passes while they help, then in extra precision."""
        start, waiting = self.route.solution.theta, self.removals
        c = start.shape[1]
        thetas = {removal.group: start.copy() for removal in waiting}
        for precise in (False, True):
            active, waiting, previous = waiting, [], dict.fromkeys(thetas, np.inf)
            for index in range(STEPS):
                if not active:
                    break
                widths, outputs = np.full(len(active), c), np.tile(np.arange(c), len(active))
                columns = np.hstack([thetas[removal.group] for removal in active])
                descents, objectives = self._pass(active, widths).descent(columns, outputs, precise)
                steps, going = self._strong(active, widths, descents), []
                each = (_parts(a, widths) for a in (descents, steps, objectives[None]))
                for removal, descent, step, objective in zip(active, *each, strict=True):
                    theta = thetas[removal.group]
                    if not np.isfinite(step).all():
                        continue
                    self._step(removal, theta, descent, step)
                    theta += step
                    size = float(np.abs(self.scale * step).max())
                    if not precise and self._blurred(removal, theta, objective):
                        waiting.append(removal)
                    elif self._change(theta, step) <= TOLERANCE:
                        least = objective[0] - np.einsum("pc,pc->c", descent, step)
                        yield removal, theta, least
                    elif index < 2 or size < previous[removal.group] / 8:
                        going.append(removal)
                    else:
                        waiting.append(removal)
                    previous[removal.group] = size
                active = going

    def _holds(self, group: int, theta: Array) -> bool:
        """The frame's origin can lie with the group, too far from the other rows to hold them."""
        origin = np.abs(theta[: self.lead]).sum(axis=0) + np.abs(self.route.frame.y_shift)
        return not (origin > 1e3 * self.route.rest.raw[group]).any()

    def refits(self) -> Iterator[tuple[int, Refit]]:
        """Those that converge."""
        done = {r.group: (r, theta, least) for r, theta, least in self._converged()}
        done = {group: found for group, found in done.items() if self._holds(group, found[1])}
        # For a single row, the image of its weak direction comes last.
        rowwise, groups = not self.route.groups.given, np.array(list(done), dtype=np.intp)
        columns = {
            group: np.column_stack([theta, removal.weak.sum(axis=1) * rowwise])
            for group, (removal, theta, _) in done.items()
        }
        images = np.empty((self.route.model.n, self.route.model._width + 1))
        for _, ranks, values in self.route.reader.each(partial(_images, columns), groups):
            images[ranks] = values
        for group, found in done.items():
            yield group, self._refit(*found, images[self.route.groups.ranks(group)])

    def _refit(self, removal: Removal, theta: Array, objective: Array, images: Array) -> Refit:
        route, frame, group = self.route, self.route.frame, removal.group
        unseen = removal.weak.size > 0 and removal.inverse is None
        slack = spent = np.nan
        if removal.weak.size and not route.groups.given:
            own = route.weights[group] * images[0, -1] ** 2
            penalty = float(self.problem.penalty @ removal.weak[:, 0] ** 2)
            rest = penalty if removal.inverse is None else 1 / removal.inverse.item()
            slack = rest / (rest + own)
            spent = slack + (1 - slack) * (1 - penalty / rest if rest else 0.0)
        outputs = images[:, : theta.shape[1]] + frame.y_shift
        change = frame.unshifted(route.solution.theta - theta)
        return Refit(change, outputs, objective, unseen and not self.problem.alpha, slack, spent)


def _images(columns: dict[int, Array], batch: Batch) -> Array:
    return batch.joined(Stack.own, np.array([columns[group] for group in batch.which.tolist()]))


def _parts(columns: Array, widths: Array) -> list[Array]:
    return np.hsplit(columns, np.cumsum(widths)[:-1])


def refined(route: Primal, groups: Array) -> Iterator[tuple[int, Refit]]:
    """The refits of as many of these groups as refinement can reach."""
    p, c = route.solution.theta.shape
    room = 2**21 + p * min(p, route.model.n)
    # A group with most of the rows may have set the frame and the numerical rank.
    groups = groups[2 * route.groups.sums(1.0 * (route.weights > 0))[groups] <= route.rows.weighty]
    # A row's statistics need 1 − h itself, so for rows it is measured much sooner.
    weak_below = WEAK if route.groups.given else 0.5
    held = np.cumsum(p * (np.minimum(route.groups.sizes[groups], p) + 2 * c))
    for some in np.split(groups, np.flatnonzero(np.diff(held // room)) + 1) if len(groups) else []:
        removals = [
            Removal.of(group, spectrum, weak_below, p)
            for which, _, spectra in route.reader.each(partial(_spectra, route.inverse), some)
            for group, spectrum in zip(which.tolist(), spectra, strict=True)
        ]
        yield from Refinement(route, removals).refits()
