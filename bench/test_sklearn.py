"""The scikit-learn adapters against doing the same job in scikit-learn."""

from functools import cache

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut

import leverage as lv

ALPHAS = np.logspace(-1, 3, 10)
ROWS = np.arange(100) * 97


@cache
def problem(n, d):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    return X, X @ rng.standard_normal(d) / d**0.5 + rng.standard_normal(n)


def distance(value, truth):
    return np.linalg.norm(value - truth) / np.linalg.norm(truth)


def test_groups(race):
    (X, y), groups = problem(10_000, 100), np.arange(10_000) % 20
    estimator = lv.GroupRidgeCV(ALPHAS)
    search = GridSearchCV(
        Ridge(), {"alpha": ALPHAS}, cv=LeaveOneGroupOut(), scoring="neg_mean_squared_error"
    )
    errors = -search.fit(X, y, groups=groups).cv_results_["mean_test_score"]
    assert distance(estimator.fit(X, y, groups).errors_, errors) < 1e-12
    race(
        "GroupRidgeCV, 10,000 × 100, 20 groups, 10 alphas",
        lambda: estimator.fit(X, y, groups),
        {"GridSearchCV, LeaveOneGroupOut": lambda: search.fit(X, y, groups=groups)},
    )


def test_rows(race):
    X, y = problem(10_000, 100)
    ours, theirs = lv.GroupRidgeCV(ALPHAS).fit(X, y), RidgeCV(ALPHAS).fit(X, y)
    assert distance(ours.coef_, theirs.coef_) < 1e-10
    race(
        "GroupRidgeCV, 10,000 × 100, no groups, 10 alphas",
        lambda: ours.fit(X, y),
        {"RidgeCV": lambda: theirs.fit(X, y)},
    )


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "estimator", [Ridge(), LogisticRegression(tol=1e-10)], ids=lambda e: type(e).__name__
)
def test_deletion(race, estimator, first):
    """The first deletion pays for the conversion, which is a fit."""
    X, y = problem(50_000, 256)
    y = y if isinstance(estimator, Ridge) else y > 0
    fitted, kept = clone(estimator).fit(X, y), (np.delete(X, ROWS, axis=0), np.delete(y, ROWS))
    model = lv.from_sklearn(fitted, X, y)

    def ours():
        return lv.to_sklearn((lv.from_sklearn(fitted, X, y) if first else model).forget(ROWS))

    def refit():
        return clone(estimator).fit(*kept)

    assert distance(ours().coef_, refit().coef_) < 1e-6
    steps = "from_sklearn + " * first + "forget + to_sklearn"
    race(f"{steps}, 100 of 50,000 × 256", ours, {f"{type(estimator).__name__} refit": refit})
