"""Modules that are hard to copy or to differentiate, and the preconditioner of linear layers."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import leverage as lv
from leverage.linalg import krylov
from leverage.linalg.arrays import EPS
from leverage.models.linearised import Batches, Linearised
from tests.network.cases import FORGET, THRESHOLD, data, module_of, ratio
from tests.network.test_torch import Wrapped, attention, convolution, normalised, shared, wrap


class Closure(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.extra = lambda x: x @ torch.cat([self.weight])

    def forward(self, x):
        return super().forward(self.extra(x))


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.turned = self.weight.T

    def forward(self, x):
        return x @ self.turned


class Uncopied(nn.Linear):
    def __deepcopy__(self, memo):
        return self


class Silent(nn.Linear):
    def train(self, mode=True):
        super().train(mode)


def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        return nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.Linear(3, 3))).double()


def hidden():
    return Wrapped(lambda x, f, g: g(f(x).detach()), nn.Linear(3, 3), nn.Linear(3, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Closure, "original's weight, through a closure"),
        (Cached, "computed from its parameters earlier"),
        (lambda: Uncopied(3, 3), "custom __deepcopy__"),
        (scripted, "TorchScript"),
        (hidden, r"detach\(\).*requires_grad_\(False\)"),
    ],
)
def test_a_module_whose_copy_would_give_wrong_derivatives_is_refused_unharmed(make, message):
    module = make()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=message):
        lv.from_torch(module, data(), lam=0.1)
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())


def test_modules_that_only_look_like_those_are_taken():
    torch.manual_seed(0)
    (X, y), frozen = data(), hidden()
    frozen.layers[0].requires_grad_(False)
    padded = Wrapped(lambda x, e: e(x).mean(dim=1), nn.Embedding(4, 3, padding_idx=0))
    kinked = nn.Sequential(nn.Linear(3, 3, bias=False), nn.ReLU(), nn.Linear(3, 3))
    for module, x in (
        (frozen, X),
        (Silent(3, 3), X),
        (padded, abs(X).astype(int)),
        (kinked, 0 * X),
    ):
        wanted = module.double()(torch.tensor(x)).detach()
        assert ratio(lv.from_torch(module, (x, y), lam=0.1).outputs(x), wanted, EPS) < THRESHOLD


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_retrained_module_keeps_its_own_spectral_norm_vectors(norm):
    torch.manual_seed(0)
    X, y = data()
    original, retrained = (norm(nn.Linear(3, 3)).double() for _ in range(2))
    split = lv.split(lv.from_torch(original, (X, y), lam=0.1), FORGET, retrained=retrained)
    wanted = retrained.eval()(torch.tensor(X)).detach()
    assert ratio(split.retrained.outputs(X), wanted, EPS) < THRESHOLD


def in_place():
    module = nn.Sequential(nn.Linear(2, 4, bias=False), nn.ReLU(inplace=True), nn.Linear(4, 3))
    return module, torch.randn(20, 2)


def linearised(model):
    return Linearised(Batches(model, model._rows), model._theta)


@pytest.mark.parametrize("make", [convolution, shared, attention, in_place])
def test_the_preconditioner_is_symmetric_and_positive(make):
    model = wrap(make)[0]
    matrix = np.array(list(map(linearised(model).preconditioner(0.01), np.eye(len(model._theta)))))
    assert ratio(matrix, matrix.T, EPS) < THRESHOLD
    assert np.linalg.eigvalsh(matrix)[0] > 0


def test_a_module_without_a_plain_linear_layer_has_no_preconditioner():
    assert linearised(wrap(normalised)[0]).preconditioner(0.01) is None


@pytest.mark.parametrize("entry", ["mlp", "from_torch"])
def test_the_preconditioner_saves_products_on_unscaled_features(entry):
    X, y = data(n=200, d=20)
    X *= np.geomspace(1, 1000, 20)
    model = lv.mlp(X, y.astype(float), hidden=(), lam=0.01, steps=0)
    if entry == "from_torch":
        model = lv.from_torch(module_of(model), (X, y.astype(float)), loss="squared", lam=0.01)
    rows, counts = linearised(model), []
    curvature = rows.curvature()

    def times(step):
        counts[-1] += 1
        return curvature(step) + model.alpha * step

    for precondition in (None, rows.preconditioner(model.alpha)):
        counts.append(0)
        krylov.solve(times, np.ones(21), precondition)
    assert counts[1] < counts[0] / 2
