"""Group labels for the rows that a model holds, and batches of groups of one size."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from leverage.data import checks
from leverage.data.ids import find, shown
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array, frozen


def positions(rows: Rows) -> Array:
    """Where the rows stood in the original X."""
    stored = rows.store.ids.positions
    return rows.slots if stored is None else stored[rows.slots]


def _objects(items: Iterable[Any]) -> Array:
    """One entry for each item, so that a tuple stays whole and 1 differs from "1"."""
    return np.fromiter(items, dtype=object)


def _flat(groups: Any) -> Array:
    if isinstance(groups, str | bytes | dict | set) or not isinstance(groups, Iterable):
        raise TypeError(
            f"groups must hold one label for each row, such as frame['site']; got {groups!r:.60}."
        )
    values = checks.array(groups, "groups") if hasattr(groups, "shape") else _objects(groups)
    if values.ndim != 1:
        raise ValueError(
            f"groups must hold one label for each row, got shape {values.shape}. To group by "
            "several columns, pass a tuple for each row."
        )
    return values


def _aligned(groups: Any, rows: Rows) -> Array:
    """The label of each of the rows."""
    values, index, ids = _flat(groups), checks.index_of(groups), rows.store.ids
    if index is not None and ids.labels is not None:
        wanted = ids.labels[rows.slots]
        if index.equals(wanted):
            return values
        if index.is_unique:
            where = index.get_indexer(wanted)
            if (where < 0).any():
                raise ValueError(
                    f"groups has no entry for the row {shown(wanted[where.argmin()])} of X. A "
                    "Series is aligned by label; pass groups.to_numpy() to go by position."
                )
            return np.asarray(values[where])
        if len(index) != ids.length or not index[positions(rows)].equals(wanted):
            raise ValueError(
                "groups is a Series with repeated labels, so it cannot be aligned with X. Pass "
                "groups.to_numpy() to go by position."
            )
    if len(values) == ids.length:
        return np.asarray(values[positions(rows)])
    if len(values) != len(rows):
        held = f", of which the model holds {len(rows)}" if len(rows) < ids.length else ""
        raise ValueError(f"groups has {len(values)} labels, but X has {ids.length} rows{held}.")
    return values


def _missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_missing, label))
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA has no truth value
        return True


def _numbered(values: Array) -> tuple[Array, Array]:
    """The distinct labels, sorted if they can be, and the place of each value among them."""
    if values.dtype.kind != "O":
        return np.unique(values, return_inverse=True)
    try:
        labels = list(dict.fromkeys(values))
    except TypeError as error:
        raise TypeError(f"groups must hold labels such as numbers or text: {error}.") from error
    with suppress(TypeError):
        labels = sorted(labels)
    places = {label: place for place, label in enumerate(labels)}
    return _objects(labels), np.fromiter(map(places.__getitem__, values), np.intp, len(values))


@dataclass(frozen=True, eq=False)
class Groups:
    """A partition of the rows.

    Attributes:
        labels: One for each group; the ids of the rows if each row is its own group.
        codes: The number of each row's group, in training order.
        weights: The total sample weight of each group.
        given: Whether the caller gave labels.
    """

    labels: Array
    codes: Array
    weights: Array
    given: bool

    @classmethod
    def of(cls, groups: Any, rows: Rows) -> "Groups":
        """From the caller's labels, or None for a group of each row."""
        if groups is None:
            labels, codes = rows.ids, np.arange(len(rows))
        else:
            labels, codes = _numbered(_aligned(groups, rows))
            if (missing := np.fromiter(map(_missing, labels), bool)[codes]).any():
                raise ValueError(
                    f"groups has no label for the row {shown(rows.ids[missing.argmax()])}. Give "
                    "such rows a label of their own, or forget them first."
                )
        weights = np.bincount(codes, rows.targets()[1] if rows.weighted else None).astype(float)
        if np.count_nonzero(weights) < 2:
            raise ValueError(
                f"Leaving out the {'row' if groups is None else 'group'} "
                f"{shown(labels[weights.argmax()])} would leave nothing to fit. At least two must "
                "have a sample_weight above 0."
            )
        return cls(frozen(labels), codes, weights, groups is not None)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def sizes(self) -> Array:
        return frozen(np.bincount(self.codes))

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self.codes, kind="stable")

    @cached_property
    def _starts(self) -> Array:
        return np.asarray(np.cumsum(self.sizes) - self.sizes)

    @property
    def ends(self) -> tuple[Array, Array]:
        """The ranks of each group's first and last row."""
        return self._order[self._starts], self._order[self._starts + self.sizes - 1]

    def ranks(self, group: int) -> Array:
        """Where the rows of one group stand."""
        return self._order[self._starts[group] :][: self.sizes[group]]

    def batches(self, rows: int, chosen: Array | None = None) -> Iterator[tuple[Array, Array]]:
        """Numbers (k,) of groups of one size m and their ranks (k, m), with k·m ≤ rows or k = 1."""
        order = np.arange(len(self)) if chosen is None else chosen
        if not self.given:
            parts = (order[start : start + rows] for start in range(0, len(order), rows))
            yield from ((part, part[:, None]) for part in parts)
            return
        order = order[np.argsort(self.sizes[order], kind="stable")]
        for same in np.split(order, np.flatnonzero(np.diff(self.sizes[order])) + 1):
            size = self.sizes[same].max(initial=1)
            count = max(1, rows // size)
            for start in range(0, len(same), count):
                which = same[start : start + count]
                yield which, self._order[self._starts[which, None] + np.arange(size)]

    def sums(self, values: Array) -> Array:
        """From a value for each row to their sum in each group."""
        return np.add.reduceat(values[self._order], self._starts) if self.given else values

    def others(self, values: Array) -> Array:
        """From a value for each group to the sum over all others, with no subtraction."""
        out = np.zeros(values.shape)
        values[:-1].cumsum(axis=0, out=out[1:])
        out[:-1] += values[:0:-1].cumsum(axis=0)[::-1]
        return out

    def chosen(self, names: Any, rows: Rows) -> Array:
        """(G,), whether each group is among these labels, or each row among these ids."""
        out = np.zeros(len(self), dtype=bool)
        if not self.given:
            slots = rows.store.ids.slots(names)
            ranks, held = find(rows.slots, slots)
            out[ranks[held]] = True
            for name in set(rows.store.ids.of(slots)) - set(self.labels[out]):
                raise ValueError(f"exact holds {shown(name)}, which is already forgotten.")
            return out
        places = {label: place for place, label in enumerate(self.labels)}
        single = isinstance(names, str | bytes) or not isinstance(names, Iterable)
        for name in [names] if single else names:
            if name not in places:
                raise ValueError(f"exact holds {shown(name)}, which is not a label in groups.")
            out[places[name]] = True
        return out

    def mask(self, which: Any, rows: Rows) -> Array:
        """The rows of some groups, as `forget` takes them even where ids repeat."""
        out = np.zeros(rows.store.ids.length, dtype=bool)
        out[positions(rows)[np.isin(self.codes, which)]] = True
        return out
