"""A stored Gram matrix, from which rows are subtracted only when it is needed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leverage.linalg.arrays import Array


@dataclass(frozen=True, eq=False)
class Gram:
    """stored − Σ AᵀA over the pending blocks A.

    Its entry (i, j) is known to about `rounding` · scale[i] · scale[j], where `scale` holds the
    column norms before any subtraction.
    """

    stored: Array
    scale: Array
    rounding: float
    pending: tuple[Array, ...] = ()

    def without(self, rows: Array) -> "Gram":
        return Gram(self.stored, self.scale, self.rounding, (*self.pending, rows))

    @cached_property
    def removed(self) -> Array:
        return np.concatenate([self.stored[:0], *self.pending])

    def dense(self) -> Array:
        return self.stored - self.removed.T @ self.removed if self.pending else self.stored

    def times(self, columns: Array) -> Array:
        out: Array = self.stored @ columns
        if self.pending:
            out -= self.removed.T @ (self.removed @ columns)
        return out
