"""A fully connected network in NumPy, with its Jacobian and Hessian products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from leverage.linalg.arrays import Array
from leverage.linalg.kronecker import kronecker
from leverage.models.base import Tape
from leverage.models.losses import Loss

ACTIVATIONS = ("tanh", "relu")


def drawn_cotangent(loss: Loss, outputs: Array, weights: Array) -> Array:
    """For each row, one random cotangent of covariance w B, which stands for its curvature."""
    (k, c), rng = outputs.shape, np.random.default_rng(0)
    draws = []
    for part in np.array_split(outputs, min(k, 1 + k * c * c // 2**20)):
        roots = loss.root(part, np.broadcast_to(np.eye(c), (len(part), c, c)))
        draws.append(np.einsum("kr,krc->kc", rng.choice([-1.0, 1.0], part.shape), roots))
    return np.asarray(np.sqrt(weights)[:, None] * np.concatenate(draws))


@dataclass(frozen=True)
class Network:
    """Layers of these sizes, the input first. θ is flat: each layer's weights, then its biases."""

    sizes: tuple[int, ...]
    activation: str

    def __str__(self) -> str:
        return f"{'-'.join(map(str, self.sizes))} {self.activation} network"

    @cached_property
    def _spans(self) -> list[tuple[slice, tuple[int, int]]]:
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(self.sizes)]
        edges = pairwise(accumulate(map(prod, shapes), initial=0))
        return [(slice(*ends), shape) for ends, shape in zip(edges, shapes, strict=True)]

    @property
    def size(self) -> int:
        return int(self._spans[-1][0].stop)

    def blocks(self, theta: Array) -> list[Array]:
        """Views of each layer as (fan_in + 1, fan_out), biases last, along the last axis of θ."""
        return [theta[..., span].reshape(theta.shape[:-1] + shape) for span, shape in self._spans]

    def layers(self, theta: Array) -> list[tuple[Array, Array]]:
        """Views of each layer's weights (fan_in, fan_out) and biases."""
        return [(block[..., :-1, :], block[..., -1, :]) for block in self.blocks(theta)]

    def initial(self, rng: np.random.Generator) -> Array:
        """He initialisation for ReLU and LeCun's for tanh, with zero biases."""
        theta, gain = np.zeros(self.size), 2.0 if self.activation == "relu" else 1.0
        for weights, _ in self.layers(theta):
            weights[:] = rng.normal(0, (gain / len(weights)) ** 0.5, weights.shape)
        return theta


def _times(rows: Array, matrix: Array) -> Array:
    """rows @ matrix in column order, where NumPy and OpenBLAS are faster with few columns."""
    out: Array = matrix.T.dot(rows.T).T
    return out


class NetworkTape(Tape):
    """A forward pass. `inputs` holds what each layer received."""

    def __init__(self, network: Network, theta: Array, x: Array) -> None:
        self.network, self.layers, self.inputs = network, network.layers(theta), [x]
        for weights, biases in self.layers[:-1]:
            z = _times(self.inputs[-1], weights)
            z += biases
            tanh = network.activation == "tanh"
            self.inputs.append(np.tanh(z, out=z) if tanh else np.maximum(z, 0.0, out=z))
        self.outputs = _times(self.inputs[-1], self.layers[-1][0]) + self.layers[-1][1]
        self._bent: tuple[Array, list[tuple[Array, Array | None]]] | None = None

    @cached_property
    def slopes(self) -> list[Array]:
        """The derivative of each hidden layer's activation."""
        tanh = self.network.activation == "tanh"
        return [1 - a * a if tanh else (a > 0).astype(a.dtype) for a in self.inputs[1:]]

    def _forward(self, steps: list[tuple[Array, Array]]) -> list[Array]:
        """The change of each hidden layer's activations, and last that of the outputs."""
        changes: list[Array] = []
        for index, (weights, biases) in enumerate(steps):
            change = _times(self.inputs[index], weights)
            change += biases
            if index:
                change += _times(changes[-1], self.layers[index][0])
            if index < len(self.slopes):
                change *= self.slopes[index]
            changes.append(change)
        return changes

    def _backward(self, cotangent: Array) -> list[Array]:
        """The cotangent of each layer's outputs, before its activation."""
        cotangents = [np.asfortranarray(cotangent)]
        for (weights, _), slope in zip(self.layers[:0:-1], self.slopes[::-1], strict=True):
            cotangents.append(_times(cotangents[-1], weights.T))
            cotangents[-1] *= slope
        return cotangents[::-1]

    def _collected(self, cotangents: list[Array]) -> Array:
        """The gradient by θ, from those."""
        parts = []
        for inputs, cotangent in zip(self.inputs, cotangents, strict=True):
            parts += [cotangent.T.dot(inputs).T, cotangent.sum(axis=0)]
        return np.concatenate(parts, axis=None)

    def push(self, step: Array) -> Array:
        return self._forward(self.network.layers(step))[-1]

    def pull(self, cotangent: Array) -> Array:
        return self._collected(self._backward(cotangent))

    def product(self, step: Array, middle: Callable[[Array], Array], delta: Array | None) -> Array:
        if delta is None:
            return super().product(step, middle, None)
        # Differentiate the backward pass of δ along the step (Pearlmutter's trick).
        if self._bent is None or self._bent[0] is not delta:
            deltas, tanh = self._backward(delta)[1:], self.network.activation == "tanh"
            above = zip(deltas, self.inputs[1:], self.layers[1:], strict=True)
            self._bent = (
                delta,
                [(d, 2 * a * _times(d, w.T) if tanh else None) for d, a, (w, _) in above],
            )
        steps = self.network.layers(step)
        changes = self._forward(steps)
        moved, extra = [np.asfortranarray(middle(changes[-1]))], []
        for index, (upper, bend) in reversed(list(enumerate(self._bent[1]))):
            lower = _times(moved[-1], self.layers[index + 1][0].T)
            lower += _times(upper, steps[index + 1][0].T)
            lower *= self.slopes[index]
            if bend is not None:
                lower -= bend * changes[index]
            moved.append(lower)
            extra.append(changes[index].T.dot(upper))
        out = self._collected(moved[::-1])
        for (weights, _), more in zip(self.network.layers(out)[1:], extra[::-1], strict=True):
            weights += more
        return out

    def preconditioner(self, loss: Loss, weights: Array, shift: float) -> Callable[[Array], Array]:
        cotangents = self._backward(drawn_cotangent(loss, self.outputs, weights))
        solves = [
            kronecker(np.column_stack([inputs, np.ones(len(inputs))]), cotangent, shift)
            for inputs, cotangent in zip(self.inputs, cotangents, strict=True)
        ]

        def solve(step: Array) -> Array:
            blocks = zip(solves, self.network.blocks(step), strict=True)
            return np.concatenate([solve(block) for solve, block in blocks], axis=None)

        return solve

    def jacobian(self) -> Array:
        k, c = self.outputs.shape
        out, cotangent = np.empty((k, c, self.network.size)), np.broadcast_to(np.eye(c), (k, c, c))
        for index, (weights, biases) in reversed(list(enumerate(self.network.layers(out)))):
            np.multiply(self.inputs[index][:, None, :, None], cotangent[:, :, None], out=weights)
            biases[:] = cotangent
            if index:
                cotangent = (cotangent @ self.layers[index][0].T) * self.slopes[index - 1][:, None]
        return out
