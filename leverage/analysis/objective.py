"""A method's objective R − rho F as a run sees it: its gradient, and the figures of a trace."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from leverage.analysis.forecast import projector, weights_at
from leverage.analysis.local import Local, rms
from leverage.analysis.ridge import Exact
from leverage.linalg.arrays import Array
from leverage.linalg.problem import Frame
from leverage.methods import Method, Reweighting
from leverage.models.linearised import Linearised

HUGE = 1e100
"""A loss or a parameter past this size has overflowed, for all purposes."""


class DivergedError(ArithmeticError):
    """Ends a run, whose result says so."""


class Stretch(NamedTuple):
    """k recorded steps in a row."""

    steps: Array  # (k,)
    thetas: Sequence[Array]
    figures: Array  # (4, k): the forget loss, the two RMS gaps, and the norm of the gradient


class Objective:
    """For any model. Gradients are those of the mean over all n rows.

    Attributes:
        free: The projection onto the directions in which the method may move.
        length: How many steps to record at once.
    """

    length = 1

    def __init__(self, local: Local, method: Method) -> None:
        self.local, self.method, self.n = local, method, local.original.n
        self.free, self.rho = projector(local, method), float(method.rho)

    def pushes(self, losses: Array) -> Array:
        """rho times the method's weight, for forget rows with these losses."""
        if not losses.max() < HUGE:
            raise DivergedError
        return self.rho * weights_at(self.local, self.method, losses)

    def at(self, theta: Array) -> tuple[Array, Any]:
        """The gradient, and what `figures` needs of this pass over the rows."""
        forget = Linearised(self.local.forget_rows, theta)
        pushed = forget.gradient(self.pushes(forget.losses))
        gradient, rms_retain = self.local.retained(theta)
        return self.free(gradient - pushed) / self.n, (forget, rms_retain)

    def drawn(self, theta: Array, size: int, rng: np.random.Generator) -> Array:
        """An unbiased gradient from this many retained rows and as many forget rows."""
        local, model, m = self.local, self.local.original, len(self.local.gone)

        def draw(total: int) -> Array:
            return np.sort(rng.choice(total, min(size, total), replace=False))

        forget = Linearised(local.forget_rows, theta)
        pushes, block = self.pushes(forget.losses), local.rest.take(draw(self.n - m))
        tape, drawn = model._tape(theta, block.x), np.bincount(draw(m), minlength=m)
        delta = block.weighted(model._loss.gradient(tape.outputs, block.y))
        gradient = (self.n - m) / len(delta) * tape.pull(delta) + model._penalise(theta)
        return self.free(gradient - forget.gradient(pushes * drawn * m / drawn.sum())) / self.n

    def figures(self, notes: Sequence[Any]) -> Array:
        """The forget loss and the two RMS gaps for each of k notes, of shape (3, k)."""
        reference = self.local.at_forget.outputs
        return np.transpose(
            [(rows.losses.mean(), rms(rows.outputs - reference), other) for rows, other in notes]
        )


class RidgeObjective(Objective):
    """For ridge, where all is linear in the step from the retrained model."""

    local: Exact

    def __init__(self, local: Exact, method: Method) -> None:
        super().__init__(local, method)
        self.origin, self.rows = local.retrained._theta, local.unshifted(local.design)
        self.penalty = local.solution.problem.penalty[:, None]
        self.length = min(1 + 2**20 // (self.origin.size + local.delta.size), 256)
        varies = isinstance(method, Reweighting) and not (method.frozen or method._constant)
        self.fixed = None
        if not varies:
            weights = local.weights * weights_at(local, method, local.losses())
            self.fixed = self.rho * weights[:, None]

    @cached_property
    def affine(self) -> tuple[Array, Array]:
        """M and b in the gradient M step − b, for fixed weights (statement 17)."""
        assert self.fixed is not None
        pushed, local = (self.fixed * self.rows).T, self.local
        matrix = local.curvature + np.diagflat(self.penalty) - pushed @ self.rows
        return matrix / self.n, pushed @ local.delta / self.n

    def pushed(self, gaps: Array) -> Array:
        """The forget rows' weighted residuals, when their outputs have these gaps."""
        if (weights := self.fixed) is None:
            weights = (self.local.weights * self.pushes(self.local.losses(gaps)))[:, None]
        return np.asarray(weights * (self.local.delta + gaps))

    def at(self, theta: Array) -> tuple[Array, Any]:
        step = theta - self.origin
        if self.fixed is not None:
            matrix, constant = self.affine
            return self.free(matrix.dot(step) - constant), step
        gradient = self.local.curvature.dot(step) + self.penalty * step
        gradient -= self.rows.T.dot(self.pushed(self.rows.dot(step)))
        return self.free(gradient) / self.n, step

    def figures(self, notes: Sequence[Any]) -> Array:
        local, steps = self.local, np.asarray(notes)
        k, p, c = steps.shape
        # Later steps may overflow; they must not send the earlier ones to a pass over the rows.
        finite = np.abs(steps).max(axis=(1, 2)) < HUGE
        columns = np.where(finite[:, None], steps.swapaxes(0, 1), 0.0).reshape(p, k * c)
        shifted = local.frame.shifted(columns).reshape(p, k, c).swapaxes(0, 1)
        gaps = local.push_forget(shifted)
        losses = np.where(finite, local.losses(gaps).mean(axis=1), np.inf)
        return np.array([losses, rms(gaps, axis=(1, 2)), local.rms_retain(shifted)])


class WideObjective(RidgeObjective):
    """For ridge without a Gram matrix, but with rows in memory: two products with them a step."""

    def __init__(self, local: Exact, method: Method, retained: Array) -> None:
        super().__init__(local, method)
        self.frame = Frame(local.frame.lead)
        self.x = np.concatenate([self.rows[:, self.frame.lead :], retained])
        self.weights = np.append(local.weights, local.retain_rows.weights)[:, None]

    def at(self, theta: Array) -> tuple[Array, Any]:
        step, m = theta - self.origin, len(self.rows)
        gaps = self.frame.times(self.x, step)
        pulls = self.weights * gaps
        pulls[:m] = -self.pushed(gaps[:m])
        step *= self.penalty
        step += self.frame.transposed_times(self.x, pulls)
        return self.free(step) / self.n, gaps

    def figures(self, notes: Sequence[Any]) -> Array:
        parts = np.split(np.array(notes), [len(self.rows)], axis=1)
        losses = self.local.losses(parts[0]).mean(axis=1)
        return np.array([losses, *(rms(part, axis=(1, 2)) for part in parts)])


def objective_of(local: Local, method: Method) -> Objective:
    if isinstance(local, Exact):
        if local.solution.gram is not None:
            return RidgeObjective(local, method)
        if isinstance(kept := local.retain_rows.kept, np.ndarray):
            return WideObjective(local, method, kept)
    return Objective(local, method)
