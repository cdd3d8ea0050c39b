"""Statements 1 to 16 and 18, for every solver.

Errors are measured against exact arithmetic. An identity between computed values is allowed
`unit`: the error that a QR refit makes in the same quantities, or the tolerance of a fast route.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm

import leverage as lv
from leverage.analysis.ridge import GAP_TOLERANCE
from leverage.linalg.solvers import SOLVERS
from tests.ridge.measures import blurred, bound_ratios, coef_excess
from tests.ridge.oracles import (
    EPS,
    THRESHOLD,
    Rational,
    allowed,
    eye,
    fraction,
    relative,
    rounded,
)
from tests.ridge.problems import hard_cases, spectra

NAMES = ("auto", *SOLVERS)
solvers, shares = st.sampled_from(NAMES), st.floats(0.01, 0.99)
plain, weighted = spectra(weighted=False, penalised=True), spectra(weighted=True, penalised=True)


class Setting:
    """A split, with the exact figures to hold it against."""

    def __init__(self, case, solver):
        self.case, self.split, self.n = case, case.split(solver), len(case.X)
        self.F, self.y, self.w = case.part(case.rows)
        self.exact = case.retrained

    def residual(self, fit):
        return fit.residual(self.F, self.y)

    def leverage(self, fit):
        return fit.leverage(self.case.X, self.F)

    @cached_property
    def unit(self):
        """Of e⁻, K_ff and K_rf."""
        errors = (allowed(self.exact, measure) for measure in (self.residual, self.leverage))
        return max(*errors, GAP_TOLERANCE) / THRESHOLD

    @cached_property
    def row_unit(self):
        """Of a step's outputs on rows A, which the rounding of A moves by up to ε |A| |H⁻¹Fᵀ|.

        Refits miss that term by luck where so few rows remain that all their orders are alike.
        """
        steps = rounded(self.exact._solve(self.exact._centred(self.F).transpose()))
        moved = EPS * norm(np.abs(self.case.X) @ np.abs(steps)) / norm(self.leverage(self.exact))
        return max(self.unit, moved)

    def rho(self, share, weights=None):
        limit = self.exact.rho_max(self.F, self.w if weights is None else weights)
        return share * limit

    def gap(self, method):
        """None where the limit is too ill-conditioned to tell that this rho lies below it."""
        try:
            return self.split.gap(method)
        except lv.UnstableError as error:
            limit = error.rho_max
        assert 1 - limit / method.rho <= THRESHOLD * self.unit
        assert THRESHOLD * self.unit >= 0.01
        return None

    def check_gap(self, share, weights=None):
        """Against the stationary point of R − rho F; errors grow as 1 / (1 − share)."""
        both = np.ones(len(self.F)) * (1 if weights is None else weights)
        both = both if self.w is None else both * self.w
        rho = self.rho(share, both)
        if gap := self.gap(lv.GradDiff(rho, weights=weights)):
            exact = self.exact.gap(self.case.X, self.F, self.y, rho, both)
            ours = np.empty_like(exact)
            ours[self.case.rows], ours[self.case.kept] = gap.forget, gap.retain
            e = norm(self.residual(self.exact))
            size = rho * norm(self.leverage(self.exact) * both, 2) * e / (1 - share) ** 2
            for value in (ours, gap.on(self.case.X)):
                assert norm(value - exact) <= THRESHOLD * self.row_unit * size
            assert gap.exact
        return gap


def settings_of(cases):
    return st.builds(Setting, cases, solvers)


@given(plain, solvers)
def test_statement_1_alpha_stays_fixed(case, solver):
    smaller, n, (X, y, _) = case.split(solver).retrained, len(case.X), case.part(case.kept)
    lam = case.alpha / n
    refit = lv.ridge(X, y, lam=n * lam / len(X), intercept=case.intercept, solver=solver)
    assert smaller.alpha == case.alpha
    assert relative(refit.alpha, case.alpha) <= THRESHOLD * EPS
    assert coef_excess(smaller, case.retrained) <= 1
    assert coef_excess(refit, replace(case, alpha=refit.alpha).retrained) <= 1


@given(settings_of(plain), shares, st.floats(0.1, 10))
def test_statement_2_a_trainers_weights(s, share, retain):
    """A trainer's objective is a ridge fit with a negative weight on the forget rows."""
    case, m = s.case, len(s.F)
    forget = s.rho(share) * retain * m / (s.n - m)
    weights = np.ones(s.n)
    weights[case.rows] = -(forget / m) / (retain / (s.n - m))
    trained = Rational(case.X, case.y, case.alpha, case.intercept, weights)
    exact = rounded(trained._residual(s.F, s.y) - s.exact._residual(s.F, s.y))
    if gap := s.gap(lv.GradDiff(lv.trainer_rho(forget, retain, n=s.n, m=m))):
        size = norm(s.residual(s.exact)) * share / (1 - share) ** 2
        assert norm(gap.forget - exact) <= THRESHOLD * s.row_unit * size


