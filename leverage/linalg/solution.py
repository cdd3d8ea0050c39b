"""A solved ridge problem that knows its own error, and can refine it.

Rounding is modelled as a leftover gradient: θ solves the normal equations up to two kinds of noise,

    column noise   u · (scale ∘ ξ)     from sums over rows, and from the factorisation
    target noise   v · H₀^½ ξ          from residuals; it acts like an error in y

with ξ standard normal and u, v a number for each output. A few draws of each ξ, the probes, are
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
MAX_DEFECT = 1e-4
"""The relative error of a factor up to which refinement is sure to converge."""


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
    probes: Array  # (p, 2 · PROBES)
    noise: Array  # (2, c): u and v
    gram: Gram | None = None
    orthogonal: bool = False  # `factor` is straight from QR, so it never squared the condition
    space: RowSpace | None = None  # set where `factor` leaves out a null space
    floor: float = 0.0  # a relative error that the probes do not see

    @classmethod
    def start(
        cls, problem: Problem, solver: str, theta: Array, factor: Factor, scale: Array
    ) -> "Solution":
        """Straight from a factorisation. Its error is unknown until it is `refined`."""
        column = factor.whiten(gaussian(PROBES, len(scale)) * scale).T
        probes = factor.unwhiten(np.concatenate([column, gaussian(len(column), PROBES)], axis=1))
        unit, noise = rounding(problem.rows.shape[0]), np.full((2, theta.shape[1]), np.inf)
        return cls(problem, solver, theta, factor, scale, unit, probes, noise)

    @cached_property
    def error(self) -> float:
        """The estimated relative error of the worst output's coefficients.

        It is the largest of three views: the coefficients as they are, the coefficients times
        their columns' norms, and the intercept.
        """
        frame, c = self.problem.frame, self.theta.shape[1]
        both = np.concatenate([self.theta, self.probes], axis=1)
        sizes = np.zeros((3, both.shape[1]))
        if frame.lead:
            sizes[2] = both[0] if frame.x_shift is None else both[0] - frame.x_shift @ both[1:]
            sizes[2, :c] += frame.y_shift
        both = np.abs(both.T, order="C")
        sizes[0] = both[:, frame.lead :].max(axis=1)
        sizes[1] = (both * self.scale).max(axis=1)
        sizes[2] = np.abs(sizes[2])
        sizes[2, :c] += sizes[0, :c]
        return EPS + self.floor + ratio(self.spread(sizes[:, c:]), sizes[:, :c])

    def spread(self, probed: Array) -> Array:
        """The errors (k, c) of k linear functions of θ, from their values on the probes."""
        typical = np.abs(probed).reshape(-1, 2, PROBES).sum(axis=2) * (2 / PROBES)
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

    @cached_property
    def plain_gram(self) -> Gram | None:
        """The Gram matrix without sample weights (statement 18); None where none is stored."""
        if self.gram is None or not self.problem.rows.weighted:
            return self.gram
        gram = self.problem.moments(weighted=False)[0]
        return Gram(gram, np.sqrt(gram.diagonal()), rounding(self.problem.rows.shape[0]))

    def moved(self, step: Array, noise: Array) -> "Solution":
        """After a correction that was solved for with this factor."""
        noise[0] += self.unit * norms(self.scale[:, None] * step)
        return replace(self, theta=self.theta + step, noise=noise)

    def refined(self, goal: float = TOLERANCE) -> "Solution":
        """Correct θ from the rows: one plain pass, then passes in extra precision if it helps."""
        problem, solution, previous = self.problem, self, np.inf
        for index in range(self.orthogonal, 12):  # a plain pass cannot improve on QR
            gain = compensated.GAIN if index else 1.0
            measure = problem.precise_descent if index else problem.descent
            descent, residual = measure(solution.theta)
            step = self.factor.solve(descent)
            size = norms(self.scale[:, None] * solution.theta)
            change = ratio(norms(self.scale[:, None] * step), size)
            # Row errors average out, by less than √n where a few rows carry a direction.
            target = (gain * size + residual) / problem.rows.shape[0] ** 0.25
            solution = solution.moved(step, EPS * np.array([gain * residual, target]))
            if solution.error - self.floor <= goal or (index > 1 and change > previous / 2):
                break
            previous = change if index else np.inf
        return solution

    def residual(self, block: Block, goal: float) -> tuple[Array, float]:
        """Output minus target for some rows, and its relative error; a pass if `goal` needs one."""
        rows = self.problem.frame.design(block.x)
        targets = block.y - self.problem.frame.y_shift
        residual = rows @ self.theta - targets
        own = 2 * EPS * (np.sqrt((rows * rows) @ self.theta**2) + np.abs(targets))
        error = ratio(norms(self.spread(rows @ self.probes) + own), norms(residual))
        if error <= goal:
            return residual, error
        # The correction is too small for θ to hold, but not for the residual.
        step = self.factor.solve(self.problem.precise_descent(self.theta)[0])
        residual = rows @ step - self.problem.precise_residual(block, self.theta)[0]
        return residual, EPS + min(1.0, error * max(self.defect, compensated.GAIN))
