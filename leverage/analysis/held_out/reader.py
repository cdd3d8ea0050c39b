"""Runs a function on every batch of groups, wherever the rows are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np

from leverage.analysis.held_out.batch import Batch, Layout
from leverage.analysis.held_out.remote import Plan
from leverage.data.groups import Groups
from leverage.data.partitioned import Partitioned
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array

T = TypeVar("T")


def _listed(
    function: Callable[[Batch], T], batches: Iterable[Batch]
) -> list[tuple[Array, Array, T]]:
    return [(batch.which, batch.ranks, function(batch)) for batch in batches]


def _summed(function: Callable[[Batch], Array], batches: Iterable[Batch]) -> Array:
    return np.asarray(sum(map(function, batches)))


@dataclass(frozen=True, eq=False)
class Reader:
    """A function that is given here may go to a Dask worker, so it must not refer to the rows."""

    rows: Rows
    groups: Groups
    layout: Layout

    def _batches(self, chosen: Array | None) -> Iterator[Batch]:
        for which, ranks in self.groups.batches(self.layout.height, chosen):
            yield Batch(which, ranks, self.rows.stored, self.layout)

    def each(
        self, function: Callable[[Batch], T], chosen: Array | None = None
    ) -> Iterator[tuple[Array, Array, T]]:
        """The numbers, ranks and value of each batch, of all groups or of the chosen ones."""
        if isinstance(self.rows, Partitioned):
            plan = Plan(self.rows, self.groups, chosen, self.layout)
            return chain.from_iterable(plan.run(partial(_listed, function)))
        return ((batch.which, batch.ranks, function(batch)) for batch in self._batches(chosen))

    def total(self, function: Callable[[Batch], Array]) -> Array:
        """The sum of the values."""
        if isinstance(self.rows, Partitioned):
            plan = Plan(self.rows, self.groups, None, self.layout)
            return np.asarray(sum(plan.run(partial(_summed, function))))
        return _summed(function, self._batches(None))
