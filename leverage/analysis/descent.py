"""Gradient descent on a ridge GradDiff objective, in closed form (statement 17)."""

from collections.abc import Iterator

import numpy as np

from leverage.analysis.forecast import weights_at
from leverage.analysis.local import rms
from leverage.analysis.ridge import Exact
from leverage.analysis.run import State
from leverage.linalg.arrays import Array
from leverage.methods import Reweighting


def descend(
    local: Exact, method: Reweighting, theta: Array, recorded: Array, lr: float
) -> Iterator[State]:
    """The states at the `recorded` steps, each found without the steps before it.

    In an eigenvector of M with eigenvalue μ, t steps move by lr · gradient · Σ (1 − lr μ)ᵏ over
    k < t. Unlike θ_rho, that sum exists where M is singular.
    """
    n, weights = local.original.n, local.weights * weights_at(local, method, local.losses())
    rows, start = local.unshifted(local.design), theta - local.retrained._theta
    pushed = method.rho * rows.T * weights
    matrix = (local.curvature + np.diag(local.solution.problem.penalty) - pushed @ rows) / n
    values, vectors = np.linalg.eigh(matrix)
    first, rate = vectors.T @ (matrix @ start - pushed @ local.delta / n), lr * values
    for part in np.array_split(recorded, 1 + len(recorded) // 256):
        t = part[:, None]
        fallen = np.where(rate < 0.5, -np.expm1(t * np.log1p(-rate)), 1 - (1 - rate) ** t)
        sums = np.where(rate == 0, t, fallen / rate)[..., None]
        steps = start - np.tensordot(lr * sums * first, vectors, (1, 1)).swapaxes(1, 2)
        # Later steps may overflow; they must not send the earlier ones to a pass over the rows.
        finite = np.abs(steps).max(axis=(1, 2)) < 1e100
        shifted = np.array([local.frame.shifted(step) for step in steps])
        shifted[~finite] = 0.0
        gaps = local.push_forget(shifted)
        figures = [
            np.where(finite, local.losses(gaps).mean(axis=1), np.inf),
            rms(gaps, axis=(1, 2)),
            local.rms_retain(shifted),
            np.linalg.norm((1 - fallen)[..., None] * first, axis=(1, 2)),
        ]
        for step, change, row in zip(part, steps, np.transpose(figures).tolist(), strict=True):
            yield State(int(step), local.retrained._theta + change, *row)
