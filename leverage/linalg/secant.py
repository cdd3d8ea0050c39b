"""The two parts of a quasi-Newton step on a convex function: its direction and its length."""

from collections import deque
from collections.abc import Callable

import numpy as np

from leverage.linalg.arrays import Array


class Secants:
    """L-BFGS: a stand-in for the inverse Hessian, corrected by the latest steps."""

    def __init__(self, solve: Callable[[Array], Array], rescale: bool = False) -> None:
        self.solve, self.rescale, self.scale = solve, rescale, 1.0
        self.pairs: deque[tuple[Array, Array, float]] = deque(maxlen=20)

    def learn(self, step: Array, change: Array) -> None:
        """Note that the gradient changed by this much over this step."""
        bend = float(np.vdot(step, change))
        if bend > 0:
            self.pairs.append((step, change, bend))
            if self.rescale:
                self.scale = bend / np.vdot(change, self.solve(change))

    def step(self, gradient: Array) -> Array:
        shares = []
        for step, change, bend in reversed(self.pairs):
            shares.append(np.vdot(step, gradient) / bend)
            gradient = gradient - shares[-1] * change
        out = self.scale * self.solve(gradient)
        for step, change, bend in self.pairs:
            out += (shares.pop() - np.vdot(change, out) / bend) * step
        return -out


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
