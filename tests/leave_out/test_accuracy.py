"""Held-out outputs and coefficient changes are as accurate as a refit, against exact arithmetic."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import leverage as lv
from tests.leave_out.standard import check, effects, group_excess, grouping, weighty
from tests.ridge.oracles import FLOOR, relative
from tests.ridge.problems import TWISTS, Case, around, hard, hard_cases, spectra, spectral


@given(hard_cases() | spectra())
def test_statement_6_every_row_left_out(case):
    assume(weighty(case, np.arange(len(case.X))))
    check(case, None)


@given(hard_cases() | spectra(), st.integers(0, 2**32))
def test_statement_6_every_group_left_out(case, seed):
    labels = grouping(case, np.random.default_rng(seed))
    assume(weighty(case, labels))
    check(case, labels)


@pytest.mark.parametrize("design", ["plain", "one-hot", "polynomial", "units"])
@pytest.mark.parametrize("twist", TWISTS)
def test_every_twist(design, twist):
    for seed, rows in enumerate([True, False]):
        case = hard(seed, design, twist)
        check(case, None if rows else grouping(case, np.random.default_rng(seed)))


@pytest.mark.parametrize("twist", ["huge row", "placeholder", "huge target", "category"])
def test_the_plain_shortcut_fails_where_leave_out_does_not(twist):
    rng = np.random.default_rng(0)
    case = TWISTS[twist](rng, around(rng, rng.standard_normal((60, 4)), m=1, alpha=1e-10))
    (row,) = case.rows
    design = np.insert(case.X, 0, 1.0, axis=1)
    solved = np.linalg.pinv(np.vstack([design, case.alpha**0.5 * np.eye(5)[1:]]), rcond=0)[:, :60]
    hat = design[row] @ solved
    with np.errstate(all="ignore"):
        plain = case.y[row] + (hat @ case.y - case.y[row]) / (1 - hat[row])
    truth = case.retrained.residual(case.X[[row]], np.zeros((1, 1)))
    assert relative(plain, truth) > 100 * FLOOR
    assert relative(lv.leave_out(case.fit()).outputs[row], truth) <= FLOOR


@pytest.mark.parametrize(
    ("seed", "design", "twist"),
    [
        (297, "units", "none"),  # exact zeros take a direction out of the row space
        (2341, "conditioned", "huge target"),  # a large start leaves rounding in the null space
        (2766, "repeated columns", "placeholder"),  # a coefficient must be exactly zero
        (3258, "repeated columns", "uneven weights"),  # only the intercept shows the loss
        (3814, "units", "most rows"),  # a large penalty makes the coefficients small
        (4041, "times", "none"),  # a far origin magnifies the error of a wide fit
    ],
)
def test_rare_cases(seed, design, twist):
    case, rng = hard(seed, design, twist), np.random.default_rng(seed)
    labels = None if rng.random() < 0.5 else grouping(case, rng)
    check(case, labels, range(len(case.X) if labels is None else len(set(labels))))


@pytest.mark.parametrize("alpha", [0.0, 1e-13, 1e-8, 1e-3])
@pytest.mark.parametrize(
    "coding",
    ["every level", "a reference level", "sum to zero", "own slopes", "a group-level column"],
)
def test_a_fixed_effect_for_every_group_needs_no_refits(coding, alpha, deletions):
    rng = np.random.default_rng(0)
    X, labels = effects(rng, coding)
    check(around(rng, X, outputs=2, alpha=alpha, weights=rng.uniform(0.5, 2, 90)), labels, [0, 7])
    assert not deletions


@pytest.mark.parametrize("alpha", [0.0, 1e-9, 1.0])
@pytest.mark.parametrize("kind", ["plain", "smooth", "twin rows", "zero weights"])
def test_wide_rows_need_no_refits(kind, alpha, deletions):
    rng = np.random.default_rng(0)
    X, weights = rng.standard_normal((14, 30)), rng.uniform(0.5, 2, 14)
    X = X.cumsum(axis=1).cumsum(axis=1) if kind == "smooth" else X
    X[0] = X[1 if kind == "twin rows" else 0]
    weights[:2] *= kind != "zero weights"
    case = around(rng, X, outputs=2, alpha=alpha, weights=weights)
    check(case, None, [0, 9])
    check(case, np.arange(14) // 3, [0, 4])
    assert not deletions


def test_groups_from_one_row_to_more_than_a_block(monkeypatch):
    monkeypatch.setattr("leverage.analysis.held_out.primal.BLOCK", 64)
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(8), [1, 1, 2, 4, 5, 6, 6, 45]))
    weights = rng.integers(0, 3, 70) * 0.7
    check(around(rng, rng.normal(9, 1, (70, 4)), outputs=2, weights=weights), labels, range(8))


@pytest.mark.parametrize("shape", [(40, 5), (12, 30)])
@pytest.mark.parametrize("solver", ["woodbury", "downdate", "dual", "qr"])
def test_after_forget(shape, solver):
    rng = np.random.default_rng(0)
    case = TWISTS["huge row"](rng, around(rng, rng.standard_normal(shape), m=3, alpha=0.1))
    model = case.fit().forget(case.rows[:2], solver=solver).forget(case.rows[2:], solver=solver)
    rest = Case(case.X[case.kept], case.y[case.kept], np.array([0]), 0.1)
    labels = np.arange(shape[0]) % 4
    out = lv.leave_out(model, labels)
    assert max(group_excess(rest, out, labels[case.kept], group) for group in range(4)) <= 1
    out = lv.leave_out(model)
    assert np.array_equal(out.ids, case.kept)
    assert group_excess(rest, out, case.kept, 2) <= 1


def test_a_majority_far_from_the_other_rows():
    rng = np.random.default_rng(0)
    case = around(rng, rng.standard_normal((50, 3)), alpha=0.0)
    labels = np.maximum(np.arange(50) - 29, 0)
    far = 1e11 * (labels == 0)[:, None]
    for moved in (replace(case, X=case.X + far), replace(case, y=case.y + far)):
        check(moved, labels, [0, 1])


@pytest.mark.parametrize("groups", [None, 7, 20_000])
def test_memory_stays_far_below_that_of_x(groups):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_000, 128))
    model = lv.ridge(X, X[:, 0] + rng.standard_normal(len(X)))
    tracemalloc.start()
    out = lv.leave_out(model, groups and np.arange(len(X)) // groups)
    assert np.isfinite(out.cooks_distance).all()
    assert np.isfinite(out.jackknife_covariance).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


def test_twin_rows_with_other_targets_do_not_push_a_direction_that_only_alpha_holds():
    check(hard(6633, "twin rows", "uneven weights"), None)


def test_an_intercept_far_smaller_than_the_targets_under_a_barely_held_null_space():
    rng = np.random.default_rng(0x495)
    weights = rng.uniform(0.1, 3, 26)
    case = spectral(rng, 26, 9, 1e3, 6, 1e5, 1e-17, m=1, outputs=2, weights=weights)
    check(case, grouping(case, np.random.default_rng(1)), range(10))
