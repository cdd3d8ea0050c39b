"""Deletion from a stored factor or Gram matrix, with no pass over the retained rows.

Both routes add the step of statement 4, H_r⁻¹ X_fᵀ e⁺, to the old solution. Their rounding is then
relative to that step, which is small, and not to the solution.
"""

from dataclasses import replace

import numpy as np

from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.factors import Factor, Woodbury
from leverage.linalg.gram import Gram
from leverage.linalg.solution import Solution, ratio
from leverage.linalg.solvers.base import ENTRY, FLOP, Deletion
from leverage.linalg.subspace import factor_within


def _stepped(
    deletion: Deletion,
    solver: str,
    factor: Factor,
    gram: Gram | None,
    steps: Array,
    residual: Array,
    column_norms: Array,
) -> Solution:
    """Apply `steps` to θ and the probes, and add the rounding of this deletion to the noise."""
    before = deletion.before
    c = before.theta.shape[1]
    share = ratio(column_norms, before.scale)
    column = before.unit * norms(before.scale[:, None] * steps[:, :c]) + EPS * share * residual
    target = EPS * (norms(column_norms[:, None] * before.theta) + residual)
    noise = [column, target]
    if before.space is not None:
        noise.append(before.leak(steps[:, :c]) + before.leak(before.theta) / 4)
    plain = before.plain
    if plain is not None:
        for block in deletion.gone.rows.blocks(len(deletion.ranks)):
            plain = plain.without(deletion.gone.frame.design(block.x))
    return replace(
        before,
        problem=deletion.rest,
        solver=solver,
        theta=before.theta + steps[:, :c],
        probes=before.probes + steps[:, c:],
        noise=np.hypot(before.noise, noise),
        factor=factor,
        gram=gram,
        plain=plain,
        orthogonal=False,
    )


def woodbury(deletion: Deletion) -> Solution:
    """Solve in the m forget rows (statement 6)."""
    before, frame = deletion.before, deletion.gone.frame
    c = before.theta.shape[1]
    (block,) = deletion.gone.rows.blocks(len(deletion.ranks))
    rows = block.weighted(frame.design(block.x), 0.5)
    residuals = rows @ np.concatenate([before.theta, before.probes], axis=1)
    residuals[:, :c] -= block.weighted(block.y - frame.y_shift, 0.5)
    factor, steps = Woodbury.remove(before.factor, rows, residuals)
    gram = before.gram and before.gram.without(rows)
    return _stepped(deletion, "woodbury", factor, gram, steps, norms(residuals[:, :c]), norms(rows))


def downdate(deletion: Deletion) -> Solution:
    """Subtract the forget rows from the Gram matrix, and factor it again in the d features."""
    before = deletion.before
    assert before.gram is not None
    gone, descent, residual = deletion.gone.moments(before.theta)
    gram = Gram(before.gram.dense() - gone, before.gram.scale, before.gram.rounding + EPS / 16)
    factor = factor_within(before.space, gram.stored, deletion.rest.penalty)
    steps = factor.solve(np.concatenate([-descent, gone @ before.probes], axis=1))
    after = _stepped(deletion, "downdate", factor, gram, steps, residual, np.sqrt(gone.diagonal()))
    return replace(after, unit=max(before.unit, gram.rounding))


def _pending(deletion: Deletion) -> int:
    factor = deletion.before.factor
    return factor.earlier.shape[1] + len(factor.rows) if isinstance(factor, Woodbury) else 0


def woodbury_cost(deletion: Deletion) -> float:
    m, k, p = len(deletion.ranks), _pending(deletion), deletion.rest.size
    stored = deletion.before.gram is not None
    # Every later step of a chain pays for the pending rows, so fold them in while that is cheap.
    if type(deletion.before) is not Solution or m > 8192 or (k and stored and k + m > 32 + p // 2):
        return np.inf
    flops = m * p * (p + 4 * k + m * (2 if k else 1)) + m**3 / 2
    return 5e-5 + 1.2 * FLOP * flops + ENTRY * (p * (p + 3 * k + 6 * m) + 12 * m * m)


def downdate_cost(deletion: Deletion) -> float:
    m, k, p = len(deletion.ranks), _pending(deletion), deletion.rest.size
    if deletion.before.gram is None:
        return np.inf
    k += 0 if deletion.before.space is None else 4 * p  # to turn to the row space
    return 7e-5 + FLOP * p * p * (m + k + p / 2) + ENTRY * p * (12 * p + 4 * m)
