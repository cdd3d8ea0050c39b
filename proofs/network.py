"""A nonlinear model: its local objectives for any size, and a small network to evaluate them on."""

from functools import cache

import numpy as np
import sympy as sp
from scipy.linalg import block_diag

import leverage as lv
from proofs.algebra import Symmetric, stationary
from proofs.values import Values

# k and a count outputs: c for each forget row, and c for each row of any set.
n, k, d, a = sp.symbols("n k d a", integer=True, positive=True)
rho = sp.Symbol("rho", positive=True)
s = rho / n

J_f, J_a = sp.MatrixSymbol("J_f", k, d), sp.MatrixSymbol("J_a", a, d)
H_r, B = Symmetric("H_r", d, d), Symmetric("B", k, k)
delta, leftover = sp.MatrixSymbol("delta", k, 1), sp.MatrixSymbol("leftover", d, 1)
step = sp.MatrixSymbol("step", d, 1)
I_k = sp.Identity(k)

# R and F to second order in a step, with the outputs linearised (statement 24).
R = step.T * H_r * step / 2
F = (delta.T * J_f * step + (J_f * step).T * B * (J_f * step) / 2) / n
forecast = stationary(R - rho * F, step)

H_f = J_f.T * B * J_f / n
K_ff, K_af = J_f * H_r.I * J_f.T, J_a * H_r.I * J_f.T

# A 1-2-3 tanh network with cross-entropy, written out in symbols. θ has the order of `layers`.
theta, z = sp.Matrix(sp.symbols("theta:13", real=True)), sp.Matrix(sp.symbols("z:3", real=True))
x, label = sp.Symbol("x", real=True), sp.Matrix(sp.symbols("y:3", real=True))
hidden = (x * theta[:2, :] + theta[2:4, :]).applyfunc(sp.tanh)
outputs = theta[4:10, :].reshape(2, 3).T * hidden + theta[10:, :]
entropy = sp.log(sum(z.applyfunc(sp.exp))) - label.dot(z)

# Twelve rows, of which the first two are forgotten.
X = np.array([[-0.4, 1.1, -2, -1.5, -1, -0.5, 0, 0.3, 0.6, 1, 1.5, 2]]).T
y = np.array([2, 0, 0, 0, 1, 0, 1, 1, 2, 1, 2, 2])
FORGET, RETAIN, ALL = range(2), range(2, 12), range(12)
LAM, RHO = 0.02, 0.05
TRAINED = 1e-6
"""How closely a formula that assumes a stationary point holds, after training by iteration."""


@cache
def shipped(**options):
    """The package's split of the example."""
    return lv.split(lv.mlp(X, y, hidden=(2,), lam=LAM), [0, 1], **options)


def parameters(model):
    return np.concatenate([part.ravel() for layer in model.layers for part in layer])


def each(expression, point, rows):
    """An expression in θ, z, x and the one-hot label, at θ = `point`, for each of these rows."""
    forward, function = (_compiled(sp.ImmutableMatrix(e)) for e in (outputs, expression))
    given = [(point, X[i, 0], np.eye(3)[y[i]]) for i in rows]
    return np.array([function(*row, forward(*row, np.zeros(3)).ravel()) for row in given])


@cache
def _compiled(expression):
    return sp.lambdify([list(theta), x, list(label), list(z)], expression, cse=True)


@cache
def _derivatives():
    """Those of one row's loss by θ, taken directly and with no chain rule of ours."""
    slope = sp.Matrix([entropy.subs(zip(z, outputs, strict=True))]).jacobian(theta)
    return slope, slope.jacobian(theta), outputs.jacobian(theta)


def loss_gradient(point, rows):
    return each(_derivatives()[0], point, rows).sum(axis=0)[0] / len(y)


def loss_hessian(point, rows):
    return each(_derivatives()[1], point, rows).sum(axis=0) / len(y)


def jacobian(point, rows):
    return np.vstack(each(_derivatives()[2], point, rows))


def values_at(model, curvature="ggn"):
    """Every symbol of the local objectives, from the network above at this model's θ."""
    point, bend = parameters(model), sp.hessian(entropy, z)
    J_r = jacobian(point, RETAIN)
    ggn = J_r.T @ block_diag(*each(bend, point, RETAIN)) @ J_r / len(y)
    return Values({n: 12, k: 6, d: 13, a: 30, rho: RHO}) | {
        J_f: jacobian(point, FORGET),
        J_a: J_r,
        delta: each(entropy.diff(z), point, FORGET),
        B: block_diag(*each(bend, point, FORGET)),
        H_r: (ggn if curvature == "ggn" else loss_hessian(point, RETAIN)) + LAM * np.eye(13),
        leftover: loss_gradient(point, RETAIN) + LAM * point,
    }
