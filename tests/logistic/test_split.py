"""Forecasts on logistic models, against dense formulas and the true stationary point."""

from contextlib import nullcontext, suppress

import numpy as np
import pytest
from flint import arb, arb_mat, ctx

import leverage as lv
from leverage.models.logistic import Logistic
from tests.logistic.oracles import assert_refit, design, exactly, expansion, parameters
from tests.logistic.problems import Case, blobs, drawn, mixed_units, ordinary, pixels, unix_times


def dates(case, rng):
    case.X[:, 0] = np.round(1.7e9 + 3e7 * case.X[:, 0])


def forecast(case, theta, rho, intercept):
    """The retained logits of (H_r − rho H_f)⁻¹ rho ∇F, in 300 bits."""
    with ctx.workprec(300):
        a, theta, w = exactly(design(case.X, intercept)), exactly(theta), np.ones(len(case.y), int)
        r, f = case.kept, case.gone
        h = expansion(a[r], case.y[r], w[r], theta, arb(case.alpha), intercept is True)[1]
        force, bend = expansion(a[f], case.y[f], w[f], theta, arb(0), False)
        step = arb_mat((h - rho * bend).tolist()).solve(arb_mat((rho * force)[:, None].tolist()))
        return (a[r] @ np.reshape(step.entries(), theta.shape)).astype(float).squeeze()


def assert_close(found, wanted, tolerance):
    assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize("intercept", [True, "penalised"])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("spoil", [ordinary, unix_times, pixels, mixed_units])
def test_graddiff_is_statement_25(spoil, classes, intercept):
    case = drawn(spoil, classes, 0)
    split = lv.split(lv.logistic(case.X, case.y, **case.options(intercept)), case.gone)
    rows, rho = case.kept, split.rho_max / 2
    assert_refit(split.retrained, case.X[rows], case.y[rows], **case.options(intercept))
    wanted = forecast(case, parameters(split.retrained), rho, intercept)
    assert_close(split.gap(lv.GradDiff(rho)).retain, wanted, 1e-6)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("spoil", [ordinary, dates, pixels])
def test_without_a_factor(spoil, classes, route, monkeypatch):
    case = drawn(spoil, classes, 0)
    monkeypatch.setattr(Logistic, "_inverse", lambda _: None)
    monkeypatch.setattr("leverage.analysis.curvature.DENSE", 0)
    split = lv.split(lv.logistic(case.X, case.y), case.gone)
    wanted = forecast(case, parameters(split.retrained), 0.2, True)
    assert_close(split.gap(lv.GradDiff(0.2)).retain, wanted, 1e-4)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("spoil", [ordinary, dates, pixels])
@pytest.mark.parametrize(
    "method",
    [lv.GradDiff(0.01), lv.NPO(0.01, 0.5), lv.SimNPO(0.01, 0.5, 0.1), lv.Projected(0.01, 0.5)],
)
def test_gap_sweep_run_and_check(method, spoil, classes):
    case = drawn(spoil, classes, 0)
    split = lv.split(lv.logistic(case.X, case.y), case.gone)
    gap = split.gap(method)
    assert not gap.exact
    assert split.sweep([0.005, 0.01], method).rms_retain[1] == pytest.approx(gap.rms_retain)
    # Projected keeps part of the original model, so its step does not vanish with rho.
    limit = 0.3 if isinstance(method, lv.Projected) else 0.02
    try:
        check = split.check(method)
    except (lv.PrecisionError, lv.UnstableError):
        # Projecting out a curvature of 1e19 leaves rounding larger than the rest. It may refuse.
        assert isinstance(method, lv.Projected)
        assert spoil is dates
        return
    assert max(check.error_forget, check.error_retain) < limit
    run = split.run(method, steps=600 if spoil is ordinary else 5, every=1000)
    ended, start = (model.outputs(case.X) for model in (run.model, split.model))
    point = check.model.outputs(case.X)
    if spoil is ordinary:
        assert_close(ended, point, 1e-6)
    else:  # gradient descent barely moves on unscaled features, but must not run away
        assert np.abs(ended - point).max() <= 2 * np.abs(start - point).max()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("spoil", [ordinary, dates, pixels, "wide"])
