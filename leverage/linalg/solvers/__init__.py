"""The table of solvers, and the rule that picks one.

The rule: take the cheapest route, estimate its error, and move to a slower route if that error is
over `TOLERANCE`. A named solver only changes where this starts.
"""

from dataclasses import replace

import numpy as np

from leverage.errors import PrecisionError
from leverage.linalg.problem import Frame, Problem
from leverage.linalg.solution import MAX_DEFECT, TOLERANCE, Solution
from leverage.linalg.solvers import cholesky, dual, orthogonal, update
from leverage.linalg.solvers.base import Deletion, Solver

SOLVERS = {
    "woodbury": Solver(cholesky.fit, update.woodbury, update.woodbury_cost),
    "downdate": Solver(cholesky.fit, update.downdate, update.downdate_cost),
    "dual": Solver(dual.fit, dual.update, dual.update_cost),
    "cholesky": Solver(cholesky.fit),
    "qr": Solver(orthogonal.qr),
    "svd": Solver(orthogonal.svd),
}


def _wide(problem: Problem) -> bool:
    return problem.rows.shape[1] > problem.rows.shape[0]


@np.errstate(all="ignore")  # a route that overflows shows it in its error estimate
def fit(problem: Problem, solver: str = "auto") -> Solution:
    """Solve a problem from its rows, in a frame chosen from those rows alone."""
    problem = replace(problem, frame=Frame.around(problem.rows, bool(problem.frame.lead)))
    if solver == "auto":
        solver = "dual" if _wide(problem) else "cholesky"
    for name in (solver, "qr"):
        try:
            solution = SOLVERS[name].fit(problem)
        except np.linalg.LinAlgError:
            continue
        if np.isfinite(solution.theta).all():
            return solution
    raise PrecisionError(
        "The coefficients lie outside the range of float64. Rescale X and y to be nearer 1."
    )


@np.errstate(all="ignore")
def forget(deletion: Deletion, solver: str = "auto") -> Solution:
    """Solve the problem that remains after a deletion, as accurately as `fit` would."""
    rest = deletion.rest
    if solver == "auto":
        limit = dual.fit_cost(rest) if _wide(rest) else cholesky.cost(rest)
        if deletion.before.space is not None:
            limit *= 10  # a refit would need the SVD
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
            if TOLERANCE < solution.error < 1e-3:
                solution = solution.refined(TOLERANCE / 2)
            if solution.error <= TOLERANCE:
                return solution
    return fit(rest, solver)
