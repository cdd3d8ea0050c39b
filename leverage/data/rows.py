"""The training rows: the caller's X, shared and watched, with our own copy of the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leverage.data import checks
from leverage.data.fingerprints import fingerprints
from leverage.data.ids import Ids, find, shown
from leverage.linalg.arrays import Array
from leverage.linalg.problem import Block


class Store:
    """Rows in numbered slots. `x` may be the caller's memory, so each read of it is checked."""

    def __init__(self, x: Array, y: Array, w: Array | None, ids: Ids) -> None:
        self.x, self.y, self.w, self.ids = x.view(), y, w, ids
        self.prints = fingerprints(x)
        self.weighty = len(x) if w is None else int(np.count_nonzero(w))
        self.watched = True

    def read(self, slots: Array | slice) -> Block:
        x = np.asarray(self.x[slots], dtype=np.float64)
        if self.watched and (changed := fingerprints(x) != self.prints[slots]).any():
            slot = np.arange(len(self.x))[slots][changed][:1]
            raise ValueError(
                f"Row {shown(self.ids.of(slot)[0])} of X has changed since the model was fitted. "
                "Restore it, or fit on X.copy(). Erase a row only after it is forgotten."
            )
        return Block(x, self.y[slots], None if self.w is None else self.w[slots])


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a store, in training order: the `marked` slots, or all the others."""

    store: Store
    marked: Array
    others: bool
    weighty: int  # how many have a weight above zero

    @classmethod
    def all_of(cls, store: Store) -> "Rows":
        return cls(store, np.empty(0, dtype=np.intp), True, store.weighty)

    @classmethod
    def checked(cls, X: Any, x: Array, y: Array, sample_weight: Any) -> "Rows":
        """From the caller's X, its array `x`, and targets of shape (n, c)."""
        if not x.size:
            raise ValueError(f"X must have at least one row and one feature, got shape {x.shape}.")
        checks.finite(x, "X", X)
        w = None
        if sample_weight is not None:
            w = checks.weights(sample_weight, "sample_weight")
            checks.same_length(w, "sample_weight", len(x))
            if not w.any():
                raise ValueError("sample_weight is 0 for every row, which leaves nothing to fit.")
        return cls.all_of(Store(x, y, w, Ids(len(x), labels=checks.index_of(X))))

    def __len__(self) -> int:
        return len(self.store.x) - len(self.marked) if self.others else len(self.marked)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.store.x.shape[1]

    @property
    def weighted(self) -> bool:
        return self.store.w is not None

    @property
    def slots(self) -> Array:
        return np.delete(np.arange(len(self.store.x)), self.marked) if self.others else self.marked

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

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Skip the checks during the first fit, when the caller cannot have changed X yet."""
        self.store.watched = False
        yield
        self.store.watched = True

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
        weighty = len(slots) if store.w is None else int(np.count_nonzero(store.w[slots]))
        if weighty == self.weighty:
            raise ValueError(
                "rows holds every row whose sample_weight is above 0; one must remain."
            )
        marked = np.sort(np.concatenate([self.marked, slots]), kind="stable")
        rest = Rows(store, marked, True, self.weighty - weighty)
        return Rows(store, slots, False, weighty), rest, slots - before

    def _spans(self, rows: int) -> Iterator[Array | slice]:
        if not self.others:
            yield from (self.marked[start : start + rows] for start in range(0, len(self), rows))
            return
        total = len(self.store.x)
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

    def dense(self) -> Block:
        """A copy of all these rows."""
        return self.store.read(self.slots)

    def columns(self, width: int) -> Iterator[Array]:
        n, d = self.shape
        if self.store.watched:
            for _ in self.blocks(max(1, n // 32)):
                pass
        slots = self.slots if n < len(self.store.x) else slice(None)
        for start in range(0, d, width):
            yield np.asarray(self.store.x[slots, start : start + width], dtype=np.float64)

    def targets(self) -> tuple[Array, Array | None]:
        slots, w = self.slots, self.store.w
        return self.store.y[slots], None if w is None else w[slots]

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
        if self.store.w is None:
            ranks = (points * n).astype(np.intp)
        else:
            mass = np.cumsum(self.store.w[self.slots])
            ranks = np.searchsorted(mass, points * mass[-1])
        x, y, _ = self.take(ranks)
        return Block(np.sort(x, axis=0), np.sort(y, axis=0), None)

    def portable(self) -> dict[str, Any]:
        """These rows alone, as plain values for a pickle."""
        x, y, w = self.dense()
        ids = self.store.ids.only(self.slots)
        return {"x": x.astype(self.store.x.dtype, copy=False), "y": y, "w": w, **vars(ids)}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Rows":
        ids = Ids(state["length"], state["positions"], state["labels"])
        return cls.all_of(Store(state["x"], state["y"], state["w"], ids))
