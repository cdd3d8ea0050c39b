"""Row ids: positions or pandas labels, which never shift."""

import pickle

import numpy as np
import pandas as pd
import pytest

import leverage as lv
from tests.data.helpers import assert_same

MASK = np.isin(np.arange(40), [3, 7])
INDEXES = {
    "shuffled": pd.Index(np.random.default_rng(0).permutation(40)),
    "filtered": pd.RangeIndex(-20, 60, 2),
    "text": pd.Index([f"user {i}" for i in range(40)]),
    "repeated": pd.Index(np.arange(40) % 11),
    "dates": pd.date_range("2020-03-01", periods=40, tz="Europe/Paris"),
    "categories": pd.CategoricalIndex([f"site {i % 13}" for i in range(40)]),
    "levels": pd.MultiIndex.from_product([list("dcbae"), range(8)]),
}


def refit(X, y, gone):
    return lv.ridge(np.delete(X, gone, axis=0), np.delete(y, gone))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [3, 7],
        lambda: (7, 3, 7),
        lambda: {3, 7},
        lambda: range(3, 8, 4),
        lambda: iter([3, 7]),
        lambda: np.array([3.0, 7.0]),
        lambda: np.array([3, 7], dtype=np.uint8),
        lambda: pd.Series([3, 7], index=[10, 11]),
        lambda: MASK,
        lambda: MASK.tolist(),
        lambda: pd.Series(MASK),
        lambda: pd.Series(MASK, dtype="boolean"),
    ],
)
def test_ways_to_name_rows(X, y, make):
    assert_same(lv.ridge(X, y).forget(make()), refit(X, y, [3, 7]))


@pytest.mark.parametrize("copy", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_ids_never_shift(X, y, copy):
    model = copy(lv.ridge(X, y).forget([0, 1]))
    model = copy(model.forget(MASK)).forget(39).forget([])
    assert_same(model, refit(X, y, [0, 1, 3, 7, 39]))
    assert model.n == 35
    assert model.ids[:3].tolist() == [2, 4, 5]
    split = lv.split(model, [9, 2])
    assert (split.n, split.forget_ids.tolist()) == (35, [2, 9])
    with pytest.raises(ValueError, match="7, which is already forgotten"):
        model.forget([8, 7])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([40], "holds 40"),
        ([-1], "holds -1"),
        ([10**30], r"holds 1e\+30"),
        ([1.5], "holds 1.5"),
        ([np.nan], "holds nan"),
        (["a"], "'a'"),
        (None, "None"),
        ([[1, 2]], "flat collection"),
        ({1: False}, "got a dict"),
        (pd.DataFrame({0: [5]}), "pass its index"),
        (range(40), "all 40 rows"),
        (MASK[1:], "length 39"),
        (MASK.astype(int), "If it is a mask"),
        (MASK.astype(float).tolist(), "If it is a mask"),
        (pd.Series(MASK)[::-1], "no index to align"),
    ],
)
def test_bad_ids_are_named(X, y, rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lv.ridge(X, y).forget(rows)


def test_some_weight_must_remain(X, y):
    with pytest.raises(ValueError, match="every row whose sample_weight is above 0"):
        lv.ridge(X, y, sample_weight=MASK).forget(MASK)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_labels_go_as_in_drop(X, y, index):
    frame = pd.DataFrame(X, index=index).assign(y=y)
    model = lv.ridge(frame.drop(columns="y"), frame["y"])
    for rows in (list(index[[9, 2]]), index[[5]], index[19]):
        frame = frame[~frame.index.isin(rows if isinstance(rows, list | pd.Index) else [rows])]
        model = model.forget(rows)
        assert_same(model, lv.ridge(frame.drop(columns="y"), frame["y"]))
        assert list(model.ids) == list(frame.index)
        with pytest.raises(ValueError, match="already forgotten"):
            model.forget(rows)
        model = pickle.loads(pickle.dumps(model))


def test_the_first_level_names_all_its_rows(X, y):
    model = lv.ridge(pd.DataFrame(X, index=INDEXES["levels"]), y)
    assert_same(model.forget(["c", ("e", 7)]), refit(X, y, [*range(8, 16), 39]))
    with pytest.raises(ValueError, match=r"\('e', 8\)"):
        model.forget([("e", 8)])


@pytest.mark.parametrize("name", ["shuffled", "text", "levels"])
def test_a_boolean_series_aligns_by_label(X, y, name):
    model = lv.ridge(pd.DataFrame(X, index=INDEXES[name]), y)
    assert_same(model.forget(pd.Series(MASK, index=INDEXES[name])[::-1]), refit(X, y, [3, 7]))


def test_repeated_labels_align_only_in_order(X, y):
    mask = pd.Series(MASK, index=INDEXES["repeated"])
    model = lv.ridge(pd.DataFrame(X, index=mask.index), y)
    assert_same(model.forget(mask).forget([3]), refit(X, y, [3, 7, 14, 25, 36]))
    with pytest.raises(ValueError, match="repeated labels"):
        model.forget(mask[::-1])


def test_positions_are_not_labels(X, y):
    with pytest.raises(ValueError, match="holds 3, which is not in the index"):
        lv.ridge(pd.DataFrame(X, index=INDEXES["text"]), y).forget([3])


def test_keys_of_several_lengths_in_a_multiindex(X, y):
    index = pd.MultiIndex.from_product([list("dcbae"), pd.date_range("2020", periods=4), [0, 1]])
    model = lv.ridge(pd.DataFrame(X, index), y)
    smaller = model.forget([("c", "2020-01-02"), index[0], index[11], "e", ("b", "2020-01-01", 1)])
    assert list(smaller.ids) == list(index.delete([0, 10, 11, 17, *range(32, 40)]))
    for key in [("c", "2021-01-01"), ("z",), (*index[0], 0)]:
        with pytest.raises(ValueError, match="not in the index"):
            model.forget([index[1], key])
