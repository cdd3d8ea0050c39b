"""Ridge fits, deletions and sweeps against scikit-learn and against plain NumPy."""

from functools import cache

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import leverage as lv

ROWS = np.arange(100) * 997


@cache
def problem(n=100_000, d=512):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    return X, X @ rng.standard_normal(d) + rng.standard_normal(n) + 3


def distance(value, truth):
    return np.linalg.norm(value - truth) / np.linalg.norm(truth)


class StoredGram:
    """The textbook way: keep the normal equations, subtract rows, and solve again."""

    def __init__(self, X, y):
        self.X, self.y, d = X, y, X.shape[1]
        sums = X.sum(axis=0)
        self.gram = np.block([[len(X), sums], [sums[:, None], X.T @ X + np.eye(d)]])
        self.right = np.append(y.sum(), y @ X)

    def solve(self, rows, weight=1.0):
        A = np.column_stack([np.ones(len(rows)), self.X[rows]])
        right = self.right - weight * (self.y[rows] @ A)
        return np.linalg.solve(self.gram - weight * (A.T @ A), right)


@pytest.fixture(scope="module")
def fitted():
    return lv.ridge(*problem()), StoredGram(*problem())


FITS = {
    "100,000 × 512": problem,
    "100,000 × 512, Fortran order": lambda: (np.asfortranarray(problem()[0]), problem()[1]),
    "100,000 × 512, offset columns": lambda: (problem()[0] + 5, problem()[1]),
    "100,000 × 512, float32": lambda: (problem()[0].astype(np.float32), problem()[1]),
    "1,000 × 10,000": lambda: problem(1_000, 10_000),
    "50 × 5": lambda: problem(50, 5),
}


@pytest.mark.parametrize("name", FITS)
def test_fit(race, name):
    X, y = FITS[name]()

    def exact():
        return Ridge().fit(X.astype(np.float64, copy=False), y)

    assert distance(lv.ridge(X, y).coef, exact().coef_) < 1e-11
    peers = {"Ridge.fit": exact}
    if X.dtype == np.float32:
        peers["Ridge.fit in float32, to 6 digits"] = lambda: Ridge().fit(X, y)
    race(f"fit, {name}", lambda: lv.ridge(X, y), peers, target=1)


def test_forget(race, fitted):
    model, stored = fitted
    X, y = (np.delete(a, ROWS, axis=0) for a in problem())
    peers = {
        "a Ridge refit": lambda: Ridge().fit(X, y).coef_,
        "downdate, then solve": lambda: stored.solve(ROWS)[1:],
    }
    for peer in peers.values():
        assert distance(model.forget(ROWS).coef, peer()) < 1e-11
    targets = dict(zip(peers, (300, 3), strict=True))
    race("forget 100 rows", lambda: model.forget(ROWS).coef, peers, targets)


def test_sweep(race, fitted):
    model, stored = fitted
    rhos = np.linspace(0.01, 0.9, 100) * lv.split(model, ROWS).rho_max

    def ours():
        return lv.split(model, ROWS).sweep(rhos).rms_forget

    def theirs():
        steps = np.array([stored.solve(ROWS, 1 + rho) for rho in rhos]) - stored.solve(ROWS)
        return np.sqrt(np.mean((stored.X[ROWS] @ steps.T[1:] + steps.T[0]) ** 2, axis=0))

    assert distance(ours(), theirs()) < 1e-9
    race("split, and sweep 100 rhos", ours, {"one solve a rho": theirs}, target=50)


@pytest.mark.parametrize(("n", "d", "outputs"), [(20_000, 50, 300), (200, 3_000, 300)])
def test_many_outputs(race, n, d, outputs):
    X, y = problem(n, d)
    Y = y[:, None] + np.random.default_rng(1).standard_normal((n, outputs))
    assert distance(lv.ridge(X, Y).coef, Ridge().fit(X, Y).coef_) < 1e-11
    peers = {"Ridge.fit": lambda: Ridge().fit(X, Y)}
    race(f"fit, {n:,} × {d:,}, {outputs} outputs", lambda: lv.ridge(X, Y), peers, 1)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_forget_many(race, share):
    X, y = problem(60_000, 40)
    model, m = lv.ridge(X, y), int(share * len(y))
    peers = {"a Ridge refit": lambda: Ridge().fit(X[m:], y[m:])}
    assert distance(model.forget(np.arange(m)).coef, peers["a Ridge refit"]().coef_) < 1e-11
    race(f"forget {share:.0%} of 60,000 × 40", lambda: model.forget(np.arange(m)), peers, 1)
