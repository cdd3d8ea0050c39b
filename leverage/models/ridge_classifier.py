"""Ridge regression on targets of ±1, as scikit-learn's `RidgeClassifier` fits it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from leverage.data import labels, sealed
from leverage.data.rows import Rows
from leverage.linalg import solvers
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.problem import Frame, Problem
from leverage.linalg.solution import Solution
from leverage.models.ridge import Ridge


def signs(codes: Array, classes: int) -> Array:
    """+1 for a row's class and −1 for the others; two classes share the column of the second."""
    return np.where(codes == np.arange(classes == 2, classes), 1.0, -1.0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RidgeClassifier(Ridge):
    """Its outputs are values, with a squared loss, and only `predict` turns them into labels.

    Attributes:
        labels: The sorted classes.
        counts: The number of rows in each.
    """

    labels: Array
    counts: Array

    def __post_init__(self) -> None:
        super().__post_init__()
        frozen(self.labels)
        frozen(self.counts)

    @property
    def _labels(self) -> Array:
        return self.labels

    def _targets(self, y: Any, n: int) -> Array:
        return signs(labels.encode(y, n, self.labels)[1], len(self.labels))

    def _left(self, gone: Rows) -> Array:
        codes = self._picks(self._shaped(gone.targets()[0]))
        return np.asarray(self.counts - np.bincount(codes, minlength=len(self.counts)))

    def _forgotten(self, gone: Rows, rest: Rows, ranks: Array, solver: str) -> Self:
        self._check_trained()
        counts = self._left(gone)
        kept = np.flatnonzero(counts)
        if len(kept) == len(counts):
            return super()._forgotten(gone, rest, ranks, solver)
        # A refit has no output for a class without rows.
        names = labels.remaining(self.labels, kept)
        if not rest.readable:
            sealed.absent("Dropping a class changes the targets of each of them")
        rest = rest.relabelled(lambda y: y[:, kept[int(len(kept) == 2) :]])
        fewer = replace(self, labels=names, counts=counts[kept], _flat=len(kept) == 2)
        problem = Problem(rest, self.alpha, Frame(self._lead))
        return fewer._holding(solvers.fit(problem, solvers.first(problem, solver)))

    def _moved(self, theta: Array, rows: Rows, origin: str) -> Self:
        """It cannot forget, so it needs no counts, which would tell of the rows that went."""
        return replace(super()._moved(theta, rows, origin), counts=np.zeros_like(self.counts))

    def _holding(self, solution: Solution, gone: Rows | None = None) -> Self:
        model = super()._holding(solution)
        return model if gone is None else replace(model, counts=self._left(gone))
