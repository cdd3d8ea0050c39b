"""Follow a minimum of R − rho F from rho = 0 until its branch ends."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leverage.linalg.arrays import Array


class Expansion(NamedTuple):
    """An objective around one point and one rho."""

    gradient: Array
    force: Array  # ∇F: minus the derivative of the gradient by rho
    solve: Callable[[Array], Array]  # by the Hessian; `LinAlgError` unless positive definite


Expand = Callable[[Array, float], Expansion]


def _correct(
    expand: Expand, x: Array, rho: float, reach: float, tolerance: float, floor: float
) -> tuple[Array, Array]:
    """Newton's method: the minimum within `reach` of x, and its derivative by rho."""
    for _ in range(12):
        here = expand(x, rho)
        step = here.solve(here.gradient)
        x, size = x - step, float(np.linalg.norm(step))
        if size <= tolerance * np.linalg.norm(x) + floor:
            return x, here.solve(here.force)
        if not size <= reach:
            break
        reach = size / 2
    raise np.linalg.LinAlgError("Newton's method does not contract")


def follow(
    expand: Expand,
    start: Array,
    rhos: Array,
    tolerance: float,
    floor: float = 0.0,
    resolution: float = 0.0,
) -> tuple[list[Array], float | None]:
    """The minima at the ascending rhos that the branch reaches, and the rho at which it ends.

    A step counts only if the tangent predicted it well and turned little, so that it cannot land
    on another branch. Points are right to the square of `tolerance`, and the end to `tolerance`
    or to a coarser `resolution`. The end is None if it lies past the last rho. A correction under
    `floor` counts as noise.
    """
    points: list[Array] = []
    rho, stride = 0.0, np.inf
    x, tangent = _correct(expand, start, rho, np.inf, tolerance, floor)
    for target in rhos:
        while rho < target:
            ahead = min(rho + stride, target)
            stride, speed = ahead - rho, float(np.linalg.norm(tangent))
            try:
                found, turned = _correct(
                    expand, x + stride * tangent, ahead, stride * speed / 4, tolerance, floor
                )
                most = max(speed, float(np.linalg.norm(turned))) / 2
                if not np.linalg.norm(turned - tangent) <= most:
                    raise np.linalg.LinAlgError("the branch turned")
            except np.linalg.LinAlgError:
                if stride <= max(tolerance, resolution) * rho + 1e-300:
                    return points, ahead
                stride /= 2 if rho else 4
            else:
                rho, x, tangent = ahead, found, turned
                stride = np.inf if rho == target else 2 * stride
        points.append(x)
    return points, None
