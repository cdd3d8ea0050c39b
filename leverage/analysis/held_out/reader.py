"""The design rows of groups of one size, stacked for batched products."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leverage.data.rows import Rows
from leverage.linalg.arrays import Array
from leverage.linalg.problem import Frame


class Stack(NamedTuple):
    """m rows from each of k groups: ranks (k, m), design rows (k, m, p), √weight (k, m, 1)."""

    ranks: Array
    design: Array
    root: Array

    @property
    def flat(self) -> Array:
        """The design rows, (k·m, p)."""
        return self.design.reshape(self.ranks.size, -1)

    def stacked(self, rows: Array) -> Array:
        """A matrix with a row for each row of `flat`, as (k, m, columns)."""
        return rows.reshape(*self.ranks.shape, rows.shape[1])


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads a batch of groups at once, unless they have more than `width` rows each."""

    rows: Rows
    frame: Frame
    width: int

    def stacks(self, ranks: Array) -> Iterator[Stack]:
        for start in range(0, ranks.shape[1], self.width):
            part = ranks[:, start : start + self.width]
            x, _, w = self.rows.take(part.ravel())
            root = np.ones(part.size) if w is None else np.sqrt(w)
            shape = (*part.shape, -1)
            yield Stack(part, self.frame.design(x).reshape(shape), root.reshape(shape))
