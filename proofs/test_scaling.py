"""Statements 1 and 2: what the objectives are divided by."""

import sympy as sp

import leverage as lv
from proofs.algebra import proved, square, stationary
from proofs.ridge import F, X, X_r, at, lam, m, n, retrained, rho, shipped, theta, y, y_r

t, lam_r = sp.symbols("t lambda_r")
retain_loss, forget_loss = sp.Function("retain_loss")(t), sp.Function("forget_loss")(t)
R_any = retain_loss / n + lam * t**2 / 2


def test_statement_1_the_mean_over_retained_rows_needs_a_larger_penalty():
    """Any loss, along any coordinate t ≠ 0 of θ; then ridge in symbolic dimensions."""
    R_mean = retain_loss / (n - m) + lam_r * t**2 / 2
    [both] = sp.solve([R_any.diff(t), R_mean.diff(t)], [retain_loss.diff(t), lam_r], dict=True)
    needed = both[lam_r]
    assert sp.cancel(needed - n * lam / (n - m)) == 0
    assert sp.cancel(R_mean.subs(lam_r, needed) - n / (n - m) * R_any) == 0

    refit = stationary(square(X_r * theta - y_r) / (2 * (n - m)) + lam_r / 2 * square(theta), theta)
    assert proved(refit.subs(lam_r, needed), retrained)

    assert at.same(retrained, shipped().retrained.coef)
    assert at.same(retrained, lv.ridge(X[2:], y[2:], lam=at(needed), intercept=False).coef)
    assert at.different(retrained, refit.subs(lam_r, lam))


def test_statement_2_a_trainers_weights_give_rho():
    """Any losses, with the penalty of statement 1; then ridge in symbolic dimensions."""
    c_f, c_r, scale = sp.symbols("c_f c_r scale", positive=True)

    def trainer(retain, forget, norm):
        return c_r * (retain / (n - m) + n * lam / (n - m) * norm / 2) - c_f * forget / m

    ours = R_any - rho * forget_loss / n
    difference = sp.Poly(
        trainer(retain_loss, forget_loss, t**2) - scale * ours, retain_loss, forget_loss, t
    )
    [match] = sp.solve(difference.coeffs(), [scale, rho], dict=True)
    assert sp.cancel(match[rho] - c_f / c_r * (n - m) / m) == 0
    assert match[rho].subs({c_f: 1, c_r: 1, n: 10 * m}) == 9

    here = at | {c_f: 0.2, c_r: 2.0}
    trained = stationary(trainer(square(X_r * theta - y_r) / 2, n * F, square(theta)), theta)
    converted = lv.trainer_rho(0.2, 2.0, n=7, m=2)
    assert here.same(match[rho], converted)
    assert here.same(trained, shipped().gap(lv.GradDiff(converted)).model.coef)
    assert here.different(trained, shipped().gap(lv.GradDiff(0.2 / 2.0 * 7 / 2)).model.coef)
