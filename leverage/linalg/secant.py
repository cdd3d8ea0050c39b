"""The two parts of a quasi-Newton step on a convex function: its direction and its length."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import blas

from leverage.linalg.arrays import Array

MEMORY = 16


class Secants:
    """L-BFGS: a stand-in for the inverse Hessian, corrected by the latest steps.

    Its two loops are solves with the triangle of sᵢ·yⱼ, i ≤ j, so long vectors meet only BLAS.

    Attributes:
        order: The rows of `steps` and `changes` that are in use, the oldest first.
    """

    def __init__(self, solve: Callable[[Array], Array], size: int, rescale: bool = False) -> None:
        self.solve, self.rescale, self.scale = solve, rescale, 1.0
        self.steps, self.changes = np.empty((2, MEMORY, size))
        self.bends = np.zeros((MEMORY, MEMORY))
        self.order: list[int] = []

    def learn(self, step: Array, change: Array) -> None:
        """Note that the gradient changed by this much over this step."""
        bend = float(np.vdot(step, change))
        if bend > 0:
            new = self.order.pop(0) if len(self.order) == MEMORY else len(self.order)
            self.order.append(new)
            self.steps[new], self.changes[new] = step.ravel(), change.ravel()
            self.bends[: len(self.order), new] = self.steps[: len(self.order)] @ self.changes[new]
            self.bends[new, new] = bend
            if self.rescale:
                self.scale = bend / np.vdot(change, self.solve(change))

    def step(self, gradient: Array) -> Array:
        if not self.order:
            return -self.scale * self.solve(gradient)
        order, shape = np.array(self.order), gradient.shape
        steps, changes, back = self.steps[: len(order)], self.changes[: len(order)], order.argsort()
        bends = self.bends[order[:, None], order]
        shares = blas.dtrsv(bends, (steps @ gradient.ravel())[order])
        out = self.scale * self.solve(gradient - (shares[back] @ changes).reshape(shape)).ravel()
        mix = blas.dtrsv(bends, bends.diagonal() * shares - (changes @ out)[order], trans=1)
        return np.reshape(-out - mix[back] @ steps, shape)


def flatten(slope: Callable[[float], float], enough: float) -> float:
    """A t > 0 with −enough ≤ slope(t) ≤ 0, or else the last t before the slope turns positive.

    It never passes the minimum, so the function falls, and no values are compared: their
    differences drown in rounding long before the slope does.
    """
    low, high, t, leap = 0.0, np.inf, 1.0, 2.0
    while low < t < high:
        value = slope(t)
        if -enough <= value <= 0:
            return t
        low, high = (t, high) if value < 0 else (low, t)
        if high == np.inf:
            t *= 2
        elif low:
            t = low**0.5 * high**0.5 if high > 4 * low else (low + high) / 2
        else:
            t, leap = t / leap, min(leap * leap, 1e20)
    return low
