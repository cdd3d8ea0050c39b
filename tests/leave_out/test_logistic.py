"""One Newton step against autodiff, and the chosen refits against `forget`."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import leverage as lv
from tests.leave_out.standard import assert_same
from tests.logistic.problems import documents
from tests.ridge.oracles import EPS, THRESHOLD

PROMISE = 1e-8
"""How near its minimiser a logistic fit is."""


def problem(seed, n=40, d=3, classes=2):
    rng = np.random.default_rng(seed)
    X = rng.normal(1, 1, (n, d))
    y = (X @ rng.standard_normal((d, classes)) + 2 * rng.gumbel(size=(n, classes))).argmax(axis=1)
    y[: 3 * classes] = np.arange(3 * classes) // 3
    return X, y, rng.uniform(0.2, 3, n)


def newton_step(model, X, y, w, kept):
    """For the kept rows: minus the step (c, p), the inverse Hessian and the gradient."""
    start = torch.tensor(np.column_stack([model.intercept, model.coef]))
    X, y, w = (torch.tensor(a[kept]) for a in (X, y, w))

    def objective(flat):
        theta = flat.reshape(start.shape)
        z = theta[:, 0] + X @ theta[:, 1:].T
        z = torch.cat([0 * z, z], dim=1) if len(theta) == 1 else z
        losses = torch.nn.functional.cross_entropy(z, y, reduction="none")
        return w @ losses + model.alpha * theta[:, 1:].square().sum() / 2

    gradient = torch.autograd.functional.jacobian(objective, start.ravel()).numpy()
    hessian = torch.autograd.functional.hessian(objective, start.ravel()).numpy()
    inverse = np.linalg.pinv(hessian, 1e-12)  # softmax ignores a common shift of the intercepts
    return (inverse @ gradient).reshape(start.shape), inverse, gradient


@given(st.integers(0, 2**32), st.integers(2, 4), st.sampled_from([None, 3, 20]))
def test_statement_23_one_step_for_every_group(seed, classes, count):
    X, y, w = problem(seed, classes=classes)
    model = lv.logistic(X, y, 0.5, sample_weight=w)
    labels = np.arange(40) % (count or 40)
    out, kept = lv.leave_out(model, count and labels), labels != 1
    step, inverse, _ = newton_step(model, X, y, w, kept)
    # Ours takes the full model to be stationary; the step on all its rows says how far it is not.
    leftover = np.linalg.norm(newton_step(model, X, y, w, slice(None))[2])
    size = EPS * w.sum() * np.square(X).max() * (1 + np.abs(step).max())
    allowed = THRESHOLD * np.linalg.norm(inverse, 2) * (leftover + size)
    assert_allclose(
        np.column_stack([out.intercept_change[1], out.coef_change[1]]), step, 0, allowed
    )
    logits = (model.intercept - step[:, 0]) + X[~kept] @ (model.coef - step[:, 1:]).T
    assert_allclose(out.outputs[~kept].reshape(logits.shape), logits, 0, allowed)
    assert not out.exact
    assert "approximate" in repr(out)


@pytest.mark.parametrize("classes", [2, 3])
def test_chosen_rows_are_exact(classes):
    X, y, w = problem(0, classes=classes)
    model = lv.logistic(X, y, sample_weight=w).forget([20])
    out, every = lv.leave_out(model, exact=[4, 30]), lv.leave_out(model, exact=True)
    assert out.ids[out.is_exact].tolist() == [4, 30]
    assert every.exact
    for row, place in [(4, 4), (30, 29)]:
        refit = lv.logistic(
            *(np.delete(a, [20, row], 0) for a in (X, y)), sample_weight=np.delete(w, [20, row])
        )
        reach = 1 + np.abs(X[row]).sum()
        assert_allclose(out.coef_change[place], model.coef - refit.coef, 0, 2 * PROMISE)
        assert_allclose(out.outputs[place], refit.outputs(X)[row], 0, 2 * PROMISE * reach)
        assert out.cooks_distance[place] == every.cooks_distance[place]
    grouped = lv.leave_out(model, ["ab"[k % 2] for k in range(40)], exact="b")
    assert grouped.is_exact.tolist() == [False, True]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_error_of_a_step_is_of_second_order(classes):
    """Ten times the rows leave about a tenth of the error, relative to the change itself."""
    errors = []
    for n in (100, 1000):
        model = lv.logistic(*problem(0, n, classes=classes)[:2])
        step, refit = lv.leave_out(model), lv.leave_out(model, exact=range(12))
        pairs = [
            (getattr(step, k)[:12], getattr(refit, k)[:12]) for k in ("coef_change", "dfbetas")
        ]
        errors.append(max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs))
    assert errors[1] < errors[0] / 3


def test_statistics_of_two_classes():
    X, y, w = problem(0)
    model = lv.logistic(X, y, sample_weight=w)
    out, p = lv.leave_out(model), 1 / (1 + np.exp(-model.outputs(X)))
    design, inverse = np.insert(X, 0, 1, axis=1), newton_step(model, X, y, w, slice(None))[1]
    hat = w * p * (1 - p) * np.einsum("ij,jk,ik->i", design, inverse, design)
    pearson, deviance = w * (y - p) ** 2 / (p * (1 - p)), -2 * w * np.log(np.abs(1 - y - p))
    change = design @ inverse * (w * (y - p) / (1 - hat))[:, None]
    assert_allclose(out.hat, hat, 1e-9)
    assert_allclose(out.cooks_distance, pearson * hat / (1 - hat) ** 2 / hat.sum(), 1e-9)
    assert_allclose(out.dfbetas, change / np.sqrt(inverse.diagonal()), 1e-9)
    size = np.sqrt(deviance + pearson * hat / (1 - hat))
    assert_allclose(out.studentized, np.sign(y - p) * size, 1e-9)
    with pytest.raises(ValueError, match="defined for ridge"):
        _ = out.covratio


def test_a_group_that_holds_a_whole_class():
    X, y, _ = problem(0, classes=3)
    labels = np.where(y == 2, 0, 1 + np.arange(40) % 4)
    out = lv.leave_out(lv.logistic(X, y), labels)
    assert np.isnan(out.cooks_distance).tolist() == [True, False, False, False, False]
    assert np.array_equal(np.isnan(out.outputs).any(axis=1), y == 2)
    held = lv.leave_out(lv.logistic(X, y, intercept="penalised"), labels)
    assert np.isfinite(held.outputs).all()


def test_a_far_origin_and_groups_larger_than_a_block(monkeypatch):
    X, y, _ = problem(0, classes=3)
    X, labels = np.round(64 * X) / 64, np.arange(40) % 2
    near = lv.leave_out(lv.logistic(X, y), labels).outputs
    monkeypatch.setattr("leverage.analysis.held_out.newton.BLOCK", 16)
    assert_allclose(lv.leave_out(lv.logistic(X + 2**16, y), labels).outputs, near, 0, 1e-7)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(
    ("classes", "intercept"), [(2, True), (2, False), (3, "penalised"), (3, True)]
)
def test_wide_x_takes_the_same_steps_in_the_span_of_its_rows(
    classes, intercept, size, form, monkeypatch
):
    rng = np.random.default_rng(0)
    X, y = rng.random((25, 60)) * (rng.random((25, 60)) < 0.2), np.arange(25) % classes
    X[3], X[5] = X[4] + X[6], 0
    weights, labels = np.arange(25) % 4, size and np.arange(25) // size
    model = lv.logistic(form(X), y, 0.1, intercept=intercept, sample_weight=weights).forget([9])
    ours, truth = (lv.leave_out(model, labels, exact=[1]) for _ in range(2))
    assert ours._route.span.z.shape == (24, 22)
    monkeypatch.setattr("leverage.analysis.held_out.span.Span.of", lambda *_: None)
    assert_same(ours, truth, rtol=1e-6)
    direction = rng.standard_normal(model._theta.shape)
    along = np.einsum("gcp,pc->g", truth._changes, direction)
    assert_allclose(ours._route.along(direction), along, atol=1e-7)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_flip_set_among_far_more_words_than_a_hessian_could_hold(classes, monkeypatch):
    monkeypatch.setattr("leverage.analysis.held_out.search.WORK", 0)
    X, y = documents(61, 25_000, classes, words=100)
    model, row = lv.logistic(X[:60, :-1], y[:60]), X[[60], :-1]
    flip = lv.flip_set(model, at=row)
    assert flip.found
    assert model.forget(flip.ids).predict(row) != model.predict(row)
