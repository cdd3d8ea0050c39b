"""Modules and tensors on a GPU give the answers of the CPU. Skipped without one."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import leverage as lv
from leverage.linalg.arrays import EPS
from leverage.models.linearised import Batches, Linearised
from tests.network import test_torch as modules
from tests.network.cases import FORGET, THRESHOLD, data, module_of, ratio, route, trained
from tests.network.test_torch import Pairs, Wrapped, forecast, wrap

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def gated():
    return Wrapped(lambda x, r: r(x)[1][0], nn.GRU(2, 3, batch_first=True)), torch.randn(20, 4, 2)


MAKES = [modules.convolution, modules.shared, modules.attention, modules.recurrent, gated]
MAKES += [modules.normalised, modules.listed]


def cuda(*values):
    return [torch.as_tensor(value).cuda() for value in values]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", MAKES)
def test_every_kind_of_layer_and_type(make, dtype):
    _, module, X, y = wrap(make)
    module, X = module.to(dtype), X.to(dtype) if X.is_floating_point() else X
    models = [lv.from_torch(copy.deepcopy(module), (X, y), lam=0.1)]
    models.append(lv.from_torch(module.cuda(), cuda(X, y), lam=0.1))
    step = np.random.default_rng(0).normal(size=len(models[0]._theta))
    bent = [Linearised(Batches(m, m._rows), m._theta).curvature(hessian=True)(step) for m in models]
    assert ratio(*bent, 10 * EPS) < THRESHOLD
    for dense in (True, False):
        with route(dense) as unit:
            wanted, found = map(forecast, models)
        assert ratio(found.retain, wanted.retain, 1e3 * EPS if dense else unit) < THRESHOLD
    back = found.model.module.eval()
    assert {(p.device.type, p.dtype) for p in back.parameters()} == {("cuda", dtype)}
    assert back(X.cuda()).isfinite().all()


@pytest.mark.parametrize("source", [lambda *pair: pair, TensorDataset, Pairs])
@pytest.mark.parametrize(("layers", "rows"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_the_module_and_its_rows_may_be_anywhere(source, layers, rows):
    model, module, X, y = wrap()
    moved = lv.from_torch(module.to(layers), source(X.to(rows), y.to(rows)), lam=0.1)
    assert ratio(forecast(moved).retain, forecast(model).retain, 1e3 * EPS) < THRESHOLD


@pytest.mark.parametrize("dense", [True, False])
def test_a_module_may_span_devices(dense):
    def make(device):
        torch.manual_seed(0)
        layers = nn.Linear(3, 4), nn.Linear(4, 3).to(device)
        module = Wrapped(lambda x, f, g: g(f(x).tanh().to(device)), *layers)
        return lv.from_torch(module, data(), lam=0.1)

    with route(dense) as unit:
        wanted, found = (forecast(make(device)).retain for device in ("cpu", "cuda"))
    assert ratio(found, wanted, 1e3 * EPS if dense else unit) < THRESHOLD


@pytest.mark.parametrize("dense", [True, False])
def test_every_call_on_a_split(dense):
    ours, (X, y) = lv.split(trained(), FORGET), cuda(*data())
    original, retrained = (module_of(model).cuda() for model in (ours.model, ours.retrained))
    model = lv.from_torch(nn.DataParallel(original), (X, y), lam=0.02)
    with route(dense) as unit:
        split = lv.split(model, *cuda(FORGET), retrained=retrained)
    method, other = lv.GradDiff(0.01, *cuda([1.0, 2.0, 0.5])), nn.Linear(3, 3).cuda()

    def figures(split):
        run = split.run(method, 3, 0.1, batch_size=8, rng=0)
        models = {"npo": lv.NPO(0.05), "other": other, "same": original}
        if split is ours:
            models["same"] = ours.model
        report = lv.audit(split, models, test=(X[:9], y[:9]))
        yield from (report[name].test.kl for name in models)
        yield split.gap(lv.Projected(0.05, 0.6)).on(X)
        yield split.sweep(*cuda([0.01, 0.02])).rms_retain
        yield from (split.K(X), split.check(method).retain, run.model.outputs(X))

    for found, wanted in zip(figures(split), figures(ours), strict=True):
        assert ratio(found, wanted, max(unit, 1e-6)) < THRESHOLD
    gap = split.gap(method)
    assert ratio(pickle.loads(pickle.dumps(gap.model)).outputs(X), gap.model.outputs(X), EPS) < 30


@pytest.mark.parametrize("fit", [lv.ridge, lv.logistic, lv.mlp])
def test_the_other_models_take_tensors_from_the_device(fit):
    X, y = data(classify=fit is not lv.ridge)
    given = X, y, np.linspace(1, 2, 40), np.isin(range(40), FORGET)

    def outputs(X, y, weights, mask):
        return fit(X, y, sample_weight=weights).forget(mask).outputs(X)

    assert np.array_equal(outputs(*cuda(*given)), outputs(*given))


def test_compare_takes_tensors_from_the_device():
    q, p = torch.randn(2, 9, 3, requires_grad=True).bfloat16()
    y = torch.arange(9) % 3
    assert lv.compare(*cuda(q, p), "logits", y.cuda()) == lv.compare(q, p, "logits", y)
