"""The rule for a route. For ridge it is the cheapest route, then slower ones where needed."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from leverage.analysis.held_out.base import Refit
from leverage.analysis.held_out.dual import Dual
from leverage.analysis.held_out.exact import ExactRoute
from leverage.analysis.held_out.newton import OneStep
from leverage.analysis.held_out.primal import Primal
from leverage.analysis.held_out.refine import refined
from leverage.data.groups import Groups
from leverage.linalg import solvers
from leverage.linalg.arrays import Array
from leverage.linalg.solvers.dual import Kernel
from leverage.models.linear import Linear
from leverage.models.logistic import Logistic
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


def _refits(route: Primal | Dual, chosen: Array) -> Iterator[tuple[int, Refit]]:
    """By refinement where that converges, and otherwise by real deletions."""
    left = chosen.copy()
    if isinstance(route, Primal) and left.any():
        for group, refit in refined(route, np.flatnonzero(chosen)):
            left[group] = False
            yield group, refit
    yield from ((group, route.deleted(group)) for group in np.flatnonzero(left).tolist())


@np.errstate(all="ignore")
def _changes(route: Primal, chosen: Array) -> dict[int, Array]:
    return {group: refit.change for group, refit in _refits(route, chosen)}


@np.errstate(all="ignore")  # a route that overflows shows it in its error estimate
def exact_route(model: Ridge, groups: Groups) -> ExactRoute:
    """The models without each group, all as accurate as `model.forget` would give them."""
    n, d = model._rows.shape
    wide = d > n or isinstance(model._solution.factor, Kernel)
    route = (_dual(model, groups) if wide else None) or _primal(model, groups)
    now = route.doubtful
    if isinstance(route, Primal) and (later := now & route.blurred).any():
        route.later, now = partial(_changes, route, later), now & ~later
    for group, refit in _refits(route, now):
        route.take(group, refit)
    return route


def route_for(model: Linear, groups: Groups, chosen: Array | None = None) -> ExactRoute | OneStep:
    """For either kind of model. A logistic one is refitted without each `chosen` group."""
    if isinstance(model, Ridge):
        return exact_route(model, groups)
    assert isinstance(model, Logistic)
    return OneStep(model, groups, np.zeros(len(groups), dtype=bool) if chosen is None else chosen)
