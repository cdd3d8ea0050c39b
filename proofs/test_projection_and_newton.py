"""Statements 22 and 23: the methods that start from the original model."""

import numpy as np
import sympy as sp

import leverage as lv
from proofs import network
from proofs.algebra import Symmetric, gradient, hessian, proved, square, stationary
from proofs.ridge import (
    RHO, F, H_r, M, R, X, X_f,
    at, d, e_minus, e_plus, n, original, retrained, rho, shipped, theta,
)  # fmt: skip

q = sp.Symbol("q", integer=True, positive=True)
Z, move = sp.MatrixSymbol("Z", d, q), sp.MatrixSymbol("move", q, 1)
start = sp.MatrixSymbol("start", d, 1)
confined = (R - rho * F).subs(theta, start + Z * move)
projected = (start + Z * stationary(confined, move)).subs(start, original)

# The top direction of the example's retained rows holds over half of their trace; two are left.
spectrum, directions = np.linalg.eigh(X[2:].T @ X[2:])
at = at | {q: 2, Z: directions[:, :2]}


def test_statement_22_the_projected_model():
    """Symbolic dimensions, for any Z."""
    push = Z * (Z.T * M * Z).I * Z.T * X_f.T / n
    assert proved(projected, original + (1 + rho) * push * e_plus)

    assert spectrum[-1] > spectrum.sum() / 2
    found = shipped().gap(lv.Projected(RHO, energy=0.5)).model.coef
    assert at.same(projected, found)
    assert at.different(projected, original + rho * push * e_plus)
    assert at.different(projected, original + (1 + rho) * push * e_minus)


def test_statement_22_a_gap_remains_at_rho_zero():
    """Symbolic dimensions. The part of θ* − θ_r that is orthogonal to Z stays, at every ρ."""
    fixed = sp.MatrixSymbol("fixed", d, 1)
    kept = fixed.T * (original - retrained)
    assert proved(fixed.T * (projected - retrained), kept, given=[fixed.T * Z])

    here, split = at | {rho: 0, fixed: directions[:, 2]}, shipped()
    assert here.different(kept, 0)
    assert here.same(X_f * (projected - retrained), split.gap(lv.Projected(0, energy=0.5)).forget)


def test_statement_22_the_limit_of_the_projection():
    """Symbolic dimensions. ZᵀMZ is M for the rows X_f Z, so statement 10 gives its limit."""
    curvature = hessian(confined, move)
    assert proved(curvature, Z.T * M * Z)
    assert proved(curvature, Z.T * H_r * Z - rho / n * square(X_f * Z))

    split = shipped()
    limit = split.gap(lv.Projected(RHO, energy=0.5)).rho_max
    assert at.same(n / np.linalg.norm(at(X_f * Z * (Z.T * H_r * Z).I * Z.T * X_f.T), 2), limit)
    assert at.different(split.rho_max, limit)


def test_statement_23_newton_is_exact_for_ridge():
    """Symbolic dimensions, from any θ."""
    newton = theta - hessian(R, theta).I * gradient(R, theta)
    assert proved(newton, retrained)

    here = at | {theta: at(original)}
    assert here.same(newton, shipped().gap(lv.Newton()).model.coef)
    assert here.different(newton, theta - hessian(R + F, theta).I * gradient(R, theta))


def test_statement_23_newton_without_the_retained_rows():
    """Symbolic dimensions. θ* is stationary, so R = L − F is known from H and the forget rows."""
    step, J_f, B, delta = network.step, network.J_f, network.B, network.delta
    H = Symmetric("H", d, d)
    newton = stationary(step.T * H * step / 2 - network.F, step)
    assert proved(newton, H.I * J_f.T * (network.I_k - B * J_f * H.I * J_f.T / n).I * delta / n)

    split = network.shipped()
    here = network.values_at(split.model)
    here |= {H: here(network.H_r + network.H_f)}
    for retain_free in (False, True):
        found = network.parameters(split.gap(lv.Newton(retain_free)).model)
        assert here.same(newton, found - network.parameters(split.model), network.TRAINED)
    assert here.same(newton, -network.H_r.I * network.leftover, network.TRAINED)
    assert here.different(newton, H.I * J_f.T * delta / n)
