"""Were X and y what an estimator was fitted on, or did its solver only stop early?

An estimator does not keep its data, so it is judged by what it holds: the coefficients of a linear
model, and the recorded losses of a network. Imports sklearn.
"""

import warnings
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import clone
from sklearn.utils import shuffle

from leverage.adapters.sklearn_reading import batch_sizes
from leverage.data import checks
from leverage.linalg.arrays import Array
from leverage.models.base import Model
from leverage.models.linear import Linear
from leverage.models.linearised import Batches, Linearised

Data = Sequence[Any]
"""X, y and, if there is one, sample_weight."""
NOTICEABLE = 1e-2
"""The relative distance from which a caller is told that the estimator stopped early."""
BY_GRADIENT = ("lbfgs", "newton-cg", "newton-cholesky")
"""Logistic solvers that stop when no entry of the mean gradient exceeds `tol`."""


class Mismatch(Exception):
    """A sign that the data are not the estimator's."""


def explained(sign: Mismatch, fitted: Any, transformed: bool) -> str:
    return (
        f"X, y and sample_weight are not what this {type(fitted).__name__} was fitted on: {sign}. "
        "Pass the very rows, targets and weights of its fit, in their order. If it was changed "
        "afterwards, fit it again."
    ) + transformed * (
        " A Pipeline step whose fit_transform differs from its transform, as TargetEncoder's and a "
        "randomized PCA's do, has this effect too. Then refit the last step on "
        "pipeline[:-1].transform(X)."
    )


def check_shapes(fitted: Any, X: Any, y: Any) -> None:
    if np.shape(X)[1:] != (fitted.n_features_in_,):
        raise Mismatch(f"it has {fitted.n_features_in_} features, but X has shape {np.shape(X)}")
    names, wanted = checks.columns_of(X), getattr(fitted, "feature_names_in_", None)
    if names is not None and wanted is not None:
        for got, name in zip(names, wanted, strict=True):
            if got != name:
                raise Mismatch(f"X has the column {got!r} where it had {name!r}")
    if hasattr(fitted, "classes_") and np.shape(y)[1:] not in ((), (1,)):
        raise ValueError("A multilabel classifier cannot be represented. Fit one for each label.")


def check_fit(plain: Any, fitted: Any, model: Model, data: Data) -> None:
    """`plain` is an unfitted estimator with the settings of `fitted`."""
    if model._labels is not None and not np.array_equal(model._labels, fitted.classes_):
        raise Mismatch(f"its classes are {fitted.classes_}, not {model._labels}")
    with model._rows.unwatched():
        if not isinstance(model, Linear):
            _check_network(plain, fitted, model, data)
        elif (off := _check_linear(plain, fitted, model, data)) > NOTICEABLE:
            warnings.warn(
                f"This {type(fitted).__name__} agrees with these data, but its solver stopped "
                f"short of the minimum. The model is that minimum, which is {off:.2g} away, "
                "relative to the spread of its outputs.",
                stacklevel=3,
            )


def _refitted(estimator: Any, data: Data, **settings: Any) -> Any:
    known = estimator.get_params()
    settings |= {"copy_X": True, "verbose": 0}
    again = clone(estimator).set_params(**{k: v for k, v in settings.items() if k in known})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the caller has seen them, in the first fit
        return again.fit(*data)


def _theta(fitted: Any, model: Linear) -> Array:
    coef = fitted.coef_.toarray() if hasattr(fitted.coef_, "tocsr") else np.atleast_2d(fitted.coef_)
    theta = np.vstack([np.zeros(len(coef)) + fitted.intercept_, coef.T])[1 - model._lead :]
    if theta.shape != model._theta.shape:
        raise Mismatch(f"it has {len(coef)} outputs, not {model._width}")
    softmax = model.classes is not None and model._width > 1  # it ignores a common shift
    return np.asarray(theta - softmax * theta.mean(axis=1, keepdims=True))


def _distance(model: Linear, X: Any, step: Array) -> float:
    """How far a step moves the outputs, relative to their spread.

    It is also measured with each feature scaled at random, or else a fit that passes through its
    rows would agree with any subset of them.
    """
    both = np.hstack([step, model._theta])
    scales = np.random.default_rng(0).standard_normal((len(both), 1))
    steps = np.hstack([both, scales * both])
    outputs = model._map(X, lambda x: model._tape(steps, x).outputs).reshape(-1, 4, model._width)
    whole, spread = (
        np.linalg.norm(part, axis=(0, 2)) for part in (outputs, outputs - outputs.mean(axis=0))
    )
    scale = spread[1] + 1e-4 * whole[1] + np.finfo(float).tiny
    return float(max(whole[0] / scale, spread[2] / (spread[3] + scale)))


def _converged(plain: Any, model: Linear, theta: Array) -> bool:
    if model.classes is None or plain.solver not in BY_GRADIENT:
        return False
    here = Linearised(Batches(model, model._rows), theta)
    gradient = here.gradient() + model._penalise(theta)
    return bool(np.abs(gradient).max() <= plain.tol * here.batches.weights.sum())


