"""Flip sets against exhaustive search, and against a one-shot ranking on real data."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes, load_iris

import leverage as lv


def problem(seed, n=14):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, 2))
    return X, X @ [0.5, 1.0] + rng.standard_normal(n)


def refit(X, y, gone, alpha):
    """The coefficients without some rows, by the centred normal equations."""
    X, y = (np.delete(a, list(gone), axis=0) for a in (X, y))
    X = X - X.mean(axis=0)
    return np.linalg.solve(X.T @ X + alpha * np.eye(X.shape[1]), X.T @ y)


def smallest(X, y, alpha, most):
    sign = np.sign(refit(X, y, [], alpha)[0])
    for size in range(1, most + 1):
        if any(sign * refit(X, y, k, alpha)[0] < 0 for k in combinations(range(len(X)), size)):
            return size
    return None


@pytest.mark.parametrize("seed", range(20))
def test_as_small_as_exhaustive_search(seed):
    X, y = problem(seed, 12)
    model = lv.ridge(X, y, 0.1)
    flip = lv.flip_set(model, coef=0, max_size=4)
    assert flip.size == smallest(X, y, 0.1, 4)
    assert_allclose(flip.after, refit(X, y, flip.ids, 0.1)[0], 1e-9)
    assert (flip.before * flip.after < 0) == flip.found


def test_never_larger_than_a_one_shot_ranking_on_real_data(monkeypatch):
    monkeypatch.setattr("leverage.analysis.held_out.search.WORK", 4e8)
    X, y = load_diabetes(return_X_y=True)
    model, sizes = lv.ridge(X, y, 0), []
    for column, coef in enumerate(model.coef):
        order = np.argsort(-np.sign(coef) * lv.leave_out(model).coef_change[:, column])
        crossed = (k for k in range(1, 400) if coef * refit(X, y, order[:k], 0)[column] < 0)
        flip = lv.flip_set(model, coef=column)
        assert coef * refit(X, y, flip.ids, 0)[column] < 0
        sizes.append((flip.size, next(crossed, len(X))))
    ours, one_shot = np.transpose(sizes)
    assert (ours <= one_shot).all()
    assert ours.sum() < one_shot.sum()


def test_names_labels_and_an_earlier_forget():
    X, y = problem(0, 30)
    frame = pd.DataFrame(X, [f"r{k}" for k in range(30)], ["dose", "age"])
    model = lv.ridge(frame, y).forget(["r0"])
    flip = lv.flip_set(model, "age", past=model.coef[1] + 0.2)
    assert flip.before < flip.past < flip.after
    assert_allclose(model.forget(flip.ids).coef, flip.model.coef, 1e-11)
    assert set(frame.index[flip.mask]) == set(flip.to_frame()["id"])
    assert "coefficient 'age'" in repr(flip)
    assert "upper bound" in repr(flip)
    flip = lv.flip_set(model, at=frame.loc["r3"], past=model.outputs(frame)[3] - 0.3)
    assert model.forget(flip.mask).outputs(frame)[3] < flip.past
    with pytest.raises(ValueError, match="column 'age'"):
        lv.flip_set(model, at=frame.loc["r3"][::-1])


def test_whole_groups_and_several_outputs():
    X, y = problem(1, 40)
    sites = np.array(list("abcdefgh"))[np.arange(40) % 8]
    pulled = y - 40 * X[:, 0] * np.isin(sites, ["c", "f"])
    flip = lv.flip_set(lv.ridge(X, np.column_stack([y, pulled])), 0, output=1, groups=sites)
    assert sorted(flip.ids) == ["c", "f"]
    assert flip.model.n == 30


@pytest.mark.parametrize("first", [0, 50])
def test_a_predicted_class_flips(first):
    X, y = (a[first:] for a in load_iris(return_X_y=True))
    model, row = lv.logistic(X, y), X[[72 - first]]
    flip = lv.flip_set(model, at=row[0].tolist())
    retrained = lv.logistic(X[~flip.mask], y[~flip.mask])
    assert retrained.predict(row) != model.predict(row)


def test_no_class_is_emptied():
    X, y = np.arange(8.0)[:, None], np.arange(8) >= 6
    flip = lv.flip_set(lv.logistic(X, y), at=[30.0], max_size=7)
    assert len(set(y[~flip.mask])) == 2


def test_nothing_found():
    X = np.arange(10.0)[:, None]
    flip = lv.flip_set(lv.ridge(X, 2 * X[:, 0], 0), 0, max_size=99)
    assert (flip.found, flip.size, len(flip.ids), flip.after) == (False, None, 0, flip.before)
    assert "some may exist" in repr(flip)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either coef"),
        ({"coef": 0, "at": [0, 0]}, "either coef"),
        ({"coef": 2, "output": 0}, "coef must be a position from 0 to 1"),
        ({"coef": "age", "output": 0}, "got 'age'"),
        ({"coef": 0}, "choose one with output"),
        ({"coef": 0, "output": 2}, "output must be"),
        ({"at": [1, 2, 3], "output": 0}, "3 features"),
        ({"at": np.eye(2), "output": 0}, "one row"),
        ({"coef": 0, "output": 0, "past": np.nan}, "past is nan"),
        ({"coef": 0, "output": 0, "max_size": 0}, "max_size"),
        ({"coef": 0, "output": 1}, "is 0 already"),
    ],
)
def test_refusals(options, words):
    X, y = problem(0)
    with pytest.raises(ValueError, match=words):
        lv.flip_set(lv.ridge(X, np.column_stack([y, 0 * y])), **options)
