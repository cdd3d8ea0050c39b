"""Every group left out of a logistic model by one Newton step (statements 23 and 26).

With Z the whitened Jacobian of a group, R = √w SᵀZ and b = Zᵀwδ, the whitened step is
(I − RᵀR)⁻¹b = b + Rᵀ(I − RRᵀ)⁻¹Rb. Neither form inverts B, which is singular for softmax.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from leverage.analysis.held_out.base import BLOCK, Route
from leverage.analysis.held_out.batch import Batch, Layout, Stack
from leverage.analysis.held_out.span import Span
from leverage.data.groups import Groups
from leverage.linalg.arrays import Array, check_size, norms
from leverage.linalg.factors import Factor, Triangular, cholesky, triangle
from leverage.linalg.problem import Frame
from leverage.linalg.spectrum import Spectrum
from leverage.linalg.stacks import inflate, outer
from leverage.models.linearised import Batches, Linearised
from leverage.models.logistic import Logistic

SLACK = 1e-8
"""The share of the curvature that must remain without a group for a step to be taken."""


def _factor(at: Linearised) -> Factor:
    """Of the Hessian: by Cholesky, or by QR where that would leave under half of the digits."""
    theta, size = at.theta, at.theta.size
    units = np.eye(size).reshape(size, *theta.shape)
    penalty = np.array([at.model._penalise(unit).ravel() for unit in units])
    matrix = at.gauss_newton() + penalty
    with suppress(np.linalg.LinAlgError):
        factor = cholesky(matrix)
        if (factor.upper.diagonal() ** 2 > SLACK * matrix.diagonal()).all():
            return factor
    values, basis = Spectrum.of_matrix(penalty)
    upper = (basis * np.sqrt(values)).T
    for root in at.roots():
        upper = triangle(np.concatenate([upper, root]))
    return Triangular.of(upper)


class OneStep(Route):
    """One Newton step for each group, and a refit for the chosen ones and where no step exists.

    Attributes:
        narrow: The model in which the steps are taken: itself, or if it is wide, in its `span`.
        at: That model on its rows.
    """

    def __init__(self, model: Logistic, groups: Groups, chosen: Array) -> None:
        super().__init__(model, groups)
        self.span = Span.of(model, self.weights)
        self.narrow = narrow = self.span.narrow() if self.span else model
        size = narrow._theta.size
        check_size((size, size), "The Hessian", "Use fewer features, or model.forget for few rows.")
        self.at = Linearised(Batches(narrow, narrow._rows), narrow._theta)
        self.factor = narrow._factored() or _factor(self.at)
        self.rank = self.factor.whiten(np.zeros((1, size))).shape[1]
        self.outputs = self.at.outputs.copy()
        self.hat, slack = np.empty((2, len(groups)))
        self.distance = np.empty((len(groups), 1))
        for batch in self._batches():
            steps, slack[batch.which], self.hat[batch.which], moved = self._steps(batch)
            self.distance[batch.which, 0] = norms(steps.T) ** 2
            if moved is None:
                moved = batch.joined(Stack.own, self._unwhitened(steps))
            self.outputs[batch.ranks] += moved
        for group in np.flatnonzero(chosen | (slack < SLACK) | self._sole).tolist():
            self._refit(group)

    @cached_property
    def _sole(self) -> Array:
        """(G,), whether a group holds every row of a class that has weight."""
        out, weighty = np.zeros(len(self.groups), dtype=bool), self.weights > 0
        for label in np.unique(self.targets[weighty]):
            holders = self.groups.codes[weighty & (self.targets[:, 0] == label)]
            out[holders[0]] |= (holders == holders[0]).all()
        return out

    def _batches(self) -> Iterator[Batch]:
        c = self.model._width
        height = max(4 * BLOCK // (self.rank * c), min(self.rank, 256) // c, 1)
        layout = Layout(Frame(self.model._lead), height, max(height, self.rank // c))
        for which, ranks in self.groups.batches(height):
            yield Batch(which, ranks, self.narrow._rows.stored, layout)

    @cached_property
    def _root(self) -> Array:
        """(p, c·r), the factor written out."""
        return self.factor.unwhiten(np.eye(self.rank)).reshape(len(self.narrow._theta), -1)

    def _white(self, stack: Stack) -> Array:
        """(k·m, c, r), the whitened Jacobian."""
        c = self.model._width
        if stack.thin:
            return stack.times(self._root).reshape(-1, c, self.rank)
        if c == 1:
            return self.factor.whiten(stack.dense)[:, None]
        return (stack.dense @ self._root).reshape(-1, c, self.rank)

    def _steps(self, batch: Batch) -> tuple[Array, Array, Array, Array | None]:
        """The whitened steps (k, r), slacks, hat values, and the outputs' moves if at hand."""
        model, (k, m) = self.model, batch.ranks.shape
        hat = force = np.zeros(())
        for stack in batch.stacks():
            rows, white = stack.ranks.ravel(), self._white(stack)
            weights, root = self.weights[rows, None], model._loss.root(self.at.outputs[rows], white)
            root = (np.sqrt(weights)[..., None] * root).reshape(k, -1, self.rank)
            white = white.reshape(k, -1, self.rank)
            force = force + white.mT @ (weights * self.at.delta[rows]).reshape(k, -1, 1)
            if m * model._width <= self.rank:
                hat = outer(root)
                inflated, slack = inflate(hat, root @ force)
                steps = force + root.mT @ inflated
                moved = (white @ steps).reshape(k, m, -1)
                return steps[..., 0], slack, np.einsum("kii->k", hat), moved
            hat = hat + root.mT @ root
        steps, slack = inflate(hat, force)
        return steps[..., 0], slack, np.einsum("kii->k", hat), None

    def _unwhitened(self, steps: Array) -> Array:
        return self.factor.unwhiten(steps.T).T.reshape(len(steps), *self.narrow._theta.shape)

    def _refit(self, group: int) -> None:
        model, ranks = self.model, self.groups.ranks(group)
        gone, rest, _ = self.rows.divide(self.groups.mask(group, self.rows))
        try:
            retrained = model._retrained(gone, rest)
        except ValueError:
            if not self._sole[group]:
                raise
            # The free intercept of the class that is gone runs to −∞ (statement 29).
            self.lost[group], self.outputs[ranks], self.distance[group] = True, np.nan, np.nan
            self.known[group] = np.full(model._theta.shape, np.nan)
            return
        assert retrained is not None
        self.known[group] = change = model._theta - retrained._theta
        self.outputs[ranks] = Linearised(Batches(model, gone), retrained._theta).outputs
        step = self._narrowed(change)
        self.distance[group] = np.vdot(step, self._curvature(step) + self.narrow._penalise(step))

    @cached_property
    def _curvature(self) -> Callable[[Array], Array]:
        return self.at.curvature()

    def _narrowed(self, theta: Array) -> Array:
        return self.span.project(theta) if self.span else theta

    def _changes(self) -> Iterator[tuple[Array, Array]]:
        for batch in self._batches():
            changes = -self._unwhitened(self._steps(batch)[0])
            if self.span:
                k, p, c = changes.shape
                changes = self.span.lift(changes.swapaxes(0, 1).reshape(p, -1))
                changes = changes.reshape(-1, k, c).swapaxes(0, 1)
            yield batch.which, changes

    def _along(self, direction: Array) -> Array:
        """A group's step is H⁻¹Jᵀw(δ + BΔz) over its rows, so one solve serves all groups."""
        at, right = self.at, self._narrowed(direction)
        moved = at.push(self.factor.solve(right.reshape(-1, 1)).reshape(right.shape))
        force = at.delta + at.loss.curvature(at.outputs)(self.outputs - at.outputs)
        return -self.groups.sums(self.weights * np.einsum("ic,ic->i", moved, force))

    def studentized(self) -> Array:
        """(n,), √(2wℓ + wδᵀΔz) for the move Δz of the row's own logits."""
        at = self.at
        gained = np.einsum("ic,ic->i", at.delta, self.outputs - at.outputs)
        size = np.sqrt(self.weights * np.maximum(2 * at.losses + gained, 0))
        return np.asarray(size * (2 * self.targets[:, 0] - 1) if self.model._flat else size)

    def variances(self) -> Array:
        p, c = self.narrow._theta.shape
        # Softmax does not see what all classes have in common, so that is taken out.
        centring = np.eye(c) - (c > 1) / c
        white = self.factor.whiten(np.kron(np.eye(p), centring)).reshape(p, c, -1)
        if not self.span:
            return np.asarray(np.einsum("pcr,pcr->pc", white, white))
        basis = self.span.lift(np.eye(p))
        outside = (1 - norms(basis.T) ** 2) * centring[0, 0] / self.model.alpha
        return np.array([norms((basis @ white[:, k]).T) ** 2 + outside for k in range(c)]).T
