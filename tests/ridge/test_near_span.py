"""Forget rows that lie almost in the span of the retained rows, under a tiny penalty or none."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from leverage.linalg import outside
from tests.ridge.measures import bound_ratios, coef_excess
from tests.ridge.oracles import FLOOR, THRESHOLD, relative
from tests.ridge.problems import Case, hard, spectral


def near(seed, intercept, weighted, distance):
    """Two forget rows, at this distance from the span of three others, where it counts most."""
    rng = np.random.default_rng(seed)
    X, mix = rng.normal(size=(3, 6)) + 3, rng.dirichlet(np.ones(3), 2)
    X = np.r_[mix @ X + distance * rng.normal(size=(2, 6)), X]
    weights = rng.uniform(0.2, 3, 5) if weighted else None
    return Case(X, rng.normal(size=(5, 1)), np.arange(2), distance**2, intercept, weights)


def check_cross_leverage(case, split):
    cross = len(case.X) * case.retrained.leverage(case.X[case.kept], case.X[case.rows])
    assert relative(split.K_rf, cross) <= 1e-9
    assert relative(split.K_rf_norm, np.linalg.norm(cross, 2)) <= 1e-9
    assert relative(split.K_rf_frobenius, np.linalg.norm(cross)) <= 1e-9


@pytest.mark.parametrize("solver", ["dual", "qr"])
@pytest.mark.parametrize("least", [None, 0.1, 1e-40, 0.0])
@pytest.mark.parametrize("intercept", [False, True])
def test_wide_rows_keep_their_cross_leverage_with_or_without_weight(intercept, least, solver):
    """K_ff is 1e12 times K_rf, but for a retained row whose weight leaves it outside the span."""
    rng, weights = np.random.default_rng(0), None if least is None else np.r_[1:8, least]
    for m in (2, 5):
        X, y = rng.normal(size=(8, 12)) + 3, rng.normal(size=(8, 1))
        case = Case(X, y, np.arange(m), 1e-12, intercept, weights)
        check_cross_leverage(case, case.split(solver))


@pytest.mark.parametrize("distance", [1e-4, 1e-8, 1e-11])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_the_leverages_keep_their_digits_and_the_bounds_hold(intercept, weighted, distance):
    for seed in range(4):
        case = near(seed, intercept, weighted, distance)
        (F, _, weights), X = case.part(case.rows), scipy.sparse.csr_array(case.X)
        split = (replace(case, X=X) if seed == 3 else case).split()
        assert relative(split.K_ff, 5 * case.retrained.leverage(F, F)) <= 1e-9
        check_cross_leverage(case, split)
        assert relative(split.rho_max, case.retrained.rho_max(F, weights)) <= FLOOR
        assert max(bound_ratios(case, split).values()) <= 1


@pytest.mark.parametrize("distance", [1e-8, 1e-11])
@pytest.mark.parametrize("units", [1e-9, 1e9])
def test_the_rounding_of_the_part_outside_is_estimated(distance, units):
    ratios = []
    for seed in range(4):
        case = near(seed, seed > 1, False, distance)
        case = replace(case, X=case.X * units, alpha=case.alpha * units**2)
        local = case.split()._local
        white, F = local.factor.whiten(local.design), case.X[:2]
        error = relative(white @ white.T, case.retrained.leverage(F, F))
        ratios.append(error / outside.rounding(local.factor, local.solution.scale, white))
    assert 1 / THRESHOLD <= max(ratios) <= 3


def test_the_retain_bound_sees_a_mode_that_the_first_one_dwarfs():
    """The gap on the one retained row goes through the intercept, at 1e-24 of the first mode."""
    for seed in range(40):
        case = spectral(np.random.default_rng(seed), 4, 2, 1e9, penalty=1e-24, m=3)
        assert max(bound_ratios(case, case.split()).values()) <= 1


@pytest.mark.parametrize("weight", [1e-40, 1.0, 1e16, 1e40])
def test_the_span_does_not_depend_on_the_size_of_the_weights(weight):
    def limit(step):
        X = [[1.0, 0.3], [2.0, 0.6], [1.0 + 700, 0.3 * (1 + 700) + step]]
        return lv.split(lv.ridge(X, [0, 1, 2], 0, sample_weight=[weight] * 3), [2]).rho_max

    assert limit(0.0) > 0
    assert limit(1e-7) == limit(1.0) == 0


def test_a_row_at_right_angles_to_the_span_has_no_limit():
    for seed in range(20):
        X = np.linalg.qr(np.random.default_rng(seed).normal(size=(4, 4)))[0]
        assert lv.split(lv.ridge(X, np.arange(4), 0, intercept=False), [1, 2, 3]).rho_max == 0


@pytest.mark.parametrize("solver", ["qr", "svd"])
def test_rows_that_are_all_alike_give_coefficients_of_exactly_zero(solver):
    case = hard(2650, "twin rows", "none")
    assert coef_excess(model := case.fit(solver), case.original) <= 1
    assert not model.coef.any()


def test_a_method_sees_true_original_losses_where_a_forget_row_ruins_that_fit():
    case = hard(444, None, "huge row")
    losses = np.square(case.original.residual(*case.part(case.rows)[:2])).sum(axis=1) / 2
    assert relative(case.split()._local.known.original_loss, losses) <= FLOOR


def test_a_far_row_without_a_push_does_not_hide_a_near_one():
    for seed in range(4):
        case = near(seed, True, False, 1e-11)
        case.X[1] += 1.0
        (F, _, _), push = case.part(case.rows), np.array([1.0, 0.0])
        limit = case.split().gap(lv.GradDiff(0.0, push)).rho_max
        assert relative(limit, case.retrained.rho_max(F, push)) <= 1e-9


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("seed", "design", "limit"),
    [
        (447, "conditioned", 0.1),
        (621, "conditioned", 0.1),
        (707, "offsets", 1e-7),
        (594, "offsets", FLOOR),
    ],
)
def test_original_residuals_are_as_good_as_the_retrained_fit_beside_a_huge_row(
    seed, design, limit, weighted
):
    case = hard(seed, design, "huge row")
    case = replace(case, weights=np.linspace(0.5, 2, len(case.X)) if weighted else None)
    exact = case.original.residual(*case.part(case.rows)[:2])
    assert relative(case.split().residual_original, exact) <= limit


def test_the_retain_bound_holds_for_rows_without_weight_outside_the_span():
    case = hard(109413, "twin rows", "zero weights")
    assert 0.999 <= max(bound_ratios(case, case.split()).values()) <= 1
