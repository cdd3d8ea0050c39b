"""lv.from_torch: any module gives the derivatives of autodiff, and is left as it was."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import leverage as lv
from leverage.adapters import torch as adapter
from leverage.linalg.arrays import EPS
from leverage.linalg.krylov import TOLERANCE
from leverage.models import linearised
from tests.network.cases import FORGET, THRESHOLD, data, module_of, ratio, route, trained


class Wrapped(nn.Module):
    """Layers, and any function of them and the input."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Pairs(Dataset):
    def __init__(self, X, y, noise=0.0):
        self.X, self.y, self.noise = X, y, noise

    def __len__(self):
        return len(self.X)

    def __getitem__(self, index):
        return self.X[index] + self.noise * torch.rand(()), int(self.y[index])


def convolution():
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.MaxPool2d(2), nn.Dropout()
    module, X = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)), torch.randn(20, 1, 5, 5)
    module(X)
    return module, X


def shared():
    twice, tied, frozen = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(4, 3).requires_grad_(False)
    tied.weight = twice.weight
    module = nn.Sequential(frozen, twice, nn.GELU(), twice, nn.LayerNorm(3), tied)
    return module, torch.randn(20, 4)


def attention():
    layers = nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 3, batch_first=True)
    module = Wrapped(lambda x, e, t, _: t(e(x))[:, 0, :3], *layers, nn.Linear(1, 1))
    return module, torch.randint(5, (20, 3))


def recurrent():
    module = Wrapped(lambda x, r: r(x)[0][:, -1], nn.LSTM(2, 3, batch_first=True))
    return module, torch.randn(20, 4, 2)


def normalised():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))
    return nn.Sequential(nn.ReLU(inplace=True), layer), torch.randn(20, 2)


def listed():
    module = Wrapped(lambda x, f: x @ f.extra[0].T + f(x), nn.Linear(2, 3))
    module.layers[0].extra = [module.layers[0].weight]
    return module, torch.randn(20, 2)


def wrap(make=convolution, **options):
    torch.manual_seed(0)
    module, X = make()
    y = torch.randint(3, (len(X),))
    return lv.from_torch(module, (X, y), **({"lam": 0.1} | options)), module, X, y


def forecast(model, **options):
    return lv.split(model, FORGET, **options).gap(lv.GradDiff(0.05))


@pytest.mark.parametrize("make", [convolution, shared, attention, recurrent, normalised, listed])
def test_products_equal_plain_backward_passes_and_finite_differences(make):
    model, module, X, y = wrap(make)
    module, X = copy.deepcopy(module).double().eval(), X.double() if X.is_floating_point() else X
    free = [tensor for tensor in module.parameters() if tensor.requires_grad]

    def gradient(value):
        parts = torch.autograd.grad(value, free, retain_graph=True, materialize_grads=True)
        return np.append(torch.cat([part.ravel() for part in parts]), np.zeros(model._inert))

    out = module(X.clone())
    J = np.array([gradient(value) for value in out.ravel()])
    step, h = np.random.default_rng(0).normal(size=J.shape[1]), EPS ** (1 / 3) / 10
    step[len(step) - model._inert :] = 0
    rows = linearised.Batches(model, model._rows)
    here, up, down = (linearised.Linearised(rows, model._theta + t * step) for t in (0, h, -h))
    total = nn.functional.cross_entropy(out, y, reduction="sum")
    assert ratio(model.outputs(X), out.detach(), EPS) < THRESHOLD
    assert ratio(here.gradient(), gradient(total), EPS) < THRESHOLD
    assert ratio(here.push(step), J @ step, EPS) < THRESHOLD
    for k in (1, 20):  # by rows and, where the parameters are few, by columns
        assert (
            ratio(model._tape(model._theta, rows.kept[:k]).jacobian(), J[: 3 * k], EPS) < THRESHOLD
        )
    slope = (up.gradient() - down.gradient()) / (2 * h)
    assert ratio(here.curvature(hessian=True)(step), slope, 10 * EPS / h) < THRESHOLD


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("kind", ["ggn", "hessian"])
@pytest.mark.parametrize("classify", [False, True])
def test_the_same_network_gives_the_gaps_of_mlp(dense, kind, classify):
    ours = lv.split(trained(0, classify), FORGET, curvature=kind)
    loss = "cross_entropy" if classify else "squared"
    model = lv.from_torch(module_of(ours.model), data(0, classify), loss=loss, lam=0.02)
    with route(dense) as unit:
        split = lv.split(model, FORGET, retrained=module_of(ours.retrained), curvature=kind)
    for method in (lv.NPO(0.05, 2.0), lv.Projected(0.05, 0.6)):
        assert ratio(split.gap(method).retain, ours.gap(method).retain, 1e3 * unit) < THRESHOLD
    method = lv.GradDiff(0.01)
    assert ratio(split.check(method).retain, ours.check(method).retain, 1e-6) < THRESHOLD
    assert ratio(split.run(method, 3, 0.1).gradient, ours.run(method, 3, 0.1).gradient, EPS) < 30


