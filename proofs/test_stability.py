"""Statements 10 to 13 and 16: the limit of ρ, and the size of the gap below it.

K_ff is symmetric positive semidefinite (statement 3), so it has orthonormal eigenvectors with
eigenvalues κ ≥ 0. What is proved here for any one of them holds for each term of a sum over all.
"""

import numpy as np
import pytest
import sympy as sp

import leverage as lv
from proofs.algebra import Symmetric, gradient, hessian, proved, square
from proofs.ridge import (
    MODE, RHO, F, H_r, I_m, K_af, K_ff, K_rf, P, R, X, X_a, X_f, X_r,
    at, d, e_minus, energy, gap, kappa, lam, m, n, retrained, rho, s, shipped, theta,
    u, unlearned, v, y_f, y_r,
)  # fmt: skip
from proofs.values import rms, top

curvature = hessian(R - rho * F, theta)
gain = 1 / (1 - s * kappa)
# Every ρ with sκ < 1 has this form, for some slack > 0.
slack = sp.Symbol("slack", positive=True)
STABLE = {rho: n / (kappa + slack)}


def test_statement_10_the_limit():
    """Symbolic dimensions. A sum of squares below the limit, and a direction that fails at it."""
    # Below: the second term is Σ (1 − sκ)c² over the modes of z, so the sum is 0 only for v = 0.
    z = X_f * v
    squares = energy(v - s * H_r.I * X_f.T * z) + s * z.T * (I_m - s * K_ff) * z
    assert proved(v.T * curvature * v, squares)
    assert sp.factor((1 - s * kappa).subs(STABLE)).is_positive

    # At and past: move along w, which is not zero because X_f w = κu.
    w, t, excess = H_r.I * X_f.T * u, sp.Symbol("t", positive=True), sp.Dummy(positive=True)
    bend = kappa * (1 - s * kappa)
    assert proved(curvature * w, (1 - s * kappa) * X_f.T * u, given=[MODE])
    assert sp.solve(bend, rho) == [n / kappa]
    objective, slope = R - rho * F, gradient(R - rho * F, theta)
    along = objective + t * (w.T * slope + slope.T * w) / 2 + bend * t**2 / 2 * square(u)
    assert proved(objective.subs(theta, theta + t * w), along, given=[MODE])
    past = bend.subs(rho, (1 + excess) * n / kappa).subs(kappa, slack)
    assert sp.limit(past * t**2 / 2 + sp.Dummy(real=True) * t, t, sp.oo) == -sp.oo

    split, limit = shipped(), n / top(at(K_ff))
    assert at.same(limit, split.rho_max)
    assert split.sweep(at(limit) * np.array([0.999, 1.001])).stable.tolist() == [True, False]
    assert at.different(limit * (n - m) / n, split.rho_max)


def test_statement_10_no_limit_without_leverage():
    """Symbolic dimensions. By the squares of statement 3, K_ff = 0 only if X_f = 0."""
    assert proved(u.T * K_ff * u, energy(H_r.I * X_f.T * u))
    assert proved(curvature, H_r, given=[X_f])

    assert shipped(np.vstack([0 * X[:2], X[2:]])).rho_max == np.inf


def test_statement_10_the_limit_from_the_original_model():
    """Symbolic dimensions. P has the eigenvectors of K_ff, and its eigenvalues keep their order."""
    h = kappa / (n + kappa)
    assert proved(P * u, h * u, given=[MODE])
    assert sp.factor(h.diff(kappa)).is_positive
    assert sp.cancel((1 - h) / h) == n / kappa

    hat = top(at(P))
    assert at.same((1 - hat) / hat, shipped().rho_max)
    assert at.different(1 / hat, shipped().rho_max)


def test_statement_10_a_row_outside_the_span_has_no_stable_rho():
    """Symbolic dimensions: a v that only the forget rows see. Then exact, for three rows."""
    unpenalised = curvature.subs(lam, 0).doit()
    assert proved(v.T * unpenalised * v, -s * square(X_f * v), given=[X_r * v])

    rows, targets, t = sp.Matrix([[1, 2], [1, 1], [2, 2]]), sp.Matrix([1, 2, 3]), sp.symbols("t:2")
    objective = square(rows[1:, :] * sp.Matrix(t) - targets[1:, :])[0] / 6
    objective += lam * (t[0] ** 2 + t[1] ** 2) / 2
    solution = sp.solve([objective.diff(x) for x in t], t)
    pseudo = rows[0, :] * sp.hessian(objective, t).subs(lam, 0).pinv() * rows[0, :].T

    split = shipped(at(rows), at(targets), [0], lam=0)
    assert split.rho_max == 0
    assert at.different(3 / pseudo[0], split.rho_max)
    assert at.same([sp.limit(solution[x], lam, 0) for x in t], split.retrained.coef)
    with pytest.raises(lv.UnstableError, match="K does not exist"):
        _ = split.K_ff


