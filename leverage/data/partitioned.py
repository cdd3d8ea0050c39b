"""Rows that stay in Dask arrays. Work goes to them, on the scheduler that the caller has set.

The client keeps one checksum for each partition, and one for each row that it has fetched. The
second kind is taken out of the first, so that a forgotten row may be erased at its source.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, TypeVar

import numpy as np

from leverage.data import checks
from leverage.data.fingerprints import scramble, seal
from leverage.data.ids import Ids, find
from leverage.data.rows import Rows
from leverage.data.stores import Store, store
from leverage.errors import require
from leverage.linalg.arrays import Array, check_size
from leverage.linalg.problem import Block

T = TypeVar("T")
FAN = 8
"""Results that one task combines."""
FETCHED = 2**22
"""The entries up to which forget rows come to the client before a solver asks for them."""


class Job(NamedTuple):
    """Which rows of one partition to work on, and what they should sum to."""

    first: int  # the slot of the partition's first row
    start: int  # the rank of the first chosen row
    marked: Array
    others: bool
    checksum: np.uint64 | None  # of the rows that are not in `fetched`; None on the first reading
    fetched: Array
    terms: Array  # their checksums
    record: bool  # the chosen rows go to the client


class Note(NamedTuple):
    """What a task learned of its partition."""

    first: int
    checksum: np.uint64
    slots: Array
    terms: Array


def _rows(job: Job, x: Any, y: Any, w: Any) -> Rows:
    """A partition as rows in memory, refused for what those would be."""
    x, y = checks.matrix(x, "X"), np.asarray(y, dtype=np.float64)
    w = None if w is None else np.asarray(w, dtype=np.float64)
    held = store(x, y, w, Ids(len(y)))
    held.watched = False
    weighty = held.weighty_among(job.marked)
    weighty = held.weighty - weighty if job.others else weighty
    return Rows(held, job.marked, job.others, weighty, job.start)


def _check_values(job: Job, rows: Rows) -> None:
    held, labels = rows.store, job.first + rows.slots
    chosen = slice(None) if len(rows) == held.shape[0] else rows.slots
    for name, values in (("X", held.x), ("y", held.y), ("sample_weight", held.w)):
        if values is not None:
            checks.finite(values[chosen], name, rows=labels)
    if held.w is not None and (w := held.w[chosen]).min(initial=0.0) < 0:
        raise ValueError(
            f"sample_weight[{labels[w.argmin()]}] is {w.min()}; weights cannot be negative."
        )


@np.errstate(all="ignore")  # as in the solvers, whose setting does not reach a worker
def _work(function: Callable[[Rows], T], job: Job, x: Any, y: Any, w: Any) -> tuple[T, list[Note]]:
    rows = _rows(job, x, y, w)
    held, size = rows.store, rows.store.shape[0]
    terms = scramble(seal(held.prints, held.y, held.w) + np.arange(size, dtype=np.uint64))
    checksum, (_, marked) = np.delete(terms, job.fetched).sum(), find(job.marked, job.fetched)
    if job.checksum is None:
        _check_values(job, rows)
    elif checksum != job.checksum or (terms[job.fetched] != job.terms)[marked != job.others].any():
        raise ValueError(
            f"Rows {job.first} to {job.first + size - 1} of X, y or sample_weight have changed "
            "since the fit, or differ each time they are computed. Restore them, or fit on "
            "persisted arrays. Erase a row only after it is forgotten."
        )
    new = np.setdiff1d(rows.slots, job.fetched, True) if job.record else job.marked[:0]
    return function(rows), [Note(job.first, checksum, new, terms[new])]


@np.errstate(all="ignore")
def _merge(combine: Callable[[list[T]], T], *done: tuple[T, list[Note]]) -> tuple[T, list[Note]]:
    return combine([value for value, _ in done]), [note for _, notes in done for note in notes]


def _listed(function: Callable[[Rows], T], rows: Rows) -> list[T]:
    return [function(rows)]


def _chained(lists: Iterable[list[T]]) -> list[T]:
    return [item for items in lists for item in items]


def _joined(blocks: list[Block]) -> Block:
    x, y, w = zip(*blocks, strict=True)
    return Block(np.concatenate(x), np.concatenate(y), None if w[0] is None else np.concatenate(w))


def _sampled(rows: Rows) -> list[Block]:
    return [rows.sample()] if rows.weighty else []


def _alone(rows: Rows) -> list[Rows]:
    return [Rows.restored(rows.portable())]


class DaskStore(Store):
    """X, y and the weights as Dask arrays, cut at the same rows."""

    y: Any
    w: Any

    def __init__(self, x: Any, y: Any, w: Any) -> None:
        self.x, self.y, self.w, self.ids = x, y, w, Ids(x.shape[0])
        self.edges = np.cumsum([0, *x.chunks[0]])
        self.weighty = x.shape[0] if w is None else int((w != 0).sum().compute())
        self.watched = False  # a task checks its own partition
        self._sums: dict[int, tuple[np.uint64, Array, Array]] = {}
        self._last: tuple[Array, Block] | None = None

    def jobs(self, marked: Array, others: bool, record: bool) -> dict[int, Job]:
        """One for each partition that holds a chosen row."""
        cuts, jobs, start = np.searchsorted(marked, self.edges), {}, 0
        unread = (None, marked[:0], np.empty(0, dtype=np.uint64))
        for index, first in enumerate(self.edges[:-1].tolist()):
            own = marked[cuts[index] : cuts[index + 1]] - first
            if count := self.x.chunks[0][index] - len(own) if others else len(own):
                checksum, fetched, terms = self._sums.get(first, unread)
                jobs[index] = Job(first, start, own, others, checksum, fetched, terms, record)
                start += count
        return jobs

    def tasks(self, jobs: dict[int, Job], functions: dict[int, Any]) -> list[Any]:
        """The delayed value of each of these partitions' own function, with its notes."""
        delayed = require("dask", "dask").delayed
        # Unoptimised, the three keep their keys, so that a y made from X does not read X again.
        x, y, w = (
            [None] * len(self.edges) if a is None else a.to_delayed(optimize_graph=False).ravel()
            for a in (self.x, self.y, self.w)
        )
        work, held = delayed(_work), partial(delayed, traverse=False)
        return [
            work(function, held(jobs[k]), x[k], y[k], w[k]) for k, function in functions.items()
        ]

    def run(
        self, jobs: dict[int, Job], function: Callable[[Rows], T], combine: Callable[[list[T]], T]
    ) -> T:
        """Combine the function's values on the workers, in order."""
        delayed = require("dask", "dask").delayed
        tasks = self.tasks(jobs, dict.fromkeys(jobs, delayed(function, traverse=False)))
        merge = delayed(_merge)
        while len(tasks) > 1:
            tasks = [merge(combine, *tasks[k : k + FAN]) for k in range(0, len(tasks), FAN)]
        value: T
        value, notes = tasks[0].compute()
        for job, note in zip(jobs.values(), notes, strict=True):
            slots, terms = np.append(job.fetched, note.slots), np.append(job.terms, note.terms)
            with np.errstate(over="ignore"):
                self._sums[job.first] = (note.checksum - note.terms.sum(), slots, terms)
        return value

    def read(self, slots: Array | slice) -> Block:
        slots = np.arange(*slots.indices(self.shape[0])) if isinstance(slots, slice) else slots
        last, (marked, places) = self._last, np.unique(slots, return_inverse=True)
        if last is None or not np.array_equal(last[0], marked):  # a split asks twice
            check_size((len(marked), self.shape[1]), "These rows", "Take fewer at a time.")
            jobs = self.jobs(marked, others=False, record=True)
            last = self._last = marked, self.run(jobs, methodcaller("dense"), _joined)
        x, y, w = last[1]
        return Block(x[places], y[places], None if w is None else w[places])

    def targets(self, slots: Array | slice) -> tuple[Array, Array | None]:
        y, w = require("dask", "dask").compute(self.y, self.w)
        return y[slots].astype(np.float64), None if w is None else w[slots].astype(np.float64)

    def weighty_among(self, slots: Array) -> int:
        """This also takes the rows' checksums, whichever solver then removes them."""
        if not len(slots):
            return 0
        if len(slots) * self.shape[1] > FETCHED:
            jobs = self.jobs(slots, others=False, record=True)
            return int(self.run(jobs, attrgetter("weighty"), np.sum))
        w = self.read(slots).w
        return len(slots) if w is None else int(np.count_nonzero(w))

    def inputs(self, slots: Array) -> Array:
        size = (len(slots), self.shape[1])
        check_size(size, "The rows in this pickle", "model.save(file) keeps a model without them.")
        return self.read(slots).x

    def columns(self, slots: Array | slice, width: int) -> Iterator[Array]:
        x = self.read(slots).x  # there are fewer rows than columns
        return (x[:, start : start + width] for start in range(0, x.shape[1], width))


