"""The exact form: ridge, whose outputs share one K and whose retained rows are a Gram matrix."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property

import numpy as np

from leverage.analysis.local import Points, Push
from leverage.analysis.retained import Retained
from leverage.analysis.whitened import Directions, Whitened
from leverage.data.rows import Rows
from leverage.errors import PrecisionError, UnstableError
from leverage.linalg import outside, solvers
from leverage.linalg.arrays import EPS, Array, check_size, gaussian
from leverage.linalg.factors import Factor, Woodbury, cholesky, thin
from leverage.linalg.implicit import Implicit, Spanned
from leverage.linalg.solution import MAX_DEFECT, TOLERANCE, Solution
from leverage.linalg.solvers.dual import Kernel
from leverage.linalg.spectrum import Spectrum, largest, squared_norm
from leverage.linalg.subspace import Completed
from leverage.models.ridge import Ridge

GAP_TOLERANCE = 1e-9
"""The estimated relative error up to which a gap is answered without reading retained rows."""
FEW = 1024
"""Forget rows up to which a dense system in them is cheap."""


class Exact(Whitened):
    """A split of a ridge model. Steps are in the frame of the retrained solution."""

    exact, reference = True, "exact retraining"
    original: Ridge
    retrained: Ridge

    def __init__(self, model: Ridge, gone: Rows, rest: Rows, ranks: Array, solver: str) -> None:
        check_size(gone.shape, "The forget rows", "model.forget(rows) reads them in blocks.")
        self.original, self.gone, self.rest, self.forget = model, gone, rest, gone.dense()
        self.weights = np.ones(len(gone)) if self.forget.w is None else self.forget.w
        solution = model._without(gone, rest, ranks, solver, solves=len(gone))
        self._settle(solution)
        self.retrained = model._holding(self.solution, gone)
        self.reference = model._qualified(self.reference)

    def _settle(self, solution: Solution) -> None:
        # Coefficients can be refined where their factor cannot, so leverage has its own check.
        while not self._whiten(solution):
            fresh = solution.solver in ("cholesky", "dual")
            solution = solvers.fit(solution.problem, "qr" if fresh else "auto")
        self.outputs, self.residual_error = solution.residual(self.forget, GAP_TOLERANCE)
        self._norms = Retained(self.original._at_hand, solution, self.design, GAP_TOLERANCE)
        self.targets = np.zeros_like(self.outputs)
        self.drift = np.zeros((self.white.shape[2], self.original._width))

    @cached_property
    def _factored(self) -> "Exact":
        """With a stored factor, for a job that would take a solve for each of many directions."""
        other = copy(self)
        other._settle(solvers.fit(self.solution.problem))
        return other

    @np.errstate(all="ignore")
    def _whiten(self, solution: Solution) -> bool:
        """Take up a solution, and say whether its leverages are as accurate as they can be."""
        self.solution, self.frame, self.factor = solution, solution.problem.frame, solution.factor
        self.design, space = self.frame.design(self.forget.x), solution.space
        self.unbounded = False
        if space is not None and space.excludes(self.design):
            if self.original.alpha:
                self.factor = Completed(space, solution.factor, self.original.alpha)
            self.unbounded = not self.original.alpha
        white = self._whitened()
        # A row at right angles to the span has no leverage in it, and so no relative error.
        seen = self.design * white.any(1, keepdims=True) if self.unbounded else self.design
        self.white, self.error = white[:, None], solution.leverage_error(seen, white)
        trusted = GAP_TOLERANCE / 4  # room for an estimate that comes out low
        if not solution.orthogonal and not (self.error <= trusted and solution.defect <= 1e-8):
            return False
        if not np.abs(white).max(initial=0.0) < 1e150:
            raise PrecisionError(
                "The leverage of a forget row is outside the range of float64. Raise alpha; "
                "model.forget(rows) works as it is."
            )
        self.spectrum = Spectrum.of(self.roots(self.white, self.weights))
        if self.spectrum.limit < np.inf:
            top = self.weights * (white @ self.spectrum.basis[:, 0]) / self.spectrum.values[0]
            self.error = max(
                self.error, solution.leverage_error((top @ self.design)[None], (top @ white)[None])
            )
            if solution.gram is not None and self.factor is solution.factor:
                self.error = max(self.error, solution.mode_error(self.spectrum.basis[:, 0]))
        if self.error <= (TOLERANCE if self.rest.readable else GAP_TOLERANCE):
            return True
        close = (
            solution.defect <= MAX_DEFECT if solution.orthogonal else self.error <= GAP_TOLERANCE
        )
        return (close and self._sharpen()) or solution.orthogonal

    def _whitened(self) -> Array:
        factor, solution = self.factor, self.solution
        if isinstance(factor, Woodbury) and self.forget.w is None:
            return factor.extend(factor.white)  # the deletion has whitened these rows
        if isinstance(factor, Implicit):
            self.factor = factor.spanned(self.design)
            return self.factor.white
        white = factor.whiten(self.design)
        if isinstance(factor, Completed):
            lost = outside.rounding(factor, solution.scale, white)
            if lost > (TOLERANCE if self.rest.readable else GAP_TOLERANCE):
                return outside.whiten(factor, solution.problem, self.forget.x)
        return white

    def _sharpen(self) -> bool:
        """Correct the eigenvalue behind rho_max in one pass, if Rayleigh-Ritz squares its error."""
        (values, basis), problem = self.spectrum, self.solution.problem
        if not values.any():
            return True
        steps = self.factor.unwhiten(basis[:, values >= 0.999 * values[0]])
        # Under a tiny penalty, the rounding of a step can have more curvature than the step.
        noise = 4 * EPS * np.linalg.norm(self.solution.scale[:, None] * steps)
        if not noise**2 < self.error * 1e-4:
            return False
        curvature = (problem.penalty * steps.T) @ steps
        curvature += problem.squares(steps, weighted=True, pairs=True)
        top = squared_norm(
            cholesky(curvature).whiten(self.forget.weighted(self.design @ steps, 0.5))
        )
        self.spectrum = Spectrum(np.append(top, np.minimum(values[1:], top)), basis)
        return True

    @property
    def block(self) -> int:
        return 1

    def roots(self, white: Array, weights: Array) -> Array:
        return np.asarray(np.sqrt(weights)[:, None] * white[:, 0])

    @cached_property
    def _all_in_span(self) -> bool:
        """Whether every retained row has weight enough to lie in the span that the factor knows.

        A step outside it grows as 1 / alpha, and such rows would see nothing but its rounding.
        """
        weights = self.rest.targets()[1] if self.rest.weighted and self.rest.readable else None
        if weights is None:
            return not self.rest.weighted
        return bool(weights.min() >= 1e-4 * weights.max())

    def spanned(self) -> tuple[Factor, Array]:
        if isinstance(self.factor, Completed) and self._all_in_span:
            return self.factor.restricted, self.flat[:, len(self.factor.space.scale) :]
        return super().spanned()

    def known_cross_kernel(self) -> Array | None:
        """In the dual form, a whitened row ends with its weighted leverages on retained rows."""
        if isinstance(self.factor, Kernel) and self._all_in_span:
            duals = self.flat[:, self.rest.shape[1] :]
            return np.asarray((self.original.n * duals / self.factor.root).T)
        return None

    def runs_away(self, weights: Array) -> bool:
        """Whether a row with weight moves a direction that nothing holds, so that rho_max is 0."""
        space, pushed = self.solution.space, self.design[self.weights * weights > 0]
        return self.unbounded and space is not None and len(pushed) > 0 and space.excludes(pushed)

    def check_kernel(self) -> None:
        if self.unbounded:
            raise UnstableError(
                "K does not exist: with alpha=0, a forget row lies outside the span of the "
                "retained rows. Fit with alpha above 0; split.retrained is right as it is.",
                0.0,
            )

    def solve(self, rhos: Array, push: Push) -> Points:
        if self.unbounded and self.runs_away(np.ones(1) if push.weight is None else push.weight):
            return self.nowhere()
        if push.fixed is not None and isinstance(self.factor, Spanned):
            return self._factored.solve(rhos, push)
        return super().solve(rhos, push)

    def nowhere(self) -> Points:
        return Points(np.empty((0, *self.solution.theta.shape)), 0.0, np.empty(0))

    def newton(self, retain_free: bool) -> Points:
        # Statement 4: both steps are the deletion that gave the retrained model.
        return Points(np.zeros((1, *self.solution.theta.shape)), np.inf, np.zeros(1))

    def bounds(self, rhos: Array, weights: Array, modes: Directions) -> Array:
        """Statements 11 and 14, rounded up so that they hold for the exact gap too."""
        spectrum = modes.spectrum
        forget = 1 / spectrum.limit
        if (weights != 1).any():
            forget = squared_norm(self.flat @ self._thin_roots(weights)) ** 0.5
        sizes = np.array([forget, self._retained_norm(weights, modes)])
        sizes /= np.sqrt(self.original._width * np.array([len(self.gone), len(self.rest)]))
        gain = 1 / (1 - rhos / spectrum.limit)
        margin = 1 + 30 * (GAP_TOLERANCE + self.residual_error + self.error * gain)
        residual = np.linalg.norm(np.sqrt(weights)[:, None] * self.delta)
        return np.outer(rhos * gain * margin * residual, sizes)

    def _thin_roots(self, weights: Array) -> Array:
        """Unlike the modes, these keep a direction that is far weaker than the first."""
        return thin(self.roots(self.white, weights)).T

    def _retained_norm(self, weights: Array, modes: Directions) -> float:
        """‖K_rf W^½‖₂ / n, rounded up."""
        values, square = modes.spectrum.values, None
        if not self.rest.weighted:  # then the retained rows hold all curvature but the penalty
            columns = modes.steps * np.sqrt(values)
            coef = columns[self.frame.lead :]
            square = largest(np.diag(values) - self.original.alpha * (coef.T @ coef))
        lost = (EPS + self.solution.defect) * values.max(initial=0.0)
        if square is None or not lost <= GAP_TOLERANCE * square:
            columns = self.factor.unwhiten(self._thin_roots(weights))
            square = largest(self.retain_gram(columns))
        rounding = self._norms.rounding(columns)
        if not self._all_in_span:  # a row without weight sees a step's error in weak directions
            weak = self.factor.unwhiten(gaussian(self.white.shape[2], 4))
            error = self.solution.defect * values.max(initial=0.0) ** 0.5
            rounding += error * self._norms.rounding(weak) / EPS / 60
        return float(square**0.5 + 30 * rounding)

    def theta(self, step: Array) -> Array:
        return super().theta(self.frame.unshifted(step))

    def residual(self, original: bool) -> Array:
        if original:
            return self._original_residual(2 * TOLERANCE)
        return self.solution.residual(self.forget, 2 * TOLERANCE)[0]

    def _original_residual(self, goal: float) -> Array:
        residual, error = self.original._at_hand.residual(self.forget, goal)
        if error <= GAP_TOLERANCE or self.unbounded or len(residual) > FEW:
            return residual
        # The forget rows may have spoilt the original fit alone. Then e⁺ = (I + K_ff/n)⁻¹e⁻.
        matrix = np.eye(len(residual)) + (self.flat @ self.flat.T) * self.weights
        units = np.sqrt(matrix.diagonal())[:, None]  # a huge row alone is no ill conditioning
        matrix = matrix / units / units.T
        if not (self.residual_error + self.error) * np.linalg.cond(matrix) < error:
            return residual
        return np.asarray(np.linalg.solve(matrix, self.outputs / units) / units)

    def original_losses(self) -> Array:
        return self.original._loss.value(self._original_residual(GAP_TOLERANCE), self.targets)

    def images(self, x: Array, columns: Array) -> Array:
        return self.push(columns, x)

    def push(self, step: Array, x: Array) -> Array:
        return self.frame.times(self.frame.centre(x), step)

    def push_forget(self, steps: Array) -> Array:
        return np.tensordot(steps, self.design, (1, 1)).swapaxes(1, 2)

    def push_retain(self, step: Array) -> Array:
        return self.solution.problem.outputs(step)

    def retain_images(self, columns: Array) -> Iterator[Array]:
        return self.solution.problem.images(columns)

    def retain_gram(self, columns: Array) -> Array:
        return self._norms.gram(columns)

    def rms_retain(self, steps: Array) -> Array:
        return self._norms.rms(steps)

    def unshifted(self, rows: Array, sign: float = 1.0) -> Array:
        """Design rows as the caller has them; with a sign of −1, the way back."""
        if self.frame.x_shift is None:
            return rows
        return np.asarray(rows + rows[:, :1] * np.append(0.0, sign * self.frame.x_shift))

    def constraints(self, fixed: Array) -> Array:
        return self.unshifted(fixed.T, -1.0)

    @cached_property
    def curvature(self) -> Array:
        """The retained rows' weighted Gram matrix, in the caller's coordinates."""
        gram, size = self.solution.gram, self.solution.problem.size
        check_size((size, size), "The Gram matrix", "split.run takes the steps without it.")
        dense = self.solution.problem.moments()[0] if gram is None else gram.dense()
        return self.unshifted(self.unshifted(dense).T)

    def busiest(self, energy: float) -> Array:
        if isinstance(self.factor, Spanned):
            return self._factored.busiest(energy)
        if self.solution.gram is None:
            upper = self.solution.problem.triangle()[:, : self.design.shape[1]]
            _, singular, vt = np.linalg.svd(self.unshifted(upper), full_matrices=False)
            spectrum = Spectrum(singular**2, vt.T)
        else:
            spectrum = Spectrum.of_matrix(self.curvature)
        return spectrum.basis[:, : spectrum.leading(energy, spectrum.values.sum())]

    def retain_curvature(self) -> Callable[[Array], Array]:
        return super().retain_curvature() if self.solution.gram is None else self.curvature.dot

    def retained(self, theta: Array) -> tuple[Array, float]:
        if self.solution.gram is None:
            return super().retained(theta)
        step = theta - self.retrained._theta
        gradient = self.curvature @ step + self.original._penalise(step)
        return gradient, float(self.rms_retain(self.frame.shifted(step)[None])[0])
