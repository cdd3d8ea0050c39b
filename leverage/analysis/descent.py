"""Gradient descent on a ridge GradDiff objective, in closed form (statement 17)."""

from collections.abc import Iterator

import numpy as np

from leverage.analysis.objective import RidgeObjective, Stretch
from leverage.analysis.ridge import Exact
from leverage.linalg.arrays import Array
from leverage.methods import Reweighting


def descend(
    local: Exact, method: Reweighting, theta: Array, recorded: Array, lr: float
) -> Iterator[Stretch]:
    """The `recorded` steps, each found without the steps before it.

    In an eigenvector of M with eigenvalue μ, t steps move by lr · gradient · Σ (1 − lr μ)ᵏ over
    k < t. Unlike θ_rho, that sum exists where M is singular.
    """
    objective = RidgeObjective(local, method)
    (matrix, constant), start = objective.affine, theta - objective.origin
    values, vectors = np.linalg.eigh(matrix)
    first, rate = vectors.T @ (matrix @ start - constant), lr * values
    for top in range(0, len(recorded), objective.length):
        t = recorded[top : top + objective.length, None]
        fallen = np.where(rate < 0.5, -np.expm1(t * np.log1p(-rate)), 1 - (1 - rate) ** t)
        sums = np.where(rate == 0, t, fallen / rate)[..., None]
        steps = start - np.tensordot(lr * sums * first, vectors, (1, 1)).swapaxes(1, 2)
        sizes = np.linalg.norm((1 - fallen)[..., None] * first, axis=(1, 2))
        figures = np.vstack([objective.figures(list(steps)), sizes])
        yield Stretch(t[:, 0], list(objective.origin + steps), figures)
