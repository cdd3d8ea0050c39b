"""Each route alone, and its error estimate: a fault in either only sends `auto` somewhere else."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from leverage.linalg import snapshot, solvers
from leverage.linalg.problem import Problem
from leverage.linalg.solution import PROBES, TOLERANCE
from leverage.linalg.solvers import SOLVERS
from leverage.linalg.solvers.base import Deletion
from tests.ridge.measures import estimate_ratio
from tests.ridge.oracles import EPS, FLOOR, THRESHOLD, relative
from tests.ridge.problems import around, hard_cases

UPDATES = [name for name in SOLVERS if SOLVERS[name].update]
each_kind = pytest.mark.parametrize(
    ("intercept", "weighted"), [(False, False), (True, False), (True, True), (False, True)]
)


def ordinary(solver, intercept, weighted, dependent=False, alpha=0.7, seed=0):
    rng = np.random.default_rng(seed)
    n, d = (14, 25) if solver == "dual" else (40, 5)
    X = rng.normal(size=(n, d)) * rng.uniform(0.5, 2, d) + 2
    if dependent:
        X[:, 0], alpha = 2 * X[:, 1], 0.0
    weights = rng.uniform(0.2, 3, n) if weighted else None
    return around(rng, X, 4, 2, alpha=alpha, intercept=intercept, weights=weights)


def deletion(model, solution, rows):
    *parts, ranks = solution.problem.rows.divide(rows)
    gone, rest = (Problem(part, model.alpha, solution.problem.frame) for part in parts)
    return Deletion(solution, gone, rest, ranks)


def chain(case, solver, sparse=False):
    """A fit and two deletions by one route, with no rule around them."""
    model = replace(case, X=scipy.sparse.csr_array(case.X) if sparse else case.X).fit(solver)
    found = [model._at_hand]
    for rows in np.split(case.rows, [1]) if solver in UPDATES else ():
        found.append(SOLVERS[solver].update(deletion(model, found[-1], rows)))
    return model, found


def miss(model, solution, exact):
    model = model._holding(solution)
    return relative(np.r_[model.coef.T, [model.intercept]], np.r_[exact.coef, [exact.intercept]])


@each_kind
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("variant", ["plain", "sparse", "dependent", "no penalty"])
def test_a_route_needs_no_help_on_ordinary_rows(solver, intercept, weighted, variant, small_blocks):
    alpha, dependent = 0.7 * (variant != "no penalty"), variant == "dependent"
    case = ordinary(solver, intercept, weighted, dependent, alpha)
    model, found = chain(case, solver, variant == "sparse")
    if not dependent and (alpha or solver != "cg"):
        assert model.solver == ("cholesky" if solver in ("woodbury", "downdate") else solver)
    assert model.forget(case.rows, solver=solver).solver == found[-1].solver
    for solution in (found[0], found[-1]):
        exact = case.exact(solution.problem.rows.ids)
        assert miss(model, solution, exact) <= FLOOR
        assert EPS <= solution.error <= TOLERANCE
        assert estimate_ratio(model._holding(solution), exact) <= THRESHOLD
        rows = solution.problem.frame.design(case.X[:6] + 0.1 * bool(case.alpha))
        white = solution.factor.whiten(rows)
        if case.alpha or solver != "dual":
            X = case.X[:6] + 0.1 * bool(case.alpha)
            error = relative(white @ white.T, exact.leverage(X, X))
            assert error <= THRESHOLD * solution.leverage_error(rows, white) <= 1e-9
        if solution.gram is not None:
            A = solution.problem.frame.design(case.X[solution.problem.rows.ids])
            assert relative(solution.plain_gram.dense(), A.T @ A) <= FLOOR


@each_kind
@pytest.mark.parametrize("solver", ["cholesky", "qr", "dual", "svd"])
@pytest.mark.parametrize("precise", [False, True])
def test_one_correction_repairs_a_wrong_solution(solver, intercept, weighted, precise):
    case = ordinary(solver, intercept, weighted, dependent=solver == "svd")
    model = case.fit(solver)
    solution, wrong = model._solution, replace(case, y=case.y + np.cos(case.X[:, 2:4])).fit(solver)
    spoiled = replace(wrong._solution, problem=solution.problem, factor=solution.factor)
    if precise:  # this pass also sees what lies outside the span of the rows
        spoiled = replace(spoiled, theta=spoiled.theta + 0.01)
    better, tail = spoiled.corrected(np.zeros_like(solution.theta) if precise else None)
    assert miss(model, better, case.original) <= FLOOR
    assert (np.abs(tail) <= EPS * np.abs(better.theta)).all()
    assert estimate_ratio(model._holding(better), case.original) <= THRESHOLD
    if precise:
        best = better.corrected(tail)[0]
        assert miss(model, best, case.original) <= THRESHOLD * EPS
        assert best.error <= THRESHOLD * EPS
    elif solver == "svd":  # a plain pass is blind to the null space, and its step leaks into it
        assert (better.noise[2] > spoiled.noise[2]).all()


@each_kind
def test_a_gradient_in_the_null_space_spoils_no_fit_or_estimate(intercept, weighted):
    """Its product with its step is rounding alone, and negative about once in 1,000."""
    case = ordinary("svd", intercept, weighted, dependent=True)
    case.X[:] = np.round(64 * case.X) / 64
    case.X[:, 0] = case.X[:, 1:] @ [3, -1, 2, -5]
    solution = replace(case, y=np.tile(case.y, 2000)).fit("svd")._solution
    null = np.r_[[0.0] * intercept, -1, 3, -1, 2, -5]
    descent = np.outer(null, np.random.default_rng(0).normal(size=4000))
    moved = solution.stepped(descent, solution.problem.descent(solution.theta)[1], None)[0]
    assert relative(moved.theta, solution.theta) <= FLOOR
    assert moved.error <= TOLERANCE


@each_kind
@pytest.mark.parametrize("solver", ["woodbury", "downdate"])
def test_probes_are_solved_for_by_the_new_curvature(solver, intercept, weighted):
    case = ordinary(solver, intercept, weighted)
    first, _, last = chain(case, solver)[1]
    before, after = (
        (s.problem.moments()[0] + np.diag(s.problem.penalty)) @ s.probes for s in (first, last)
    )
    assert relative(after, before) <= FLOOR
    assert (last.noise > first.noise).all()
    # An error is twice the mean size on the probes, and the kinds of noise add up.
    probed = np.repeat([[-1.0, 3.0]], PROBES, axis=1)
    assert relative(last.spread(probed), 2 * (last.noise[0] + 3 * last.noise[1])) <= FLOOR


def rescaled(case, x=1.0, y=1.0, w=1.0):
    weights = np.ones(len(case.X)) if case.weights is None else case.weights
    return replace(
        case, X=case.X * x, y=case.y * y, weights=weights * w, alpha=case.alpha * w * x * x
    )


def estimates(case, solver):
    """Every relative error that a route reports about itself."""
    model, found = chain(case, solver)
    found += [found[-1].corrected(tail)[0] for tail in (None, 0 * found[-1].theta)]
    if found[0].gram is not None and found[0].space is None and solver != "dual":
        last = found[-3]
        found.append(
            snapshot.restore(snapshot.take(last, None, 0.5), last.problem.rows, case.alpha)
        )
    figures, gone = [], model._rows.take(case.rows)
    for solution in found:
        rows = solution.problem.frame.design(gone.x)
        error = min(solution.leverage_error(rows, solution.factor.whiten(rows)), 1.0)
        figures += [solution.error, solution.defect, error, solution.residual(gone, 1e-9)[1]]
    return np.array(figures)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("dependent", [False, True])
def test_a_relative_error_has_no_units(solver, intercept, dependent):
    """Powers of two change no rounding, so an estimate that moves has a term of wrong dimension."""
    case = ordinary(solver, intercept, True, dependent)
    figures = estimates(case, solver)
    for units in (2.0**-20, 2.0**20):
        for name in "yw" if intercept else "xyw":  # an intercept has the units of y alone
            moved = estimates(rescaled(case, **{name: units}), solver)
            np.testing.assert_allclose(moved, figures, 0.01, err_msg=name)


@given(hard_cases(), st.sampled_from([2.0**-30, 2.0**30]))
def test_units_change_neither_the_route_nor_the_bounds(case, units):
    def figures(case, size):
        split = case.split()
        found = [split.rho_max]
        if 0 < split.rho_max < np.inf:
            gap = split.gap(lv.GradDiff(split.rho_max / 2))
            found += [gap.bound_forget / size, gap.bound_retain / size]
        return split.model.solver, split.retrained.solver, found

    *routes, sizes = figures(rescaled(case), 1.0)
    assert figures(rescaled(case, y=units), units) == (*routes, pytest.approx(sizes, 1e-6, 0))


@pytest.mark.parametrize("solver", UPDATES)
def test_a_loss_of_digits_is_refined_away_without_a_refit(solver, monkeypatch):
    case = ordinary(solver, True, False)
    case.y[case.rows[0]] = 1e7
    model = case.fit(solver)
    monkeypatch.setattr(solvers, "fit", None)
    smaller = model.forget(case.rows, solver=solver)
    assert smaller.solver == solver
    assert miss(smaller, smaller._solution, case.retrained) <= FLOOR


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("weighted", [False, True])
def test_full_one_hot_columns_need_no_precise_pass(form, weighted, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(3)[rng.integers(3, size=200)], rng.normal(5, size=200), np.full(200, 0.1)]
    weights = rng.uniform(0.1, 3, 200) if weighted else None
    case = around(rng, X, 4, 2, alpha=1e-3, weights=weights)
    monkeypatch.setattr(Problem, "descent", None)
    monkeypatch.setattr(Problem, "precise_descent", None)
    model = replace(case, X=form(X)).fit()
    assert estimate_ratio(model, case.original) <= 1
    assert model.error <= TOLERANCE / 2
    assert not model.coef[:, -1].any()


@each_kind
def test_one_dual_solve_meets_its_equations_after_deletions(intercept, weighted):
    case = ordinary("dual", intercept, weighted)
    solution = chain(case, "dual")[1][-1]
    kernel, (X, y, _) = solution.factor, rescaled(case).part(case.kept)
    root, sums = np.sqrt(rescaled(case).weights[case.kept, None]), np.ones((int(intercept), 2))
    rows, ones = root * solution.problem.frame.centre(X), root[:, : int(intercept)]
    assert relative(kernel.dead.T @ kernel.dead, np.eye(len(case.rows))) <= THRESHOLD * EPS
    for dual, level, *_ in (kernel._solve(y, sums), kernel.solved(y, sums)):
        assert relative(rows @ (rows.T @ dual) + case.alpha * dual + ones @ level, y) <= FLOOR
        assert relative(ones.T @ dual, sums) <= FLOOR


@each_kind
@pytest.mark.parametrize("solver", ["woodbury", "downdate"])
def test_a_snapshot_holds_the_gram_matrices_of_the_rows_that_remain(solver, intercept, weighted):
    case = ordinary(solver, intercept, weighted)
    model, (*_, last) = chain(case, solver)
    X, _, w = rescaled(case).part(case.kept)
    back = snapshot.restore(snapshot.take(last, None, 0.5), last.problem.rows, case.alpha)
    A = np.c_[np.ones((len(X), int(intercept))), X - intercept * (w @ X) / w.sum()]
    assert snapshot.faithful(last)
    assert relative(back.gram.dense(), A.T * w @ A) <= FLOOR
    assert relative(back.plain_gram.dense(), A.T @ A) <= FLOOR
    assert miss(model, back, case.retrained) <= FLOOR
    assert last.error / 4 <= back.error <= 4 * last.error
    case.X[case.rows[0], 2] = 100.0  # the rounding of this entry would stay behind
    assert not snapshot.faithful(chain(case, solver)[1][-1])
