"""What a saved file holds, and which files open."""

import json
import pickle
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest

import leverage as lv
from leverage.data.archive import VERSION
from leverage.models.base import PICKLE_VERSION
from tests.ridge.oracles import relative

FIXTURES = Path(__file__).with_name("formats")
FITS = {"ridge": lv.ridge, "logistic": lv.logistic}


def table(kind):
    """The rows of the files in formats/, from integers so that no library can change them."""
    i = np.arange(24)
    X = pd.DataFrame({"a": i % 5, "b": i * i % 7 / 4, "c": i / 8}).set_axis([f"r{k}" for k in i])
    y = i * 7 % 11 / 2 if kind == "ridge" else np.array(list("xyz"))[i * 7 % 11 % 3]
    return X, pd.Series(y, X.index), pd.Series(1 + i % 3, X.index)


def model_of(kind, gone):
    X, y, weights = (part.drop(gone) for part in table(kind))
    return FITS[kind](X, y, sample_weight=weights)


@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_every_version_opens(kind, version):
    """Each holds model_of(kind, []).forget(["r1"]), from the release that began its format."""
    X, y, weights = table(kind)
    model = lv.load(FIXTURES / f"{kind}-{version}.npz").attach(X, y, weights)
    assert model.columns == ("a", "b", "c")
    assert list(model.ids) == list(X.index.drop("r1"))
    assert relative(model.forget(["r2"]).coef, model_of(kind, ["r1", "r2"]).coef) <= 1e-8


@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize("version", range(1, PICKLE_VERSION + 1))
def test_a_pickle_of_every_version_opens(kind, version):
    """Each holds the same model, fitted on NumPy arrays."""
    model = pickle.loads((FIXTURES / f"{kind}-{version}.pickle").read_bytes())
    assert relative(model.forget([2]).coef, model_of(kind, ["r1", "r2"]).coef) <= 1e-8


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_ridge_file_of_every_version_forgets_without_its_data(version):
    X, y, weights = (part.loc[["r2"]] for part in table("ridge"))
    model = lv.load(FIXTURES / f"ridge-{version}.npz")
    smaller = model.forget(["r2"], X=X, y=y, sample_weight=weights)
    assert relative(smaller.coef, model_of("ridge", ["r1", "r2"]).coef) <= 1e-11


def contents(model, file):
    model.save(file)
    with np.load(file) as arrays:
        return dict(arrays)


@pytest.mark.parametrize("kind", FITS)
@pytest.mark.parametrize("loaded", [False, True])
def test_the_file_after_forget_is_that_of_a_model_without_the_rows(kind, loaded, reload, tmp_path):
    X, y, weights = (part.rename({"r3": "someone@example.org"}) for part in table(kind))
    gone = ["someone@example.org", "r7"]
    model = FITS[kind](X, y, sample_weight=weights)
    if loaded and kind == "ridge":
        smaller = reload(model).forget(gone, X=X.loc[gone], y=y[gone], sample_weight=weights[gone])
    else:
        smaller = (reload(model).attach(X, y, weights) if loaded else model).forget(gone)
    ours = contents(smaller, tmp_path / "ours")
    theirs = contents(model_of(kind, ["r3", "r7"]), tmp_path / "theirs")
    assert ours.pop("gone").tolist() == [3, 7]
    assert {*ours, "gone"} == set(theirs)
    for name, array in ours.items():
        assert (array.dtype, array.shape) == (theirs[name].dtype, theirs[name].shape)
        if array.dtype.kind == "f":
            np.testing.assert_allclose(
                array, theirs[name], rtol=0, atol=1e-11 if kind == "ridge" else 1e-8
            )
        else:
            assert np.array_equal(array, theirs[name])
    for held in ((tmp_path / "ours").read_bytes(), pickle.dumps(smaller)):
        assert b"someone" not in held
        assert "someone".encode("utf-32-le") not in held


def test_a_huge_forgotten_row_leaves_no_trace_in_the_rounding(tmp_path):
    X, y, _ = table("ridge")
    X.loc["r3"] *= 1e3
    ours = contents(lv.ridge(X, y).forget(["r3"]), tmp_path / "ours")
    theirs = contents(lv.ridge(X.drop("r3"), y.drop("r3")), tmp_path / "theirs")
    assert relative(ours["gram"], theirs["gram"]) <= 1e-14
    assert (ours["gram_rounding"] <= 4 * theirs["gram_rounding"]).all()


