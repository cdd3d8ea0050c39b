"""Each guard by each way in to it. Where one is missing, a later one gives the wrong remedy."""

import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.neural_network import MLPClassifier

import leverage as lv
from leverage.analysis import approximate
from leverage.linalg import arrays

X = np.random.default_rng(0).normal(size=(12, 3))
Y, LABELS, WIDE = X[:, 0] + X[:, 1] ** 2, np.arange(12) % 3, np.cos(np.outer(X[:, 0], range(20)))
FRAME, SHUFFLED = pd.DataFrame(X), pd.Series(np.ones(12), np.arange(12)[::-1])


def loaded(model):
    with TemporaryDirectory() as folder:
        model.save(file := Path(folder, "model.npz"))
        return lv.load(file)


@cache
def models():
    network = MLPClassifier((2,), "tanh", solver="lbfgs", alpha=1.0, tol=0.1, random_state=0)
    return {
        "ridge": lv.ridge(X, Y),
        "logistic": lv.logistic(X, LABELS),
        "mlp": lv.mlp(X, Y, (2,), lam=0.1, steps=3),
        "ridge classifier": lv.from_sklearn(RidgeClassifier().fit(X, LABELS), X, LABELS),
        "free biases": lv.from_sklearn(network.fit(X, LABELS), X, LABELS),
    }


def split(kind="ridge"):
    return lv.split(models()[kind], [0, 1])


class Own(lv.Reweighting):
    def __init__(self, rho, count=2):
        vars(self).update(rho=rho, count=count)

    def weight(self, loss, rows):
        return np.ones(self.count)


BAD = {
    "beta must": lambda: lv.SimNPO(1, beta=0),
    "frozen must": lambda: lv.NPO(frozen="yes"),
    "retain_free must": lambda: lv.Newton("yes"),
    "rho must": lambda: lv.Projected(-1),
    "got -2": lambda: split().gap(Own(-2)),
    "got -3": lambda: split().modes(-3),
    "weights[1] is -1": lambda: lv.GradDiff(weights={0: 1, 1: -1}),
    "Own.weight(...) has shape (3,)": lambda: split().gap(Own(0.1, 3)),
    "n must": lambda: lv.trainer_rho(1, 1, n=5, m=5),
    "m must": lambda: lv.trainer_rho(1, 1, n=5, m=0),
    "forget_weight must": lambda: lv.trainer_rho(-1, 1, n=5, m=1),
    "retain_weight must": lambda: lv.trainer_rho(1, 0, n=5, m=1),
    "solver must": lambda: models()["ridge"].forget([0], solver="lu"),
    "optimiser must": lambda: split().run(lv.GradDiff(), optimiser="sgd"),
    "start must": lambda: split().run(lv.GradDiff(), start="zero"),
    "steps must": lambda: split().run(lv.GradDiff(), -1),
    "every must": lambda: split().run(lv.GradDiff(), every=0),
    "lr must": lambda: split().run(lv.GradDiff(), lr=0),
    "batch_size must": lambda: split().run(lv.GradDiff(), batch_size=0),
    "does not hold floats": lambda: lv.mlp(X, np.c_[LABELS, LABELS]),
    "retrained was trained with alpha ≈ 5": lambda: lv.split(
        models()["mlp"], [0], retrained=lv.mlp(X[1:], Y[1:], (2,), alpha=5, steps=0)
    ),
    "gives weight to class 0": lambda: lv.split(
        models()["logistic"], LABELS == 0, retrained=models()["logistic"]
    ),
    "A logistic deletion reads": lambda: loaded(models()["logistic"]).forget([0]),
    "more features than rows": lambda: loaded(lv.ridge(WIDE, Y)).forget([0], X=WIDE[:1], y=Y[:1]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_call_is_told_its_fault(message):
    with pytest.raises((TypeError, ValueError, lv.PrecisionError), match=re.escape(message)):
        BAD[message]()


def test_fixed_weights_of_another_length_are_named_as_the_caller_knows_them():
    with pytest.raises(ValueError, match=r"^weights has shape"):
        split().gap(lv.GradDiff(0.1, [1, 1, 1]))


@pytest.mark.parametrize("name", ["y", "sample_weight"])
@pytest.mark.parametrize("way", ["ridge", "logistic", "mlp", "attach", "forget"])
def test_labels_in_another_order_than_the_rows_are_refused(way, name):
    given = {"X": FRAME, "y": LABELS} | {name: SHUFFLED}
    ways = {
        "attach": lambda **given: loaded(models()["ridge"]).attach(**given),
        "forget": lambda **given: models()["ridge"].forget([0], **given),
    }
    with pytest.raises(ValueError, match=f"{name}.*index|index.*{name}"):
        (ways.get(way) or getattr(lv, way))(**given)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "mlp", "ridge classifier", "free biases"])
