"""Sparse X meets the same standard, and is never made dense."""

import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import leverage as lv
from tests.leave_out.standard import assert_same, check, check_path, effects, fit, grouping, weighty
from tests.ridge.problems import around, hard_cases, spectra

THIN = "leverage.analysis.held_out.batch.THIN"


def one_hot(rng, n, *levels):
    """Some factors, beside a full column that is far from 0. Some rows have only that."""
    codes = [rng.integers(count + 1, size=n) for count in levels]
    columns = [sp.eye_array(k + 1, k, format="csr")[a] for k, a in zip(levels, codes, strict=True)]
    return sp.hstack([*columns, 2000 + rng.integers(9, size=(n, 1))], format="csr"), codes


@given(hard_cases() | spectra(), st.integers(0, 2**32), st.booleans())
def test_the_standard_holds_with_the_inverse_written_out(case, seed, grouped):
    labels = grouping(case, np.random.default_rng(seed)) if grouped else np.arange(len(case.X))
    assume(weighty(case, labels))
    with patch(THIN, 2.0):
        check(case, labels if grouped else None, form=sp.csr_array)


@pytest.mark.parametrize("alpha", [0.0, 1e-8, 1e-3])
def test_a_fixed_effect_for_every_group(alpha, deletions, monkeypatch):
    monkeypatch.setattr(THIN, 2.0)
    rng = np.random.default_rng(0)
    X, labels = effects(rng, "own slopes")
    case = around(rng, X, outputs=2, alpha=alpha, weights=rng.uniform(0.5, 2, 90))
    check(case, labels, [0, 7], sp.csr_array)
    assert not deletions


@pytest.mark.parametrize("size", [None, 7, 130])
@pytest.mark.parametrize(("n", "intercept"), [(300, True), (300, False), (60, True)])
def test_equal_to_dense_x(n, intercept, size):
    rng = np.random.default_rng(0)
    X = one_hot(rng, n, 70, 30)[0].toarray()
    X[:, -1] *= intercept
    case = around(rng, X, outputs=2, intercept=intercept, weights=rng.uniform(0.5, 2, n))
    labels = size and rng.permutation(n) // (size * n // 300)
    models = [fit(case, form).forget([3, 8]) for form in (sp.csr_array, np.asarray)]
    assert_same(*(lv.leave_out(model, labels) for model in models))
    ours, truth = (lv.ridge_path(x, case.y, [0.1, 1, 30], labels) for x in (sp.csc_matrix(X), X))
    assert_allclose(ours.errors, truth.errors, 1e-10)


@pytest.mark.parametrize("size", [None, 3, 9])
def test_the_path_meets_the_standard(size, monkeypatch):
    monkeypatch.setattr(THIN, 2.0)
    rng = np.random.default_rng(0)
    case = around(rng, one_hot(rng, 18, 4)[0].toarray(), weights=rng.uniform(0.5, 2, 18))
    check_path(case, [0.0, 1e-9, 10.0], size and np.arange(18) // size, sp.csr_array)


@pytest.mark.parametrize("size", [None, 5, 150])
@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_equal_to_dense_x(classes, size):
    rng = np.random.default_rng(0)
    X, y = one_hot(rng, 300, 50, 20)[0], rng.integers(classes, size=300)
    labels = size and np.arange(300) // size
    assert_same(*(lv.leave_out(lv.logistic(x, y), labels) for x in (X, X.toarray())), rtol=1e-6)


def test_groups_just_past_the_tolerance_are_refined_without_a_dense_qr(monkeypatch):
    rng = np.random.default_rng(0)
    X, y, labels = one_hot(rng, 2000, 200, 40)[0], rng.standard_normal(2000), np.arange(2000) // 50
    truth = lv.leave_out(lv.ridge(X.toarray(), y), labels)
    assert not truth._route.mended
    monkeypatch.setattr("leverage.analysis.held_out.primal.TOLERANCE", 0.0)
    out = lv.leave_out(lv.ridge(X, y), labels)
    assert len(out._route.mended) == 40
    assert not out._route.solution.orthogonal
    assert_same(out, truth)


def test_a_flip_set_at_a_sparse_row(monkeypatch):
    monkeypatch.setattr("leverage.analysis.held_out.search.WORK", 1e8)
    rng = np.random.default_rng(0)
    X, y = one_hot(rng, 300, 70)[0], rng.standard_normal(300)
    model = lv.ridge(X, y)
    truth = lv.flip_set(lv.ridge(X.toarray(), y), at=X[[5]].toarray(), past=-0.2)
    for row in (X[[5]], sp.csr_matrix(X)[5]):
        flip = lv.flip_set(model, at=row, past=-0.2)
        assert flip.size == truth.size > 0
        assert_allclose(model.forget(flip.ids).outputs(row), flip.after, 1e-10)


@pytest.mark.parametrize("job", ["groups", "own effects", "path", "logistic"])
def test_memory_stays_far_below_that_of_dense_x(job):
    rng = np.random.default_rng(0)
    X, codes = one_hot(rng, 40_000, 300, 40)
    y, labels = rng.standard_normal(40_000), np.arange(40_000) // 9
    tracemalloc.start()
    if job == "path":
        values = lv.ridge_path(X, y, [1, 10], labels).errors
    else:
        model = lv.logistic(X, y > 0) if job == "logistic" else lv.ridge(X, y)
        values = lv.leave_out(model, codes[0] if job == "own effects" else labels).cooks_distance
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(values).all()
    assert peak < 8 * np.prod(X.shape) / 2
