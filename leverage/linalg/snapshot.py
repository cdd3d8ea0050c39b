"""A ridge solution as arrays that depend on its rows alone, and not on those it has forgotten.

A frame, a factor and the probes all remember earlier rows. So a snapshot is centred on the mean of
the rows that remain, and keeps of its history only the rough size of the rounding.
"""

from dataclasses import replace

import numpy as np

from leverage.linalg import compensated
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.design import RowSource
from leverage.linalg.gram import Gram
from leverage.linalg.problem import Frame, Problem
from leverage.linalg.solution import MAX_DEFECT, UNREAD, Solution
from leverage.linalg.subspace import RowSpace, factor_within


def _rounded(values: Array, bits: int) -> Array:
    """To the nearest number of so many bits; saving again and again does not move it."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.round(fraction * 2**bits), exponent - bits))


def _drawn(values: Array, luck: float) -> Array:
    """Up or down to a power of √2, by chance, so that the mean of the square stays the same.

    More digits would give away a forgotten row's residual, and rounding to the nearest would lose
    the small steps of a long chain.
    """
    fraction, exponent = np.frexp(np.square(values / EPS))
    exponent += 2 * fraction - 1 > luck
    return np.where(fraction > 0, EPS * 2.0 ** ((exponent - 1) / 2), 0.0)


def _widened(solution: Solution, removed: Array) -> Solution:
    """New probes know only the rows that remain, so the target noise of the others must go in.

    It is at most column noise, by their summed shares of the columns, from the squares `removed`.
    """
    noise, used = solution.noise.copy(), solution.scale > 0
    share = np.abs(removed[used] / solution.scale[used] ** 2).sum() ** 0.5
    noise[0] = np.hypot(noise[0], share * noise[1])
    return replace(solution, noise=noise)


def _noise(solution: Solution, gram: Array, earlier: Array | None) -> Array:
    """By `_widened`, or by the bound that target noise grows by at most ‖H_r⁻¹H‖^½.

    The first is loose under a weak penalty, and the second compounds along a chain. So take the one
    that would last for more deletions like these, if a square may grow by about e¹⁰.
    """
    if earlier is None:
        return _widened(solution, solution.scale**2 - gram.diagonal()).noise
    whiten, removed = solution.factor.whiten, earlier - gram
    growth = 1 + np.linalg.norm(whiten(whiten(removed).T))
    widened = _widened(solution, removed.diagonal())
    if (widened.error**2 - solution.error**2) / UNREAD**2 < np.log(growth) / 10:
        return widened.noise
    noise = solution.noise.copy()
    noise[1] *= growth**0.5
    return noise


def faithful(solution: Solution) -> bool:
    """Whether it has a Gram matrix, and its snapshot would have about the rounding of a new fit."""
    if solution.gram is None:
        return False
    gram, lead = solution.gram.dense(), solution.problem.frame.lead
    spread = gram.diagonal()[lead:] - (gram[:lead, lead:] ** 2).sum(axis=0) / gram[0, 0] ** lead
    if not (solution.gram.scale[lead:] ** 2 <= 16 * spread).all():
        return False
    return _widened(solution, solution.scale**2 - gram.diagonal()).error <= 4 * solution.error


def _links(space: RowSpace) -> dict[str, Array]:
    """Which columns are combinations of the others, and with what factors, in their own units."""
    basic, tied = np.split(space.order, [len(space.links)])
    units = np.where(space.scale > 0, space.scale, 1.0)
    links = space.links * units[tied] / units[basic, None]
    return {"tied": np.sort(tied), "links": links[np.ix_(basic.argsort(), tied.argsort())]}


def _space(arrays: dict[str, Array], n: int) -> RowSpace:
    """The row space from `_links`. A Gram matrix alone would give half of its digits."""
    gram, lead = arrays["gram"], int("x_mean" in arrays)
    mean = gram[:lead, lead:] / gram[0, 0]
    basic = np.delete(np.arange(len(gram) - lead), arrays["tied"])
    centred = gram[lead:, lead:] - gram[lead:, :lead] @ mean
    root = np.empty((len(basic), len(centred)))
    root[:, basic] = np.linalg.cholesky(centred[np.ix_(basic, basic)]).T
    root[:, arrays["tied"]] = root[:, basic] @ arrays["links"]
    raw = np.hypot(norms(root), gram[0, 0] ** 0.5 * arrays.get("x_mean", 0.0))
    raw *= np.linspace(1, 1.001, len(raw))  # so that rounding does not settle ties among pivots
    space = RowSpace.of(root, mean, raw, n)
    if len(space.links) != len(basic):
        raise np.linalg.LinAlgError("the rank has changed")
    return space


def take(solution: Solution, earlier: Array | None, luck: float) -> dict[str, Array]:
    """The snapshot of a solution that has a Gram matrix.

    Args:
        earlier: The Gram matrix that it was restored with, if it was.
        luck: A number in [0, 1), drawn anew whenever the rows change.
    """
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
    moved = EPS / 2 * norms(move[:, None] * theta) * gram[0, 0] ** 0.5
    noise = _noise(solution, gram, earlier)
    noise[1] = np.hypot(noise[1], moved)
    arrays["noise"] = _drawn(noise, luck)
    if solution.space is not None:
        # Again, so that the rows that remain decide which columns count as tied.
        arrays |= _links(_space(arrays | _links(solution.space), solution.problem.rows.shape[0]))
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
            space = _space(arrays, rows.shape[0]) if "tied" in arrays else None
            factor = factor_within(space, gram.stored, problem.penalty)
        except np.linalg.LinAlgError:
            return None
        solution = Solution.start(problem, "loaded", theta, factor, gram.scale)
        solution = replace(
            solution if space is None else solution.within(space),
            unit=gram.rounding,
            noise=arrays["noise"],
            gram=gram,
            plain=plain[0] if plain else None,
        )
        return solution if solution.defect <= MAX_DEFECT else None
