"""The held-out squares of ridge for many penalties, from one decomposition in the n rows.

It diagonalises G, the inverse of XXᵀ + alpha I under the intercept's constraint; see `dual`.
"""

from typing import NamedTuple, Self

import numpy as np

from leverage.analysis.held_out import penalties
from leverage.analysis.held_out.base import BLOCK
from leverage.analysis.held_out.dual import RowInverse, columns, kernel_of, roots
from leverage.data.groups import Groups
from leverage.linalg.arrays import EPS, Array, gaussian, norms, rounding
from leverage.linalg.problem import Problem
from leverage.linalg.stacks import inverted, outers

PROBES = 3
"""Random errors that are followed through to the squares."""
MARGIN = 8
"""An error counts as this many times the spread that the probes show."""
SMALL = 1e-4
"""The share of the largest eigenvalue of XXᵀ below which one is measured again on the rows."""


class Modes(NamedTuple):
    """G = basis · diag(shrunk) · basisᵀ for each of A penalties.

    Attributes:
        shrunk: (r, A).
        left, right: (r, A). The decomposition leaves an error in G of about ε/√n times
            leftⱼ · rightₖ + rightⱼ · leftₖ between modes j and k.
        reach: (n,), the norms of the rows that were decomposed.
    """

    basis: Array
    shrunk: Array
    left: Array
    right: Array
    reach: Array

    @classmethod
    def of_kernel(cls, problem: Problem, alphas: Array) -> Self:
        """The quick way. XXᵀ blurs its small eigenvalues, but hardly the space that they span."""
        root, lead = roots(problem), problem.frame.lead
        kernel = kernel_of(problem, root)
        squares = kernel.diagonal().copy()
        blur = np.linalg.norm(kernel) / len(kernel) ** 0.5 + 3 * squares.max()  # of its own sums
        ones = root[:, :lead] / norms(root)
        # Project out the constraint's direction, and give it the one negative eigenvalue.
        side = kernel @ ones
        side -= ones * (np.vdot(ones, side) - squares.mean()) / 2
        kernel -= np.hstack([ones, side]) @ np.hstack([side, ones]).T
        values, basis = np.linalg.eigh(kernel)
        if not values[-1] > 0:
            raise np.linalg.LinAlgError("the rows are all alike")
        values, basis = values[lead:], basis[:, lead:] - ones @ (ones.T @ basis[:, lead:])
        sizes, top = np.full(len(values), values[-1] / 2 + blur), values[-1]
        floor, count = len(kernel) * EPS * sizes[0], len(values)
        while count := int(np.searchsorted(values[:count], SMALL * top - alphas[0])):
            parts = (x.T @ basis[:, :count] for x in columns(problem))
            values[:count], turn = np.linalg.eigh(sum(part.T @ part for part in parts))
            basis[:, :count], top = basis[:, :count] @ turn, values[count - 1]
            sizes[:count], count = abs(top) + floor, count - 1
        shrunk = 1 / np.add.outer(np.maximum(values, 0), alphas)
        return cls(basis, shrunk, sizes[:, None] * shrunk, shrunk, np.sqrt(squares))

    @classmethod
    def of_factor(cls, problem: Problem, alphas: Array) -> Self:
        """By QR and the SVD, for rows of unlike size. A penalty δ more gives G(I + δG)⁻¹."""
        rowwise = RowInverse.of(problem, orthogonal=True)
        basis, singular, _ = np.linalg.svd(rowwise.white)
        rank = len(basis) - problem.frame.lead
        singular = singular[:rank, None]
        damping = 1 / (1 + singular**2 * (alphas - problem.alpha))
        left = singular[0] * singular * damping
        return cls(basis[:, :rank], singular**2 * damping, left, damping, rowwise.reach[:, 0])


def _response(groups: Groups, y: Array, held: Array, pull: Array, q: Array) -> Array:
    """(n, A), the w for which an error pqᵀ + qpᵀ in G moves the squares by 2 pᵀw.

    `held` is the held-out residuals (n, A, c), and `pull` is G_gg⁻¹ times them.
    """
    by_held, by_pull = (groups.sums(q[..., None] * a) for a in (held, pull))
    out = pull * (q.T @ y - by_held[groups.codes]) - held * by_pull[groups.codes]
    return np.asarray((out + y[:, None] * by_pull.sum(axis=0)).sum(axis=2))


def wide_squares(problem: Problem, groups: Groups, alphas: Array, orthogonal: bool) -> Array:
    """(A,), Σ w e² of the held-out residuals; NaN where it may be inaccurate."""
    modes = (Modes.of_factor if orthogonal else Modes.of_kernel)(problem, alphas)
    basis, shrunk, n = modes.basis, modes.shrunk, len(groups.codes)
    y = roots(problem) * (problem.rows.targets()[0] - problem.frame.y_shift)
    duals = np.moveaxis(np.tensordot(basis, shrunk[..., None] * (basis.T @ y)[:, None], 1), 1, 0)
    (held, pull), error = np.empty((2, *duals.shape)), np.zeros(len(alphas))
    for _, ranks in groups.batches(max(BLOCK // n, 1)):
        for some, block in outers(basis[ranks], shrunk):
            inverse, condition = inverted(block)
            held[some, ranks] = residual = inverse @ duals[some, ranks]
            pull[some, ranks] = inverse @ residual
            error[some] += 2 * EPS * np.einsum("ak,akmc->a", condition, residual**2)
    total, parts = np.square(held).sum(axis=(1, 2)), (held.swapaxes(0, 1), pull.swapaxes(0, 1))
    # The rows' own rounding is an error of the same form as the decomposition's.
    rounded = norms(modes.reach[:, None] * basis)[:, None] * shrunk
    for left, right in ((modes.left, modes.right), (rounded, np.sqrt(shrunk))):
        drawn = (basis @ (right * probe[:, None]) for probe in gaussian(PROBES, len(shrunk)))
        moved = [left * (basis.T @ _response(groups, y, *parts, q)) for q in drawn]
        error += MARGIN * rounding(problem.size) * norms(np.vstack(moved)) / (PROBES * n) ** 0.5
    return np.where(error <= penalties.PROMISE * total, total, np.nan)
