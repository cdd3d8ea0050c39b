"""A fully connected network in NumPy, with its Jacobian and Hessian products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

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

    @property
    def size(self) -> int:
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self.sizes))

    def layers(self, theta: Array) -> list[tuple[Array, Array]]:
        """Views of each layer's weights (fan_in, fan_out) and biases, along the last axis of θ."""
        layers, start = [], 0
        for fan_in, fan_out in pairwise(self.sizes):
            stop = start + fan_in * fan_out
            weights = theta[..., start:stop].reshape(*theta.shape[:-1], fan_in, fan_out)
            layers.append((weights, theta[..., stop : stop + fan_out]))
            start = stop + fan_out
        return layers

    def initial(self, rng: np.random.Generator) -> Array:
        """He initialisation for ReLU and LeCun's for tanh, with zero biases."""
        theta, gain = np.zeros(self.size), 2.0 if self.activation == "relu" else 1.0
        for weights, _ in self.layers(theta):
            weights[:] = rng.normal(0, (gain / len(weights)) ** 0.5, weights.shape)
        return theta


class NetworkTape(Tape):
    """A forward pass. `inputs` holds what each layer received."""

    def __init__(self, network: Network, theta: Array, x: Array) -> None:
        self.network, self.layers, self.inputs = network, network.layers(theta), [x]
        for weights, biases in self.layers[:-1]:
            z = self.inputs[-1] @ weights
            z += biases
            tanh = network.activation == "tanh"
            self.inputs.append(np.tanh(z, out=z) if tanh else np.maximum(z, 0.0, out=z))
        self.outputs = self.inputs[-1] @ self.layers[-1][0] + self.layers[-1][1]

    @cached_property
    def slopes(self) -> list[Array]:
        """The derivative of each hidden layer's activation."""
        tanh = self.network.activation == "tanh"
        return [1 - a * a if tanh else (a > 0).astype(a.dtype) for a in self.inputs[1:]]

    def _forward(self, step: Array) -> list[Array]:
        """The change of each hidden layer's activations, and last that of the outputs."""
        changes: list[Array] = []
        for index, (weights, biases) in enumerate(self.network.layers(step)):
            change = (weights.T @ self.inputs[index].T).T + biases  # OpenBLAS's faster order
            if index:
                change += changes[-1] @ self.layers[index][0]
            changes.append(change * self.slopes[index] if index < len(self.slopes) else change)
        return changes

    def push(self, step: Array) -> Array:
        return self._forward(step)[-1]

    def pull(self, cotangent: Array) -> Array:
        out = np.empty(self.network.size)
        for index, (weights, biases) in reversed(list(enumerate(self.network.layers(out)))):
            weights[:], biases[:] = (cotangent.T @ self.inputs[index]).T, cotangent.sum(axis=0)
            if index:
                cotangent = (cotangent @ self.layers[index][0].T) * self.slopes[index - 1]
        return out

    def product(self, step: Array, middle: Callable[[Array], Array], delta: Array | None) -> Array:
        if delta is None:
            return super().product(step, middle, None)
        # Differentiate the backward pass of δ along the step (Pearlmutter's trick).
        changes, steps = self._forward(step), self.network.layers(step)
        out, moved = np.empty(self.network.size), middle(changes[-1])
        for index, (weights, biases) in reversed(list(enumerate(self.network.layers(out)))):
            weights[:], biases[:] = (moved.T @ self.inputs[index]).T, moved.sum(axis=0)
            if index:
                own, slope, change = (
                    self.layers[index][0],
                    self.slopes[index - 1],
                    changes[index - 1],
                )
                weights += change.T @ delta
                back = delta @ own.T
                moved = (moved @ own.T + delta @ steps[index][0].T) * slope
                if self.network.activation == "tanh":
                    moved -= 2 * self.inputs[index] * change * back
                delta = back * slope
        return out

    def preconditioner(self, loss: Loss, weights: Array, shift: float) -> Callable[[Array], Array]:
        cotangent, solves = drawn_cotangent(loss, self.outputs, weights), []
        for index in reversed(range(len(self.layers))):
            inputs = np.column_stack([self.inputs[index], np.ones(len(cotangent))])
            solves.append(kronecker(inputs, cotangent, shift))
            if index:
                cotangent = (cotangent @ self.layers[index][0].T) * self.slopes[index - 1]

        def solve(step: Array) -> Array:
            layers = zip(reversed(solves), self.network.layers(step), strict=True)
            return np.concatenate([solve(np.vstack(layer)).ravel() for solve, layer in layers])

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
