"""The exact stationary point of a reweighting method on ridge (statement 21)."""

import numpy as np

from leverage.analysis.local import Points
from leverage.analysis.ridge import Exact
from leverage.linalg.arrays import Array, check_size
from leverage.linalg.continuation import Expansion, follow
from leverage.linalg.factors import cholesky, thin
from leverage.methods.reweighting import Reweighting


def _root(white: Array) -> Array:
    """A matrix U with UUᵀ = VVᵀ and no more columns than rows."""
    if len(white) >= white.shape[1]:
        return white
    try:
        return cholesky(white @ white.T).upper.T
    except np.linalg.LinAlgError:
        return thin(white.T).T


def branch(local: Exact, method: Reweighting, rhos: Array) -> Points:
    """Follow the minimum of ‖z‖²/2 + rho Σ w φ(‖e‖²/2), with e = e⁻ + Uz and UUᵀ = K_ff/n."""
    white, c = local.flat, local.original._width
    if local.unbounded and local.runs_away(method._weights(local.losses(), local.known)):
        return local.nowhere()
    u = _root(white)
    size = u.shape[1] * c
    remedy = "Pass frozen=True, or use split.run."
    check_size((max(size, len(u)), size), f"The Hessian of {method!r}", remedy)

    def weighted(z: Array) -> tuple[Array, Array, Array]:
        gaps = u @ z
        losses = local.losses(gaps)
        return local.delta + gaps, losses, local.weights * method._weights(losses, local.known)

    def expand(z: Array, rho: float) -> Expansion:
        residual, losses, weights = weighted(z)
        force = u.T @ (weights[:, None] * residual)
        if not rho:
            return Expansion(z, force, np.asarray)
        bend = local.weights * method.slope(losses, local.known)
        if c == 1:
            form = (u.T * (weights + 2 * bend * losses)) @ u
        else:
            gradients = (u[:, :, None] * residual[:, None]).reshape(len(u), size)
            form = np.kron((u.T * weights) @ u, np.eye(c)) + (gradients.T * bend) @ gradients
        factor = cholesky(-rho * form, 1.0)
        return Expansion(
            z - rho * force, force, lambda v: factor.solve(v.reshape(size, 1)).reshape(v.shape)
        )

    with np.errstate(all="ignore"):  # a trial step that overflows is only too long
        points, limit = follow(expand, np.zeros((u.shape[1], c)), rhos, tolerance=1e-8)
    steps = np.empty((white.shape[1], len(points), c))
    for index, z in enumerate(points):
        residual, _, weights = weighted(z)
        steps[:, index] = rhos[index] * (white.T @ (weights[:, None] * residual))
    return Points(local.steps(steps), limit, np.zeros(len(points)))
