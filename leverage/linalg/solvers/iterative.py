"""Conjugate gradients, for sparse X that is too long and too wide to factor cheaply.

The last gradient bounds the error of θ. It is taken in extra precision, so rounding hides none.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from leverage.linalg import implicit
from leverage.linalg.arrays import EPS, Array, fits, gaussian, norms, rounding
from leverage.linalg.compensated import GAIN, two_sum
from leverage.linalg.implicit import SOLVED, WIDTH, Implicit, Operator, stalled
from leverage.linalg.problem import Problem
from leverage.linalg.solution import PROBES, TOLERANCE, Solution
from leverage.linalg.solvers.base import ENTRY, FLOP

USUAL = 50
"""The steps of a well-conditioned fit."""


@dataclass(frozen=True, eq=False)
class Iterate(Solution):
    """Its one kind of noise is the bound on ‖δ‖_H, and its probes have covariance at least H⁻¹.

    Attributes:
        condition: At least the root of the condition number of H, with its columns scaled.
        settled: Whether what the iteration has left of the error is within the tolerance.
        seconds: The estimated time of its fit.
        spent: That of each solve so far, shared with the solutions that follow by deletions.
    """

    factor: Implicit
    condition: float = np.inf
    settled: bool = False
    seconds: float = 0.0
    spent: list[float] = field(default_factory=list)

    @cached_property
    def defect(self) -> float:
        # Products with the rows never square the condition number.
        return SOLVED + self.unit * self.condition

    def leverage_error(self, rows: Array, white: Array) -> float:
        return 2 * self.defect

    def corrected(self, tail: Array | None) -> tuple[Solution, Array]:
        try:
            return self._corrected(self.factor.operator(self.theta.shape[1]), tail, 0.0)
        except np.linalg.LinAlgError:
            raise stalled() from None

    def _corrected(
        self, operator: Operator, tail: Array | None, goal: float
    ) -> tuple["Iterate", Array]:
        """A correction that aims at this relative error."""
        tail = np.zeros_like(self.theta) if tail is None else tail
        descent, residual = self.problem.precise_descent(self.theta, tail)
        before = operator.bound(descent)
        share = goal / replace(self, noise=before[None]).error
        step, left = operator.solve(descent, min(share, 0.1))
        sums = norms(self.scale[:, None] * self.theta) + residual * self.condition
        noise = (left + self.defect * before + EPS * GAIN * sums)[None]
        theta, tail = two_sum(self.theta, step + tail)
        settled = replace(self, theta=theta, noise=noise).error <= TOLERANCE
        # The rounding of each residual acts like an error in y, which any route would suffer.
        noise = noise + EPS * residual / len(operator.root) ** 0.25
        return replace(self, theta=theta, noise=noise, settled=settled), tail

    def affords(self, solves: int) -> bool:
        """Book a deletion and so many more solves, unless by now a factor would have cost less."""
        self.spent.append((1 + solves) * self.seconds)
        if sum(self.spent) <= factor_cost(self.problem):
            return True
        self.spent.clear()
        return False


def factor_cost(problem: Problem) -> float:
    """The estimated seconds of a direct fit of sparse rows; infinite if it would be refused."""
    (short, long), entries = sorted((problem.rows.shape[0], problem.size)), problem.rows.entries
    if not fits(short, short):
        return np.inf
    products = entries * min(entries / long, short / 20)
    return 2e-4 + FLOP * short**3 / 2 + ENTRY * (24 * short**2 + 10 * products)


def step_cost(problem: Problem, outputs: int) -> float:
    (n, d), entries = problem.rows.shape, problem.rows.entries
    return 4e-5 + ENTRY * (2 * entries + (entries + 4 * n + 8 * min(d, entries)) * outputs)


def pays(problem: Problem) -> bool:
    """Whether to try this route first."""
    if not (problem.rows.sparse and problem.alpha):
        return False
    outputs = next(problem.rows.compressed(1)).y.shape[1]
    return factor_cost(problem) > USUAL * step_cost(problem, outputs)


def fit(problem: Problem) -> Solution:
    """It gives up once it has taken as long as a factor would."""
    if not (problem.rows.sparse and problem.alpha):
        raise np.linalg.LinAlgError("conjugate gradients need sparse rows and a penalty")
    operator, lead = Operator(problem, 0), problem.frame.lead
    c, direct = operator.block.y.shape[1], factor_cost(problem)
    cost = step_cost(problem, min(c, WIDTH))
    operator.limit = min(max(direct / cost, 2 * USUAL), implicit.MOST * (1 + c // WIDTH))
    drawn = gaussian(problem.size, PROBES)
    moved = drawn[lead:] / operator.floor * (operator.squares[:, None] > 0)
    probes = np.concatenate([drawn[:lead] / operator.mass**0.5 - operator.mean.T @ moved, moved])
    condition = 1 + float(norms(np.sqrt(operator.squares) / operator.floor[:, 0]))
    scale = np.sqrt(np.append(np.full(lead, operator.mass), operator.squares))
    unit, theta = rounding(len(operator.root)), np.zeros((problem.size, c))
    solution = Iterate(
        problem, "cg", theta, Implicit(problem), scale, unit, probes, theta[:1], condition=condition
    )
    try:
        # Past this, even extra precision would leave the bound on a residual too loose.
        if not solution.defect <= 1e-8 or scale[scale > 0].min(initial=1.0) < 1e-140:
            raise np.linalg.LinAlgError("too ill-conditioned for conjugate gradients")
        theta = operator.solve(operator.pull(operator.root * operator.block.y))[0]
        solution, tail = replace(solution, theta=theta), None
        for _ in range(3):
            solution, tail = solution._corrected(operator, tail, TOLERANCE / 2)
            if solution.settled:
                return replace(solution, seconds=max(operator.steps, USUAL) * cost)
        raise np.linalg.LinAlgError("conjugate gradients stalled")
    except np.linalg.LinAlgError:
        if direct == np.inf:
            raise stalled() from None
        raise
