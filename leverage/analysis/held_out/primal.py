"""Every group left out of a ridge model, from one whitening of the rows (statement 6).

With Z the whitened rows of a group and e its residuals, both times √weight, the held-out residuals
are (I − ZZᵀ)⁻¹e. The solution's probes say how many digits that loses for each group.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from leverage.analysis.held_out.base import BLOCK
from leverage.analysis.held_out.batch import Batch, Layout, Stack
from leverage.analysis.held_out.exact import ExactRoute
from leverage.analysis.held_out.inverse import Inverse
from leverage.analysis.held_out.reader import Reader
from leverage.data.groups import Groups
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.solution import PROBES, TOLERANCE, Solution
from leverage.linalg.stacks import inflate, scatter
from leverage.models.ridge import Ridge


@dataclass(frozen=True, eq=False)
class Shortcut:
    """The work on one batch, for a solution θ (p, c) that `columns` holds before its probes."""

    inverse: Inverse
    columns: Array

    def __call__(self, batch: Batch) -> tuple[Array, Array]:
        """For each row, how its outputs move and the images of `columns`. For each group, its
        slack, its hat value, and the size of the terms that sum to that."""
        if batch.size > self.inverse.rank:
            hat, force = batch.total(self._moments)
            inflated, slack = inflate(hat, force)
            by_row = batch.joined(self._images, self.inverse.unwhiten(inflated))
            trace = np.einsum("kii->k", hat)
            return by_row, np.array([slack, trace, trace])
        (stack,) = batch.stacks()
        images, root = stack.times(self.columns), stack.root
        residual = root * (images[..., : stack.y.shape[2]] - stack.y)
        # The kernel is without weights, so that a row may have none.
        for kernel, sizes in self.inverse.kernels(stack):
            inflated, slack = inflate(hat := root * kernel * root.mT, residual)
            terms = np.einsum("ki,ki->k", root[..., 0] ** 2, sizes)
            if (8 * EPS * terms <= TOLERANCE * slack).all():
                break
        by_row = np.concatenate([kernel @ (root * inflated), images], axis=2)
        return by_row, np.array([slack, np.einsum("kii->k", hat), terms])

    def _moments(self, stack: Stack) -> tuple[Array, Array]:
        white = stack.root * self.inverse.white(stack)
        residual = stack.times(self.columns[:, : stack.y.shape[2]]) - stack.y
        return white.mT @ white, white.mT @ (stack.root * residual)

    def _images(self, stack: Stack, steps: Array) -> Array:
        return np.concatenate([stack.own(steps), stack.times(self.columns)], axis=2)


def _solved(inverse: Inverse, force: Array, batch: Batch) -> Array:
    """(k, p, c), H⁻¹ Σ aᵀ force over each group."""
    if batch.size > inverse.rank:
        return inverse.solve(*batch.total(lambda stack: (stack.pulled(force[stack.ranks]),)))
    (stack,) = batch.stacks()
    return inverse.solved(stack, force[stack.ranks])


def _change(inverse: Inverse, force: Array, batch: Batch) -> Array:
    steps = _solved(inverse, force, batch)
    if batch.layout.frame.x_shift is not None:
        steps[:, 0] -= batch.layout.frame.x_shift @ steps[:, 1:]
    return steps


def _coef_squares(inverse: Inverse, force: Array, batch: Batch) -> Array:
    return norms(_solved(inverse, force, batch)[:, batch.layout.frame.lead :, 0].T) ** 2


def _probes(solution: Solution) -> Array:
    """The column and target probes; no row sees noise in a null space.

    An error goes with the square of their share of the weakest direction, so where chance made
    that share small, it is raised to the typical one.
    """
    probes, scale = solution.probes[:, : 2 * PROBES].copy(), solution.scale[:, None]
    scaled = scale * probes[:, :PROBES]
    weakest = scaled[:, [norms(scaled).argmax()]] / norms(scaled).max()
    solved = solution.factor.solve(scale * weakest)
    shares = weakest.T @ scaled / norms(scale * solved)
    if 0 < (typical := np.linalg.norm(shares) / PROBES**0.5) < 1:
        probes[:, :PROBES] += solved * shares * (1 / typical - 1)
    return probes


class Primal(ExactRoute):
    """The shortcut in the p parameters.

    Attributes:
        doubtful: (G,), the groups for which it may be less accurate than `TOLERANCE`.
        blurred: (G,), those of them whose outputs and statistics are sure, but not their change.
        mild: (G,), those whose removal changes neither the curvature nor the objective by much.
            For them it is as good as the factorisation of a refit.
    """

    def __init__(self, model: Ridge, groups: Groups, solution: Solution) -> None:
        super().__init__(model, groups, solution)
        self.factor, c, p = solution.factor, model._width, self.problem.size
        self.inverse = Inverse(self.factor, p, not solution.orthogonal, self.rows.entries)
        self.probes = _probes(solution)
        self.height = max(BLOCK // p, min(p, 1024 if self.rows.sparse else 256))
        width = max(self.height, self.inverse.rank)
        self.reader = Reader(self.rows, groups, Layout(self.frame, self.height, width))
        shortcut = Shortcut(self.inverse, np.concatenate([solution.theta, self.probes], axis=1))
        # By columns, since NumPy is slow over a short last axis.
        by_row, by_group = np.empty((2 * (c + PROBES), model.n)).T, np.empty((3, len(groups)))
        for which, ranks, values in self.reader.each(shortcut):
            by_row[ranks], by_group[:, which] = values
        moved, images, probed = by_row[:, :c], by_row[:, c : 2 * c], by_row[:, 2 * c :]
        self.slack, self.hat = by_group[0], np.minimum(by_group[1], groups.sizes)
        before = images - (self.targets - self.frame.y_shift)
        self.fitted = images + self.frame.y_shift
        self.outputs, self.residual = self.fitted + moved, before + moved
        self.distance = np.maximum(self._summed(self.residual, moved), 0)
        self.total = self.weights @ before**2
        self.total += model.alpha * norms(solution.theta[model._lead :]) ** 2
        self.objective = self.total - self._summed(self.residual, before)
        self._judge(probed, by_group[2])

    def _judge(self, probed: Array, terms: Array) -> None:
        """Follow the noise of `Solution` through each deletion, to its outputs and coefficients."""
        solution = self.solution
        weights, sums = self.weights, self.groups.sums
        # A column probe is H⁻¹(scale ∘ ξ), so its image measures a step without forming it.
        along = sums(probed[:, None, :PROBES] * (weights[:, None] * self.residual)[..., None])
        step = norms(along.T).T / PROBES**0.5
        column, target = (
            np.sqrt(sums(weights * norms(part.T) ** 2) / PROBES)[:, None]
            for part in (probed[:, :PROBES], probed[:, PROBES:])
        )
        size, share = norms(solution.scale[:, None] * solution.theta), np.sqrt(self.hat)[:, None]
        held = np.sqrt(self._summed(self.residual, self.residual))
        u = solution.noise[0] + solution.unit * (share * held if solution.orthogonal else step)
        v = solution.noise[1] + solution.unit * (step if solution.orthogonal else 0.0)
        own = EPS * (self._terms(share * size) + terms[:, None] * held)
        outputs = (u * column + v * target + own) * (5 / self.slack[:, None] - 3)
        reach = norms(solution.scale[:, None] * self.probes).reshape(2, PROBES).mean(axis=1)
        coef = 2 * (u - solution.noise[0]) * reach[0] + (v - solution.noise[1]) * reach[1]
        coef = (coef + column * outputs) * self._exposure(size)
        sure = outputs <= TOLERANCE * self._size()
        kept = self.objective >= self.total / 100
        if not self.groups.given:  # the statistics of a row divide by these two
            sure &= kept & (solution.unit <= TOLERANCE * self.slack)[:, None]
        self.doubtful = ~(sure & (coef <= TOLERANCE * (size + step))).all(axis=1)
        self.blurred = self.doubtful & (sure & kept).all(axis=1)
        self.mild = (self.slack >= 0.25) & kept.all(axis=1)

    def _terms(self, limit: Array) -> Array:
        """(G, c), the size of the terms that sum to a group's outputs, or this limit on it."""
        if not self.rows.sparse:  # a sparse row meets few coefficients, so the limit is far off
            return limit
        squares = self.solution.theta**2
        rows = np.concatenate([self.frame.times(b.x**2, squares) for b in self.problem.blocks()])
        return np.sqrt(self.groups.sums(self.weights[:, None] * rows))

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

    def _force(self) -> Array:
        """(n, c), whose product with H⁻¹Aᵀ over a group is its change; 0 if that is `mended`."""
        force = -self.weights[:, None] * self.residual
        force[np.isin(self.groups.codes, list(self.mended))] = 0.0
        return np.asarray(force)

    def _changes(self) -> Iterator[tuple[Array, Array]]:
        for which, _, change in self.reader.each(partial(_change, self.inverse, self._force())):
            yield which, change

    def response(self, direction: Array) -> Array:
        moved = self.problem.outputs(self.factor.solve(self._in_frame(direction)))
        return np.asarray(np.sqrt(self.weights)[:, None] * moved)

    def leverages(self, ranks: Array) -> Array:
        """They only propose rows for a real deletion, so X is not checked again."""
        rows, root = replace(self.rows, store=copy(self.rows.store)), np.sqrt(self.weights)
        rows.store.watched = False
        solved = self.factor.solve(self.frame.design(rows.take(ranks).x).T * root[ranks])
        return np.asarray(root * replace(self.problem, rows=rows).outputs(solved).T)

    def scatter(self) -> Array:
        change = partial(_change, self.inverse, self._force())
        total = self.reader.total(lambda batch: scatter(change(batch)))
        return total + scatter(np.array([*self.mended.values()])) if self.mended else total

    def _spent(self) -> Array:
        squares, force = np.empty(len(self.groups)), np.sqrt(self.weights)[:, None]
        for which, _, values in self.reader.each(partial(_coef_squares, self.inverse, force)):
            squares[which] = values
        return np.asarray(1 - self.model.alpha * squares / np.where(self.slack, self.slack, 1.0))

    def variances(self) -> Array:
        p, parts = self.problem.size, []
        for start in range(0, p, self.height):
            units = np.eye(min(self.height, p - start), p, start)
            if start == 0 and self.frame.x_shift is not None:
                units[0, 1:] = -self.frame.x_shift
            parts.append(norms(self.factor.whiten(units).T) ** 2)
        return np.concatenate(parts)[:, None]
