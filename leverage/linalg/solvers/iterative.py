"""Conjugate gradients, for sparse X that is too long and too wide to factor cheaply.

With the intercept eliminated, H is at least alpha·I. So a gradient g bounds the error of θ:
‖δ‖_H ≤ ‖g‖/√alpha. The last gradient is taken in extra precision, so rounding cannot hide any.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from leverage.errors import PrecisionError
from leverage.linalg import sparse
from leverage.linalg.arrays import EPS, Array, check_size, fits, gaussian, norms, rounding
from leverage.linalg.compensated import GAIN, two_sum
from leverage.linalg.factors import Factor
from leverage.linalg.problem import Block, Problem
from leverage.linalg.solution import PROBES, TOLERANCE, Solution
from leverage.linalg.solvers.base import ENTRY, FLOP

SOLVED = 1e-11
"""The bound on the relative error of a solve, in the norm of H."""
USUAL, MOST = 50, 20_000
"""The steps of a well-conditioned fit, and those after which any solve gives up."""
WIDTH = 16
"""Right sides that go through one iteration together."""


def _dots(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", a, b))


class Operator:
    """The curvature of a problem through products with its rows, read once."""

    def __init__(self, problem: Problem, limit: float) -> None:
        (n, d), self.frame, self.alpha = problem.rows.shape, problem.frame, problem.alpha
        (block,) = problem.rows.compressed(n)
        self.block = Block(self.frame.centre(block.x), block.y - self.frame.y_shift, block.w)
        self.root = self.block.weighted(np.ones((n, 1)), 0.5)
        self.mass, self.limit, self.steps = float(norms(self.root)[0] ** 2), limit, 0
        x: sparse.Sparse = self.block.weighted(self.block.x, 0.5)
        self.squares = np.bincount(x.indices, x.data**2, d)
        self.mean = self.frame.lead * (x.T @ self.root) / self.mass
        self.x, self.used = sparse.packed(x)  # hashed features leave most columns empty

    def pull(self, columns: Array) -> Array:
        """Aᵀ√S @ columns."""
        return self.frame.transposed_times(self.block.x, self.root * columns)

    def bound(self, columns: Array) -> Array:
        """At least the norm in H of H⁻¹ @ columns."""
        along = self.frame.lead * columns[0] / self.mass**0.5
        return np.asarray(np.hypot(norms(self._centred(columns)) / self.alpha**0.5, along))

    def solve(self, columns: Array, share: float = 0.0) -> tuple[Array, Array]:
        """H⁻¹ @ columns, and bounds on its errors: `SOLVED` of it, or this share of `bound`."""
        lead, right, enough = self.frame.lead, self._centred(columns), share * self.bound(columns)
        coef, left = right / self.alpha, np.zeros(columns.shape[1])
        for start in range(0, len(left), WIDTH):
            part = slice(start, start + WIDTH)
            coef[self.used, part], left[part] = self._iterate(right[self.used, part], enough[part])
        return np.concatenate([columns[:lead] / self.mass - self.mean.T @ coef, coef]), left

    def _centred(self, columns: Array) -> Array:
        """The right side for the coefficients alone."""
        return np.asarray(columns[self.frame.lead :] - self.mean * columns[0])

    def _iterate(self, residual: Array, enough: Array) -> tuple[Array, Array]:
        x, turned, unit = self.x, self.x.T, self.root / self.mass**0.5
        spread = self.squares[self.used, None] - self.mass * self.mean[self.used] ** 2
        # Scaling the light columns too would scatter the eigenvalue alpha of a null space.
        diagonal = np.maximum(spread, spread.sum() / len(unit)) + self.alpha
        coef, direction = np.zeros_like(residual), np.zeros_like(residual)
        energy, previous = np.zeros(residual.shape[1]), np.ones(residual.shape[1])
        while True:
            left = np.sqrt(_dots(residual, residual) / self.alpha)
            if (left <= np.maximum(SOLVED * np.sqrt(energy), enough)).all():
                return coef, left
            self.steps += 1
            if self.steps > self.limit or not np.isfinite(left).all():
                raise np.linalg.LinAlgError("conjugate gradients did not converge")
            scaled = residual / diagonal
            current = _dots(residual, scaled)
            direction *= np.divide(current, previous, out=0 * current, where=previous > 0)
            direction += scaled
            image = x @ direction
            for _ in range(2 * self.frame.lead):  # a mean left by rounding would reach a null space
                image -= unit * _dots(unit, image)
            product = turned @ image + self.alpha * direction
            bend = _dots(direction, product)
            step = np.divide(current, bend, out=0 * current, where=bend > 0)
            coef += step * direction
            residual -= step * product
            energy, previous = energy + step * current, current


@dataclass(frozen=True, eq=False)
class Implicit(Factor):
    """W = H⁻¹ [√penalty, Aᵀ√S], which takes one solve for each product."""

    problem: Problem

    def _solved(self, operator: Operator, columns: Array) -> Array:
        sizes = np.ldexp(1.0, np.frexp(np.abs(columns).max(axis=0))[1])  # so that squares fit
        try:
            return np.asarray(operator.solve(columns / sizes)[0] * sizes)
        except np.linalg.LinAlgError:
            raise _stalled() from None

    def operator(self, columns: int) -> Operator:
        return Operator(self.problem, MOST * (1 + columns // WIDTH))

    def whiten(self, rows: Array) -> Array:
        shape = len(rows), self.problem.size + self.problem.rows.shape[0]
        check_size(shape, "The whitened forget rows", "model.forget(rows) needs none.")
        operator = self.operator(len(rows))
        steps = self._solved(operator, rows.T)
        images = operator.root * operator.frame.times(operator.block.x, steps)
        return np.concatenate([np.sqrt(self.problem.penalty)[:, None] * steps, images]).T

    def unwhiten(self, columns: Array) -> Array:
        operator, p = self.operator(columns.shape[1]), self.problem.size
        right = np.sqrt(self.problem.penalty)[:, None] * columns[:p] + operator.pull(columns[p:])
        return self._solved(operator, right)


@dataclass(frozen=True, eq=False)
class Iterate(Solution):
    """Its one kind of noise is the bound on ‖δ‖_H, and its probes have covariance at least H⁻¹.

    Attributes:
        settled: Whether what the iteration has left of the error is within the tolerance.
        seconds: The estimated time of its fit.
        spent: That of each solve so far, shared with the solutions that follow by deletions.
    """

    factor: Implicit
    settled: bool = False
    seconds: float = 0.0
    spent: list[float] = field(default_factory=list)

    @cached_property
    def defect(self) -> float:
        # Products with the rows never square the condition number.
        return SOLVED + self.unit * float(norms(self.scale) / self.problem.alpha**0.5)

    def leverage_error(self, rows: Array, white: Array) -> float:
        return 2 * self.defect

    def corrected(self, tail: Array | None) -> tuple[Solution, Array]:
        try:
            return self._corrected(self.factor.operator(self.theta.shape[1]), tail, 0.0)
        except np.linalg.LinAlgError:
            raise _stalled() from None

    def _corrected(
        self, operator: Operator, tail: Array | None, goal: float
    ) -> tuple["Iterate", Array]:
        """A correction that aims at this relative error."""
        tail = np.zeros_like(self.theta) if tail is None else tail
        descent, residual = self.problem.precise_descent(self.theta, tail)
        root, before = self.problem.alpha**0.5, operator.bound(descent)
        share = goal / replace(self, noise=before[None]).error
        step, left = operator.solve(descent, min(share, 0.1))
        sums = norms(self.scale[:, None] * self.theta) + residual * (1 + norms(self.scale) / root)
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


def _stalled() -> PrecisionError:
    return PrecisionError(
        f"Conjugate gradients would not converge in {MOST:,} steps. Raise alpha or bring the "
        "columns near 1 in size. If X is small enough to factor, pass solver='cholesky' or 'dual'."
    )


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
    operator.limit = min(max(direct / cost, 2 * USUAL), MOST * (1 + c // WIDTH))
    drawn = gaussian(problem.size, PROBES)
    probes = drawn / problem.alpha**0.5
    probes[:lead] = drawn[:lead] / operator.mass**0.5 - operator.mean.T @ probes[lead:]
    scale = np.sqrt(np.append(np.full(lead, operator.mass), operator.squares))
    unit, theta = rounding(len(operator.root)), np.zeros((problem.size, c))
    solution = Iterate(problem, "cg", theta, Implicit(problem), scale, unit, probes, theta[:1])
    try:
        # Past this, even extra precision would leave the bound on a residual too loose.
        if not solution.defect <= 1e-8 or scale[scale > 0].min(initial=1.0) < 1e-140:
            raise np.linalg.LinAlgError("too ill-conditioned for conjugate gradients")
        theta = operator.solve(operator.pull(operator.root * operator.block.y))[0]
        solution, tail = replace(solution, theta=theta), None
        for _ in range(3):
            solution, tail = solution._corrected(operator, tail, TOLERANCE / 2)
            if solution.settled:
                return replace(solution, seconds=operator.steps * cost)
        raise np.linalg.LinAlgError("conjugate gradients stalled")
    except np.linalg.LinAlgError:
        if direct == np.inf:
            raise _stalled() from None
        raise
