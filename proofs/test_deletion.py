"""Statements 3 to 6: from the original ridge model to the retrained one."""

import numpy as np

from proofs.algebra import hessian, proved, square
from proofs.ridge import (
    NEW, F, H, H_r, I_m, K_af, K_ff, K_rf, P, R, X_f,
    at, e_minus, e_plus, energy, m, n, original, retrained, shipped, theta, u, v,
)  # fmt: skip


def test_statement_3_curvature_and_self_leverage_are_positive():
    """Symbolic dimensions. Both quadratic forms are sums of squares."""
    curvature = hessian(R, theta)
    assert proved(curvature, H_r)
    assert proved(v.T * curvature * v, energy(v))
    assert proved(K_ff.T, K_ff)
    assert proved(u.T * K_ff * u, energy(curvature.I * X_f.T * u))

    split = shipped()
    assert at.same(X_f * curvature.I * X_f.T, split.K_ff)
    assert at.same(K_rf, split.K_rf)
    assert at.same(K_af, split.K(NEW))
    assert at.different(X_f * H.I * X_f.T, split.K_ff)


def test_statement_4_retraining_is_one_solve():
    """Symbolic dimensions."""
    assert proved(retrained - original, H_r.I * X_f.T * e_plus / n)

    model = shipped().model
    assert at.same(original, model.coef)
    assert at.same(retrained - original, model.forget([0, 1]).coef - model.coef)
    assert at.different(retrained - original, H_r.I * X_f.T * e_plus / (n - m))
    assert at.different(retrained - original, H_r.I * X_f.T * e_minus / n)


def test_statement_5_forgetting_enlarges_the_residual():
    """Symbolic dimensions. Both excesses are sums of squares."""
    growth = I_m + K_ff / n
    assert proved(e_minus, growth * e_plus)

    excess = energy(H_r.I * X_f.T * u) / n
    assert proved(u.T * growth * u - square(u), excess)  # so no eigenvalue is below 1
    assert proved(square(growth * u) - square(u), 2 * excess + square(K_ff * u / n))

    split = shipped()
    assert at.same(e_plus, split.residual_original)
    assert at.same(e_minus, split.residual_retrained)
    assert at.different(e_minus, (I_m - K_ff / n) * e_plus)


def test_statement_6_woodbury():
    """Symbolic dimensions."""
    whole, retained = hessian(R + F, theta), hessian(R, theta)
    assert proved(whole, H)
    update = H.I * X_f.T * (I_m - P).I * X_f * H.I / n
    assert proved(retained.I, H.I + update)
    assert proved((I_m + K_ff / n) * (I_m - P), I_m)  # so I − P has an inverse, and this is it

    model = shipped().model
    downdated = model.forget([0, 1], solver="woodbury")
    assert downdated.solver == "woodbury"
    assert at.same(original + (H.I + update) * X_f.T * e_plus / n, downdated.coef)
    assert at.same((I_m - P).I, np.eye(2) + shipped().K_ff / 7)
    assert at.different(retained.I, H.I - update)
