"""Each part of training alone: a later stage repairs the faults of an earlier one, but slowly."""

from itertools import pairwise

import numpy as np
import pytest

import leverage as lv
from leverage.linalg.arrays import EPS
from leverage.models import training
from leverage.models.linearised import Batches
from leverage.models.training import BASIN, STATIONARY, Point
from tests.network.cases import THRESHOLD, Oracle, data, ratio


class Place:
    """A point with weighted rows, and its gradient and Hessian by autodiff."""

    def __init__(self, hidden=(), classify=False, steps=0, size=1.0):
        self.w = size * np.linspace(0.2, 3, 40)
        X, y = data(0, classify)
        self.model = lv.mlp(X, y, hidden, alpha=size / 2, sample_weight=self.w, steps=steps)
        self.theta = self.model._theta
        self.point = Point(Batches(self.model, self.model._rows), self.theta)
        self.oracle, self.penalty = Oracle(self.model, range(40), self.theta), size / 2
        self.gradient = self.oracle.gradient + self.penalty * self.theta
        self.H = self.oracle.hessian + self.penalty * np.eye(len(self.theta))


@pytest.mark.parametrize("classify", [False, True])
def test_what_a_point_knows(classify):
    at = Place((3,), classify)
    point, oracle = at.point, at.oracle
    value = oracle.loss(oracle.f(oracle.theta)).item() + at.penalty * at.theta @ at.theta / 2
    terms = at.penalty * np.linalg.norm(at.theta) + np.linalg.norm(oracle.delta)
    assert ratio(point.value, value, 40 * EPS) < THRESHOLD
    assert ratio(point.left, np.linalg.norm(at.gradient) / terms, 40 * EPS) < THRESHOLD
    values = np.linalg.eigvals(point.precondition(oracle.ggn + at.penalty * np.eye(len(at.H))))
    assert 1 / 8 < values.real.min() <= values.real.max() <= 1


@pytest.mark.parametrize(("reach", "length"), [(0.5, 1), (1.9, 1), (2, 1 / 4), (20, 1 / 16)])
def test_backtracking_takes_the_first_step_that_lowers_the_objective_enough(reach, length):
    """On a quadratic, twice the Newton step comes back to the same value."""
    at = Place()
    direction = -reach * np.linalg.solve(at.H, at.gradient)
    assert np.array_equal(at.point.along(direction).theta, at.theta + length * direction)
    assert at.point.along(-direction) is None


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_where_the_objective_is_lost_in_rounding_the_gradient_decides(size):
    at = Place(steps=100, size=size)
    away = np.full(len(at.theta), 1e-10)
    near = Point(at.point.rows.batches, at.theta + away)
    assert np.array_equal(near.along(-away).theta, near.theta - away)
    assert near.along(-2.5 * away) is None


@pytest.mark.parametrize("distance", [1.0, 1e-4, 1e-8])
def test_conjugate_gradients_stop_at_the_first_step_that_meets_their_goal(distance):
    at = Place(steps=100)
    away = distance * np.random.default_rng(0).normal(size=len(at.theta))
    here, scales = Point(at.point.rows.batches, at.theta + away), np.geomspace(1, 9, len(away))
    goal = here.size * max(min(0.1, here.left**0.5), STATIONARY / here.left / 10)
    step, used = training._newton_step(here, 99, scales.__mul__)
    early, spent = training._newton_step(here, used - 1, scales.__mul__)
    left, more = (np.linalg.norm(at.H @ s + here.gradient) for s in (step, early))
    assert left <= goal < more
    assert spent == used - 1 < len(away)


def test_negative_curvature_gives_a_long_step_downhill():
    at = Place((3,))
    values, vectors = np.linalg.eigh(at.H)
    down = vectors[:, :1] @ vectors[:, :1].T
    step, used = training._newton_step(at.point, 99, down.dot)
    assert (values[0] < 0, used, step @ at.gradient < 0) == (True, 1, True)
    assert np.linalg.norm(step) == pytest.approx(np.linalg.norm(at.theta) / 10)


def test_quasi_newton_steps_descend_and_stop_in_the_basin_or_without_progress():
    start = Place((3,), True).point
    path = [training._quasi_newton(start, steps, 0.0) for steps in range(4)]
    assert path[0] is start
    assert all(after.value < before.value for before, after in pairwise(path))
    assert BASIN / 30 < training._quasi_newton(start, 200, 0.0).left <= BASIN
    start, pairs = Place((4, 4), size=0.1).point, ((60, 1e9), (50, 0.0), (60, 0.0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "BASIN", 0.0)
        idle, fifty, more = (training._quasi_newton(start, *pair) for pair in pairs)
    assert np.array_equal(idle.theta, fifty.theta)
    assert more.value < fifty.value


@pytest.mark.parametrize("smooth", [False, True])
def test_newton_steps_keep_to_their_budget_and_give_up_on_a_kink(smooth, monkeypatch):
    at, budgets = Place(), []

    def short(here, budget, precondition):
        budgets.append(budget)
        return -np.linalg.solve(at.H, here.gradient) / 4, 7

    monkeypatch.setattr(training, "_newton_step", short)
    monkeypatch.setattr(training, "_quasi_newton", lambda here, *_: here)
    end = training.train(at.point.rows.batches, at.theta, 2, smooth)
    assert budgets == ([20, 13, 6] if smooth else [20])
    assert end.size == pytest.approx(at.point.size * (0.75**3 if smooth else 1))
