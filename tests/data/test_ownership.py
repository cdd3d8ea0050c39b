"""The caller keeps X, and a pickle keeps nothing of the forgotten rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from leverage.data.fingerprints import fingerprints
from leverage.linalg.solvers import SOLVERS
from tests.data.helpers import assert_same

CHANGES = {
    "one ulp": lambda row: np.nextafter(row, 99),
    "signs": np.negative,
    "doubled": lambda row: 2 * row,
    "reordered": lambda row: row[::-1],
    "erased": lambda row: row * np.nan,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("row", [4, 5])
def test_a_changed_x_gives_the_right_answer_or_a_refusal(X, y, change, solver, row):
    model, expected = lv.ridge(X, y, solver=solver), lv.ridge(X.copy(), y).forget([4])
    X[row] = change(X[row].copy())
    try:
        answer = model.forget([4], solver=solver)
    except ValueError as error:
        answer = str(error)
    if isinstance(answer, str):
        assert f"Row {row} of X has changed" in answer
    else:
        assert_same(answer, expected)


def test_lazy_results_notice_a_change(X, y):
    split = lv.split(lv.ridge(X, y), [0])
    gap = split.gap(lv.GradDiff(0.1))
    X[9, 0] += 1
    for read in (lambda: gap.retain, lambda: split.K_rf, lambda: pickle.dumps(split.retrained)):
        with pytest.raises(ValueError, match="Row 9 of X has changed"):
            read()


def test_targets_and_weights_are_copied(X, y):
    weights = y + 1
    model, expected = lv.ridge(X, y, sample_weight=weights), lv.ridge(X, +y, sample_weight=y + 1)
    y[:], weights[:] = 0, 0
    assert_same(model.forget([1], solver="qr"), expected.forget([1]))


@pytest.mark.parametrize("solver", SOLVERS)
def test_forgotten_rows_may_be_erased(X, y, solver):
    expected = lv.ridge(X[3:], y[3:])
    model = lv.ridge(X, y, solver=solver).forget([0, 1], solver=solver)
    X[:2] = np.nan
    assert_same(model.forget([2], solver=solver), expected)
    assert_same(pickle.loads(pickle.dumps(model)).forget([2]), expected)
    assert np.isfinite(lv.split(model, [2], solver=solver).gap(lv.GradDiff(0.01)).retain).all()


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**32))
def test_fingerprints_depend_on_values_alone(n, d, seed):
    x = np.random.default_rng(seed).integers(-3, 4, size=(n, d))
    expected = fingerprints(x)
    for same in (np.asfortranarray(x), x.astype(np.float32), -(0.0 - x)):
        assert np.array_equal(fingerprints(same), expected)
    assert len(set(expected)) == len(np.unique(x, axis=0))


@pytest.mark.parametrize(
    "kind", [pd.Index, pd.CategoricalIndex, lambda names: pd.MultiIndex.from_arrays([names, names])]
)
@pytest.mark.parametrize("unlearned", [False, True])
def test_a_pickle_holds_nothing_of_forgotten_rows(kind, unlearned):
    rng = np.random.default_rng(0)
    X, y, weights = 100 + rng.normal(size=(9, 3)), rng.normal(size=9), rng.random(9)
    names = [f"person-{i}" for i in range(9)]
    model = lv.ridge(pd.DataFrame(X, index=kind(names)), y, sample_weight=weights)
    for row, name in enumerate(names):
        split = lv.split(model, [name])
        after = split.gap(lv.GradDiff(1e-3)).model if unlearned else model.forget([name])
        stored = pickle.dumps(after)
        for secret in (*X[row], y[row], weights[row], fingerprints(X)[row]):
            assert secret.tobytes() not in stored
        assert name.encode() not in stored
        assert np.array_equal(pickle.loads(stored).outputs(X), after.outputs(X))


def test_an_unlearned_model_cannot_forget(X, y):
    model = lv.split(lv.ridge(X, y), [0]).gap(lv.GradDiff(0.1)).model
    assert not model.exact
    for use in (model.forget, lambda rows: lv.split(model, rows)):
        with pytest.raises(ValueError, match=r"unlearned by GradDiff\(rho=0.1\)"):
            use([1])
