"""Where training rows are kept: the caller's X, shared and watched, with our copy of the rest."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from leverage.data.fingerprints import fingerprints
from leverage.data.ids import Ids, shown
from leverage.linalg import sparse
from leverage.linalg.arrays import Array, distinct
from leverage.linalg.problem import Block


class Store:
    """Rows in numbered slots. `x` may be the caller's memory, so each read of it is checked."""

    readable = True
    x: Any

    def __init__(self, x: Any, y: Array, w: Array | None, ids: Ids) -> None:
        self.x = x.view() if isinstance(x, np.ndarray) else x  # which the caller cannot reshape
        self.y, self.w, self.ids = y, w, ids
        self.prints = fingerprints(x)
        self.weighty = x.shape[0] if w is None else int(np.count_nonzero(w))
        self.watched = True

    @property
    def shape(self) -> tuple[int, int]:
        n, d = self.x.shape
        return n, d

    @property
    def weighted(self) -> bool:
        return self.w is not None

    def read(self, slots: Array | slice) -> Block:
        """These rows, dense."""
        return self._block(slots, np.asarray(self.x[slots], dtype=np.float64))

    def targets(self, slots: Array | slice) -> tuple[Array, Array | None]:
        return self.y[slots], None if self.w is None else self.w[slots]

    def weighty_among(self, slots: Array) -> int:
        """How many of these rows have a weight above zero."""
        return len(slots) if self.w is None else int(np.count_nonzero(self.w[slots]))

    def columns(self, slots: Array | slice, width: int) -> Iterator[Array]:
        """The inputs of these rows, unchecked, a few columns at a time."""
        for start in range(0, self.shape[1], width):
            yield np.asarray(self.x[slots, start : start + width], dtype=np.float64)

    def sample(self, slots: Array) -> Block:
        """These rows with each column sorted."""
        x, y, _ = self.read(slots)
        return Block(np.sort(x, axis=0), np.sort(y, axis=0), None)

    def inputs(self, slots: Array) -> Any:
        """A checked copy of these rows of X, in its own type."""
        return self.read(slots).x.astype(self.x.dtype, copy=False)

    def _block(self, slots: Array | slice, x: Array) -> Block:
        if self.watched and (changed := fingerprints(x) != self.prints[slots]).any():
            slot = np.arange(self.shape[0])[slots][changed][:1]
            raise ValueError(
                f"Row {shown(self.ids.of(slot)[0])} of X has changed since the model was fitted. "
                "Restore it, or fit on X.copy(). Erase a row only after it is forgotten."
            )
        return Block(x, *self.targets(slots))


class SparseStore(Store):
    """A store whose X is a CSR array."""

    def compressed(self, slots: Array | slice) -> Block:
        """These rows, with x as a CSR array."""
        return self._block(slots, sparse.rows(self.x, slots).astype(np.float64, copy=False))

    def read(self, slots: Array | slice) -> Block:
        x, y, w = self.compressed(slots)
        return Block(cast(sparse.Sparse, x).toarray(), y, w)

    def columns(self, slots: Array | slice, width: int) -> Iterator[Array]:
        x = self.x[slots].tocsc().astype(np.float64, copy=False)
        return (x[:, start : start + width].toarray() for start in range(0, x.shape[1], width))

    def sample(self, slots: Array) -> Block:
        x: sparse.Sparse
        x, y, _ = self.compressed(slots)
        out, used = np.zeros(x.shape, order="F"), distinct(x.indices)
        out[:, used] = np.sort(x[:, used].toarray(), axis=0)
        return Block(out, np.sort(y, axis=0), None)

    def inputs(self, slots: Array) -> Any:
        return self.compressed(slots).x


def store(x: Any, y: Array, w: Array | None, ids: Ids) -> Store:
    return (SparseStore if sparse.is_sparse(x) else Store)(x, y, w, ids)
