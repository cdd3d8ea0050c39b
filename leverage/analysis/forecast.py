"""From a method to its steps: the one place that knows every kind of method."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from leverage.analysis.branch import branch
from leverage.analysis.local import Local, Points, Push, without
from leverage.analysis.ridge import Exact
from leverage.data import checks
from leverage.linalg.arrays import Array
from leverage.methods import Method, Newton, Projected, Reweighting
from leverage.methods.graddiff import GradDiff


def checked(method: Any) -> Method:
    if not isinstance(method, Method):
        raise TypeError(
            "method must be an instance of lv.GradDiff, lv.NPO, lv.SimNPO, lv.Projected, lv.Newton "
            f"or your own lv.Reweighting, such as lv.GradDiff(rho=0.5); got {method!r}."
        )
    checks.number(method.rho, "rho")  # a subclass may have its own __init__
    return method


def is_exact(local: Local, method: Method) -> bool:
    """Frozen weights only approximate the method that they come from."""
    return local.exact and not (
        isinstance(method, Reweighting) and method.frozen and not method._constant
    )


def weights_at(local: Local, method: Method, losses: Array) -> Array:
    """The weight of each forget row when the rows have these losses."""
    if not isinstance(method, Reweighting):
        return np.ones(len(losses))
    return method._weights(local.losses() if method.frozen else losses, local.known)


def slopes_at(local: Local, method: Method, losses: Array) -> Array | None:
    """The derivatives of those weights; None where they do not depend on the losses."""
    if not isinstance(method, Reweighting) or method.frozen or method._constant:
        return None
    return method.slope(losses, local.known)


def projector(local: Local, method: Method) -> Callable[[Array], Array]:
    """The projection of a change of θ onto the directions in which the method may move."""
    if not isinstance(method, Projected):
        return np.asarray
    return partial(without, local.busiest(method.energy))


def push_of(local: Local, method: Reweighting | Projected) -> Push:
    """The method, linearised at the retrained model (statements 19, 20 and 22)."""
    if isinstance(method, Projected):
        return Push(fixed=local.busiest(method.energy))
    if isinstance(method, GradDiff) and method.weights is None:
        return Push()
    losses = local.losses()
    return Push(weights_at(local, method, losses), slopes_at(local, method, losses))


def forecast(local: Local, method: Method, rhos: Array) -> Points:
    """Where the method ends, for each of the ascending rhos that is stable."""
    if isinstance(method, Newton):
        one = local.newton(method.retain_free)
        return Points(one.steps.repeat(len(rhos), axis=0), np.inf, one.residuals.repeat(len(rhos)))
    exact = is_exact(local, method)
    if exact and isinstance(method, Reweighting) and not method._constant:
        assert isinstance(local, Exact)
        return branch(local, method, rhos)
    points = local.solve(rhos, push_of(local, method))
    return points if exact else points._replace(bounds=None)
