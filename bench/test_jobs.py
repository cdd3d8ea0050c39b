"""The calls that have no library to race, against the loop that a user would write."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

import leverage as lv

ROWS = np.arange(20)
shapes = pytest.mark.parametrize(("n", "d"), [(80, 4), (6_000, 50), (60_000, 50), (300, 2_000)])


def problem(n, d):
    rng = np.random.default_rng(d)
    X = rng.standard_normal((n, d))
    return X, X[:, 1:] @ rng.standard_normal(d - 1) / d**0.5 + rng.standard_normal(n)


@shapes
def test_run(race, n, d):
    X, y = problem(n, d)
    model = lv.ridge(X, y, intercept=False)
    split = lv.split(model, ROWS)
    rho, lr = split.rho_max / 2, 0.01

    def loop():
        theta, weights, trace = model.coef.copy(), np.ones(n), []
        weights[ROWS], reference = -rho, X @ split.retrained.coef
        for _ in range(100):
            outputs = X @ theta
            trace.append(np.linalg.norm(outputs - reference))
            theta -= lr * ((weights * (outputs - y)) @ X + theta) / n
        return theta

    def ours():
        return split.run(lv.GradDiff(rho), steps=100, lr=lr).model.coef

    assert np.allclose(ours(), loop(), rtol=1e-9)
    race(f"run 100 steps, {n:,} × {d:,}", ours, {"a NumPy loop": loop}, 1, 0.05)


@shapes
def test_audit(race, n, d):
    X, y = problem(n, d)
    model, theirs = lv.ridge(X, y), Ridge(alpha=3.0).fit(X, y)
    test = X[: n // 4] + 1, y[: n // 4]

    def by_hand():
        refit, figures = Ridge().fit(X[20:], y[20:]), []
        for other in (refit, model, theirs):
            gap, unseen = other.predict(X) - refit.predict(X), other.predict(test[0])
            losses = np.r_[other.predict(X[:20]) - y[:20], unseen - test[1]] ** 2
            auc = roc_auc_score(np.arange(len(losses)) >= 20, losses)
            figures.append((np.sqrt(np.mean(gap[20:] ** 2)), auc, np.argsort(gap**2)[-10:]))
        return figures[-1]

    def ours():
        return lv.audit(lv.split(model, ROWS), {"theirs": theirs}, test=test)["theirs"]

    assert np.allclose((ours().retain.rms, ours().auc), by_hand()[:2])
    race(f"audit, {n:,} × {d:,}", ours, {"a refit and NumPy": by_hand}, 1, 0.05)


@shapes
def test_flip_set(race, n, d):
    """The peer is spared the search: it only refits once for each row of the answer."""
    X, y = problem(n, d)
    model = lv.ridge(X, y)
    size = len(lv.flip_set(model, coef=0).ids)
    peers = {f"{size} Ridge refits": lambda: [Ridge().fit(X, y) for _ in range(size)]}
    race(f"flip_set, {n:,} × {d:,}", lambda: lv.flip_set(model, coef=0), peers, 1, 0.05)


@pytest.mark.parametrize(("n", "d"), [(80, 4), (2_000, 20)])
def test_mlp(race, n, d):
    """Both train until they can go no further; ours ends with the smaller gradient."""
    X, y = problem(n, d)
    peer = MLPClassifier(8, "tanh", solver="lbfgs", alpha=n / 100, tol=0, max_iter=5_000)

    def theirs():
        with warnings.catch_warnings(action="ignore"):
            return peer.set_params(random_state=0).fit(X, y > 0)

    def ours():
        return lv.mlp(X, y > 0, hidden=(8,), lam=0.01, rng=0)

    assert ours().gradient <= lv.from_sklearn(theirs(), X, y > 0).gradient
    race(f"mlp, {n:,} × {d}", ours, {"MLPClassifier, L-BFGS": theirs}, 1, 0.05)


def test_demo(race, tmp_path):
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    imports = python("-c", "import sklearn.datasets, sklearn.linear_model, matplotlib.pyplot")
    demo = python("-m", "leverage", "--out", tmp_path)
    race("python -m leverage", demo, {"only importing what it uses": imports}, 0)
