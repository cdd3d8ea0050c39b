"""The decisions of a logistic search, one at a time. Later steps would repair a wrong one."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from leverage.linalg.arrays import EPS
from leverage.models.entropy import solver
from leverage.models.entropy.hessian import Hessian
from leverage.models.entropy.inverse import Inverse
from leverage.models.entropy.objective import Screen
from tests.logistic.test_curvature import Place

each_width = pytest.mark.parametrize("classes", [2, 3])


def searching(classes, share):
    """From this share of the way from the minimum to a far point, with a whole factor there."""
    place = Place(classes, "penalised")
    objective, least = place.objective, place.model._theta
    point = objective.at(least + share * (place.theta - least))
    inverse = Inverse.factored(objective, Hessian.at(objective, point), None)
    return solver.Search(objective, point, inverse), -inverse.solve(point.gradient)


@each_width
@pytest.mark.parametrize("reach", [1e-3, 0.3, 1.0, 2.5, 50.0])
def test_a_step_of_any_length_ends_lower_and_flatter(reach, classes):
    search, step = searching(classes, 0.5)
    objective, before = search.objective, search.here
    search.advance(reach * step)
    after, slope = search.here, np.vdot(before.gradient, step)
    length = np.vdot(after.theta - before.theta, step) / np.vdot(step, step)
    assert objective.value(*after.place) < objective.value(*before.place)
    if reach == 1:
        assert length == pytest.approx(1)
    else:
        assert 0 <= np.vdot(after.gradient, step) / slope <= 1 / 8
    ends = objective.at(before.theta + reach * step), after
    factor = np.exp(max(np.abs(np.log(e.probabilities / before.probabilities)).max() for e in ends))
    assert [search.moved, search.strayed, search.stale] == pytest.approx([factor] * 3)
    assert search.secants.step(after.gradient - before.gradient) == pytest.approx(-length * step)


@pytest.mark.parametrize(("reach", "length"), [(1e-3, 1), (3.0, 0)])
def test_a_step_uphill_is_taken_only_where_rounding_may_explain_it(reach, length):
    search, step = searching(2, 0.5)
    before = search.here.theta
    search.advance(-reach * step)
    assert np.array_equal(search.here.theta, before - length * reach * step)
    assert search.moved < solver.NEAR


@each_width
def test_a_small_step_ends_a_search_only_if_the_newton_step_is_small_too(classes):
    search, newton = searching(classes, 1e-6)
    search.secants.learn(newton, -search.here.gradient)
    assert search.judge(half := newton / 2, False) is half
    assert search.judge(newton / 20, False) == pytest.approx(newton, 1e-9, 0)
    with pytest.raises(lv.PrecisionError, match="rounding leaves an error"):
        [search.judge(newton, True) for _ in range(2)]
    assert search.objective.precise
    search, newton = searching(classes, 1e-10)
    found = search.judge(newton, False)
    assert found.distance == pytest.approx(np.linalg.norm(newton), 1e-3, 0)
    assert found.distance > np.linalg.norm(newton) + EPS
    assert not search.objective.precise


@pytest.mark.parametrize(
    ("share", "stalled", "rebuilt"), [(0.2, False, 0), (0.01, True, 0), (3, True, 1), (9, False, 1)]
)
def test_a_factor_that_overstates_the_curvature_is_replaced(share, stalled, rebuilt):
    search, step = searching(2, 0.0)
    search.here, first = searching(2, share)[0].here, search.inverse
    assert search.fresh() == (share == 0.01)
    search.judge(step, stalled)
    assert (search.inverse is not first) == rebuilt
    assert search.fresh() == (rebuilt or share == 0.01)


@each_width
def test_the_rounding_of_a_gradient_lies_within_its_limit(classes):
    search, _ = searching(classes, 0.5)
    objective, here = search.objective, search.here
    plain, limit = search.inverse.noise(objective, here)
    rough = replace(search.inverse, condition=np.inf).noise(objective, here)[0]
    objective.precise = True
    error = here.gradient - objective.at(here.theta).gradient
    assert limit / 1e4 <= np.linalg.norm(error) <= limit / 8
    assert 0.1 <= np.linalg.norm(plain) / np.linalg.norm(search.inverse.solve(error)) <= 100
    assert np.linalg.norm(rough) > np.linalg.norm(plain)
    assert np.linalg.norm(search.inverse.noise(objective, here)[0]) < 1e-9 * np.linalg.norm(plain)


@each_width
def test_unlucky_draws_do_not_hide_the_rounding_of_a_gradient(classes, monkeypatch):
    search, steps = searching(classes, 0.5)[0], []
    for luck in (np.ones(3), *np.eye(3)):
        monkeypatch.setattr(
            "leverage.models.entropy.inverse.gaussian",
            lambda size, _, luck=luck: np.tile(luck, (size, 1)),
        )
        steps.append(search.inverse.noise(search.objective, search.here)[0])
    assert steps[0].any()
    np.testing.assert_allclose(steps[1:], [steps[0]] * 3, 1e-9)


@each_width
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_cold_start_is_the_minimum_over_the_intercepts(form, classes):
    objective = Place(classes, True, form).objective
    assert np.abs(objective.at(objective.cold()).gradient[0]).max() <= 400 * EPS


def test_every_feature_weighs_in_a_screen():
    objective, sizes = Place(2, True).objective, np.array([1e-3, 1.0, 1e3])
    shares = np.abs(Screen.of(objective, sizes).direction * sizes)
    assert 1 <= shares.min() <= shares.max() <= 6