def test_the_module_is_left_alone_and_its_mode_and_later_changes_do_not_matter():
    model, module, X, y = wrap()
    module(X).sum().backward()
    model = lv.from_torch(module, (X, y), lam=0.1)
    before, seed = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    gradients = [tensor.grad.clone() for tensor in module.parameters()]
    gap = forecast(model)
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert all(map(torch.equal, gradients, (tensor.grad for tensor in module.parameters())))
    assert all(layer.training for layer in module.modules())
    assert torch.equal(seed, torch.get_rng_state())
    with torch.inference_mode():
        other = forecast(lv.from_torch(module.eval(), (X, y), lam=0.1))
    nn.init.zeros_(module[0].weight)
    nn.init.zeros_(model.module[0].weight)
    assert np.array_equal(other.retain, gap.retain)
    assert np.array_equal(forecast(model).retain, gap.retain)


def test_the_callers_precision_settings_do_not_matter_and_are_kept():
    wanted, cudnn = forecast(wrap()[0]).retain, torch.backends.cudnn
    before, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, "ieee"
    try:
        assert np.array_equal(forecast(wrap()[0]).retain, wanted)
        assert (cudnn.enabled, cudnn.conv.fp32_precision) == (True, "ieee")
    finally:
        cudnn.conv.fp32_precision = before


def test_the_unlearned_model_comes_back_as_a_module():
    model, module, X, _ = wrap(shared)
    gap = forecast(model)
    back = gap.model.module
    assert type(back) is nn.Sequential
    assert back[1].weight is back[5].weight
    assert torch.equal(back[0].weight, module[0].weight)
    assert not back[0].weight.requires_grad
    assert ratio(back(X).detach(), gap.model.outputs(X), np.finfo(np.float32).eps) < THRESHOLD


def test_float32_inside_a_forward_pass_still_reaches_the_tolerance():
    def make():
        module = Wrapped(lambda x, f: f(x.float() / 255 @ torch.eye(4)).float(), nn.Linear(4, 3))
        return module, torch.randint(256, (20, 4), dtype=torch.uint8)

    model = wrap(make)[0]
    with route(dense=False):
        assert forecast(model).evidence.solver_residual <= 4 * TOLERANCE
    assert model.outputs(np.empty((0, 4))).shape == (0, 3)
    with pytest.raises(ValueError, match="uint8"):
        model.outputs([[1, 2, 3, 256]])


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_logit_is_logistic_regression(shape):
    X, y = data(c=2)
    fit = lv.mlp(X, y, hidden=(), alpha=2.0)  # two logits at alpha are one at alpha / 2
    layer = nn.Linear(3, 1, dtype=torch.float64)
    layer.weight.data, layer.bias.data = (torch.tensor(np.diff(a).T) for a in fit.layers[0])
    module = Wrapped(lambda x, f: f(x).reshape(-1, *shape), layer)
    model = lv.from_torch(module, (X, y), alpha=1.0)
    assert np.array_equal(model.predict(X), fit.predict(X))
    assert lv.split(model, [0]).retrained.outputs(X) == pytest.approx(
        np.diff(fit.forget([0]).outputs(X))[:, 0], abs=0.02
    )
    # That distance is the error of one Newton step. The step itself agrees to rounding.
    one_step = lv.leave_out(lv.logistic(X, y, alpha=1.0, intercept="penalised")).outputs[0]
    assert lv.split(model, [0]).retrained.outputs(X)[0] == pytest.approx(one_step, rel=1e-8)


