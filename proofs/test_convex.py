"""Statement 29: the distance from retraining, bounded without retraining."""

import numpy as np
import pytest
import sympy as sp

import leverage as lv
from proofs.algebra import proved, square
from proofs.values import Values

lam = sp.Symbol("lambda", positive=True)
X, y = np.array([[3.0], [-1.0], [0.5], [1.0], [2.0], [-2.0]]), np.array([0, 0, 0, 1, 1, 1])


def cross_entropy(logit, label):
    return sp.log(1 + sp.exp(logit)) - label * logit


def test_statement_29_the_gradient_bounds_the_distance():
    """Symbolic dimensions. The loss has the gradient g at θ and g_r at θ_r.

    It is convex, so it lies above its tangent at θ_r by `above`, and above that at θ by `above_r`.
    """
    d = sp.Symbol("d", integer=True, positive=True)
    theta, theta_r, g, g_r = (sp.MatrixSymbol(name, d, 1) for name in ("t", "t_r", "g", "g_r"))
    rise, away = sp.MatrixSymbol("rise", 1, 1), theta - theta_r
    slope = g + (lam / 2 * square(theta)).diff(theta)
    above, above_r = rise - g_r.T * away, -rise + g.T * away
    both = above + above_r
    assert proved(
        square(slope) - lam**2 * square(away),
        square(g - g_r) + lam * (both + both.T),
        given=[slope.subs({g: g_r, theta: theta_r})],
    )


def test_statement_29_for_logistic_regression():
    """Exact symbols for the convexity; then numbers, for the original model as θ."""
    logit, b, w = sp.symbols("z b w", real=True)
    assert sp.factor(cross_entropy(logit, sp.Symbol("y")).diff(logit, 2)).is_positive

    R = sum(cross_entropy(b + w * x, label) for x, label in zip(X[1:, 0], y[1:], strict=True)) / 6
    slope = (R + lam * (b**2 + w**2) / 2).diff(sp.Matrix([b, w]))
    minimum = sp.nsolve(slope.subs(lam, 0.25), [b, w], [0, 0])

    model = lv.logistic(X, y, lam=0.25, intercept="penalised")
    at, smaller = Values({b: model.intercept[0], w: model.coef[0, 0], lam: 0.25}), model.forget([0])
    size = lv.split(model, [0], retrained=model).gap(lv.GradDiff(0.1)).evidence.gradient
    distance = np.linalg.norm(at(sp.Matrix([b, w]) - minimum))
    assert at.same(np.linalg.norm(at(slope)), size)
    assert size / model.alpha < distance <= size / at(lam)  # alpha goes with the summed gradient
    assert at.same(minimum, [smaller.intercept[0], smaller.coef[0, 0]], within=1e-8)
    assert smaller.distance_bound <= 1e-8


def test_statement_29_a_free_intercept_breaks_the_bound():
    """Exact, for two retained rows of three, with x = 0 and one of each label."""
    b = sp.Symbol("b", real=True)
    slope = ((cross_entropy(b, 0) + cross_entropy(b, 1)) / 3).diff(b)
    assert sp.solve(slope, b) == [0]
    assert sp.limit(abs(b) - slope / lam, b, sp.oo) == sp.oo

    smaller = lv.logistic(np.zeros((3, 1)), [1, 0, 1]).forget([0])
    assert abs(smaller.intercept[0]) <= 1e-8
    assert smaller.distance_bound is None


def test_statement_29_a_class_without_rows_has_no_retrained_model():
    """Exact symbols, for three classes. Each loss falls with the absent class's intercept."""
    z, b = sp.symbols("z:3", real=True), sp.Symbol("b", real=True)
    for label in (1, 2):
        loss = sp.log(sp.exp(z[0] + b) + sp.exp(z[1]) + sp.exp(z[2])) - z[label]
        assert loss.diff(b).is_positive
        assert sp.limit(loss.diff(b), b, -sp.oo) == 0

    labels = [0, 0, 1, 1, 2, 2]
    with pytest.raises(ValueError, match="intercept"):
        lv.split(lv.logistic(X, labels), [0, 1])
    held = lv.split(lv.logistic(X, labels, intercept="penalised"), [0, 1]).retrained
    assert held.distance_bound <= 1e-8
