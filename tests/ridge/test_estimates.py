"""The estimates that choose a route, where rounding is large enough to measure them against."""

from dataclasses import replace

import numpy as np
import pytest

import leverage as lv
from leverage.linalg import snapshot
from leverage.linalg.solution import TOLERANCE
from leverage.linalg.solvers import SOLVERS, dual
from tests.ridge.measures import estimate_ratio
from tests.ridge.oracles import EPS, THRESHOLD, relative
from tests.ridge.problems import around, hard, matrix
from tests.ridge.test_routes import chain, estimates, ordinary, rescaled

DIRECT = [name for name in SOLVERS if name != "cg"]  # it reports bounds; see test_iterative.py


def strained(cause, solver, seed):
    """Several digits go, for one cause at a time, but not so many that the route gives up."""
    rng = np.random.default_rng(seed)
    n, d = (10, 16) if solver == "dual" else (40, 5)
    X = matrix(rng, n, d, 1e4 if cause == "condition" else 2) * n**0.5
    case = around(rng, X, 3, alpha=1e-9, intercept=bool(seed % 2))
    if cause == "huge row":
        X[case.rows[-1]] *= 1e3
    elif cause == "huge target":
        case.y[case.rows[-1]] = -1e8
    elif cause == "empty column":
        X[case.kept, 0] *= 1e-3
    elif cause == "offsets":
        case = replace(case, X=X - 1e4 * case.intercept, y=case.y - 1e6)
    return case


@pytest.mark.parametrize("solver", [name for name in DIRECT if name != "cholesky"])
@pytest.mark.parametrize(
    "cause", ["condition", "huge row", "huge target", "empty column", "offsets"]
)
def test_estimates_are_honest_and_not_idle(cause, solver):
    """None is under a thirtieth of the true error, or always four digits above it."""
    ratios = []
    for seed in range(6):
        case = strained(cause, solver, seed)
        model, found = chain(case, solver)
        solution, (F, y, _) = found[-1], case.part(case.rows)
        exact, rows = case.exact(solution.problem.rows.ids), solution.problem.frame.design(F)
        white, leverage = solution.factor.whiten(rows), exact.leverage(F, F).diagonal()
        residual, error = solution.residual(model._rows.take(case.rows), 1.0)
        misses = np.abs(np.square(white).sum(axis=1) / leverage - 1)
        ratios.append(
            [
                estimate_ratio(model._holding(solution), exact),
                misses.max() / solution.leverage_error(rows, white),
                relative(residual, exact.residual(F, y)) / (error + EPS),
            ]
        )
        sharp, error = solution.residual(model._rows.take(case.rows), 1e-13)
        assert relative(sharp, exact.residual(F, y)) <= THRESHOLD * error <= THRESHOLD * 1e-12
    assert np.max(ratios) <= THRESHOLD
    assert np.max(ratios, axis=0).min() >= 1e-4


@pytest.mark.parametrize("solver", DIRECT)
@pytest.mark.parametrize("dependent", [False, True])
def test_estimates_depend_on_no_sign_and_judge_the_worst_output(solver, dependent):
    case = ordinary(solver, False, True, dependent)
    figures = estimates(case, solver)
    for change in ({"x": -1.0}, {"y": -1.0}):
        np.testing.assert_allclose(estimates(rescaled(case, **change), solver), figures, 0.01)
    for column in range(2):
        alone = estimates(replace(case, y=case.y[:, [column, column]]), solver)
        assert (alone[::4] <= 2 * figures[::4]).all()


def test_a_leverage_that_float64_cannot_hold_is_refused():
    model = lv.ridge([[1.0, 0.0], [2.0, 0.0], [1.0, 1e100]], [0.0, 1.0, 2.0], 1e-120)
    with pytest.raises(lv.PrecisionError, match="leverage of a forget row"):
        lv.split(model, [2])


@pytest.mark.parametrize("solver", ["woodbury", "downdate"])
def test_a_snapshot_keeps_the_rounding_of_its_sums(solver):
    case = ordinary(solver, True, True)
    last = chain(case, solver)[1][-1]
    worn = replace(last, unit=100 * last.unit)
    back = snapshot.restore(snapshot.take(worn, None, 0.5), last.problem.rows, case.alpha)
    assert back.unit == pytest.approx(worn.unit, 0.01, 0)


def test_the_dual_form_gives_up_where_refinement_does_not_help(monkeypatch):
    monkeypatch.setattr(dual, "TOLERANCE", 0.0)
    assert ordinary("dual", True, False).fit().solver in ("qr", "svd")


def test_the_relative_error_of_a_wide_leverage_ignores_the_size_of_the_row():
    model = ordinary("dual", False, False).fit()
    rows = model._rows.take(np.arange(1)).x
    solution = replace(model._solution, condition=1e3 / model._solution.unit)
    white = solution.factor.whiten(rows)
    sizes = [solution.leverage_error(k * rows, k * white) for k in (1, 2.0**20)]
    assert sizes[0] == pytest.approx(sizes[1], 1e-6, 0)


@pytest.mark.parametrize("solver", ["woodbury", "downdate", "cholesky"])
def test_unlucky_probes_do_not_spoil_the_limit(solver):
    """Here all the probes lie nearly at right angles to the top mode."""
    case = hard(659)
    exact = case.retrained.rho_max(case.part(case.rows)[0], None)
    assert relative(case.split(solver).rho_max, exact) <= TOLERANCE
