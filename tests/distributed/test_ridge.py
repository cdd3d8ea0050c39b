"""Ridge on Dask arrays: the same answers, with the rows left where they are."""

import os
import pickle
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from leverage.data import partitioned
from leverage.linalg import arrays
from tests.ridge.measures import coef_excess, standard
from tests.ridge.oracles import relative
from tests.ridge.problems import around, hard_cases


def fitted(case, chunks, solver="auto"):
    """y and the weights are cut elsewhere than X."""
    X, y = da.from_array(case.X, chunks), da.from_array(case.y, (len(case.y) // 2 + 1, 1))
    weights = None if case.weights is None else da.from_array(case.weights, -1)
    options = {"intercept": case.intercept, "sample_weight": weights, "solver": solver}
    return lv.ridge(X, y, case.alpha, **options)


class Folder:
    """Partitions in files, with a log of those that were read."""

    def __init__(self, path, count=12, rows=20, d=4):
        rng = np.random.default_rng(0)
        self.path, self.rows = path, rows
        self.case = around(rng, 5 + rng.standard_normal((count * rows, d)), m=3)
        for k, part in enumerate(np.split(self.case.X, count)):
            np.save(path / f"{k}.npy", part)
        load = dask.delayed(read, pure=True)
        parts = [da.from_delayed(load(str(path), k), (rows, d), float) for k in range(count)]
        self.X, self.y = da.concatenate(parts), self.case.y

    def reads(self):
        log = self.path / "log"
        found = sorted(map(int, log.read_text().split())) if log.exists() else []
        log.unlink(missing_ok=True)
        return found

    def write(self, row, value):
        part = np.load(file := self.path / f"{row // self.rows}.npy")
        part[row % self.rows] = value
        np.save(file, part)


def read(folder, k):
    with Path(folder, "log").open("a") as log:
        log.write(f"{k}\n")
    if k == 7 and (fuse := Path(folder, "fuse")).exists():
        fuse.unlink()
        os._exit(1)
    return np.load(Path(folder, f"{k}.npy"))


@given(hard_cases(), st.integers(1, 12), st.sampled_from(["auto", "auto", "downdate", "qr", "svd"]))
def test_the_standard_holds(case, parts, solver):
    model = fitted(case, (len(case.X) // parts + 1, -1), solver)
    split = lv.split(model, case.rows, solver=solver)
    figures = standard(case, model.forget(case.rows, solver=solver), split)
    assert max(figures.values()) <= 1, figures


@pytest.mark.parametrize("chunks", [((7, 0, 1, 32), (5,)), (9, 2)])
def test_a_split_equals_that_in_memory(chunks):
    rng = np.random.default_rng(0)
    case = around(rng, rng.standard_normal((40, 5)), outputs=2, weights=np.arange(40.0) // 8)
    ours, plain = lv.split(fitted(case, chunks), case.rows), case.split()
    gap, expected = (split.gap(lv.NPO(plain.rho_max / 2)) for split in (ours, plain))
    for got, wanted in [
        (gap.retain, expected.retain),
        (gap.rms_retain, expected.rms_retain),
        (gap.on(da.from_array(case.X, chunks)), expected.on(case.X)),
        (ours.K_rf, plain.K_rf),
        (ours.K_rf_norm, plain.K_rf_norm),
    ]:
        assert np.abs(got - wanted).max() <= 1e-10 * np.abs(wanted).max()


def test_unknown_sizes_sparse_blocks_and_a_tall_model_that_ends_wide():
    rng = np.random.default_rng(0)
    case = around(rng, rng.integers(3, size=(30, 6)) * 1.0, m=26)
    X = da.from_array(np.vstack([case.X, np.full((3, 6), -1)]), (8, 6))
    X = X[X[:, 0] >= 0]
    assert coef_excess(lv.ridge(X, case.y).forget(case.rows, solver="dual"), case.retrained) <= 1
    assert np.isnan(X.shape[0])
    blocks = da.from_array(case.X, (8, 6)).map_blocks(sp.csr_array)
    assert coef_excess(lv.ridge(blocks, case.y).forget(case.rows), case.retrained) <= 1


@pytest.mark.parametrize(("shift", "passes"), [(0.0, 1), (100.0, 2)])
def test_a_fit_reads_once_if_one_partition_is_typical(tmp_path, shift, passes):
    folder = Folder(tmp_path, rows=100)
    folder.y[600:700] += shift * (folder.case.X[600:700, :1] - 5)
    model = lv.ridge(folder.X, folder.y)
    assert len(folder.reads()) == passes * 12 + 4
    assert relative(model.coef.T, folder.case.original.coef) <= model.error <= 1e-13


def test_a_deletion_reads_only_its_own_partitions(tmp_path):
    folder = Folder(tmp_path)
    model = lv.ridge(folder.X, folder.y)
    folder.reads()
    split = lv.split(model, [21, 25, 200])
    assert split.sweep(split.rho_max * np.array([0.1, 0.5])).stable.all()
    assert folder.reads() == [1, 10]


@pytest.mark.parametrize("fetched", [0, partitioned.FETCHED])
def test_only_forgotten_rows_may_change(tmp_path, monkeypatch, fetched):
    monkeypatch.setattr(partitioned, "FETCHED", fetched)
    folder = Folder(tmp_path)
    model = lv.ridge(folder.X, folder.y)
    smaller = model.forget([21], solver="qr")
    folder.write(21, np.nan)
    rest = folder.case.exact(np.delete(np.arange(240), [21, 22]))
    assert coef_excess(smaller.forget([22], solver="qr"), rest) <= 1
    with pytest.raises(ValueError, match=r"Rows 20 to 39 .* have changed"):
        model.forget([50], solver="qr")
    folder.write(100, 1.0)
    with pytest.raises(ValueError, match=r"Rows 100 to 119 .* have changed"):
        smaller.forget([101])


def test_bad_input_is_named():
    X, y = np.ones((30, 2)), np.ones(30)
    bad = np.where(np.arange(30) == 17, np.nan, 1.0)
    for (x, target, weight), error, message in [
        ((X * bad[:, None], y, None), ValueError, r"X\[17, 0\] is nan"),
        ((X, bad, None), ValueError, r"y\[17, 0\] is nan"),
        ((X, y, np.nan_to_num(bad, nan=-2)), ValueError, r"sample_weight\[17\] is -2"),
        ((X, y, 0 * y), ValueError, "0 for every row"),
        ((X, y[1:], None), ValueError, "X has 30 rows"),
        ((X, y, X), ValueError, r"sample_weight must have shape \(rows,\)"),
        ((y, y, None), ValueError, "X must have shape"),
        ((1j * X, y, None), TypeError, "real numbers"),
    ]:
        x, target, weight = (a if a is None else da.from_array(a, 8) for a in (x, target, weight))
        with pytest.raises(error, match=message):
            lv.ridge(x, target, sample_weight=weight)
    with pytest.raises(TypeError, match="to_dask_array"):
        lv.ridge(da.from_array(X).to_dask_dataframe(), y)


def test_a_pickle_holds_the_retained_rows_and_no_graph(monkeypatch):
    rng = np.random.default_rng(0)
    case = around(rng, rng.standard_normal((40, 3)))
    smaller = fitted(case, 10).forget(case.rows)
    raw = pickle.dumps(smaller)
    assert not any(value.tobytes() in raw for value in case.X[case.rows].ravel())
    assert coef_excess(pickle.loads(raw).forget([], solver="qr"), case.retrained) <= 1
    monkeypatch.setattr(arrays, "DENSE_LIMIT", 100)
    with pytest.raises(MemoryError, match=r"model\.save"):
        pickle.dumps(smaller)


def test_on_a_cluster_little_reaches_the_client(client, monkeypatch):
    rng = da.random.default_rng(0)
    X = rng.standard_normal((200_000, 16), chunks=(20_000, 16))
    y = X @ np.arange(16.0) + rng.standard_normal(200_000, chunks=20_000)
    received, gather = [], client.gather

    def counted(*args, **kwargs):
        received.append(len(pickle.dumps(values := gather(*args, **kwargs))))
        return values

    monkeypatch.setattr(client, "gather", counted)
    split = lv.split(lv.ridge(X, y), [5, 150_000])
    size = split.gap(lv.GradDiff(split.rho_max / 2)).rms_retain
    refit = split.model.forget([5, 150_000], solver="qr")
    assert 0 < sum(received) < y.nbytes / 10
    plain = lv.split(lv.ridge(*dask.compute(X, y)), [5, 150_000])
    assert size == pytest.approx(plain.gap(lv.GradDiff(plain.rho_max / 2)).rms_retain, rel=1e-9)
    for model in (split.retrained, refit):
        assert np.abs(model.coef - plain.retrained.coef).max() <= 1e-11 * 15


def test_a_worker_lost_during_a_fit(client, tmp_path):
    folder = Folder(tmp_path)
    (tmp_path / "fuse").touch()
    smaller = lv.ridge(folder.X, folder.y).forget(folder.case.rows)
    assert not (tmp_path / "fuse").exists()
    assert coef_excess(smaller, folder.case.retrained) <= 1
