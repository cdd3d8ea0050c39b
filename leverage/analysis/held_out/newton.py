"""Every group left out of a logistic model by one Newton step (statements 23 and 26).

With Z the whitened Jacobian of a group, R = √w SᵀZ and b = Zᵀwδ, the whitened step is
(I − RᵀR)⁻¹b = b + Rᵀ(I − RRᵀ)⁻¹Rb. Neither form inverts B, which is singular for softmax.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from leverage.analysis.held_out.base import BLOCK, Route
from leverage.analysis.held_out.batch import Batch, Layout, Stack
from leverage.data.groups import Groups
from leverage.linalg.arrays import Array, check_size, norms
from leverage.linalg.factors import Factor, Triangular, cholesky, triangle
from leverage.linalg.problem import Frame
from leverage.linalg.spectrum import Spectrum
from leverage.linalg.stacks import inflate, outer
from leverage.models.linear import Linear
from leverage.models.linearised import Batches, Linearised

SLACK = 1e-8
"""The share of the curvature that must remain without a group for a step to be taken."""


def _factor(at: Linearised) -> Factor:
    """Of the Hessian: by Cholesky, or by QR where that would leave under half of the digits."""
    theta, size = at.theta, at.theta.size
    check_size((size, size), "The Hessian", "Use fewer features, or model.forget for a few rows.")
    units = np.eye(size).reshape(size, *theta.shape)
    penalty = np.array([at.model._penalise(unit).ravel() for unit in units])
    matrix = at.gauss_newton() + penalty
    with suppress(np.linalg.LinAlgError):
        factor = cholesky(matrix)
        if (factor.upper.diagonal() ** 2 > SLACK * matrix.diagonal()).all():
            return factor
    values, basis = Spectrum.of_matrix(penalty)
    upper = (basis * np.sqrt(values)).T
    for root in at.roots():
        upper = triangle(np.concatenate([upper, root]))
    return Triangular.of(upper)


class OneStep(Route):
    """One Newton step for each group, and a refit for the chosen ones and where no step exists.

    Attributes:
        at: The full model on its rows.
    """

    def __init__(self, model: Linear, groups: Groups, chosen: Array) -> None:
        super().__init__(model, groups)
        self.at = Linearised(Batches(model, self.rows), model._theta)
        self.factor = model._inverse() or _factor(self.at)
        self.rank = self.factor.whiten(np.zeros((1, model._theta.size))).shape[1]
        self.outputs = self.at.outputs.copy()
        self.hat, slack = np.empty((2, len(groups)))
        self.distance = np.empty((len(groups), 1))
        for batch in self._batches():
            steps, slack[batch.which], self.hat[batch.which], moved = self._steps(batch)
            self.distance[batch.which, 0] = norms(steps.T) ** 2
            if moved is None:
                moved = batch.joined(Stack.own, self._unwhitened(steps))
            self.outputs[batch.ranks] += moved
        for group in np.flatnonzero(chosen | (slack < SLACK) | self._sole).tolist():
            self._refit(group)

    @cached_property
    def _sole(self) -> Array:
        """(G,), whether a group holds every row of a class that has weight."""
        out, weighty = np.zeros(len(self.groups), dtype=bool), self.weights > 0
        for label in np.unique(self.targets[weighty]):
            holders = self.groups.codes[weighty & (self.targets[:, 0] == label)]
            out[holders[0]] |= (holders == holders[0]).all()
        return out

    def _batches(self) -> Iterator[Batch]:
        height = max(4 * BLOCK // (self.rank * self.model._width), 1)
        layout = Layout(
            Frame(self.model._lead), height, max(height, self.rank // self.model._width)
        )
        for which, ranks in self.groups.batches(height):
            yield Batch(which, ranks, self.rows.stored, layout)

    @cached_property
    def _root(self) -> Array:
        """(p, c·r), the factor written out."""
        return self.factor.unwhiten(np.eye(self.rank)).reshape(len(self.model._theta), -1)

    def _white(self, stack: Stack) -> Array:
        """(k·m, c, r), the whitened Jacobian."""
        c = self.model._width
        if stack.thin:
            return stack.times(self._root).reshape(-1, c, self.rank)
        return self.factor.whiten(np.kron(stack.dense, np.eye(c))).reshape(-1, c, self.rank)

    def _steps(self, batch: Batch) -> tuple[Array, Array, Array, Array | None]:
        """The whitened steps (k, r), slacks, hat values, and the outputs' moves if at hand."""
        model, (k, m) = self.model, batch.ranks.shape
        hat = force = np.zeros(())
        for stack in batch.stacks():
            rows, white = stack.ranks.ravel(), self._white(stack)
            weights, root = self.weights[rows, None], model._loss.root(self.at.outputs[rows], white)
            root = (np.sqrt(weights)[..., None] * root).reshape(k, -1, self.rank)
            white = white.reshape(k, -1, self.rank)
            force = force + white.mT @ (weights * self.at.delta[rows]).reshape(k, -1, 1)
            if m * model._width <= self.rank:
                hat = outer(root)
                inflated, slack = inflate(hat, root @ force)
                steps = force + root.mT @ inflated
                moved = (white @ steps).reshape(k, m, -1)
                return steps[..., 0], slack, np.einsum("kii->k", hat), moved
            hat = hat + root.mT @ root
        steps, slack = inflate(hat, force)
        return steps[..., 0], slack, np.einsum("kii->k", hat), None

    def _unwhitened(self, steps: Array) -> Array:
        return self.factor.unwhiten(steps.T).T.reshape(len(steps), *self.model._theta.shape)

    def _refit(self, group: int) -> None:
        model, ranks = self.model, self.groups.ranks(group)
        gone, rest, _ = self.rows.divide(self.groups.mask(group, self.rows))
        try:
            retrained = model._retrained(gone, rest)
        except ValueError:
            if not self._sole[group]:
                raise
            # The free intercept of the class that is gone runs to −∞ (statement 29).
            self.lost[group], self.outputs[ranks], self.distance[group] = True, np.nan, np.nan
            self.known[group] = np.full(model._theta.shape, np.nan)
            return
        assert retrained is not None
        self.known[group] = change = model._theta - retrained._theta
        self.outputs[ranks] = Linearised(Batches(model, gone), retrained._theta).outputs
        self.distance[group] = np.vdot(
            change, self.at.curvature()(change) + model._penalise(change)
        )

    def _changes(self) -> Iterator[tuple[Array, Array]]:
        for batch in self._batches():
            yield batch.which, -self._unwhitened(self._steps(batch)[0])

    def studentized(self) -> Array:
        """(n,), √(2wℓ + wδᵀΔz) for the move Δz of the row's own logits."""
        at = self.at
        gained = np.einsum("ic,ic->i", at.delta, self.outputs - at.outputs)
        size = np.sqrt(self.weights * np.maximum(2 * at.losses + gained, 0))
        return np.asarray(size * (2 * self.targets[:, 0] - 1) if self.model._flat else size)

    def variances(self) -> Array:
        p, c = self.model._theta.shape
        # Softmax does not see what all classes have in common, so that is taken out.
        units = np.kron(np.eye(p), np.eye(c) - (c > 1) / c)
        return np.asarray(norms(self.factor.whiten(units).T) ** 2).reshape(p, c)
