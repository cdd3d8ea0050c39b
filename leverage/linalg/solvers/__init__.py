"""The table of solvers, and the rule that picks one.

The rule: take the cheapest route, estimate its error, and move to a slower route if that error is
over `TOLERANCE`. A named solver only changes where this starts.
"""

from dataclasses import replace

import numpy as np

from leverage.errors import PrecisionError
from leverage.linalg.arrays import Array, check_size
from leverage.linalg.problem import Block, Frame, Problem
from leverage.linalg.solution import MAX_DEFECT, TOLERANCE, UNREAD, Solution
from leverage.linalg.solvers import cholesky, dual, iterative, orthogonal, update
from leverage.linalg.solvers.base import Deletion, Solver

SOLVERS = {
    "woodbury": Solver(cholesky.fit, update.woodbury, update.woodbury_cost),
    "downdate": Solver(cholesky.fit, update.downdate, update.downdate_cost),
    "dual": Solver(dual.fit, dual.update, dual.update_cost),
    "cholesky": Solver(cholesky.fit),
    "cg": Solver(iterative.fit),
    "qr": Solver(orthogonal.qr),
    "svd": Solver(orthogonal.svd),
}
SMALLEST = 1e-120
UNFACTORED = (
    "Use fewer rows or features. A fit, forget or split of sparse X needs none, if alpha is not "
    "tiny beside its columns; leave-out and Projected always do."
)


def _wide(problem: Problem) -> bool:
    return problem.rows.shape[1] > problem.rows.shape[0]


def _largest(problem: Problem) -> Array:
    return np.array([abs(block.weighted(block.x, 0.5)).max() for block in problem.blocks()])


def _check_range(solution: Solution) -> None:
    """Refuse data so small that their products underflow, which no error estimate sees."""
    problem, sizes = solution.problem, {}
    columns = solution.scale[problem.frame.lead :]
    if np.abs(solution.scale[:, None] * solution.theta).max(axis=0).min() < SMALLEST**0.5:
        y, weights = problem.rows.targets()
        block = Block(y, y - problem.frame.y_shift, weights)
        sizes["y"] = np.abs(block.weighted(block.y, 0.5)).max(axis=0)
    if columns.max() < SMALLEST:
        sizes["X"] = problem.reduce(_largest, np.concatenate).max(keepdims=True)
    elif problem.alpha < SMALLEST**2:
        sizes["a column of X"] = columns
    for name, size in sizes.items():
        if (least := size[size > 0].min(initial=np.inf)) < SMALLEST:
            raise PrecisionError(
                f"The size of {name} is {least:.1e}, with its weights. Below {SMALLEST:g} products "
                "underflow in float64. Rescale it to be nearer 1."
            )


def first(problem: Problem, solver: str = "auto") -> str:
    """The solver to start with, for a caller that can do without a stored factor."""
    return "cg" if solver == "auto" and iterative.pays(problem) else solver


@np.errstate(all="ignore")  # a route that overflows shows it in its error estimate
def fit(problem: Problem, solver: str = "auto") -> Solution:
    """Solve a problem from its rows, in a frame chosen from those rows alone; "auto" factors it."""
    problem = replace(problem, frame=Frame.around(problem.rows, bool(problem.frame.lead)))
    direct = "dual" if _wide(problem) else "cholesky"
    for name in (*{"auto": [direct], "cg": ["cg", direct]}.get(solver, [solver]), "qr"):
        if name != "cg":
            check_size((min(problem.rows.shape),) * 2, "A factor of X", UNFACTORED)
        try:
            solution = SOLVERS[name].fit(problem)
        except np.linalg.LinAlgError:
            continue
        if np.isfinite(solution.theta).all():
            _check_range(solution)
            return solution
    raise PrecisionError(
        "The coefficients lie outside the range of float64, or the sums that give them do. "
        "Rescale X and y to be nearer 1."
    )


@np.errstate(all="ignore")
def forget(deletion: Deletion, solver: str = "auto") -> Solution:
    """Solve the problem that remains after a deletion, as accurately as `fit` would."""
    rest = deletion.rest
    if solver == "auto":
        limit = dual.fit_cost(rest) if _wide(rest) else cholesky.cost(rest)
        if deletion.before.space is not None:
            limit *= 10  # a refit would need the SVD
        limit = limit if rest.rows.readable else np.inf
        choices = list(SOLVERS.values())
    else:
        limit, choices = np.inf, [SOLVERS[solver]]
    route = None
    for choice in choices:
        if choice.cost and (cost := choice.cost(deletion)) < limit:
            limit, route = cost, choice.update
    if route is not None:
        try:
            solution = route(deletion)
        except np.linalg.LinAlgError:
            return fit(rest, solver)
        if solution.defect <= MAX_DEFECT:
            if solution.error <= UNREAD and not rest.rows.readable:
                return solution
            if TOLERANCE < solution.error < 1e-3:
                solution = solution.refined(TOLERANCE / 2)
            if solution.error <= TOLERANCE:
                return solution
    return fit(rest, solver)
