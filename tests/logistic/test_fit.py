"""Fits and deletions against high-precision Newton refits and scikit-learn."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import leverage as lv
from leverage.models.entropy.objective import Objective
from tests.logistic.oracles import (
    assert_refit,
    design,
    expansion,
    minimiser,
    newton_step,
    parameters,
)
from tests.logistic.problems import CASES, blobs, drawn, fill_value, mixed_units, ordinary

INTERCEPTS = [True, False, "penalised"]
seeds = st.integers(0, 2**32 - 1)


def fit_and_forget(case, intercept):
    model = lv.logistic(case.X, case.y, **case.options(intercept))
    assert_refit(model, case.X, case.y, **case.options(intercept))
    rows = case.kept
    assert_refit(
        model.forget(case.gone), case.X[rows], case.y[rows], **case.options(intercept, rows)
    )


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("spoil", CASES)
def test_hard_data_on_every_route(spoil, classes, route):
    fit_and_forget(drawn(spoil, classes, 0), True)


@pytest.mark.parametrize("spoil", CASES)
@given(st.integers(2, 3), st.sampled_from(INTERCEPTS), seeds)
def test_forget_is_the_refit(spoil, classes, intercept, seed):
    fit_and_forget(drawn(spoil, classes, seed, n=24), intercept)


def test_a_deletion_whose_warm_start_stalls_starts_again_as_a_refit_would():
    fit_and_forget(drawn(mixed_units, 3, 1273, n=24), True)


@given(st.integers(2, 4), st.sampled_from([False, "penalised"]), st.integers(-8, 3), seeds)
def test_statement_29_the_gradient_bounds_the_distance(classes, intercept, power, seed):
    case, alpha = drawn(ordinary, classes, seed), 10.0**power
    model = lv.logistic(case.X, case.y, alpha, intercept=intercept)
    smaller, X, y = model.forget(case.gone), case.X[case.kept], case.y[case.kept]
    truth = minimiser(X, y, parameters(smaller, intercept), alpha, intercept)

    def gradient(theta):
        return np.linalg.norm(
            expansion(design(X, intercept), y, np.ones(len(y)), theta, alpha, False)[0]
        )

    before, after = parameters(model, intercept), parameters(smaller, intercept)
    assert np.linalg.norm(before - truth) <= gradient(before) / alpha
    assert np.linalg.norm(after - truth) <= smaller.distance_bound
    assert abs(smaller.gradient - gradient(after)) <= 30 * np.finfo(float).eps * np.abs(X).sum()
    assert alpha * smaller.distance_bound <= smaller.gradient + 1e-10


def test_statement_29_fails_with_a_free_intercept():
    X, y = np.zeros((3, 1)), np.array([0, 1, 1])
    model = lv.logistic(X, y, alpha=100.0)
    slope = expansion(design(X, True), y, np.ones(3), np.zeros((2, 1)), 100.0, True)[0]
    assert model.intercept[0] == pytest.approx(np.log(2))
    assert model.intercept[0] > np.linalg.norm(slope) / 100
    assert model.distance_bound is None
    assert "an estimate" in repr(model)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("classes", [2, 5])
def test_scikit_learn_agrees(classes, intercept):
    rng = np.random.default_rng(classes)
    (X, y), w = blobs(rng, 300, 6, classes), rng.random(300)
    y = np.array(list("edcba"))[y]
    ours = lv.logistic(X, y, 0.25, intercept=intercept, sample_weight=w).forget(range(40))
    theirs = LogisticRegression(C=4, fit_intercept=intercept, solver="newton-cholesky", tol=1e-13)
    theirs.fit(X[40:], y[40:], sample_weight=w[40:])
    for found, wanted in [
        (ours.coef, theirs.coef_),
        (ours.intercept, theirs.intercept_),
        (ours.outputs(X), theirs.decision_function(X)),
        (ours.probabilities(X), theirs.predict_proba(X)),
    ]:
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-8, strict=True)
    assert ours.predict(X).tolist() == theirs.predict(X).tolist()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_long_chain_loses_nothing(classes, route):
    X, y = blobs(np.random.default_rng(0), 100, 3, classes)
    X[:5] *= np.logspace(10, 2, 5)[:, None]  # each deletion cancels two more digits
    model = lv.logistic(X, y, 1e-3)
    for row in range(96):
        model = model.forget([row])
        if row < 6 or row % 15 == 5:
            assert_refit(model, X[row + 1 :], y[row + 1 :], alpha=1e-3)


def test_a_fill_value_is_fitted_or_named(route):
    fit_and_forget(drawn(fill_value, 2, 0), True)
    case = drawn(fill_value, 3, 0)
    with pytest.raises(lv.PrecisionError, match=r"Row \d+ of X has a norm of 1e\+30"):
        lv.logistic(case.X, case.y)


@pytest.mark.parametrize(("n", "d", "classes"), [(40, 400, 2), (40, 200, 3), (12000, 90, 3)])
def test_wide_and_tall(n, d, classes):
    X, y = blobs(np.random.default_rng(0), n, d, classes, 0.2)
    model = lv.logistic(X, y, 0.1).forget(range(5))
    assert np.abs(newton_step(X[5:], y[5:], parameters(model), 0.1)).max() <= 1e-8


@pytest.mark.parametrize("scale", [1, 255])
def test_mnist_pixels(data, scale):
    with np.load(data / "mnist_70k.npz") as file:
        X, y = file["x_test"][:3000].reshape(-1, 784), file["y_test"][:3000] % 2
    X = X if scale == 1 else X / scale
    model = lv.logistic(X, y).forget(range(30))
    assert np.abs(newton_step(X[30:], y[30:], parameters(model))).max() <= 1e-8


def test_a_deletion_takes_a_few_passes_and_no_copy(monkeypatch):
    X, y = blobs(np.random.default_rng(0), 40_000, 200, 2, 0.05)
    passes, at = [], Objective.at
    monkeypatch.setattr(
        Objective, "at", lambda self, theta: passes.append(self.n) or at(self, theta)
    )
    tracemalloc.start()
    lv.logistic(X, y).forget(range(0, 40_000, 800))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 <= passes.count(39_950) <= 5
    assert peak < X.nbytes / 2