def test_error_estimates_do_not_give_away_a_forgotten_target(tmp_path, reload):
    X, y, _ = table("ridge")
    noises, errors = set(), set()
    for value in np.linspace(30, 40, 12):
        y["r3"] = value
        smaller = reload(model := lv.ridge(X, y)).forget(["r3"], X=X.loc[["r3"]], y=[value])
        noises.add(contents(smaller, tmp_path / "model")["noise"][0, 0])
        errors.add(pickle.loads(pickle.dumps(model.forget(["r3"]))).error)
    assert max(len(noises), len(errors)) <= 2


def test_a_pickle_holds_no_column_of_an_arrow_table():
    X, y, _ = table("ridge")
    X.loc["r3", "c"] = secret = np.float64(0.123456789)
    model = lv.ridge(pytest.importorskip("pyarrow").table(dict(X.items())), y).forget([3])
    assert model.columns == ("a", "b", "c")
    assert secret.tobytes() not in pickle.dumps(model)


def test_a_column_named_nan_comes_back(reload):
    X = pd.get_dummies(pd.Series(["a", "b", None] * 4), dummy_na=True)
    assert reload(lv.ridge(X, np.arange(12))).predict(X).shape == (12,)


@pytest.mark.parametrize("kind", FITS)
def test_the_file_holds_no_row(kind, tmp_path):
    X = np.random.default_rng(0).standard_normal((200, 3))
    arrays = contents(FITS[kind](X, X[:, 0] > 0.1), tmp_path / "model")
    assert [name for name, array in arrays.items() if array.size >= 200] == ["seals"]
    held = (tmp_path / "model").read_bytes()
    assert not any(value.tobytes() in held for value in X.flat)


INDEXES = [
    pd.RangeIndex(100, 124),
    pd.date_range("2020-03-01", periods=24, freq="W", tz="Europe/Paris"),
    pd.period_range("2020-01", periods=24, freq="M"),
    pd.MultiIndex.from_product([list("abcd"), range(6)]),
    pd.CategoricalIndex([f"k{i}" for i in range(24)]),
    pd.Index([i if i % 2 else f"é{i}" for i in range(24)]),
    pd.Index(pd.date_range("2020-03-01", periods=24).date),
    pd.Index(pd.date_range("2020-03-01", periods=24, freq="ns"), dtype=object),
    pd.Index([UUID(int=i) for i in range(24)]),
    pd.Index([Decimal(i) / 10 for i in range(24)]),
]


@pytest.mark.parametrize("index", INDEXES)
def test_labels_come_back(index, reload):
    X, y, _ = (part.set_axis(index) for part in table("ridge"))
    smaller = reload(lv.ridge(X, y)).forget([index[5]], X=X.iloc[[5]], y=y.iloc[[5]])
    assert list(reload(smaller).ids) == list(index.delete(5))


def test_a_damaged_file_is_refused_or_the_damage_is_harmless(tmp_path):
    (model := model_of("ridge", [])).save(file := tmp_path / "model.npz")
    whole, refused = file.read_bytes(), 0
    flipped = [
        whole[:i] + bytes([whole[i] ^ 16]) + whole[i + 1 :] for i in range(0, len(whole), 29)
    ]
    for damaged in [b"", b"text", whole[:-9], whole[:500], *flipped]:
        file.write_bytes(damaged)
        try:
            outcome = np.array_equal(lv.load(file).coef, model.coef)
        except ValueError as error:
            outcome, refused = "is damaged" in str(error), refused + 1
        assert outcome
    assert refused > len(flipped) / 2


def test_a_newer_or_foreign_file_is_refused(tmp_path):
    arrays = contents(model_of("ridge", []), file := tmp_path / "model.npz")
    header = json.loads(str(arrays["header"])) | {"version": VERSION + 1}
    np.savez(file, **arrays | {"header": np.array(json.dumps(header))})
    with pytest.raises(ValueError, match=r"newer than.*Upgrade"):
        lv.load(file)
    np.savez(file, X=np.ones(3))
    with pytest.raises(ValueError, match=r"not written by model\.save"):
        lv.load(file)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (model := model_of("ridge", [])).save(file := tmp_path / "model.npz")
    before = file.read_bytes()

    def full(stream, **arrays):
        stream.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="no space"):
        model.forget(["r0"]).save(file)
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == before
