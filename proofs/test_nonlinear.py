"""Statements 24 to 28: the local approximation of a nonlinear model."""

import numpy as np
import pytest
import sympy as sp
from scipy.linalg import block_diag

import leverage as lv
from leverage.models.losses import Softmax
from proofs import ridge
from proofs.algebra import gradient, hessian, proved, square, stationary
from proofs.network import (
    ALL, FORGET, LAM, RETAIN, RHO, TRAINED, B, F, H_f, H_r, I_k, J_a, J_f, K_af, K_ff, R,
    delta, each, entropy, forecast, jacobian, k, label, leftover, loss_gradient, loss_hessian,
    n, outputs, parameters, rho, s, shipped, step, values_at, z,
)  # fmt: skip
from proofs.values import Values, rms, top

p = z.applyfunc(sp.exp) / sum(z.applyfunc(sp.exp))
softmax_root = sp.diag(*p.applyfunc(sp.sqrt)) - p * p.applyfunc(sp.sqrt).T
one_row = Values(zip([*z, *label], [0.5, -1, 2, 0, 1, 0], strict=True))
LOGITS, LABEL = np.array([[0.5, -1, 2]]), np.array([[1]])
CURVATURES = pytest.mark.parametrize("curvature", ["ggn", "hessian"])


def test_statement_24_the_chain_rule():
    """Any loss of two outputs, each any function of two parameters. Rows only add up."""
    t = sp.Matrix(sp.symbols("t:2"))
    f = sp.Matrix([sp.Function(name)(*t) for name in "fg"])
    loss, J = sp.Function("ell")(*f), f.jacobian(t)
    slope = sp.Matrix([loss.diff(output) for output in f])
    bend = sp.Matrix([[loss.diff(one, other) for one in f] for other in f])
    rest = slope[0] * sp.hessian(f[0], t) + slope[1] * sp.hessian(f[1], t)
    assert (loss.diff(t) - J.T * slope).expand().is_zero_matrix
    assert (sp.hessian(loss, t) - J.T * bend * J - rest).expand().is_zero_matrix

    model = shipped().retrained
    ggn, exact = values_at(model), values_at(model, "hessian")
    assert ggn.same(J_f.T * delta / n, loss_gradient(parameters(model), FORGET))
    assert ggn.same(delta, shipped().residual_retrained)
    assert ggn.same(K_ff, shipped().K_ff)
    assert exact.same(K_ff, shipped(curvature="hessian").K_ff)
    assert ggn.different(K_ff, shipped(curvature="hessian").K_ff)


def test_statement_24_softmax():
    """Exact symbols, for three classes. B is singular: it maps a common shift to zero."""
    slope, bend = entropy.diff(z), sp.hessian(entropy, z)
    assert sp.simplify(slope - (p - label)).is_zero_matrix
    assert sp.simplify(bend - (sp.diag(*p) - p * p.T)).is_zero_matrix
    assert sp.simplify(bend * sp.ones(3, 1)).is_zero_matrix

    assert one_row.same(entropy, Softmax().value(LOGITS, LABEL))
    assert one_row.same(slope, Softmax().gradient(LOGITS, LABEL))
    assert one_row.same(bend, Softmax().curvature(LOGITS.repeat(3, axis=0))(np.eye(3)))
    assert one_row.different(bend, sp.diag(*p))


@CURVATURES
def test_statement_25_the_forecast(curvature):
    """Symbolic dimensions."""
    push = gradient(F, step).subs(step, 0 * step).doit()
    assert proved(hessian(F, step), H_f)
    assert proved(forecast, rho * (H_r - rho * H_f).I * push)
    assert proved(J_a * forecast, s * K_af * (I_k - s * B * K_ff).I * delta)

    split = shipped(curvature=curvature)
    at, result = values_at(split.retrained, curvature), split.gap(lv.GradDiff(RHO))
    assert at.same(K_af, split.K_rf)
    assert at.same(J_a * forecast, result.retain, TRAINED)
    assert at.same(J_f * forecast, result.forget, TRAINED)
    assert at.different(J_a * forecast, s * K_af * (I_k - s * K_ff * B).I * delta)


def test_statement_25_ridge_is_a_special_case():
    """Symbolic dimensions."""
    linear = {J_a: ridge.X_a, J_f: ridge.X_f, B: ridge.I_m, H_r: ridge.H_r, delta: ridge.e_minus}
    special = (J_a * forecast).xreplace(linear)
    assert proved(special, ridge.gap)
    assert ridge.at.same(special, ridge.shipped().gap(lv.GradDiff(ridge.RHO)).on(ridge.NEW))
    assert ridge.at.different((J_a * forecast).xreplace(linear | {delta: ridge.e_plus}), ridge.gap)


def test_statement_26_a_root_of_the_softmax_curvature():
    """Exact symbols, for three classes; then two, where B⁺δ grows as the true class vanishes."""
    root = sp.Matrix(sp.symbols("r:3", positive=True))
    root /= sp.sqrt(root.dot(root))  # √p, for any probabilities p
    shares = root.multiply_elementwise(root)
    S, bend = sp.diag(*root) - shares * root.T, sp.diag(*shares) - shares * shares.T
    assert (S * S.T - bend).applyfunc(sp.cancel).is_zero_matrix

    true = sp.Symbol("p", positive=True)
    shares = sp.Matrix([true, 1 - true])
    inverted = (sp.diag(*shares) - shares * shares.T).pinv() * (shares - sp.Matrix([1, 0]))
    assert sp.limit(sp.simplify(inverted[1]), true, 0) == sp.oo

    assert one_row.same(softmax_root.T, Softmax().root(LOGITS, np.eye(3)[None]))
    assert one_row.different(softmax_root.T * softmax_root, sp.hessian(entropy, z))


