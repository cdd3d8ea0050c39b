"""Every figure of a ridge split against plain matrices, with both kinds of weight and in blocks."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import leverage as lv
from leverage.analysis.evidence import Estimate
from leverage.models import base
from tests.methods.problems import case

PUSH = np.array([0.5, 2.0, 0.0, 1.0, 3.0])


@pytest.fixture(params=[(30, 2, True), (30, 6, False), (20, 45, True)], ids=str)
def c(request, small_blocks):
    n, d, intercept = request.param
    return case(0, n, d, c=2, alpha=0.7, intercept=intercept, weighted=True, offset=2.0)


def rms(a):
    return np.sqrt(np.mean(np.square(a)))


def test_kernels_and_modes(c):
    K, split, root = c.n * c.A @ np.linalg.solve(c.H, c.A[c.f].T), c.split, c.w[c.f, None] ** 0.5
    c.assert_close(np.r_[split.K_ff, split.K_rf], K)
    c.assert_close(split.K(c.X), K)
    c.assert_close(split.lambda_max, np.linalg.norm(K[c.f], 2))
    c.assert_close(split.K_rf_norm, np.linalg.norm(K[c.r], 2))
    c.assert_close(split.K_rf_frobenius, np.linalg.norm(K[c.r]))
    modes, e = split.modes(rho := split.rho_max / 2), root * c.residual(c.retrained)
    U, scaled = modes.vectors, root * K[c.f] * root.T
    c.assert_close(U.T @ U, np.eye(U.shape[1]))
    c.assert_close(U * modes.eigenvalues @ U.T, scaled)
    c.assert_close(U @ modes.coefficients, e)
    c.assert_close(modes.share, np.square(U.T @ e).sum(axis=1) / np.square(e).sum())
    c.assert_close(
        U * modes.amplification @ U.T @ e, np.linalg.solve(np.eye(5) - rho / c.n * scaled, e)
    )
    assert list(modes.to_frame()) == ["eigenvalue", "amplification", "share"]
    assert repr(modes).startswith(f"Modes of K_ff at rho = {rho:g} (exact)")


@pytest.mark.parametrize("push", [None, PUSH])
def test_a_gap_and_its_bounds(c, push):
    weights = np.ones(5) if push is None else push
    F = c.gram(c.f, weights)
    limit = 1 / scipy.linalg.eigh(F, c.H, eigvals_only=True)[-1]
    gap, e = c.split.gap(lv.GradDiff(rho := limit / 3, push)), c.residual(c.retrained)
    step = np.linalg.solve(c.H - rho * F, -c.gradient(c.retrained, rho, weights))
    sweep, root = c.split.sweep([2 * limit, rho], gap.method), (c.w[c.f] * weights) ** 0.5
    K = c.A @ np.linalg.solve(c.H, c.A[c.f].T) * root
    for name, rows in (("forget", c.f), ("retain", c.r)):
        true = c.A[rows] @ step
        bound = 1.5 * rho * np.linalg.norm(K[rows], 2) * np.linalg.norm(root[:, None] * e)
        c.assert_close(getattr(gap, name), true)
        for key, value in ((f"rms_{name}", rms(true)), (f"bound_{name}", bound / true.size**0.5)):
            assert getattr(gap, key) == pytest.approx(value, 1e-6)
            assert getattr(sweep, key) == pytest.approx([np.nan, value], 1e-6, nan_ok=True)
            assert f"{value:.4g}" in repr(gap)
    assert gap.forget_loss == pytest.approx(c.losses(c.retrained + step).mean())
    assert sweep.forget_loss[1] == pytest.approx(gap.forget_loss)
    assert (gap.rho_max, sweep.rho_max) == pytest.approx((limit, limit))
    assert gap.evidence is None
    assert len(repr(gap).splitlines()) == 3


@pytest.mark.parametrize("kind", ["run", "forecast_run"])
def test_a_run_with_its_defaults(c, kind):
    method = lv.GradDiff(c.split.rho_max / 9, PUSH)
    run, theta = getattr(c.split, kind)(method, 7, every=3), c.original
    assert run.lr == pytest.approx(c.n / np.linalg.norm(c.H, 2), 0.05)
    assert (run.steps.tolist(), run.status, run.diverged) == ([0, 3, 6, 7], "unfinished", False)
    assert "unfinished after step 7;" in repr(run)
    table = []
    for _ in range(8):
        gradient, gaps = c.gradient(theta, method.rho, PUSH) / c.n, c.A @ (theta - c.retrained)
        table.append(
            [c.losses(theta).mean(), rms(gaps[c.f]), rms(gaps[c.r]), np.linalg.norm(gradient)]
        )
        theta = theta - run.lr * gradient
    figures = [run.forget_loss, run.rms_forget, run.rms_retain, run.gradient]
    np.testing.assert_allclose(figures, np.transpose(table)[:, run.steps], 1e-8)


def test_documented_defaults():
    split = case(0).split
    assert split.run(lv.GradDiff(), 1, optimiser="adam").lr == 0.001
    assert split.run(lv.GradDiff(), 0).steps.tolist() == [0]
    assert split.run(lv.Newton()).steps.tolist() == [0, 1]
    assert (
        repr(split)
        == f"Split(forget 5 of 30 rows, rho_max={split.rho_max:.6g}, exact, from exact retraining)"
    )
    assert [repr(Estimate(1 / 3, error)) for error in (0, 0.02)] == [repr(1 / 3), "0.333333 ± 0.02"]


@pytest.mark.parametrize("kind", ["run", "forecast_run"])
def test_a_run_that_overflows_between_records_keeps_its_start(kind):
    run = getattr(case(0).split, kind)(lv.GradDiff(), 200, 1e3, every=200)
    assert (run.status, run.steps.tolist()) == ("diverged", [0])
    assert "lr is too large" in repr(run)


def test_a_reweighting_runs_away_where_nothing_holds_a_row():
    X = np.c_[np.arange(6.0), np.arange(6) == 0]
    split = lv.split(lv.ridge(X, np.cos(X[:, 0]), 0.0), [0])
    with pytest.raises(lv.UnstableError, match="outside the span") as caught:
        split.gap(lv.SimNPO(1e-3))
    assert caught.value.rho_max == 0


def test_calls_that_do_not_apply_are_refused(monkeypatch):
    c, classifier = case(0), lv.logistic([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1])
    network, local = lv.mlp(c.X, c.y, (), steps=0), lv.split(classifier, [0])
    with monkeypatch.context() as patch:
        patch.setattr(base, "PICKLE_VERSION", base.PICKLE_VERSION + 1)
        newer = pickle.dumps(c.model)
    refusals = {
        "model must come from leverage": lambda: lv.split("model", [0]),
        "selects no row": lambda: lv.split(c.model, []),
        "takes no retrained": lambda: lv.split(c.model, [0], retrained=c.model),
        "damping or curvature='ggn'": lambda: lv.split(c.model, [0], damping=0.1),
        "curvature='identity'": lambda: lv.split(c.model, [0], curvature="identity"),
        "solver of a model other": lambda: lv.split(classifier, [0], solver="qr"),
        "for a loaded linear model": lambda: lv.split(network, [0], X=c.X[:1]),
        "linear model alone": lambda: lv.split(network, [0], sample_weight=[1.0]),
        "only for GradDiff": lambda: c.split.forecast_run(lv.NPO()),
        "GradDiff on ridge": lambda: local.forecast_run(lv.GradDiff()),
        "for ridge models only": local.modes,
        "repeated labels": lambda: lv.GradDiff(weights=pd.Series([1.0, 2.0], [0, 0])),
        "past must be one number": lambda: lv.flip_set(c.model, 0, past=[0, 1]),
        "newer leverage-unlearn": lambda: pickle.loads(newer),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            call()


@pytest.mark.parametrize("rate", [0.25, 0.5, 1.0, 1.5])
def test_the_closed_form_where_the_curvature_is_zero_or_one_step_is_exact(rate):
    """The first direction has no curvature at rho = 1, and the second has 1."""
    model = lv.ridge([[2.0, 0], [0, 2.0], [0, 0], [2.0, 0]], [0.0, 1, 0, 1], 0.0, intercept=False)
    split, method = lv.split(model, [3]), lv.GradDiff(1.0)
    exact, seen = split.forecast_run(method, 4, rate), split.run(method, 4, rate)
    assert exact.steps.tolist() == seen.steps.tolist()
    assert exact.model.coef == pytest.approx(seen.model.coef)
    assert exact.gradient == pytest.approx(seen.gradient)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.3, 0.6])
def test_the_best_step_is_the_closest_over_all_rows(c, share):
    run = c.split.run(lv.GradDiff(share * c.split.rho_max), 40)
    squares = 5 * run.rms_forget**2 + (c.n - 5) * run.rms_retain**2
    assert squares[run.best_step] == pytest.approx(squares.min(), 1e-12)
