"""Conjugate gradients: their bounds, when they are chosen, and when a factor takes over."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from leverage.linalg import arrays, implicit
from leverage.linalg.solvers import iterative
from tests.ridge.measures import coef_excess, estimate_ratio
from tests.ridge.oracles import EPS, FLOOR, THRESHOLD, relative
from tests.ridge.problems import hard, spectra
from tests.ridge.test_estimates import strained
from tests.ridge.test_routes import ordinary

ROWS = [3, 11, 17]


def words(n, d, outputs=(), seed=0):
    """Eight words a row, a few of them common."""
    rng = np.random.default_rng(seed)
    columns = (d * rng.random(8 * n) ** 3).astype(int)
    X = sp.csr_array((rng.random(8 * n) / 2, (np.repeat(np.arange(n), 8), columns)), (n, d))
    X.sum_duplicates()  # or a model would keep a copy
    return X, X @ rng.normal(size=(d, *outputs)) + rng.normal(size=(n, *outputs))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "cause", ["condition", "huge row", "huge target", "empty column", "offsets"]
)
def test_what_it_reports_are_bounds(cause, seed):
    case = replace(strained(cause, "cg", seed), alpha=1e-4)
    model, (F, y, _) = case.fit("cg"), case.part(case.rows)
    solution, exact = model._at_hand, case.original
    rows = solution.problem.frame.design(F)
    white = solution.factor.whiten(rows)
    assert model.solver == "cg"
    assert estimate_ratio(model, exact) <= 1
    assert relative(white @ white.T, exact.leverage(F, F)) <= solution.leverage_error(rows, white)
    sharp, error = solution.residual(model._rows.take(case.rows), 1e-13)
    assert relative(sharp, exact.residual(F, y)) <= min(error + 4 * EPS, FLOOR)
    assert error <= 1e-9


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("share", [0.1, 1e-4])
def test_an_early_stop_bounds_its_error_in_the_norm_of_h(intercept, share):
    X, y = words(60, 90)
    weights = np.linspace(0, 3, 60)
    model = lv.ridge(X, y, 0.3, intercept=intercept, sample_weight=weights, solver="cg")
    problem, operator = model._at_hand.problem, model._at_hand.factor.operator(1)
    H = problem.moments()[0] + np.diag(problem.penalty)
    right = np.random.default_rng(1).normal(size=(len(H), 2))
    truth, (found, left) = np.linalg.solve(H, right), operator.solve(right, share)
    size, miss = (np.sqrt(np.diag(a.T @ H @ a)) for a in (truth, found - truth))
    assert (size <= operator.bound(right)).all()
    assert (operator.bound(right) <= 2 * size).all()
    assert (miss <= left).all()
    assert (left <= np.minimum(10 * miss, share * operator.bound(right))).all()


@pytest.mark.parametrize("seed", [42139, 41575, 40869])
def test_a_null_space_or_a_large_residual_does_not_escape_the_error(seed):
    case = hard(seed)
    smaller = case.fit("cg").forget(case.rows, solver="cg")
    assert coef_excess(smaller, case.retrained) <= 1
    assert estimate_ratio(smaller, case.retrained) <= 1


def test_a_correction_repairs_a_wrong_solution():
    case = ordinary("cg", True, True)
    model = case.fit("cg")
    better = replace(model._at_hand, theta=model._at_hand.theta + 0.01).corrected(None)[0]
    assert relative(better.theta, model._at_hand.theta) <= better.error <= 1e-8


@pytest.mark.parametrize("shape", [(700, 2_000), (2_500, 800)])
@pytest.mark.parametrize("weighted", [False, True])
def test_everything_agrees_with_a_factor(shape, weighted, monkeypatch):
    X, y = words(*shape, (2,))
    weights = np.linspace(0, 2, len(y)) if weighted else None
    ours, direct = (
        lv.ridge(X, y, sample_weight=weights, solver=name)
        for name in ("auto", "dual" if shape[0] < shape[1] else "cholesky")
    )
    truth = lv.split(direct, ROWS)
    monkeypatch.setattr(iterative, "factor_cost", lambda problem: np.inf)
    split = lv.split(ours, ROWS)
    assert ours.solver == split.retrained.solver == ours.forget(ROWS).solver == "cg"
    for name in ("rho_max", "residual_original", "residual_retrained"):
        assert relative(getattr(split, name), getattr(truth, name)) <= FLOOR
    assert relative(split.retrained.coef, truth.retrained.coef) <= FLOOR
    assert relative(split.K_rf, truth.K_rf) <= 1e-9
    for method in (lv.GradDiff(truth.rho_max / 2), lv.NPO(truth.rho_max / 4, 0.1)):
        gap, expected = split.gap(method), truth.gap(method)
        assert relative(gap.retain, expected.retain) <= 1e-9
        assert relative(gap.rms_retain, expected.rms_retain) <= 1e-9


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("shape", [(300, 500), (500, 200)])
def test_columns_in_large_units_beside_words(shape, intercept, monkeypatch):
    X, y = words(*shape)
    extra = np.random.default_rng(1).gamma(2, size=(len(y), 3)) * [1e9, 1e6, 30]
    X = sp.hstack([X, sp.csr_array(extra)], "csr")
    truth = lv.split(lv.ridge(X, y, intercept=intercept, solver="qr"), ROWS, solver="qr")
    monkeypatch.setattr(arrays, "DENSE_LIMIT", 8 * 150**2)
    split = lv.split(lv.ridge(X, y, intercept=intercept), ROWS)
    assert relative(split.retrained.coef, truth.retrained.coef) <= FLOOR
    assert relative(split.rho_max, truth.rho_max) <= FLOOR


@given(spectra(penalised=True, digits=3), st.integers(0, 2**32))
def test_the_curvature_is_at_least_the_diagonal_behind_the_bounds(case, seed):
    X = case.X * 10.0 ** np.random.default_rng(seed).integers(4, size=case.X.shape[1])
    problem = replace(case, X=sp.csr_array(X)).fit("qr")._solution.problem
    operator = implicit.Operator(problem, 0)
    centred = operator.root * (operator.block.x.toarray() - operator.mean.T)
    root = np.vstack([centred, np.sqrt(case.alpha) * np.eye(X.shape[1])]) / operator.floor.T
    values = np.linalg.svd(root, compute_uv=False)
    assert values.min() >= 1 - THRESHOLD * EPS * values.max()


def test_a_split_solves_once_for_each_row(monkeypatch):
    X, y = words(700, 2_000)
    X = sp.vstack([X, X[[3]], X[[3]] * (1 + 1e-7), sp.csr_array((1, 2_000))], "csr")
    y, rows = np.r_[y, 1.0, 2.0, 3.0], [3, 11, 700, 701, 702]
    split, truth = (lv.split(lv.ridge(X, y, solver=k), rows, solver=k) for k in ("cg", "dual"))
    for method in (lv.GradDiff(truth.rho_max / 2), lv.Projected(truth.rho_max / 2, 0.3)):
        assert relative(split.gap(method).retain, truth.gap(method).retain) <= 1e-9
    assert relative(split.K_rf, truth.K_rf) <= 1e-9
    split = lv.split(lv.ridge(X, y), ROWS, solver="cg")
    monkeypatch.setattr(implicit.Operator, "solve", None)
    gap = split.gap(lv.GradDiff(split.rho_max / 2))
    assert 0 < gap.rms_retain <= gap.bound_retain


def test_many_outputs_and_a_constant_one():
    X, y = words(40, 70, (implicit.WIDTH + 2,))
    y[:, 1] = 7.0
    model, direct = (lv.ridge(X, y, solver=name) for name in ("cg", "dual"))
    assert model.solver == "cg"
    assert relative(model.coef, direct.coef) <= FLOOR
    assert not model.coef[1].any()


def test_a_word_of_a_forgotten_row_leaves_no_trace():
    X, y = words(700, 2_000)
    model, kept = lv.ridge(X, y), np.delete(np.arange(700), ROWS)
    own = (model.coef != 0) & (X[kept].sum(axis=0) == 0)
    assert own.any()
    assert not model.forget(ROWS).coef[own].any()


def test_a_factor_takes_over_once_it_would_have_paid():
    X, y = words(700, 2_000)
    chain = [model := lv.ridge(X, y)]
    for row in range(12):
        chain.append(chain[-1].forget([row]))
    routes = [link.solver for link in chain]
    assert routes[1] == "cg"
    assert routes == sorted(routes)
    assert routes[-1] == "dual"
    assert relative(chain[-1].coef, lv.ridge(X[12:], y[12:]).coef) <= FLOOR
    assert lv.split(lv.ridge(X, y), range(100)).retrained.solver == "dual"
    assert lv.leave_out(model).hat.max() < 1
    assert model.forget([0]).solver == "dual"
    assert model.forget([0], solver="cg").solver == "cg"


def test_small_or_slowly_converging_problems_are_factored():
    assert lv.ridge(*words(100, 200)).solver == "dual"
    assert lv.ridge(*words(700, 2_000, (40,))).solver == "dual"
    X, y = words(2_500, 800)
    assert lv.ridge(X, y, 0.0).solver != "cg"
    assert lv.ridge(X[:, :700] + 0.999 * X[:, 1:701], y, 1e-9).solver == "cholesky"


def test_past_the_size_of_a_factor(monkeypatch, tmp_path):
    X, y = words(900, 800)
    monkeypatch.setattr(arrays, "DENSE_LIMIT", 8 * 600**2)
    smaller = lv.ridge(X, y).forget([0])
    expected = lv.ridge(X[2:], y[2:]).coef
    smaller.save(tmp_path / "model.npz")
    loaded = lv.load(tmp_path / "model.npz")
    for copy in (pickle.loads(pickle.dumps(smaller)), loaded.attach(X, y)):
        assert relative(copy.forget([1]).coef, expected) <= FLOOR
    with pytest.raises(lv.PrecisionError, match="attach"):
        loaded.forget([1], X=X[[1]], y=y[[1]])
    split = lv.split(smaller, [1])
    for job in (
        lambda: lv.leave_out(smaller).hat,
        lambda: lv.ridge(X, y, 0.0),
        lambda: split.gap(lv.Projected(0.01)),
    ):
        with pytest.raises(MemoryError, match="A factor of X"):
            job()
    with pytest.raises(MemoryError, match=r"split\.run"):
        split.forecast_run(lv.GradDiff(0.01))
    empty = lv.ridge(sp.csr_array(X.shape), y)
    assert (empty.coef.any(), empty.intercept) == (False, pytest.approx(y.mean(), FLOOR))
    with pytest.raises(MemoryError, match="whitened forget rows"):
        lv.split(smaller, range(1, 300))
    monkeypatch.setattr(implicit, "MOST", 3)
    for job in (lambda: lv.ridge(X, y), lambda: split._local.factor.whiten(np.ones((1, 801)))):
        with pytest.raises(lv.PrecisionError, match="too ill-conditioned"):
            job()


def test_a_saved_model_still_forgets_without_its_rows(tmp_path):
    X, y = words(2_500, 800)
    model = lv.ridge(X, y)
    model.save(tmp_path / "model.npz")
    smaller = lv.load(tmp_path / "model.npz").forget(ROWS, X=X[ROWS], y=y[ROWS])
    assert model.solver == "cg"
    assert relative(smaller.coef, model.forget(ROWS, solver="cg").coef) <= FLOOR


def test_a_changed_row_is_refused():
    X, y = words(700, 2_000)
    model = lv.ridge(X, y)
    split = lv.split(model, [0])
    X.data[-1] += 1
    for job in (lambda: model.forget([0]), lambda: split.K_rf):
        with pytest.raises(ValueError, match="Row 699 of X has changed"):
            job()
