"""Linear models: θ has shape (p, c), with the intercept, if any, in its first row."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from leverage.data import archive, checks, labels, sealed
from leverage.data.archive import File
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.problem import Frame
from leverage.linalg.sparse import dense
from leverage.models.base import CACHE, TRAINED, Model, Tape


def coarse(error: float) -> float:
    """Up to a power of two, as the digits of an error estimate tell of the rows that were there."""
    return float(error and 2 ** np.ceil(np.log2(error)))


class LinearTape(Tape):
    def __init__(self, frame: Frame, theta: Array, x: Array) -> None:
        self.frame, self.x = frame, x
        self.outputs = self.push(theta)

    def push(self, step: Array) -> Array:
        return self.frame.times(self.x, step)

    def pull(self, cotangent: Array) -> Array:
        return self.frame.transposed_times(self.x, cotangent)

    def jacobian(self) -> Array:
        k, c = self.outputs.shape
        return np.kron(self.frame.design(dense(self.x)), np.eye(c)).reshape(k, c, -1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Linear(Model):
    """f(θ, x) = x · coef + intercept."""

    _takes_sparse = True

    @property
    def coef(self) -> Array:
        """As in scikit-learn: (features,) for a flat regression target, or (outputs, features)."""
        coef = self._theta[self._lead :].T
        return coef[0] if self._flat and self.classes is None else coef

    @cached_property
    def intercept(self) -> Array | float:
        """A number for a flat regression target, else one for each output; 0 if none is fitted."""
        values = frozen(self._theta[: self._lead].sum(axis=0))
        return float(values[0]) if self._flat and self.classes is None else values

    def save(self, file: File) -> None:
        """Write the model to one .npz file that holds no training row; see `load`."""
        from leverage.models.saved import packed  # which imports every kind of linear model

        archive.write(file, *packed(self))

    def attach(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """This model with its training rows again, after `load`.

        Args:
            X, y, sample_weight: The rows that the model holds, or all the original ones, where
                forgotten rows may be erased. A pandas frame is matched by its labels. Other values
                than those that were trained on are refused.
        """
        checks.same_index(X=X, y=y, sample_weight=sample_weight)
        if checks.is_dask(X) and self._labels is None:  # a classifier's rows are in memory
            x = X.copy().compute_chunk_sizes() if np.isnan(X.size) else X
        else:
            x = self._features(X)
        at = sealed.places(self._rows, X, n := x.shape[0])
        picked = []
        for name, values in (("y", y), ("sample_weight", sample_weight)):
            if values is not None:
                checks.same_length(values := checks.array(values, name), name, n)
            picked.append(None if values is None else values[at])
        w = None if picked[1] is None else checks.weights(picked[1], "sample_weight")
        targets, w = self._encoded(picked[0], len(at)), self._weighted(picked[0], len(at), w)
        rows = sealed.attached(self._rows, x, targets, w, at, checks.index_of(X))
        caches: dict[str, Any] = {f.name: None for f in fields(self) if f.metadata == CACHE}
        return replace(self, _rows=rows, **caches)

    def _encoded(self, y: Any, n: int) -> Array:
        """The caller's y for n rows, as the rows store it."""
        if self.classes is not None:
            return labels.encode(y, n, self.classes)[1]
        return checks.targets(self._targets(y, n), n)[0]

    def _weighted(self, y: Any, n: int, sample_weight: Any) -> Any:
        """The caller's weights, with the class weights of a scikit-learn estimator."""
        return labels.weighted((self._estimator or {}).get("class_weight"), y, n, sample_weight)

    def _divide(self, rows: Any, X: Any, y: Any, sample_weight: Any) -> tuple[Rows, Rows, Array]:
        gone, rest, ranks = self._rows.divide(rows)
        if self.classes is not None and not rest.readable:
            sealed.absent("A logistic deletion reads each of them")
        if not len(gone) and (X is None or not np.shape(X)[0]):
            return gone, rest, ranks
        if X is None and y is None and sample_weight is None and gone.readable:
            return gone, rest, ranks
        if X is None or y is None:
            raise ValueError(
                "Pass both X= and y=, the values of the rows to forget. A loaded model holds no "
                "rows of its own until model = model.attach(X, y)."
            )
        checks.same_index(X=X, y=y, sample_weight=sample_weight)
        x = self._inputs(X)
        targets, w = self._encoded(y, n := x.shape[0]), self._weighted(y, n, sample_weight)
        given = Rows.checked(None, x, targets, w, weightless=True)
        brought = sealed.supplied(gone, given)
        return (brought if self.classes is None else gone), rest, ranks

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for name in (f.name for f in fields(self) if f.metadata == TRAINED):
            if isinstance(state[name], float):
                state[name] = coarse(state[name])
        return state

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A model without rows is pickled as what its file would hold."""
        if self._rows.readable:
            return super().__reduce_ex__(protocol)
        from leverage.models.saved import packed, unpacked

        return unpacked, packed(self)

    @property
    def _lead(self) -> int:
        return len(self._theta) - self._rows.shape[1]

    @property
    def _width(self) -> int:
        return int(self._theta.shape[1])

    def _tape(self, theta: Array, x: Array) -> Tape:
        return LinearTape(Frame(self._lead), theta, x)

    def _penalise(self, theta: Array) -> Array:
        out = self.alpha * theta
        out[: self._lead] = 0.0
        return out
