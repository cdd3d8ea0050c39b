"""Statements 7 to 9, 15 and 17: where GradDiff ends on ridge, and how it gets there."""

import numpy as np
import pytest
import sympy as sp

import leverage as lv
from proofs import ridge
from proofs.algebra import gradient, hessian, proved
from proofs.ridge import (
    NEW, RHO, F, H_r, I_d, I_m, K_af, K_ff, M, R, X, X_f, X_r,
    at, e_minus, gap, m, n, original, retrained, rho, s, shipped, theta, two_rows, unlearned,
)  # fmt: skip
from proofs.values import rms


def test_statement_7_the_retrained_model_is_not_stationary():
    """Symbolic dimensions. The gradient there is −ρ∇F, which is zero only if ∇F is."""
    slope, push = (gradient(f, theta).subs(theta, retrained) for f in (R - rho * F, F))
    assert proved(slope, -rho * push)

    step = shipped().run(lv.GradDiff(RHO), steps=1, lr=0.1, start="retrained")
    assert at.same(np.linalg.norm(at(slope)), step.gradient[0])
    assert at.same(retrained - slope / 10, step.model.coef)
    assert at.different(retrained + slope / 10, step.model.coef)


def test_statement_8_the_step_from_the_retrained_model():
    """Symbolic dimensions."""
    curvature, step = hessian(R - rho * F, theta), unlearned - retrained
    assert proved(curvature, M)
    assert proved(M * step, s * X_f.T * e_minus)
    assert proved(curvature.I * X_f.T, H_r.I * X_f.T * (I_m - s * K_ff).I)

    split = shipped()
    assert at.same(step, split.gap(lv.GradDiff(RHO)).model.coef - split.retrained.coef)
    assert at.different(M * step, s * X_f.T * ridge.e_plus)
    assert at.different(curvature.I * X_f.T, H_r.I * X_f.T * (I_m + s * K_ff).I)


def test_statement_9_the_gap():
    """Symbolic dimensions. The remainder is s² times a factor that tends to K_af K_ff e⁻."""
    amplified = (I_m - s * K_ff).I * e_minus
    assert proved(gap, s * K_af * amplified)
    assert proved(gap - s * K_af * e_minus, s**2 * K_af * K_ff * amplified)

    result = shipped().gap(lv.GradDiff(RHO))
    assert at.same(gap, result.on(NEW))
    assert at.same(X_f * (unlearned - retrained), result.forget)
    assert at.same(X_r * (unlearned - retrained), result.retain)
    assert at.different(gap, -s * K_af * amplified)
    assert at.different(gap, rho / (n - m) * K_af * (I_m - rho / (n - m) * K_ff).I * e_minus)


def test_statement_15_the_loss_rises_while_the_model_moves_away():
    """Exact, in one dimension. The package's two rows halve both objectives."""
    t = sp.Symbol("t")
    retain, forget = t**2 / 2, (t - 1) ** 2 / 2
    [end] = sp.solve((retain - rho * forget).diff(t), t)
    [limit] = sp.solve((retain - rho * forget).diff(t, 2), rho)
    assert sp.cancel(end + rho / (1 - rho)) == 0
    assert limit == 1

    rhos = [sp.Rational(quarters, 4) for quarters in range(4)]
    losses = [forget.subs(t, end).subs(rho, value) for value in rhos]
    distances = [abs(end.subs(rho, value)) for value in rhos]
    assert losses == [sp.Rational(1, 2), sp.Rational(8, 9), 2, 8]
    assert distances == [0, sp.Rational(1, 3), 1, 3]

    sweep = two_rows().sweep([0, 0.25, 0.5, 0.75])
    assert at.same(limit, sweep.rho_max)
    assert at.same(losses, sweep.forget_loss)
    assert at.same(distances, sweep.rms_forget)
    assert at.different(-rho / (1 + rho), two_rows().gap(lv.GradDiff(RHO)).forget)


eta, t = sp.Symbol("eta", positive=True), sp.Symbol("t", integer=True, nonnegative=True)


@pytest.mark.parametrize("share", [0.3, 1.5], ids=["stable", "past the limit"])
def test_statement_17_gradient_descent_in_closed_form(share):
    """Symbolic dimensions, by induction on t. M needs an inverse, but need not be positive."""
    stepped = theta - eta * gradient(R - rho * F, theta)
    assert proved(stepped - unlearned, (I_d - eta * M) * (theta - unlearned))

    split = shipped()
    method = lv.GradDiff(share * split.rho_max)
    here = at | {rho: method.rho, eta: 0.1}
    theta_t = unlearned + (I_d - eta * M) ** t * (original - unlearned)
    gaps = [X @ (here | {t: steps})(theta_t - retrained) for steps in range(41)]
    for route in (split.run, split.forecast_run):
        run = route(method, steps=40, lr=0.1)
        assert (here | {t: 40}).same(theta_t, run.model.coef)
        assert here.same([rms(rows[:2]) for rows in gaps], run.rms_forget)
        assert 0 < run.best_step == np.argmin([rms(rows) for rows in gaps]) < 40
    assert (here | {t: 40}).different(theta_t.subs(eta, eta * n / (n - m)), run.model.coef)
