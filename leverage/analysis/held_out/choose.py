"""The rule for ridge: the cheapest route, then slower ones for the groups that need them."""

from contextlib import suppress

import numpy as np

from leverage.analysis.held_out.dual import Dual
from leverage.analysis.held_out.exact import ExactRoute
from leverage.analysis.held_out.primal import Primal
from leverage.analysis.held_out.refine import refined
from leverage.data.groups import Groups
from leverage.linalg import solvers
from leverage.linalg.solvers.dual import Kernel
from leverage.models.ridge import Ridge

FEW = 3
"""Real deletions that cost less than trying another route."""


def _dual(model: Ridge, groups: Groups) -> Dual | None:
    for orthogonal in (False, True):
        with suppress(np.linalg.LinAlgError):
            route = Dual(model, groups, model._solution, orthogonal)
            if route.doubtful.sum() <= min(FEW, len(groups) // 8):
                return route
    return None


def _affordable(model: Ridge, groups: Groups) -> int:
    """How many groups cost less to refine than a QR factorisation, which is dense, would."""
    few, p = min(FEW, len(groups) // 8), len(model._theta)
    if not groups.given:  # refinement does not mend the 1 − h that a row's statistics need
        return few
    return max(few, (p * p // 1000 if model._rows.sparse else p // 16) // model._width)


def _primal(model: Ridge, groups: Groups) -> Primal:
    solution = model._solution
    if not solution.orthogonal:
        # Coefficients can be refined where their factor cannot, so leverage has its own check.
        if not isinstance(solution.factor, Kernel) and solution.defect <= 1e-8:
            route = Primal(model, groups, solution)
            if (route.doubtful & route.mild).sum() <= _affordable(model, groups):
                return route
        solution = solvers.fit(solution.problem, "qr")
    route = Primal(model, groups, solution)
    route.doubtful &= ~route.mild
    return route


@np.errstate(all="ignore")  # a route that overflows shows it in its error estimate
def exact_route(model: Ridge, groups: Groups) -> ExactRoute:
    """The models without each group, all as accurate as `model.forget` would give them."""
    n, d = model._rows.shape
    wide = d > n or isinstance(model._solution.factor, Kernel)
    route = (_dual(model, groups) if wide else None) or _primal(model, groups)
    if isinstance(route, Primal):
        for group, refit in refined(route, np.flatnonzero(route.doubtful)):
            route.take(group, refit)
    for group in np.flatnonzero(route.doubtful).tolist():
        if group not in route.known:
            route.take(group, route.deleted(group))
    return route