@pytest.mark.parametrize("solver", NAMES)
@given(spectra(penalised=True))
def test_statement_3_self_leverage_is_positive_semidefinite(solver, case):
    s = Setting(case, solver)
    K, exact = s.split.K_ff, s.n * s.leverage(s.exact)
    values = np.linalg.eigvalsh(K)
    assert np.array_equal(K, K.T)
    assert values[0] >= -THRESHOLD * EPS * values[-1]
    assert abs(s.split.lambda_max - values[-1]) <= THRESHOLD * EPS * values[-1]
    for ours, rows in ((K, case.rows), (s.split.K_rf, case.kept)):
        assert norm(ours - exact[rows]) <= THRESHOLD * s.unit * norm(exact)
    assert norm(s.split.K(case.X) - exact) <= THRESHOLD * s.row_unit * norm(exact)


def unit_with_original(s):
    return max(s.unit, allowed(s.case.original, s.residual) / THRESHOLD)


@pytest.mark.parametrize("solver", NAMES)
@given(plain)
def test_statement_4_retraining_moves_by_leverage_times_residual(solver, case):
    s = Setting(case, solver)
    K, e = s.split.K(case.X) / s.n, s.split.residual_original
    moved = rounded(s.exact._residual(case.X, case.y) - case.original._residual(case.X, case.y))
    size = norm(s.leverage(s.exact)) * norm(s.residual(case.original))
    assert norm(K @ e - moved) <= THRESHOLD * max(unit_with_original(s), s.row_unit) * size


def check_residuals(s):
    K, before, after = s.split.K_ff / s.n, s.split.residual_original, s.split.residual_retrained
    K = K if s.w is None else K * s.w
    size = (1 + norm(K)) * max(norm(before), norm(s.residual(s.case.original)))
    assert norm(before + K @ before - after) <= THRESHOLD * unit_with_original(s) * size


@pytest.mark.parametrize("solver", NAMES)
@given(plain)
def test_statement_5_the_residual_grows(solver, case):
    s = Setting(case, solver)
    check_residuals(s)
    before, after = norm(s.split.residual_original), norm(s.split.residual_retrained)
    assert before <= after * (1 + THRESHOLD * unit_with_original(s))


@pytest.mark.parametrize("solver", NAMES)
@given(plain)
def test_statement_6_woodbury(solver, case):
    s = Setting(case, solver)
    identity = eye(len(s.F))
    inverse = (identity - case.original._leverage(s.F, s.F)).inv()
    error = norm(s.split.K_ff / s.n - rounded(inverse - identity))
    assert error <= THRESHOLD * s.unit * norm(s.leverage(s.exact))


@given(settings_of(plain), shares)
def test_statement_7_retraining_is_not_stationary(s, share):
    assert not s.split.gap(lv.GradDiff(0.0)).forget.any()
    gap = s.gap(lv.GradDiff(s.rho(share)))
    if gap and s.split.residual_retrained.any():
        assert gap.rms_forget > 0
        assert np.vdot(gap.forget, s.split.residual_retrained) > 0


@given(settings_of(plain), shares)
def test_statement_8_the_step_solves_the_unlearning_system(s, share):
    """The unit vectors and the origin read the step off the gap."""
    rho, d = s.rho(share), s.F.shape[1]
    if gap := s.gap(lv.GradDiff(rho)):
        points = np.vstack([np.zeros(d), np.eye(d)]) * np.abs(s.case.X).max()

        def leverage(fit):
            return fit.leverage(points, s.F)

        unit = max(s.unit, allowed(s.exact, leverage) / THRESHOLD)
        size = rho * norm(leverage(s.exact)) * norm(s.residual(s.exact)) / (1 - share) ** 2
        assert norm(gap.on(points) - s.exact.gap(points, s.F, s.y, rho)) <= THRESHOLD * unit * size


@pytest.mark.parametrize("solver", NAMES)
@given(plain, shares)
def test_statement_9_the_gap(solver, case, share):
    Setting(case, solver).check_gap(share)


@pytest.mark.parametrize("solver", NAMES)
@given(spectra(weighted=False, penalised=True))
def test_statement_10_the_limit(solver, case):
    s = Setting(case, solver)
    limit = s.split.rho_max
    slack = allowed(s.exact, lambda fit: fit.rho_max(s.F))
    if slack < 0.5:
        # I − rho K / n is positive definite exactly if its characteristic polynomial alternates.
        for rho, definite in ((limit * (1 - 2 * slack), True), (limit * (1 + 2 * slack), False)):
            matrix = s.exact._leverage(s.F, s.F) * fraction(rho) - eye(len(s.F))
            assert all(c > 0 for c in matrix.charpoly().coeffs()) == definite
    with pytest.raises(lv.UnstableError) as caught:
        s.split.gap(lv.GradDiff(limit))
    assert caught.value.rho_max == limit


@pytest.mark.parametrize("solver", NAMES)
@given(spectra() | hard_cases(), shares)
def test_statement_11_the_bounds_hold_for_the_exact_gap(solver, case, share):
    assert max(bound_ratios(case, case.split(solver), share).values(), default=0) <= 1