def test_statement_26_the_limit_without_inverting_the_loss_curvature():
    """Symbolic dimensions, for H_r = CᵀC with an inverse. The argument is that of statement 10."""
    S, u = sp.MatrixSymbol("S", k, k), sp.MatrixSymbol("u", k, 1)
    C, kappa = sp.MatrixSymbol("C", *H_r.shape), sp.Symbol("kappa", nonnegative=True)
    given, inner = [B - S * S.T], S.T * K_ff * S
    assert proved(
        (I_k - s * B * K_ff).I * delta,
        delta + s * S * (I_k - s * inner).I * S.T * K_ff * delta,
        given=given,
    )
    M, seen, back = hessian(R - rho * F, step), S.T * J_f * step, H_r.I * J_f.T * S
    squares = square(C * (step - s * back * seen)) + s * seen.T * (I_k - s * inner) * seen
    assert proved(step.T * M * step, squares, given=[*given, H_r - square(C)])
    mode = inner * u - kappa * u
    assert proved((back * u).T * M * back * u, kappa * (1 - s * kappa) * square(u), [*given, mode])

    split = shipped()
    at = values_at(split.retrained)
    at |= {S: block_diag(*each(softmax_root, parameters(split.retrained), FORGET))}
    assert at.same(S * S.T, B)
    assert at.same(n / top(at(inner)), split.rho_max)
    assert at.different(n / top(at(K_ff)), split.rho_max)


def test_statement_27_the_order_of_each_error():
    """Exact, for one parameter t: every Taylor term that reaches ρ² is a symbol. δθ = O(ρ)."""
    t, first, second, g, third, f1, f2, j1, j2 = sp.symbols("t a b g r_3 f_1 f_2 j_1 j_2")
    ggn, missed, forget_ggn = sp.symbols("G E G_f")
    retain, forget = (ggn + missed) * t**2 / 2 + third * t**3 / 6, f1 * t + f2 * t**2 / 2
    output = j1 * t + j2 * t**2 / 2

    def terms(expression):
        return [sp.factor(expression.diff(rho, order).subs(rho, 0)) for order in (1, 2)]

    path = first * rho + second * rho**2
    path = path.subs(
        sp.solve(terms((retain - rho * forget).diff(t).subs(t, path)), [first, second], dict=True)[
            0
        ]
    )

    def error(curvature):
        [moved] = sp.solve((curvature * t - rho * (f1 + forget_ggn * t)), t)
        return terms(output.subs(t, path) - output.diff(t).subs(t, 0) * moved)

    linear, quadratic = error(ggn + missed)
    assert linear == 0
    assert all(map(quadratic.has, (j2, third, f2)))  # the objective's curvature changes too
    assert sp.cancel(error(ggn)[0] + j1 * f1 * missed / (ggn * (ggn + missed))) == 0
    assert sp.expand((g + t) ** 2 - g**2 - (g**2).diff(g) * t) == t**2


def test_statement_27_the_three_errors_of_a_network():
    """The network's own derivatives, in numbers. Newton's method finds the true point."""
    split, method = shipped(), lv.GradDiff(RHO)
    origin, eye = parameters(split.retrained), np.eye(13)

    def slope(t):
        return loss_gradient(t, RETAIN) + LAM * t - RHO * loss_gradient(t, FORGET)

    def newton(t):
        bend = loss_hessian(t, RETAIN) + LAM * eye - RHO * loss_hessian(t, FORGET)
        return t - np.linalg.solve(bend, slope(t))

    def gap(t):
        return np.ravel(each(outputs, t, ALL) - each(outputs, origin, ALL))

    point, ran, at = origin, parameters(split.model), values_at(split.retrained)
    for _ in range(8):
        point, ran = newton(point), ran - 0.5 * slope(ran)
    assert at.same(newton(point), point)
    true, J = gap(point), jacobian(origin, ALL)
    best, ours = J @ (newton(origin) - origin), J @ at(forecast)

    check = split.check(method, run=split.run(method, steps=8, lr=0.5))
    for difference, reported in (
        (best - true, check.linearisation_error),
        (ours - best, check.curvature_error),
        (gap(ran) - true, check.optimiser_error),
    ):
        assert at.same(rms(difference) / rms(true), reported, within=1e-4)  # as `check` solves
    assert at.different(rms(ours - true) / rms(true), check.curvature_error)


def test_statement_27_an_optimiser_can_end_elsewhere():
    """Exact, for one parameter. Descent cannot cross the hill between two minima of R − ρF."""
    t = sp.Symbol("t", real=True)
    slope = ((t**2 - 1) ** 2 / 4 - rho * (t + 2) ** 2 / 2).diff(t)
    assert slope.subs({rho: 0, t: 1}) == 0  # θ_r, reached by training from t > 0
    [start] = sp.real_roots(slope.subs(rho, -1))  # θ*, as R + F is the case ρ = −1
    left, hill, next_to_retrained = sp.real_roots(slope.subs(rho, sp.Rational(1, 10)))
    assert start < left < hill < 1 < next_to_retrained


def test_statement_28_a_reference_that_is_not_stationary():
    """Symbolic dimensions."""
    moved = stationary(leftover.T * step + R - rho * F, step)
    assert proved(moved, (H_r - rho * H_f).I * (rho * J_f.T * delta / n - leftover))

    unfinished = shipped().run(lv.GradDiff(0), steps=5, lr=0.5).model
    at, result = values_at(unfinished), shipped(retrained=unfinished).gap(lv.GradDiff(RHO))
    assert at.same(J_a * moved, result.retain)
    assert at.same(np.linalg.norm(at(leftover)), result.evidence.gradient)
    assert at.different(J_a * forecast, result.retain)
