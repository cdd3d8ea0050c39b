"""Logistic regression, from which rows are forgotten to the accuracy of a refit."""

from dataclasses import dataclass, field, replace
from math import nan
from typing import Any, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import softmax

from leverage.data import checks, labels
from leverage.data.ids import shown
from leverage.data.rows import Rows, Store
from leverage.errors import PrecisionError
from leverage.linalg.arrays import Array
from leverage.linalg.factors import cholesky
from leverage.models.base import TRAINED
from leverage.models.linear import Linear
from leverage.models.linearised import Batches, Linearised


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Logistic(Linear):
    """A logistic model; see `logistic`.

    Attributes:
        gradient: The norm of the gradient that the summed objective has left.
        distance_estimate: An estimate of the distance of the parameters from the minimiser.
    """

    classes: Array
    gradient: float = field(default=nan, metadata=TRAINED)
    distance_estimate: float = field(default=nan, metadata=TRAINED)
    _free: bool  # there is an intercept, and it is not penalised

    @property
    def exact(self) -> bool:
        return self._origin is None

    @property
    def distance_bound(self) -> float | None:
        """gradient / alpha (statement 29); None with a free intercept, where that is false."""
        return None if self._free else self.gradient / self.alpha

    def probabilities(self, X: Any) -> Array:
        """Of shape (rows, classes)."""
        logits = self.outputs(X)
        return softmax(logits[:, None] * [0, 1] if self._flat else logits, axis=1)

    def forget(self, rows: Any) -> Self:
        """The model retrained without these rows: a boolean mask, or a collection of ids."""
        self._check_trained()
        rest = self._rows.divide(rows)[1]
        kept = np.unique(rest.targets()[0])
        if len(kept) == len(self.classes):
            return self._fitted(rest)
        if len(kept) == 1:
            raise ValueError("rows leaves one class; at least two must remain.")
        x, y, w = rest.dense()
        rest = Rows.all_of(Store(x, np.searchsorted(kept, y), w, rest.store.ids.only(rest.slots)))
        theta = np.zeros((len(self._theta), 1 if len(kept) == 2 else len(kept)))
        fewer = replace(self, classes=self.classes[kept], _theta=theta, _flat=len(kept) == 2)
        return fewer._fitted(rest)

    def _retrained(self, gone: Rows, rest: Rows) -> Self:
        lost = np.setdiff1d(np.arange(len(self.classes)), rest.targets()[0])
        if self._free and len(lost):
            raise ValueError(
                f"rows holds every row of class {shown(self.classes[lost[0]])}, whose free "
                "intercept then runs to −∞, so no retrained model exists. Fit with "
                "intercept='penalised'."
            )
        return self._fitted(rest)

    def _fitted(self, rows: Rows) -> Self:
        batches, theta = Batches(self, rows), self._theta
        size, shape = theta.size, theta.shape

        def value(at: Linearised) -> float:
            return float(
                batches.weights @ at.losses + np.vdot(at.theta, self._penalise(at.theta)) / 2
            )

        here = Linearised(batches, theta)
        for _ in range(200):
            slope = here.gradient() + self._penalise(here.theta)
            if size <= 1024:
                added = [self._penalise(unit.reshape(shape)).ravel() for unit in np.eye(size)]
                step = cholesky(here.gauss_newton() + added).solve(-slope.reshape(-1, 1))
            else:
                bend = here.curvature()

                def times(v: Array, bend: Any = bend) -> Array:
                    return np.ravel(bend(v.reshape(shape)) + self._penalise(v.reshape(shape)))

                step = cg(LinearOperator((size, size), times), -slope.ravel(), rtol=1e-3)[0]
            step, length = step.reshape(shape), float(np.linalg.norm(step))
            if length <= 1e-11 * (1 + np.linalg.norm(here.theta)):
                left = float(np.linalg.norm(slope))
                return replace(
                    self, _rows=rows, _theta=here.theta, gradient=left, distance_estimate=length
                )
            while value(ahead := Linearised(batches, here.theta + step)) > value(here) * (
                1 + 1e-12
            ):
                step = step / 2
            here = ahead
        raise PrecisionError("The fit did not converge. Raise alpha, or scale the features alike.")

    def _penalise(self, theta: Array) -> Array:
        out = self.alpha * theta
        if self._free:
            # Softmax ignores a common shift of the intercepts; this term holds their sum at zero.
            out[0] = 0.0 if self._flat else theta[0].mean()
        return out

    def _state(self) -> str:
        return f"{len(self.classes)} classes, exact to about {self.distance_estimate:.0e}"


def logistic(
    X: Any,
    y: Any,
    alpha: float | None = None,
    *,
    lam: float | None = None,
    intercept: bool | str = True,
    sample_weight: Any = None,
) -> Logistic:
    """Minimise Σ wᵢ·cross-entropyᵢ + alpha‖coef‖²/2, as `LogisticRegression(C=1/alpha)` does.

    Args:
        X: Shape (n, d). It is not copied.
        y: Shape (n,): labels of any one type. Two classes have one logit, more have one each.
        alpha: The penalty on the summed loss, above 0 and 1 by default.
        lam: The penalty on the mean loss instead: alpha = n · lam.
        intercept: True for a free intercept, False for none, or "penalised".
        sample_weight: Shape (n,), none negative.

    >>> import leverage as lv
    >>> model = lv.logistic([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"])
    >>> model.forget([0]).predict([[-1.0], [4.0]]).tolist()
    ['no', 'yes']
    """
    checks.same_index(X=X, y=y, sample_weight=sample_weight)
    x = checks.matrix(X, "X")
    classes, codes = labels.encode(y, len(x))
    alpha = checks.number(checks.penalty(alpha, lam, len(x)), "alpha", positive=True)
    if len(classes) < 2:
        raise ValueError("y must hold at least two classes.")
    rows, flat = Rows.checked(X, x, codes, sample_weight), len(classes) == 2
    start = Logistic(
        alpha=alpha,
        columns=checks.columns_of(X),
        classes=classes,
        _rows=rows,
        _theta=np.zeros((bool(intercept) + x.shape[1], 1 if flat else len(classes))),
        _flat=flat,
        _free=intercept is True,
    )
    return start._fitted(rows)
