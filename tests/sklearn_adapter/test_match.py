"""Other data are refused, and a fit that only stopped early is not."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import (
    LinearRegression,
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    RidgeClassifier,
    RidgeCV,
)
from sklearn.neural_network import MLPClassifier, MLPRegressor

import leverage as lv
from tests.sklearn_adapter.cases import TARGETS, WEIGHTS, X, assert_close, fit

OTHER = "are not what this .* was fitted on"
EARLY = "ignore:This .* stopped short"
SHARP = [
    (LinearRegression(), "flat"),
    (Ridge(), "several"),
    (Ridge(solver="lsqr", max_iter=2), "flat"),
    (RidgeCV(), "flat"),
    (RidgeClassifier(), "three"),
    (LogisticRegression(), "two"),
    (LogisticRegression(), "three"),
    (LogisticRegression(max_iter=3), "three"),
    (LogisticRegression(solver="liblinear"), "two"),
    (LogisticRegression(solver="sag"), "two"),
    (MLPRegressor(hidden_layer_sizes=3, solver="lbfgs", max_iter=5), "several"),
    (MLPClassifier(3, max_iter=5, batch_size=50, random_state=0), "three"),
]


def one_target(y):
    y = y.copy()
    y[0] = next(other for other in y if np.any(other != y[0]))
    return y


CHANGES = {
    "a row fewer": lambda y: (X[1:], y[1:]),
    "a row twice": lambda y: (X[[0, *range(len(X))]], y[[0, *range(len(X))]]),
    "one target": lambda y: (X, one_target(y)),
    "y out of order": lambda y: (X, y[::-1]),
    "columns swapped": lambda y: (X[:, ::-1], y),
    "standardised": lambda y: ((X - X.mean(axis=0)) / X.std(axis=0), y),
    "a column fewer": lambda y: (X[:, 1:], y),
    "weights": lambda y: (X, y, WEIGHTS),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("estimator", "name"), SHARP, ids=str)
def test_other_data_are_refused(estimator, name, change):
    fitted = fit(estimator, X, TARGETS[name])
    with pytest.raises(ValueError, match=OTHER):
        lv.from_sklearn(fitted, *CHANGES[change](TARGETS[name]), frozen=True)


@pytest.mark.filterwarnings(EARLY)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("estimator", "name"), SHARP, ids=str)
def test_its_own_data_are_accepted(estimator, name, dtype):
    x, y = X.astype(dtype), TARGETS[name]
    assert lv.from_sklearn(fit(estimator, x, y), x, y, frozen=True).n == len(X)


def test_other_labels_outputs_and_names_are_named():
    y, frame = TARGETS["three"], pd.DataFrame(X, columns=list("abcd"))
    fitted = fit(LogisticRegression(), frame, y)
    with pytest.raises(ValueError, match=r"its classes are \[2 5 7\], not \[3 6 8\]"):
        lv.from_sklearn(fitted, frame, y + 1)
    with pytest.raises(ValueError, match="column 'b' where it had 'a'"):
        lv.from_sklearn(fitted, frame[list("bacd")], y)
    for estimator in (Ridge(), MLPRegressor(hidden_layer_sizes=2, max_iter=1)):
        with pytest.raises(ValueError, match="has 3 outputs"):
            lv.from_sklearn(fit(estimator, X, TARGETS["several"]), X, TARGETS["flat"])


def test_a_fit_through_its_rows_does_not_agree_with_some_of_them():
    x, y = np.random.default_rng(0).standard_normal((10, 30)), TARGETS["flat"][:10]
    fitted = fit(LinearRegression(), x, y)
    assert_close(lv.from_sklearn(fitted, x, y).coef, fitted.coef_)
    with pytest.raises(ValueError, match=OTHER):
        lv.from_sklearn(fitted, x[1:], y[1:])


@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(),
        LogisticRegression(solver="saga", max_iter=10),
        LogisticRegression(solver="liblinear", dual=True),
        LogisticRegression(solver="newton-cg", max_iter=4),
        LogisticRegressionCV(Cs=[1.0], cv=2),
        RidgeClassifier(solver="sparse_cg"),
    ],
    ids=str,
)
def test_an_early_stop_is_told_and_the_model_is_the_minimum(estimator):
    x, y = load_breast_cancer(return_X_y=True)  # unscaled, so that no iteration gets far
    order = np.random.default_rng(0).permutation(len(x))  # other rounding, as on another machine
    with pytest.warns(UserWarning, match="stopped short of the minimum"):
        model = lv.from_sklearn(fit(estimator, x[order], y[order]), x, y, frozen=True)
    if model.classes is None:
        truth = lv.ridge(x, 2 * y - 1)
    else:
        truth = lv.logistic(x, y, intercept=estimator.solver != "liblinear" or "penalised")
    assert_close(model.coef, truth.coef)


def test_an_early_stop_on_other_labels_is_refused():
    x, y = load_breast_cancer(return_X_y=True)
    with pytest.raises(ValueError, match=OTHER):
        lv.from_sklearn(fit(LogisticRegression(), x, y), x, y[::-1])


@pytest.mark.filterwarnings(EARLY)
@pytest.mark.parametrize("estimator", [LinearRegression(), Ridge(1e-6), RidgeCV([1e-6])], ids=str)
@pytest.mark.parametrize("hard", ["powers", "repeated", "constant", "zero", "times"])
def test_hard_problems_are_not_taken_for_other_data(estimator, hard):
    x, y = {
        "powers": (np.vander(X[:, 1], 10), TARGETS["flat"]),
        "repeated": (np.hstack([X, X]), TARGETS["flat"]),
        "constant": (X, np.full(len(X), 0.1)),
        "zero": (X, np.zeros(len(X))),
        "times": (X + np.array([1.7e9, 0, 0, 0]), TARGETS["flat"]),
    }[hard]
    model = lv.from_sklearn(fit(estimator, x, y), x, y, frozen=True)
    assert_close(model.coef, lv.ridge(x, y, model.alpha).coef)


@pytest.mark.filterwarnings(EARLY)
def test_a_warm_start_is_not_taken_for_other_data():
    y = TARGETS["three"]
    fitted = fit(LogisticRegression(warm_start=True, max_iter=3), X, y)
    with warnings.catch_warnings(action="ignore"):
        fitted.fit(X, y)
    assert_close(lv.from_sklearn(fitted, X, y).coef, lv.logistic(X, y).coef)


def test_a_network_without_a_seed_is_checked_by_its_last_losses():
    y, state = TARGETS["flat"], np.random.RandomState(0)
    fitted = fit(
        MLPRegressor(
            hidden_layer_sizes=8, max_iter=60, learning_rate_init=0.03, random_state=state
        ),
        X,
        y,
    )
    assert_close(lv.from_sklearn(fitted, X, y).outputs(X), fitted.predict(X))
    for data in ((X, y[::-1]), (X[1:], y[1:]), (X[:, ::-1], y)):
        with pytest.raises(ValueError, match=OTHER):
            lv.from_sklearn(fitted, *data)


@pytest.mark.filterwarnings(EARLY)
def test_nothing_of_the_callers_is_changed():
    x, y = X.copy(), TARGETS["flat"].copy()
    fitted = fit(Ridge(solver="lsqr", max_iter=2, copy_X=False), x.copy(), y.copy())
    coef = fitted.coef_.copy()
    lv.to_sklearn(lv.from_sklearn(fitted, x, y).forget([0]))
    for value, before in ((x, X), (y, TARGETS["flat"]), (fitted.coef_, coef)):
        assert np.array_equal(value, before)


@pytest.mark.filterwarnings(EARLY)
@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegressionCV(Cs=[1e4], cv=2),
        MLPClassifier(hidden_layer_sizes=16, solver="lbfgs", random_state=0),
    ],
    ids=str,
)
def test_a_loss_near_zero_in_float32(estimator):
    x, y = load_digits(return_X_y=True)
    x, y = (x[:300] / 16).astype(np.float32), y[:300]
    fitted = fit(estimator, x, y)
    assert (lv.from_sklearn(fitted, x, y, frozen=True).predict(x) == y).all()
    with pytest.raises(ValueError, match=OTHER):
        lv.from_sklearn(fitted, x, one_target(y), frozen=True)
