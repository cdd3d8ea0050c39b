"""Small problems, and what the tests ask of any estimator."""

import pickle
import warnings

import numpy as np
from sklearn.base import clone

N = 120
GONE = [3, 17, 40, 41, 99]
KEPT = np.delete(np.arange(N), GONE)
_rng = np.random.default_rng(0)
X = _rng.standard_normal((N, 4)) * [1, 2, 0.5, 1] + [0, 1, 0, -1]
NEW = _rng.standard_normal((30, 4))
WEIGHTS = _rng.uniform(0.2, 3, N)
_scores = X @ _rng.standard_normal((4, 3)) + _rng.standard_normal((N, 3))
TARGETS = {
    "flat": _scores[:, 0] + 2,
    "column": _scores[:, :1],
    "several": _scores,
    "two": np.where(_scores[:, 0] > np.quantile(_scores[:, 0], 0.7), "yes", "no"),
    "three": np.array([2, 5, 7])[(_scores - _scores.mean(axis=0)).argmax(axis=1)],
}


def fit(estimator, X, y, weights=None):
    """A fitted copy, without scikit-learn's own warnings about convergence and defaults."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return clone(estimator).fit(X, y, **({} if weights is None else {"sample_weight": weights}))


def scores(estimator, X):
    return getattr(estimator, "decision_function", estimator.predict)(X)


def assert_close(value, truth, tolerance=1e-9):
    assert np.shape(value) == np.shape(truth)
    assert np.linalg.norm(value - truth) <= tolerance * np.linalg.norm(truth)


def pickled(value):
    return pickle.loads(pickle.dumps(value))
