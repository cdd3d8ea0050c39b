"""Every group left out of a ridge model, from one whitening of the rows (statement 6).

With Z the whitened rows of a group and e its residuals, both times √weight, the held-out residuals
are (I − ZZᵀ)⁻¹e. The solution's probes say how many digits that loses for each group.
"""

from collections.abc import Iterator

import numpy as np

from leverage.analysis.held_out.base import BLOCK
from leverage.analysis.held_out.exact import ExactRoute
from leverage.analysis.held_out.reader import Reader, Stack
from leverage.data.groups import Groups
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.solution import PROBES, TOLERANCE, Solution
from leverage.linalg.stacks import inflate, outer
from leverage.models.ridge import Ridge


def held_out(white: Array, root: Array, residual: Array) -> tuple[Array, Array, Array]:
    """How each group's outputs move when it goes, with its slack and its total hat value.

    `white` (k, m, r) and `residual` (k, m, c) are without weights, so a row may have none.
    """
    kernel = outer(white)
    hat = root * kernel * root.mT
    inflated, slack = inflate(hat, root * residual)
    return kernel @ (root * inflated), slack, np.einsum("kii->k", hat)


class Primal(ExactRoute):
    """The shortcut in the p parameters.

    Attributes:
        doubtful: (G,), the groups for which it may be less accurate than `TOLERANCE`.
        mild: (G,), those whose removal changes neither the curvature nor the objective by much.
            For them it is as good as the factorisation of a refit.
    """

    def __init__(self, model: Ridge, groups: Groups, solution: Solution) -> None:
        super().__init__(model, groups, solution)
        self.factor, c = solution.factor, model._width
        self.probes = solution.probes[:, : 2 * PROBES]  # no row sees noise in a null space
        self.columns = np.concatenate([solution.theta, self.probes], axis=1)
        self.rank = self.factor.whiten(np.zeros((1, self.problem.size))).shape[1]
        self.height = max(BLOCK // self.problem.size, min(self.problem.size, 256))
        self.reader = Reader(self.rows, self.frame, max(self.height, self.rank))
        self.centred = self.targets - self.frame.y_shift
        self.images = np.empty((model.n, self.columns.shape[1]))
        moved = np.empty((model.n, c))
        self.slack, self.hat = np.empty(len(groups)), np.empty(len(groups))
        for which, ranks in groups.batches(self.height):
            route = self._in_rows if ranks.shape[1] <= self.rank else self._in_parameters
            moved[ranks], self.slack[which], self.hat[which] = route(ranks)
        self.hat = np.minimum(self.hat, groups.sizes)
        before = self.images[:, :c] - self.centred
        self.fitted = self.images[:, :c] + self.frame.y_shift
        self.outputs, self.residual = self.fitted + moved, before + moved
        self.distance = np.maximum(self._summed(self.residual, moved), 0)
        self.total = self.weights @ before**2
        self.total += model.alpha * norms(solution.theta[model._lead :]) ** 2
        self.objective = self.total - self._summed(self.residual, before)
        self._judge()

    def whiten(self, stack: Stack) -> Array:
        return stack.stacked(self.factor.whiten(stack.flat))

    def _residual(self, stack: Stack) -> Array:
        """The full model's residuals. It also notes the images of θ and of the probes."""
        self.images[stack.ranks] = images = stack.stacked(stack.flat @ self.columns)
        return np.asarray(images[..., : self.model._width] - self.centred[stack.ranks])

    def _in_rows(self, ranks: Array) -> tuple[Array, Array, Array]:
        (stack,) = self.reader.stacks(ranks)
        return held_out(self.whiten(stack), stack.root, self._residual(stack))

    def _in_parameters(self, ranks: Array) -> tuple[Array, Array, Array]:
        hat = force = np.zeros(())
        for stack in self.reader.stacks(ranks):
            white = stack.root * self.whiten(stack)
            hat = hat + white.mT @ white
            force = force + white.mT @ (stack.root * self._residual(stack))
        inflated, slack = inflate(hat, force)
        steps = self.factor.unwhiten(np.concatenate(inflated, axis=1))
        steps = steps.reshape(len(steps), len(ranks), -1).swapaxes(0, 1)
        moved = np.concatenate(
            [stack.design @ steps for stack in self.reader.stacks(ranks)], axis=1
        )
        return moved, slack, np.einsum("kii->k", hat)

    def _judge(self) -> None:
        """Follow the noise of `Solution` through each deletion, to its outputs and coefficients."""
        solution, probed = self.solution, self.images[:, self.model._width :]
        weights, sums = self.weights, self.groups.sums
        # A column probe is H⁻¹(scale ∘ ξ), so its image measures a step without forming it.
        along = (self._summed(probed[:, [k]], self.residual) ** 2 for k in range(PROBES))
        step = np.sqrt(sum(along) / PROBES)
        column, target = (
            np.sqrt(sums(weights * norms(part.T) ** 2) / PROBES)[:, None]
            for part in np.hsplit(probed, 2)
        )
        size, share = norms(solution.scale[:, None] * solution.theta), np.sqrt(self.hat)[:, None]
        held = np.sqrt(self._summed(self.residual, self.residual))
        u = solution.noise[0] + solution.unit * (share * held if solution.orthogonal else step)
        v = solution.noise[1] + solution.unit * (step if solution.orthogonal else 0.0)
        own = EPS * (share * size + share**2 * held)
        outputs = (u * column + v * target + own) * (5 / self.slack[:, None] - 3)
        reach = norms(solution.scale[:, None] * self.probes).reshape(2, PROBES).mean(axis=1)
        coef = (u - solution.noise[0]) * reach[0] + (v - solution.noise[1]) * reach[1]
        coef = (coef + column * outputs) * self._exposure(size)
        sure = (outputs <= TOLERANCE * self._size()) & (coef <= TOLERANCE * (size + step))
        kept = self.objective >= self.total / 100
        if not self.groups.given:  # the statistics of a row divide by these two
            sure &= kept & (solution.unit <= TOLERANCE * self.slack)[:, None]
        self.doubtful = ~sure.all(axis=1)
        self.mild = (self.slack >= 0.25) & kept.all(axis=1)
        del self.images

    def _exposure(self, size: Array) -> Array:
        """(c,), how much more of the coefficients an error is than of them in scaled columns."""
        probes, lead = self.probes[:, :PROBES], self.frame.lead
        plain = np.linalg.norm(self.frame.unshifted(probes), axis=1)
        coef = norms(self.model._theta[lead:])
        shares = norms(plain[lead:]) / coef + plain[0] * lead / (
            coef + np.abs(self.model._theta[0])
        )
        return np.asarray(
            np.fmax(shares * size / np.linalg.norm(self.solution.scale[:, None] * probes), 1.0)
        )

    def _solved(self, force: Array) -> Iterator[tuple[Array, Array]]:
        """H⁻¹ Σ √w aᵀ force over each group, in blocks of shape (p, k, columns)."""
        for which, ranks in self.groups.batches(self.height):
            pulled = np.zeros(())
            for part, design, root in self.reader.stacks(ranks):
                pulled = pulled + np.einsum("kmp,kmc->pkc", design, root * force[part])
            yield which, self.factor.solve(pulled.reshape(len(pulled), -1)).reshape(pulled.shape)

    def _changes(self) -> Iterator[tuple[Array, Array]]:
        force = -np.sqrt(self.weights)[:, None] * self.residual
        force[np.isin(self.groups.codes, list(self.known))] = 0.0
        for which, steps in self._solved(force):
            steps = self.frame.unshifted(steps.reshape(len(steps), -1)).reshape(steps.shape)
            yield which, steps.swapaxes(0, 1)

    def _spent(self) -> Array:
        squares = np.empty(len(self.groups))
        for which, steps in self._solved(np.ones((self.model.n, 1))):
            squares[which] = norms(steps[self.frame.lead :, :, 0]) ** 2
        return np.asarray(1 - self.model.alpha * squares / np.where(self.slack, self.slack, 1.0))

    def variances(self) -> Array:
        p, parts = self.problem.size, []
        for start in range(0, p, self.height):
            units = np.eye(min(self.height, p - start), p, start)
            if start == 0 and self.frame.x_shift is not None:
                units[0, 1:] = -self.frame.x_shift
            parts.append(norms(self.factor.whiten(units).T) ** 2)
        return np.concatenate(parts)[:, None]
