"""How a run reads its own trace: where it stops, what it is called, and its default rate."""

import numpy as np
import pytest

import leverage as lv
from leverage.analysis.objective import Stretch
from leverage.analysis.run import CONVERGED, DIVERGED, Run
from tests.methods.problems import case


def traced(c, forget, retain, gradient, length):
    """The run with these figures, recorded in stretches of this length."""
    figures = np.array([np.ones(len(forget)), forget, retain, gradient])
    steps, thetas = np.arange(len(forget)), [c.retrained + step for step in range(len(forget))]
    parts = [slice(top, top + length) for top in steps[::length]]
    stretches = (Stretch(steps[part], thetas[part], figures[:, part]) for part in parts)
    run = Run._of(c.split._local, lv.GradDiff(0.1), stretches, 1.0, "observed")
    assert np.array_equal(c.theta(run.model), thetas[run.steps[-1]])
    assert np.array_equal(c.theta(run.best_model), thetas[run.best_step])
    return run


@pytest.mark.parametrize("length", [1, 2, 9])
@pytest.mark.parametrize("side", [0, 1])
def test_a_run_ends_before_the_first_gap_far_beyond_its_residuals_and_its_start(side, length):
    c, gaps = case(0), np.array([[9.0, 1, 2, 0, 0, 0], [3.0, 5, 1, 0, 0, 0]])
    limit = DIVERGED * (np.sqrt(np.mean(c.residual(c.retrained) ** 2)) + 3)
    limit += DIVERGED * np.sqrt(np.mean(c.split._local.at_forget.outputs**2))
    gaps[side, 3:5] = 0.99 * limit, 1.01 * limit
    run = traced(c, *gaps, np.ones(6), length)
    assert (run.status, run.steps.tolist(), run.best_step) == ("diverged", [0, 1, 2, 3], 2)


@pytest.mark.parametrize("length", [1, 9])
def test_the_start_is_kept_whatever_its_figures(length):
    run = traced(case(0), [1e30, 1e30], [1, 1], [1, 1], length)
    assert (run.status, run.steps.tolist()) == ("diverged", [0])


@pytest.mark.parametrize(("share", "status"), [(0.9, "converged"), (1.1, "unfinished")])
def test_convergence_is_judged_against_the_largest_gradient(share, status):
    assert traced(case(0), [1] * 3, [1] * 3, [2, 50, 50 * share * CONVERGED], 2).status == status


@pytest.mark.parametrize("shape", [{"c": 2, "weighted": True}, {"n": 12, "d": 30, "alpha": 30.0}])
def test_the_default_rate_is_the_inverse_of_the_largest_curvature(shape):
    c = case(1, offset=1.0, **shape)
    lr = c.split.run(lv.GradDiff(0.0), 1).lr
    assert lr == pytest.approx(c.n / np.linalg.norm(c.H, 2), 0.01)
