"""Row ids: positions in the original X, or its pandas labels. They never shift."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from leverage.data import checks
from leverage.data.checks import shown as shown
from leverage.linalg.arrays import Array, distinct


def find(haystack: Array, needles: Array) -> tuple[Array, Array]:
    """Where each needle would stand in a sorted array, and whether it is there."""
    where = np.searchsorted(haystack, needles)
    if not len(haystack):
        return where, np.zeros(len(needles), dtype=bool)
    return where, haystack.take(where, mode="clip") == needles


def _unknown(label: Any) -> ValueError:
    return ValueError(
        f"rows holds {shown(label)}, which is not in the index of X, or is already forgotten. "
        "With a pandas X, ids are index labels, as in DataFrame.drop."
    )


@dataclass(frozen=True, eq=False)
class Ids:
    """The ids of the stored rows.

    Attributes:
        length: The number of rows in the original X.
        positions: The original position of each stored row; None if all are stored.
        labels: The pandas label of each stored row; None if ids are positions.
    """

    length: int
    positions: Array | None = None
    labels: Any = None

    def of(self, slots: Array) -> Array:
        """The ids of the rows stored in these slots."""
        if self.labels is not None:
            return np.array(self.labels[slots])
        return slots.copy() if self.positions is None else self.positions[slots]

    def only(self, slots: Array) -> "Ids":
        """The ids of a store that holds just these slots, with no trace of the others."""
        labels: Any = None if self.labels is None else self.labels.take(slots)
        # A MultiIndex and a CategoricalIndex remember the values of the rows they lost.
        if hasattr(labels, "levels"):
            labels = type(self.labels).from_tuples(list(labels), names=self.labels.names)
        elif hasattr(labels, "categories"):
            labels = labels.astype(labels.categories.dtype)
        return Ids(self.length, slots if self.positions is None else self.positions[slots], labels)

    def slots(self, rows: Any) -> Array:
        """The sorted, distinct slots that a mask or a collection of ids selects."""
        if isinstance(rows, Mapping) or hasattr(rows, "columns"):
            raise TypeError(
                f"rows must be a mask or a collection of ids, got a {type(rows).__name__}. "
                "For the rows of a data frame, pass its index."
            )
        key = isinstance(rows, tuple) and hasattr(self.labels, "levels")  # as DataFrame.drop has it
        if key or isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
            rows = [rows]
        elif not hasattr(rows, "shape"):
            rows = list(rows)
        listed = isinstance(rows, list) and self.labels is not None
        if listed and any(isinstance(item, tuple) for item in rows):
            return self._labelled(rows)
        values = np.atleast_1d(checks.array(rows, "rows"))
        if values.ndim != 1:
            raise ValueError(f"rows must be a mask or a flat collection, got shape {values.shape}.")
        if not len(values):
            return np.empty(0, dtype=np.intp)
        if values.dtype.kind == "O" and all(isinstance(v, bool | np.bool_) for v in values):
            values = values.astype(bool)
        if values.dtype.kind == "b":
            return self._masked(values, checks.index_of(rows))
        full = len(values) == self.length > 1 and values.dtype.kind in "iuf"
        if full and ((values == 0) | (values == 1)).all():
            raise ValueError(
                f"rows holds {self.length} zeros and ones, one for each row. If it is a mask, "
                "pass rows.astype(bool); if you mean the ids 0 and 1, list each once."
            )
        if self.labels is not None:
            return self._labelled(rows if isinstance(rows, list) else values)
        return self._positioned(values)

    def _masked(self, mask: Array, index: Any) -> Array:
        if index is None:
            if len(mask) != self.length:
                raise ValueError(
                    f"rows is a mask of length {len(mask)}, but the original X had {self.length} "
                    "rows. Masks keep that length after a forget."
                )
            return self._positioned(np.flatnonzero(mask))
        if self.labels is None:
            if not np.array_equal(index, np.arange(self.length)):
                raise ValueError(
                    "rows is a boolean Series with labels of its own, but X had no index to align "
                    "it with. Pass rows.to_numpy() to go by position."
                )
            return self._masked(mask, None)
        if index.equals(self.labels):
            return np.flatnonzero(mask)
        if not index.is_unique:
            stored = slice(None) if self.positions is None else self.positions
            if len(index) == self.length and index[stored].equals(self.labels):
                return self._masked(mask, None)
            raise ValueError(
                "rows is a boolean Series with repeated labels, so it cannot be aligned with X. "
                "Pass rows.to_numpy() to go by position."
            )
        return self._labelled(index[mask])

    def _labelled(self, labels: Any) -> Array:
        if hasattr(self.labels, "levels"):
            keys = [key if isinstance(key, tuple) else (key,) for key in labels]
            sizes = sorted(set(map(len, keys)))
            found = [self._under([key for key in keys if len(key) == size]) for size in sizes]
            return distinct(np.concatenate([np.empty(0, dtype=np.intp), *found]))
        slots = self.labels.get_indexer_for(labels)
        if (slots < 0).any():
            raise _unknown(next(key for key in labels if self.labels.get_indexer_for([key])[0] < 0))
        return distinct(slots)

    def _under(self, keys: list[tuple[Any, ...]]) -> Array:
        """The slots under keys of one length in a MultiIndex; they may name its first levels."""
        if not 0 < len(keys[0]) <= self.labels.nlevels:
            raise _unknown(keys[0])
        slots, wanted = np.arange(len(self.labels)), []
        for depth, parts in enumerate(zip(*keys, strict=True)):
            level = self.labels.levels[depth]
            wanted.append(codes := level.get_indexer(list(parts)))
            for place in np.flatnonzero(codes < 0):  # among timestamps, a text is not parsed
                codes[place] = level.get_indexer([parts[place]])[0]
            slots = slots[np.isin(self.labels.codes[depth][slots], codes[codes >= 0])]
        held = list(
            zip(*(c[slots].tolist() for c in self.labels.codes[: len(wanted)]), strict=True)
        )
        named = dict(zip(zip(*(c.tolist() for c in wanted), strict=True), keys, strict=True))
        if missing := named.keys() - held:
            key = next(key for codes, key in named.items() if codes in missing)
            raise _unknown(key if len(key) > 1 else key[0])
        return slots[[codes in named for codes in held]]

    def _positioned(self, values: Array) -> Array:
        if values.dtype.kind not in "iu":
            values = checks.numeric(values, "rows")
            fractional = values != np.floor(values)
            if fractional.any():
                raise ValueError(f"rows holds {shown(values[fractional][0])}, not a whole number.")
        values = distinct(values) if len(values) > 1 else values
        for value in (*values[:1], *values[-1:]):
            if not 0 <= value < self.length:
                raise ValueError(
                    f"rows holds {shown(value)}, but ids are positions in the original X, from 0 "
                    f"to {self.length - 1}."
                )
        if self.positions is None:
            return values.astype(np.intp)
        slots, stored = find(self.positions, values)
        if not stored.all():
            raise ValueError(f"rows holds {shown(values[~stored][0])}, which is already forgotten.")
        return slots
