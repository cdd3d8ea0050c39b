"""The training rows: which of a store's rows a model holds, and how to read them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from leverage.data import checks
from leverage.data.ids import Ids, find, shown
from leverage.data.stores import SparseStore, Store, store
from leverage.linalg.arrays import Array
from leverage.linalg.problem import Block

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a store, in training order: the `marked` slots, or all the others."""

    store: Store
    marked: Array
    others: bool
    weighty: int  # how many have a weight above zero
    start: int = 0  # for a partition, the rank of its first row among all
    distributed = False

    @classmethod
    def all_of(cls, store: Store) -> Self:
        return cls(store, np.empty(0, dtype=np.intp), True, store.weighty)

    @classmethod
    def checked(
        cls, X: Any, x: Array, y: Array, sample_weight: Any, weightless: bool = False
    ) -> "Rows":
        """From the caller's X, its array x, and targets (n, c); all may weigh 0 if `weightless`."""
        if 0 in x.shape:
            raise ValueError(f"X must have at least one row and one feature, got shape {x.shape}.")
        checks.finite(x, "X", X)
        w = None
        if sample_weight is not None:
            w = checks.weights(sample_weight, "sample_weight")
            checks.same_length(w, "sample_weight", len(y))
            checks.some_weight(weightless or w.any())
        return cls.all_of(store(x, y, w, Ids(len(y), labels=checks.index_of(X))))

    def __len__(self) -> int:
        return self.store.shape[0] - len(self.marked) if self.others else len(self.marked)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.store.shape[1]

    @property
    def weighted(self) -> bool:
        return self.store.weighted

    @property
    def sparse(self) -> bool:
        return isinstance(self.store, SparseStore)

    @property
    def entries(self) -> int:
        n, d = self.shape
        return int(self.store.x.nnz) * n // self.store.shape[0] if self.sparse else n * d

    @property
    def readable(self) -> bool:
        return self.store.readable

    @property
    def slots(self) -> Array:
        return (
            np.delete(np.arange(self.store.shape[0]), self.marked) if self.others else self.marked
        )

    @property
    def ids(self) -> Array:
        return self.store.ids.of(self.slots)

    def slots_at(self, ranks: Array) -> Array:
        """The slots of the rows that stand at these places among ours."""
        if not self.others:
            return np.asarray(self.marked[ranks])
        skipped = np.searchsorted(self.marked - np.arange(len(self.marked)), ranks, side="right")
        return np.asarray(ranks + skipped)

    def take(self, ranks: Array) -> Block:
        """A copy of the rows that stand at these places among ours."""
        return self.store.read(self.slots_at(ranks))

    def stored(self, ranks: Array) -> Block:
        """`take`, which leaves sparse rows sparse, and may give a view of adjacent dense ones."""
        store, slots = self.store, self.slots_at(ranks)
        read = store.compressed if isinstance(store, SparseStore) else store.read
        adjacent = len(slots) > 64 and (np.diff(slots) == 1).all()
        return read(slice(slots[0], slots[-1] + 1) if adjacent else slots)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Skip the checks during the first fit, when the caller cannot have changed X yet."""
        watched, self.store.watched = self.store.watched, False
        yield
        self.store.watched = watched

    def divide(self, rows: Any) -> tuple["Rows", "Rows", Array]:
        """The rows that the caller names, the rest, and where the first stand among ours."""
        assert self.others
        store = self.store
        slots = store.ids.slots(rows)
        before, gone = find(self.marked, slots)
        if gone.any():
            # With repeated labels, an id is forgotten only when all of its rows are.
            names, gone_names = store.ids.of(slots[~gone]), store.ids.of(slots[gone])
            partly = set(names)
            for name in gone_names:
                if name not in partly:
                    raise ValueError(f"rows holds {shown(name)}, which is already forgotten.")
            slots, before = slots[~gone], before[~gone]
        if len(slots) == len(self):
            raise ValueError(f"rows holds all {len(self)} rows; at least one must remain.")
        weighty = store.weighty_among(slots)
        if weighty == self.weighty:
            raise ValueError(
                "rows holds every row whose sample_weight is above 0; one must remain."
            )
        marked = np.sort(np.concatenate([self.marked, slots]), kind="stable")
        rest = replace(self, marked=marked, weighty=self.weighty - weighty)
        return replace(self, marked=slots, others=False, weighty=weighty), rest, slots - before

    def _spans(self, rows: int) -> Iterator[Array | slice]:
        if not self.others:
            yield from (self.marked[start : start + rows] for start in range(0, len(self), rows))
            return
        total = self.store.shape[0]
        rows = rows * total // len(self)
        for start in range(0, total, rows):
            stop = min(start + rows, total)
            first, last = np.searchsorted(self.marked, (start, stop))
            if first == last:
                yield slice(start, stop)
            elif last - first < stop - start:
                keep = np.ones(stop - start, dtype=bool)
                keep[self.marked[first:last] - start] = False
                yield start + np.flatnonzero(keep)

    def blocks(self, rows: int) -> Iterator[Block]:
        return map(self.store.read, self._spans(rows))

    def compressed(self, rows: int) -> Iterator[Block]:
        """`blocks` of sparse rows, with x as a CSR array."""
        assert isinstance(self.store, SparseStore)
        return map(self.store.compressed, self._spans(rows))

    def reduce(self, function: Callable[["Rows"], T], combine: Callable[[list[T]], T]) -> T:
        """Combine the function's values on each partition, in order. Rows in memory are one."""
        return function(self)

    def pilot(self, function: Callable[["Rows"], T]) -> T | None:
        return None

    def each(self, function: Callable[["Rows"], T]) -> list[T]:
        """The function's value on each partition that holds some of these rows."""
        return [function(self)]

    def dense(self) -> Block:
        """A copy of all these rows."""
        return self.store.read(self.slots)

    def columns(self, width: int) -> Iterator[Array]:
        n = len(self)
        if self.store.watched:
            for _ in self.blocks(max(1, n // 32)):
                pass
        return self.store.columns(self.slots if n < self.store.shape[0] else slice(None), width)

    def targets(self) -> tuple[Array, Array | None]:
        return self.store.targets(self.slots)

    def relabelled(self, change: Callable[[Array], Array]) -> "Rows":
        """The same rows, with a function of their targets."""
        store = copy(self.store)
        store.y = change(store.y)
        return replace(self, store=store)

    def sample(self) -> Block:
        n = len(self)
        size = min(63, n // 16 | 1 if n > 48 else 3)
        # Golden-ratio spacing cannot fall into step with a periodic design.
        points = (np.arange(1, size + 1) * 0.6180339887498949) % 1
        if not self.weighted:
            ranks = (points * n).astype(np.intp)
        else:
            mass = np.cumsum(np.asarray(self.targets()[1]))
            ranks = np.searchsorted(mass, points * mass[-1])
        return self.store.sample(self.slots_at(ranks))

    def portable(self) -> dict[str, Any]:
        """These rows alone, as plain values for a pickle."""
        x, (y, w) = self.store.inputs(self.slots), self.targets()
        return {"x": x, "y": y, "w": w, **vars(self.store.ids.only(self.slots))}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Rows":
        ids = Ids(state["length"], state["positions"], state["labels"])
        return cls.all_of(store(state["x"], state["y"], state["w"], ids))
