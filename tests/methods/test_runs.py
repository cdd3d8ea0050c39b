"""Runs really optimise, and land where the forecast says."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from tests.methods.problems import case, cases

FIGURES = ("forget_loss", "rms_forget", "rms_retain", "gradient")
METHODS = {
    "graddiff": lambda rho: lv.GradDiff(rho),
    "weighted": lambda rho: lv.GradDiff(rho, np.linspace(0, 1, 5)),
    "npo": lambda rho: lv.NPO(rho, 0.5),
    "frozen": lambda rho: lv.NPO(rho, 0.5, frozen=True),
    "simnpo": lambda rho: lv.SimNPO(rho, 1.0, 0.5),
    "projected": lambda rho: lv.Projected(rho, 0.5),
    "newton": lambda rho: lv.Newton(),
}


@given(cases(), st.sampled_from([0, 0.5, 1, 1.5]), st.floats(0.1, 1.9), st.booleans())
def test_statement_17_a_run_in_closed_form(c, share, rate, from_original):
    method, start = (
        lv.GradDiff(share * c.split.rho_max),
        c.original if from_original else c.retrained,
    )
    lr = rate * c.n / np.linalg.norm(c.H, 2)
    thetas = [start]
    for _ in range(12):
        thetas.append(thetas[-1] - lr / c.n * c.gradient(thetas[-1], method.rho, np.ones(c.m)))
    gaps = c.A @ (np.array(thetas) - c.retrained)
    size, options = (
        np.abs(c.A @ thetas).max(),
        {"start": "original" if from_original else "retrained"},
    )
    for run in (
        c.split.forecast_run(method, 12, lr, **options),
        c.split.run(method, 12, lr, **options),
    ):
        c.assert_close(c.theta(run.model), thetas[-1], gain=12)
        c.assert_close(run.rms_forget, np.square(gaps[:, c.f]).mean(axis=(1, 2)) ** 0.5, 12, size)
        c.assert_close(run.rms_retain, np.square(gaps[:, c.r]).mean(axis=(1, 2)) ** 0.5, 12, size)
        losses = [c.losses(theta).mean() for theta in thetas]
        c.assert_close(run.forget_loss, losses, 12, (size + np.abs(c.y).max()) ** 2)
        distances = np.linalg.norm(gaps, axis=(1, 2))
        c.assert_close(distances[run.best_step], distances.min(), 12, size * c.n)
        c.assert_close(c.theta(run.best_model), thetas[run.best_step], gain=12)


def test_the_closed_form_needs_no_iteration():
    c = case(0)
    method = lv.GradDiff(c.split.rho_max / 2)
    run = c.split.forecast_run(method, 10**12, every=10**11)
    assert (run.status, run.kind, len(run.steps)) == ("converged", "exact", 11)
    c.assert_close(run.model.coef, c.split.gap(method).model.coef)


@pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("shape", [{"c": 2, "weighted": True}, {"n": 12, "d": 30, "alpha": 30.0}])
def test_a_converged_run_lands_on_the_forecast(make, shape):
    c = case(1, **shape)
    method = make(c.split.rho_max / 3)
    run, gap = c.split.run(method, steps=2000, every=500), c.split.gap(method)
    assert run.status == "converged"
    c.assert_close(c.theta(run.model), c.theta(gap.model))
    c.assert_close(run.rms_retain[-1], gap.rms_retain, size=1)
    c.assert_close(run.forget_loss[-1], gap.forget_loss)


def test_adam_takes_the_steps_of_pytorch():
    c, method = case(2, c=2), lv.NPO(0.3, 0.5)
    theta = torch.tensor(c.original, requires_grad=True)
    optimiser = torch.optim.Adam([theta], lr=0.01)
    for _ in range(30):
        now = theta.detach().numpy()
        theta.grad = torch.tensor(c.gradient(now, 0.3, c.weights(method, now)) / c.n)
        optimiser.step()
    run = c.split.run(method, 30, 0.01, optimiser="adam")
    c.assert_close(c.theta(run.model), theta.detach().numpy(), gain=30)


def test_batches_give_an_unbiased_gradient():
    c, method = case(3, weighted=True), lv.GradDiff(0.5, np.arange(5.0))
    full = c.theta(c.split.run(method, 1, 0.1).model)
    drawn = [c.theta(c.split.run(method, 1, 0.1, batch_size=2, rng=s).model) for s in range(400)]
    assert (np.abs(np.mean(drawn, axis=0) - full) < 5 * np.std(drawn, axis=0) / 400**0.5).all()
    assert np.array_equal(c.theta(c.split.run(method, 1, 0.1, batch_size=2, rng=0).model), drawn[0])
    c.assert_close(c.theta(c.split.run(method, 1, 0.1, batch_size=99).model), full)


@pytest.mark.parametrize("how", ["run", "forecast_run"])
@pytest.mark.parametrize(("share", "lr", "every"), [(5, 0.1, 1), (0.5, 50, 1), (0.5, 1e200, 100)])
def test_a_diverging_run_stops(how, share, lr, every):
    split = case(4).split
    run = getattr(split, how)(lv.GradDiff(share * split.rho_max), 5000, lr, every=every)
    assert run.diverged
    assert run.steps[-1] < 5000
    assert all(np.isfinite(getattr(run, name)).all() for name in FIGURES)
    assert np.isfinite(run.model.coef).all()
    assert "diverged" in repr(run)


def test_a_run_has_diverged_before_its_weights_overflow():
    class Eager(lv.Reweighting):
        def weight(self, loss, rows):
            return np.where(loss < 1e30, 1.0, np.inf)

    run = case(4).split.run(Eager(1.0), 200, 50)
    assert run.diverged
    assert np.isfinite(run.forget_loss).all()


@pytest.mark.parametrize("every", [1, 50])
def test_weights_that_fail_in_a_sound_run_raise(every):
    c = case(4)
    start = c.losses(c.original).sum()

    class Brittle(lv.Reweighting):
        def weight(self, loss, rows):
            return np.full(len(loss), 1.0 if loss.sum() < 1.01 * start else -1.0)

    method = Brittle(c.split.rho_max / 2)
    assert c.split.run(method, 1, 1e-6).status == "unfinished"
    with pytest.raises(ValueError, match=r"Brittle\.weight"):
        c.split.run(method, 200, every=every)


@pytest.mark.parametrize("name", ["weighted", "npo", "projected"])
@pytest.mark.parametrize("shape", [{"c": 2, "weighted": True}, {"n": 12, "d": 30, "alpha": 30.0}])
def test_a_trace_is_that_of_passes_over_the_rows(name, shape):
    c = case(1, **shape)
    method = METHODS[name](c.split.rho_max / 3)
    run, plain = c.split.run(method, 300), c.split.run(method, 300, batch_size=c.n, every=60)
    for figure in FIGURES:
        wanted = getattr(plain, figure)
        c.assert_close(getattr(run, figure)[::60], wanted, size=wanted.max())
    assert run.best_step == np.argmin(c.m * run.rms_forget**2 + (c.n - c.m) * run.rms_retain**2)


def test_an_unstable_run_still_has_a_best_step():
    split = case(5).split
    run = split.run(lv.GradDiff(1.5 * split.rho_max), 200, 0.005)
    assert 0 < run.best_step < 200
    assert run.forget_loss[-1] > run.forget_loss[run.best_step] > run.forget_loss[0]


@pytest.mark.parametrize(
    "options",
    [
        {"steps": -1},
        {"steps": 2.5},
        {"lr": 0},
        {"optimiser": "sgd"},
        {"batch_size": 0},
        {"start": 1},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        case(0).split.run(lv.GradDiff(0.1), **options)
