"""Logistic fits and deletions against scikit-learn's solvers, at 1e-8 in the coefficients.

A peer gets the fewest iterations that reach that accuracy. One that would need minutes is stopped
early, and checked to be still short of it, so that its ratio is a lower bound. `sag` and `saga`
are far slower here, and `liblinear` penalises the intercept.
"""

import warnings
from functools import cache

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import leverage as lv

ROWS = np.arange(100) * 599


@cache
def mnist(folder, classes):
    """The pixels, the digits or their parity, and the model."""
    with np.load(folder / "mnist_70k.npz") as file:
        X, y = file["x_train"].reshape(-1, 784) / 255, file["y_train"] % classes
    return X, y, lv.logistic(X, y)


def peers(X, y, truth, start=None, reach=None, short=None):
    """A fit for each solver and number of iterations, which checks its own accuracy."""

    def fit(solver, iterations, accurate):
        peer = LogisticRegression(solver=solver, tol=0, max_iter=iterations, warm_start=True)
        if start is not None:
            peer.coef_, peer.intercept_ = start.coef.copy(), start.intercept.copy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            peer.fit(X, y)
        assert (np.abs(peer.coef_ - truth.coef).max() <= 1e-8) == accurate

    return {
        f"{solver}{note}": lambda run=(solver, iterations, not note): fit(*run)
        for note, runs in (("", reach), (", stopped short", short))
        for solver, iterations in (runs or {}).items()
    }


@pytest.mark.parametrize(
    ("classes", "target", "reach", "short"),
    [
        (2, 15, {"newton-cholesky": 3}, {"newton-cg": 2, "lbfgs": 120}),
        (10, 10, {}, {"newton-cholesky": 1, "newton-cg": 2, "lbfgs": 120}),
    ],
    ids=["two", "ten"],
)
def test_forget(race, data, classes, target, reach, short):
    X, y, model = mnist(data, classes)
    rest = np.delete(X, ROWS, axis=0), np.delete(y, ROWS)
    refits = peers(*rest, model.forget(ROWS), model, reach, short)
    race(f"forget 100 MNIST rows, {classes} classes", lambda: model.forget(ROWS), refits, target)


@pytest.mark.parametrize(
    ("classes", "reach", "short"),
    [
        (2, {"newton-cholesky": 8}, {"newton-cg": 9, "lbfgs": 120}),
        (10, {}, {"newton-cholesky": 1, "newton-cg": 11, "lbfgs": 300}),
    ],
    ids=["two", "ten"],
)
def test_fit(race, data, classes, reach, short):
    X, y, model = mnist(data, classes)
    fits = peers(X, y, model, None, reach, short)
    race(f"fit MNIST, {classes} classes", lambda: lv.logistic(X, y), fits, target=1)
