"""Train a network to a stationary point: L-BFGS into a basin, then Newton's method within it.

SciPy's L-BFGS-B is not used. Its BLAS threads would stall NumPy's at every step, and it stops
when the loss no longer falls, at a gradient that still spoils a forecast (statement 28).
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property

import numpy as np

from leverage.linalg.arrays import EPS, Array
from leverage.models.linearised import Batches, Linearised

STATIONARY = 1e-11
"""The gradient at which training stops, relative to the terms that cancel in it."""


class Point:
    """The summed, penalised objective at θ."""

    def __init__(self, batches: Batches, theta: Array) -> None:
        self.theta, self.rows = theta, Linearised(batches, theta)
        self.pull = batches.model._penalise(theta)
        self.value = float(batches.weights @ self.rows.losses + theta @ self.pull / 2)

    @cached_property
    def gradient(self) -> Array:
        return np.asarray(self.rows.gradient() + self.pull)

    @cached_property
    def size(self) -> float:
        return float(np.linalg.norm(self.gradient))

    @cached_property
    def left(self) -> float:
        """The gradient, relative to the penalty's pull and to that of the rows one by one."""
        pulls = self.rows.batches.weights[:, None] * self.rows.delta
        return self.size / float(np.linalg.norm(self.pull) + np.linalg.norm(pulls) + 1e-300)

    @cached_property
    def precondition(self) -> Callable[[Array], Array]:
        return self.rows.preconditioner(self.rows.model.alpha) or np.asarray

    def along(self, direction: Array) -> "Point | None":
        """A better point, by backtracking. Where the value is lost in rounding, by its gradient."""
        slope, noise = float(self.gradient @ direction), 64 * EPS * abs(self.value)
        for length in 0.25 ** np.arange(20):
            new = Point(self.rows.batches, self.theta + length * direction)
            if -length * slope <= noise:
                return new if new.size < self.size else None
            if new.value <= self.value + 1e-4 * length * slope:
                return new
        return None


def _quasi_newton(here: Point, steps: int, progress: float) -> Point:
    """L-BFGS, until 50 steps lower the objective by less than this share."""
    pairs: deque[tuple[Array, Array]] = deque(maxlen=10)
    values = deque([np.inf], maxlen=50)
    for count in range(steps):
        if here.left <= 1e-4 or values[0] - here.value <= progress * here.value:
            break
        if count in (0, 10, 30) or count % 100 == 0:
            precondition = here.precondition
        if not count:
            scale = 1 / (float(np.linalg.norm(precondition(here.gradient))) + 1e-300)
        direction, shares = -here.gradient, []
        for step, change in reversed(pairs):
            shares.append(step @ direction)
            direction -= shares[-1] * change
        direction = scale * precondition(direction)
        for (step, change), share in zip(pairs, reversed(shares), strict=True):
            direction += (share - change @ direction) * step
        if (new := here.along(direction)) is None:
            break
        step, change = new.theta - here.theta, new.gradient - here.gradient
        if (bend := float(step @ change)) > 0:
            scale = bend / float(change @ precondition(change))
            pairs.append((step / bend**0.5, change / bend**0.5))
        else:  # the objective is concave along this step, so the next may be longer
            pairs.clear()
            scale *= 2
        here = new
        values.append(here.value)
    return here


def _newton_step(here: Point, budget: int) -> tuple[Array, int]:
    """Conjugate gradients, cut short at negative curvature; and the products that it took."""
    data, model = here.rows.curvature(hessian=True), here.rows.model
    goal = here.size * max(min(0.1, here.left**0.5), 0.1 * STATIONARY / here.left)
    step, residual = np.zeros(len(here.theta)), -here.gradient
    direction = here.precondition(residual)
    square = float(residual @ direction)
    for used in range(1, budget + 1):
        image = data(direction) + model._penalise(direction)
        bend = float(direction @ image)
        length = square / (abs(bend) + 1e-300)  # downhill, whatever the sign of the curvature
        step, residual = step + length * direction, residual - length * image
        if not bend > 0 or np.linalg.norm(residual) <= goal:
            return step, used
        scaled = here.precondition(residual)
        before, square = square, float(residual @ scaled)
        direction = scaled + square / before * direction
    return step, budget


@np.errstate(over="ignore", invalid="ignore")  # a trial step that overflows is only too long
def train(batches: Batches, theta: Array, steps: int, smooth: bool) -> Point:
    """Where training from θ ends, after at most `steps` steps and ten times as many products.

    An objective that is not smooth usually has its minimum on a kink. Then Newton's method gives
    up at its first step that does not halve the gradient.
    """
    here = _quasi_newton(Point(batches, theta), steps, 1e-8 if smooth else 1e-5)
    budget = 10 * steps
    while here.left > STATIONARY and budget > 0:
        step, used = _newton_step(here, min(budget, 1000 if smooth else 200))
        new, budget = here.along(step), budget - used
        if new is None or not (smooth or new.size < here.size / 2):
            break
        here = new
    return here
