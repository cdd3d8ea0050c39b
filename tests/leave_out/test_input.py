"""Labels as users hold them, the shapes of results, and what is refused."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import leverage as lv
from leverage.analysis.held_out.primal import Primal

RNG = np.random.default_rng(0)
X, Y, CODES = RNG.standard_normal((12, 2)), RNG.standard_normal(12), np.arange(12) % 3
INDEX = list("mlkjihgfedcb")
MODEL, LABELLED = lv.ridge(X, Y), lv.ridge(pd.DataFrame(X, INDEX, ["u", "v"]), Y)
OUTPUTS = lv.leave_out(MODEL, CODES).outputs


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "c"],
        [1, "1", 2.5],
        [("a", 1), ("a", 2), ("b", 1)],
        np.array([-1.5, np.inf, 0.0]),
        np.array(["2020-01-02", "2020-01-01", "2021-01-01"], "datetime64[ns]"),
        pd.Categorical(["x", "z", "y"], ["w", "x", "y", "z"]),
        pd.array([2**60, 2**60 + 1, 0], "Int64"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    ],
)
def test_any_labels(labels):
    groups = [labels[k] for k in CODES] if isinstance(labels, list) else labels[CODES]
    out = lv.leave_out(MODEL, groups)
    assert_allclose(out.outputs, OUTPUTS, 1e-12)
    assert out.to_frame()["rows"].tolist() == [4, 4, 4]
    assert set(out.top(3).to_frame()["group"]) == set(out.to_frame()["group"])
    change = out.coef_change[list(out.ids).index(labels[0])]
    assert_allclose(change, MODEL.coef - MODEL.forget(CODES == 0).coef, 1e-11)


def test_a_series_is_aligned_by_label():
    groups = pd.Series([*CODES, np.nan], [*INDEX, "other"]).sort_index()
    assert_allclose(lv.leave_out(LABELLED, groups).outputs, OUTPUTS, 1e-12)
    assert lv.leave_out(LABELLED).ids.tolist() == INDEX
    with pytest.raises(ValueError, match="no entry for the row 'k'"):
        lv.leave_out(LABELLED, groups.drop("k"))


@pytest.mark.parametrize("restore", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_after_forget_labels_have_either_length(restore):
    model = restore(LABELLED.forget(["m", "l"]))
    truth = lv.leave_out(lv.ridge(X[2:], Y[2:]), CODES[2:]).outputs
    for groups in (CODES, CODES[2:], pd.Series(CODES, INDEX), [None, None, *CODES[2:]]):
        assert_allclose(lv.leave_out(model, groups).outputs, truth, 1e-11)


def test_rows_with_one_label_go_one_at_a_time():
    index, y = list("aabbccddeeff"), np.append(Y[:-1], 1e12)
    model = lv.ridge(pd.DataFrame(X, index), y)
    assert_allclose(lv.leave_out(model).outputs[-1], MODEL.forget([11]).outputs(X)[-1], 1e-11)
    groups = pd.Series(CODES, index)
    assert lv.leave_out(model.forget(["a"]), groups).sizes.tolist() == [3, 3, 4]
    with pytest.raises(ValueError, match="repeated labels"):
        lv.leave_out(model, groups[::-1])


@pytest.mark.parametrize(
    "groups",
    [
        [*"aabbb", None, *"bbbccc"],
        np.where(np.arange(12) == 5, np.nan, CODES),
        pd.Series([*"aabbb", pd.NA, *"bbbccc"], dtype="string"),
        pd.Categorical([*"aabbb", None, *"bbbccc"]),
        pd.to_datetime([*["2020"] * 5, None, *["2021"] * 6]),
        [("a", None if k == 5 else k) for k in range(12)],
    ],
)
def test_a_missing_label_is_refused(groups):
    with pytest.raises(ValueError, match="no label for the row 5"):
        lv.leave_out(MODEL, groups)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lv.leave_out(MODEL, CODES[1:]), ValueError, "11 labels, but X has 12"),
        (lambda: lv.leave_out(MODEL, X), ValueError, r"shape \(12, 2\)"),
        (lambda: lv.leave_out(MODEL, "site"), TypeError, "one label for each row"),
        (lambda: lv.leave_out(MODEL, 5), TypeError, "one label for each row"),
        (lambda: lv.leave_out(MODEL, X.tolist()), TypeError, "numbers or text"),
        (lambda: lv.leave_out(MODEL, ["a"] * 12), ValueError, "group 'a' would leave nothing"),
        (lambda: lv.leave_out(lv.ridge(X[:1], Y[:1])), ValueError, "row 0 would leave nothing"),
        (lambda: lv.leave_out(X), TypeError, "takes a model from lv.ridge"),
        (lambda: lv.leave_out(MODEL, CODES).dfbetas, ValueError, "defined for single rows"),
        (lambda: lv.leave_out(MODEL, CODES, exact=[7]), ValueError, "7, which is not a label"),
        (lambda: lv.leave_out(MODEL.forget([1]), exact=[1]), ValueError, "already forgotten"),
        (lambda: lv.leave_out(lv.split(MODEL, [0]).gap(lv.GradDiff(0.1)).model), ValueError, "not"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_changed_x_is_refused():
    own = X.copy()
    out = lv.leave_out(lv.ridge(own, Y))
    own[3] = 0.0
    with pytest.raises(ValueError, match="Row 3 of X has changed"):
        _ = out.outputs


@pytest.mark.parametrize("outputs", [(), (1,), (3,)])
@pytest.mark.parametrize("intercept", [True, False])
def test_shapes_and_immutability(outputs, intercept):
    y, p = np.random.default_rng(1).standard_normal((12, *outputs)), 2 + intercept
    out = lv.leave_out(lv.ridge(X, y, intercept=intercept))
    shapes = dict.fromkeys(["outputs", "intercept_change", "cooks_distance", "covratio"], y.shape)
    shapes |= {"hat": (12,), "coef_change": (*y.shape, 2), "dfbetas": (*y.shape, p)}
    for name, shape in (shapes | {"jackknife_covariance": (*outputs, p, p)}).items():
        assert getattr(out, name).shape == shape
        assert not getattr(out, name).flags.writeable
    assert "12 rows left out (exact)" in repr(out)
    assert_array_equal(out.top(1).values, [out.cooks_distance.max()])


def test_nothing_is_computed_before_it_is_asked_for(monkeypatch):
    monkeypatch.delattr(Primal, "_force")
    monkeypatch.delattr("leverage.analysis.held_out.primal._solved")
    out = lv.leave_out(MODEL)
    assert "_route" not in vars(out)
    assert np.isfinite([out.outputs, out.hat, out.cooks_distance]).all()
