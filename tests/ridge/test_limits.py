"""What a ridge model refuses, and what it may cost in memory and in passes over X."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits

import leverage as lv
from leverage.data.rows import Store
from leverage.linalg import arrays
from leverage.linalg.solvers import SOLVERS
from tests.ridge.measures import bound_ratios, estimate_ratio
from tests.ridge.oracles import relative
from tests.ridge.problems import around, hard, spectral


@pytest.fixture
def split():
    return spectral(np.random.default_rng(0), 40, 4, m=10).split()


def test_a_gap_at_or_past_the_limit_raises(split):
    for rho in (split.rho_max, 2 * split.rho_max):
        with pytest.raises(lv.UnstableError, match=f"{split.rho_max:.6g}") as caught:
            split.gap(lv.GradDiff(rho))
        assert caught.value.rho_max == split.rho_max
    assert np.isfinite(split.gap(lv.GradDiff(split.rho_max * (1 - 1e-12))).forget).all()


def test_a_sweep_marks_unstable_points_and_keeps_the_others(split):
    rhos = np.array([2, 0.5, 1, 0, 0.9]) * split.rho_max
    sweep = split.sweep(rhos)
    assert sweep.stable.tolist() == [False, True, False, True, True]
    for name in ("forget_loss", "rms_forget", "rms_retain", "bound_forget", "bound_retain"):
        single = [getattr(split.gap(lv.GradDiff(rho)), name) for rho in rhos[sweep.stable]]
        np.testing.assert_allclose(getattr(sweep, name)[sweep.stable], single, rtol=1e-12)
        assert np.isnan(getattr(sweep, name)[~sweep.stable]).all()
    assert not split.sweep(rhos[:1]).stable.any()


def test_modes_past_the_limit_and_past_the_rank(split):
    modes = split.modes(1.01 * split.rho_max)
    assert modes.amplification[0] == np.inf
    assert modes.vectors.shape == (10, 6)  # five parameters, and the null space
    assert (modes.eigenvalues[-1], modes.amplification[-1]) == (0, 1)


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_a_forget_row_outside_the_span_has_no_stable_rho(solver):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.eye(3)[np.arange(30) % 3], rng.standard_normal(30)])
    model = lv.ridge(X, rng.standard_normal(30), alpha=0, solver=solver)
    assert lv.split(model, range(3, 30, 3), solver=solver).rho_max > 0
    split = lv.split(model, range(0, 30, 3), solver=solver)
    assert split.rho_max == 0
    assert split.retrained.coef[0] == 0
    assert not split.sweep([0, 1e-9]).stable.any()
    for job in (lambda: split.K_ff, split.modes, lambda: split.gap(lv.GradDiff(1e-9))):
        with pytest.raises(lv.UnstableError, match="outside the span"):
            job()


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("kept", [0.0, 1.0])
def test_a_forget_row_of_zeros_has_no_limit(alpha, kept):
    split = lv.split(lv.ridge([[kept], [kept], [0]], [1, 2, 3], alpha, intercept=False), [2])
    assert split.rho_max == np.inf
    assert split.K_ff == split.K_rf_norm == split.lambda_max == 0
    sweep = split.sweep([0, 1e9])
    assert not np.any([sweep.rms_forget, sweep.rms_retain, sweep.bound_forget, sweep.bound_retain])


def test_dense_results_past_the_limit_name_the_cheaper_call(split, monkeypatch):
    monkeypatch.setattr(arrays, "DENSE_LIMIT", 8 * 50)
    jobs = {
        "split.lambda_max": lambda: split.K_ff,
        "split.K_rf_norm": lambda: split.K_rf,
        r"gap.on\(X\)": lambda: split.K(np.ones((20, 4))),
        "fewer rhos": lambda: split.sweep(np.zeros(20)),
        "in the rows": lambda: lv.ridge(np.eye(3, 9), [1, 2, 3], solver="cholesky"),
        "in the features": lambda: lv.ridge(np.eye(9, 3), range(9), solver="dual"),
    }
    for remedy, job in jobs.items():
        with pytest.raises(MemoryError, match=remedy):
            job()
    assert split.K_rf_norm > 0


FORMS = {
    "plain": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "Fortran order": np.asfortranarray,
    "offset columns": lambda X: X + 100,
    "offset float32": lambda X: (X + 100).astype(np.float32),
    "wide": lambda X: X.reshape(200, -1),
}


@pytest.mark.parametrize(("form", "solver"), [*((form, "auto") for form in FORMS), ("plain", "qr")])
def test_a_fit_takes_under_a_quarter_of_the_memory_of_x(form, solver):
    rng = np.random.default_rng(0)
    X = FORMS[form](rng.random((40_000, 128)) - 0.5)
    y = rng.standard_normal(len(X))
    tracemalloc.start()
    try:
        lv.ridge(X, y, solver=solver)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_a_bound_covers_the_rounding_of_a_row_with_little_weight():
    """That row holds the whole retained gap, as a small difference of large terms."""
    case = hard(102962)
    assert case.weights[case.kept].min() < 1e-10 * case.weights.max()
    assert max(bound_ratios(case, case.split()).values()) <= 1


ORDINARY = {
    "plain": lambda Z: Z,
    "offsets": lambda Z: Z + np.linspace(0, 100, Z.shape[1]),
    "units": lambda Z: Z * np.geomspace(1e-2, 1e2, Z.shape[1]),
    "correlated": lambda Z: Z + 3 * Z[:, :1],
    "one-hot": lambda Z: np.hstack([np.eye(5)[Z[:, :5].argmax(axis=1)], Z[:, 5:]]),
    "pixels": lambda Z: load_digits().data,
}


@pytest.mark.parametrize("alpha", [1.0, 0.0])
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_work_reads_no_retained_row(kind, alpha, monkeypatch):
    rng = np.random.default_rng(0)
    case = around(rng, ORDINARY[kind](rng.standard_normal((2000, 20))), m=20, alpha=alpha)
    model, read, original = case.fit(), set(), Store.read

    def watched(store, slots):
        read.update(np.arange(len(case.X))[slots])
        return original(store, slots)

    monkeypatch.setattr(Store, "read", watched)
    split = lv.split(model, case.rows)
    assert split.sweep(np.linspace(0, 0.9, 5) * split.rho_max).stable.all()
    assert min(split.K_rf_norm, split.K_rf_frobenius, split.lambda_max) > 0
    assert np.linalg.norm(split.residual_original) < np.linalg.norm(split.residual_retrained)
    assert read == set(case.rows)
    for row in range(100):
        model = model.forget([row])
    assert read == {*case.rows, *range(100)}


@pytest.mark.parametrize("seed", [6313, 104517])
def test_the_original_residual_of_a_row_that_ruins_the_original_fit(seed):
    case = hard(seed)
    split, (F, y, _) = case.split("qr"), case.part(case.rows)
    assert "ill-conditioned" in repr(split.model)
    assert relative(split.residual_original, case.original.residual(F, y)) <= 1e-9


@pytest.mark.parametrize("seed", [2568, 106816, 107397])
def test_the_estimate_covers_dependent_columns_beside_a_huge_row(seed):
    case = hard(seed)
    assert estimate_ratio(case.fit(), case.original) <= 30


def test_a_tiny_column_is_refused_only_if_the_penalty_is_as_tiny():
    rng = np.random.default_rng(0)
    case = around(rng, rng.normal(size=(12, 3)) * [1, 1, 1e-130], intercept=False)
    for alpha in (1.0, 1e-130, 1e-230):
        held = replace(case, alpha=alpha)
        np.testing.assert_allclose(held.fit().coef.T, held.original.coef, 1e-11)
    for alpha in (1e-250, 0.0):
        with pytest.raises(lv.PrecisionError, match="The size of a column of X"):
            replace(case, alpha=alpha).fit()