@pytest.mark.parametrize("retain_free", [False, True])
def test_newton_is_statement_23(retain_free, spoil, classes):
    if spoil == "wide":
        case = Case(*blobs(np.random.default_rng(0), 9, 10, classes), np.array([0]))
    else:
        case = drawn(spoil, classes, 0)
    model, rows = lv.logistic(case.X, case.y), case.kept
    with ctx.workprec(300):
        a, theta = exactly(design(case.X[rows], True)), exactly(parameters(model))
        slope, h = expansion(a, case.y[rows], np.ones(len(rows), int), theta, arb(1), True)
        step = arb_mat(h.tolist()).solve(arb_mat(slope[:, None].tolist())).entries()
        wanted = (a @ (theta - np.reshape(step, theta.shape))).astype(float).squeeze()
    split, method = lv.split(model, case.gone), lv.Newton(retain_free=retain_free)
    gap = split.gap(method)
    assert_close(gap.model.outputs(case.X[rows]), wanted, 1e-7)
    assert_close(split.run(method).model.outputs(case.X[rows]), wanted, 1e-7)
    assert split.sweep([0.1], method).rms_retain[0] == pytest.approx(gap.rms_retain)


def test_the_kernel_is_its_definition():
    case = drawn(ordinary, 3, 0)
    split = lv.split(lv.logistic(case.X, case.y, intercept="penalised"), case.gone)
    a, rows, theta = design(case.X, True), case.kept, parameters(split.retrained)
    h = expansion(a[rows], case.y[rows], np.ones(len(rows)), theta, 1.0, False)[1]
    jacobian = np.kron(a[case.gone], np.eye(3))
    assert_close(split.K_ff, split.n * jacobian @ np.linalg.solve(h, jacobian.T), 1e-12)


@pytest.mark.parametrize("classes", [2, 3])
def test_statement_29_a_whole_class_needs_a_penalised_intercept(classes):
    case = drawn(ordinary, classes, 0)
    case.gone = np.flatnonzero(case.y == 1)
    with pytest.raises(ValueError, match=r"class 1.*intercept='penalised'"):
        lv.split(lv.logistic(case.X, case.y), case.gone)
    split = lv.split(lv.logistic(case.X, case.y, intercept="penalised"), case.gone)
    options = {"intercept": "penalised", "classes": np.arange(classes)}
    assert_refit(split.retrained, case.X[case.kept], case.y[case.kept], **options)
    rho = split.rho_max / 2
    wanted = forecast(case, parameters(split.retrained), rho, "penalised")
    assert_close(split.gap(lv.GradDiff(rho)).retain, wanted, 1e-6)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("start", "unit"), [(2000, 3), (0, 1e5), (1.7e9, 1e7)])
def test_one_large_feature_of_wide_x_does_not_hide_the_others(start, unit, intercept, monkeypatch):
    rng = np.random.default_rng(0)
    X, y = 1.0 * (rng.random((60, 200)) < 0.03), np.arange(60) % 2
    X[:, 0] = start + unit * rng.standard_normal(60)
    model = lv.logistic(X, y, intercept=intercept)
    truth = lv.split(model, range(8))
    wanted = truth.rho_max, truth.K_ff
    monkeypatch.setattr(Logistic, "_inverse", lambda _: None)
    monkeypatch.setattr("leverage.analysis.curvature.DENSE", 100)
    split = lv.split(model, range(8))
    assert_close(split.K_ff, wanted[1], 1e-4)
    with suppress(lv.PrecisionError) if start > 1e9 else nullcontext():
        assert_close(split.rho_max, wanted[0], 1e-4)
