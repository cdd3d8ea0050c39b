"""Logistic regression, from which rows are forgotten to the accuracy of a refit."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import nan
from typing import Any, Self

import numpy as np

from leverage.data import checks, labels
from leverage.data.ids import shown
from leverage.data.rows import Rows
from leverage.errors import PrecisionError
from leverage.linalg import sparse
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.factors import Factor
from leverage.linalg.problem import Frame
from leverage.models.base import CACHE, TRAINED
from leverage.models.entropy.hessian import Hessian
from leverage.models.entropy.inverse import CONDITION, Inverse, Whole, factor_costs, factorable
from leverage.models.entropy.objective import Objective, Point, centred, frame_for
from leverage.models.entropy.solver import FINE, Minimum, minimise
from leverage.models.linear import Linear
from leverage.models.losses import Sigmoid, Softmax


def _tally(rows: Rows, classes: int) -> tuple[Array, Array]:
    """The number of rows and the total weight of each class."""
    codes, weights = rows.targets()
    counts = np.bincount(codes[:, 0], minlength=classes)
    return counts, counts if weights is None else np.bincount(codes[:, 0], weights, classes)


def _used(rows: Rows) -> Array | None:
    """The columns of wide sparse X that hold entries, if most hold none, as after hashing."""
    if not rows.sparse or rows.shape[1] <= rows.shape[0]:
        return None
    x: sparse.Sparse = rows.store.x
    columns = np.flatnonzero(np.bincount(x.indices))
    return columns if 0 < 2 * len(columns) < rows.shape[1] else None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Logistic(Linear):
    """A logistic model; see `logistic`.

    Attributes:
        gradient: The norm of the gradient that the summed objective has left.
        distance_estimate: An estimate of ‖θ − θ_min‖ over coefficients and intercepts: the length
            of one more Newton step, plus what rounding may hide.
        distance_bound: A bound on that distance, (gradient + its rounding) / alpha, by statement
            29. None with a free intercept, where the statement is false.
    """

    classes: Array
    gradient: float = field(default=nan, metadata=TRAINED)
    distance_estimate: float = field(default=nan, metadata=TRAINED)
    distance_bound: float | None = field(default=None, metadata=TRAINED)
    _free: bool  # there is an intercept, and it is not penalised
    _minimum: Minimum | None = field(default=None, metadata=CACHE)

    @property
    def exact(self) -> bool:
        return self._origin is None

    def probabilities(self, X: Any) -> Array:
        """The softmax of the logits, of shape (rows, classes).

        >>> import leverage as lv
        >>> lv.logistic([[-1.0], [1.0]], ["no", "yes"]).probabilities([[0.0]]).round(6)
        array([[0.5, 0.5]])
        """
        loss = Sigmoid() if self._flat else Softmax()
        return self._map(X, lambda x: loss.probabilities(self._tape(self._theta, x).outputs))

    def forget(self, rows: Any, *, X: Any = None, y: Any = None, sample_weight: Any = None) -> Self:
        """The model retrained without these rows, to 1e-8 in the coefficients.

        A class that loses all its rows is dropped, as it would be by a refit.

        Args:
            rows: A boolean mask, or a collection of ids.
            X, y, sample_weight: The values of these rows, which are then checked. A loaded model
                needs `attach` even so.

        >>> import leverage as lv
        >>> model = lv.logistic([[0.0], [1.0], [2.0], [3.0]], ["a", "b", "b", "c"]).forget([3])
        >>> model.classes.tolist(), model.coef.round(6)
        (['a', 'b'], array([[0.701613]]))
        """
        self._check_trained()
        gone, rest, ranks = self._divide(rows, X, y, sample_weight)
        if not len(gone):
            return self
        counts, weights = _tally(rest, len(self.classes))
        self._check_classes(counts > 0, weights, "Without these rows")
        if counts.all():
            return self._without(gone, rest, ranks)
        kept, store = np.flatnonzero(counts), copy(rest.store)
        store.y = np.searchsorted(kept, store.y)
        theta, classes = self._theta[:, kept], self.classes[kept]
        theta = np.diff(theta) if len(kept) == 2 else centred(theta)
        if classes.dtype.kind in "SU":  # the width of the type would tell of the dropped label
            classes = np.array(classes.tolist())
        fewer = replace(self, classes=frozen(classes), _theta=theta, _flat=len(kept) == 2)
        return fewer._refitted(replace(rest, store=store))

    def _check_classes(self, present: Array, weights: Array, where: str) -> None:
        if present.sum() < 2:
            raise ValueError(
                f"{where}, y has the one class {shown(self.classes[present][0])}, but a logistic "
                "model needs at least two."
            )
        if self._free and (empty := present & (weights == 0)).any():
            raise ValueError(
                f"{where}, every row of class {shown(self.classes[empty][0])} has sample_weight 0, "
                "so its free intercept runs to −∞. Leave out or forget those rows too, or fit with "
                "intercept='penalised'."
            )

    def _retrained(self, gone: Rows, rest: Rows) -> Self:
        self._check_split(rest)
        return self._without(gone, rest, np.searchsorted(self._rows.slots, gone.slots))

    def _adopt(self, retrained: Any, rest: Rows) -> Self:
        self._check_split(rest)
        return super()._adopt(retrained, rest)

    def _check_split(self, rest: Rows) -> None:
        if self._free and (lost := _tally(rest, len(self.classes))[1] == 0).any():
            raise ValueError(
                f"rows holds every row that gives weight to class {shown(self.classes[lost][0])}. "
                "Its free intercept would run to −∞, so no retrained model has these classes. Fit "
                "with lv.logistic(X, y, intercept='penalised'), or drop the class with "
                "model.forget(rows)."
            )

    def _objective(self, rows: Rows, frame: Frame | None = None) -> Objective:
        frame = frame_for(rows, self._lead, self._free, frame)
        return Objective(rows, self.alpha, frame, self._free, self._width)

    def _without(self, gone: Rows, rest: Rows, ranks: Array) -> Self:
        """Start from the stored gradient and factor, less the share of these rows."""
        known = self._minimum
        if known is None or len(gone) > len(rest):
            return self._refitted(rest)
        lost = Objective(gone, self.alpha, known.frame, self._free, self._width)
        if known.inverse.rough:
            return self._refitted(rest)
        objective, inverse = self._objective(rest, known.frame), None
        if known.frame is objective.frame and factorable(objective):
            inverse = known.inverse.without(lost, ranks, min(factor_costs(objective, FINE)))
        if inverse is None:
            return self._refitted(rest)
        theta, objective.screen = known.point.theta, known.screen and known.screen.without(ranks)
        gradient = known.point.gradient - (lost.at(theta).gradient - lost.penalty * theta)
        start = Point(theta, np.delete(known.point.logits, ranks, axis=0), gradient)
        with suppress(PrecisionError):
            return self._holding(rest, minimise(objective, start, inverse))
        return self._refitted(rest)

    def _refitted(self, rows: Rows) -> Self:
        """Start from these parameters, unless they are worse than ignoring X or lead nowhere."""
        if (columns := _used(rows)) is not None:
            return self._refitted_in(rows, columns)
        objective = self._objective(rows)
        cold = objective.cold()
        if self._theta.any():
            warm = objective.at(objective.frame.shifted(self._theta))
            blind = np.broadcast_to(cold[0], warm.logits.shape)
            if objective.value(*warm.place) <= objective.value(cold, blind):
                with suppress(PrecisionError):
                    return self._holding(rows, minimise(objective, warm))
                objective = self._objective(rows)
        return self._holding(rows, minimise(objective, cold))

    def _refitted_in(self, rows: Rows, columns: Array) -> Self:
        """The same in these columns alone. The others are empty, so their coefficients are 0."""
        state, theta = rows.portable(), np.zeros(self._theta.shape)
        narrow = Rows.restored(state | {"x": state["x"][:, columns]})
        places = np.concatenate([np.arange(self._lead), self._lead + columns])
        with narrow.unwatched():
            model = replace(self, _rows=narrow, _theta=self._theta[places])._refitted(narrow)
        theta[places] = model._theta
        return replace(model, _rows=rows, _theta=theta, _minimum=None)

    def _holding(self, rows: Rows, minimum: Minimum) -> Self:
        frame, slope = minimum.frame, minimum.point.gradient
        if frame.x_shift is not None:
            slope = slope + np.outer(np.r_[0.0, frame.x_shift], slope[0])
        gradient = float(np.linalg.norm(slope))
        return replace(
            self,
            gradient=gradient,
            distance_estimate=minimum.distance,
            distance_bound=None if self._free else (gradient + minimum.rounding) / self.alpha,
            _rows=rows,
            _theta=frame.unshifted(minimum.point.theta),
            _minimum=minimum,
        )

    @cached_property
    def _common(self) -> Array:
        """The curvature of each feature's shift common to all classes, which softmax ignores.

        It is alpha, unless that is so far below the feature's square that rounding in a gradient
        would become a shift of the logits. A free intercept gets about that of one row. Values
        other than alpha all differ, so that the penalty never looks like a multiple of I.
        """
        x, weights = self._rows.sample().x, self._rows.targets()[1]
        weight = 1.0 if weights is None else float(weights.mean())
        sizes = np.r_[np.ones(self._lead), np.maximum(-x[len(x) // 8], x[-1 - len(x) // 8])]
        out: Array = np.maximum(self.alpha, np.linspace(5e-7, 1e-6, len(sizes)) * weight * sizes**2)
        out[: int(self._free)] = weight + 2 * self.alpha
        return out

    def _penalise(self, theta: Array) -> Array:
        penalty = np.full((len(theta), 1), self.alpha)
        penalty[: int(self._free)] = 0.0
        if self._flat:
            return np.asarray(penalty * theta)
        # The second term is zero at every minimiser, whose classes sum to zero.
        extra = self._common[:, None] - penalty
        return np.asarray(penalty * theta + extra * theta.mean(axis=1, keepdims=True))

    def _inverse(self) -> Factor | None:
        size = self._theta.size
        costly = size > 2048 or (self.n * size**2 > 1e11 and not self._rows.sparse)
        return None if costly else self._factored()

    def _hessian(self) -> tuple[Objective, Hessian]:
        objective = self._objective(self._rows)
        return objective, Hessian.at(objective, objective.at(objective.frame.shifted(self._theta)))

    def _factored(self) -> Factor | None:
        """`_inverse` at any cost; None if the Hessian is too ill-conditioned for it."""
        objective, hessian = self._hessian()
        # A forecast is solved once and not iterated, so Cholesky may lose only a few digits.
        inverse = Inverse.factored(objective, hessian, None, CONDITION**0.5)
        return None if inverse.rough else Whole(inverse, objective.frame, self._common)

    def _preconditioner(self) -> Callable[[Array], Array] | None:
        if self._minimum is None:
            objective, hessian = self._hessian()
            inverse, frame = Inverse.of_diagonal(objective, hessian), objective.frame
        else:
            inverse, frame = self._minimum.inverse, self._minimum.frame
        # Conjugate gradients magnify rounding along any eigenvalue but the lowest, and a residual
        # hardly shows a common shift. So those go to the bottom of a rough factor's spectrum.
        whole = Whole(inverse, frame, self._common * (100 if inverse.rough else 1))
        return lambda v: whole.solve(v.reshape(-1, 1)).reshape(v.shape)

    def _state(self) -> str:
        if self.distance_bound is not None and self.distance_bound <= 1e-8:
            return f"{len(self.classes)} classes, exact to {self.distance_bound:.1e} (a bound)"
        return f"{len(self.classes)} classes, exact to {self.distance_estimate:.0e} (an estimate)"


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
        X: Shape (n, d), tall or wide. It is not copied. If it changes later, the model refuses
            whatever needs a changed row.
        y: Shape (n,): labels of any one type. Two classes share one logit; more have one each.
        alpha: The penalty on the summed loss, above 0 and 1 by default.
        lam: The penalty on the mean loss instead: alpha = n · lam.
        intercept: True for a free intercept, False for none, or "penalised" to treat it as a
            coefficient, which gives a `distance_bound` and lets a split take a whole class.
        sample_weight: Shape (n,), none negative.

    Raises:
        PrecisionError: If float64 cannot give the coefficients to 1e-8.

    >>> import leverage as lv
    >>> model = lv.logistic([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"])
    >>> model.coef.round(6), model.forget([0]).predict([[-1.0], [4.0]]).tolist()
    (array([[0.958286]]), ['no', 'yes'])
    """
    checks.same_index(X=X, y=y, sample_weight=sample_weight)
    x = checks.matrix(X, "X")
    n, d = x.shape
    classes, codes = labels.encode(y, n)
    rows = Rows.checked(X, x, codes, sample_weight)
    if not (alpha := checks.penalty(alpha, lam, n)):
        raise ValueError(
            f"{'alpha' if lam is None else 'lam'} is 0, but without a penalty there is no minimum "
            "once a class is separable, which any deletion can cause. Use a tiny one, such as "
            "alpha=1e-10."
        )
    if isinstance(intercept, str):
        checks.choice(intercept, "intercept, if not True or False,", ("penalised", "penalized"))
    free = not isinstance(intercept, str) and checks.flag(intercept, "intercept")
    model = Logistic(
        alpha=alpha,
        columns=checks.columns_of(X),
        classes=classes,
        _rows=rows,
        _theta=np.zeros((bool(intercept) + d, len(classes) if len(classes) > 2 else 1)),
        _flat=len(classes) == 2,
        _free=free,
    )
    counts, weights = _tally(rows, len(classes))
    model._check_classes(counts > 0, weights, "In these data")
    with rows.unwatched():
        return model._refitted(rows)
