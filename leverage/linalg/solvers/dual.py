"""The dual form for wide X: coef = Xᵀa with (XXᵀ + alpha I) a = y, in the n rows.

Forgetting a row is the constraint a_j = 0, and an intercept is the constraint Σ a_j = 0. Both are
projections in the coordinates of one Cholesky factor, so a deletion factors nothing again.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from leverage.linalg.arrays import EPS, Array, check_size, gaussian, norms, rounding
from leverage.linalg.factors import Factor, Triangular, cholesky
from leverage.linalg.problem import CACHED, Problem
from leverage.linalg.solution import MAX_DEFECT, PROBES, TOLERANCE, Solution, ratio
from leverage.linalg.solvers.base import ENTRY, FLOP, Deletion


@dataclass(frozen=True, eq=False)
class Kernel(Factor):
    """W = [(I − XᵀA⁻¹X)/√alpha, XᵀA⁻¹] with A = XXᵀ + alpha I, for rows scaled by √weight."""

    problem: Problem
    inverse: Triangular  # of A, over the rows that were there when it was factored
    live: Array  # which of them remain
    dead: Array  # an orthonormal basis of the whitened constraints on the others
    root: Array  # √weight of the live rows
    size: Array  # their norms

    def _whiten(self, columns: Array) -> Array:
        padded = np.zeros((len(self.dead), columns.shape[1]))
        padded[self.live] = columns
        white = self.inverse.whiten(padded.T).T
        return np.asarray(white - self.dead @ (self.dead.T @ white))

    @cached_property
    def _ones(self) -> Array:
        return self._whiten(self.root[:, None][:, : self.problem.frame.lead])

    def dual(self, columns: Array, sums: Array | float = 0.0) -> tuple[Array, Array]:
        """Solve A a + √w b = columns with √wᵀa = sums; return a and the intercept b."""
        white = self._whiten(columns)
        intercept = (self._ones.T @ white - sums) / norms(self._ones)[:, None] ** 2
        return self.inverse.unwhiten(white - self._ones @ intercept)[self.live], intercept

    def push(self, coef: Array) -> Array:
        """X @ coef."""
        products = [block.x @ coef for block in self.problem.blocks()]
        return np.asarray(self.root[:, None] * np.concatenate(products))

    def pull(self, dual: Array) -> Array:
        """Xᵀ @ dual."""
        out, start = np.zeros((dual.shape[1], self.problem.rows.shape[1])), 0
        weighted = dual.T * self.root
        for block in self.problem.blocks(32 * CACHED):
            out += weighted[:, start : start + len(block.x)] @ block.x
            start += len(block.x)
        return out.T

    @property
    def _outside(self) -> float:
        return float(self.problem.alpha**-0.5) if self.problem.alpha else 0.0

    def whiten(self, rows: Array) -> Array:
        lead = self.problem.frame.lead
        dual, _ = self.dual(self.push(rows.T[lead:]), rows.T[:lead])
        return np.concatenate([(rows.T[lead:] - self.pull(dual)) * self._outside, dual]).T

    def unwhiten(self, columns: Array) -> Array:
        d = self.problem.rows.shape[1]
        outside = columns[:d] * self._outside
        dual, intercept = self.dual(columns[d:] - self.push(outside))
        return np.concatenate([intercept, outside + self.pull(dual)])


@dataclass(frozen=True, eq=False)
class DualSolution(Solution):
    """Its noise is in the rows of the dual system, and its probes start there."""

    factor: Kernel
    condition: float = np.inf

    @cached_property
    def defect(self) -> float:
        return self.unit * self.condition

    def leverage_error(self, rows: Array, white: Array) -> float:
        if not self.problem.alpha:
            return np.inf
        # A row near the span of the others leaves its leverage as a small difference.
        dual = norms(self.factor.size[:, None] * white.T[self.problem.rows.shape[1] :])
        lost = norms(rows.T[self.problem.frame.lead :]) ** 2 + self.defect * dual**2
        return self.unit * (1 + ratio(lost / self.problem.alpha, norms(white.T) ** 2))

    def refined(self, goal: float = TOLERANCE) -> Solution:
        return self  # `_solve` has gone as far as this form can


def _solve(kernel: Kernel) -> Solution:
    problem, size = kernel.problem, kernel.size[:, None]
    (n, d), lead, unit = problem.rows.shape, problem.frame.lead, rounding(problem.rows.shape[1])
    targets = kernel.root[:, None] * (problem.rows.targets()[0] - problem.frame.y_shift)
    c, reach = targets.shape[1], np.hypot(size, problem.alpha**0.5)
    drawn = reach * gaussian(n, PROBES)
    dual, intercept = kernel.dual(np.concatenate([targets, drawn], axis=1))
    # Constraints can hide ill conditioning that the factor still suffers from.
    whole = kernel.inverse.upper
    condition = norms(kernel.inverse.whiten(gaussian(PROBES, len(whole)) * norms(whole)).ravel())
    if not unit * condition**2 / PROBES <= MAX_DEFECT or reach.min() < 1e-140:
        raise np.linalg.LinAlgError("too ill-conditioned for the dual form")
    solved = np.concatenate([intercept, kernel.pull(dual)])
    theta, dual = solved[:, :c].copy(), dual[:, :c]
    probes = np.concatenate([solved[:, c:], np.zeros_like(solved[:, c:])], axis=1)
    scale = np.concatenate([[norms(kernel.root)] * lead, np.full(d, norms(kernel.size) / d**0.5)])
    step = dual
    for _ in range(4):
        coef = norms(theta[lead:])
        noise = unit * norms(reach * step) + EPS * (coef + np.abs(targets / reach).max(axis=0))
        solution = DualSolution(
            problem, "dual", theta, kernel, scale, unit, probes, np.array([noise, 0 * noise]),
            floor=2 * EPS * ratio(norms(size * dual), coef), condition=float(condition**2 / PROBES),
        )  # fmt: skip
        if solution.error <= TOLERANCE:
            return solution
        if solution.floor > TOLERANCE:
            break
        left = targets - kernel.root[:, None] * problem.outputs(theta) - problem.alpha * dual
        step, intercept = kernel.dual(left, -kernel.root[None][:lead] @ dual)
        theta, dual = theta + np.concatenate([intercept, kernel.pull(step)]), dual + step
    raise np.linalg.LinAlgError("too ill-conditioned for the dual form")


def fit(problem: Problem) -> Solution:
    (n, d), shift = problem.rows.shape, problem.frame.x_shift
    check_size((n, n), "The kernel matrix", "For tall X, solver='auto' works in the features.")
    weights = problem.rows.targets()[1]
    root = np.ones(n) if weights is None else np.sqrt(weights)
    kernel, start = np.zeros((n, n)), 0
    for x in problem.rows.columns(max(d // 16, CACHED // n, 1)):
        centred = x if shift is None else x - shift[start : start + x.shape[1]]
        kernel += centred @ centred.T
        start += x.shape[1]
    if problem.frame.lead:
        # Centring makes the kernel nearly singular along the ones, where the dual has no part.
        kernel += kernel.trace() / n**2
    if weights is not None:
        kernel *= np.outer(root, root)
    inverse, size = cholesky(kernel, problem.alpha), np.sqrt(kernel.diagonal())
    return _solve(Kernel(problem, inverse, np.arange(n), np.empty((n, 0)), root, size))


def update(deletion: Deletion) -> Solution:
    kernel, ranks = deletion.before.factor, deletion.ranks
    assert isinstance(kernel, Kernel)
    picks = np.zeros((len(kernel.live), len(ranks)))
    picks[ranks, np.arange(len(ranks))] = 1.0
    new = kernel._whiten(picks)
    new = np.linalg.qr(new - kernel.dead @ (kernel.dead.T @ new))[0]
    live, root, size = (np.delete(a, ranks) for a in (kernel.live, kernel.root, kernel.size))
    dead = np.concatenate([kernel.dead, new], axis=1)
    return _solve(
        replace(kernel, problem=deletion.rest, live=live, dead=dead, root=root, size=size)
    )


def update_cost(deletion: Deletion) -> float:
    kernel, m = deletion.before.factor, len(deletion.ranks)
    if not isinstance(kernel, Kernel):
        return np.inf
    n, k = kernel.dead.shape
    return float(2e-4 + FLOP * n * m * (2 * n + 8 * k + 24 * m) + ENTRY * n * (8 * n + 8 * k))


def fit_cost(problem: Problem) -> float:
    n, d = problem.rows.shape
    return 2e-4 + FLOP * n * n * (d + n / 2) + ENTRY * n * (4 * d + 24 * n)
