"""Solves and eigenvalues from products alone. A failure always raises."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import linalg

from leverage.linalg.arrays import Array, gaussian

Operator = Callable[[Array], Array]
"""A symmetric linear map of flat vectors."""

TOLERANCE = 1e-7
"""The relative residual of a solve."""
ITERATIONS = 10_000
FINEST = 1e-9
"""The relative residual past which an eigenvector is not pushed."""
MARGIN = 1e-5
"""The share of an estimated stability limit that counts as past it."""


class NegativeCurvatureError(np.linalg.LinAlgError):
    """A matrix that must be positive definite is not, along `direction`."""

    def __init__(self, direction: Array) -> None:
        super().__init__("the matrix is not positive definite")
        self.direction = direction


class NoConvergenceError(np.linalg.LinAlgError):
    """An iteration used up its steps."""


def _wrapped(times: Operator, size: int, positive: bool = False) -> linalg.LinearOperator:
    def product(vector: Array) -> Array:
        vector = vector.ravel()
        out = times(vector)
        if not np.isfinite(bend := vector @ out):
            raise NoConvergenceError("a product is not finite")
        if positive and bend <= 0 and vector.any():
            raise NegativeCurvatureError(vector.copy())
        return out

    return linalg.LinearOperator((size, size), product, dtype=np.float64)


def typical(times: Operator, size: int) -> float:
    """About the mean eigenvalue, from one product; 1 for a matrix of zeros."""
    probe = gaussian(size)
    return float(abs(probe @ times(probe)) / (probe @ probe)) or 1.0


def confined(times: Operator, free: Operator, outside: float) -> Operator:
    """`times` within the range of the projection `free`, and this multiple of I outside it.

    For a matrix to solve by, that must be of its `typical` size, or rounding outside takes over.
    """

    def product(vector: Array) -> Array:
        inside = free(vector)
        return np.asarray(free(times(inside)) + outside * (vector - inside))

    return product


def relative(residual: Array, right: Array, precondition: Operator | None) -> float:
    """‖residual‖ / ‖right‖, or a tenth of that ratio in the preconditioner's norm if it is more.

    One feature in large units rules the plain norm, and would hide the error in all the others.
    """
    plain = float(np.linalg.norm(residual) / (np.linalg.norm(right) + 1e-300))
    if precondition is None:
        return plain
    squares = abs(residual @ precondition(residual)) / (abs(right @ precondition(right)) + 1e-300)
    return max(plain, float(squares) ** 0.5 / 10)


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
    known: Array | None = None,
) -> tuple[Array, Array]:
    """(H − rho F)⁻¹ (constant + rho · slope) as (rhos, size), and the true relative residuals.

    The solutions lie close to a space of few dimensions, to which `known` may belong. So solve
    only where the best combination of those found so far is worst.
    """
    basis = by_h = by_f = np.empty((0, len(slope)))
    mix: Array = np.empty((len(rhos), 0))
    left, new = np.zeros(len(rhos)), known

    def residual(index: int) -> tuple[Array, float]:
        right = constant + rhos[index] * slope
        out = right - mix[index] @ by_h + rhos[index] * (mix[index] @ by_f)
        return out, relative(out, right, precondition)

    for _ in range(60):
        if new is not None:
            for _ in range(2):
                new = new - (basis @ new) @ basis
                new /= np.linalg.norm(new) + 1e-300
            basis = np.vstack([basis, new])
            by_h, by_f = np.vstack([by_h, h(new)]), np.vstack([by_f, f(new)])
            small_h, small_f = basis @ by_h.T, basis @ by_f.T
            values, vectors = np.linalg.eigh(small_h - rhos[-1] * small_f)
            if values[0] <= 0:
                raise NegativeCurvatureError(vectors[:, 0] @ basis)
            rights = basis @ constant + rhos[:, None] * (basis @ slope)
            mix = np.linalg.solve(small_h - rhos[:, None, None] * small_f, rights[..., None])[
                ..., 0
            ]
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
    raise NoConvergenceError(f"the solve stalled at a relative residual of {left.max():.0e}")


class Top(NamedTuple):
    """The largest μ with F v = μ H v. The value is too low by about the residual squared."""

    value: float
    residual: float
    vector: Array


def top(
    f: Operator,
    h: Operator,
    start: Array,
    precondition: Operator | None = None,
    floor: float = 0.0,
    tolerance: float = 1e-3,
    least: float = np.inf,
) -> Top:
    """By LOBPCG from `start`, to this relative residual. Below `floor`, μ matters only roughly.

    SciPy's returns the iterate with the least residual, which can be the start itself.

    The error goes by the residual's norm in H⁻¹. A stiff direction that the preconditioner does
    not know would hide it, so that norm is also bounded through `least`, H's least eigenvalue.
    """
    positive, bent = _wrapped(h, len(start), positive=True), _wrapped(f, len(start))

    def lifted(vector: Array) -> Array:
        """(v, Hv, Fv) for vᵀHv = 1."""
        triple = np.array([vector, positive @ vector, bent @ vector])
        return np.asarray(triple / (np.sqrt(triple[0] @ triple[1]) + 1e-300))

    # The iterate, its last change and a search direction, orthonormal under H.
    basis, known, fresh = np.empty((3, 3, len(start))), 1, False
    basis[0] = lifted(start)
    for step in range(ITERATIONS):
        vector, by_h, by_f = basis[0]
        value = float(vector @ by_f)
        residual, right = by_f - value * by_h, max(abs(value), floor) * by_h
        left = relative(residual, right, None)
        hidden = np.linalg.norm(by_h) / (10 * least**0.5 + 1e-300)
        if (left := left * float(np.clip(hidden, 1.0, max(tolerance / FINEST, 1.0)))) <= tolerance:
            left = max(left, relative(residual, right, precondition))
        if fresh and left <= tolerance:
            break
        if fresh := step > 0 and left <= tolerance / 4:  # confirm the products, which were updated
            basis[0], known = lifted(vector), 1
            continue
        search = precondition(residual) if precondition else residual
        size = np.linalg.norm(search)
        for _ in range(2):
            search = search - (basis[:known, 1] @ search) @ basis[:known, 0]
        if not np.linalg.norm(search) > 1e-12 * size:  # the residual is rounding
            break
        basis[known], span = lifted(search), basis[: known + 1]
        best = np.linalg.eigh(span[:, 0] @ span[:, 2].T)[1][:, -1]
        if not (moved := np.linalg.norm(best[1:])):
            break
        mix = np.array([best, np.append(-moved, best[0] * best[1:] / moved)])
        basis[:2], known = np.tensordot(mix, span, 1), 2
    if not left <= tolerance:
        raise NoConvergenceError(f"LOBPCG stalled at a relative residual of {left:.0e}")
    return Top(value, left, vector.copy())


def below_limit(
    h: Operator,
    f: Operator,
    rhos: Array,
    constant: Array,
    slope: Array,
    precondition: Operator | None,
    found: Top,
    least: float = np.inf,
) -> tuple[Array, Array, float]:
    """`resolve` for those ascending rhos that are stable, and the limit 1/μ that decides it.

    `found` gives a limit that is a little too high. Where a rho comes close, it is sharpened and
    then lowered by `MARGIN`, so that no rho below it is unstable or too singular to solve.
    """
    sharp = False
    for _ in range(8):
        limit = (1 - MARGIN * sharp) / found.value if found.value > 0 else np.inf
        stable, start = rhos[rhos < limit], found.vector
        if sharp or not (stable > 0.99 * limit).any():
            known = start if len(stable) > 1 and found.value > 0 else None
            try:
                return *resolve(h, f, stable, constant, slope, precondition, known), limit
            except NegativeCurvatureError as error:
                start = error.direction  # unless H is to blame, it shows a larger μ
        found, sharp = top(f, h, start, precondition, tolerance=MARGIN, least=least), True
    raise NoConvergenceError("the stability limit could not be found")


def leading(times: Operator, start: Array, count: int, tolerance: float) -> tuple[Array, Array]:
    """The largest eigenvalues in descending order and their vectors, by Lanczos."""
    try:
        values, vectors = linalg.eigsh(
            _wrapped(times, len(start)), count, which="LA", v0=start, tol=tolerance
        )
    except linalg.ArpackNoConvergence as error:
        raise NoConvergenceError("the Lanczos iteration did not converge") from error
    return values[::-1], vectors[:, ::-1].copy()  # BLAS cannot take reversed columns
