"""Rows that stay in a map-style dataset of (input, target) pairs, and are read in batches."""

from math import prod
from typing import Any

import numpy as np

from leverage.data import checks
from leverage.data.fingerprints import fingerprints
from leverage.data.ids import Ids
from leverage.data.stores import Store
from leverage.linalg.arrays import Array


class Inputs:
    """A dataset's inputs, indexed like a matrix of flat rows."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        first = checks.numeric(self._pair(0)[0], "dataset[0][0]")
        self.row_shape, self.dtype = first.shape, first.dtype
        self.shape = (len(dataset), prod(first.shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, slots: Array | slice) -> Array:
        return self.pairs(slots)[0]

    def _pair(self, slot: int) -> Any:
        item = self.dataset[slot]
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise TypeError(
                f"dataset[{slot}] must be a pair (input, target), got {type(item).__name__}."
            )
        return item

    def pairs(self, slots: Array | slice) -> tuple[Array, list[Any]]:
        """The flat inputs and the targets in these slots."""
        chosen = range(len(self))[slots] if isinstance(slots, slice) else slots.tolist()
        x, y = np.empty((len(chosen), self.shape[1]), self.dtype), []
        for place, slot in enumerate(chosen):
            given, target = self._pair(slot)
            row = checks.numeric(given, f"dataset[{slot}][0]")
            if row.shape != self.row_shape or not np.can_cast(row.dtype, self.dtype):
                raise ValueError(
                    f"dataset[{slot}][0] is {row.dtype} of shape {row.shape}, but the first input "
                    f"is {self.dtype} of shape {self.row_shape}. Pad or convert them alike."
                )
            checks.finite(row, f"dataset[{slot}][0]")
            x[place] = row.ravel()
            y.append(np.array(checks.array(target, "y")))
        return x, y

    def scan(self) -> tuple[Array, Array]:
        """Each row's fingerprint and target, which must be the same in two readings."""
        size, prints, targets = max(1, 2**20 // max(1, self.shape[1])), [], []
        for start in range(0, len(self), size):
            (x, y), (again, y_again) = (self.pairs(slice(start, start + size)) for _ in range(2))
            for place, (a, b) in enumerate(zip(y, y_again, strict=True)):
                if a.tobytes() != b.tobytes() or (x[place] != again[place]).any():
                    raise ValueError(
                        f"dataset[{start + place}] differs from one reading to the next. Pass a "
                        "dataset without random augmentation."
                    )
            prints.append(fingerprints(x))
            targets += y
        return np.concatenate(prints), checks.array(targets, "y")


class DatasetStore(Store):
    """A store that holds only the fingerprints and the targets."""

    def __init__(self, x: Inputs, prints: Array, y: Array) -> None:
        self.x, self.prints = x, prints
        self.y, self.w, self.ids = y, None, Ids(len(x))
        self.weighty, self.watched = len(x), True
