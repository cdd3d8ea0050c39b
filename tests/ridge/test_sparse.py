"""Sparse X gives the answers of dense X, without becoming dense."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from leverage.data.fingerprints import TILE, fingerprints
from leverage.linalg import sparse
from leverage.linalg.solvers import SOLVERS
from tests.ridge.measures import coef_excess, standard
from tests.ridge.problems import around, hard_cases


def fitted(case, X, solver="auto"):
    options = {"intercept": case.intercept, "sample_weight": case.weights, "solver": solver}
    return lv.ridge(X, case.y, case.alpha, **options)


def thin_case(n=60, d=30, **settings):
    """A few entries a row, beside a full column that is far from 0."""
    rng = np.random.default_rng(0)
    X = rng.integers(1, 9, (n, d)) * (rng.random((n, d)) < 0.04) * 1.0
    X[:, 3] = 1000 + rng.integers(9, size=n)
    return around(rng, X, m=5, **settings)


@given(hard_cases(), st.sampled_from(["auto", "auto", *SOLVERS]))
def test_the_standard_holds(case, solver):
    model = fitted(case, sp.csr_array(case.X), solver)
    split = lv.split(model, case.rows, solver=solver)
    figures = standard(case, model.forget(case.rows, solver=solver), split)
    assert max(figures.values()) <= 1, figures


@pytest.mark.parametrize("alpha", [1.0, 1e-7])
@pytest.mark.parametrize("shape", [(90, 45), (25, 60)])
def test_thin_rows_over_several_blocks(shape, alpha, monkeypatch):
    monkeypatch.setattr(sparse, "TERMS", 16)
    case = thin_case(*shape, alpha=alpha, weights=np.linspace(0, 2, shape[0]))
    assert coef_excess(fitted(case, sp.csr_array(case.X)).forget(case.rows), case.retrained) <= 1


def repeated_entries(X):
    """Unsorted, and each stored as two halves."""
    rows = sp.csr_array(X[:, ::-1])
    parts = np.repeat(rows.data / 2, 2), np.repeat(X.shape[1] - 1 - rows.indices, 2)
    return sp.csr_array((*parts, 2 * rows.indptr), shape=X.shape)


FORMS = [
    *(sp.csr_matrix, sp.csc_array, sp.coo_matrix, sp.lil_array, sp.dok_array, repeated_entries),
    lambda X: sp.csr_array(X.astype(np.int16)),
    lambda X: sp.csr_array(X.astype(np.float32)),
    lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0.0)),
    lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 1.0)),
]


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_dense_answers(form):
    case = thin_case()
    X = form(case.X)
    before = pickle.dumps(X.data) if sp.issparse(X) and hasattr(X, "data") else None
    ours, dense = lv.split(fitted(case, X), case.rows), case.split()
    gap, expected = (split.gap(lv.GradDiff(dense.rho_max / 2)) for split in (ours, dense))
    for got, wanted in [
        (gap.retain, expected.retain),
        (gap.on(X), expected.on(case.X)),
        (ours.K(X), dense.K(case.X)),
        (ours.K_rf, dense.K_rf),
        (ours.retrained.predict(X), dense.retrained.predict(case.X)),
    ]:
        assert np.abs(got - wanted).max() <= 1e-10 * np.abs(wanted).max()
    assert before is None or pickle.dumps(X.data) == before


def test_fingerprints_equal_the_dense_ones():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((TILE // 8, 40)) * (rng.random((TILE // 8, 1)) < 0.6)
    X[0] = X[-1] = 0.0
    assert np.array_equal(fingerprints(sp.csr_array(X)), fingerprints(X))


def test_bad_entries_are_named():
    X = sp.lil_array(np.eye(4))
    X[2, 1] = np.nan
    with pytest.raises(ValueError, match=r"X\[2, 1\] is nan"):
        lv.ridge(X, np.ones(4))
    with pytest.raises(TypeError, match="must be real"):
        lv.ridge(sp.csr_array(1j * np.eye(4)), np.ones(4))


def test_a_later_change_is_refused_and_a_pickle_stays_sparse():
    case = replace(thin_case(), rows=np.array([0]))
    X = sp.csr_array(case.X)
    smaller = fitted(case, X).forget([0])
    X.data[: X.indptr[1]] = np.nan
    copy = pickle.loads(pickle.dumps(smaller))
    assert copy._rows.sparse
    assert coef_excess(copy.forget([1]), case.exact(slice(2, None))) <= 1
    X.data[X.indptr[1]] += 1
    with pytest.raises(ValueError, match="Row 1 of X has changed"):
        smaller.forget([1])


@pytest.mark.parametrize("shape", [(60_000, 300), (300, 200_000)])
def test_it_never_becomes_dense(shape):
    rng, count = np.random.default_rng(0), shape[0] * shape[1] // 200
    X = sp.csr_array((rng.random(count), rng.integers(shape, size=(count, 2)).T), shape=shape)
    y = rng.standard_normal(shape[0])
    tracemalloc.start()
    split = lv.split(lv.ridge(X, y), [3, 4])
    gap = split.gap(lv.GradDiff(split.rho_max / 2))
    moved = np.delete(gap.on(X), [3, 4])
    assert np.abs(moved - gap.retain).max() <= 1e-12 * np.abs(moved).max()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * np.prod(shape) / 3
