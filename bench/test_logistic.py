"""Logistic fits and deletions against scikit-learn's solvers, at 1e-8 in the coefficients.

A peer gets the fewest iterations that reach that accuracy. One that would need minutes is stopped
early, and checked to be still short of it, so that its ratio is a lower bound. `sag` and `saga`
are far slower here, and `liblinear` penalises the intercept. For ten classes only newton-cg is
timed, to keep the run short.
"""

import warnings
from functools import cache

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

import leverage as lv

ROWS = np.arange(100) * 599
MODELS = {}
"""The fits of MNIST's digits or their parity, by the number of classes, from the timed calls."""


@cache
def mnist(folder):
    with np.load(folder / "mnist_70k.npz") as file:
        return file["x_train"].reshape(-1, 784) / 255, file["y_train"]


def peers(X, y, truth, start=None, reach=None, short=None):
    """A fit for each solver and number of iterations, which checks itself against truth()."""

    def fit(solver, iterations, accurate):
        peer = LogisticRegression(solver=solver, tol=0, max_iter=iterations, warm_start=True)
        if start is not None:
            peer.coef_, peer.intercept_ = start.coef.copy(), start.intercept.copy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            peer.fit(X, y)
        assert (np.abs(peer.coef_ - truth().coef).max() <= 1e-8) == accurate

    return {
        f"{solver}{note}": lambda run=(solver, iterations, not note): fit(*run)
        for note, runs in (("", reach), (", stopped short", short))
        for solver, iterations in (runs or {}).items()
    }


@pytest.mark.parametrize(
    ("classes", "reach", "short"),
    [(2, {"newton-cholesky": 8}, {"newton-cg": 9, "lbfgs": 120}), (10, {}, {"newton-cg": 11})],
    ids=["two", "ten"],
)
def test_fit(race, data, classes, reach, short):
    X, digits = mnist(data)
    y = digits % classes

    def ours():
        MODELS[classes] = lv.logistic(X, y)

    fits = peers(X, y, lambda: MODELS[classes], None, reach, short)
    race(f"fit MNIST, {classes} classes", ours, fits, target=1)


@pytest.mark.parametrize(
    ("classes", "target", "reach", "short"),
    [
        (2, 15, {"newton-cholesky": 3}, {"newton-cg": 2, "lbfgs": 120}),
        (10, 10, {}, {"newton-cg": 2}),
    ],
    ids=["two", "ten"],
)
def test_forget(race, data, classes, target, reach, short):
    X, digits = mnist(data)
    y = digits % classes
    model = MODELS.get(classes) or lv.logistic(X, y)
    truth = model.forget(ROWS)
    refits = peers(np.delete(X, ROWS, 0), np.delete(y, ROWS), lambda: truth, model, reach, short)
    race(f"forget 100 MNIST rows, {classes} classes", lambda: model.forget(ROWS), refits, target)


def wide(kind, n, d, classes):
    """Gaussian X, or documents of 100 words drawn by Zipf's law; and labels from a softmax."""
    rng = np.random.default_rng(0)
    if kind == "dense":
        X = rng.standard_normal((n, d))
    else:
        shares = 1 / (np.arange(d) + 10)
        places = np.repeat(np.arange(n), 100), rng.choice(d, 100 * n, p=shares / shares.sum())
        X = scipy.sparse.csr_matrix((np.ones(100 * n), places), shape=(n, d))
        X = TfidfTransformer().fit_transform(X) if kind == "tf-idf" else X
    logits = X @ rng.standard_normal((d, classes))
    logits = 3 * (logits - logits.mean(axis=0)) / logits.std(axis=0)
    return X, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(
    ("kind", "n", "d", "classes", "iterations"),
    [
        ("dense", 3_000, 10_000, 5, 13),
        ("dense", 1_000, 4_000, 2, 12),
        ("word counts", 5_000, 30_000, 5, 11),
        ("tf-idf", 5_000, 30_000, 5, 6),
        ("tf-idf", 2_000, 60_000, 2, 5),
        ("tf-idf", 5_000, 1_000_000, 2, 5),
    ],
)
def test_wide_fit(race, kind, n, d, classes, iterations):
    """L-BFGS stops before it reaches this accuracy, and newton-cholesky needs a dense Hessian."""
    X, y = wide(kind, n, d, classes)
    job, ours = f"fit {kind}, {n:,} × {d:,}, {classes} classes", {}
    fits = peers(X, y, lambda: ours["model"], reach={"newton-cg": iterations})
    race(job, lambda: ours.update(model=lv.logistic(X, y)), fits, target=1)
