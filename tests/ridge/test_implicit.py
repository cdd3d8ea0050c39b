"""The parts behind conjugate gradients, whose bounds are too wide to show a fault in a model."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from leverage.linalg import implicit
from leverage.linalg.solvers import iterative
from tests.ridge.oracles import FLOOR, relative
from tests.ridge.test_iterative import words

each_intercept = pytest.mark.parametrize("intercept", [False, True])


def solved(intercept, heavy=()):
    """A weighted fit with columns of these sizes beside the words, and its curvature."""
    X, y = words(60, 40)
    extra = np.random.default_rng(1).gamma(2, size=(60, len(heavy))) * heavy
    X, weights = scipy.sparse.hstack([X, scipy.sparse.csr_array(extra)], "csr"), np.arange(60) / 19
    solution = lv.ridge(X, y, 0.3, intercept=intercept, sample_weight=weights, solver="cg")._at_hand
    return solution, solution.problem.moments()[0] + np.diag(solution.problem.penalty)


def centred(H, intercept):
    """The curvature of the coefficients, with the intercept eliminated."""
    return H[1:, 1:] - np.outer(H[0, 1:], H[0, 1:]) / H[0, 0] if intercept else H


@each_intercept
@pytest.mark.parametrize("heavy", [(), (1e3,), (1e3, 1e6)])
def test_the_diagonal_lies_below_the_curvature_and_follows_heavy_columns(heavy, intercept):
    solution, H = solved(intercept, heavy)
    operator, H = solution.factor.operator(1), centred(H, intercept)
    floor, spread = operator.floor[:, 0] ** 2, H.diagonal() - 0.3
    assert np.linalg.eigvalsh(H / np.outer(floor, floor) ** 0.5)[0] >= 1 - 1e-9
    assert floor[:40] == pytest.approx(0.15 if heavy else 0.3)
    light = spread[:40].sum()
    assert operator.diagonal[:, 0] == pytest.approx(np.maximum(spread, light / 60) + 0.3)
    if heavy:
        least = np.linalg.eigvalsh(H[40:, 40:] / np.outer(spread[40:], spread[40:]) ** 0.5)[0]
        assert floor[40:] == pytest.approx(0.3 + least * spread[40:] / (1 + light / 0.15), 1e-4)


@each_intercept
def test_the_probes_and_the_bound_stand_for_one_matrix_above_the_inverse(intercept, monkeypatch):
    monkeypatch.setattr(iterative, "gaussian", lambda size, _: np.eye(size))
    monkeypatch.setattr(iterative.Iterate, "error", 1e-13)
    solution, H = solved(intercept, (1e3,))
    probes, right = solution.probes, np.random.default_rng(2).normal(size=(len(H), 3))
    bound = solution.factor.operator(1).bound(right)
    assert np.linalg.norm(probes.T @ right, axis=0) == pytest.approx(bound)
    assert np.linalg.eigvalsh(probes.T @ H @ probes)[0] >= 1 - 1e-9
    units = np.sqrt(centred(H, intercept).diagonal())
    assert solution.condition**2 >= np.linalg.cond(centred(H, intercept) / np.outer(units, units))


@each_intercept
@pytest.mark.parametrize("size", [2.0**-400, 1.0, 2.0**400])
def test_solved_rows_serve_their_span_and_leave_the_rest_to_a_solve(size, intercept, monkeypatch):
    (solution, H), rng = solved(intercept), np.random.default_rng(2)
    rows = rng.normal(size=(3, len(H))) * [[1e-6], [1], [1e6]]
    factor = solution.factor.spanned(rows := np.vstack([rows, rows[1], 0 * rows[1]]))
    steps, other = np.linalg.solve(H, rows.T), factor.whiten(np.ones((1, len(H)))).T
    assert relative(factor.white @ factor.white.T, rows @ steps) <= 10 * FLOOR
    found = factor.base.unwhiten(-size * other) / -size
    assert relative(H @ found, np.ones(len(H))) <= 1e-9
    mixed = factor.unwhiten(np.c_[factor.white[1], factor.white[1] + 1e-7 * other[:, 0]])
    assert relative(mixed[:, 1], steps[:, 1] + 1e-7 * found[:, 0]) <= 10 * FLOOR
    monkeypatch.setattr(implicit.Operator, "solve", None)
    for ours, exact in zip(factor.unwhiten(factor.white.T).T, steps.T, strict=True):
        assert relative(ours, exact) <= 10 * FLOOR


def test_a_solve_gives_up_after_its_last_step():
    solution, H = solved(True)
    operator, right = solution.factor.operator(1), np.ones((len(H), 1))
    operator.solve(right)
    assert 5 < operator.steps <= len(H) + 1
    implicit.Operator(solution.problem, operator.steps).solve(right)
    with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
        implicit.Operator(solution.problem, operator.steps - 1).solve(right)


def test_many_right_sides_may_take_as_many_steps_each_as_one(monkeypatch):
    solution, H = solved(True)
    operator, count = solution.factor.operator(1), 6 * implicit.WIDTH
    right = np.random.default_rng(2).normal(size=(len(H), count))
    operator.solve(right[:, :1])
    monkeypatch.setattr(implicit, "MOST", 3 * operator.steps)
    assert relative(solution.factor.spanned(right.T).steps, np.linalg.solve(H, right)) <= 1e-9
    monkeypatch.setattr(iterative, "factor_cost", lambda _: np.inf)
    X, y = words(60, 40)[0], np.random.default_rng(3).normal(size=(60, count))
    found = lv.ridge(X, y, solver="cg")
    assert found.solver == "cg"
    assert relative(found.coef, lv.ridge(X.toarray(), y).coef) <= FLOOR


def test_solves_are_booked_until_they_have_cost_a_factor():
    solution = solved(True)[0]
    solution = replace(solution, seconds=iterative.factor_cost(solution.problem) / 6.5, spent=[])
    assert [solution.affords(solves) for solves in (2, 2, 0, 5, 0)] == [1, 1, 0, 1, 0]
