"""A solved ridge problem that knows its own error, and can refine it.

Rounding is modelled as noise, of which θ carries up to three kinds:

    column noise   u · H⁻¹ (scale ∘ ξ)    from sums over rows, and from the factorisation
    target noise   v · H^−½ ξ             from residuals; it acts like an error in y
    null noise     w · N (scale ∘ ξ)      in a null space N, where no gradient shows it

with ξ standard normal and u, v, w a number for each output. A few draws of each ξ, the probes, are
solved for beside θ and go through every deletion with it. They so grow by exactly the factor by
which θ's own error grows, whatever the cause: leverage near 1, a huge row or target, a column
that empties, ill conditioning, or a long chain.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from leverage.linalg import compensated
from leverage.linalg.arrays import EPS, Array, gaussian, norms, rounding
from leverage.linalg.factors import Factor
from leverage.linalg.gram import Gram
from leverage.linalg.problem import Block, Problem
from leverage.linalg.subspace import RowSpace

PROBES = 4
TOLERANCE = 2e-12
"""The estimated relative error up to which a fast route is trusted; the promise is 1e-11."""
UNREAD = 5e-12
"""The same for a model without its rows, which has no slower route."""
MAX_DEFECT = 1e-4
"""The relative error of a factor up to which refinement is sure to converge."""
HOPELESS = 1e-2
"""And that from which it may do harm."""


def ratio(error: Array, size: Array) -> float:
    """The largest error / size, where 0 / 0 is 0 and anything unknown is infinite."""
    worst = float((error / (size + 1e-300)).max())
    return worst if worst >= 0 else np.inf


@dataclass(frozen=True, eq=False)
class Solution:
    """The minimiser of a problem, with the factor of its curvature H = AᵀSA + penalty."""

    problem: Problem
    solver: str
    theta: Array  # (p, c)
    factor: Factor
    scale: Array  # (p,) the column norms when the rows were last read
    unit: float  # the relative rounding error of the sums in `factor`
    probes: Array  # (p, kinds · PROBES)
    noise: Array  # (kinds, c): u, v and, with a `space`, w
    gram: Gram | None = None
    orthogonal: bool = False  # `factor` is straight from QR, so it never squared the condition
    space: RowSpace | None = None  # set where `factor` leaves out a null space
    plain: Gram | None = None  # `plain_gram`, where the rows are not there to give it

    @classmethod
    def start(
        cls, problem: Problem, solver: str, theta: Array, factor: Factor, scale: Array
    ) -> "Solution":
        """Straight from a factorisation. Its error is unknown until it is `refined`."""
        column = factor.whiten(gaussian(PROBES, len(scale)) * scale).T
        probes = factor.unwhiten(np.concatenate([column, gaussian(len(column), PROBES)], axis=1))
        probes[scale == 0] = 0.0  # no rounding reaches an empty column
        unit, noise = rounding(problem.rows.shape[0]), np.full((2, theta.shape[1]), np.inf)
        return cls(problem, solver, theta, factor, scale, unit, probes, noise)

    def within(self, space: RowSpace) -> "Solution":
        """As the solution of least norm, for a factor that keeps to this row space."""
        null = space.null_step((gaussian(PROBES, len(space.scale)) * space.scale).T)
        probes, noise = np.hstack([self.probes, null]), np.vstack([self.noise, self.noise[0]])
        return replace(self, space=space, probes=probes, noise=noise)

    def _white_coef(self, theta: Array) -> Array:
        coef = theta.T.copy()
        coef[:, : self.problem.frame.lead] = 0.0
        return self.factor.whiten(coef).T

    def leak(self, theta: Array) -> Array:
        """The null noise of coefficients Xᵀa in a computed row space, which is about ε‖a‖."""
        return np.asarray(EPS * np.hypot.reduce(self._white_coef(theta), axis=0, initial=0.0))

    @cached_property
    def error(self) -> float:
        """The estimated relative error of the worst output's coefficients.

        It is the largest of three views: the coefficients as they are, the coefficients times
        their columns' norms, and the intercept.
        """
        frame, c = self.problem.frame, self.theta.shape[1]
        both = np.empty((c + self.probes.shape[1], len(self.theta)))
        both[:c], both[c:] = self.theta.T, self.probes.T
        sizes = np.zeros((3, len(both)))
        if frame.lead:
            sizes[2] = both[:, 0] - (0 if frame.x_shift is None else both[:, 1:] @ frame.x_shift)
            sizes[2, :c] += frame.y_shift
        sizes[0] = np.abs(both, out=both)[:, frame.lead :].max(axis=1)
        sizes[1] = np.multiply(both, self.scale, out=both).max(axis=1)
        sizes[2] = np.abs(sizes[2])
        sizes[2, :c] += sizes[0, :c]
        errors = self.spread(sizes[:, c:])
        errors[2] += frame.lead * EPS * np.abs(self.theta[0])  # it may cancel against y_shift
        return EPS + ratio(errors, sizes[:, :c])

    def spread(self, probed: Array) -> Array:
        """The errors (k, c) of k linear functions of θ, from their values on the probes."""
        typical = np.abs(probed).reshape(len(probed), -1, PROBES).sum(axis=2) * (2 / PROBES)
        return np.asarray(typical @ self.noise)

    @cached_property
    def defect(self) -> float:
        """The estimated ‖I − WᵀHW‖: how wrong the factor is, relative to H."""
        drawn = gaussian(PROBES, len(self.scale)) * self.scale
        return self._factor_error(abs(np.vdot(drawn, self.probes[:, :PROBES].T)) / PROBES)

    def _factor_error(self, condition: float) -> float:
        error = self.unit * (condition**0.5 if self.orthogonal else condition)
        return float(error) if error >= 0 else np.inf

    def leverage_error(self, rows: Array, white: Array) -> float:
        """The estimated relative error of the worst xH⁻¹xᵀ, given design rows and whitened rows."""
        probed = rows @ self.probes[:, :PROBES]
        return EPS + 2 * self._factor_error(ratio(norms(probed.T), norms(white.T)) ** 2 / PROBES)

    def mode_error(self, white: Array) -> float:
        """The same along one whitened unit vector, from a solve; the probes can be unlucky."""
        step = self.factor.unwhiten(white[:, None])[:, 0]
        return 2 * self._factor_error(float(norms(self.scale * step)) ** 2)

    @cached_property
    def plain_gram(self) -> Gram | None:
        """The Gram matrix without sample weights (statement 18); None where none is stored."""
        if self.gram is None or not self.problem.rows.weighted:
            return self.gram
        if self.plain is not None:
            return self.plain
        gram = self.problem.moments(weighted=False)[0]
        return Gram(gram, np.sqrt(gram.diagonal()), rounding(self.problem.rows.shape[0]))

    def corrected(self, tail: Array | None) -> tuple["Solution", Array]:
        """One correction from the rows: the new solution, and the tail that its θ cannot hold.

        Given the tail of this θ it works in extra precision. Without a tail, a huge row would turn
        the rounding of θ into a gradient that drowns the rest.
        """
        if tail is None:
            return self.stepped(*self.problem.descent(self.theta), tail)
        return self.stepped(*self.problem.precise_descent(self.theta, tail), tail)

    def stepped(
        self, descent: Array, residual: Array, tail: Array | None, summed: Array | None = None
    ) -> tuple["Solution", Array]:
        """`corrected`, given what its pass finds. Its sums round like a residual of `summed`."""
        problem, gain = self.problem, 1.0 if tail is None else compensated.GAIN
        step = self.factor.solve(descent)
        size, moved = (norms(self.scale[:, None] * a) for a in (self.theta, step))
        # Row errors average out, by less than √n where a few rows carry a direction.
        target = EPS * (gain * size + residual) / problem.rows.shape[0] ** 0.25
        if self.orthogonal:
            target, moved = target + self.unit * moved, np.abs((step * descent).sum(axis=0)) ** 0.5
        noise = [EPS * (gain * residual if summed is None else summed) + self.unit * moved, target]
        if self.space is not None and tail is not None:
            dual = problem.outputs(self.factor.unwhiten(self._white_coef(self.theta)))
            weights = problem.rows.targets()[1]
            dual = dual if weights is None else weights[:, None] * dual
            apart = self.space.centre(problem.precise_dual(self.theta, dual, tail)[0].T).T
            left = np.concatenate([step[: problem.frame.lead], apart + step[problem.frame.lead :]])
            noise.append(self.leak(left) + gain * self.leak(self.theta))
            step = step + self.space.null_step(apart)
        elif self.space is not None:
            noise.append(self.noise[2] + self.leak(step))
        theta, tail = compensated.two_sum(self.theta, step if tail is None else step + tail)
        return replace(self, theta=theta, noise=np.array(noise)), tail

    def refined(self, goal: float = TOLERANCE, plain: bool = True) -> "Solution":
        """Correct θ from the rows: one plain pass, then passes in extra precision if it helps."""
        solution, previous, tail = self, np.inf, np.zeros_like(self.theta)
        for index in range(self.orthogonal or not plain, 12):  # a plain pass cannot improve on QR
            solution, tail = solution.corrected(tail if index else None)
            if solution.error <= goal or not solution.error < previous / 2:
                break
            previous = solution.error if index else np.inf
        return solution

    @np.errstate(all="ignore")
    def residual(self, block: Block, goal: float) -> tuple[Array, float]:
        """Output minus target for some rows, and its relative error; a pass if `goal` needs one."""
        rows = self.problem.frame.design(block.x)
        targets = block.y - self.problem.frame.y_shift
        residual = rows @ self.theta - targets
        own = 2 * EPS * (np.sqrt((rows * rows) @ self.theta**2) + np.abs(targets))
        error = ratio(norms(self.spread(rows @ self.probes) + own), norms(residual))
        goal = goal if self.problem.rows.readable else max(goal, 200 * UNREAD)
        if error <= goal or self.defect > HOPELESS:
            return residual, min(error, 1.0)
        better, tail = self, np.zeros_like(self.theta)
        for _ in range(3):
            better, tail = better.corrected(tail)
            residual = -self.problem.precise_residual(block, better.theta, tail)[0]
            lost = better.spread(rows @ better.probes) + compensated.GAIN * own
            if ratio(norms(lost), norms(residual)) <= goal:
                break
        # What is left of an exact fit is rounding alone.
        plain = norms(own) + EPS * norms(self.scale[:, None] * self.theta)
        residual[:, norms(residual) <= np.minimum(4 * norms(lost), plain)] = 0.0
        return residual, EPS + min(1.0, ratio(norms(lost), norms(residual)))