def test_a_dataset_in_batches_equals_tensors(monkeypatch):
    model, module, X, y = wrap()
    wanted = forecast(model).retain
    for owner in (adapter, linearised):
        monkeypatch.setattr(owner, "BATCH", 4000 if owner is adapter else 100)
    for source in (Pairs(X, y), TensorDataset(X, y), (X.numpy(), y.tolist())):
        model = lv.from_torch(module, source, lam=0.1)
        assert model._batch < 17
        assert ratio(forecast(model).retain, wanted, 1e3 * EPS) < THRESHOLD


@pytest.mark.parametrize("source", [Pairs, TensorDataset])
def test_changed_rows_are_refused(source):
    _, module, X, y = wrap()
    model = lv.from_torch(module, source(X, y), lam=0.1)
    X[3] += 1
    with pytest.raises(ValueError, match="Row 3 of X has changed"):
        forecast(model)


@pytest.mark.parametrize("dense", [True, False])
def test_a_retrained_module_keeps_its_own_batch_norm_statistics(dense):
    model, module, X, _ = wrap()
    retrained = copy.deepcopy(module).double()
    retrained(3 * X.double())
    wanted = retrained.eval()(X.double()).detach()
    with route(dense):
        split = lv.split(model, FORGET, retrained=retrained)
        gap, newton = split.gap(lv.GradDiff(0.05)), split.gap(lv.Newton())
    assert ratio(split.retrained.outputs(X), wanted, EPS) < THRESHOLD
    assert torch.equal(gap.model.module[1].running_var, retrained[1].running_var.float())
    assert torch.equal(newton.model.module[1].running_var, module[1].running_var)
    start = np.delete(model.outputs(X) - wanted.numpy(), FORGET, axis=0)
    assert split.run(lv.GradDiff(0.05), 0).rms_retain[0] == pytest.approx(np.mean(start**2) ** 0.5)
    away = model._theta - split.retrained._theta
    assert ratio(split._local.push_retain(away), start, 10 * EPS) < THRESHOLD
    with pytest.raises(ValueError, match="batch-norm statistics"):
        split.gap(lv.Projected(0.05))


def test_a_retrained_module_must_be_the_same_function():
    model, module, _, _ = wrap(shared)
    activation, frozen, thawed = (copy.deepcopy(module) for _ in range(3))
    activation[2] = nn.ReLU()
    frozen[0].bias += 1
    thawed.requires_grad_()
    for other, name in ((activation, "layer 2"), (frozen, "0.bias"), (thawed, "0.weight")):
        with pytest.raises(ValueError, match=name):
            lv.split(model, FORGET, retrained=other)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        lv.split(model, FORGET, retrained=module.state_dict())


def test_the_newton_estimate_is_named_and_never_judged_against_itself():
    model, _, X, y = wrap()
    estimated = lv.split(model, FORGET)
    for split in (estimated, lv.split(model, FORGET, retrained=estimated.retrained)):
        assert "Newton estimate" in split.gap(lv.GradDiff(0.05)).reference
        with pytest.raises(ValueError, match="circular"):
            split.gap(lv.Newton())
        with pytest.raises(ValueError, match="circular"):
            lv.audit(split, {"mine": lv.GradDiff(0.05)}, test=(X, y))
    assert "not a retrained model" in repr(estimated.retrained)
    with pytest.raises(TypeError, match="cannot be retrained"):
        model.forget(FORGET)


