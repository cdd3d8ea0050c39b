"""The guards of refinement. What they turn away goes to a real deletion, which hides them."""

import numpy as np
import pytest

import leverage as lv
from leverage.analysis.held_out.primal import Primal
from leverage.analysis.held_out.refine import Refinement, Removal, refined
from leverage.data.groups import Groups
from leverage.linalg.arrays import EPS
from leverage.linalg.solution import TOLERANCE
from leverage.linalg.spectrum import Spectrum

LABELS = np.arange(24) // 3


def route_of(labels=LABELS, level=0.0, **options):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(24, 3)) * [1, 30, 900], rng.normal(size=(24, 2)) + level
    model = lv.ridge(X, y, **options)
    return Primal(model, Groups.of(labels, model._rows), model._solution)


def test_a_removal_inverts_what_keeps_its_curvature():
    removal = Removal.of(0, Spectrum(np.array([0.95, 0.75, 0.2]), np.eye(4, 3)), 0.1, 4)
    assert 1 + removal.gain == pytest.approx([0, 4, 1.25])
    assert np.array_equal(removal.weak, np.eye(4, 1))


@pytest.mark.parametrize(
    ("theta", "step", "view"),
    [
        ((1, 1, 1, 1), (0, -1, 0, 0), None),
        ((1, 9, 0, 0), (0, 0, 0, -1), 3),
        ((1, 9, 0, 0), (-1, 0, 0, 0), 0),
    ],
)
def test_a_step_is_measured_in_the_view_where_it_is_largest(theta, step, view):
    work = Refinement(route_of(), [])
    scale = work.scale[:, 0]
    size = 1 if view is None else scale[view] / (9 * scale[1])
    assert work._change(np.c_[theta, theta], np.c_[step, np.zeros(4)]) == pytest.approx(size)


@pytest.mark.parametrize("share", [0.9, 1.1])
def test_a_weak_direction_is_blurred_by_the_rounding_of_its_gradient(share):
    work = Refinement(route_of(), [])
    weak, theta, residual = np.c_[[0, 0, -3.0, 0]], np.c_[[0, 0, 5.0, 0]], 7.0
    curvature = EPS * work.scale[2, 0] * residual * 3**2 / (share * TOLERANCE * 5)
    removal = Removal(0, weak, weak, weak, np.array([[1 / curvature]]))
    assert work._blurred(removal, theta, np.array([residual**2])) == (share > 1)


@pytest.mark.parametrize("tilt", [1.0, 1e-9])
def test_weak_directions_get_exact_zeros_if_they_stand_apart(tilt):
    work = Refinement(route_of(), [])
    scaled = np.array([[1e-13, 0], [2, 2], [0, 1e-13 * tilt], [-1, tilt - 1]])
    removal = Removal(0, scaled, scaled, scaled / work.scale)
    assert work._cleaned(removal) == (tilt == 1)
    if tilt == 1:
        assert sorted(np.argwhere(removal.weak)[:, 0]) == [1, 3]


@pytest.mark.parametrize("sign", [1, -1])
def test_an_origin_far_from_the_other_rows_does_not_hold_them(sign):
    work = Refinement(route := route_of(), [])
    theta = np.zeros((4, 2))
    for share in (0.9, 1.1):
        theta[0, 1] = sign * (share * 1e3 * route.rest.raw[2, 1] - np.abs(route.frame.y_shift[1]))
        assert work._holds(2, theta) == (share < 1)


@pytest.mark.parametrize(("empty", "reached"), [(0, [0, 1]), (1, [1])])
def test_a_group_with_most_rows_that_have_weight_is_not_refined(empty, reached):
    route = route_of(np.arange(24) // 12, sample_weight=np.arange(24) < 24 - empty)
    assert sorted(dict(refined(route, np.arange(2)))) == reached
