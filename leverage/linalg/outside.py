"""The part of a row outside the span of a problem's rows, where it is a small difference."""

import numpy as np

from leverage.linalg import compensated
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.problem import CACHED, Problem
from leverage.linalg.solution import ratio
from leverage.linalg.subspace import Completed


def rounding(factor: Completed, scale: Array, white: Array) -> float:
    """The relative error that the rounding of that part gives the worst whitened row's leverage.

    A row is Xᵀa plus the part, with ‖a‖ at most its whitened norm within the span. So the part is
    uncertain by ε‖X‖‖a‖, and it counts 1 / alpha times.
    """
    outside, inside = map(norms, np.split(white.T, [len(factor.space.scale)]))
    lost = EPS * np.hypot.reduce(scale[len(factor.space.mean) :]) * inside / factor.alpha**0.5
    return ratio(lost * (2 * outside + lost), outside**2 + inside**2)


def whiten(factor: Completed, problem: Problem, x: Array) -> Array:
    """`factor.whiten` of the design of x, with Xᵀa taken off first in extra precision."""
    frame = problem.frame
    design, error = frame.design(x), frame.design_error(x)
    inside = factor.restricted.whiten(design)
    steps = factor.restricted.unwhiten(inside.T)
    high, low = design.T, 0.0 if error is None else error.T
    for block in problem.rows.blocks(max(CACHED // problem.size, 8)):
        rows = frame.design(block.x, "F")
        sliced = compensated.Sliced(rows, frame.design_error(block.x))
        terms = sliced.transposed_times(block.weighted(-rows @ steps))
        high, lost = compensated.total([high, *terms])
        low = low + lost
    return np.hstack([factor.outside((high + low).T), inside])