def _sized(array: Any, name: str) -> Any:
    """A Dask array of numbers, with known chunk sizes and our own record of them."""
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold real numbers, but its type is {array.dtype}. If it comes from a "
            "frame with columns of several types, call astype(float) on that first."
        )
    return array.copy().compute_chunk_sizes() if np.isnan(array.size) else array.copy()


def _beside(x: Any, values: Any, name: str, most: int) -> Any:
    """Numbers for each row of x, in its partitions."""
    if checks.is_dask(values):
        values = _sized(values, name)
    else:
        values = require("dask.array", "dask").from_array(checks.floats(values, name), chunks=-1)
    checks.same_length(values, name, x.shape[0])
    if values.ndim > most or not values.size:
        shapes = "(rows,) or (rows, outputs)" if most > 1 else "(rows,)"
        raise ValueError(f"{name} must have shape {shapes}, got {values.shape}.")
    return values.rechunk((x.chunks[0], -1)[: values.ndim])


@dataclass(frozen=True, eq=False)
class Partitioned(Rows):
    """Rows of a `DaskStore`."""

    store: DaskStore
    distributed = True

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any) -> tuple["Partitioned", bool]:
        """From a Dask array X and regression targets; also whether those came as a flat vector."""
        x = _sized(X, "X")
        if x.ndim != 2 or not x.size:
            raise ValueError(f"X must have shape (rows, features), none of them 0; got {x.shape}.")
        x = x if x.numblocks[1] == 1 else x.rechunk({0: "auto", 1: -1})
        targets, w = _beside(x, y, "y", 2), None
        if sample_weight is not None:
            w = _beside(x, sample_weight, "sample_weight", 1)
        flat = targets.ndim == 1
        held = DaskStore(x, targets[:, None] if flat else targets, w)
        checks.some_weight(held.weighty)
        return cls.all_of(held), flat

    def _jobs(self) -> dict[int, Job]:
        return self.store.jobs(self.marked, self.others, record=not self.others)

    def reduce(self, function: Callable[[Rows], T], combine: Callable[[list[T]], T]) -> T:
        return self.store.run(self._jobs(), function, combine)

    def pilot(self, function: Callable[[Rows], T]) -> T | None:
        jobs = list(self._jobs().items())
        if len(jobs) < FAN:
            return None
        return self.store.run(dict([jobs[len(jobs) // 2]]), partial(_listed, function), _chained)[0]

    def each(self, function: Callable[[Rows], T]) -> list[T]:
        return self.reduce(partial(_listed, function), _chained)

    def blocks(self, rows: int) -> Iterator[Block]:
        if not self.others:
            x, y, w = self.dense()
            for top in range(0, len(x), rows):
                span = slice(top, top + rows)
                yield Block(x[span], y[span], None if w is None else w[span])
            return
        for index, job in self._jobs().items():
            yield from self.store.run({index: job}, _alone, _chained)[0].blocks(rows)

    def sample(self) -> Block:
        """From three partitions, so that it does not cost a pass."""
        jobs = self._jobs()
        starts, indexes = [job.start for job in jobs.values()], list(jobs)
        picks = np.searchsorted(starts, len(self) * np.array([1, 3, 5]) // 6, side="right") - 1
        for chosen in ({indexes[k]: jobs[indexes[k]] for k in picks}, jobs):
            if blocks := self.store.run(chosen, _sampled, _chained):
                break
        x, y, _ = _joined(blocks)
        return Block(np.sort(x, axis=0), np.sort(y, axis=0), None)
