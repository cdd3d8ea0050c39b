"""A ridge solution as arrays that depend on its rows alone, and not on those it has forgotten.

A frame, a factor and the probes all remember earlier rows. So a snapshot is centred on the mean of
the rows that remain, and keeps of its history only the rough size of the rounding.
"""

from dataclasses import replace

import numpy as np

from leverage.linalg import compensated
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.design import RowSource
from leverage.linalg.factors import cholesky
from leverage.linalg.gram import Gram
from leverage.linalg.problem import Frame, Problem
from leverage.linalg.solution import MAX_DEFECT, Solution, ratio


def _rounded(values: Array, bits: int) -> Array:
    """To the nearest number of so many bits; saving again and again does not move it."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fraction * 2**bits), exponent - bits))


def faithful(solution: Solution) -> bool:
    """Whether it has a Gram matrix whose rounding is about that of a fresh one."""
    if solution.gram is None or solution.space is not None:
        return False
    gram, lead = solution.gram.dense(), solution.problem.frame.lead
    spread = gram.diagonal()[lead:] - (gram[:lead, lead:] ** 2).sum(axis=0) / gram[0, 0] ** lead
    return bool((solution.gram.scale[lead:] ** 2 <= 16 * spread).all())


def take(solution: Solution) -> dict[str, Array]:
    """The snapshot of a solution that has a Gram matrix."""
    assert solution.gram is not None
    frame, theta, gram = solution.problem.frame, solution.theta, solution.gram.dense()
    arrays, move = {"coef": theta[frame.lead :]}, np.zeros(len(gram))
    if frame.lead:
        shift = 0.0 if frame.x_shift is None else frame.x_shift
        arrays["x_mean"] = shift + gram[0, 1:] / gram[0, 0]
        move[1:] = arrays["x_mean"] - shift
        arrays["y_mean"] = np.array(compensated.two_sum(theta[0] + move @ theta, frame.y_shift))
    grams = {"gram": solution.gram}
    if solution.problem.rows.weighted and solution.plain_gram is not None:
        grams["plain_gram"] = solution.plain_gram
    for name, stored in grams.items():
        matrix = stored.dense()
        for _ in range(2):
            matrix = (matrix - np.outer(move, matrix[0])).T
        arrays[name] = (matrix + matrix.T) / 2
        unit = max(stored.rounding, solution.unit if name == "gram" else 0.0)
        scale = np.hypot(stored.scale, move * stored.scale[0])
        arrays[f"{name}_rounding"] = EPS * _rounded(scale, 1)
        arrays[f"{name}_unit"] = _rounded(np.hypot(unit, EPS / 2), 12)
    # New probes know only the rows that remain. The target noise of those that went is at most
    # column noise, by the share of a column that they held.
    share = ratio(np.abs(solution.gram.scale**2 - gram.diagonal()), solution.gram.scale**2) ** 0.5
    moved = EPS / 2 * norms(move[:, None] * theta) * gram[0, 0] ** 0.5
    column, target = solution.noise[:2]
    arrays["noise"] = _rounded(np.hypot([column, target], [share * target, moved]), 12)
    return arrays


def restore(arrays: dict[str, Array], rows: RowSource, alpha: float) -> Solution | None:
    """The solution again; None if the Gram matrix alone is too ill-conditioned."""
    frame, theta = Frame(0), arrays["coef"]
    if "x_mean" in arrays:
        frame = Frame(1, arrays["x_mean"], arrays["y_mean"][0])
        theta = np.concatenate([arrays["y_mean"][1:], theta])
    gram, *plain = (
        Gram(arrays[name], arrays[f"{name}_rounding"] / EPS, float(arrays[f"{name}_unit"]))
        for name in ("gram", "plain_gram")
        if name in arrays
    )
    problem = Problem(rows, alpha, frame)
    with np.errstate(all="ignore"):
        try:
            factor = cholesky(gram.stored, problem.penalty)
        except np.linalg.LinAlgError:
            return None
        solution = replace(
            Solution.start(problem, "loaded", theta, factor, gram.scale),
            unit=gram.rounding,
            noise=arrays["noise"],
            gram=gram,
            plain=plain[0] if plain else None,
        )
        return solution if solution.defect <= MAX_DEFECT else None
