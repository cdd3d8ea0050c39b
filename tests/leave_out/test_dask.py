"""Dask arrays meet the same standard, and their rows stay on the workers."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import leverage as lv
from tests.leave_out.standard import assert_same, check, check_path, effects, fit, grouping, weighty
from tests.ridge.problems import around, hard_cases

GROUPINGS = {
    "rows": lambda rng, n: None,
    "sorted": lambda rng, n: np.arange(n) // 7,
    "random": lambda rng, n: rng.permutation(n) // 3,
    "folds": lambda rng, n: rng.integers(3, size=n),
    "every size": lambda rng, n: np.log2(1 + rng.permutation(n)).astype(int),
}


@pytest.fixture(autouse=True, scope="module")
def _synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def small_blocks(monkeypatch):
    for name in ("primal.BLOCK", "penalties.BLOCK", "remote.HELD"):
        monkeypatch.setattr(f"leverage.analysis.held_out.{name}", 64)


def thirds(X):
    return da.from_array(X, chunks=(-(-len(X) // 3), -1))


@settings(max_examples=settings().max_examples // 2)
@given(hard_cases(), st.integers(0, 2**32), st.booleans())
def test_the_standard_holds(case, seed, grouped):
    labels = grouping(case, np.random.default_rng(seed)) if grouped else np.arange(len(case.X))
    assume(weighty(case, labels))
    check(case, labels if grouped else None, form=thirds)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", GROUPINGS)
def test_equal_to_rows_in_memory(name):
    """Uneven partitions, of which one is empty and one is forgotten."""
    rng = np.random.default_rng(0)
    case = around(rng, rng.normal(5, 1, (100, 4)), outputs=2, weights=rng.integers(0, 4, 100) / 2)
    labels, cut = (
        GROUPINGS[name](rng, 100),
        partial(da.from_array, chunks=((25, 0, 3, 30, 22, 20), 4)),
    )
    models = [fit(case, form).forget([0, 25, 26, 27, 60]) for form in (cut, np.asarray)]
    assert_same(*(lv.leave_out(model, labels) for model in models))
    ours, truth = (
        lv.ridge_path(X, case.y, [0, 1, 30], labels, sample_weight=case.weights)
        for X in (cut(case.X), case.X)
    )
    assert_allclose(ours.errors, truth.errors, 1e-10)


@pytest.mark.parametrize("alpha", [0.0, 1e-8])
def test_a_fixed_effect_for_every_group(alpha, deletions):
    rng = np.random.default_rng(0)
    X, labels = effects(rng, "every level")
    check(around(rng, X, alpha=alpha), labels, [0, 7], thirds)
    assert not deletions


@pytest.mark.usefixtures("small_blocks")
def test_a_fixed_effect_for_groups_larger_than_a_partition(deletions):
    rng = np.random.default_rng(0)
    labels = rng.permutation(60) % 3
    case = around(rng, np.c_[np.eye(3)[labels], rng.standard_normal(60)], alpha=1e-9)
    form = partial(da.from_array, chunks=(15, 4))
    check(case, labels, range(3), form)
    assert not deletions
    check_path(case, [1e-9, 1.0], labels, form)


def entries(value):
    """The floating-point numbers in a result."""
    if isinstance(value, np.ndarray):
        return value.size * (value.dtype.kind == "f")
    value = list(value.values()) if isinstance(value, dict) else value
    return sum(map(entries, value)) if isinstance(value, list | tuple) else 0


@pytest.mark.parametrize("name", GROUPINGS)
def test_only_results_reach_the_client(name, monkeypatch):
    monkeypatch.setattr("leverage.analysis.held_out.primal.BLOCK", 64)
    rng, received = np.random.default_rng(0), []

    def scheduler(graph, keys, **options):
        received.append(entries(results := dask.get(graph, keys, **options)))
        return results

    X = rng.standard_normal((9_000, 100))
    y, labels = X[:, 0] + rng.standard_normal(len(X)), GROUPINGS[name](rng, len(X))
    with dask.config.set(scheduler=scheduler):
        out = lv.leave_out(lv.ridge(da.from_array(X, (2_000, -1)), y), labels)
        assert np.isfinite(out.cooks_distance).all()
        assert np.isfinite(out.jackknife_covariance).all()
        assert out.grouped or np.isfinite(out.studentized).all()
    assert 0 < sum(received) < X.size / 3


def test_a_changed_partition_is_refused():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 2))
    parts = [
        da.from_delayed(dask.delayed(lambda k=k: X[k : k + 15])(), (15, 2), float) for k in (0, 15)
    ]
    out = lv.leave_out(lv.ridge(da.concatenate(parts), X[:, 0] ** 2), np.arange(30) % 10)
    X[20] = 0.0
    with pytest.raises(ValueError, match="Rows 15 to 29"):
        _ = out.outputs
