"""Data as users hold it gives the same model, or an error that names the cause."""

import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import leverage as lv
from tests.data.helpers import assert_same


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


FORMS = {
    "list": lambda a: a.tolist(),
    "tuple": lambda a: tuple(a),
    "uint8": lambda a: a.astype(np.uint8),
    "int64": lambda a: a.astype(np.int64),
    "float16": lambda a: a.astype(np.float16),
    "float32": lambda a: a.astype(np.float32),
    "longdouble": lambda a: a.astype(np.longdouble),
    "big-endian": lambda a: a.astype(">f8"),
    "objects": lambda a: np.vectorize(Decimal, otypes=[object])(a),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a[::-1], 2, axis=0)[::-2],
    "read-only": read_only,
    "masked": np.ma.array,
    "torch": lambda a: torch.tensor(a, dtype=torch.bfloat16, requires_grad=True),
    "pandas": lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a),
    "nullable": lambda a: (pd.DataFrame(a) if a.ndim == 2 else pd.Series(a)).astype("Int64"),
    "polars": lambda a: pl.DataFrame(a, orient="row") if a.ndim == 2 else pl.Series(a),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_model(X, y, form):
    model = lv.ridge(form(X), form(y), sample_weight=form(y + 1)).forget([2, 5])
    clean = lv.ridge(X, y, sample_weight=y + 1).forget([2, 5])
    assert_same(model, clean)
    np.testing.assert_allclose(model.outputs(form(X)), clean.outputs(X), rtol=1e-11)


def test_memory_mapped_rows(X, y, tmp_path):
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    model = lv.ridge(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    assert_same(model.forget([1], solver="qr"), lv.ridge(np.delete(X, 1, 0), np.delete(y, 1)))


def test_mixed_columns(X, y):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 4, "c": X[:, 2].astype("int8")})
    frame["d"] = pd.array(X[:, 3], dtype="Float32")
    X[:, 1] = X[:, 1] > 4
    assert_same(lv.ridge(frame, y), lv.ridge(X, y))


def test_input_is_not_changed(X, y):
    before = X.copy(), y.copy()
    split = lv.split(lv.ridge(X, y, sample_weight=y), [0, 1], solver="qr")
    assert split.gap(lv.GradDiff(0.1)).retain.shape == (38,)
    assert X.flags.writeable
    assert np.array_equal(X, before[0])
    assert np.array_equal(y, before[1])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200, 1j, None, "n/a"])
@pytest.mark.parametrize("name", ["X", "y", "sample_weight"])
def test_bad_values_are_named(X, y, name, value):
    given = {"X": X, "y": y, "sample_weight": y + 1}
    given[name] = given[name].astype(type(value) if isinstance(value, float | complex) else object)
    given[name][(3, 2)[: given[name].ndim]] = value
    with pytest.raises((ValueError, TypeError), match=rf"{name}\[3(, 2)?\] is"):
        lv.ridge(**given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": -1}, "alpha .* got -1"),
        ({"alpha": np.nan}, "alpha .* got nan"),
        ({"alpha": np.inf}, "alpha .* got inf"),
        ({"alpha": "1"}, "alpha .* got '1'"),
        ({"alpha": [1, 2]}, r"alpha .* got \[1, 2\]"),
        ({"alpha": True}, "alpha .* got True"),
        ({"lam": -2}, "lam .* got -2"),
        ({"alpha": 1, "lam": 1}, "not both"),
        ({"intercept": "no"}, "intercept .* got 'no'"),
        ({"solver": "lu"}, "solver .* got 'lu'"),
        ({"y": np.ones(39)}, r"y has shape \(39,\), but X has 40 rows"),
        ({"y": np.ones((40, 2, 2))}, "y must have shape"),
        ({"y": np.ones((40, 0))}, "y must have shape"),
        ({"X": np.ones(40)}, r"X must have shape .* got \(40,\)"),
        ({"X": np.ones((40, 0))}, "at least one row and one feature"),
        ({"X": [[1, 2], [3]]}, "X must be rectangular"),
        ({"X": np.ma.masked_equal(np.eye(40), 1)}, r"X\[0, 0\] is masked"),
        ({"sample_weight": np.ones(3)}, r"sample_weight has shape \(3,\)"),
        ({"sample_weight": -np.ones(40)}, r"sample_weight\[0\] is -1"),
        ({"sample_weight": np.zeros(40)}, "0 for every row"),
    ],
)
def test_bad_arguments_are_named(X, y, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lv.ridge(**{"X": X, "y": y} | change)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a"] * 40, r"X\['odd'\] must hold numbers"),
        (["1.5"] * 40, r"X\['odd'\] must hold numbers"),
        (pd.Categorical([1, 2] * 20), r"X\['odd'\] is categorical"),
        (pd.date_range("2020", periods=40), r"X\['odd'\] must hold numbers"),
        (pd.array([1, None] * 20, dtype="Int64"), r"X.loc\[101, 'odd'\] is nan"),
        ([1.0, np.nan] * 20, r"X.loc\[101, 'odd'\] is nan"),
    ],
)
def test_bad_columns_are_named(X, y, column, message):
    frame = pd.DataFrame(X, index=range(100, 140)).assign(odd=column)
    with pytest.raises((ValueError, TypeError), match=message):
        lv.ridge(frame, y)


def test_different_indexes_are_refused(X, y):
    with pytest.raises(ValueError, match="X and y have different indexes"):
        lv.ridge(pd.DataFrame(X), pd.Series(y)[::-1])


def test_new_rows_are_checked(X, y):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = lv.ridge(frame, y).forget([0])
    assert model.columns == tuple("abcd")
    assert model.outputs(X[:0]).shape == (0,)
    with pytest.raises(ValueError, match="column 'b' where the model was fitted on 'a'"):
        model.predict(frame[list("bacd")])
    with pytest.raises(ValueError, match="3 features"):
        model.predict(X[:, :3])
    with pytest.raises(ValueError, match=r"X\[0, 0\] is nan"):
        model.predict(X * np.nan)


def test_lam_becomes_alpha_once(X, y):
    assert lv.ridge(X, y, lam=0.5).forget(range(10)).alpha == 20


def test_results_are_immutable(X, y):
    model = lv.ridge(X, y)
    split = lv.split(model, [1, 2])
    gap = split.gap(lv.GradDiff(0.1))
    for array in (model.coef, split.K_ff, split.residual_retrained, gap.forget, gap.retain):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    for result in (model, split, gap):
        with pytest.raises(AttributeError):
            result.exact = False


def test_import_loads_no_optional_library():
    optional = {"pandas", "sklearn", "matplotlib", "torch", "dask", "transformers"}
    code = f"import sys, leverage; print(sorted({optional} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_missing_library_names_its_extra(X, y, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"\[pandas\] extra"):
        lv.split(lv.ridge(X, y), [0]).sweep([0.1]).to_frame()


@pytest.mark.parametrize("bad", [["a", "b"], [None, 1.0], pl.Series([1, 2], dtype=pl.Date)])
def test_a_polars_column_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=r"X\[(0, )?'town'\]"):
        lv.ridge(pl.DataFrame({"age": [1.0, 2.0], "town": bad}), [0.0, 1.0])
