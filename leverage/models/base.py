"""What every model is: a function f(θ, x), its parameters, and the rows it was trained on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from leverage.data import checks
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.factors import Factor
from leverage.linalg.sparse import is_sparse
from leverage.models.losses import Loss, loss_for

PICKLE_VERSION = 1
BATCH = 2**24
"""Numbers that the forward pass of one batch may hold."""
TRAINED = {"role": "trained"}
"""Marks a field that describes the training, and so does not hold for other parameters."""
CACHE = {"role": "cache"}
"""Marks such a field that may remember forgotten rows, and so stays out of a pickle."""


class Tape(ABC):
    """A forward pass over k rows, kept for products with its Jacobian J.

    Attributes:
        outputs: Of shape (k, c). Steps have the shape of θ.
    """

    outputs: Array

    @abstractmethod
    def push(self, step: Array) -> Array:
        """J step, of shape (k, c)."""

    @abstractmethod
    def pull(self, cotangent: Array) -> Array:
        """Jᵀ cotangent, in the shape of θ."""

    @abstractmethod
    def jacobian(self) -> Array:
        """J itself, of shape (k, c, θ.size)."""

    def product(self, step: Array, middle: Callable[[Array], Array], delta: Array | None) -> Array:
        """Jᵀ middle(J step), plus Σ δ·∇²f step if `delta` is given (statement 24).

        This form is for outputs that are linear in θ, where the second term is zero.
        """
        return self.pull(middle(self.push(step)))

    def preconditioner(
        self, loss: Loss, weights: Array, shift: float
    ) -> Callable[[Array], Array] | None:
        """A cheap stand-in for (Σ w JᵀBJ + shift · I)⁻¹, if there is one."""
        return None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(ABC):
    """A trained model. It never changes: `forget` returns another.

    Attributes:
        alpha: The penalty on the summed loss. It stays fixed when rows go.
        columns: The column names of X, or None.
        classes: The sorted labels of a classifier, or None.
        frozen: What else was learned from the rows and stays as it is when they go, so that
            `forget` is not retraining from the start; see `from_sklearn`.

    >>> import leverage as lv
    >>> model = lv.ridge([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 0.0], alpha=0)
    >>> model.forget([3]).outputs([[10.0]]).round(6)
    array([21.])
    """

    alpha: float
    columns: tuple[Any, ...] | None
    classes: Array | None = None
    frozen: tuple[str, ...] = ()
    _rows: Rows
    _theta: Array
    _flat: bool  # outputs are shown as (k,) and not as (k, 1)
    _origin: str | None = None  # what moved θ away from the trained one
    _estimator: dict[str, Any] | None = None  # the scikit-learn estimator's kind and settings
    _preprocessing: Any = None  # it takes the caller's rows to those that are stored

    _takes_sparse = False  # a tape's `outputs` and `push` accept a CSR array

    def __post_init__(self) -> None:
        frozen(self._theta)

    @property
    def n(self) -> int:
        """The number of rows that the model holds now."""
        return len(self._rows)

    @property
    def ids(self) -> Array:
        """Their ids, in training order."""
        return self._rows.ids

    @property
    @abstractmethod
    def exact(self) -> bool:
        """Whether this is the minimiser of the loss on its rows, up to rounding."""

    @abstractmethod
    def forget(self, rows: Any) -> Self:
        """The model retrained without these rows: a boolean mask, or a collection of ids."""

    def outputs(self, X: Any) -> Array:
        """Values or logits, of shape (rows,) or (rows, outputs)."""
        return self._shaped(self._map(X, lambda x: self._tape(self._theta, x).outputs))

    def predict(self, X: Any) -> Array:
        """Values or labels."""
        outputs = self.outputs(X)
        return outputs if self._labels is None else np.asarray(self._labels[self._picks(outputs)])

    def __repr__(self) -> str:
        n, d = self._rows.shape
        state = self._state() if self._origin is None else f"{self._origin}, not a retrained model"
        state = self._qualified(state)
        return f"{type(self).__name__}({n:,} rows × {d:,} features, alpha={self.alpha:g}, {state})"

    # What a kind of model provides.

    @abstractmethod
    def _tape(self, theta: Array, x: Array) -> Tape:
        """The forward pass at θ over float64 rows."""

    @property
    @abstractmethod
    def _width(self) -> int:
        """The number of outputs, c."""

    @abstractmethod
    def _state(self) -> str:
        """How well the model is trained, for its repr."""

    @property
    def _batch(self) -> int:
        """The most rows for one forward pass."""
        return max(1, BATCH // (self._rows.shape[1] + self._width))

    @property
    def _inert(self) -> int:
        """How many last entries of θ no gradient moves, such as batch norm's running statistics."""
        return 0

    @property
    def _labels(self) -> Array | None:
        """What `predict` chooses from, also where the loss is not a classifier's."""
        return self.classes

    def _targets(self, y: Any, n: int) -> Any:
        """The caller's y for n rows, as the loss takes it."""
        return y

    def _penalise(self, theta: Array) -> Array:
        """The gradient of the penalty, which is linear in θ."""
        return self.alpha * theta

    def _threads(self) -> AbstractContextManager[Any]:
        """A context for iterations that alternate between this model's products and NumPy."""
        return nullcontext()

    def _inverse(self) -> Factor | None:
        """A factor of the summed objective's Hessian over θ.ravel(), if there is a fast one."""
        return None

    def _preconditioner(self) -> Callable[[Array], Array] | None:
        """A cheap positive definite stand-in for that Hessian's inverse, over the shape of θ."""
        return None

    def _retrained(self, gone: Rows, rest: Rows) -> Self | None:
        """The reference of a split, with the same outputs; None if only the caller can train it."""
        return None

    def _adopt(self, retrained: Any, rest: Rows) -> Self:
        """The caller's own retrained model, once it is known to be the same function of θ."""
        if not (
            isinstance(retrained, type(self))
            and retrained._theta.shape == self._theta.shape
            and np.array_equal(np.asarray(retrained.classes), np.asarray(self.classes))
        ):
            raise ValueError(
                f"retrained must have the layers and classes of {self!r}; got {retrained!r}."
            )
        if retrained._preprocessing != self._preprocessing:
            raise ValueError(
                "retrained has other preprocessing than the original, so its parameters mean "
                "something else. Refit only the last step of the Pipeline."
            )
        return retrained

    # What they share.

    @property
    def _loss(self) -> Loss:
        return loss_for(self.classes, self._width)

    def _shaped(self, outputs: Array) -> Array:
        return outputs[:, 0] if self._flat else outputs

    def _picks(self, outputs: Array) -> Array:
        """The number of the class that each row's shaped outputs choose."""
        return outputs.argmax(axis=1) if outputs.ndim == 2 else (outputs > 0).astype(np.intp)

    def _qualified(self, claim: str) -> str:
        """A claim about retraining, with what it leaves out."""
        return f"{claim}, but with {' and '.join(self.frozen)} frozen" if self.frozen else claim

    def _divide(self, rows: Any, X: Any, y: Any, sample_weight: Any) -> tuple[Rows, Rows, Array]:
        """`Rows.divide`, where the caller may bring the values of the rows that go."""
        if not (X is None and y is None and sample_weight is None):
            raise ValueError("X=, y= and sample_weight= are for a loaded linear model alone.")
        return self._rows.divide(rows)

    def _inputs(self, X: Any) -> Array:
        """New rows, checked to be finite."""
        checks.finite(x := self._features(X), "X")
        return x

    def _features(self, X: Any) -> Array:
        """Rows, checked against the features of the fit."""
        if self._preprocessing is not None:
            X = self._preprocessing.transform(X)
        x, names = checks.matrix(X, "X"), checks.columns_of(X)
        if x.shape[1] != self._rows.shape[1]:
            raise ValueError(
                f"X has {x.shape[1]} features, but the model was fitted on {self._rows.shape[1]}."
            )
        if names is not None and self.columns is not None and names != self.columns:
            for got, wanted in zip(names, self.columns, strict=True):
                if got != wanted and repr(got) != repr(wanted):  # get_dummies names a column NaN
                    raise ValueError(
                        f"X has the column {got!r} where the model was fitted on {wanted!r}. "
                        "Select the columns as in the fit: X[list(model.columns)]."
                    )
        return x

    def _map(self, X: Any, function: Callable[[Array], Array]) -> Array:
        """A function of float64 rows, over new rows in batches."""
        if checks.is_dask(X) and X.ndim == 2 and X.numblocks[1] == 1 < X.numblocks[0]:
            return np.concatenate([self._map(part, function) for part in X.blocks])
        x, size = self._inputs(X), max(1, self._batch // 4)
        if is_sparse(x) and self._takes_sparse:
            return function(x.astype(np.float64, copy=False))
        parts = (x[start : start + size] for start in range(0, max(x.shape[0], 1), size))
        return np.concatenate(
            [function(checks.array(part, "X").astype(np.float64, copy=False)) for part in parts]
        )

    def _moved(self, theta: Array, rows: Rows, origin: str) -> Self:
        """The same function at other parameters, with the defaults for what came from training."""
        reset: dict[str, Any] = {f.name: f.default for f in fields(self) if f.metadata}
        return replace(self, **reset, _theta=theta, _rows=rows, _origin=origin)

    def _check_trained(self) -> None:
        if self._origin is not None:
            raise ValueError(
                f"This model is {self._origin}, so it does not minimise the loss on its rows and "
                "cannot forget or be split. Go on from split.retrained, or from the original model."
            )

    def _recipe(self) -> dict[str, Any] | None:
        """`_estimator`, without the weights of classes that are gone."""
        if self._estimator is None or not isinstance(self._estimator.get("class_weight"), dict):
            return self._estimator
        left, weights = np.asarray(self._labels).tolist(), self._estimator["class_weight"]
        return self._estimator | {"class_weight": {k: weights[k] for k in weights if k in left}}

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, with the retained rows alone."""
        state = {f.name: getattr(self, f.name) for f in fields(self) if f.metadata != CACHE}
        state["_estimator"] = self._recipe()
        return state | {"_rows": self._rows.portable(), "version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("version") > PICKLE_VERSION:
            raise ValueError("This model was pickled by a newer leverage-unlearn. Upgrade it.")
        state["_rows"] = Rows.restored(state["_rows"])
        type(self).__init__(self, **state)
