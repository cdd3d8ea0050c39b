"""The held-out squares of ridge for many penalties, from one decomposition at the smallest.

With H⁻¹ = WWᵀ there, and UΣVᵀ the SVD of W without its intercept row, B = WV diagonalises every
larger penalty: (H + δD)⁻¹ = B (I + δΣ²)⁻¹ Bᵀ. Unlike the eigenvectors of the Gram matrix, this
keeps the accuracy of the factor when the columns differ in scale.
"""

from dataclasses import dataclass

import numpy as np

from leverage.analysis.held_out.base import BLOCK
from leverage.analysis.held_out.batch import Batch, Layout, Stack
from leverage.analysis.held_out.reader import Reader
from leverage.data.groups import Groups
from leverage.data.rows import Rows
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.solution import Solution
from leverage.linalg.stacks import inflate, outers

PROMISE = 1e-11
"""The estimated relative error up to which a sum of squares is trusted."""


@dataclass(frozen=True, eq=False)
class Diagonalised:
    """The work on one batch, for A penalties and a factor of rank r.

    Attributes:
        basis: (p, r), B.
        damping: (r, A), the diagonal of (I + δΣ²)⁻¹.
        theta: (p, c), the solution at the smallest penalty.
        steps: (r, A, c), from there to the others, in the basis.
        thetas: (p, A, c), those solutions.
    """

    basis: Array
    damping: Array
    theta: Array
    steps: Array
    thetas: Array

    def __call__(self, batch: Batch) -> Array:
        """(4, A), the held-out squares and the three sums that their error depends on."""
        route = self._in_rows if batch.size <= len(self.damping) else self._in_parameters
        squares, slack, hat = route(batch)
        reached = np.sqrt(squares * hat)
        terms = (squares, reached, reached / slack, squares * np.minimum(hat, 1) / slack)
        return np.array([term.sum(axis=1) for term in terms])

    def _in_rows(self, batch: Batch) -> tuple[Array, Array, Array]:
        """For each penalty and group: the held-out squares, the slack and the hat value."""
        (stack,), (p, count, c) = batch.stacks(), self.thetas.shape
        outputs = stack.times(self.thetas.reshape(p, -1)).reshape(*stack.ranks.shape, count, c)
        residual, parts = stack.root * (np.moveaxis(outputs, 2, 0) - stack.y), []
        for some, kernel in outers(stack.times(self.basis), self.damping):
            hat = stack.root * kernel * stack.root.mT
            inflated, slack = inflate(hat, residual[some])
            squares = np.einsum("akmc,akmc->ak", inflated, inflated)
            parts.append((squares, slack, np.einsum("akii->ak", hat)))
        squares, slack, hat = np.concatenate(parts, axis=1)
        return squares, slack, hat

    def _moments(self, stack: Stack) -> tuple[Array, Array]:
        white = stack.root * stack.times(self.basis)
        return white.mT @ white, white.mT @ (stack.root * (stack.times(self.theta) - stack.y))

    @staticmethod
    def _squares(stack: Stack, columns: Array) -> tuple[Array]:
        outputs = stack.own(columns).reshape(*stack.ranks.shape, -1, stack.y.shape[2])
        residual = stack.root[..., None] * (outputs - stack.y[:, :, None])
        return (np.einsum("kmac,kmac->ka", residual, residual),)

    def _in_parameters(self, batch: Batch) -> tuple[Array, Array, Array]:
        (gram, force), thetas, slacks = batch.total(self._moments), [], []
        for index, root in enumerate(np.sqrt(self.damping.T)[..., None]):
            right = root * (force + gram @ self.steps[:, index])
            inflated, slack = inflate(root * gram * root.T, right)
            thetas.append(self.thetas[:, index] + self.basis @ (root * inflated))
            slacks.append(slack)
        (squares,) = batch.total(self._squares, np.concatenate(thetas, axis=2))
        return squares.T, np.array(slacks), self.damping.T @ np.einsum("kii->ik", gram)


class Tall:
    """In the p parameters, for A penalties. Arrays over them have shape (·, A, c) or (·, A)."""

    def __init__(self, solution: Solution, rows: Rows, alphas: Array) -> None:
        self.solution, self.rows, problem = solution, rows, solution.problem
        lead, self.extra = problem.frame.lead, alphas - problem.alpha
        self.rank = rank = solution.factor.whiten(np.zeros((1, problem.size))).shape[1]
        if not 0 < rank <= 4 * len(rows):
            raise np.linalg.LinAlgError("the factor is empty, or far larger than the rows")
        factor = solution.factor.unwhiten(np.eye(rank))
        u, singular, vt = np.linalg.svd(factor[lead:], full_matrices=rank > len(factor) - lead)
        self.singular = np.pad(singular, (0, rank - len(singular)))
        along = np.pad(u.T @ solution.theta[lead:], ((0, rank - len(singular)), (0, 0)))
        self.basis = factor @ vt.T
        self.damping = 1 / (1 + np.outer(self.singular**2, self.extra))
        self.steps = (
            -(np.outer(self.singular, self.extra) * self.damping)[..., None] * along[:, None]
        )
        self.thetas = solution.theta[:, None] + np.tensordot(self.basis, self.steps, 1)

    def squares(self, groups: Groups) -> Array:
        """(A,), Σ w e² of the held-out residuals; NaN where it may be inaccurate."""
        problem = self.solution.problem
        height = max(BLOCK // max(problem.size, self.steps[0].size), min(self.rank, 256))
        reader = Reader(self.rows, groups, Layout(problem.frame, height, max(height, self.rank)))
        work = Diagonalised(self.basis, self.damping, self.solution.theta, self.steps, self.thetas)
        total, plain, inflated, leveraged = reader.total(work)
        drift, tilt, defect, rounding, refit = self._noise(np.sqrt(total))
        error = 2 * ((drift + tilt) * inflated + defect * leveraged)
        # What ill conditioning costs a refit does not excuse what the start costs us.
        sure = 2 * drift * inflated <= PROMISE * total + 30 * rounding * plain
        sure &= error <= PROMISE * total + 30 * (rounding + refit) * plain
        return np.where(sure, total, np.nan)

    def _noise(self, residual: Array) -> tuple[Array, ...]:
        """The errors of an output over √h, from the way here and from ill conditioning; that of h
        over h; and the first two for a QR refit."""
        solution, lead = self.solution, self.solution.problem.frame.lead
        scale, unit, root = solution.scale[:, None], solution.unit, np.sqrt(self.extra)

        def size(a: Array) -> Array:
            return np.asarray(np.linalg.norm(a, axis=(0, 2)))

        gain = np.sqrt(norms(scale * self.basis) ** 2 @ self.damping / self.rank)
        moved, step = (
            size(scale[..., None] * (self.thetas - solution.theta[:, None])),
            size(self.steps),
        )
        u, v = norms(solution.noise[:2].T)
        drift = v + EPS * np.linalg.norm(scale * solution.theta)
        drift = drift + unit * (moved + gain * step if solution.orthogonal else gain * moved)
        svd = EPS * self.singular[0] * root
        drift += svd * (root * size(self.thetas[lead:]) + step) / self.rank**0.5
        drift += EPS * root * np.linalg.norm(solution.theta[lead:]) / self.rank**0.5
        defect = svd + 2 * unit * (1 + (gain if solution.orthogonal else gain**2))
        rounding = EPS * size(scale[..., None] * self.thetas)
        return drift, u * gain, defect, rounding, EPS * gain * residual / 4
