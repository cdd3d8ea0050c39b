"""QR and SVD refits: slower than the normal equations, and accurate at any condition number."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from leverage.linalg.arrays import Array, check_size, norms
from leverage.linalg.design import RowSource
from leverage.linalg.factors import Factor, Triangular, triangle
from leverage.linalg.gram import Gram
from leverage.linalg.problem import CACHED, Problem
from leverage.linalg.solution import HOPELESS, PROBES, TOLERANCE, Solution, ratio
from leverage.linalg.subspace import Completed, Restricted, RowSpace

GOAL = TOLERANCE / 16
SMALL = 256
"""Parameters up to which a square factor is cheap however few the rows are."""


def _penalised(upper: Array, size: int, problem: Problem) -> tuple[Triangular, Array]:
    """Factor the first `size` columns with the penalty; also return Qᵀ times the others."""
    lead = problem.frame.lead
    if problem.alpha or len(upper) < size:
        penalty = problem.alpha**0.5 * np.eye(size - lead, upper.shape[1], lead)
        upper = triangle(np.concatenate([upper, penalty]))
    return Triangular.of(upper[:size, :size]), upper[:size, size:]


def _start(problem: Problem, name: str, upper: Array, factor: Factor, white: Array) -> Solution:
    (n, d), design = problem.rows.shape, upper[:, : problem.size]
    scale = np.hypot.reduce(design, axis=0)
    theta = factor.unwhiten(white)
    theta[scale == 0] = 0.0  # reflections leak rounding into an empty column
    solution = Solution.start(problem, name, theta, factor, scale)
    gram = Gram(design.T @ design, scale, solution.unit) if d <= 2 * n else None
    sizes = [norms(upper[:, problem.size :]), norms(scale[:, None] * solution.theta)]
    return replace(solution, gram=gram, orthogonal=True, noise=solution.unit * np.array(sizes))


def _refined(solution: Solution) -> Solution:
    return solution if solution.defect > HOPELESS else solution.refined(GOAL)


def _raw_norms(problem: Problem, upper: Array) -> Array:
    """Of the columns before centring. The data were rounded then, so rank is judged on these."""
    shift = problem.frame.x_shift
    raw = np.hypot.reduce(upper[:, problem.frame.lead : problem.size], axis=0)
    return np.asarray(raw if shift is None else np.hypot(raw, upper[0, 0] * shift))


def _row_sizes(units: Array, rows: RowSource) -> Array:
    blocks = rows.blocks(max(CACHED // len(units), 1))
    return np.concatenate([np.abs(block.x / units).max(axis=1) for block in blocks])


def _row_space(problem: Problem, upper: Array) -> RowSpace:
    """Weights do not change a span, so a few huge rows are scaled down to let the others show."""
    n, p, lead = problem.rows.shape[0], problem.size, problem.frame.lead
    raw, weights = _raw_norms(problem, upper), problem.rows.targets()[1]
    sizes = problem.rows.reduce(partial(_row_sizes, np.where(raw > 0, raw, np.inf)), np.concatenate)
    held = np.ones(n, dtype=bool) if weights is None else weights > 0
    weight = 1.0 if weights is None else float(weights[held].mean())
    if sizes[held].any():
        even = np.maximum(sizes / np.quantile(sizes[held & (sizes > 0)], 0.4, method="lower"), 1.0)
        excess = (even**2 if weights is None else even**2 * weights)[held]
        if excess.max() > 1e4 * excess.min():
            upper = problem.triangle(weight * held / even**2)
            raw = _raw_norms(problem, upper)
    mean = upper[:lead, lead:p] / upper[:lead, :1]
    return RowSpace.of(upper[lead:, lead:p], mean, raw, n, weight)


def _truncated(problem: Problem, upper: Array, space: RowSpace) -> Solution:
    """Solve in the row space, as if the columns' dependencies were exact."""
    p, lead = problem.size, problem.frame.lead
    reduced = np.hstack([space.reduce(upper[:, :p]), upper[:, p:]])
    inner, white = _penalised(triangle(reduced), lead + space.basis.shape[1], problem)
    factor = Restricted(space, inner)
    if space.full:
        return _start(problem, "svd", upper, factor, white)
    if problem.alpha**0.5 > 1e-6 * space.null_scale:
        white = np.concatenate([np.zeros((p - lead, white.shape[1])), white])
        return _start(problem, "svd", upper, Completed(space, factor, problem.alpha), white)
    # A penalty this weak cannot hold the null space against rounding, so leave that space out.
    return _start(problem, "svd", upper, factor, white).within(space)


def _solve(problem: Problem, svd: bool) -> Solution:
    (n, d), p, lead = problem.rows.shape, problem.size, problem.frame.lead
    check_size((min(n, p), p), "The QR factor", "Scale the columns alike, or raise alpha.")
    upper = problem.triangle()
    raw, plain = _raw_norms(problem, upper), None
    if d <= 2 * n or p <= SMALL:
        with suppress(np.linalg.LinAlgError):
            plain = _start(problem, "qr", upper, *_penalised(upper, p, problem))
    if plain and not svd and np.abs(raw[:, None] * plain.probes[lead:, PROBES:]).max() < 1e6:
        return _refined(plain)
    space = _row_space(problem, upper)
    if plain and space.full and not svd:
        return _refined(plain)
    solution = _refined(_truncated(problem, upper, space))
    if plain and problem.alpha and not space.full:
        # With a penalty the answer is unique, and what was cut off may have mattered to it.
        plain = _refined(plain)
        apart, size = (np.abs(a[lead:]).max(0) for a in (plain.theta - solution.theta, plain.theta))
        if max(ratio(apart, size), solution.error) > max(4 * plain.error, GOAL):
            return plain
    return solution


def qr(problem: Problem) -> Solution:
    """QR in row blocks; the SVD as well if X is wide or may be rank deficient."""
    return _solve(problem, svd=False)


def svd(problem: Problem) -> Solution:
    """Find the numerical rank by an SVD, and solve in the row space."""
    return _solve(problem, svd=True)