def test_an_unlearned_model_cannot_go_on(kind):
    model = split(kind).run(lv.GradDiff(0.01), 1).model
    whole = model.ids[LABELS[model.ids] == 2]  # to drop a class takes another way
    calls = [lambda: model.forget([5]), lambda: model.forget(whole), lambda: lv.split(model, [5])]
    if kind in ("ridge", "logistic"):
        calls += [lambda: lv.leave_out(model), lambda: lv.flip_set(model, 0)]
    for call in calls:
        with pytest.raises(ValueError, match="does not minimise the loss"):
            call()


@pytest.mark.parametrize("name", ["K_ff", "K_rf", "lambda_max", "K_rf_norm", "K_rf_frobenius"])
def test_no_figure_of_a_leverage_that_does_not_exist_is_given(name):
    unbounded = lv.split(lv.ridge(np.c_[X, np.arange(12) == 0], Y, 0), [0])
    for call in (lambda: getattr(unbounded, name), unbounded.modes):
        with pytest.raises(lv.UnstableError, match="K does not exist"):
            call()


LARGE = {
    "The forget rows": lambda _: split(),
    "The Hessian of NPO": lambda held: held.ridge.gap(lv.NPO(0.1)),
    "The steps of this sweep": lambda held: held.ridge.sweep([0.1]),
    "K(X)": lambda held: held.ridge.K(X),
    "The fixed directions": lambda held: held.network.gap(lv.Projected(0.01)),
    "The coefficient changes": lambda held: held.out.coef_change,
    "The jackknife covariance": lambda held: held.out.jackknife_covariance,
    "The Hessian would": lambda _: lv.leave_out(models()["logistic"]).outputs,
    "The kernel of the rows": lambda held: lv.leave_out(held.wide).outputs,
    "The training history": lambda _: lv.mlp(X, Y),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_matrix_past_the_limit_is_named_before_it_is_built(name, monkeypatch):
    held = SimpleNamespace(
        ridge=split(),
        network=split("mlp"),
        out=lv.leave_out(models()["ridge"]),
        wide=lv.logistic(WIDE, LABELS),
    )
    monkeypatch.setattr(approximate, "DENSE", 0)
    monkeypatch.setattr(arrays, "DENSE_LIMIT", 8)
    with pytest.raises(MemoryError, match=f"^{re.escape(name)}"):
        LARGE[name](held)


@pytest.mark.parametrize("solver", ["dual", "cholesky", "qr"])
def test_a_named_solver_is_refused_on_the_long_side_of_x(solver, monkeypatch):
    monkeypatch.setattr(arrays, "DENSE_LIMIT", 8 * (100 if solver == "dual" else 200))
    with pytest.raises(MemoryError, match=r"kernel matrix|Gram matrix|QR factor"):
        lv.ridge(X if solver == "dual" else WIDE, Y, solver=solver)


@pytest.mark.parametrize("name", ["X", "y"])
@pytest.mark.parametrize("sign", [1, -1])
def test_data_count_as_too_small_with_the_roots_of_their_weights(name, sign):
    def fit(size, weight):
        given = {"X": X, "y": Y}
        given[name] = sign * size * np.abs(given[name])
        return lv.ridge(**given, alpha=0, intercept=False, sample_weight=np.full(12, weight))

    with pytest.raises(lv.PrecisionError, match=f"The size of {name} is .*e-130"):
        fit(1e-100, 1e-60)
    with pytest.raises(lv.PrecisionError, match=f"The size of {name} is .*e-130"):
        fit(1e-160, 1e60)
    assert fit(1e-80, 1e-60).error < 1e-11
