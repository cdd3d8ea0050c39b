"""Statements 23 to 28 on networks, against autodiff and against real stationary points."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st

import leverage as lv
from leverage.linalg.arrays import EPS
from leverage.models.linearised import Batches, Linearised
from tests.network.cases import THRESHOLD, Formulas, Oracle, condition, networks, ratio, route


def unfinished(model, rows, **options):
    """A split at a reference that is far from stationary."""
    rest = model._rows.divide(rows)[1]
    noise = np.random.default_rng(0).normal(0, 0.3, model._theta.shape)
    shaken = model._moved(model._theta + noise, rest, "shaken")
    try:
        return lv.split(model, rows, retrained=shaken, **options)
    except ValueError as error:
        if "gradient of retrained shows" not in str(error):
            raise
    # By chance it fits the few retained rows, as only training without the penalty would.
    pull = model.alpha * np.linalg.norm(shaken._theta)
    assert np.linalg.norm(Oracle(model, rest.ids, shaken._theta).gradient) < 2e-3 * pull
    reject()


@given(networks(), st.booleans())
def test_statement_23_newton_step_and_its_retain_free_form(case, dense):
    model, rows = case
    with route(dense) as unit:
        split = unfinished(model, rows)
        plain, free = (split.gap(lv.Newton(flag)).model._theta for flag in (False, True))
    f, r = (Oracle(model, ids, model._theta) for ids in (rows, split.retain_ids))
    retained = r.ggn + model.alpha * np.eye(len(plain))
    step = -np.linalg.solve(retained, r.gradient + model.alpha * model._theta)
    spread = np.linalg.solve(retained + f.ggn, f.J.T)
    woodbury = spread @ np.linalg.solve(np.eye(len(f.B)) - f.B @ f.J @ spread, f.delta)
    unit *= condition(retained, f, r)
    assert ratio(plain, model._theta + step, unit) < THRESHOLD
    assert ratio(free, model._theta + woodbury, unit) < THRESHOLD


@given(networks())
def test_statement_24_products_equal_autodiff(case):
    model, _ = case
    rng = np.random.default_rng(0)
    theta, step = rng.normal(size=(2, model._theta.size))
    ours = Linearised(Batches(model, model._rows), theta)
    oracle, unit = Oracle(model, range(model.n), theta), EPS * model.n
    assert ratio(next(ours.jacobians())[1], oracle.J, unit) < THRESHOLD
    assert ratio(ours.push(step), oracle.J @ step, unit) < THRESHOLD
    assert ratio(ours.gradient(), oracle.gradient, unit) < THRESHOLD
    assert ratio(ours.gauss_newton(), oracle.ggn, unit) < THRESHOLD
    assert ratio(ours.curvature()(step), oracle.ggn @ step, unit) < THRESHOLD
    assert ratio(ours.curvature(hessian=True)(step), oracle.hessian @ step, unit) < THRESHOLD


@given(networks(activations=("tanh",), steps=(0,)))
def test_statement_24_products_equal_finite_differences(case):
    model, _ = case
    step, h = np.random.default_rng(0).normal(size=model._theta.size), EPS ** (1 / 3) / 4
    rows = Batches(model, model._rows)
    here, up, down = (Linearised(rows, model._theta + t * step) for t in (0, h, -h))
    slope = (up.gradient() - down.gradient()) / (2 * h)
    for ours, difference, value in (
        (here.push(step), (up.outputs - down.outputs) / (2 * h), here.outputs),
        (here.curvature(hessian=True)(step), slope, here.gradient()),
    ):  # a difference quotient has the rounding of the two values, over h
        unit = EPS / h * max(1, np.linalg.norm(value) / np.linalg.norm(difference))
        assert ratio(ours, difference, unit) < THRESHOLD


@given(networks(activations=("tanh",), steps=(2000,)), st.booleans(), st.floats(0.05, 0.9))
def test_statement_25_gap_from_the_kernel(case, dense, share):
    with route(dense) as unit:
        split = lv.split(*case)
        gap = split.gap(lv.GradDiff(share * split.rho_max))
    at, s = Formulas(split), gap.method.rho / split.n
    pushed = np.linalg.solve(np.eye(len(at.f.B)) - s * at.f.B @ at.K(at.f), at.f.delta)
    # The statement is for a stationary reference, and ours is one up to this share of the push.
    unit = (unit + gap.evidence.gradient_share) * at.condition / (1 - share)
    assert split.retrained.stationary
    assert ratio(gap.forget, s * at.K(at.f) @ pushed, unit) < THRESHOLD
    assert ratio(gap.retain, s * at.K(at.r) @ pushed, unit) < THRESHOLD


@given(networks(), st.booleans())
def test_statement_26_limit_is_where_the_curvature_turns_indefinite(case, dense):
    with route(dense) as unit:
        split = unfinished(*case)
        at = Formulas(split)
        assert ratio(split.rho_max, at.rho_max, unit * at.condition) < THRESHOLD
        split.gap(lv.GradDiff(0.999 * at.rho_max))
        with pytest.raises(lv.UnstableError, match="stable only below"):
            split.gap(lv.GradDiff(1.001 * at.rho_max))


@settings(max_examples=settings().max_examples // 2)
@given(networks(activations=("tanh",), steps=(2000,)))
def test_statement_27_error_falls_as_rho_squared_with_the_hessian_and_as_rho_without(case):
    model, rows = case
    retrained = model.forget(rows)
    r, f = (Oracle(model, ids, retrained._theta) for ids in (retrained.ids, rows))
    H = r.hessian + model.alpha * np.eye(len(r.theta))
    lowest = np.linalg.eigvalsh(H)[0]
    assume(len(model.layers) > 1 and lowest > 1e-3 * model.alpha)  # curved, at a strict minimum
    # A rho at which θ moves little, and the curvature changes little.
    rho = 1e-3 * min(lowest, 1) / (np.linalg.norm(f.gradient) + np.linalg.norm(f.hessian, 2))
    errors = {}
    for kind in ("hessian", "ggn"):
        split = lv.split(model, rows, retrained=retrained, curvature=kind)
        checks = [split.check(lv.GradDiff(rho / k)) for k in (1, 4)]
        errors[kind] = np.array([np.linalg.norm(c.gap.retain - c.retain) for c in checks])
    noise = 1e3 * EPS * np.linalg.norm(r.f(r.theta))
    assert errors["hessian"][1] <= errors["hessian"][0] / 4**1.8 + noise
    if errors["ggn"][0] > THRESHOLD * (errors["hessian"][0] + noise):
        assert np.log(errors["ggn"][0] / errors["ggn"][1]) / np.log(4) == pytest.approx(1, abs=0.05)


@given(st.floats(0.5, 2), st.floats(0.01, 0.3))
def test_statement_27_linearising_a_square_errs_by_the_squared_step(root, rho):
    class Square(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.theta = torch.nn.Parameter(torch.tensor([root], dtype=torch.float64))

        def forward(self, x):
            return x[:, 0] * self.theta**2

    rows = [[1.0], [1.0]], [root**2, 0.0]
    model = lv.from_torch(Square(), rows, loss="squared", alpha=0)
    gap = lv.split(model, [1], retrained=Square()).gap(lv.GradDiff(rho))
    step = gap.model.module.theta.item() - root
    real = gap.model.outputs([[1.0]]) - root**2
    assert ratio(real - gap.forget, step**2, EPS / rho**2) < THRESHOLD
    assert ratio(gap.evidence.linearisation_error, step / (2 * root), EPS / rho**2) < THRESHOLD


@given(networks(), st.booleans(), st.floats(0, 0.9), st.sampled_from([0.0, 0.1]))
def test_statement_28_leftover_gradient_is_part_of_the_step(case, dense, share, damping):
    with route(dense) as unit:
        split = unfinished(*case, damping=damping)
        at = Formulas(split, damping)
        gap = split.gap(lv.GradDiff(share * at.rho_max))
    step, unit = at.step(gap.method.rho), unit * at.condition / (1 - share)
    assert ratio(gap.model._theta - split.retrained._theta, step, unit) < THRESHOLD
    assert ratio(gap.retain, at.r.J @ step, unit) < THRESHOLD
    assert ratio(gap.evidence.gradient, np.linalg.norm(at.leftover) / at.n, EPS * at.n) < THRESHOLD
    assert gap.evidence.damping == damping
