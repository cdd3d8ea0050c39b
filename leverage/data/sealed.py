"""The rows of a loaded model: not there, but known by a checksum when the caller brings them."""

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from leverage.data import checks
from leverage.data.fingerprints import seal
from leverage.data.ids import Ids, find, shown
from leverage.data.partitioned import Partitioned
from leverage.data.rows import Rows
from leverage.data.stores import Store, store
from leverage.errors import PrecisionError
from leverage.linalg.arrays import Array


def absent(
    why: str = "This reads each of them, or needs more digits than the saved sums have left",
) -> NoReturn:
    raise PrecisionError(
        f"A loaded model does not hold the retained rows. {why}. Give it the data again, with "
        "model = model.attach(X, y)."
    )


class Sealed(Store):
    """A store with nothing to read."""

    readable = False

    def __init__(self, seals: Array, d: int, weighted: bool, ids: Ids) -> None:
        self.seals, self.ids, self._d, self._weighted = seals, ids, d, weighted
        self.weighty, self.watched = len(seals), True

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.seals), self._d

    @property
    def weighted(self) -> bool:
        return self._weighted

    def read(self, slots: Array | slice) -> NoReturn:
        absent()

    def targets(self, slots: Array | slice) -> NoReturn:
        absent()

    def weighty_among(self, slots: Array) -> int:
        return len(slots)


def _seals(rows: Rows) -> Array:
    if isinstance(rows.store, Sealed):
        return np.asarray(rows.store.seals[rows.slots])
    return seal(rows.store.prints[rows.slots], *rows.targets())


def seals(rows: Rows) -> Array:
    """A 64-bit checksum of each row's inputs, targets and weight."""
    return rows.reduce(_seals, np.concatenate)


def _mismatch(rows: Rows, rank: int) -> ValueError:
    given = "X, y and sample_weight" if rows.weighted else "X and y"
    return ValueError(
        f"{given} do not hold the row that was trained on under the id {shown(rows.ids[rank])}. "
        "Pass its values exactly as they were in the fit, with the same rounding."
    )


def supplied(gone: Rows, given: Rows) -> Rows:
    """The rows `gone`, found among those that the caller brought, in any order."""
    wanted, brought = seals(gone), seals(given)
    order = np.argsort(brought)
    where, found = find(brought[order], wanted)
    if not found.all():
        raise _mismatch(gone, int(found.argmin()))
    if not (named := find(np.sort(wanted), brought)[1]).all():
        raise ValueError(
            f"X holds a row at position {named.argmin()} that is not among the rows to forget. "
            "Pass only those."
        )
    slots = order[where]
    y, w = given.store.targets(slots)
    w = (np.ones(len(y)) if w is None else w) if gone.weighted else None
    return Rows.all_of(store(given.store.inputs(slots), y, w, gone.store.ids.only(gone.slots)))


def places(rows: Rows, X: Any, length: int) -> Array:
    """Where the caller's X, of this length, has the rows that a model holds."""
    ids, index = rows.store.ids.only(rows.slots), checks.index_of(X)
    if index is not None and ids.labels is not None and index.is_unique:
        found = index.get_indexer(ids.labels)
        if (found >= 0).all():
            return np.asarray(found)
        if length not in (len(rows), ids.length):
            label = shown(ids.labels[found.argmin()])
            raise ValueError(f"X lacks the label {label}, whose row the model holds.")
    if length == len(rows):
        return np.arange(length)
    if length != ids.length:
        raise ValueError(
            f"X has {length} rows. Pass the {len(rows)} rows that the model holds, or all "
            f"{ids.length} of the original X, in training order."
        )
    return np.asarray(ids.positions)


def attached(rows: Rows, x: Any, y: Array, w: Array | None, at: Array, index: Any) -> Rows:
    """`rows`, read from the places `at` of x. The targets and weights are those of these places."""
    ids, n = rows.store.ids.only(rows.slots), x.shape[0]
    w = np.ones(len(y)) if w is None and rows.weighted else w
    marked = at[:0]
    index = None if ids.labels is None else index
    whole = len(at) < n == ids.length and np.array_equal(at, np.asarray(ids.positions))
    if whole and (ids.labels is None or (index is not None and index[at].equals(ids.labels))):
        # x stays where it is, with gaps.
        marked, where = np.delete(np.arange(n), at), np.zeros(n, dtype=np.intp)
        ids = Ids(n, labels=index)
        where[at] = np.arange(len(at))
        y, w = y[where], None if w is None else w[where]
    elif not np.array_equal(at, np.arange(n)):
        x = x[at]
    given = Partitioned.of(x, y, w)[0] if checks.is_dask(x) else Rows.all_of(store(x, y, w, ids))
    given.store.ids, given = ids, replace(given, marked=marked)
    if (differ := seals(rows) != seals(given)).any():
        raise _mismatch(rows, int(differ.argmax()))
    return replace(given, weighty=given.weighty - given.store.weighty_among(marked))
