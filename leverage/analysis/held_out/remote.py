"""Batches of groups whose rows are in Dask partitions. No row comes to the client.

A group within one partition is solved there. Those that straddle partitions are sent from worker
to worker, into buckets of about a partition's size. One that is too large for a bucket stays where
it is, and its sums are added up.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from leverage.analysis.held_out.batch import Batch, Layout
from leverage.data.groups import Groups
from leverage.data.partitioned import Partitioned, _joined
from leverage.data.rows import Rows
from leverage.errors import require
from leverage.linalg.arrays import Array
from leverage.linalg.problem import Block

T = TypeVar("T")
Work = Callable[[Iterable[Batch]], T]
Places = list[tuple[Array, Array]]
Sums = dict[int, tuple[Array, ...]]

HELD = 2**27
"""Entries of X that may be under way between workers at once."""
WAVES = 8
"""Past that they go in waves, each of which reads X again; so there are at most this many."""


def _take(part: Rows, ranks: Array) -> Block:
    return part.stored(ranks - part.start)


def _on_partition(
    work: Work[T], layout: Layout, places: Places | None, cuts: dict[int, Array], part: Rows
) -> tuple[list[T], dict[int, Block]]:
    """The work on its own groups, which for None are its rows; and its rows for each bucket."""
    if places is None:
        ranks = part.start + np.arange(len(part))
        tops = range(0, len(ranks), layout.height)
        places = [(which := ranks[top : top + layout.height], which[:, None]) for top in tops]
    take = partial(_take, part)
    done = [work(Batch(*place, take, layout) for place in places)] if places else []
    return done, {bucket: take(ranks) for bucket, ranks in cuts.items()}


@np.errstate(all="ignore")  # as on the client, whose setting does not reach a worker
def _on_bucket(work: Work[T], layout: Layout, places: Places, *pieces: Block) -> list[T]:
    held = np.sort(np.concatenate([ranks.ravel() for _, ranks in places]))
    x, y, w = _joined(list(pieces))

    def take(ranks: Array) -> Block:
        at = np.searchsorted(held, ranks)
        return Block(x[at], y[at], None if w is None else w[at])

    return [work(Batch(*place, take, layout) for place in places)]


def _added(parts: list[Sums]) -> Sums:
    out: Sums = {}
    for place, terms in (item for part in parts for item in part.items()):
        out[place] = tuple(map(np.add, out[place], terms)) if place in out else terms
    return out


def _pieces(which: Array, places: Array, layout: Layout, part: Rows) -> Iterator[tuple[int, Batch]]:
    """Each group that has rows in this partition, with its place in `which`."""
    own = places[part.start :][: len(part)]
    for place in np.unique(own[own >= 0]).tolist():
        ranks = part.start + np.flatnonzero(own == place)
        yield place, Batch(which[[place]], ranks[None], partial(_take, part), layout)


@dataclass(frozen=True, eq=False)
class Spread(Batch):
    """Groups of any sizes over a partition's. Their `ranks` are flat, and in training order.

    Attributes:
        places: For each of all the rows, the place of its group in `which`, or −1.
    """

    rows: Rows
    places: Array

    @classmethod
    def of(cls, rows: Rows, groups: Groups, which: Array, layout: Layout) -> "Spread":
        places = np.full(len(groups), -1, dtype=np.min_scalar_type(-len(which)))
        places[which] = np.arange(len(which))
        places = places[groups.codes]
        return cls(which, np.flatnonzero(places >= 0), rows.take, layout, rows, places)

    @property
    def size(self) -> int:
        return len(self.ranks) // len(self.which)

    def total(self, terms: Callable[..., tuple[Array, ...]], *given: Array) -> tuple[Array, ...]:
        pieces = partial(_pieces, self.which, self.places, self.layout)

        def summed(part: Rows) -> Sums:
            return {k: batch.total(terms, *(a[[k]] for a in given)) for k, batch in pieces(part)}

        sums = self.rows.reduce(summed, _added)
        return tuple(map(np.concatenate, zip(*(sums[k] for k in sorted(sums)), strict=True)))

    def joined(self, values: Callable[..., Array], *given: Array) -> Array:
        pieces = partial(_pieces, self.which, self.places, self.layout)

        def ordered(part: Rows) -> list[Array]:
            batches = list(pieces(part))
            if not batches:
                return []
            out = [batch.joined(values, *(a[[k]] for a in given))[0] for k, batch in batches]
            order = np.argsort(np.concatenate([batch.ranks[0] for _, batch in batches]))
            return [np.concatenate(out)[order]]

        return np.concatenate([a for some in self.rows.each(ordered) for a in some])


class Plan:
    """Where each of some groups is solved.

    Attributes:
        own: The batches of each partition; None for all its rows, one by one.
        buckets: The batches of each bucket.
        spread: The groups that are too large for one.
    """

    def __init__(
        self, rows: Partitioned, groups: Groups, chosen: Array | None, layout: Layout
    ) -> None:
        self.rows, self.groups, self.layout, self.jobs = rows, groups, layout, rows._jobs()
        self.starts = np.array([job.start for job in self.jobs.values()])
        self.room = max(np.diff(self.starts, append=len(rows)).max(), layout.width)
        self.own: dict[int, Places | None] = dict.fromkeys(self.jobs)
        self.buckets: list[Places] = []
        self.spread = np.empty(0, dtype=np.intp)
        if groups.given or chosen is not None:
            self._place(np.arange(len(groups)) if chosen is None else chosen)

    def _place(self, chosen: Array) -> None:
        groups, indexes = self.groups, list(self.jobs)
        first, last = (np.searchsorted(self.starts, a[chosen], "right") - 1 for a in groups.ends)
        order = np.argsort(first, kind="stable")
        chosen, first, within = chosen[order], first[order], (first == last)[order]
        large = groups.sizes[chosen] > self.room
        self.spread, moving = chosen[large], chosen[~within & ~large]
        homes = np.split(chosen[within], np.searchsorted(first[within], range(1, len(indexes))))
        self.own = {k: self._places(a) for k, a in zip(indexes, homes, strict=True) if len(a)}
        filled = (np.cumsum(groups.sizes[moving]) - 1) // self.room
        buckets = np.split(moving, np.flatnonzero(np.diff(filled)) + 1)
        self.buckets = [self._places(which) for which in buckets if len(which)]

    def _places(self, which: Array) -> Places:
        return list(self.groups.batches(self.layout.height, which))

    def _wave(self, work: Work[T], own: dict[int, Places | None], buckets: list[Places]) -> list[T]:
        dask = require("dask", "dask")
        held = partial(dask.delayed, traverse=False)
        cuts: dict[int, dict[int, Array]] = {index: {} for index in self.jobs}
        for bucket, places in enumerate(buckets):
            ranks = np.sort(np.concatenate([ranks.ravel() for _, ranks in places]))
            pieces = np.split(ranks, np.searchsorted(ranks, self.starts[1:]))
            for index, piece in zip(self.jobs, pieces, strict=True):
                cuts[index] |= {bucket: piece} if len(piece) else {}
        shared = held(work), held(self.layout)
        functions = {
            k: dask.delayed(partial)(_on_partition, *shared, held(own.get(k, [])), held(cuts[k]))
            for k in self.jobs
            if k in own or cuts[k]
        }
        noted = self.rows.store.tasks(self.jobs, functions)
        parts = {index: task[0] for index, task in zip(functions, noted, strict=True)}
        tasks: list[Any] = [parts[index][0] for index in own]
        shipped = {index: part[1] for index, part in parts.items()}
        for bucket, places in enumerate(buckets):
            blocks = [shipped[index][bucket] for index in parts if bucket in cuts[index]]
            tasks.append(dask.delayed(_on_bucket)(*shared, held(places), *blocks))
        return [value for values in dask.compute(*tasks) for value in values]

    def run(self, work: Work[T]) -> Iterator[T]:
        """The work's value on each partition, each bucket, and the groups that are spread."""
        d = self.rows.shape[1]
        count = max(HELD // (self.room * d), -(-len(self.buckets) // WAVES), 1)
        yield from self._wave(work, self.own, self.buckets[:count])
        for start in range(count, len(self.buckets), count):
            yield from self._wave(work, {}, self.buckets[start : start + count])
        count = max(HELD // (16 * d * d), 1)  # each has a few d × d matrices
        for start in range(0, len(self.spread), count):
            which = self.spread[start : start + count]
            yield work([Spread.of(self.rows, self.groups, which, self.layout)])
