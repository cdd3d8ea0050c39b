"""Rare branches of the factors and iterations, each reached on purpose."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from leverage.linalg import compensated, krylov
from leverage.linalg.spectrum import Spectrum
from leverage.linalg.subspace import RowSpace
from tests.linalg.test_iterative import pencil
from tests.ridge.measures import coef_excess
from tests.ridge.oracles import EPS, rational, relative, rounded
from tests.ridge.problems import around
from tests.ridge.test_routes import ordinary


@pytest.mark.parametrize("size", [1, 3, 10, 49])
def test_equal_eigenvalues_hold_a_share_that_rounding_does_not_raise(size):
    spectrum = Spectrum(np.full(size, 0.1), np.eye(size))
    counts = [spectrum.leading(k / size, spectrum.values.sum()) for k in range(size + 1)]
    assert counts == list(range(size + 1))


@pytest.mark.parametrize("seed", range(4))
def test_a_column_outside_every_dependency_has_no_part_in_the_null_space(seed):
    X = np.random.default_rng(seed).normal(size=(20, 4)) * [1e-9, 1, 1, 1e9]
    X = np.c_[X, X[:, 1] - 3 * X[:, 2]]
    space = RowSpace.of(X, np.empty((0, 5)), np.linalg.norm(X, axis=0), 20)
    null = space.reject(np.eye(5))
    assert not null[[0, 3]].any()
    assert relative(null, np.outer(*[np.array([0, 1, -3, 0, -1])] * 2) / 11) <= 30 * EPS


@pytest.mark.parametrize("cause", ["row", "weight", "both"])
@pytest.mark.parametrize("empty", [0, 14])
def test_one_row_that_dwarfs_the_others_does_not_lower_the_rank(cause, empty):
    rng = np.random.default_rng(0)
    X, weights = rng.integers(1, 9, (20, 3)) * 1.0, np.ones(20)
    X[1 : 1 + empty] = 0.0
    X[0] *= {"row": 2.0**60, "weight": 1.0, "both": 2.0**30}[cause]
    weights[0] = {"row": 1.0, "weight": 2.0**120, "both": 2.0**60}[cause]
    case = around(rng, np.c_[X, X[:, 0]], alpha=0.0, intercept=False, weights=weights)
    assert case.fit("svd")._solution.space.basis.shape == (4, 3)


def test_sliced_products_are_exact_for_one_long_sparse_row_among_short_ones():
    rng = np.random.default_rng(0)
    A, v = np.eye(3, 4000), rng.uniform(0.9, 1, (4000, 1))
    A[0] = rng.uniform(0.9, 1, 4000)
    high, low = compensated.total(compensated.Sliced(scipy.sparse.csr_array(A)).times(v))
    left = rounded(rational(A) * rational(v) - rational(high) - rational(low))
    assert (np.abs(left) <= compensated.GAIN * EPS * high).all()


@pytest.mark.parametrize("solver", ["cholesky", "qr", "cg"])
def test_a_precise_correction_carries_its_tail_on(solver):
    """The fit is close, so that the rounding of its residuals is far below that of θ."""
    rng = np.random.default_rng(0)
    case = around(rng, rng.normal(size=(40, 5)), noise=1e-4, alpha=1e-3, intercept=False)
    form = scipy.sparse.csr_array if solver == "cg" else np.asarray
    solution = replace(case, X=form(case.X)).fit(solver)._solution
    tail = np.zeros_like(solution.theta)
    for _ in range(2):
        solution, tail = solution.corrected(tail)
        left = rounded(case.original._coef - rational(solution.theta) - rational(tail))
        assert np.abs(left).max() <= EPS / 100 * np.abs(solution.theta).max()


def test_rows_of_zeros_and_rows_without_weight_change_no_fit_of_least_norm():
    case = ordinary("svd", False, True, dependent=True)
    case.X[:25], case.X[-1], case.weights[-1] = 0.0, 1e20, 0.0
    assert coef_excess(case.fit(), case.original) <= 1


def test_an_iteration_that_cannot_finish_raises(monkeypatch):
    rng = np.random.default_rng(0)
    (H, F, limit), (start, right) = pencil(rng), rng.normal(size=(2, 12))
    with monkeypatch.context() as patch:
        patch.setattr(krylov, "TOLERANCE", 0.0)
        patch.setattr(krylov, "solve", lambda *_: rng.normal(size=100))
        with pytest.raises(krylov.NoConvergenceError, match="stalled"):
            krylov.resolve(np.asarray, np.zeros_like, np.ones(1), *rng.normal(size=(2, 100)))
    wrong = krylov.Top(0.1 / limit, 0.0, start)
    monkeypatch.setattr(krylov, "top", lambda *_, **__: wrong)
    with pytest.raises(krylov.NoConvergenceError, match="limit could not be found"):
        krylov.below_limit(H.dot, F.dot, np.array([2 * limit]), right, right, None, wrong)


def test_a_known_direction_of_negative_curvature_is_seen_without_a_solve(monkeypatch):
    monkeypatch.setattr(krylov, "solve", None)
    with pytest.raises(krylov.NegativeCurvatureError):
        krylov.resolve(np.asarray, np.asarray, np.array([2.0]), *np.ones((2, 3)), known=np.ones(3))


@pytest.mark.parametrize("weights", [[1.0, 0.01, 1.0], [0.01, 0.02, 0.01], [1.0, 1.0, 0.0]])
def test_the_bounds_are_their_formula_where_only_some_weights_are_one(weights):
    case = around(np.random.default_rng(0), np.random.default_rng(1).normal(size=(9, 4)), m=3)
    (F, y, _), root = case.part(case.rows), np.sqrt(weights)
    rho = case.retrained.rho_max(F, np.array(weights)) / 2
    gap, K = case.split().gap(lv.GradDiff(rho, weights)), case.retrained.leverage(case.X, F) * root
    push = 2 * rho * np.linalg.norm(root * case.retrained.residual(F, y)[:, 0])
    for bound, rows in ((gap.bound_forget, case.rows), (gap.bound_retain, case.kept)):
        assert 0 <= bound / (push * np.linalg.norm(K[rows], 2) / len(rows) ** 0.5) - 1 <= 1e-6
