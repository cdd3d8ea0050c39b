"""The held-out squares of ridge for many penalties, from one decomposition at the smallest.

With H⁻¹ = WWᵀ there, and UΣVᵀ the SVD of W without its intercept row, B = WV diagonalises every
larger penalty: (H + δD)⁻¹ = B (I + δΣ²)⁻¹ Bᵀ. Unlike the eigenvectors of the Gram matrix, this
keeps the accuracy of the factor when the columns differ in scale.
"""

import numpy as np

from leverage.analysis.held_out.base import BLOCK
from leverage.analysis.held_out.dual import RowInverse
from leverage.analysis.held_out.reader import Reader
from leverage.data.groups import Groups
from leverage.data.rows import Rows
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.problem import Problem
from leverage.linalg.solution import Solution
from leverage.linalg.spectrum import Spectrum
from leverage.linalg.stacks import inflate, inverted, outers

PROMISE = 1e-11
"""The estimated relative error up to which a sum of squares is trusted."""


class Tall:
    """In the p parameters, for A penalties. Arrays over them have shape (·, A, c) or (·, A)."""

    def __init__(self, solution: Solution, rows: Rows, alphas: Array) -> None:
        self.solution, problem = solution, solution.problem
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
        self.height = max(BLOCK // max(problem.size, self.steps[0].size), min(rank, 256))
        self.reader = Reader(rows, problem.frame, max(self.height, rank))
        self.targets = rows.targets()[0] - problem.frame.y_shift

    def _in_rows(self, ranks: Array) -> tuple[Array, Array, Array]:
        """For each penalty and group: the held-out squares, the slack and the hat value."""
        (stack,) = self.reader.stacks(ranks)
        (k, m), (p, count, c) = ranks.shape, self.thetas.shape
        outputs = (stack.flat @ self.thetas.reshape(p, -1)).reshape(k, m, count, c)
        residual = stack.root * (np.moveaxis(outputs, 2, 0) - self.targets[ranks])
        white, parts = stack.stacked(stack.flat @ self.basis), []
        for some, kernel in outers(white, self.damping):
            hat = stack.root * kernel * stack.root.mT
            inflated, slack = inflate(hat, residual[some])
            squares = np.einsum("akmc,akmc->ak", inflated, inflated)
            parts.append((squares, slack, np.einsum("akii->ak", hat)))
        squares, slack, hat = np.concatenate(parts, axis=1)
        return squares, slack, hat

    def _in_parameters(self, ranks: Array) -> tuple[Array, Array, Array]:
        gram = force = squares = np.zeros(())
        for stack in self.reader.stacks(ranks):
            white = stack.root * stack.stacked(stack.flat @ self.basis)
            residual = stack.design @ self.solution.theta - self.targets[stack.ranks]
            gram, force = gram + white.mT @ white, force + white.mT @ (stack.root * residual)
        thetas, slacks = [], []
        for index, root in enumerate(np.sqrt(self.damping.T)[..., None]):
            right = root * (force + gram @ self.steps[:, index])
            inflated, slack = inflate(root * gram * root.T, right)
            thetas.append(self.thetas[:, index] + self.basis @ (root * inflated))
            slacks.append(slack)
        columns = np.concatenate(thetas, axis=2)
        for stack in self.reader.stacks(ranks):
            outputs = (stack.design @ columns).reshape(*stack.ranks.shape, len(thetas), -1)
            residual = stack.root[..., None] * (outputs - self.targets[stack.ranks][:, :, None])
            squares = squares + np.einsum("kmac,kmac->ak", residual, residual)
        return squares, np.array(slacks), self.damping.T @ np.einsum("kii->ik", gram)

    def squares(self, groups: Groups) -> Array:
        """(A,), Σ w e² of the held-out residuals; NaN where it may be inaccurate."""
        sums = np.zeros((4, len(self.extra)))
        for _, ranks in groups.batches(self.height):
            route = self._in_rows if ranks.shape[1] <= self.rank else self._in_parameters
            squares, slack, hat = route(ranks)
            reached = np.sqrt(squares * hat)
            terms = (squares, reached, reached / slack, squares * np.minimum(hat, 1) / slack)
            sums += [term.sum(axis=1) for term in terms]
        total, plain, inflated, leveraged = sums
        drift, defect, refit = self._noise(np.sqrt(total))
        error = 2 * (drift * inflated + defect * leveraged)
        return np.where(error <= PROMISE * total + 30 * refit * plain, total, np.nan)

    def _noise(self, residual: Array) -> tuple[Array, Array, Array]:
        """The error of an output over √h, that of h over h, and the first for a QR refit."""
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
        drift = u * gain + v + EPS * np.linalg.norm(scale * solution.theta)
        drift += unit * (moved + gain * step if solution.orthogonal else gain * moved)
        svd = EPS * self.singular[0] * root
        drift += svd * (root * size(self.thetas[lead:]) + step) / self.rank**0.5
        drift += EPS * root * np.linalg.norm(solution.theta[lead:]) / self.rank**0.5
        defect = svd + 2 * unit * (1 + (gain if solution.orthogonal else gain**2))
        return drift, defect, EPS * (size(scale[..., None] * self.thetas) + gain * residual / 4)


def wide_squares(problem: Problem, groups: Groups, alphas: Array, orthogonal: bool) -> Array:
    """`Tall.squares` in the n rows, where G becomes G(I + δG)⁻¹."""
    rowwise, n = RowInverse.of(problem, orthogonal), len(groups.codes)
    if orthogonal:
        basis, singular, _ = np.linalg.svd(rowwise.white)
        values = singular**2
    else:
        values, basis = Spectrum.of_matrix(rowwise.white @ rowwise.white.T)
    values, basis = values[: n - problem.frame.lead], basis[:, : n - problem.frame.lead]
    damping = 1 / (1 + np.outer(values, alphas - problem.alpha))
    shrunk, along = values[:, None] * damping, basis.T @ rowwise.targets
    duals = np.moveaxis(np.tensordot(basis, shrunk[..., None] * along[:, None], 1), 1, 0)
    power, squared = norms(along.T) ** 2, basis**2
    # The error of each row's dual, from the factorisation and then from the decomposition.
    energy, size = np.sqrt(power @ shrunk), np.linalg.norm(rowwise.reach * duals, axis=(1, 2))
    by_row = np.sqrt(squared @ ((rowwise.reach[:, 0] ** 2 @ squared)[:, None] * shrunk**2))
    noise = rowwise.noise(energy, size, by_row, np.sqrt(squared @ shrunk))
    first = damping * (np.sqrt(values[0] * values)[:, None] if orthogonal else values[0])
    for left, right in ((first, damping), (damping, first)):
        noise += 2 * EPS * np.sqrt(squared @ left**2 * (power @ right**2) / n)
    total, error = np.zeros((2, len(alphas)))
    for _, ranks in groups.batches(max(BLOCK // n, 1)):
        for some, block in outers(basis[ranks], shrunk):
            inverse, condition = inverted(block)
            squares = np.square(inverse @ duals[some][:, ranks]).sum(axis=(2, 3))
            lost = np.linalg.norm(inverse * noise.T[some][:, ranks][:, :, None], axis=(2, 3))
            total[some] += squares.sum(axis=1)
            error[some] += 2 * (np.sqrt(squares) * lost + EPS * condition * squares).sum(axis=1)
    return np.where(error <= PROMISE * total, total, np.nan)