def test_statement_11_the_bound():
    """Symbolic dimensions, mode by mode, for ρ < ρ_max; ‖K_af x‖ ≤ ‖K_af‖₂‖x‖ defines that norm."""
    amplifier = (I_m - s * K_ff).I
    assert proved(gap, s * K_af * amplifier * e_minus)
    assert proved(amplifier * u, gain * u, given=[MODE])
    largest = kappa + sp.Symbol("lead", nonnegative=True)
    spare = (gain.subs(kappa, largest) ** 2 - gain**2).subs(rho, n / (largest + slack))
    assert sp.factor(spare).is_nonnegative

    result, most = shipped().gap(lv.GradDiff(RHO)), gain.subs(kappa, top(at(K_ff)))
    for K, bound in ((K_ff, result.bound_forget), (K_rf, result.bound_retain)):
        plain = s * np.linalg.norm(at(K), 2) * np.linalg.norm(at(e_minus)) / np.sqrt(len(at(K)))
        assert at.same(plain * most, bound, within=1e-7)  # the package rounds its bounds up
        assert at(plain) < rms(at(s * K * amplifier * e_minus)) <= bound  # the gain is needed


def test_statement_12_each_mode_has_its_own_gain():
    """Symbolic dimensions. The gap is linear in e⁻ (statement 9), so take e⁻ = cu."""
    c = sp.Symbol("c", real=True)
    step = (unlearned - retrained).subs(y_f, X_f * retrained - c * u)
    forget, retain = s * kappa * gain * c * u, s * gain * c * K_rf * u
    assert proved(X_f * step, forget, given=[MODE])
    assert proved(X_r * step, retain, given=[MODE])

    modes, result = shipped().modes(RHO), shipped().gap(lv.GradDiff(RHO))
    parts = zip(modes.eigenvalues, modes.vectors.T, modes.coefficients, strict=True)
    each = [at | dict(zip((kappa, u, c), part, strict=True)) for part in parts]
    assert all(mode.same(K_ff * u, kappa * u) for mode in each)
    assert at.same(sum(mode(c * u) for mode in each), e_minus)
    assert at.same([mode(gain) for mode in each], modes.amplification)
    assert at.same(sum(mode(forget) for mode in each), result.forget)
    assert at.same(sum(mode(retain) for mode in each), result.retain)
    assert at.different(sum(mode(forget / gain) for mode in each), result.forget)


def test_statement_13_the_forget_gap_never_falls():
    """Symbolic dimensions, for ρ < ρ_max. By statement 12, ‖Δ_f‖² sums these squares times c²."""
    share = (s * kappa * gain) ** 2
    assert sp.factor(share.diff(rho).subs(STABLE)).is_nonnegative
    assert share.diff(rho).subs({rho: 2 * n, kappa: 1}).is_negative  # not so past the limit

    split = shipped()
    modes, sweep = split.modes(), split.sweep(np.linspace(0, 0.9, 4) * split.rho_max)
    total = sum(
        share.subs(kappa, value) * c**2
        for value, c in zip(modes.eigenvalues, modes.coefficients, strict=True)
    )
    assert at.same([(at | {rho: r})(total) for r in sweep.rhos], 2 * sweep.rms_forget**2)


def test_statement_13_the_retain_gap_can_fall():
    """Exact, for the three rows of the statement. The gap leaves zero and returns to it."""
    rows, targets = sp.Matrix([[2, -2], [-3, -1], [-1, 2]]), sp.Matrix([0, -3, -1])
    t = sp.Matrix(sp.symbols("t:2"))
    losses = [error**2 / 2 for error in rows * t - targets]
    objective = (losses[2] - rho * (losses[0] + losses[1])) / 3 + square(t)[0] / 2
    end = t.subs(sp.solve(objective.diff(t), list(t)))
    moved = sp.factor((rows * (end - end.subs(rho, 0)))[2])
    [back] = sp.solve(moved, rho)
    limit = min(sp.solve(sp.hessian(objective, t).det(), rho))
    assert 0 < back < limit
    assert moved.subs(rho, back / 2) != 0

    rhos = [back / 2, back * 9 / 10]
    sweep = shipped(at(rows), at(targets), lam=1).sweep([float(value) for value in rhos])
    assert at.same(limit, sweep.rho_max)
    assert at.same([abs(moved.subs(rho, value)) for value in rhos], sweep.rms_retain)
    assert sweep.rms_retain[1] < sweep.rms_retain[0]  # so the claim for Δ_f is wrong for Δ_r


def test_statement_16_retained_rows_enter_only_by_their_gram_matrix():
    """Symbolic dimensions. K_rfᵀK_rf gives both norms: its top eigenvalue and its trace."""
    G, step = Symmetric("G", d, d), unlearned - retrained
    influence = H_r.subs(X_r.T * X_r, G).I * X_f.T
    assert not influence.has(X_r, y_r, X_a)
    assert proved(square(X_r * v), v.T * G * v, given=[G - X_r.T * X_r])
    assert proved(K_rf.T * K_rf, influence.T * G * influence, given=[G - X_r.T * X_r])

    split, here = shipped(), at | {G: X[2:].T @ X[2:]}
    small, size = here(influence.T * G * influence), split.gap(lv.GradDiff(RHO)).rms_retain
    assert here.same(step.T * G * step / (n - m), size**2)
    assert here.same(top(small), split.K_rf_norm**2)
    assert here.same(np.trace(small), split.K_rf_frobenius**2)
    assert here.different(step.T * G * step / n, size**2)
