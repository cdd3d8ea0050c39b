"""Runs a function on every batch of groups, wherever the rows are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from leverage.analysis.held_out.batch import Batch
from leverage.data.groups import Groups
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array
from leverage.linalg.problem import Frame

T = TypeVar("T")


def _listed(
    function: Callable[[Batch], T], batches: Iterable[Batch]
) -> list[tuple[Array, Array, T]]:
    return [(batch.which, batch.ranks, function(batch)) for batch in batches]


def _summed(function: Callable[[Batch], Array], batches: Iterable[Batch]) -> Array:
    return np.asarray(sum(map(function, batches)))


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads batches of about `height` rows, and a group of up to `width` rows in one piece.

    A function that is given here may go to a Dask worker, so it must not refer to the rows.
    """

    rows: Rows
    groups: Groups
    frame: Frame
    height: int
    width: int

    def _batches(self, chosen: Array | None) -> Iterator[Batch]:
        for which, ranks in self.groups.batches(self.height, chosen):
            yield Batch(which, ranks, self.rows.take, self.frame, self.width)

    def each(
        self, function: Callable[[Batch], T], chosen: Array | None = None
    ) -> Iterator[tuple[Array, Array, T]]:
        """The numbers, ranks and value of each batch, of all groups or of the chosen ones."""
        for batch in self._batches(chosen):
            yield batch.which, batch.ranks, function(batch)

    def total(self, function: Callable[[Batch], Array]) -> Array:
        """The sum of the values."""
        return _summed(function, self._batches(None))
