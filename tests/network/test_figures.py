"""What a forecast and a training step report, on a deep network with sample weights."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import leverage as lv
from leverage.analysis import approximate
from leverage.analysis.reference import _apparent_alpha
from leverage.linalg import krylov
from leverage.linalg.arrays import EPS
from leverage.linalg.krylov import TOLERANCE
from leverage.models import mlp, network, training
from leverage.models.linearised import Batches, Linearised
from tests.network.cases import FORGET, THRESHOLD, Formulas, Oracle, data, ratio, route

WEIGHTS = np.linspace(0.2, 4, 40)


@cache
def deep(classify, steps=2000):
    return lv.mlp(*data(0, classify), (3, 2), lam=0.02, sample_weight=WEIGHTS, steps=steps)


@cache
def unfinished(classify):
    """A reference with a gradient left, so that every figure is far from 0."""
    X, y = (np.delete(part, FORGET, axis=0) for part in data(0, classify))
    options = {"alpha": deep(classify).alpha, "sample_weight": np.delete(WEIGHTS, FORGET)}
    return lv.mlp(X, y, (3, 2), steps=3, **options)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("classify", [False, True])
@pytest.mark.parametrize("kind", ["ggn", "identity"])
def test_a_damped_weighted_forecast_and_its_evidence(kind, classify, dense, monkeypatch):
    if not dense:
        monkeypatch.setattr("leverage.analysis.reference.BATCH", 0)
    monkeypatch.setattr(mlp, "BATCH", 400)
    with route(dense):
        options = {"retrained": unfinished(classify), "curvature": kind, "damping": 0.3}
        split = lv.split(deep(classify), FORGET, **options)
    at, push = Formulas(split, 0.3), np.array([2.0, 0.25, 0.5])
    if kind == "identity":
        at.H = 40 * 1.3 * np.eye(len(at.H))
    kernel, unit = at.K(at.r), TOLERANCE * at.condition
    assert ratio(split.K_rf, kernel, unit) < THRESHOLD
    for estimate, norm in ((split.K_rf_norm, 2), (split.K_rf_frobenius, "fro")):
        assert ratio(estimate, np.linalg.norm(kernel, norm), unit) < THRESHOLD
        assert estimate.error <= 1e-3 * estimate
    at.f = Oracle(split.model, FORGET, split.retrained._theta)
    at.f.w *= at.f.w.new_tensor(push)
    gap = split.gap(lv.GradDiff(rho := at.rho_max / 3, push))
    assert ratio(gap.model._theta - split.retrained._theta, at.step(rho), unit) < THRESHOLD
    left = np.linalg.norm(at.leftover)
    assert gap.evidence.gradient == pytest.approx(left / 40)
    assert gap.evidence.gradient_share == pytest.approx(left / np.linalg.norm(rho * at.f.gradient))
    assert (gap.evidence.solver_residual == 0) == dense
    assert gap.bound_forget is gap.bound_retain is None


@pytest.mark.parametrize("classify", [False, True])
def test_the_errors_of_a_check_are_their_definitions(classify):
    X = data(0, classify)[0]
    split = lv.split(deep(classify), FORGET)
    method, before = lv.GradDiff(split.rho_max / 20), split.retrained.outputs(X)
    check, at = split.check(method, run=(run := split.run(method, 3))), Formulas(split)
    H = at.r.hessian - method.rho * at.f.hessian + split.model.alpha * np.eye(len(at.H))
    J = Oracle(split.model, range(40), split.retrained._theta).J
    best = (J @ np.linalg.solve(H, method.rho * at.f.gradient)).reshape(before.shape)
    seen, forecast = check.model.outputs(X) - before, check.gap.on(X)
    for name, rows in (("forget", split.forget_ids), ("retain", split.retain_ids)):
        correlation = np.corrcoef(forecast[rows].ravel(), seen[rows].ravel())[0, 1]
        assert getattr(check, name) == pytest.approx(seen[rows])
        assert getattr(check, f"error_{name}") == pytest.approx(
            ratio(forecast[rows], seen[rows], 1)
        )
        assert getattr(check, f"correlation_{name}") == pytest.approx(correlation)
    errors = best - seen, forecast - best, run.model.outputs(X) - before - seen
    truths = [np.linalg.norm(error) / np.linalg.norm(seen) for error in errors]
    figures = check.linearisation_error, check.curvature_error, check.optimiser_error
    assert figures == pytest.approx(truths, abs=1e-5)


def test_lanczos_asks_for_more_directions_until_it_has_the_energy(monkeypatch):
    model = lv.mlp(*data(d=20, n=60), (3,), lam=0.02, steps=0)
    wanted = lv.split(model, FORGET)._local.busiest(0.99)
    monkeypatch.setattr(approximate, "DENSE", 0)
    found = lv.split(model, FORGET)._local.busiest(0.99)
    assert wanted.shape[1] > 16
    assert ratio(found @ found.T, wanted @ wanted.T, 1e-4) < THRESHOLD


def test_a_curvature_that_is_singular_to_rounding_is_refused():
    X, y = data(classify=False, c=1)
    model = lv.mlp(np.c_[X, X[:, 0]], y, (), alpha=1e-12, steps=0)
    with pytest.raises(lv.PrecisionError, match="singular to working precision"):
        lv.split(model, FORGET).rho_max  # noqa: B018


@pytest.mark.parametrize("classify", [False, True])
def test_training_takes_newton_steps_near_a_minimum(classify):
    model = deep(classify)
    theta = model._theta + 1e-8 * np.cos(np.arange(model._theta.size))
    here = training.Point(Batches(model, model._rows), theta)
    oracle = Oracle(model, range(40), theta)
    assert here.value == pytest.approx(
        oracle.loss(oracle.f(oracle.theta)).item() + model.alpha * theta @ theta / 2
    )
    step, used = training._newton_step(here, 1000, here.precondition)
    assert used <= 2 * len(theta)
    assert ratio(oracle.hessian @ step + model.alpha * step, -here.gradient, here.left**0.5) <= 1
    assert here.along(step).size <= 2 * here.left**0.5 * here.size
    assert here.along(-step) is None


@pytest.mark.parametrize("classify", [False, True])
def test_quasi_newton_steps_alone_come_close(classify):
    model = deep(classify, 0)
    start = training.Point(Batches(model, model._rows), model._theta)
    assert training._quasi_newton(start, 10 * model._theta.size, 0.0).left <= 1e-4
    assert (model.stationary, deep(classify).stationary) == (False, True)


@pytest.mark.parametrize(("activation", "gain"), [("tanh", 1), ("relu", 2)])
def test_initial_weights_keep_the_size_of_a_signal(activation, gain):
    shape = network.Network((50, 200, 60), activation)
    for weights, biases in shape.layers(shape.initial(np.random.default_rng(0))):
        assert np.square(weights).sum(axis=0).mean() == pytest.approx(gain, 0.05)
        assert not biases.any()


def test_the_preconditioner_is_near_the_curvature_of_each_layer():
    model = lv.mlp(*data(n=600), (3, 2), alpha=0.01, sample_weight=np.full(600, 9.0), steps=0)
    at = Linearised(Batches(model, model._rows), model._theta)
    H, solve = at.gauss_newton() + 0.16 * np.eye(model._theta.size), at.preconditioner(0.01)
    M = np.array([solve(unit) for unit in np.eye(len(H))])
    assert ratio(M, M.T, EPS * np.linalg.cond(H)) < THRESHOLD
    for layer in np.split(np.arange(len(H)), [12, 20]):
        assert np.mean((M @ H)[layer, layer]) == pytest.approx(1, 0.2)
    assert at.preconditioner(0.0) is None


@pytest.mark.parametrize("factor", [0.0, 0.5, 0.98, 1.02, 3.0])
def test_a_minimum_under_another_penalty_shows_that_penalty(factor):
    X, y = data(classify=False)
    model = lv.mlp(X, y, (), alpha=2.0)
    other = lv.mlp(*(np.delete(part, FORGET, axis=0) for part in (X, y)), (), alpha=2 * factor)
    with pytest.raises(ValueError, match="gradient of retrained shows") as caught:
        lv.split(model, FORGET, retrained=replace(other, alpha=2.0))
    shown = float(str(caught.value).split("≈ ")[1].split(",")[0])
    assert shown == pytest.approx(2 * factor, abs=1e-6)


@pytest.mark.parametrize("size", [2, 3, 7, 500])
def test_a_penalty_is_inferred_only_within_an_angle_that_chance_seldom_gives(size):
    model, theta, aside = deep(False, 0), np.ones(size), np.r_[1.0, -1, np.zeros(size - 2)]
    angle = min(1 / 3, 1e-6 ** (1 / (size - 1)))
    for share, seen in ((0.9, 0.6), (1.1, 1.0)):
        leftover = 0.4 * model.alpha * (theta + share * angle * aside * (size / 2) ** 0.5)
        assert _apparent_alpha(model, theta, leftover) == pytest.approx(seen * model.alpha)


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_training_keeps_to_its_budget_and_stops_at_a_minimum(steps, monkeypatch):
    used, step, minimum = [], training._newton_step, deep(False)._theta
    monkeypatch.setattr(
        training, "_newton_step", lambda *a: used.append(found := step(*a)) or found
    )
    model = deep(False, 0)
    training.train(Batches(model, model._rows), model._theta, steps, True)
    assert sum(count for _, count in used) == 10 * steps
    used.clear()
    training.train(Batches(model, model._rows), minimum, steps, True)
    assert not used


@pytest.mark.parametrize("energy", [0.2, 0.35, 0.9999999])
def test_lanczos_weighs_the_directions_that_it_has_not_found(energy, monkeypatch):
    """The spectrum is nearly flat, so most of the trace comes from the probes."""
    X, y = data(classify=False, n=400, d=39, c=1)
    model = lv.mlp(X, y, (), steps=0)
    wanted = lv.split(model, FORGET)._local.busiest(energy).shape[1]
    monkeypatch.setattr(approximate, "DENSE", 0)
    assert abs(lv.split(model, FORGET)._local.busiest(energy).shape[1] - wanted) <= 1


@pytest.mark.parametrize("budget", [1, 2, 5])
def test_a_newton_step_uses_the_products_that_it_reports(budget):
    model = deep(False)
    here = training.Point(Batches(model, model._rows), model._theta + 1e-8)
    times, calls = here.rows.curvature(hessian=True), []
    here.rows.curvature = lambda **_: lambda v: calls.append(v) or times(v)
    assert training._newton_step(here, budget, here.precondition)[1] == len(calls) == budget


def test_a_solve_that_stops_early_is_taken_up_again(monkeypatch):
    with route(dense=False):
        h, solve = lv.split(deep(False), FORGET)._local.h, krylov.solve
    monkeypatch.setattr(krylov, "solve", lambda *given: 0.999 * solve(*given))
    step, left = h.solve(right := np.ones(deep(False)._theta.size))
    assert ratio(h.times(step), right, 1) <= left * 1.01 <= 101 * TOLERANCE
