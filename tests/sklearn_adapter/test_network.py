"""The MLPs: their objective, training on without rows, and the way back."""

import pickle
import warnings
from copy import deepcopy

import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier, MLPRegressor

import leverage as lv
from tests.sklearn_adapter.cases import (
    GONE,
    KEPT,
    NEW,
    TARGETS,
    WEIGHTS,
    N,
    X,
    assert_close,
    fit,
    pickled,
)

NAMES = ["flat", "column", "several", "two", "three"]


def network(name, **settings):
    kind = MLPClassifier if name in ("two", "three") else MLPRegressor
    usual = {"hidden_layer_sizes": (3,), "activation": "tanh", "alpha": 0.5, "random_state": 0}
    return kind(**usual | settings)


def values(estimator):
    return getattr(estimator, "predict_proba", estimator.predict)(NEW)


def parameters(estimator):
    return np.concatenate([part.ravel() for part in estimator.coefs_ + estimator.intercepts_])


def trained_on(estimator, X, y, weights=None, **settings):
    with warnings.catch_warnings(action="ignore"):
        return deepcopy(estimator).set_params(warm_start=True, **settings).fit(X, y, weights)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("name", NAMES)
def test_there_and_back_is_the_same_function(name, activation):
    y = TARGETS[name]
    fitted = fit(network(name, hidden_layer_sizes=(4, 3), activation=activation, max_iter=5), X, y)
    model = lv.from_sklearn(fitted, X, y)
    back = pickled(lv.to_sklearn(pickled(model)))
    assert not model.exact
    assert back.get_params() == fitted.get_params()
    assert_close(values(back), values(fitted), 1e-14)
    if model.classes is None:
        assert_close(model.predict(NEW), fitted.predict(NEW), 1e-14)
    else:
        assert list(model.predict(NEW)) == list(back.predict(NEW)) == list(fitted.predict(NEW))
    assert_close(lv.from_sklearn(back, X, y).outputs(NEW), model.outputs(NEW), 1e-14)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", ["flat", "two", "three"])
def test_forgetting_equals_the_estimators_warm_refit(name, weights):
    y, left = TARGETS[name], None if weights is None else weights[KEPT]
    estimator = network(name, hidden_layer_sizes=(2,), solver="lbfgs", tol=0, max_iter=3000)
    fitted = fit(estimator, X, y, weights)
    model = lv.from_sklearn(fitted, X, y, weights).forget(GONE)
    refit = trained_on(fitted, X[KEPT], y[KEPT], left)
    assert model.stationary
    # scikit-learn's L-BFGS ends when the loss falls by under 2e-9 of itself.
    moved = np.linalg.norm(values(fitted) - values(refit))
    assert np.linalg.norm(values(lv.to_sklearn(model)) - values(refit)) < 0.05 * moved


@pytest.mark.parametrize("batch", [N, 30, 50, 119])
@pytest.mark.parametrize("name", ["several", "two", "three"])
def test_small_steps_follow_our_gradient(name, batch):
    """Equal rows make each batch's mean loss the same, so an epoch shows the objective exactly."""
    y, rate = TARGETS[name], 1e-7
    fitted = fit(network(name, solver="sgd", batch_size=batch, momentum=0, max_iter=1), X, y)
    x, y = X[[0] * N], y[[0] * N]
    fitted.set_params(learning_rate_init=rate)
    del fitted._optimizer
    before = parameters(fitted)
    fitted.t_, fitted.loss_curve_, fitted.random_state = 0, [], None
    fitted.partial_fit(x, y)
    slope = np.linalg.norm(parameters(fitted) - before) / (rate * np.ceil(N / batch))
    assert lv.from_sklearn(fitted, x, y).gradient == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("name", ["several", "three"])
def test_the_way_back_is_stationary_for_scikit_learn_and_has_no_history(name):
    y = TARGETS[name]
    fitted = fit(network(name, max_iter=20), X, y)
    back = lv.to_sklearn(lv.from_sklearn(fitted, X, y).forget(GONE))
    stepped = trained_on(back, X[KEPT], y[KEPT], solver="sgd", max_iter=1, learning_rate_init=1.0)
    assert_close(parameters(stepped), parameters(back), 1e-8)
    assert stepped.loss_ == pytest.approx(back.loss_)
    held = pickle.dumps(back)
    assert b"_optimizer" not in held
    old = [*fitted.loss_curve_, *parameters(fitted), *fitted._best_coefs[0].ravel()]
    assert not [v for v in np.array(old) if v.tobytes() in held or v.byteswap().tobytes() in held]
    assert len(back.partial_fit(X[KEPT], y[KEPT]).loss_curve_) == 1


@pytest.mark.parametrize("name", ["flat", "two", "three"])
def test_a_forecast_holds_with_free_biases(name):
    y = TARGETS[name]
    fitted = fit(network(name, hidden_layer_sizes=(2,), solver="lbfgs"), X, y)
    split = lv.split(lv.from_sklearn(fitted, X, y), GONE, curvature="hessian")
    method = lv.GradDiff(split.rho_max / 1000)
    assert_close(split.check(method).forget, split.gap(method).forget, 1e-2)


@pytest.mark.parametrize("name", ["flat", "several", "two", "three"])
def test_our_own_network_can_be_deployed(name):
    model = lv.mlp(X, TARGETS[name], hidden=(3,), steps=10)
    back = lv.to_sklearn(model)
    if model.classes is None:
        assert_close(back.predict(NEW), model.predict(NEW), 1e-14)
    else:
        odds = np.exp(model.outputs(NEW))
        assert_close(back.predict_proba(NEW), odds / odds.sum(axis=1, keepdims=True), 1e-14)
        assert list(back.predict(NEW)) == list(model.predict(NEW))


@pytest.mark.parametrize("classes", [3, 4])
def test_a_forgotten_class_is_dropped(classes):
    y = np.array(["a", "a rare illness", "b", "c"])[X[:, :classes].argmax(axis=1)]
    kept = y != "a rare illness"
    fitted = fit(network("three", solver="lbfgs"), X, y)
    model = lv.from_sklearn(fitted, X, y).forget(~kept)
    back = lv.to_sklearn(model)
    assert model.stationary
    assert list(back.classes_) == list(np.unique(y[kept]))
    assert back.score(X[kept], y[kept]) > 0.9
    assert_close(parameters(trained_on(back, X[kept], y[kept])), parameters(back))
    for result in (model, back):
        assert b"rare" not in pickle.dumps(result).replace(b"\0", b"")
