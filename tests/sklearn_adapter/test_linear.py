"""Each linear estimator's convention against its own refit, and the way back."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    RidgeClassifier,
    RidgeCV,
)
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor

import leverage as lv
from tests.sklearn_adapter.cases import (
    GONE,
    KEPT,
    NEW,
    TARGETS,
    WEIGHTS,
    X,
    assert_close,
    fit,
    pickled,
    scores,
)

TIGHT = {"C": 0.3, "tol": 1e-12, "max_iter": 5000, "random_state": 0}
NEWTON = TIGHT | {"solver": "newton-cholesky"}
CASES = [
    *((LinearRegression(), name) for name in ("flat", "column", "several")),
    *((Ridge(7.0), name) for name in ("flat", "column", "several")),
    (LinearRegression(fit_intercept=False), "several"),
    (Ridge(7.0, fit_intercept=False), "flat"),
    (Ridge([7.0] * 3, solver="svd"), "several"),
    *((RidgeClassifier(7.0), name) for name in ("two", "three")),
    (RidgeClassifier(7.0, class_weight={2: 3.0}, fit_intercept=False), "three"),
    *((LogisticRegression(**NEWTON), name) for name in ("two", "three")),
    (LogisticRegression(**NEWTON, fit_intercept=False), "three"),
    (LogisticRegression(**NEWTON, class_weight={"yes": 3.0}), "two"),
    (LogisticRegression(**TIGHT), "three"),
    (LogisticRegression(**TIGHT, solver="saga"), "three"),
    (LogisticRegression(**TIGHT, solver="liblinear"), "two"),
    (LogisticRegression(**TIGHT, solver="liblinear", class_weight={"no": 0.4}), "two"),
]


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(("estimator", "name"), CASES, ids=str)
def test_forgetting_equals_the_estimators_refit(estimator, name, weights):
    y, left = TARGETS[name], None if weights is None else weights[KEPT]
    model = lv.from_sklearn(fit(estimator, X, y, weights), X, y, weights).forget(GONE)
    refit, back = fit(estimator, X[KEPT], y[KEPT], left), lv.to_sklearn(pickled(model))
    tolerance = 1e-6 if isinstance(estimator, LogisticRegression) else 1e-11
    assert model.frozen == ()
    assert type(back) is type(estimator)
    assert back.get_params() == estimator.get_params()
    assert_close(back.coef_, refit.coef_, tolerance)
    assert np.shape(back.intercept_) == np.shape(refit.intercept_)
    assert_close(scores(pickled(back), NEW), scores(refit, NEW), tolerance)
    if hasattr(refit, "classes_"):
        assert list(model.predict(NEW)) == list(back.predict(NEW)) == list(refit.predict(NEW))
    if hasattr(refit, "predict_proba"):
        assert_close(back.predict_proba(NEW), refit.predict_proba(NEW), tolerance)
    assert_close(lv.from_sklearn(back, X[KEPT], y[KEPT], left).coef, model.coef, 1e-8)


def test_liblinear_differs_from_a_free_intercept():
    y = TARGETS["two"]
    model = lv.from_sklearn(fit(LogisticRegression(**TIGHT, solver="liblinear"), X, y), X, y)
    assert abs(model.intercept - lv.logistic(X, y, model.alpha).intercept) > 0.1


@pytest.mark.parametrize("kind", [RidgeClassifier(), LogisticRegression(**NEWTON)], ids=str)
@pytest.mark.parametrize("classes", [3, 4])
def test_a_forgotten_class_leaves_no_trace(kind, classes):
    y = np.array(["a", "a rare illness", "b", "c"])[np.arange(len(X)) % classes]
    estimator, gone = kind.set_params(class_weight={"a rare illness": 5, "b": 2}), y == y[1]
    model = lv.from_sklearn(fit(estimator, X, y), X, y).forget(gone)
    back = lv.to_sklearn(model)
    refit = fit(estimator.set_params(class_weight={"b": 2}), X[~gone], y[~gone])
    assert back.get_params() == refit.get_params()
    assert_close(back.decision_function(NEW), refit.decision_function(NEW), 1e-7)
    assert list(back.predict(NEW)) == list(model.predict(NEW)) == list(refit.predict(NEW))
    for kept in (model, back):
        assert b"rare" not in pickle.dumps(kept).replace(b"\0", b"")


def test_a_ridge_classifier_counts_its_classes_through_splits():
    y = TARGETS["three"]
    model = lv.from_sklearn(fit(RidgeClassifier(), X, y), X, y)
    first, *others = np.flatnonzero(y == 5)
    smaller = lv.split(model, others).retrained.forget([first])
    assert smaller.labels.tolist() == [2, 7]
    with pytest.raises(ValueError, match="the one class 7"):
        smaller.forget(y == 2)


def test_an_audit_of_a_ridge_classifier_takes_labels():
    y = (TARGETS["two"] == "yes").astype(int)
    split = lv.split(lv.from_sklearn(fit(RidgeClassifier(), X, y), X, y), GONE)
    refit = fit(RidgeClassifier(), X[KEPT], y[KEPT])
    entry = lv.audit(split, {"refit": refit}, test=(NEW, y[:30]))["refit"]
    assert entry.test.rms < 1e-12
    signs = lv.compare(scores(refit, NEW), scores(refit, NEW), "values", 2 * y[:30] - 1)
    assert entry.test.loss == pytest.approx(signs.loss)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lv.ridge(X, TARGETS["flat"], 3.0),
        lambda: lv.ridge(X, TARGETS["several"], 0, intercept=False),
        lambda: lv.logistic(X, TARGETS["three"], 3.0),
        lambda: lv.logistic(X, TARGETS["two"], 3.0, intercept="penalised"),
    ],
)
def test_our_own_models_go_there_and_back(make):
    model = make()
    y = next(y for y in TARGETS.values() if np.shape(y) == model.predict(X).shape)
    if model.classes is not None:
        y = TARGETS["two" if len(model.classes) == 2 else "three"]
    estimator = lv.to_sklearn(model)
    assert_close(scores(estimator, NEW), model.outputs(NEW), 1e-14)
    assert_close(lv.from_sklearn(estimator, X, y).coef, model.coef, 1e-12)
    estimator.coef_ += 1  # a copy


def test_an_unlearned_model_can_be_deployed():
    y = TARGETS["flat"]
    model = lv.split(lv.from_sklearn(fit(Ridge(), X, y), X, y), GONE).gap(lv.GradDiff(0.5)).model
    assert_close(lv.to_sklearn(model).predict(NEW), model.predict(NEW), 1e-14)


@pytest.mark.parametrize("named", [True, False])
def test_frames_keep_their_labels_and_names(named):
    frame = pd.DataFrame(X, columns=list("abcd"), index=np.arange(len(X))[::-1] + 500)
    y, given = pd.Series(TARGETS["flat"], frame.index), lambda X: X if named else X.to_numpy()
    model = lv.from_sklearn(fit(Ridge(), given(frame), y), frame, y).forget([500, 507])
    refit = fit(Ridge(), given(frame.drop([500, 507])), y.drop([500, 507]))
    assert model.columns == tuple("abcd")
    assert_close(lv.to_sklearn(model).predict(given(frame)), refit.predict(given(frame)))


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, np.asfortranarray, np.float32, np.int64, pl.DataFrame]
)
@pytest.mark.parametrize(
    ("estimator", "name"), [(Ridge(), "flat"), (LogisticRegression(), "three")], ids=str
)
def test_data_as_users_hold_it(estimator, name, form):
    x, y = np.round(2 * X), TARGETS[name]
    model = lv.from_sklearn(fit(estimator, form(x), y.tolist()), form(x), y.tolist())
    assert_close(model.coef, lv.from_sklearn(fit(estimator, x, y), x, y).coef)


def test_one_weight_for_all_rows():
    y = TARGETS["flat"]
    model = lv.from_sklearn(fit(Ridge(6.0), X, y, 3.0), X, y, 3.0)
    assert_close(model.coef, lv.ridge(X, y, 2.0).coef)


@pytest.mark.parametrize(
    ("estimator", "name", "message"),
    [
        (Lasso(), "flat", "Lasso cannot be represented"),
        (Ridge(positive=True), "flat", "positive=True"),
        (LinearRegression(positive=True), "flat", "positive=True"),
        (Ridge([1.0, 2.0, 3.0]), "several", "one alpha for each target"),
        (LogisticRegression(l1_ratio=1, solver="liblinear"), "two", "an L1 penalty"),
        (LogisticRegression(l1_ratio=0.5, solver="saga"), "two", "an L1 penalty"),
        (LogisticRegression(C=np.inf), "two", "no penalty"),
        (LogisticRegression(solver="liblinear", intercept_scaling=9), "two", "intercept_scaling"),
        (LogisticRegressionCV(Cs=2, cv=2, refit=False), "two", "refit=False"),
        (LogisticRegressionCV(Cs=2, cv=2, l1_ratios=[1], solver="liblinear"), "two", "an L1"),
        (GridSearchCV(Ridge(), {"alpha": [1, 2]}, refit=False), "flat", "refit=True"),
        (RidgeCV([1e-3, 1e3], alpha_per_target=True), "mixed", "one alpha for each target"),
        (RidgeClassifier(), "multilabel", "multilabel"),
        (
            MLPRegressor(hidden_layer_sizes=2, activation="logistic", max_iter=1),
            "flat",
            "activation='logistic'",
        ),
        (MLPRegressor(hidden_layer_sizes=2, loss="poisson", max_iter=1), "three", "loss='poisson'"),
        (MLPClassifier(2, early_stopping=True, max_iter=1), "two", "early_stopping=True"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_represented_is_named(estimator, name, message):
    more = {"multilabel": 1 * (X > 0), "mixed": np.column_stack([X[:, 0], np.arange(len(X)) % 2])}
    y = (TARGETS | more)[name]
    with pytest.raises((TypeError, ValueError), match=message):
        lv.from_sklearn(fit(estimator, X, y), X, y, frozen=True)


def test_wrong_arguments_are_named():
    y = TARGETS["flat"]
    with pytest.raises(NotFittedError):
        lv.from_sklearn(Ridge(), X, y)
    with pytest.raises(TypeError, match="not an estimator"):
        lv.from_sklearn(lv.ridge(X, y), X, y)
    with pytest.raises(TypeError, match="model must come from"):
        lv.to_sklearn(fit(Ridge(), X, y))
    with pytest.raises(ValueError, match="different indexes"):
        lv.from_sklearn(fit(Ridge(), X, y), pd.DataFrame(X), pd.Series(y)[::-1])
