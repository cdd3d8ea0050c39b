"""Small networks, and every formula written out densely from PyTorch's autodiff."""

from contextlib import contextmanager
from functools import cache, cached_property
from unittest.mock import patch

import numpy as np
import scipy.linalg
import torch
from hypothesis import strategies as st

import leverage as lv
from leverage.analysis import curvature
from leverage.linalg.arrays import EPS
from leverage.linalg.krylov import TOLERANCE

THRESHOLD = 30
FORGET = [1, 4, 7]


def ratio(got, wanted, unit):
    """The relative error, in units of what is expected."""
    error = np.linalg.norm(np.ravel(got) - np.ravel(wanted))
    return error / (np.linalg.norm(wanted) * unit + 1e-300)


@contextmanager
def route(dense):
    """Yield the expected relative residual of a solve, densely or from products alone."""
    with patch.object(curvature, "DENSE", curvature.DENSE if dense else 0):
        yield EPS if dense else TOLERANCE


def data(seed=0, classify=True, n=40, d=3, c=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    y = np.sin(X @ rng.normal(size=(d, c))) + 0.3 * rng.normal(size=(n, c))
    return X, y.argmax(axis=1) if classify else y


@cache
def trained(seed=0, classify=True, hidden=(3,)):
    X, y = data(seed, classify)
    return lv.mlp(X, y, hidden, lam=0.02, classes=range(3) if classify else None, rng=seed)


@st.composite
def networks(draw, activations=("tanh", "relu"), steps=(0, 5, 2000)):
    """A network at any stage of training, and rows to forget."""
    seed, classify = draw(st.integers(0, 2**32)), draw(st.booleans())
    n, d, c = draw(st.integers(4, 30)), draw(st.integers(1, 4)), draw(st.integers(1 + classify, 3))
    rng = np.random.default_rng(seed)
    model = lv.mlp(
        *data(seed, classify, n, d, c),
        hidden=draw(st.lists(st.integers(1, 4), max_size=2)),
        activation=draw(st.sampled_from(activations)),
        lam=10 ** draw(st.floats(-3, -1)),
        classes=range(c) if classify else None,
        sample_weight=rng.uniform(0.2, 3, n) if draw(st.booleans()) else None,
        steps=draw(st.sampled_from(steps)),
        rng=seed,
    )
    return model, np.sort(rng.choice(n, draw(st.integers(1, 3)), replace=False))


def module_of(model):
    """The same network in PyTorch."""
    layers = []
    for weights, biases in model.layers:
        layer = torch.nn.Linear(*weights.shape, dtype=torch.float64)
        layer.weight.data, layer.bias.data = torch.tensor(weights.T.copy()), torch.tensor(biases)
        layers += [layer, torch.nn.Tanh()]
    return torch.nn.Sequential(*layers[:-1])


class Oracle:
    """J, δ, B and the Hessian of the summed loss on some rows of an mlp, at θ."""

    def __init__(self, model, rows, theta):
        self.model, self.theta = model, torch.tensor(theta)
        x, y, w = model._rows.take(np.asarray(rows))
        self.x, self.y = torch.tensor(x), torch.tensor(y)
        self.w = torch.tensor(np.ones(len(x)) if w is None else w)

    def f(self, theta):
        sizes, z = self.model._network.sizes, self.x
        for index in range(len(sizes) - 1):
            z = getattr(torch, self.model._network.activation)(z) if index else z
            count = (sizes[index] + 1) * sizes[index + 1]
            layer, theta = theta[:count].reshape(-1, sizes[index + 1]), theta[count:]
            z = z @ layer[:-1] + layer[-1]
        return z

    def loss(self, z):
        if self.model.classes is None:
            return self.w @ (z - self.y).square().sum(dim=1) / 2
        # From margins, so that δ and B keep their digits where a class is nearly certain.
        top = z.argmax(dim=1, keepdim=True)
        margins = torch.where(top == torch.arange(z.shape[1]), 0, z - z.gather(1, top))
        return self.w @ (margins.logsumexp(dim=1) - margins.gather(1, self.y)[:, 0])

    def _of_outputs(self, derivative):
        z = self.f(self.theta)
        return derivative(lambda flat: self.loss(flat.reshape(z.shape)), z.ravel())

    @cached_property
    def J(self):
        return torch.func.jacrev(self.f)(self.theta).reshape(-1, len(self.theta)).numpy()

    @cached_property
    def delta(self):
        return self._of_outputs(torch.autograd.functional.jacobian).numpy()

    @cached_property
    def B(self):
        return self._of_outputs(lambda f, z: torch.func.jacrev(torch.func.grad(f))(z)).numpy()

    @cached_property
    def gradient(self):
        return torch.func.grad(lambda theta: self.loss(self.f(theta)))(self.theta).numpy()

    @cached_property
    def hessian(self):
        gradient = torch.func.grad(lambda theta: self.loss(self.f(theta)))
        return torch.func.jacrev(gradient)(self.theta).numpy()

    @cached_property
    def ggn(self):
        return self.J.T @ self.B @ self.J


def condition(H, *parts):
    """That of a solve by H. Autodiff gets B to an absolute ε, however small it is."""
    values = np.linalg.eigvalsh(H)
    scale = sum(part.w.max().item() * np.linalg.norm(part.J, 2) ** 2 for part in parts)
    return max(values[-1], scale) / values[0]


class Formulas:
    """Statements 25 to 28 for a split, in sums: H = n H_r."""

    def __init__(self, split, damping=0.0):
        model, theta = split.model, split.retrained._theta
        self.n = model.n
        self.f, self.r = (Oracle(model, ids, theta) for ids in (split.forget_ids, split.retain_ids))
        self.H = self.r.ggn + (model.alpha + self.n * damping) * np.eye(len(theta))
        self.leftover = self.r.gradient + model.alpha * theta
        self.condition = condition(self.H, self.f, self.r)

    def K(self, rows):
        return self.n * rows.J @ np.linalg.solve(self.H, self.f.J.T)

    @property
    def rho_max(self):
        return 1 / scipy.linalg.eigh(self.f.ggn, self.H, eigvals_only=True)[-1]

    def step(self, rho):
        return np.linalg.solve(self.H - rho * self.f.ggn, rho * self.f.gradient - self.leftover)
