"""NPO, SimNPO and users' own methods on ridge."""

from dataclasses import dataclass

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

import leverage as lv
from tests.methods.problems import EPS, THRESHOLD, case, cases, preferences


@given(cases(), preferences(), st.floats(0.01, 0.45))
def test_statement_19_frozen_weights_are_graddiff(c, make, share):
    method = make(share * c.split.rho_max, frozen=True)
    weights = c.weights(method, c.retrained)
    force = method.rho * c.A[c.f].T * (c.w[c.f] * weights) @ c.residual(c.retrained)
    step = np.linalg.solve(c.H - method.rho * c.gram(c.f, weights), force)
    gap = c.split.gap(method)
    size = np.abs(c.A @ step).max() + np.abs(c.y).max()
    c.assert_close(np.vstack([gap.forget, gap.retain]), c.A @ step, gain=10, size=size)
    assert not gap.exact
    assert gap.bound_forget is gap.bound_retain is None


@given(st.floats(0.01, 10), st.floats(0, 8), st.floats(0, 8), st.integers(1, 50))
def test_statement_20_weight_and_slope_are_derivatives_of_phi(beta, loss, shift, tokens):
    rows = lv.ForgetRows(np.arange(1), np.array([shift]), np.array([float(tokens)]))
    for method, length in ((lv.NPO(1, beta), 1), (lv.SimNPO(1, beta, shift), tokens)):

        def phi(value, length=length):
            return 2 * mpmath.log1p(mpmath.exp(-beta * (value / length - shift))) / beta

        with mpmath.workdps(80):
            weight, slope = (-float(mpmath.diff(phi, mpmath.mpf(loss), k)) for k in (1, 2))
        error = THRESHOLD * EPS * (1 + beta * (loss + shift)) * weight
        assert abs(method.weight(np.array([loss]), rows)[0] - weight) <= error
        assert abs(method.slope(np.array([loss]), rows)[0] - slope) <= beta * error


@given(cases(), preferences(), st.floats(0.01, 0.45))
def test_statement_21_the_gap_is_a_stationary_point(c, make, share):
    method = make(share * c.split.rho_max)
    gap = c.split.gap(method)
    theta = c.theta(gap.model)
    weights = c.weights(method, theta)
    left = np.linalg.solve(c.H, c.gradient(theta, method.rho, weights))
    gain = 1 + method.beta * c.losses(theta).max()
    size = np.abs(theta) + c.reach(method.rho, weights)
    c.assert_close(theta - left, theta, gain, size=size.max())
    c.assert_close(gap.weights, weights, gain * (1 + np.abs(c.y).max() ** 2), size=2)
    c.assert_close(gap.retain, c.A[c.r] @ (theta - c.retrained), size=(np.abs(c.A) @ size).max())
    assert (gap.exact, gap.rho_max, gap.bound_forget) == (True, None, None)


def one_row(residual):
    """R = θ²/4 and a forget row with this residual, so that e = e⁻ + rho w(e) e."""
    return lv.split(lv.ridge([[1.0], [1.0]], [0.0, -residual], alpha=0, intercept=False), [1])


@dataclass(frozen=True)
class Bump(lv.Reweighting):
    """A weight that rises before it falls, which folds the branch and adds a far one."""

    def weight(self, loss, rows):
        return (1 + loss) * np.exp(-loss / 4)


@pytest.mark.parametrize("residual", [0.01, 0.1, 0.3])
@pytest.mark.parametrize("past", [1.001, 2, 100])
def test_statement_21_a_branch_ends_at_its_fold(residual, past):
    def rho(e):
        return (1 - residual / e) / Bump().weight(e * e / 2, None)

    with mpmath.workdps(40):
        exact = lambda e: (1 - residual / e) / (1 + e * e / 2) * mpmath.exp(e * e / 8)  # noqa: E731
        grid = np.linspace(residual, 2, 2000)
        first = grid[np.flatnonzero(np.diff(rho(grid)) < 0)[0]]
        fold = float(mpmath.findroot(lambda e: mpmath.diff(exact, e), first))
    split = one_row(residual)
    with pytest.raises(lv.UnstableError, match="rho_max") as caught:
        split.gap(Bump(past * rho(fold)))
    assert caught.value.rho_max == pytest.approx(rho(fold), rel=THRESHOLD * 1e-8)
    sweep = split.sweep([past * rho(fold), 0.99 * rho(fold)], Bump())
    assert sweep.stable.tolist() == [False, True]
    near = brentq(lambda e: rho(e) - 0.99 * rho(fold), residual, fold, xtol=1e-15)
    assert sweep.rms_forget[1] == pytest.approx(near - residual, rel=1e-10)


