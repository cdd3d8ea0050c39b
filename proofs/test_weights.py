"""Statements 14 and 18: forget weights, sample weights, an intercept and several outputs.

Weights W ≥ 0 are written W = DD with D = W^½, so that Σ wⱼℓⱼ = ‖D(Xθ − y)‖²/2. D needs no inverse.
"""

import numpy as np
import sympy as sp

import leverage as lv
from proofs.algebra import Symmetric, hessian, proved, square, stationary
from proofs.ridge import (
    LAM, NEW, RHO, F, I_d, I_m, K_af, K_ff, K_rf, R, X, X_a, X_f, X_r,
    at, d, e_minus, gap, lam, m, n, retrained, rho, s, shipped, theta, v, y, y_f, y_r,
)  # fmt: skip
from proofs.values import top

D, D_r = Symmetric("D", m, m), Symmetric("D_r", n - m, n - m)
W = D * D
F_weighted = square(D * (X_f * theta - y_f)) / (2 * n)
WEIGHTS = np.array([0.3, 1.5, 2.0, 0.5, 1.0, 3.0, 0.2])
at = at | {D: np.diag(WEIGHTS[:2] ** 0.5), D_r: np.diag(WEIGHTS[2:] ** 0.5)}


def scaled(expression):
    """The same expression for forget rows and targets that are multiplied by D."""
    return expression.xreplace({X_f: D * X_f, y_f: D * y_f})


def limit_and_bound(K, K_self, residual):
    """Statement 14's ρ_max, and its bound on the RMS gap of the rows of K."""
    limit = at(n) / top(at(D * K_self * D))
    size = np.linalg.norm(at(K * D), 2) * np.linalg.norm(at(D * residual))
    return limit, at(s) * size / (1 - RHO / limit) / np.sqrt(len(at(K)))


def test_statement_14_the_gap_with_forget_weights():
    """Symbolic dimensions."""
    weighted = X_a * (stationary(R - rho * F_weighted, theta) - retrained)
    assert proved(weighted, s * K_af * (I_m - s * W * K_ff).I * W * e_minus)

    assert at.same(weighted, shipped().gap(lv.GradDiff(RHO, weights=WEIGHTS[:2])).on(NEW))
    assert at.different(weighted, s * K_af * (I_m - s * K_ff * W).I * W * e_minus)


def test_statement_14_the_limit_and_bound_with_forget_weights():
    """Symbolic dimensions. Weighting is scaling the rows, so statements 10 and 11 apply."""
    assert proved(F_weighted, scaled(F))
    assert proved(scaled(K_ff), D * K_ff * D)
    assert proved(scaled(K_af), K_af * D)
    assert proved(scaled(e_minus), D * e_minus)

    result = shipped().gap(lv.GradDiff(RHO, weights=WEIGHTS[:2]))
    for K, stated in ((K_ff, result.bound_forget), (K_rf, result.bound_retain)):
        limit, bound = limit_and_bound(K, K_ff, e_minus)
        assert at.same(limit, result.rho_max)
        assert at.same(bound, stated, within=1e-7)  # the package rounds its bounds up
    assert at.different(n / top(at(W * K_ff * W)), result.rho_max)


def test_statement_18_sample_weights():
    """Symbolic dimensions. S_f = W."""
    R_weighted = square(D_r * (X_r * theta - y_r)) / (2 * n) + lam / 2 * square(theta)
    assert proved(R_weighted, R.xreplace({X_r: D_r * X_r, y_r: D_r * y_r}))
    assert proved(F_weighted, scaled(F))  # so statements 5 to 13 hold for the scaled rows

    curvature = hessian(R_weighted, theta)
    assert proved(curvature, X_r.T * D_r * D_r * X_r / n + lam * I_d)
    K_self, K_cross, K_any = (rows * curvature.I * X_f.T for rows in (X_f, X_r, X_a))
    before, after, end = (stationary(R_weighted + c * F_weighted, theta) for c in (1, 0, -rho))
    plus, minus = X_f * before - y_f, X_f * after - y_f
    assert proved(minus, (I_m + K_self * W / n) * plus)
    assert proved(X_a * (end - after), s * K_any * (I_m - s * W * K_self).I * W * minus)

    split = shipped(sample_weight=WEIGHTS)
    result, (limit, bound) = split.gap(lv.GradDiff(RHO)), limit_and_bound(K_cross, K_self, minus)
    assert at.same(K_any, split.K(NEW))
    assert at.same(plus, split.residual_original)
    assert at.same(minus, split.residual_retrained)
    assert at.same(X_a * (end - after), result.on(NEW))
    assert at.same(limit, split.rho_max)
    assert at.same(bound, result.bound_retain, within=1e-7)
    assert at.different(minus, (I_m + K_self / n) * plus)
    assert at.different(minus, (I_m + W * K_self / n) * plus)

    here = at | {v: at(end - after)}
    assert here.same(square(X_r * v) / (n - m), result.rms_retain**2)
    assert here.different(square(D_r * X_r * v) / (n - m), result.rms_retain**2)


def test_statement_18_an_intercept_is_a_column_without_a_penalty():
    """Symbolic dimensions. Only Eθ is penalised, and the results keep their form for any E."""
    E = sp.MatrixSymbol("E", d - 1, d)
    R_free = square(X_r * theta - y_r) / (2 * n) + lam / 2 * square(E * theta)
    curvature = hessian(R_free, theta)
    K_self, K_any = (rows * curvature.I * X_f.T for rows in (X_f, X_a))
    before, after, end = (stationary(R_free + c * F, theta) for c in (1, 0, -rho))
    minus = X_f * after - y_f
    assert proved(v.T * curvature * v, square(X_r * v) / n + lam * square(E * v))
    assert proved(minus, (I_m + K_self / n) * (X_f * before - y_f))
    assert proved(X_a * (end - after), s * K_any * (I_m - s * K_self).I * minus)

    ones, new = np.insert(X, 0, 1, axis=1), np.insert(NEW, 0, 1, axis=1)
    here = at | {d: 4, X_f: ones[:2], X_r: ones[2:], X_a: new, E: np.eye(4)[1:]}
    split = shipped(intercept=True)
    assert here.same(after, [split.retrained.intercept, *split.retrained.coef])
    assert here.same(K_any, split.K(NEW))
    assert here.same(X_a * (end - after), split.gap(lv.GradDiff(RHO)).on(NEW))
    assert here.different(X_a * (end - after), gap)  # which penalises the intercept too


def test_statement_18_several_outputs_share_one_leverage():
    """Symbolic dimensions, the number of outputs among them."""
    c = sp.Symbol("c", integer=True, positive=True)
    Theta, Y_r, Y_f = (sp.MatrixSymbol(x.name.upper(), x.rows, c) for x in (theta, y_r, y_f))
    retain = square(X_r * Theta - Y_r) / (2 * n) + lam / 2 * square(Theta)
    forget = square(X_f * Theta - Y_f) / (2 * n)
    after, end = (stationary(sp.Trace(f), Theta) for f in (retain, retain - rho * forget))
    assert proved(X_a * (end - after), s * K_af * (I_m - s * K_ff).I * (X_f * after - Y_f))

    Y = np.column_stack([y, y**2])
    here, split = at | {c: 2, Y_f: Y[:2], Y_r: Y[2:]}, shipped(X, Y)
    assert here.same(K_ff, split.K_ff)
    assert here.same(X_a * (end - after), split.gap(lv.GradDiff(RHO)).on(NEW))
    assert (here | {lam: 2 * LAM}).different(K_ff, split.K_ff)  # as a mean over outputs would give
