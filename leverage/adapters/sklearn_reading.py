"""What a fitted scikit-learn estimator minimised, in this package's terms. Imports sklearn."""

from dataclasses import fields, replace
from typing import Any, NoReturn

import numpy as np
from sklearn import linear_model, neural_network
from sklearn.base import clone
from sklearn.utils.class_weight import compute_class_weight

from leverage.adapters.estimator import GroupRidgeCV
from leverage.data import checks, labels
from leverage.linalg.arrays import Array
from leverage.models.base import Model
from leverage.models.free_bias import FreeBiasMLP
from leverage.models.logistic import logistic
from leverage.models.mlp import mlp
from leverage.models.network import ACTIVATIONS, Network
from leverage.models.ridge import ridge
from leverage.models.ridge_classifier import RidgeClassifier, signs

STEPS = 2000
"""The most steps in which a network trains on, as in `mlp`."""
UNTUNED = {
    linear_model.RidgeCV: linear_model.Ridge,
    GroupRidgeCV: linear_model.Ridge,
    linear_model.RidgeClassifierCV: linear_model.RidgeClassifier,
    linear_model.LogisticRegressionCV: linear_model.LogisticRegression,
}


def refuse(estimator: Any, what: str, remedy: str) -> NoReturn:
    raise ValueError(f"{type(estimator).__name__} with {what} cannot be represented. {remedy}")


def given(estimator: Any, name: str, default: Any = None) -> Any:
    """A setting, or the default where scikit-learn has retired it."""
    value = getattr(estimator, name, default)
    return default if isinstance(value, str) and value == "deprecated" else value


def strength(alpha: float) -> dict[str, float]:
    """The setting that gives a LogisticRegression this penalty: C before scikit-learn 1.10."""
    renamed = "alpha" in linear_model.LogisticRegression().get_params()
    return {"alpha": alpha} if renamed else {"C": 1 / alpha if alpha else np.inf}


def untuned(fitted: Any) -> Any:
    """An unfitted estimator with the same settings, and a tuned penalty as a fixed one."""
    if type(fitted) in READERS:
        return clone(fitted)
    if (kind := UNTUNED.get(type(fitted))) is None:
        raise TypeError(
            f"{type(fitted).__name__} cannot be represented: a model needs a squared or logistic "
            f"loss and an L2 penalty, as in {', '.join(kind.__name__ for kind in READERS)}."
        )
    shared = kind().get_params().keys() - {"n_jobs"}
    settings = {name: value for name, value in fitted.get_params().items() if name in shared}
    if kind is not linear_model.LogisticRegression:
        return kind(**settings, alpha=np.asarray(fitted.alpha_).tolist())
    if not fitted.refit:
        refuse(fitted, "refit=False", "Its coefficients are a mean over folds; use refit=True.")
    alpha = np.ravel(fitted.alpha_ if hasattr(fitted, "alpha_") else 1 / np.asarray(fitted.C_))[0]
    ratio = np.ravel(fitted.l1_ratio_)[0]
    return kind(**settings, **strength(float(alpha)), l1_ratio=float(ratio or 0))


def class_factors(estimator: Any, y: Any, n: int, weights: Any) -> dict[Any, float] | None:
    """The weight of each class, if the estimator has any."""
    if not getattr(estimator, "class_weight", None):
        return None
    classes, codes = labels.encode(y, n)
    # Only logistic regression balances the sample weights rather than the counts.
    counted = None
    if weights is not None and isinstance(estimator, linear_model.LogisticRegression):
        checks.same_length(counted := checks.weights(weights, "sample_weight"), "sample_weight", n)
    factors = compute_class_weight(
        estimator.class_weight, classes=classes, y=classes[codes[:, 0]], sample_weight=counted
    )
    named = estimator.class_weight if isinstance(estimator.class_weight, dict) else classes
    pairs = zip(classes.tolist(), factors.tolist(), strict=True)
    return {label: factor for label, factor in pairs if factor != 1 or label in named}


def _ridge(estimator: Any, fitted: Any, X: Any, y: Any, weights: Any) -> Model:
    if estimator.positive:
        refuse(estimator, "positive=True", "Deletion is exact only without constraints.")
    alphas = np.unique(getattr(estimator, "alpha", 0.0))
    if len(alphas) > 1:
        refuse(estimator, "one alpha for each target", "Convert one model for each target.")
    return ridge(X, y, alphas[0], intercept=estimator.fit_intercept, sample_weight=weights)