@pytest.mark.parametrize("rho", [0.5, 5, 1e6])
def test_npo_goes_on_past_the_limit_of_graddiff(rho):
    split, method = one_row(1.0), lv.NPO(rho, 0.1)
    e = brentq(
        lambda e: 1 + rho * 2 * e / (1 + np.exp(0.05 * (e * e - 0.25))) - e, 1, 99, xtol=1e-15
    )
    gap = split.gap(method)
    assert gap.forget[0] == pytest.approx(e - 1, rel=1e-12)
    assert not gap.saturated


def test_a_row_that_is_fitted_exactly_stays_until_the_limit():
    assert one_row(0.0).gap(lv.NPO(0.9)).rms_forget == 0
    with pytest.raises(lv.UnstableError) as caught:
        one_row(0.0).gap(lv.NPO(2.0))
    assert caught.value.rho_max == pytest.approx(1.0, rel=THRESHOLD * 1e-8)


def test_saturated_weights_are_reported():
    gap = one_row(3.0).gap(lv.SimNPO(0.5))
    assert gap.saturated
    assert gap.weights[0] < 1e-4
    assert "did almost nothing" in repr(gap)
    assert not one_row(0.5).gap(lv.SimNPO(0.5)).saturated


class OwnNPO(lv.Reweighting):
    """A plain class with no slope."""

    def __init__(self, rho, beta):
        super().__init__(rho)
        self.beta = beta

    def weight(self, loss, rows):
        return 2 / (1 + np.exp(self.beta * (loss - rows.original_loss)))


def test_an_own_method_works_everywhere():
    c = case(0, c=2, weighted=True)
    own, npo = OwnNPO(c.split.rho_max, 0.3), lv.NPO(c.split.rho_max, 0.3)
    c.assert_close(c.split.gap(own).retain, c.split.gap(npo).retain)
    c.assert_close(*(c.split.sweep([0.1, 3], method).rms_retain for method in (own, npo)))
    c.assert_close(*(c.split.run(method, 20).rms_forget for method in (own, npo)))


def test_an_own_weight_may_have_a_kink():
    @dataclass(frozen=True)
    class Hinge(lv.Reweighting):
        def weight(self, loss, rows):
            return np.clip(3 - loss, 0, 1)

    e = brentq(lambda e: 1 + 2 * (3 - e * e / 2) * e - e, 2, 6**0.5, xtol=1e-15)
    assert one_row(1.0).gap(Hinge(2.0)).forget[0] == pytest.approx(e - 1, rel=1e-11)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda loss: -loss, "negative"),
        (lambda loss: loss * np.nan, "nan"),
        (sum, "one number a row"),
    ],
)
def test_a_bad_own_weight_is_named(weight, message):
    class Bad(lv.Reweighting):
        def weight(self, loss, rows):
            return weight(loss)

    with pytest.raises(ValueError, match=rf"Bad.weight.*{message}"):
        one_row(1.0).gap(Bad(0.1))


def test_forget_weights_go_by_id_or_in_training_order():
    c = case(0)
    split = lv.split(c.model, [9, 2])
    expected = split.gap(lv.GradDiff(0.5, [1.0, 3.0])).retain
    for weights in ({9: 3, 2: 1}, pd.Series([3, 1, 7], index=[9, 2, 4])):
        assert np.array_equal(split.gap(lv.GradDiff(0.5, weights)).retain, expected)
    with pytest.raises(ValueError, match="no entry for row 2"):
        split.gap(lv.GradDiff(0.5, {9: 1}))
    with pytest.raises(ValueError, match="forget set has 2 rows"):
        split.gap(lv.GradDiff(0.5, [1.0]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lv.GradDiff(-1), "rho .* got -1"),
        (lambda: lv.GradDiff(np.nan), "rho .* got nan"),
        (lambda: lv.GradDiff(1, [-1]), r"weights\[0\] is -1"),
        (lambda: lv.NPO(1, 0), "beta .* got 0"),
        (lambda: lv.SimNPO(1, gamma=np.inf), "gamma .* got inf"),
        (lambda: lv.Projected(1, 1.5), "energy .* got 1.5"),
        (lambda: one_row(1.0).gap(0.5), "got 0.5"),
        (lambda: one_row(1.0).gap(lv.NPO), "an instance"),
        (lambda: one_row(1.0).sweep([0.1, -1]), r"rhos\[1\] is -1"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("loss", [[0.0, 0.0], [0.0, 2.0], [1e-200, 0.0], [1e-9, 1e9]])
def test_a_numerical_slope_holds_down_to_rows_without_loss(loss):
    class Linear(lv.Reweighting):
        def weight(self, loss, rows):
            return 3 * loss

    rows = lv.ForgetRows(np.arange(2), np.array(loss), np.ones(2))
    np.testing.assert_allclose(Linear().slope(np.array(loss), rows), 3, THRESHOLD * EPS / 1e-5)
