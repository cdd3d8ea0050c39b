"""The path's errors are those of real refits at every penalty."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV

import leverage as lv
from tests.leave_out.standard import check_path, grouping, weighty
from tests.ridge.problems import TWISTS, around, hard_cases, spectra, spectral


@settings(max_examples=settings().max_examples // 2)
@given(hard_cases() | spectra(), st.integers(0, 2**32))
def test_statement_6_over_many_penalties(case, seed):
    labels = grouping(case, np.random.default_rng(seed))
    assume(weighty(case, labels))
    typical = case.alpha or 1e-6 * np.mean(case.X**2)
    check_path(case, [1e4 * typical, case.alpha, 1e8 * typical], labels)


@pytest.mark.parametrize("twist", ["huge row", "placeholder", "huge target", "category"])
@pytest.mark.parametrize("shape", [(14, 3), (7, 12)])
def test_a_row_that_breaks_the_shortcut(shape, twist):
    rng = np.random.default_rng(0)
    case = TWISTS[twist](rng, around(rng, rng.standard_normal(shape), m=1))
    check_path(case, [0.0, 1e-9, 1e-3, 10.0], None)


@pytest.mark.parametrize("size", [None, 3, 9])
@pytest.mark.parametrize("shape", [(18, 4), (12, 25)])
def test_ordinary_rows_take_one_decomposition(shape, size, monkeypatch):
    monkeypatch.delattr("leverage.analysis.path.exact_route")
    monkeypatch.setattr("leverage.analysis.held_out.penalties.BLOCK", 48)
    rng, (n, _) = np.random.default_rng(0), shape
    case = around(rng, rng.normal(2, 1, shape), outputs=2, weights=rng.uniform(0.5, 2, n))
    check_path(case, [1e3, 0.0, 1e-3, 1.0], size and np.arange(n) // size)


def test_a_huge_start_is_not_excused_by_what_a_refit_would_lose():
    case = spectral(np.random.default_rng(0), 4, 2, 1e9, 2, 10.0, 1e-15, m=1, intercept=False)
    check_path(case, [1e-13, 1e-9], np.array([0, 1, 1, 3]))


def test_equal_to_scikit_learn():
    rng, alphas = np.random.default_rng(0), np.geomspace(1e3, 1e-2, 11)
    case = around(rng, rng.standard_normal((80, 20)), noise=0.5)
    peer = RidgeCV(alphas, store_cv_results=True).fit(case.X, case.y)
    path = lv.ridge_path(pd.DataFrame(case.X), case.y[:, 0].tolist(), alphas)
    assert_allclose(path.errors, peer.cv_results_.mean(axis=(0, 1)), 1e-10)
    assert path.best_alpha == peer.alpha_
    assert path.to_frame()["alpha"].tolist() == alphas.tolist()
    assert "Leave-one-out error of ridge (exact)" in repr(path)


def test_one_penalty_and_repeated_ones():
    X, y = np.arange(8.0).reshape(4, 2) ** 2, [1, 0, 3, 2]
    errors = lv.ridge_path(X, y, [2, 1, 2]).errors
    assert errors[0] == errors[2]
    assert_allclose(lv.ridge_path(X, y, 2).errors, errors[:1], 1e-11)


@pytest.mark.parametrize("alphas", [[], [1, -1], [np.nan], [[1, 2]], ["1"]])
def test_bad_penalties(alphas):
    with pytest.raises((ValueError, TypeError), match="alphas"):
        lv.ridge_path(np.eye(3), [1, 2, 3], alphas)
