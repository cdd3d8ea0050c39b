"""Every group left out of a wide ridge model, in the n rows.

There 1 − h is small for every row, so it must not come from a subtraction. With G the inverse of
XXᵀ + alpha I under the intercept's constraint, I − hat = alpha G and the residuals are −alpha a for
a = Gy. Then alpha cancels: a group's held-out residuals are −G_gg⁻¹a_g, also at alpha = 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leverage.analysis.held_out.base import BLOCK
from leverage.analysis.held_out.exact import ExactRoute
from leverage.data.groups import Groups
from leverage.linalg.arrays import EPS, Array, check_size, norms, rounding
from leverage.linalg.factors import Factor, Triangular, cholesky, triangle
from leverage.linalg.problem import Problem
from leverage.linalg.solution import TOLERANCE, Solution
from leverage.linalg.solvers.dual import Kernel, _products
from leverage.linalg.stacks import inverted
from leverage.models.ridge import Ridge


def roots(problem: Problem) -> Array:
    """(n, 1), √weight."""
    y, weights = problem.rows.targets()
    return (np.ones(len(y)) if weights is None else np.sqrt(weights))[:, None]


def kernel_of(problem: Problem, root: Array | None = None) -> Array:
    """XXᵀ for the centred rows, each times its `root`."""
    n = problem.rows.shape[0]
    check_size((n, n), "The kernel of the rows", "Use fewer rows, or model.forget for a few.")
    kernel = _products(problem, np.ones(n))[0]
    return kernel if root is None or not problem.rows.weighted else root * kernel * root.T


def columns(problem: Problem) -> Iterator[Array]:
    """The centred rows times √weight, a few columns at a time."""
    (n, _), shift, start = problem.rows.shape, problem.frame.x_shift, 0
    weights = problem.rows.targets()[1]
    for x in problem.rows.columns(max(BLOCK // n, n)):
        centred = x if shift is None else x - shift[start : start + x.shape[1]]
        yield centred if weights is None else np.sqrt(weights)[:, None] * centred
        start += x.shape[1]


@dataclass(frozen=True, eq=False)
class RowInverse:
    """G = VVᵀ, for rows and targets scaled by √weight.

    Attributes:
        white: V, (n, n).
        level: (lead, n), the map from targets to the intercept.
        targets: (n, c).
        reach: (n, 1), the square roots of the diagonal that was factored.
        orthogonal: Whether that was by QR, which does not square the condition number.
    """

    white: Array
    level: Array
    targets: Array
    reach: Array
    unit: float
    orthogonal: bool

    @classmethod
    def of(cls, problem: Problem, orthogonal: bool, fitted: Factor | None = None) -> "RowInverse":
        """`LinAlgError` if the rows are dependent and there is no penalty to hold them."""
        (n, d), y, root = problem.rows.shape, problem.rows.targets()[0], roots(problem)
        ones = root[:, : problem.frame.lead]
        # Centred rows are dependent. A column of ones cures that, and the constraint ignores it.
        if orthogonal:
            upper = np.zeros((n, n))
            for x in columns(problem):
                upper = triangle(np.concatenate([upper, x.T]))
            size = np.linalg.norm(upper) / (n**0.5 * np.linalg.norm(root))
            stacked = np.concatenate([upper, size * ones.T, problem.alpha**0.5 * np.eye(n)])
            factor = Triangular.of(triangle(stacked))
        elif isinstance(fitted, Kernel) and not fitted.dead.size:
            factor = fitted.inverse
        else:
            kernel = kernel_of(problem, root)
            kernel += kernel.trace() / (n * np.square(root).sum()) * (ones @ ones.T)
            factor = cholesky(kernel, problem.alpha)
        white = factor.whiten(np.eye(n))
        along = white.T @ ones
        level = white @ along / norms(along) ** 2
        white -= level @ along.T
        if not np.abs(white).max() < 1e140:
            raise np.linalg.LinAlgError("the rows are dependent")
        targets, reach = root * (y - problem.frame.y_shift), norms(factor.upper)[:, None]
        return cls(white, level.T, targets, reach, rounding(d), orthogonal)

    def noise(self, energy: Array, dual: Array, by_row: Array, whitened: Array | float) -> Array:
        """The error of a linear function of the targets, given the norms ‖Vᵀy‖ and ‖reach ∘ a‖.

        `by_row` is the norm of its weights times `reach`, and `whitened` their norm times V⁻¹.
        """
        terms = by_row * energy + whitened * dual if self.orthogonal else by_row * dual
        return np.asarray(self.unit * terms)


class Dual(ExactRoute):
    """The shortcut in the n rows.

    Attributes:
        doubtful: (G,), the groups for which it may be less accurate than `TOLERANCE`.
    """

    def __init__(self, model: Ridge, groups: Groups, solution: Solution, orthogonal: bool) -> None:
        super().__init__(model, groups, solution)
        self.rowwise = rowwise = RowInverse.of(self.problem, orthogonal, solution.factor)
        alpha, reach, self.root = model.alpha, rowwise.reach, np.sqrt(self.weights)[:, None]
        self.inverse = rowwise.white @ rowwise.white.T
        energy = rowwise.white.T @ rowwise.targets
        dual, energy = rowwise.white @ energy, norms(energy)
        self.pushes, size = np.empty(dual.shape), norms(reach * dual)
        error, moved = np.empty((2, len(groups), model._width))
        for which, ranks in groups.batches(max(BLOCK // model.n, 1)):
            rows = self.inverse[ranks]
            inverse, condition = inverted(self.inverse[ranks[:, :, None], ranks[:, None]])
            self.pushes[ranks] = push = inverse @ dual[ranks]
            moved[which] = np.linalg.norm(reach * (rows.mT @ push), axis=1)
            by_row = np.linalg.norm(inverse @ rows * reach.T, axis=(1, 2))[:, None]
            whitened = np.sqrt(np.einsum("kii->k", inverse))[:, None]
            error[which] = rowwise.noise(energy, size + moved[which], by_row, whitened)
            error[which] += EPS * condition[:, None] * np.linalg.norm(push, axis=1)
        self.residual, before = -self.pushes / self.root, -alpha * dual / self.root
        self.outputs, self.fitted = self.targets + self.residual, self.targets + before
        self.slack = groups.sums(alpha * self.inverse.diagonal())
        self.hat = groups.sizes - self.slack
        self.distance = np.maximum(self._summed(self.residual, self.residual - before), 0)
        self.total = alpha * energy**2
        left = energy**2 - groups.sums(dual * self.pushes)
        self.objective = alpha * left
        self.lost[:] = not alpha
        coef = rowwise.noise(energy, size + moved, norms(np.ravel(reach * rowwise.white)), 1.0)
        coef *= min(1.0, max(self.hat.sum() - self.frame.lead, EPS) ** 0.5)
        sure = (error <= TOLERANCE * self._size()) & (coef <= TOLERANCE * self._coef_size())
        if alpha and not groups.given:
            sure &= left >= energy**2 / 100
        # Here it is a small hat value that comes from a subtraction.
        faint = groups.sums(1.0 * ~(alpha * self.inverse.diagonal() < 1 - 1e-4)) > 0
        self.doubtful = ~sure.all(axis=1) | faint

    def _coef_size(self) -> Array:
        """(c,), what an error in the coefficients is relative to; a far origin magnifies it."""
        theta, shift = self.model._theta, self.frame.x_shift
        size = norms(theta[self.frame.lead :])
        if shift is None:
            return size
        return np.asarray(np.fmin(size, (size + np.abs(theta[0])) / np.abs(shift).max()))

    @cached_property
    def freedom(self) -> float:
        return float(self.slack.sum())

    def _spent(self) -> Array:
        return np.asarray(self.model.alpha * norms(self.inverse) ** 2 / self.inverse.diagonal())

    def _changes(self) -> Iterator[tuple[Array, Array]]:
        n, lead, c = self.model.n, self.frame.lead, self.model._width
        maps = np.concatenate([self.rowwise.level, self.root * self.inverse]).T
        count = max(BLOCK // (self.problem.size * c), n // (4 * c), 1)
        for first in range(0, len(self.groups), count):
            which = np.arange(first, min(first + count, len(self.groups)))
            ranks = map(self.groups.ranks, which.tolist())
            duals = np.hstack([maps[rows].T @ self.pushes[rows] for rows in ranks])
            steps, start = np.zeros((self.problem.size, duals.shape[1])), lead
            for block in self.problem.blocks():
                rows = duals[start : start + len(block.y)]
                steps += self.frame.transposed_times(block.x, rows)
                start += len(rows)
            steps[:lead] = duals[:lead]
            yield which, self.frame.unshifted(steps).reshape(-1, len(which), c).swapaxes(0, 1)

    def response(self, direction: Array) -> Array:
        direction, lead = self._in_frame(direction), self.frame.lead
        moved = self.problem.outputs(np.concatenate([0 * direction[:lead], direction[lead:]]))
        level = self.rowwise.level.T @ direction[:lead]
        return np.asarray(self.inverse @ (self.root * moved) + level)

    def leverages(self, ranks: Array) -> Array:
        return np.asarray(-self.model.alpha * self.inverse[ranks])

    def variances(self) -> Array:
        if not self.model.alpha:
            return np.full((self.problem.size, 1), np.nan)
        seen = [norms(self.rowwise.white.T @ x) ** 2 for x in columns(self.problem)]
        origin = self.frame.design(np.zeros((self.frame.lead, self.rows.shape[1])))
        first = [norms(self.solution.factor.whiten(row[None]).T) ** 2 for row in origin]
        return np.concatenate([*first, (1 - np.concatenate(seen)) / self.model.alpha])[:, None]
