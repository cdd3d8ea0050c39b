"""Forecasts on networks: both routes, their evidence, and every way in which they refuse."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import leverage as lv
from leverage.analysis import approximate
from leverage.analysis.dense import Dense
from leverage.analysis.matrix_free import MatrixFree
from leverage.linalg import krylov
from leverage.linalg.arrays import EPS
from leverage.linalg.factors import LowRank
from leverage.models import linearised, mlp
from leverage.models.training import STATIONARY
from tests.network.cases import FORGET, THRESHOLD, Formulas, data, ratio, route, trained

METHODS = [
    lv.GradDiff(0.05),
    lv.GradDiff(0.05, weights=[2.0, 0.0, 0.5]),
    lv.NPO(0.05, beta=2.0),
    lv.NPO(0.05, beta=2.0, frozen=True),
    lv.SimNPO(0.05),
    lv.Projected(0.05, energy=0.6),
    lv.Newton(),
    lv.Newton(retain_free=True),
]


@pytest.fixture(params=[True, False], ids=["dense", "products"])
def unit(request):
    with route(request.param) as expected:
        yield expected


@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.parametrize("kind", ["ggn", "hessian"])
@pytest.mark.parametrize("classify", [False, True])
def test_dense_and_matrix_free_agree(method, kind, classify):
    gaps, new = [], data(9)[0]
    for dense in (True, False):
        with route(dense):
            split = lv.split(trained(0, classify), FORGET, curvature=kind, damping=0.01)
            gaps.append(split.gap(method))
        assert isinstance(split._local, Dense if dense else MatrixFree)
    unit = krylov.TOLERANCE * Formulas(split).condition ** 0.5
    assert ratio(gaps[1].forget, gaps[0].forget, unit) < THRESHOLD
    assert ratio(gaps[1].retain, gaps[0].retain, unit) < THRESHOLD
    assert ratio(gaps[1].on(new), gaps[0].on(new), unit) < THRESHOLD
    assert ratio(1 / gaps[1].rho_max, 1 / gaps[0].rho_max, unit) < THRESHOLD
    assert not gaps[1].exact


class Inverted(lv.Reweighting):
    """The forget term −log ℓ, whose curvature is nowhere positive for one output."""

    def weight(self, loss, rows):
        return 1 / loss


@pytest.mark.parametrize("method", [*METHODS[:6], Inverted(1e-3)], ids=repr)
def test_products_agree_without_a_preconditioner_or_a_limit(method, monkeypatch):
    model = lv.mlp(*data(classify=False, c=1), hidden=(), lam=0.02)
    wanted = lv.split(model, FORGET).gap(method)
    monkeypatch.setattr(linearised.Linearised, "preconditioner", lambda *_: None)
    with route(dense=False) as unit:
        found = lv.split(model, FORGET).gap(method)
    assert ratio(found.retain, wanted.retain, unit) < THRESHOLD


def test_few_rows_are_solved_in_output_space():
    split = lv.split(lv.mlp(*data(n=8, d=40), hidden=(30,), lam=0.05, steps=20), [0, 1])
    at = Formulas(split)
    gap = split.gap(lv.GradDiff(at.rho_max / 2))
    assert isinstance(split._local.h.factor, LowRank)
    assert ratio(gap.forget, at.f.J @ at.step(at.rho_max / 2), EPS * at.condition) < THRESHOLD


def test_the_identity_gives_plain_inner_products():
    split = lv.split(trained(), FORGET, curvature="identity")
    at = Formulas(split)
    assert ratio(split.K_rf, at.r.J @ at.f.J.T, EPS) < THRESHOLD


@pytest.mark.parametrize("method", [m for m in METHODS if getattr(m, "frozen", True)
                                    or isinstance(m, lv.GradDiff)], ids=repr)  # fmt: skip
def test_a_linear_network_equals_ridge(method, unit):
    X, y = data(classify=False)
    options = {"alpha": 2.0, "sample_weight": np.linspace(0.5, 2, 40)}
    ridge = lv.split(lv.ridge(np.c_[X, np.ones(40)], y, intercept=False, **options), FORGET)
    network = lv.split(lv.mlp(X, y, hidden=(), **options), FORGET)
    if isinstance(method, lv.Projected):  # each of ridge's directions counts once for each output
        method = replace(method, energy=0.0)
    ours, exact = network.gap(method), ridge.gap(method)
    unit += STATIONARY * 100
    assert ratio(network.rho_max, ridge.rho_max, unit) < THRESHOLD
    assert np.abs(ours.retain - exact.retain).max() / unit < THRESHOLD
    assert np.abs(ours.forget - exact.forget).max() / unit < THRESHOLD


@pytest.mark.parametrize("method", [lv.GradDiff(), lv.NPO(), lv.Projected()], ids=repr)
def test_a_sweep_equals_its_gaps(method, unit):
    split = lv.split(trained(), FORGET)
    limit = split.gap(replace(method, rho=0.01)).rho_max
    sweep = split.sweep(limit * np.array([0.9, 0, 2, *np.linspace(0.1, 0.8, 17)]), method)
    assert sweep.stable.tolist() == [True, True, False] + [True] * 17
    for index in (0, 3, 11):
        gap = split.gap(replace(method, rho=sweep.rhos[index]))
        assert ratio(sweep.rms_retain[index], gap.rms_retain, 100 * unit) < THRESHOLD


def test_kernels_and_their_norms(unit):
    split = lv.split(trained(), range(10))
    at = Formulas(split)
    unit *= at.condition
    assert ratio(split.K_ff, at.K(at.f), unit) < THRESHOLD
    assert ratio(split.K_rf, at.K(at.r), unit) < THRESHOLD
    assert ratio(split.K(data()[0][10:]), at.K(at.r), unit) < THRESHOLD
    for estimate, true in (
        (split.lambda_max, np.linalg.norm(at.K(at.f), 2)),
        (split.K_rf_norm, np.linalg.norm(at.K(at.r), 2)),
    ):
        assert abs(estimate - true) <= estimate.error + THRESHOLD * EPS * at.condition * true
        assert estimate.error < 0.01 * true


def test_the_frobenius_error_bar_is_about_two_standard_errors():
    misses = []
    for seed in range(12):
        with route(dense=False):
            estimate = lv.split(trained(seed), range(10)).K_rf_frobenius
        misses.append(
            (estimate - lv.split(trained(seed), range(10)).K_rf_frobenius) / estimate.error
        )
    assert 0.25 < np.sqrt(np.mean(np.square(misses))) < 1


def test_lanczos_finds_the_directions_that_projection_fixes(monkeypatch):
    model = trained(0, True, (8,))
    wanted = lv.split(model, FORGET).gap(lv.Projected(0.05))
    monkeypatch.setattr(approximate, "DENSE", 0)
    found = lv.split(model, FORGET).gap(lv.Projected(0.05))
    assert ratio(found.retain, wanted.retain, 1e-4) < THRESHOLD


@pytest.mark.parametrize("method", METHODS[:6], ids=repr)
def test_a_run_ends_at_the_checked_point_and_the_errors_are_told_apart(method):
    # The run must start in the reference's basin, so train the original from there.
    model = trained().forget(FORGET)._trained(trained()._rows)
    exact, rough = (lv.split(model, FORGET, curvature=kind) for kind in ("hessian", "ggn"))
    run = exact.run(method, steps=2500, lr=1.0, every=2500)
    good, poor = exact.check(method, run=run), rough.check(method, run=rough.run(method, steps=1))
    assert good.optimiser_error < 1e-3 < poor.optimiser_error
    assert good.linearisation_error == pytest.approx(
        poor.linearisation_error, abs=1e-6
    )  # its solve
    assert good.curvature_error < poor.curvature_error
    assert good.correlation_retain == pytest.approx(
        np.corrcoef(good.gap.retain.ravel(), good.retain.ravel())[0, 1]
    )
    assert "linearisation" in repr(good)
    assert exact.reference in repr(good)


def test_a_check_answers_where_only_the_exact_hessian_forecast_is_unstable():
    split = lv.split(trained(0, False), range(3))
    check = split.check(lv.GradDiff(0.99 * split.rho_max))
    assert np.isfinite(check.error_retain)
    assert np.isnan([check.linearisation_error, check.curvature_error]).all()


def test_a_check_refuses_what_it_cannot_follow():
    split = lv.split(trained(), FORGET)
    with pytest.raises(TypeError, match="no stationary point"):
        split.check(lv.Newton())
    with pytest.raises(ValueError, match="run must come from"):
        split.check(lv.GradDiff(0.01), run=split.run(lv.GradDiff(0.02), steps=1))
    split = lv.split(trained(), FORGET, curvature="identity")
    with pytest.raises(lv.UnstableError, match="before the forecast does"):
        split.check(lv.GradDiff(0.99 * split.rho_max))
    split = lv.split(lv.mlp(*data(), hidden=(8,), activation="relu", lam=1e-3), FORGET)
    with pytest.raises(lv.UnstableError, match="kinks"):
        split.check(lv.GradDiff(split.rho_max / 10))


def test_evidence(unit):
    X, split = data()[0], lv.split(trained(), FORGET, damping=0.001)
    gap = split.gap(lv.GradDiff(split.rho_max / 4))
    evidence, linear = gap.evidence, gap.on(X)
    real = gap.model.outputs(X) - split.retrained.outputs(X)
    assert evidence.linearisation_error == pytest.approx(ratio(real, linear, 1))
    assert evidence.rho_ratio == pytest.approx(0.25)
    assert evidence.solver_residual <= 4 * unit
    assert evidence.gradient_share < 1e-8
    assert (evidence.curvature, evidence.damping) == ("ggn", 0.001)
    assert str(evidence) in repr(gap)
    assert evidence.reference == split.sweep([0.01]).reference == split.reference


def test_a_doubtful_forecast_says_so_when_printed():
    model = trained()
    split, unfinished = (lv.split(model, FORGET, retrained=given) for given in (None, model))
    assert not split.gap(lv.GradDiff(split.rho_max / 100)).evidence.doubts
    assert "too long to linearise" in repr(split.gap(lv.GradDiff(0.99 * split.rho_max)))
    assert "far from stationary" in repr(unfinished.gap(lv.GradDiff(split.rho_max / 100)))


@pytest.mark.parametrize("below", [0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-6])
def test_the_sliver_under_an_estimated_limit_is_unstable(below):
    true = lv.split(trained(), FORGET).rho_max
    with route(dense=False):
        split = lv.split(trained(), FORGET)
    rho = split.rho_max * (1 - below)
    with pytest.raises(lv.UnstableError, match="stable only below") as caught:
        split.gap(lv.GradDiff(rho))
    assert caught.value.rho_max <= rho
    assert caught.value.rho_max == pytest.approx(true, rel=2 * krylov.MARGIN)
    assert split.sweep([true / 2, true * (1 - 2e-5), rho]).stable.tolist() == [True, True, False]


def test_a_missed_eigenvalue_is_found_by_the_solve():
    values = np.linspace(1, 2, 20)
    wrong = krylov.Top(1.0, 0.0, np.eye(20)[0])
    steps, _, limit = krylov.below_limit(
        np.asarray, values.__mul__, np.array([0.25, 0.75]), 0 * values, values, None, wrong
    )
    assert limit == pytest.approx(0.5, rel=2 * krylov.MARGIN)
    assert ratio(steps, values / (4 - values), krylov.TOLERANCE) < THRESHOLD


def test_negative_curvature_raises_and_damping_cures_it(unit):
    model = lv.mlp(*data(), hidden=(6,), lam=1e-4, steps=0)
    with pytest.raises(lv.UnstableError, match=r"negative or zero curvature.*damping="):
        lv.split(model, FORGET, curvature="hessian").gap(lv.GradDiff(1e-3))
    assert lv.split(model, FORGET, curvature="hessian", damping=5).rho_max > 0


def test_a_solve_that_does_not_converge_raises(monkeypatch):
    with route(dense=False):
        split = lv.split(trained(), FORGET)
    rho = split.rho_max / 2
    monkeypatch.setattr(krylov, "ITERATIONS", 2)
    with pytest.raises(lv.PrecisionError, match=r"did not converge.*damping="):
        split.gap(lv.GradDiff(rho))


def test_a_singular_curvature_is_refused():
    with pytest.raises(lv.PrecisionError, match="Without a penalty"):
        lv.split(lv.mlp(*data(), hidden=(200,), alpha=0, steps=0), FORGET)


def test_the_reference_is_the_one_passed_in_and_must_match():
    X, y = (np.delete(part, FORGET, axis=0) for part in data())
    model = trained()
    own = lv.mlp(X, y, (3,), alpha=model.alpha, rng=5)
    assert lv.split(model, FORGET, retrained=own).retrained is own
    for other, message in (
        (lv.mlp(X, y, (3,), lam=0.02), r"alpha ≈ 0\.74.*lam = 0\.0216216"),
        (lv.mlp(X, y, (3,), "relu", alpha=model.alpha, steps=0), "3-3-3 relu"),
        (lv.mlp(X, y + 1, (3,), alpha=model.alpha, steps=0), "classes"),
        (lv.ridge(X, y), "layers"),
    ):
        with pytest.raises(ValueError, match=message):
            lv.split(model, FORGET, retrained=other)


def test_a_gradient_that_lies_along_few_parameters_by_chance_shows_no_penalty():
    X, y = data(classify=False, d=1, c=1)
    model, rng = lv.mlp(X, y, hidden=(), lam=0.01), np.random.default_rng(0)
    for theta in rng.normal(0, 0.3, (200, 2)):
        given = model._moved(theta, model._rows, "shaken")
        assert lv.split(model, FORGET, retrained=given).retrained is given


def test_rows_in_many_batches_give_the_same_gap(monkeypatch):
    def gap():
        with route(dense=False):
            return lv.split(trained(), range(12), curvature="hessian").gap(lv.NPO(0.01, 2.0))

    whole = gap()
    for module in (mlp, linearised):
        monkeypatch.setattr(module, "BATCH", 30 if module is linearised else 250)
    assert ratio(gap().retain, whole.retain, 10 * krylov.TOLERANCE) < THRESHOLD


def test_memory_is_a_small_multiple_of_the_parameters_and_a_batch():
    X, y = data(n=400, d=300)
    model = lv.mlp(X, y, hidden=(100,), lam=0.5, steps=0)
    tracemalloc.start()
    split = lv.split(model, range(100))
    split.gap(lv.GradDiff(split.rho_max / 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * model._theta.nbytes + 4 * X.nbytes
