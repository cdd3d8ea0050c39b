"""Training, and what lv.mlp accepts."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import leverage as lv
from leverage.linalg.arrays import EPS
from leverage.linalg.kronecker import RANK, kronecker
from leverage.models.training import STATIONARY
from tests.network.cases import FORGET, THRESHOLD, Oracle, data, ratio, trained


@pytest.mark.parametrize("classify", [False, True])
@pytest.mark.parametrize("hidden", [(), (5,), (4, 3)])
def test_training_and_forgetting_end_at_a_minimum(classify, hidden):
    model = trained(1, classify, hidden)
    for fit in (model, model.forget(FORGET)):
        oracle, pull = Oracle(model, fit.ids, fit._theta), model.alpha * fit._theta
        assert ratio(-oracle.gradient, pull, STATIONARY) < THRESHOLD
        assert np.linalg.eigvalsh(oracle.hessian)[0] + model.alpha > -1e-8
        assert (fit.stationary, fit.exact, fit.alpha) == (True, False, model.alpha)


def test_training_leaves_a_saddle_on_which_twin_units_would_stay():
    model = trained(0, True, (3,))
    theta = model._theta.copy()
    first, last = model._network.blocks(theta)
    first[:], last[:-1] = first[:, :1], last[0]
    fit = replace(model, _theta=theta).forget(FORGET)
    assert fit.stationary
    assert np.linalg.eigvalsh(Oracle(model, fit.ids, fit._theta).hessian)[0] + model.alpha > 0


def test_relu_reports_the_gradient_that_it_leaves():
    model = lv.mlp(*data(), hidden=(8,), activation="relu", lam=1e-3)
    left = Oracle(model, range(40), model._theta).gradient + model.alpha * model._theta
    assert model.gradient == pytest.approx(np.linalg.norm(left) / 40)
    assert "not stationary" in repr(model)


def test_a_weight_of_two_is_a_repeated_row():
    X, y = data()
    weighted = lv.mlp(X, y, (), alpha=1, sample_weight=[2] + [1] * 39)
    repeated = lv.mlp(X[[0, *range(40)]], y[[0, *range(40)]], (), alpha=1)
    assert ratio(weighted.outputs(X), repeated.outputs(X), STATIONARY) < THRESHOLD


def test_the_seed_decides_the_fit_and_the_form_of_the_data_does_not():
    X, y = data()
    X = np.round(4 * X)
    forms = (X, X.tolist(), X.astype(int), np.asfortranarray(X, np.float32), pd.DataFrame(X))
    fits = [lv.mlp(form, y, 2, steps=3).outputs(X) for form in forms]
    assert all(ratio(fit, fits[0], 1e3 * EPS) < THRESHOLD for fit in fits)
    assert not np.allclose(lv.mlp(X, y, 2, steps=3, rng=1).outputs(X), fits[0])


@pytest.mark.parametrize(
    ("y", "classes", "found", "shape"),
    [
        ([0.0, 1.0, 1.0], None, None, (3,)),
        ([[0.5], [1.0], [1.0]], None, None, (3, 1)),
        ([0.0, 1.0, 1.0], [0, 1, 2], [0, 1, 2], (3, 3)),
        ([7, 3, 7], None, [3, 7], (3, 2)),
        ([True, False, True], None, [False, True], (3, 2)),
        (["b", "a", "c"], None, ["a", "b", "c"], (3, 3)),
        (pd.Series([1.0, 2.0, 1.0], dtype="category"), None, [1.0, 2.0], (3, 2)),
    ],
)
def test_the_type_of_y_decides_the_task(y, classes, found, shape):
    model = lv.mlp(np.eye(3), y, classes=classes, steps=0)
    assert (model.classes if found is None else model.classes.tolist()) == found
    assert model.outputs(np.eye(3)).shape == shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.arange(40)}, "labels or measurements"),
        ({"y": np.eye(40, 3, dtype=int)}, "one label a row"),
        ({"y": np.ones(40, int)}, "only the class"),
        ({"y": np.full(40, np.nan)}, "nan"),
        ({"classes": [0, 1]}, "not among"),
        ({"hidden": (4, 0)}, "hidden"),
        ({"hidden": (2.5,)}, "hidden"),
        ({"activation": "gelu"}, "activation"),
        ({"alpha": 1, "lam": 1}, "not both"),
    ],
)
def test_bad_input_is_refused(change, message):
    X, y = data()
    with pytest.raises(ValueError, match=message):
        lv.mlp(**({"X": X, "y": y} | change))


def test_a_forgotten_class_keeps_its_logit():
    X, y = data()
    split = lv.split(trained(), y == 0)
    assert split.retrained.outputs(X).shape == (40, 3)
    assert 0 not in split.retrained.predict(X)
    assert np.isfinite(split.gap(lv.GradDiff(split.rho_max / 2)).forget).all()


def test_a_pickle_holds_no_forgotten_row():
    X = data()[0]
    smaller = trained().forget(FORGET)
    saved = pickle.dumps(smaller)
    assert X[0, 0].tobytes() in saved
    assert not any(value.tobytes() in saved for value in X[FORGET].ravel())
    assert np.array_equal(pickle.loads(saved).forget([2])._theta, smaller.forget([2])._theta)


def test_the_preconditioner_inverts_a_kronecker_product():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(4, RANK + 5)), rng.normal(size=(3, RANK + 2))
    left, right, matrix = a.repeat(3, axis=0), np.tile(b, (4, 1)), rng.normal(size=(37, 34))
    image = a.T @ a @ matrix @ b.T @ b + 2 * matrix
    condition = (np.linalg.norm(a, 2) * np.linalg.norm(b, 2)) ** 2 / 2
    assert ratio(kronecker(left, right, 2.0)(image), matrix, EPS * condition) < THRESHOLD