def _excess(model: Linear, theta: Array) -> float:
    """How far the objective lies above its minimum."""
    rows = Batches(model, model._rows)
    value, least = (
        rows.weights @ Linearised(rows, at).losses + np.vdot(at, model._penalise(at)) / 2
        for at in (theta, model._theta)
    )
    return float(value - least)


def _check_linear(plain: Any, fitted: Any, model: Linear, data: Data) -> float:
    """The estimator's distance from the minimum, if its solver explains that.

    A fit that stopped early stops at the same place again, within the scatter that another seed
    and another order of the rows cause. A fit on other data does not.
    """
    X, theirs = data[0], _theta(fitted, model)
    rounding = max(1e-8, 100 * float(np.finfo(fitted.coef_.dtype).eps))
    off = _distance(model, X, theirs - model._theta)
    if off <= rounding or (off <= NOTICEABLE and _converged(plain, model, theirs)):
        return off
    if model.classes is None and getattr(fitted, "cv", 0) is None:  # RidgeCV has its own solver
        plain = clone(fitted).set_params(alphas=np.unique(fitted.alpha_))
    repeated = _theta(_refitted(plain, data), model)
    apart, short = (_distance(model, X, repeated - end) for end in (theirs, model._theta))
    warm = getattr(fitted, "warm_start", isinstance(fitted, linear_model.LogisticRegressionCV))
    if apart <= rounding:
        return off
    # The path from a warm start is lost, but it should end no worse than one from a cold start.
    if warm and (
        _converged(plain, model, theirs) or _excess(model, theirs) <= 2 * _excess(model, repeated)
    ):
        return off
    for seed in range(3):
        other = _refitted(plain, shuffle(*data, random_state=seed), random_state=seed)
        scatter = _distance(model, X, repeated - _theta(other, model))
        # Rounding that a solver amplifies varies over orders of magnitude while it is small.
        if apart <= max(4 * scatter, min(1e3 * scatter, short / 10)):
            return off
    raise Mismatch(f"fitting it on them moves its outputs by {apart:.2g} of their spread")


def network_loss(estimator: Any, model: Model) -> float:
    """The `loss_` of an epoch without steps: a mean over rows, and for values over outputs too."""
    rows, bare, dtype = Batches(model, model._rows), copy(estimator), estimator.coefs_[0].dtype
    vars(bare).pop("feature_names_in_", None)
    # Its own forward pass and its own clipping, so that the rounding is that of its record.
    predict = getattr(bare, "predict_proba", bare.predict)
    outputs = np.concatenate([predict(x.astype(dtype)) for _, x in rows.inputs()])
    if model.classes is None:
        losses = np.square(outputs.reshape(rows.targets.shape) - rows.targets).mean(axis=1) / 2
    else:
        right, eps = np.take_along_axis(outputs, rows.targets, axis=1)[:, 0], np.finfo(dtype).eps
        losses = -np.log(right.clip(eps, 1 - eps), dtype=np.float64)
    squares = sum(np.square(layer, dtype=np.float64).sum() for layer in estimator.coefs_)
    penalty = estimator.alpha * len(batch_sizes(estimator, model.n)) * squares / 2
    return float((rows.weights @ losses + penalty) / rows.weights.sum())


def _check_network(plain: Any, fitted: Any, model: Model, data: Data) -> None:
    """Compare a loss on these rows with the one that training recorded."""
    # L-BFGS returns float64 even where float32 rows made it compute in float32.
    single = np.float32 in (fitted.coefs_[0].dtype, model._rows.store.x.dtype)
    rounding = float(np.finfo(np.float32 if single else np.float64).eps) ** 0.5
    loss, curve = network_loss(fitted, model), getattr(fitted, "loss_curve_", [])
    if fitted.solver == "lbfgs" or not curve:
        if abs(loss - fitted.loss_) > rounding * (loss + rounding):
            raise Mismatch(f"its loss on them is {loss:.9g}, but was {fitted.loss_:.9g}")
        return
    if fitted.t_ != model.n * len(curve):
        raise Mismatch(f"its epochs had {fitted.t_ / len(curve):.10g} rows, not {model.n}")
    if isinstance(fitted.random_state, int | np.integer) and fitted.n_iter_ == len(curve):
        first = _refitted(plain, data, max_iter=1).loss_curve_[0]
        if abs(first - curve[0]) > rounding * first:
            raise Mismatch(f"the loss of its first epoch is {first:.9g}, but was {curve[0]:.9g}")
    # Without the seed there are only means over epochs, during which the parameters moved.
    elif loss > 1.5 * max(curve[-5:]) + curve[0] / 100:
        raise Mismatch(f"its loss on them is {loss:.3g}, but was about {fitted.loss_:.3g}")
