"""The dual form for wide X: coef = Xᵀa with (XXᵀ + alpha I) a = y, in the n rows.

Forgetting a row is the constraint a_j = 0, and an intercept is the constraint Σ a_j = 0. Both are
projections in the coordinates of one Cholesky factor, so a deletion factors nothing again.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy.sparse

from leverage.linalg import sparse
from leverage.linalg.arrays import EPS, Array, check_size, gaussian, norms, rounding
from leverage.linalg.compensated import GAIN, two_sum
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
    lift: float  # A also holds this multiple of √w√wᵀ, which the intercept absorbs

    def _whiten(self, columns: Array) -> Array:
        padded = np.zeros((len(self.dead), columns.shape[1]))
        padded[self.live] = columns
        white = self.inverse.whiten(padded.T).T
        return np.asarray(white - self.dead @ (self.dead.T @ white))

    @cached_property
    def _ones(self) -> Array:
        return self._whiten(self.root[:, None][:, : self.problem.frame.lead])

    def _solve(self, columns: Array, sums: Array | float) -> tuple[Array, Array]:
        """Solve A a + √w b = columns with √wᵀa = sums; return a and the intercept b."""
        white = self._whiten(columns)
        intercept = (self._ones.T @ white - sums) / norms(self._ones)[:, None] ** 2
        dual = self.inverse.unwhiten(white - self._ones @ intercept)[self.live]
        return dual, intercept + self.lift * sums

    def solved(self, columns: Array, sums: Array | float = 0.0) -> tuple[Array, Array, Array]:
        """`_solve`, corrected once if its projections cancelled; also the noise that is left."""
        dual, intercept = self._solve(columns, sums)
        ones, upper = self.root[:, None][:, : len(intercept)], self.inverse.upper
        padded = np.zeros((len(self.dead), dual.shape[1]))
        for again in (True, False):
            padded[self.live], total = dual, ones.T @ dual
            left = columns - (upper.T @ (upper @ padded))[self.live]
            left -= ones @ (intercept - self.lift * total)
            rows = np.abs(left / self.reach).max(axis=0)
            unmet = norms(sums - total) * norms(self.size) / norms(self.root) / len(dual)
            if not again or (rows + unmet <= 4 * EPS * norms(self.reach * dual)).all():
                break
            change, moved = self._solve(left, sums - total)
            dual, intercept = dual + change, intercept + moved
        return dual, intercept, np.array([rows, unmet])

    @cached_property
    def reach(self) -> Array:
        """The roots of the diagonal of A, as a column."""
        return np.asarray(np.hypot(self.size, self.problem.alpha**0.5)[:, None])

    def push(self, coef: Array) -> Array:
        """X @ coef."""
        products = [block.x @ coef for block in self.problem.blocks()]
        return np.asarray(self.root[:, None] * np.concatenate(products))

    def pull(self, dual: Array) -> Array:
        """Xᵀ @ dual."""
        out, start = np.zeros((dual.shape[1], self.problem.rows.shape[1])), 0
        weighted = dual.T * self.root
        for block in self.problem.blocks(32 * CACHED):
            out += weighted[:, start : start + len(block.y)] @ block.x
            start += len(block.y)
        return out.T

    @property
    def _outside(self) -> float:
        return float(self.problem.alpha**-0.5) if self.problem.alpha else 0.0

    def whiten(self, rows: Array) -> Array:
        lead = self.problem.frame.lead
        dual = self.solved(self.push(rows.T[lead:]), rows.T[:lead])[0]
        return np.concatenate([(rows.T[lead:] - self.pull(dual)) * self._outside, dual]).T

    def unwhiten(self, columns: Array) -> Array:
        d = self.problem.rows.shape[1]
        outside = columns[:d] * self._outside
        dual, intercept, _ = self.solved(columns[d:] - self.push(outside))
        return np.concatenate([intercept, outside + self.pull(dual)])


@dataclass(frozen=True, eq=False)
class DualSolution(Solution):
    """Its two kinds of noise lie in the rows of the dual system, and in the sums Xᵀa."""

    factor: Kernel
    condition: float = np.inf
    dual: Array = field(kw_only=True)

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

    def corrected(self, tail: Array | None) -> tuple[Solution, Array]:
        kernel, problem, lead = self.factor, self.problem, self.problem.frame.lead
        root, gain = kernel.root[:, None], 1.0 if tail is None else GAIN
        if tail is not None:
            apart, residual = problem.precise_dual(self.theta, root * self.dual, tail)
            left = root * residual - problem.alpha * self.dual - kernel.push(apart[lead:])
        else:
            apart = np.zeros_like(self.theta)
            apart[:lead] = root.T @ self.dual
            residual = problem.rows.targets()[0] - problem.frame.y_shift
            left = root * (residual - problem.outputs(self.theta)) - problem.alpha * self.dual
        change, intercept, lost = kernel.solved(left, -apart[:lead])
        step = np.concatenate([intercept, apart[lead:] + kernel.pull(change)])
        noise = _noise(kernel, self.theta, self.dual, change, gain) + lost
        theta, tail = two_sum(self.theta, step if tail is None else step + tail)
        return replace(self, theta=theta, dual=self.dual + change, noise=noise), tail


def _noise(kernel: Kernel, theta: Array, dual: Array, change: Array, gain: float) -> Array:
    """After a solve for `change`, whose right side had `gain` times the usual rounding."""
    problem, size = kernel.problem, kernel.size[:, None]
    lead, reach = problem.frame.lead, kernel.reach
    own = gain * (norms(theta[lead:]) + norms(theta[:lead]) * (kernel.root / reach[:, 0]).max())
    own += problem.alpha * np.abs(dual / reach).max(axis=0)
    rows = rounding(problem.rows.shape[1]) * norms(reach * change) + EPS * own
    return np.array([rows, EPS * (gain * norms(size * dual) + norms(size * change))])


def _solve(kernel: Kernel, scale: Array, condition: float) -> Solution:
    problem = kernel.problem
    (n, d), lead = problem.rows.shape, problem.frame.lead
    targets = kernel.root[:, None] * (problem.rows.targets()[0] - problem.frame.y_shift)
    c, drawn = targets.shape[1], kernel.reach * gaussian(n, PROBES)
    dual, intercept, left = kernel.solved(np.concatenate([targets, drawn], axis=1))
    solved = np.zeros((c + 2 * PROBES, lead + d)).T
    solved[:lead, :-PROBES], solved[lead:, :-PROBES] = intercept, kernel.pull(dual)
    solved[lead:, -PROBES:] = (gaussian(PROBES, d) * scale[lead:] / (norms(kernel.size) or 1.0)).T
    theta, probes, dual = solved[:, :c].copy(), solved[:, c:], dual[:, :c]
    noise = _noise(kernel, theta, dual, dual, 1.0) + left[:, :c]
    solution: Solution = DualSolution(
        problem, "dual", theta, kernel, scale, rounding(d), probes, noise,
        condition=condition, dual=dual,
    )  # fmt: skip
    if not solution.error <= TOLERANCE:
        solution = solution.refined()
    if not solution.error <= TOLERANCE:
        raise np.linalg.LinAlgError("too ill-conditioned for the dual form")
    return solution


def _products(problem: Problem, mass: Array) -> tuple[Array, Array]:
    """XXᵀ, and the weighted squares of each column of the design."""
    (n, d), shift = problem.rows.shape, problem.frame.x_shift
    matrix, squares, start = np.zeros((n, n)), [np.full(problem.frame.lead, mass.sum())], 0
    if problem.rows.sparse:
        rows: list[sparse.Sparse] = [block.x for block in problem.blocks()]
        columns = scipy.sparse.vstack(rows, format="csr").T.tocsr()
        sparse.add_gram(matrix, columns)
        return matrix, np.append(squares[0], columns.power(2) @ mass)
    for x in problem.rows.columns(max(d // 32, 4 * CACHED // n, 1)):
        centred = x if shift is None else x - shift[start : start + x.shape[1]]
        matrix += centred @ centred.T
        squares.append(np.einsum("i,ij,ij->j", mass, centred, centred))
        start += x.shape[1]
    return matrix, np.concatenate(squares)


def fit(problem: Problem) -> Solution:
    (n, d), lead = problem.rows.shape, problem.frame.lead
    check_size((n, n), "The kernel matrix", "For tall X, solver='auto' works in the features.")
    weights = problem.rows.targets()[1]
    mass = np.ones(n) if weights is None else weights
    matrix, squares = _products(problem, mass)
    # Centring makes the kernel nearly singular along the ones, where the dual has no part.
    lift, root = lead * float(mass @ matrix.diagonal() / mass.sum() / n), np.sqrt(mass)
    matrix += lift
    if weights is not None:
        matrix *= np.outer(root, root)
    inverse, size = cholesky(matrix, problem.alpha), np.sqrt(matrix.diagonal())
    kernel = Kernel(problem, inverse, np.arange(n), np.empty((n, 0)), root, size, lift)
    # Of the whole factor, since constraints can hide ill conditioning that it still suffers from.
    condition = float(norms(inverse.whiten(gaussian(PROBES, n) * kernel.reach.T).ravel()) ** 2)
    if not rounding(d) * condition / PROBES <= MAX_DEFECT or kernel.reach.min() < 1e-140:
        raise np.linalg.LinAlgError("too ill-conditioned for the dual form")
    return _solve(kernel, np.sqrt(squares), condition / PROBES)


def update(deletion: Deletion) -> Solution:
    before, ranks = deletion.before, deletion.ranks
    assert isinstance(before, DualSolution)
    kernel = before.factor
    picks = np.zeros((len(kernel.live), len(ranks)))
    picks[ranks, np.arange(len(ranks))] = 1.0
    new = kernel._whiten(picks)
    new -= kernel.dead @ (kernel.dead.T @ new)
    new = new / norms(new) if len(ranks) == 1 else np.linalg.qr(new)[0]
    kept = ~picks.any(axis=1)
    live, root, size = kernel.live[kept], kernel.root[kept], kernel.size[kept]
    dead = np.concatenate([kernel.dead, new], axis=1)
    kernel = replace(kernel, problem=deletion.rest, live=live, dead=dead, root=root, size=size)
    return _solve(kernel, before.scale, before.condition)


def update_cost(deletion: Deletion) -> float:
    kernel, m = deletion.before.factor, len(deletion.ranks)
    if not isinstance(kernel, Kernel):
        return np.inf
    n, k = kernel.dead.shape
    return float(2e-4 + FLOP * n * m * (2 * n + 8 * k + 24 * m) + ENTRY * n * (8 * n + 8 * k))


def fit_cost(problem: Problem) -> float:
    n, d = problem.rows.shape
    return 2e-4 + FLOP * n * n * (d + n / 2) + ENTRY * n * (4 * d + 24 * n)
