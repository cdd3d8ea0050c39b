"""Train a network to a stationary point: L-BFGS into a basin, then Newton's method within it.

SciPy's L-BFGS-B is not used. Its BLAS threads would stall NumPy's at every step, and it stops
when the loss no longer falls, at a gradient that still spoils a forecast (statement 28).
"""

from collections import deque
from contextlib import suppress
from functools import cached_property

import numpy as np

from leverage.linalg.arrays import EPS, Array, gaussian
from leverage.linalg.factors import cholesky
from leverage.linalg.krylov import Operator
from leverage.linalg.secant import Secants
from leverage.models.linearised import Batches, Linearised

STATIONARY = 1e-11
"""The gradient at which training stops, relative to the terms that cancel in it."""
BASIN = 1e-4
"""The gradient at which Newton's method takes over."""
SMALL = 2**24
"""Multiplications up to which the Gauss-Newton matrix itself is the cheapest preconditioner."""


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
    def precondition(self) -> Operator:
        model, size = self.rows.model, len(self.theta)
        if model.alpha and self.rows.outputs.size * size**2 <= SMALL:
            with suppress(np.linalg.LinAlgError):
                factor = cholesky(self.rows.gauss_newton(), 4 * model.alpha)
                return factor.solve(np.eye(size)).dot
        # Training gains from evening out the eigenvalues down to the penalty itself.
        return self.rows.preconditioner(model.alpha / 16) or np.asarray

    def along(self, direction: Array) -> "Point | None":
        """A better point, by backtracking. Where the value is lost in rounding, by its gradient."""
        slope, noise = float(self.gradient @ direction), 64 * EPS * abs(self.value)
        for length in (0.25**k for k in range(20)):
            new = Point(self.rows.batches, self.theta + length * direction)
            if -length * slope <= noise and not abs(new.value - self.value) > 16 * noise:
                return new if new.size < self.size else None
            if new.value <= self.value + 1e-4 * length * slope:
                return new
        return None


def _quasi_newton(here: Point, steps: int, progress: float) -> Point:
    """L-BFGS, until 50 steps lower the objective by less than this share."""
    secants, values = Secants(np.asarray, len(here.theta), rescale=True), deque([np.inf], 50)
    for count in range(steps):
        if here.left <= BASIN or values[0] - here.value <= progress * here.value:
            break
        if count in (0, 10, 30) or count % 100 == 0:
            secants.solve = here.precondition
        if not count:
            secants.scale = 1 / (float(np.linalg.norm(secants.solve(here.gradient))) + 1e-300)
        if (new := here.along(secants.step(here.gradient))) is None:
            break
        step, change = new.theta - here.theta, new.gradient - here.gradient
        if step @ change > 0:
            secants.learn(step, change)
        else:  # the objective is concave along this step, so the next may be longer
            secants.order.clear()
            secants.scale *= 2
        here = new
        values.append(here.value)
    return here


def _newton_step(here: Point, budget: int, precondition: Operator) -> tuple[Array, int]:
    """Conjugate gradients, cut short at negative curvature; and the products that it took."""
    data, model = here.rows.curvature(hessian=True), here.rows.model
    goal = here.size * max(min(0.1, here.left**0.5), 0.1 * STATIONARY / here.left)
    step, residual = np.zeros(len(here.theta)), -here.gradient
    direction = precondition(residual)
    square = float(residual @ direction)
    for used in range(1, budget + 1):
        image = data(direction) + model._penalise(direction)
        bend = float(direction @ image)
        if not bend > 0:  # a saddle, which a long step leaves soonest
            reach = np.linalg.norm(here.theta) / (10 * np.linalg.norm(direction) + 1e-300)
            return step + reach * direction, used
        step, residual = step + square / bend * direction, residual - square / bend * image
        if np.linalg.norm(residual) <= goal:
            return step, used
        scaled = precondition(residual)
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
    if not steps or here.left <= STATIONARY:
        return here
    budget, precondition = 10 * steps, here.precondition
    if smooth and here.left <= 10 * BASIN:
        # Twin units stay twins under every step, and so may end on a saddle. A nudge as small as
        # what is left of the gradient lets conjugate gradients see its negative curvature.
        nudge = gaussian(len(theta)) * here.size / len(theta) ** 0.5
        here = Point(batches, here.theta + precondition(nudge))
    while here.left > STATIONARY and budget > 0:
        if here.left > 10 * BASIN:
            precondition = here.precondition
        step, used = _newton_step(here, min(budget, 1000 if smooth else 200), precondition)
        new, budget = here.along(step), budget - used
        if new is None or not (smooth or new.size < here.size / 2):
            break
        here = new
    return here
