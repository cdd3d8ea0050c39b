"""A model's summed loss on some rows, expanded around θ: gradient, Jacobian and curvature."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from leverage.data.rows import Rows
from leverage.linalg.arrays import Array
from leverage.models.base import BATCH, Model, Tape


class Batches:
    """Rows for many passes. They are copied if as small as a batch, and else read each time.

    Sparse rows stay sparse, as one batch, for a model that takes them so.
    """

    def __init__(self, model: Model, rows: Rows) -> None:
        self.model, self.rows = model, rows
        self.targets, weights = rows.targets()
        self.weights = np.ones(len(rows)) if weights is None else weights
        sparse = rows.sparse and model._takes_sparse and not rows.distributed
        self.height = len(rows) if sparse else model._batch
        self.kept = rows.stored(np.arange(len(rows))).x if sparse else None
        if not sparse and len(rows) <= max(model._batch, BATCH // rows.shape[1]):
            self.kept = rows.dense().x

    def inputs(self, size: int | None = None) -> Iterator[tuple[slice, Array]]:
        """The inputs, at most this many rows at a time, with their places among the rows."""
        size, start = size or self.height, 0
        if self.kept is None:
            parts = (block.x for block in self.rows.blocks(min(size, self.model._batch // 4 + 1)))
        else:
            parts = (self.kept[top : top + size] for top in range(0, len(self.rows), size))
        for x in parts:
            yield slice(start, start := start + x.shape[0]), x


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Linearised:
    """Σ wᵢ ℓᵢ around θ, without the penalty. The forward pass of a single batch is kept."""

    def __init__(self, batches: Batches, theta: Array) -> None:
        self.batches, self.theta = batches, theta
        self.model, self.loss = batches.model, batches.model._loss
        self._kept = None
        if len(batches.rows) <= batches.height:
            self._kept = list(self._tapes())

    def _tapes(self) -> Iterator[tuple[slice, Tape]]:
        if self._kept is not None:
            return iter(self._kept)
        return ((rows, self.model._tape(self.theta, x)) for rows, x in self.batches.inputs())

    @cached_property
    def outputs(self) -> Array:
        return _joined([tape.outputs for _, tape in self._tapes()])

    @cached_property
    def _targets(self) -> Array:
        """Broadcast in the outputs' memory order, in which a loss is twice as fast."""
        out = np.empty_like(self.outputs, self.batches.targets.dtype)
        out[:] = self.batches.targets
        return out

    @cached_property
    def losses(self) -> Array:
        return self.loss.value(self.outputs, self._targets)

    @cached_property
    def delta(self) -> Array:
        return self.loss.gradient(self.outputs, self._targets)

    def push(self, step: Array) -> Array:
        """J step."""
        return _joined([tape.push(step) for _, tape in self._tapes()])

    def pull(self, cotangent: Array) -> Array:
        """Jᵀ cotangent."""
        return self._summed(lambda rows, tape: tape.pull(cotangent[rows]))

    def gradient(self, weight: Array | float = 1.0) -> Array:
        """Σ w · weight · Jᵀδ (statement 24)."""
        return self.pull((self.batches.weights * weight)[:, None] * self.delta)

    def curvature(
        self, weight: Array | float = 1.0, slope: Array | None = None, hessian: bool = False
    ) -> Callable[[Array], Array]:
        """The product with Σ w Jᵀ(weight · B + slope · δδᵀ)J (statements 20 and 24).

        With `hessian` it includes Σ w · weight · δ·∇²f, which the Gauss-Newton form leaves out.
        """
        scale = (self.batches.weights * weight)[:, None]
        second = scale * self.delta if hessian else None
        parts: dict[int, tuple[Callable[[Array], Array], Array | None]] = {}

        def middle(rows: slice) -> Callable[[Array], Array]:
            plain, delta = self.loss.curvature(self.outputs[rows]), self.delta[rows]
            if slope is None:
                return lambda v: scale[rows] * plain(v)
            bent = (self.batches.weights * slope)[rows, None] * delta
            return lambda v: scale[rows] * plain(v) + bent * (delta * v).sum(axis=1, keepdims=True)

        def product(step: Array, rows: slice, tape: Tape) -> Array:
            if rows.start not in parts:  # a tape may keep what it made of the same δ
                parts[rows.start] = middle(rows), None if second is None else second[rows]
            return tape.product(step, *parts[rows.start])

        return lambda step: self._summed(lambda rows, tape: product(step, rows, tape))

    def preconditioner(self, shift: float) -> Callable[[Array], Array] | None:
        """A stand-in for the inverse of the Gauss-Newton curvature plus shift · I, or None.

        Most eigenvalues sit just above the shift, where conjugate gradients need no help, and
        a rough inverse would only scatter them. So it evens out the much larger ones alone.
        """
        if not shift:
            return None
        rows, tape = next(self._tapes())
        weights = self.batches.weights[rows] * len(self.batches.rows) / len(tape.outputs)
        return tape.preconditioner(self.loss, weights, 16 * shift)

    def jacobians(self) -> Iterator[tuple[slice, Array]]:
        """J in small blocks of shape (k, c, θ.size), with their places among the rows."""
        size = max(1, 2**21 // (self.theta.size * self.model._width))
        for rows, x in self.batches.inputs(min(size, self.model._batch)):
            yield rows, self.model._tape(self.theta, x).jacobian()

    def roots(self) -> Iterator[Array]:
        """Blocks of the matrix A whose AᵀA is the Gauss-Newton curvature."""
        for rows, jacobian in self.jacobians():
            root = self.loss.root(self.outputs[rows], jacobian)
            yield (np.sqrt(self.batches.weights[rows, None, None]) * root).reshape(
                -1, self.theta.size
            )

    def gauss_newton(self) -> Array:
        """The Gauss-Newton curvature as a dense matrix over θ.ravel()."""
        return np.asarray(sum(root.T @ root for root in self.roots()))

    def _summed(self, term: Callable[[slice, Tape], Array]) -> Array:
        tapes = self._tapes()
        total = term(*next(tapes))
        for rows, tape in tapes:
            total = total + term(rows, tape)
        return total
