"""Classes, input, pickles and later changes to X."""

import pickle

import numpy as np
import pandas as pd
import pytest

import leverage as lv
from tests.logistic.oracles import assert_refit, newton_step, parameters
from tests.logistic.problems import blobs

NAMES = np.array(["ant", "a secret class", "cat", "dog"])


def named(classes=3):
    X, y = blobs(np.random.default_rng(0), 48, 3, classes)
    return X, NAMES[y]


@pytest.mark.parametrize("intercept", [True, False, "penalised"])
@pytest.mark.parametrize("classes", [3, 4])
def test_a_class_without_rows_is_dropped(classes, intercept):
    X, y = named(classes)
    model, kept = lv.logistic(X, y, intercept=intercept), y != NAMES[1]
    fewer = model.forget(~kept)
    assert fewer.classes.tolist() == sorted(set(y[kept]))
    assert fewer.classes.dtype == "U3"
    assert fewer.outputs(X).shape == ((48,) if classes == 3 else (48, 3))
    assert_refit(fewer, X[kept], y[kept], intercept=intercept)
    assert_refit(fewer.forget([0]), X[kept][1:], y[kept][1:], intercept=intercept)
    assert_refit(model.forget([0]), X[1:], y[1:], intercept=intercept)


def test_one_class_is_an_error():
    X, y = named()
    with pytest.raises(ValueError, match="Without these rows, y has the one class 'ant'"):
        lv.logistic(X, y).forget(y != "ant")
    with pytest.raises(ValueError, match="the one class 7"):
        lv.logistic(X, np.full(48, 7))


def test_a_class_without_weight_needs_a_penalised_intercept():
    X, y = named()
    w = 1.0 * (y != "ant")
    with pytest.raises(ValueError, match="class 'ant' has sample_weight 0"):
        lv.logistic(X, y, sample_weight=w)
    options = {"sample_weight": w, "intercept": "penalised"}
    assert_refit(lv.logistic(X, y, **options), X, y, **options)
    w[0] = 1.0
    with pytest.raises(ValueError, match="class 'ant' has sample_weight 0"):
        lv.logistic(X, y, sample_weight=w).forget([0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"alpha": 0}, ValueError, "alpha is 0.*separable"),
        ({"lam": 0.0}, ValueError, "lam is 0"),
        ({"alpha": -1}, ValueError, "alpha"),
        ({"alpha": 1, "lam": 1}, ValueError, "not both"),
        ({"intercept": "yes"}, ValueError, "penalised.*'yes'"),
        ({"intercept": None}, TypeError, "intercept"),
        ({"y": np.linspace(0, 1, 48)}, ValueError, "measurement"),
        ({"y": [0, 1]}, ValueError, "48 rows"),
        ({"X": np.full((48, 2), np.nan)}, ValueError, "nan"),
        ({"sample_weight": -np.ones(48)}, ValueError, "negative"),
    ],
)
def test_bad_input(options, error, message):
    X, y = named()
    with pytest.raises(error, match=message):
        lv.logistic(**{"X": X, "y": y} | options)


@pytest.mark.parametrize("held", [np.ndarray.tolist, np.asfortranarray, np.float32, np.int16])
def test_data_as_users_hold_it(held, route):
    X, y = named()
    X = np.round(3 * X)
    assert_refit(lv.logistic(held(X), y.tolist(), lam=0.5).forget([0]), X[1:], y[1:], alpha=24.0)


def test_pandas_labels_are_ids():
    X, y = named()
    frame = pd.DataFrame(X, index=np.arange(48)[::-1], columns=list("abc"))
    model = lv.logistic(frame, pd.Series(y, frame.index, "category")).forget([47])
    assert model.columns == ("a", "b", "c")
    assert_refit(model, X[1:], y[1:])
    assert model.forget([]) is model
    assert not model.coef.flags.writeable
    assert abs(model.intercept.sum()) < 1e-14


@pytest.mark.parametrize("kind", [str, object])
def test_a_pickle_holds_nothing_forgotten(kind):
    X, y = named(4)
    X, y, gone = X + 1000, y.astype(kind), y == NAMES[1]
    model = lv.logistic(X, y).forget(gone)
    assert lv.split(model, [0]).rho_max > 0  # fills what the model caches
    saved = pickle.dumps(model)
    assert X[0, 0].tobytes() in saved
    assert not any(value.tobytes() in saved for value in X[gone].ravel())
    assert not any("secret".encode(code) in saved for code in ("utf-8", "utf-32-le"))
    assert_refit(pickle.loads(saved).forget([0]), X[~gone][1:], y[~gone][1:])


@pytest.mark.parametrize("change", [np.nan, 1.0, 1e-9])
def test_a_changed_row_is_refused(change, route):
    X, y = named()
    model, clean = lv.logistic(X, y).forget([0]), X.copy()
    X[0] = np.nan
    X[7, 1] += change
    for rows in ([1], [7], [1]):  # a refusal must leave the checks on
        with pytest.raises(ValueError, match="Row 7 of X has changed"):
            model.forget(rows)
    X[7] = clean[7]
    assert_refit(model.forget([1]), X[2:], y[2:])


def test_a_large_changed_x_is_refused_or_changed_only_in_rounding():
    X, y = blobs(np.random.default_rng(0), 12_000, 100, 2, 0.1)
    model, clean = lv.logistic(X, y).forget([0]), X.copy()
    assert model._minimum.screen is not None
    X[[5000, 5001]] = X[[5001, 5000]]
    with pytest.raises(ValueError, match="Row 5000 of X has changed"):
        model.forget([1])
    X[:] = clean
    X[9000] = np.nextafter(X[9000], 0)
    assert np.abs(newton_step(clean[2:], y[2:], parameters(model.forget([1])))).max() <= 1e-8
