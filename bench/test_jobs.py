"""The calls that have no library to race, against the loop that a user would write."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

import leverage as lv
from leverage.models import training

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


@pytest.mark.parametrize("equal", [False, True])
@pytest.mark.parametrize(("n", "d", "hidden"), [(80, 4, 8), (2_000, 20, 8), (2_000, 200, 16)])
def test_mlp(race, monkeypatch, n, d, hidden, equal):
    """Five seeds each. The peer goes as far as it can; we go on to rounding, unless `equal`."""
    X, y = problem(n, d)
    options = {"solver": "lbfgs", "alpha": n / 100, "tol": 0, "max_iter": 5_000}
    if equal:
        monkeypatch.setattr(training, "STATIONARY", 1e-4)

    def theirs():
        with warnings.catch_warnings(action="ignore"):
            peers = (MLPClassifier(hidden, "tanh", random_state=k, **options) for k in range(5))
            return [peer.fit(X, y > 0) for peer in peers]

    def ours():
        return [lv.mlp(X, y > 0, hidden, lam=0.01, rng=k) for k in range(5)]

    left = max(lv.from_sklearn(peer, X, y > 0).gradient for peer in theirs())
    assert max(model.gradient for model in ours()) <= left
    job = f"5 × mlp, {n:,} × {d}, to {'its gradient' if equal else 'rounding'}"
    race(job, ours, {"MLPClassifier, L-BFGS": theirs}, 1, 0.05)


@pytest.mark.parametrize("noise", [0.1, 1.0])
@pytest.mark.parametrize("shape", [(100, 3), (100_000, 2), (20_000, 10), (2_000, 1_000)])
def test_compare(race, shape, noise):
    a, b = np.random.default_rng(0).standard_normal((2, *shape))
    b = a + noise * b

    def theirs():
        p, q, gap = log_softmax(a, axis=1), log_softmax(b, axis=1), a - b
        chances = np.exp(q)
        l1, kl = np.abs(np.exp(p) - chances).sum(axis=1), (chances * (q - p)).sum(axis=1)
        return np.sqrt(np.mean(gap**2)), np.abs(gap).max(), l1.mean(), kl.mean()

    def ours():
        found = lv.compare(a, b, kind="logits")
        return found.rms, found.max, found.l1, found.kl

    assert np.allclose(ours(), theirs(), rtol=1e-9, atol=0)
    race(f"compare, {shape}, gaps of {noise}", ours, {"SciPy": theirs}, 1, 0.05)


def test_demo(race, tmp_path):
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    imports = python("-c", "import sklearn.datasets, sklearn.linear_model, matplotlib.pyplot")
    demo = python("-m", "leverage", "--out", tmp_path)
    race("python -m leverage", demo, {"only importing what it uses": imports}, 0)