@given(settings_of(plain), shares)
def test_statement_12_modes(s, share):
    split, rho = s.split, share * s.split.rho_max
    modes, gap, e = split.modes(rho), split.gap(lv.GradDiff(rho)), split.residual_retrained
    U, values = modes.vectors, modes.eigenvalues
    assert norm(U.T @ U - np.eye(len(values))) <= THRESHOLD * EPS * len(U)
    assert norm(split.K_ff @ U - U * values) <= THRESHOLD * s.unit * values[0]
    assert norm(U @ modes.coefficients - e) <= THRESHOLD * s.unit * norm(e)
    assert abs(modes.share.sum() - e.any()) <= THRESHOLD * EPS
    pushed = rho / s.n * modes.amplification[:, None] * modes.coefficients
    size = THRESHOLD * s.row_unit * norm(e) / (1 - share) ** 2
    assert norm((U * values) @ pushed - gap.forget) <= size
    assert norm(split.K_rf @ U @ pushed - gap.retain) <= size * (1 + norm(split.K_rf) / values[0])


@given(settings_of(plain))
def test_statement_13_the_forget_gap_never_falls(s):
    sizes = s.split.sweep(np.linspace(0, 0.99, 30) * s.split.rho_max).rms_forget
    assert (np.diff(sizes) >= -THRESHOLD * s.unit * sizes[1:]).all()


@pytest.mark.parametrize("solver", NAMES)
def test_statement_13_the_retain_gap_can_fall(solver):
    model = lv.ridge([[2, -2], [-3, -1], [-1, 2]], [0, -3, -1], lam=1, intercept=False)
    split = lv.split(model, [0, 1], solver=solver)
    assert (np.diff(split.sweep(np.linspace(0, 0.99, 50) * split.rho_max).rms_retain) < 0).any()


@given(settings_of(plain), shares, st.integers(0, 2**32))
def test_statement_14_forget_weights(s, share, seed):
    weights = np.random.default_rng(seed).choice([0.0, 0.01, 1.0, 5.0], len(s.F))
    weights[0] = 2.0
    if gap := s.check_gap(share, weights):
        limit = allowed(s.exact, lambda fit: fit.rho_max(s.F, weights))
        assert relative(gap.rho_max, s.rho(1, weights)) <= max(limit, GAP_TOLERANCE)
        if blurred(s.case, s.split):  # as in statement 11
            return
        exact = s.exact.gap(s.case.X, s.F, s.y, gap.method.rho, weights)
        assert np.sqrt(np.mean(exact[s.case.rows] ** 2)) <= gap.bound_forget
        assert np.sqrt(np.mean(exact[s.case.kept] ** 2)) <= gap.bound_retain


@given(solvers, shares)
def test_statement_15_the_loss_rises_as_the_model_moves_away(solver, rho):
    model = lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False, solver=solver)
    split = lv.split(model, [1], solver=solver)
    sweep = split.sweep([0, 0.25, 0.5, 0.75])
    assert relative(split.rho_max, 1.0) <= THRESHOLD * EPS
    assert relative(sweep.forget_loss, [1 / 2, 8 / 9, 2, 8]) <= THRESHOLD * EPS * 4
    assert relative(sweep.rms_forget, [0, 1 / 3, 1, 3]) <= THRESHOLD * EPS * 4
    theta = split.gap(lv.GradDiff(rho)).model.coef
    assert abs(theta + rho / (1 - rho)) <= THRESHOLD * EPS / (1 - rho) ** 2


@pytest.mark.parametrize("solver", NAMES)
@given(spectra(penalised=True), shares)
def test_statement_16_retained_norms(solver, case, share):
    s = Setting(case, solver)
    whole, rho = s.n * s.leverage(s.exact), s.rho(share)
    for ours, order in ((s.split.K_rf_norm, 2), (s.split.K_rf_frobenius, "fro")):
        assert abs(ours - norm(whole[case.kept], order)) <= THRESHOLD * s.unit * norm(whole)
    if gap := s.gap(lv.GradDiff(rho)):
        error = abs(gap.rms_retain * gap.retain.size**0.5 - norm(gap.retain))
        assert error <= THRESHOLD * s.unit * (norm(gap.retain) + norm(gap.forget))


@pytest.mark.parametrize("solver", NAMES)
@given(weighted, shares)
def test_statement_18_sample_weights(solver, case, share):
    s = Setting(case, solver)
    check_residuals(s)
    s.check_gap(share)


@given(plain, solvers, st.integers(0, 2**32))
def test_statement_18_a_whole_weight_repeats_a_row(case, solver, seed):
    counts = np.random.default_rng(seed).integers(0, 4, len(case.X))
    counts[case.kept[0]] = 1
    smaller = replace(case, weights=counts).fit(solver).forget(case.rows, solver=solver)
    assert coef_excess(smaller, case.exact(case.kept.repeat(counts[case.kept]))) <= 1
