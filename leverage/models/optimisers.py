"""First-order optimisers: each turns a gradient into the change to subtract from θ."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from leverage.linalg.arrays import Array

Optimiser = Callable[[Array], Array]


def descent(lr: float) -> Optimiser:
    """Plain gradient descent."""
    return lambda gradient: lr * gradient


@dataclass
class Adam:
    """Adam (Kingma and Ba), with decay rates 0.9 and 0.999 and epsilon 1e-8."""

    lr: float
    steps: int = 0
    mean: Array | float = 0.0
    square: Array | float = 0.0

    def __call__(self, gradient: Array) -> Array:
        self.steps += 1
        self.mean = 0.9 * self.mean + 0.1 * gradient
        self.square = 0.999 * self.square + 0.001 * gradient**2
        spread = np.sqrt(self.square / (1 - 0.999**self.steps))
        return np.asarray(self.lr / (1 - 0.9**self.steps) * self.mean / (spread + 1e-8))


OPTIMISERS: dict[str, Callable[[float], Optimiser]] = {"gd": descent, "adam": Adam}
