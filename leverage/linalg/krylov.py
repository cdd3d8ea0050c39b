"""Solves and eigenvalues from products alone, with SciPy's solvers. A failure always raises."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.sparse import linalg

from leverage.linalg.arrays import Array

Operator = Callable[[Array], Array]
"""A symmetric linear map of flat vectors."""

TOLERANCE = 1e-7
"""The relative residual of a solve."""
ITERATIONS = 10_000


class NegativeCurvatureError(np.linalg.LinAlgError):
    """A matrix that must be positive definite is not."""


class NoConvergenceError(np.linalg.LinAlgError):
    """An iteration used up its steps."""


def _wrapped(times: Operator, size: int, positive: bool = False) -> linalg.LinearOperator:
    def product(vector: Array) -> Array:
        vector = vector.ravel()
        out = times(vector)
        if positive and not vector @ out > 0 and vector.any():
            raise NegativeCurvatureError(float(vector @ out / (vector @ vector)))
        return out

    return linalg.LinearOperator((size, size), product, dtype=np.float64)


def confined(times: Operator, free: Operator, outside: float) -> Operator:
    """`times` within the range of the projection `free`, and this multiple of I outside it."""

    def product(vector: Array) -> Array:
        inside = free(vector)
        return np.asarray(free(times(inside)) + outside * (vector - inside))

    return product


def solve(
    times: Operator,
    right: Array,
    precondition: Operator | None = None,
    tolerance: float = TOLERANCE,
) -> Array:
    """Conjugate gradients for a positive definite matrix."""
    size = len(right)
    x, info = linalg.cg(
        _wrapped(times, size, positive=True),
        right,
        rtol=tolerance,
        maxiter=ITERATIONS,
        M=precondition and _wrapped(precondition, size),
    )
    if info:
        raise NoConvergenceError(f"conjugate gradients did not converge in {ITERATIONS} steps")
    return x


def resolve(
    h: Operator,
    f: Operator,
    rhos: Array,
    constant: Array,
    slope: Array,
    precondition: Operator | None = None,
) -> tuple[Array, Array]:
    """(H − rho F)⁻¹ (constant + rho · slope) as (rhos, size), and the true relative residuals.

    The solutions lie close to a space of few dimensions. So solve only where the best
    combination of those found so far is worst.
    """
    basis = by_h = by_f = np.empty((0, len(slope)))
    mix: Array = np.empty((len(rhos), 0))
    left = np.zeros(len(rhos))

    def residual(index: int) -> tuple[Array, float]:
        right = constant + rhos[index] * slope
        out = right - mix[index] @ by_h + rhos[index] * (mix[index] @ by_f)
        return out, float(np.linalg.norm(out) / (np.linalg.norm(right) + 1e-300))

    for _ in range(40):
        left[:] = [residual(index)[1] for index in range(len(rhos))]
        if left.max(initial=0.0) <= 4 * TOLERANCE:
            return mix @ basis, left
        worst = len(rhos) - 1 - int(left[::-1].argmax())
        new = solve(
            lambda v, rho=rhos[worst]: h(v) - rho * f(v),  # type: ignore[misc]
            residual(worst)[0],
            precondition,
            TOLERANCE / left[worst],
        )
        for _ in range(2):
            new = new - (basis @ new) @ basis
        new /= np.linalg.norm(new)
        basis, by_h, by_f = (
            np.vstack([basis, new]),
            np.vstack([by_h, h(new)]),
            np.vstack([by_f, f(new)]),
        )
        matrices = basis @ by_h.T - rhos[:, None, None] * (basis @ by_f.T)
        rights = basis @ constant + rhos[:, None] * (basis @ slope)
        mix = np.linalg.solve(matrices, rights[..., None])[..., 0]
    raise NoConvergenceError(f"the solve stalled at a relative residual of {left.max():.0e}")


def top(
    f: Operator, h: Operator, start: Array, precondition: Operator | None = None, floor: float = 0.0
) -> tuple[float, float]:
    """The largest μ with F v = μ H v, by LOBPCG from `start`, and its relative residual.

    The error of μ is of the order of that residual squared. Below `floor`, μ matters only roughly.
    """
    size, vector = len(start), start
    positive = _wrapped(h, size, positive=True)
    for attempt in range(ITERATIONS // 500):
        by_f, by_h = f(vector), positive @ vector
        if not by_f.any():
            return 0.0, 0.0
        value = float(vector @ by_f / (vector @ by_h))
        scale = max(abs(value), floor) * float(np.linalg.norm(by_h))
        left = float(np.linalg.norm(by_f - value * by_h)) / scale
        if left <= 1e-3 and attempt:
            return value, left
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # the next attempt checks the residual
            vector = linalg.lobpcg(
                _wrapped(f, size),
                vector[:, None].copy(),
                B=positive,
                M=precondition and _wrapped(precondition, size),
                tol=5e-4 * scale / (vector @ by_h) ** 0.5,  # it is absolute, for vᵀHv = 1
                maxiter=500 if attempt else 30,
            )[1][:, 0]
    raise NoConvergenceError(f"LOBPCG stalled at a relative residual of {left:.0e}")


def leading(times: Operator, start: Array, count: int, tolerance: float) -> tuple[Array, Array]:
    """The largest eigenvalues in descending order and their vectors, by Lanczos."""
    try:
        values, vectors = linalg.eigsh(
            _wrapped(times, len(start)), count, which="LA", v0=start, tol=tolerance
        )
    except linalg.ArpackNoConvergence as error:
        raise NoConvergenceError("the Lanczos iteration did not converge") from error
    return values[::-1], vectors[:, ::-1]
