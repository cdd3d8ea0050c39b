"""Every answer follows its data's units and signs to the last bit.

A power of four changes no rounding, and nor does a sign. So a result that moves at all took another
route, and some threshold on the way has a term of the wrong dimension or has lost an `abs`.
"""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from tests.leave_out.standard import grouping, weighty
from tests.logistic import problems
from tests.network.cases import FORGET, data, route
from tests.ridge.problems import DESIGNS, TWISTS, around, hard
from tests.ridge.test_routes import rescaled

UNITS = 2.0**-32, 2.0**32


def deletion(case, x, y, w):
    split = case.split()
    found = {"rho_max": split.rho_max, "e+": split.residual_original / y}
    for name, model in (("fit", split.model), ("forget", split.model.forget(case.rows))):
        found |= {name: model.coef * x / y, f"error of {name}": model.error}
    if 0 < split.rho_max < np.inf:
        gap = split.gap(lv.GradDiff(split.rho_max / 2))
        found |= {"gap": gap.retain / y, "K": split.K_rf * w, "RMS": gap.rms_retain / abs(y)}
        found["bounds"] = np.array([gap.bound_forget, gap.bound_retain]) / abs(y)
    return found


def methods(case, x, y, w):
    split = case.split()
    if not 0 < split.rho_max < np.inf:
        return {}
    rho, beta = split.rho_max / 8, 0.1 / (np.square(split.residual_retrained).max() or y * y)
    kinds = lv.NPO(rho, beta), lv.SimNPO(rho, beta, frozen=True), lv.Projected(rho, 0.5)
    found = {type(kind).__name__: split.sweep([rho], kind).rms_retain / abs(y) for kind in kinds}
    for run in (split.run(lv.GradDiff(rho), 3), split.forecast_run(lv.GradDiff(rho), 3)):
        found[run.kind] = np.array([run.rms_forget, run.rms_retain]) / abs(y)
    return found


def iterated(case, x, y, w):
    model = replace(case, X=scipy.sparse.csr_array(case.X), alpha=case.alpha or x * x * w).fit("cg")
    smaller = model.forget(case.rows, solver="cg")
    return {"fit": model.coef * x / y, "forget": smaller.coef * x / y, "error": smaller.error}


def labels_of(case):
    labels = grouping(case, np.random.default_rng(0))
    return labels if weighty(case, labels) else None


def rows(case, x, y, w):
    out = lv.leave_out(case.fit())
    found = {"outputs": out.outputs / y, "change": out.coef_change * x / y, "hat": out.hat}
    return found | {"t": out.studentized * np.sign(y), "Cook": out.cooks_distance}


def groups(case, x, y, w):
    out = lv.leave_out(case.fit(), labels_of(case))
    return {"outputs": out.outputs / y, "change": out.coef_change * x / y}


def flips(case, x, y, w):
    found = lv.flip_set(replace(case, y=case.y[:, 0]).fit(), 0)
    return {"rows": found.ids, "value": found.after * x / y}


def path(case, x, y, w):
    alphas = (case.alpha or 1e-6 * x * x * w) * np.array([1, 1e2, 1e6])
    options = {"intercept": case.intercept, "sample_weight": case.weights}
    paths = (lv.ridge_path(case.X, case.y, alphas, by, **options) for by in (None, labels_of(case)))
    return {"errors": np.array([found.errors for found in paths]) / y**2}


def classifier(case, intercept, w):
    weights = w * (np.ones(len(case.y)) if case.w is None else case.w)
    model = lv.logistic(case.X, case.y, case.alpha * w, intercept=intercept, sample_weight=weights)
    split, out = lv.split(model, case.gone), lv.leave_out(model)
    found = {"gap": split.gap(lv.GradDiff(split.rho_max / 2)).retain, "left out": out.outputs}
    for name, fit in (("fit", model), ("forget", model.forget(case.gone))):
        found |= {name: fit.coef, f"distance of {name}": fit.distance_estimate}
    return found


def network(classify, activation, dense, w):
    weights = w * np.linspace(0.2, 4, 40)
    model = lv.mlp(*data(0, classify), (3, 2), activation, alpha=w, sample_weight=weights, steps=10)
    with route(dense):
        split = lv.split(model, FORGET)
        found = {"theta": model._theta, "retrained": split.retrained._theta, "limit": split.rho_max}
        rho = split.rho_max / 8
        for kind in (lv.GradDiff(rho), lv.NPO(rho), lv.Projected(rho, 0.5), lv.Newton()):
            found[type(kind).__name__] = split.gap(kind).retain
        return found | {"run": split.run(lv.GradDiff(rho), 3).rms_retain}


def assert_same(found, plain, change):
    assert found.keys() == plain.keys()
    for name, value in found.items():
        np.testing.assert_array_equal(value, plain[name], f"{name} under {change}")


def assert_follows(job, case):
    """An intercept has the units of y whatever those of X, and a median origin has a sign."""
    case, plain = rescaled(case, w=4.0), {"x": 1.0, "y": 1.0, "w": 1.0}
    changes = [{name: size} for name in ("yw" if case.intercept else "xyw") for size in UNITS]
    found = job(case, **plain)
    for change in changes + [{"y": -1.0}] * (not case.intercept):
        assert_same(job(rescaled(case, **change), **plain | change), found, change)


def cases(twist, count):
    """Designs in turn, but for those in which a row that goes could leave no weight."""
    first = list(TWISTS).index(twist) * count
    for seed in range(first, first + count):
        case = hard(seed, list(DESIGNS)[seed % len(DESIGNS)], twist)
        if weighty(case, np.arange(len(case.X))):
            yield case


@pytest.mark.parametrize("twist", TWISTS)
@pytest.mark.parametrize(
    ("job", "count"),
    [(deletion, 4), (methods, 1), (iterated, 2), (rows, 4), (groups, 4), (path, 1)],
)
def test_ridge(job, count, twist):
    for case in cases(twist, count):
        assert_follows(job, case)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("shape", [(14, 2), (8, 12)])
def test_flip_sets(shape, intercept):
    rng = np.random.default_rng(0)
    assert_follows(flips, around(rng, rng.normal(size=shape), noise=1.0, intercept=intercept))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("spoil", problems.CASES)
def test_logistic(spoil, classes):
    case = problems.drawn(spoil, classes, 0)
    intercept = (True, False, "penalised")[(problems.CASES.index(spoil) + classes) % 3]
    if intercept is True and case.w is not None:
        intercept = "penalised"  # a free one starts at logarithms of the weights, which round
    plain = classifier(case, intercept, 1.0)
    for size in UNITS:
        assert_same(classifier(case, intercept, size), plain, size)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(("classify", "activation"), [(False, "relu"), (True, "tanh")])
def test_networks(classify, activation, dense):
    plain = network(classify, activation, dense, 1.0)
    for size in UNITS:
        assert_same(network(classify, activation, dense, size), plain, size)
