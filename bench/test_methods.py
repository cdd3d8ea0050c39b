"""An NPO gap against minimising the NPO objective over the rows."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import leverage as lv


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_npo_gap(race, share):
    rng = np.random.default_rng(0)
    n, d, beta = 100_000, 512, 0.1
    X = rng.normal(size=(n, d))
    y = X @ rng.normal(size=d) + rng.normal(size=n)
    rows, model = np.sort(rng.choice(n, 100, replace=False)), lv.ridge(X, y)
    split = lv.split(model, rows)
    method = lv.NPO(share * split.rho_max, beta)
    start = np.append(model.coef, model.intercept)
    reference = split.residual_original**2 / 2

    def objective(theta):
        residual = X @ theta[:d] + theta[d] - y
        losses = residual**2 / 2
        rise = beta * (losses[rows] - reference)
        losses[rows] = method.rho * 2 / beta * np.logaddexp(0, -rise)
        residual[rows] *= -method.rho * 2 * expit(-rise)
        gradient = np.append(residual @ X + theta[:d], residual.sum())
        return (losses.sum() + theta[:d] @ theta[:d] / 2) / n, gradient / n

    def lbfgs():
        options = {"ftol": 0, "gtol": 1e-10}
        return minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x

    def ours():
        return split.gap(method).forget

    theta = lbfgs()
    theirs = X[rows] @ theta[:d] + theta[d] - split.retrained.outputs(X[rows])
    assert np.abs(theirs - ours()).max() < 1e-6 * np.abs(theirs).max()
    race(f"NPO gap at {share} rho_max, 100,000 × 512", ours, {"L-BFGS": lbfgs}, 100)