@pytest.mark.parametrize("factor", [37 / 40, 0.3, 2.0])
def test_a_wrong_penalty_shows_in_the_gradient(factor):
    model = lv.from_torch(module_of(trained()), data(), lam=0.02)
    rest = (np.delete(part, FORGET, axis=0) for part in data())
    wrong = module_of(lv.mlp(*rest, hidden=(3,), alpha=0.8 * factor))
    with pytest.raises(ValueError, match=f"gradient.*alpha ≈ {0.8 * factor:g},"):
        lv.split(model, FORGET, retrained=wrong)


@pytest.mark.parametrize(("d", "lam"), [(3, 0.02), (200, 1e-4)])
def test_an_unfinished_reference_raises_no_alarm(d, lam):
    """With 200 features most weights are unused, and plain descent leaves them undecayed."""
    X, y = data(n=12, d=d)
    start = lv.mlp(X, y, (8,), lam=lam, steps=0)
    model = lv.from_torch(module_of(start), (X, y), lam=lam)
    for steps in (0, 10, 300, 3000):
        reference = lv.split(start, FORGET).run(lv.GradDiff(0), steps, 0.3, every=3000).model
        assert "given" in lv.split(model, FORGET, retrained=module_of(reference)).reference


class Remembering(nn.Linear):
    def forward(self, x):
        self.last = x
        return super().forward(x)


@pytest.mark.parametrize("source", [Pairs, TensorDataset])
def test_a_pickle_holds_no_forgotten_row_and_no_original_parameter(source):
    X, y = map(torch.tensor, data())
    module = Remembering(3, 3, dtype=torch.float64)
    unlearned = forecast(lv.from_torch(module, source(X, y), lam=0.1)).model
    saved = pickle.dumps(unlearned)
    secrets = np.append(X[FORGET], module.weight.detach())
    assert X.numpy()[0, 0].tobytes() in saved
    assert not any(value.tobytes() in saved for value in secrets)
    assert np.array_equal(pickle.loads(saved).outputs(X), unlearned.outputs(X))


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient.detach()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, f: f(nn.functional.dropout(x)), "not deterministic"),
        (lambda x, f: f(x - x.mean(dim=0)), "other rows"),
        (lambda x, f: Once.apply(f(x)), "cannot itself be differentiated"),
        (lambda x, f: f(x) / 0, "not all finite"),
        (lambda x, f: f(x).sum(), "outputs of shape"),
        (lambda x, f: f(x[:, :2]), "could not be"),
        (lambda x, f: f(x)[:, :2], "not among the classes"),
        (lambda x, f: f(x)[:, None] * x[..., None], "one vector of logits"),
        (lambda x, f: (f(x), x), "one tensor"),
    ],
)
def test_a_module_that_breaks_an_assumption_is_refused(function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lv.from_torch(Wrapped(function, nn.Linear(3, 3)), data(), lam=0.1)


def test_bad_input_is_refused():
    module, (X, y) = nn.Linear(3, 3), map(torch.tensor, data())
    for change, message in (
        ({"data": Pairs(X, y, noise=0.1)}, "differs from one reading"),
        ({"data": DataLoader(Pairs(X, y))}, "pass its dataset"),
        ({"data": (X / 0, y)}, "must be finite"),
        ({"data": (X, y[1:])}, "40 rows"),
        ({"data": (X[:0], y[:0])}, "at least one row"),
        ({"loss": "squared"}, "the outputs have"),
        ({"loss": "hinge"}, "loss must be"),
        ({"lam": None}, "Give the penalty"),
        ({"module": nn.Linear(3, 3).requires_grad_(False)}, "no parameter"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            lv.from_torch(**({"module": module, "data": (X, y), "lam": 0.1} | change))


def test_importing_the_adapter_does_not_import_torch():
    code = "import sys, leverage.adapters.torch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
