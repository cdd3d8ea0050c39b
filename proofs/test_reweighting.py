"""Statements 19 to 21: methods that minimise R + s Σ φ(ℓ) over the forget rows."""

import numpy as np
import pytest
import sympy as sp
from scipy.linalg import block_diag

import leverage as lv
from proofs import network
from proofs.algebra import Symmetric, gradient, proved, square, stationary
from proofs.ridge import (
    NEW, RHO, I_m, K_af, K_ff, R, X_a, X_f,
    at, e_minus, e_plus, m, retrained, rho, s, shipped, theta, two_rows, y_f,
)  # fmt: skip

loss, reference, gamma = sp.symbols("ell ell_ref gamma", real=True)
beta, T = sp.symbols("beta T", positive=True)


def softplus(x):
    return sp.log(1 + sp.exp(x))


def sigma(x):
    return 1 / (1 + sp.exp(-x))


NPO = 2 / beta * softplus(-beta * (loss - reference))
SimNPO = 2 / beta * softplus(-beta * (loss / T - gamma))
at = at | {beta: 0.4, gamma: 0.3, T: 1}
PREFERENCES = pytest.mark.parametrize(
    ("phi", "method"),
    [(NPO, lv.NPO(RHO, 0.4)), (SimNPO, lv.SimNPO(RHO, 0.4, 0.3))],
    ids=["NPO", "SimNPO"],
)

W = Symmetric("W", m, m)  # diag(w), with the weights of the forget rows at some θ


def weights(phi, residuals):
    """W for the forget rows of the example, when they have these residuals."""
    rows = zip(at(residuals) ** 2 / 2, at(e_plus) ** 2 / 2, strict=True)
    return np.diag([(at | {loss: now, reference: was})(-phi.diff(loss)) for now, was in rows])


@pytest.mark.parametrize(
    ("phi", "stated", "method"),
    [
        (-loss, sp.S.One, lv.GradDiff()),
        (NPO, 2 * sigma(-beta * (loss - reference)), lv.NPO(beta=0.4)),
        (SimNPO, 2 / T * sigma(-beta * (loss / T - gamma)), lv.SimNPO(beta=0.4, gamma=0.3)),
    ],
    ids=["GradDiff", "NPO", "SimNPO"],
)
def test_statement_19_the_weight_of_each_method(phi, stated, method):
    """Exact symbols: the table of methods."""
    weight = -phi.diff(loss)
    assert sp.simplify(weight - stated) == 0

    here, rows = at | {loss: 2, reference: 0.5, T: 3}, lv.ForgetRows(*np.array([[0], [0.5], [3]]))
    assert here.same(weight, method.weight(np.array([2.0]), rows))
    assert here.different(weight, phi.diff(loss))


@PREFERENCES
def test_statement_19_frozen_weights_are_forget_weights(phi, method):
    """Symbolic dimensions. A constant −φ′ = w makes φ(ℓ) = −wℓ, up to a constant."""
    e = X_f * theta - y_f
    frozen = X_a * (stationary(R - s * e.T * W * e / 2, theta) - retrained)
    assert proved(frozen, s * K_af * (I_m - s * W * K_ff).I * W * e_minus)

    result = shipped().gap(type(method)(**vars(method) | {"frozen": True}))
    assert (at | {W: weights(phi, e_minus)}).same(frozen, result.on(NEW))
    assert (at | {W: weights(phi, e_plus)}).different(frozen, result.on(NEW))


def test_statement_19_simnpo_fades_on_a_large_loss():
    """Exact symbols."""
    weight = -SimNPO.diff(loss).subs({gamma: 0, T: 1})
    assert sp.limit(weight, loss, sp.oo) == 0
    small = weight.subs({beta: sp.Rational(5, 2), loss: sp.Rational(22, 5)})
    assert f"{float(small):.0e}" == "3e-05"

    result = shipped([[1], [1]], [0, 8.8**0.5], [1], lam=0).gap(lv.SimNPO(0.5, frozen=True))
    assert at.same(small, result.weights)
    assert result.saturated


def test_statement_20_the_true_linearisation():
    """Any φ and any loss of two outputs, which covers each pair of outputs of a larger model."""
    z, phi = sp.Matrix(sp.symbols("z:2")), sp.Function("phi")
    row = sp.Function("ell")(*z)
    delta, B, w, bend = row.diff(z), sp.hessian(row, z), -phi(row).diff(row), phi(row).diff(row, 2)
    assert (-phi(row).diff(z) - w * delta).expand().is_zero_matrix
    assert (-sp.hessian(phi(row), z) - (w * B - bend * delta * delta.T)).expand().is_zero_matrix

    split, here = network.shipped(), network.values_at(network.shipped().retrained)
    slopes, bends = [], []
    for i in network.FORGET:
        was = network.each([network.entropy], network.parameters(split.model), [i]).item()
        pushed = -NPO.subs({loss: network.entropy, reference: was, beta: 0.4})
        point = network.parameters(split.retrained)
        slopes.append(network.each(pushed.diff(network.z), point, [i]))
        bends.append(network.each(sp.hessian(pushed, network.z), point, [i])[0])
    here |= {network.delta: slopes, network.B: block_diag(*bends)}
    predicted = network.J_a * network.forecast
    assert here.same(predicted, split.gap(lv.NPO(network.RHO, 0.4)).retain, network.TRAINED)
    assert here.different(predicted, split.gap(lv.NPO(network.RHO, 0.4, frozen=True)).retain)