def _ridge_classifier(estimator: Any, fitted: Any, X: Any, y: Any, weights: Any) -> Model:
    classes, codes = labels.encode(y, np.shape(X)[0])
    if len(classes) < 2:
        raise ValueError(f"y has only the class {classes}, but a classifier needs at least two.")
    targets = signs(codes, len(classes))
    X = checks.matrix(X, "X") if checks.is_dask(X) else X  # dropping a class rewrites the targets
    model = _ridge(estimator, fitted, X, targets[:, 0] if len(classes) == 2 else targets, weights)
    values = {f.name: getattr(model, f.name) for f in fields(model)}
    return RidgeClassifier(**values, labels=classes, counts=np.bincount(codes[:, 0]))


def _logistic(estimator: Any, fitted: Any, X: Any, y: Any, weights: Any) -> Model:
    named, C = given(estimator, "penalty", "elasticnet"), given(estimator, "C")
    alpha = estimator.alpha if C is None else 1 / C
    if named == "l1" or (named == "elasticnet" and estimator.l1_ratio):
        refuse(estimator, "an L1 penalty", "Fit with l1_ratio=0.")
    if named is None or not alpha:
        refuse(estimator, "no penalty", "A deletion may leave it no minimum; use a small penalty.")
    intercept = estimator.fit_intercept
    if intercept and estimator.solver == "liblinear":
        if given(estimator, "intercept_scaling", 1) != 1:
            refuse(estimator, "intercept_scaling", "Leave it at 1, or use another solver.")
        intercept = "penalised"
    return logistic(X, y, alpha, intercept=intercept, sample_weight=weights)


def batch_sizes(estimator: Any, n: int) -> Array:
    """The sizes of an MLP's batches in one epoch."""
    size = 200 if estimator.batch_size == "auto" else estimator.batch_size
    return np.diff([*range(0, n, n if estimator.solver == "lbfgs" else size), n])


def penalty_factor(estimator: Any, n: int) -> float:
    """alpha on the summed loss, for an MLP's alpha of 1.

    Each step adds alpha / (rows in its batch) to the mean loss, and all steps count the same.
    """
    return float(np.mean(n / batch_sizes(estimator, n)))


def _mlp(estimator: Any, fitted: Any, X: Any, y: Any, weights: Any) -> Model:
    if estimator.activation not in ACTIVATIONS:
        refuse(estimator, f"activation={estimator.activation!r}", "Use 'relu' or 'tanh'.")
    if getattr(estimator, "loss", None) == "poisson":
        refuse(estimator, "loss='poisson'", "Use the squared error.")
    if estimator.early_stopping and estimator.solver != "lbfgs":
        refuse(estimator, "early_stopping=True", "It leaves unknown rows out of the training.")
    classes, hidden = getattr(fitted, "classes_", None), [len(b) for b in fitted.intercepts_[:-1]]
    y = checks.floats(y, "y") if classes is None else labels.labels(y, "y")
    alpha = estimator.alpha * penalty_factor(estimator, len(y))
    shell = mlp(X, y, hidden=hidden, alpha=alpha, classes=classes, sample_weight=weights, steps=0)
    values = {f.name: getattr(shell, f.name) for f in fields(shell) if not f.metadata}
    parts = zip(fitted.coefs_, fitted.intercepts_, strict=True)
    theta = np.concatenate([array.ravel() for part in parts for array in part], dtype=np.float64)
    width = fitted.n_outputs_
    if classes is not None and width > 1:
        theta[-width:] -= theta[-width:].mean()
    network = Network((len(fitted.coefs_[0]), *hidden, width), estimator.activation)
    if classes is None and shell._width != width:
        raise ValueError(f"y has {shell._width} columns, but the MLPRegressor has {width} outputs.")
    values |= {"_theta": theta, "_network": network, "_flat": width == 1}
    return replace(FreeBiasMLP(**values)._trained(shell._rows), _steps=STEPS)  # after no step


READERS = {
    linear_model.LinearRegression: _ridge,
    linear_model.Ridge: _ridge,
    linear_model.RidgeClassifier: _ridge_classifier,
    linear_model.LogisticRegression: _logistic,
    neural_network.MLPRegressor: _mlp,
    neural_network.MLPClassifier: _mlp,
}
