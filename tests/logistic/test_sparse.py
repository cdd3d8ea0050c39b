"""Sparse X gives the answers of dense X, and is never made dense. Dask X is read whole."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.naive_bayes import GaussianNB

import leverage as lv
from leverage.models.entropy import objective
from tests.logistic.oracles import assert_refit, newton_step, parameters
from tests.logistic.problems import CASES, documents, drawn


@pytest.fixture(autouse=True)
def small_blocks_stay_sparse(monkeypatch):
    monkeypatch.setattr(objective, "TINY", 0)


@pytest.mark.parametrize("spoil", CASES)
def test_hard_data_on_every_route(spoil, route):
    case = drawn(spoil, 3, 0, n=24)
    model = lv.logistic(sp.csr_array(case.X), case.y, **case.options(True)).forget(case.gone)
    assert_refit(model, case.X[case.kept], case.y[case.kept], **case.options(True, case.kept))


@pytest.mark.parametrize("intercept", [True, False, "penalised"])
@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_array, sp.coo_array])
def test_every_format_and_intercept(form, intercept, route):
    X, y = documents(200, 30, 2)
    options = {"intercept": intercept, "sample_weight": np.arange(200) % 3}
    ours, truth = (
        lv.logistic(x, y, **options).forget(range(9)) for x in (form(X.astype(int)), X.toarray())
    )
    assert_allclose(parameters(ours), parameters(truth), rtol=0, atol=2e-8)
    assert_allclose(ours.probabilities(form(X)), truth.probabilities(X.toarray()), atol=1e-6)


@pytest.mark.parametrize(("n", "d", "classes"), [(300, 40, 2), (300, 40, 3), (150, 2500, 2)])
def test_gaps_and_audits_equal_those_of_dense_x(n, d, classes):
    X, y = documents(n, d, classes)
    other, found = GaussianNB(var_smoothing=0.1).fit(X.toarray(), y), []  # it refuses sparse rows
    for x in (X, X.toarray()):
        split = lv.split(lv.logistic(x, y), range(12))
        gap = split.gap(method := lv.GradDiff(split.rho_max / 4))
        models = {"forecast": method, "model": gap.model, "other": other}
        report = lv.audit(split, models, test=(x[:50], y[:50]))
        figures = [[e.forget.kl, e.retain.kl, e.test.kl] for e in report.entries]
        run = split.run(method, steps=3, lr=1e-3).model.coef
        newton = split.gap(lv.Newton()).forget
        found.append([split.rho_max, gap.retain, gap.on(x[:3]), split.K_ff, figures, run, newton])
    for ours, truth in zip(*found, strict=True):
        assert_allclose(ours, truth, rtol=0, atol=1e-4 * np.abs(truth).max())


@pytest.mark.parametrize("stored", [0, objective.STORED])
def test_only_forgotten_rows_may_change(stored, monkeypatch):
    monkeypatch.setattr(objective, "STORED", stored)
    X, y = documents(200, 30, 2)
    model, truth = lv.logistic(X, y).forget([0]), lv.logistic(X[2:], y[2:]).coef
    X.data[: X.indptr[1]] = np.nan
    assert_allclose(model.forget([1]).coef, truth, atol=2e-8)
    assert_allclose(pickle.loads(pickle.dumps(model)).forget([1]).coef, truth, atol=2e-8)
    X.data[X.indptr[77]] += 1
    with pytest.raises(ValueError, match="Row 77 of X has changed"):
        model.forget([1])


@pytest.mark.parametrize(("n", "d"), [(40_000, 800), (2_000, 20_000)])
def test_memory_stays_far_below_that_of_dense_x(n, d):
    X, y = documents(n, d, 2, words=4)
    tracemalloc.start()
    split = lv.split(lv.logistic(X, y), range(20))
    gap = split.gap(lv.GradDiff(split.rho_max / 4))
    lv.audit(split, {"model": gap.model, "function": lambda x: x[:, 0] - 2}, test=(X, y))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n * d / 4


@pytest.mark.parametrize(("alpha", "factored"), [(1.0, False), (1e-6, True)])
def test_a_costly_factor_is_built_only_for_a_tiny_penalty(alpha, factored):
    X, y = documents(3000, 1500, 2, words=3)
    model = lv.logistic(X[:, :-1], y, alpha).forget(range(5))
    assert model._minimum.inverse.rough != factored
    step = newton_step(X[5:, :-1].toarray(), y[5:], parameters(model), alpha)
    assert np.abs(step).max() <= 1e-8


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("classes", [2, 3])
def test_empty_columns_are_left_out_of_the_search(classes, intercept):
    X, y = documents(30, 12, classes)
    hashed = sp.csr_array((X.data, 9 * X.indices + 1, X.indptr), shape=(30, 120))
    model = lv.logistic(hashed, y, intercept=intercept).forget([0, 1])
    assert model._minimum is None
    assert_refit(model, hashed[2:].toarray(), y[2:], intercept=intercept)
    hashed.data[hashed.indptr[7]] += 1
    with pytest.raises(ValueError, match="Row 7 of X has changed"):
        model.forget([2])


def test_dask_x_is_read_into_memory_unless_it_is_huge():
    da = pytest.importorskip("dask.array")
    X, y = documents(60, 5, 3)
    model = lv.logistic(da.from_array(X.toarray(), chunks=(25, 4)), da.from_array(y, chunks=25))
    assert_refit(model.forget([0, 1]), X[2:].toarray(), y[2:])
    with pytest.raises(MemoryError, match="pass a part of it"):
        lv.logistic(da.zeros((10**7, 1000)), y)