@PREFERENCES
def test_statement_20_the_second_derivative(phi, method):
    """Exact symbols. For SimNPO with T tokens it is βw(1/T − w/2)."""
    w, bend, tokens = -phi.diff(loss), phi.diff(loss, 2), T if phi.has(T) else 1
    assert sp.simplify(bend - beta * w * (sp.S.One / tokens - w / 2)) == 0

    here, rows = at | {loss: 2, reference: 0.5, T: 3}, lv.ForgetRows(*np.array([[0], [0.5], [3]]))
    assert here.same(-bend, method.slope(np.array([2.0]), rows))
    assert here.different(bend, beta * w * (1 - w))


def test_statement_20_the_curvature_can_be_indefinite():
    """Exact, for NPO with β = 1 on a squared loss of two outputs."""
    z = sp.Matrix(sp.symbols("z:2"))
    pushed = -NPO.subs({loss: square(z)[0] / 2, reference: 2, beta: 1})
    assert sp.hessian(pushed, z).subs({z[0]: 2, z[1]: 0}) == sp.diag(-1, 1)


@PREFERENCES
def test_statement_21_the_stationary_point_has_m_unknowns(phi, method):
    """The chain rule for one row and any φ; then symbolic dimensions, with W = diag(w(e))."""
    residual, any_phi = sp.Symbol("e"), sp.Function("phi")
    w = -any_phi(loss).diff(loss).subs(loss, residual**2 / 2)
    assert sp.expand(any_phi(residual**2 / 2).diff(residual) + w * residual) == 0

    e = X_f * theta - y_f
    stationarity = [gradient(R, theta) - s * X_f.T * W * e]
    assert proved(e, e_minus + s * K_ff * W * e, given=stationarity)
    assert proved(X_a * (theta - retrained), s * K_af * W * e, given=stationarity)

    result = shipped().gap(method)
    here = at | {theta: result.model.coef}
    here |= {W: weights(phi, here(e))}
    assert here.same(gradient(R, theta), s * X_f.T * W * e)
    assert here.same(s * K_af * W * e, result.on(NEW))
    assert (here | {W: weights(phi, e_minus)}).different(s * K_af * W * e, result.on(NEW))


def test_statement_21_several_points_and_a_branch_that_ends():
    """Exact, in one dimension, for φ = −ℓ²/2. The branch from θ_r = 0 ends in a fold."""

    class Growing(lv.Reweighting):
        def weight(self, loss, rows):
            return loss

    t = sp.Symbol("t", real=True)
    objective = t**2 / 4 + rho / 2 * -(((t - 1) ** 2 / 2) ** 2) / 2
    [needed] = sp.solve(objective.diff(t), rho)  # the ρ at which t is stationary
    [fold] = sp.solve(needed.diff(t), t)
    assert sp.solveset(needed.diff(t) >= 0, t, sp.Interval.Lopen(fold, 0)) == sp.EmptySet
    assert (needed.subs(t, 0), needed.subs(t, fold)) == (0, sp.Rational(8, 27))
    points = sp.solve(needed - sp.Rational(1, 4), t)
    [ours] = [point for point in points if fold < point < 0]
    assert len(points) == 3

    found = two_rows().gap(Growing(0.25)).model.coef
    assert at.same(ours, found)
    assert all(at.different(point, found) for point in points if point != ours)
    with pytest.raises(lv.UnstableError) as ended:
        two_rows().gap(Growing(0.3))
    assert at.same(needed.subs(t, fold), ended.value.rho_max, within=1e-4)  # found by search


def test_statement_21_the_branch_of_npo_can_end():
    """Exact, in one dimension. Two forget rows push opposite ways, until θ_r is no minimum."""
    t, half = sp.Symbol("t", real=True), sp.Rational(1, 2)
    pushes = (NPO.subs({loss: (t - y) ** 2 / 2, reference: half}) for y in (1, -1))  # as θ* = 0
    objective = t**2 / 6 + rho / 3 * sum(pushes)
    assert objective.diff(t).subs(t, 0) == 0
    [end] = sp.solve(objective.diff(t, 2).subs(t, 0), rho)

    split = shipped([[1], [1], [1]], [1, -1, 0], lam=0)
    found = split.sweep([0.1, 1.0], lv.NPO(beta=0.4)).rho_max
    assert at.same(end, found, within=1e-4)  # found by search
    assert at.different(end, split.gap(lv.NPO(0.1, 0.4, frozen=True)).rho_max)
