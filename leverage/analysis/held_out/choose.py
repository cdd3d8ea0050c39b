"""The rule for ridge: the cheapest route, then slower ones for the groups that need them."""

import numpy as np

from leverage.analysis.held_out.exact import ExactRoute
from leverage.analysis.held_out.primal import Primal
from leverage.data.groups import Groups
from leverage.linalg import solvers
from leverage.models.ridge import Ridge


@np.errstate(all="ignore")  # a route that overflows shows it in its error estimate
def exact_route(model: Ridge, groups: Groups) -> ExactRoute:
    solution = model._solution
    if solution.solver == "dual":
        solution = solvers.fit(solution.problem, "qr")
    route = Primal(model, groups, solution)
    while not solution.orthogonal and (route.doubtful & route.mild).any():
        solution = solvers.fit(solution.problem, "qr")
        route = Primal(model, groups, solution)
    for group in np.flatnonzero(route.doubtful & ~route.mild):
        route.take(group, route.deleted(group))
    return route
