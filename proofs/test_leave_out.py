"""Leaving out every group: each shortcut, from the objective without that group.

The group is X_f, the first two rows of the example. H is the curvature of the mean objective.
"""

import numpy as np
import sympy as sp

import leverage as lv
from proofs.algebra import gradient, hessian, proved, square, stationary
from proofs.ridge import (
    LAM, F, H, H_r, I_d, I_m, P, R, X, X_f, X_r,
    at, d, e_minus, e_plus, lam, m, n, original, retrained, theta, y, y_f, y_r,
)  # fmt: skip
from proofs.values import Values

GROUPS, ALPHA = [0, 0, 1, 1, 2, 2, 2], 7 * LAM
MODEL = lv.ridge(X, y, ALPHA, intercept=False)
ROW = at | {m: 1, X_f: X[:1], y_f: y[:1], X_r: X[1:], y_r: y[1:]}


def test_held_out_residuals_and_changes_need_only_the_full_fit():
    """Symbolic dimensions. The second form of the change serves groups of more than d rows."""
    curvature, change = hessian(R + F, theta), original - retrained
    assert proved(curvature, H)
    assert proved((I_m - P) * e_minus, e_plus)
    assert proved(change, -H.I * X_f.T * e_minus / n)
    assert proved((I_d - H.I * X_f.T * X_f / n) * change, -H.I * X_f.T * e_plus / n)

    out = lv.leave_out(MODEL, GROUPS)
    assert at.same(y_f + (I_m - P).I * e_plus, out.outputs[:2])
    assert at.same(change, out.coef_change[0])
    assert at.different(y_f + (I_m + P).I * e_plus, out.outputs[:2])
    assert at.different(-H.I * X_f.T * e_plus / n, out.coef_change[0])
    large = at | {m: 4, X_f: X[:4], y_f: y[:4], X_r: X[4:], y_r: y[4:]}
    assert large.same(change, lv.leave_out(MODEL, np.arange(7) // 4).coef_change[0])


def test_cooks_distance_and_the_objective_without_a_group():
    """Symbolic dimensions. Q is the summed objective, Σe² + alpha‖θ‖², at its minimum."""
    change = original - retrained
    total, rest = 2 * n * (R + F).subs(theta, original), 2 * n * R.subs(theta, retrained)
    assert proved(n * change.T * H * change, e_minus.T * (e_minus - e_plus))
    assert proved(total - rest, e_plus.T * e_minus)

    out = lv.leave_out(MODEL, GROUPS)
    trace = np.trace(at(I_d - lam * H.I))
    scale = trace * at(total) / (7 - trace)
    assert at.same(n * change.T * H * change, out.cooks_distance[0] * scale)
    assert at.different(n * change.T * H_r * change, out.cooks_distance[0] * scale)


def test_the_degrees_of_freedom_that_go_with_a_row():
    """Symbolic dimensions, up to the trace. Σh = d − λ tr H⁻¹, with or without the row."""
    assert proved(H.I * (X_r.T * X_r + X_f.T * X_f) / n, I_d - lam * H.I)
    assert proved(H_r.I * X_r.T * X_r / n, I_d - lam * H_r.I)
    grown = H.I * X_f.T * (I_m - P).I * X_f * H.I / n
    assert proved(H_r.I - H.I, grown)

    freedom = 7 - np.trace(ROW(I_d - lam * H.I))
    spent = 1 - LAM * np.trace(ROW(grown))
    rest, out = ROW(2 * n * R.subs(theta, retrained)), lv.leave_out(MODEL)
    residual = -ROW(e_plus) / np.sqrt(1 - ROW(P))
    assert ROW.same(residual / np.sqrt(rest / (freedom - spent)), out.studentized[0])
    assert ROW.different(residual / np.sqrt(rest / (freedom - 1)), out.studentized[0])


def test_the_covariance_ratio():
    """Exact symbols, for two parameters: det H_r = (1 − h) det H."""
    a, b, c, u, v = sp.symbols("a b c u v")
    point, row = sp.Matrix(sp.symbols("t:2")), sp.Matrix([u, v])
    others = (point.T * sp.Matrix([[a, b], [b, c]]) * point)[0] / 2
    full, rest = (sp.hessian(f, point) for f in (others + (row.dot(point) - 1) ** 2 / 2, others))
    assert sp.simplify(rest.det() / full.det() - 1 + (row.T * full.inv() * row)[0]) == 0

    plain, out = ROW | {lam: 0}, lv.leave_out(lv.ridge(X, y, 0, intercept=False))
    before = plain((R + F).subs(theta, original)) / 4 * plain(H.I)
    after = plain(R.subs(theta, retrained)) / 3 * plain(H_r.I)
    assert plain.same(np.linalg.det(after) / np.linalg.det(before), out.covratio[0])
    assert plain.different(np.linalg.det(after * 3 / 4) / np.linalg.det(before), out.covratio[0])


def test_the_wide_form_does_not_divide_by_the_penalty():
    """Symbolic dimensions. With G = (AAᵀ + alpha I)⁻¹, I − hat = alpha G and e = −alpha Gy."""
    A, b, pick = sp.MatrixSymbol("A", n, d), sp.MatrixSymbol("b", n, 1), sp.MatrixSymbol("E", n, m)
    alpha = sp.Symbol("alpha", positive=True)
    objective = square(A * theta - b) / 2 + alpha * square(theta) / 2
    G = (A * A.T + alpha * sp.Identity(n)).I
    assert proved(sp.Identity(n) - A * hessian(objective, theta).I * A.T, alpha * G)
    assert proved(A * stationary(objective, theta) - b, -alpha * G * b)

    wide, targets = X.T, y[:3]
    held = pick.T * b - (pick.T * G * pick).I * pick.T * G * b
    for value in (0.0, 2.0):
        here = Values({n: 3, m: 2, d: 7, A: wide, b: targets, pick: np.eye(3, 2), alpha: value})
        out = lv.leave_out(lv.ridge(wide, targets, value, intercept=False), [0, 0, 1])
        assert here.same(held, out.outputs[:2])
        assert here.different(pick.T * b - pick.T * G * b, out.outputs[:2])


def test_a_direction_that_no_other_row_sees_has_least_norm():
    """Symbolic dimensions. If X_r N = 0, then λNᵀθ_r = 0 however small λ is."""
    N = sp.MatrixSymbol("N", d, 1)
    assert proved(N.T * gradient(R, theta), lam * N.T * theta, given=[X_r * N])

    own = X.copy()
    own[2:, 1] = own[2:, 0]
    for alpha in (0.0, 1e-12):
        model = lv.ridge(own, y, alpha, intercept=False)
        without = model.coef - lv.leave_out(model, GROUPS).coef_change[0]
        assert at.same(without[0], without[1])
        assert at.different(model.coef[0], model.coef[1])


def test_one_basis_serves_every_penalty():
    """Symbolic dimensions. If BᵀHB = I and BᵀB = S, another penalty δ turns H into I + δS."""
    B, S, delta = sp.MatrixSymbol("B", d, d), sp.MatrixSymbol("S", d, d), sp.Symbol("delta")
    larger = R + F + delta * square(theta) / 2
    given = [B.T * H * B - I_d, B.T * B - S]
    assert proved(B.T * hessian(larger, theta) * B, I_d + delta * S, given=given)
    assert proved(
        hessian(larger, theta) * (stationary(larger, theta) - original), -delta * original
    )

    values, vectors = np.linalg.eigh(at(H.I))
    inverse = B * (I_d + delta * S).I * B.T
    residual = X_f * (original - delta * inverse * original) - y_f
    squares = np.zeros(2)
    for group in range(3):
        k = np.equal(GROUPS, group)
        here = at | {m: k.sum(), X_f: X[k], y_f: y[k], X_r: X[~k], y_r: y[~k], delta: 2.0}
        here |= {B: vectors * np.sqrt(values), S: np.diag(values)}
        squares += [here(square((I_m - X_f * M * X_f.T / n).I * residual)) for M in (inverse, H.I)]
    path = lv.ridge_path(X, y, [ALPHA, ALPHA + 7 * 2.0], GROUPS, intercept=False)
    assert at.same(squares[0] / 7, path.errors[1])
    assert at.different(squares[1] / 7, path.errors[1])


def test_one_newton_step_of_logistic_regression():
    """Exact symbols, for a row beside others with any curvature and a stationary whole."""
    t, start, x, label, bend = sp.symbols("t t_0 x y c")
    loss = sp.log(1 + sp.exp(x * t)) - label * x * t
    others = bend * (t - start) ** 2 / 2 - loss.diff(t).subs(t, start) * t
    assert sp.simplify((others + loss).diff(t).subs(t, start)) == 0
    change = (others.diff(t) / others.diff(t, 2)).subs(t, start)
    p, curvature = 1 / (1 + sp.exp(-x * start)), (others + loss).diff(t, 2).subs(t, start)
    influence = x * (label - p) / curvature
    assert sp.simplify(change - influence / (1 - p * (1 - p) * x**2 / curvature)) == 0

    labels = np.array([0, 1, 1, 0, 0, 1, 1])
    model = lv.logistic(X[:, :1], labels, 1.0, intercept=False)
    slopes = [loss.diff(t, 2).subs({x: value, t: model.coef.item()}) for value in X[1:, 0]]
    here = Values({start: model.coef.item(), x: X[0, 0], label: 0, bend: 1 + float(sum(slopes))})
    assert here.same(change, lv.leave_out(model).coef_change[0], within=1e-7)
    assert here.different(influence, lv.leave_out(model).coef_change[0])
