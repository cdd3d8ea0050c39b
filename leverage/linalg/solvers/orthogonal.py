"""QR and SVD refits: slower than the normal equations, and accurate at any condition number."""

from dataclasses import replace

import numpy as np

from leverage.linalg.arrays import EPS, Array, check_size
from leverage.linalg.factors import Factor, Triangular, triangle
from leverage.linalg.gram import Gram
from leverage.linalg.problem import Problem
from leverage.linalg.solution import PROBES, TOLERANCE, Solution
from leverage.linalg.subspace import Completed, Restricted, RowSpace


def _penalised(upper: Array, size: int, problem: Problem) -> tuple[Triangular, Array]:
    """Factor the first `size` columns with the penalty; also return Qᵀ times the others."""
    lead = problem.frame.lead
    if problem.alpha or len(upper) < size:
        penalty = problem.alpha**0.5 * np.eye(size - lead, upper.shape[1], lead)
        upper = triangle(np.concatenate([upper, penalty]))
    return Triangular.of(upper[:size, :size]), upper[:size, size:]


def _solve(problem: Problem, svd: bool) -> Solution:
    (n, d), p, lead = problem.rows.shape, problem.size, problem.frame.lead
    check_size((min(n, p), p), "The QR factor", "Scale the columns alike, or raise alpha.")
    upper = problem.triangle()
    scale = np.hypot.reduce(upper[:, :p], axis=0)
    # The data were rounded before they were centred, so rank is judged on the uncentred columns.
    shift = problem.frame.x_shift
    raw = scale[lead:] if shift is None else np.hypot(scale[1:], upper[0, 0] * shift)

    def start(name: str, factor: Factor, projected: Array) -> Solution:
        solution = Solution.start(problem, name, factor.unwhiten(projected), factor, scale)
        gram = Gram(upper[:, :p].T @ upper[:, :p], scale, solution.unit) if d <= 2 * n else None
        return replace(solution, gram=gram, orthogonal=True)

    plain = None
    if not svd and d <= 2 * n:
        try:
            plain = start("qr", *_penalised(upper, p, problem))
        except np.linalg.LinAlgError:
            pass
        else:
            if np.abs(raw[:, None] * plain.probes[lead:, PROBES:]).max() < 1e7:
                return plain
    space = RowSpace.of(upper[lead:, lead:p], upper[:lead, lead:p] / upper[:lead, :1], raw, n)
    if plain is not None and space.full:
        return plain
    reduced = np.hstack([upper[:, :lead], upper[:, lead:p] @ space.basis, upper[:, p:]])
    inner, projected = _penalised(triangle(reduced), lead + space.basis.shape[1], problem)
    factor = Restricted(space, inner)
    if space.full:
        return start("svd", factor, projected)
    if problem.alpha > EPS * space.null_scale**2:
        projected = np.concatenate([np.zeros((d, projected.shape[1])), projected])
        return start("svd", Completed(space, factor, problem.alpha), projected)
    # The penalty is lost in rounding beside the data, so this is the solution of least norm.
    solution = start("svd", factor, projected)
    coef = solution.theta * (np.arange(p) >= lead)[:, None]
    dual = np.abs(factor.whiten(coef.T / (np.abs(coef).max(axis=0)[:, None] + 1e-300)))
    floor = space.cutoff * space.null_scale * float(dual.max(initial=0.0))
    return replace(solution, space=space, floor=floor)


def qr(problem: Problem) -> Solution:
    """QR in row blocks; the SVD as well if X is wide or may be rank deficient."""
    return _solve(problem, svd=False).refined(TOLERANCE / 16)


def svd(problem: Problem) -> Solution:
    """Find the numerical row space by an SVD, and solve in it."""
    return _solve(problem, svd=True).refined(TOLERANCE / 16)
