"""Rows taken from a ridge model one after another, each by a rank-one change of the hat matrix.

A step costs one product with X, where a new ranking costs about a fit. It has no error estimate,
so it only proposes rows.
"""

import numpy as np

from leverage.analysis.held_out.exact import ExactRoute
from leverage.linalg.arrays import Array

FRAIL = 1e-6
"""The share of the largest 1 − h below which a row's is not followed."""


def _best(ahead: Array, paths: list[tuple[int, ...]], width: int) -> list[tuple[int, int]]:
    """The paths and rows of the smallest finite entries of (paths, n), each set of rows once."""
    flat, count = ahead.ravel(), min(ahead.size, width * min(len(paths), 4))
    places = np.argpartition(flat, count - 1)[:count] if count > 1 else np.array([flat.argmin()])
    found: dict[frozenset[int], tuple[int, int]] = {}
    for place in places[np.argsort(flat[places])].tolist():
        if len(found) == width or flat[place] == np.inf:
            break
        path, row = divmod(place, ahead.shape[1])
        found.setdefault(frozenset((*paths[path], row)), (path, row))
    return list(found.values())


def walk(
    route: ExactRoute, direction: Array, gap: float, width: int, most: int
) -> tuple[Array, float] | None:
    """The ranks of rows whose removal lowers ⟨direction, θ⟩ by over `gap`, and the gap then left.

    It follows the `width` best sets of each size, and ends with the best if none of `most` rows
    will do. None if a leverage comes too close to 1.
    """
    used, floor = direction.any(axis=0), FRAIL * route.slack.max()
    residual = -(np.sqrt(route.weights) * route.slack)[:, None] * route.residual
    # For each path: the residuals and the responses of the rows, as (2, outputs, n).
    values = np.array([[residual.T[used], route.response(direction).T[used]]])
    slack, gaps = route.slack[None], np.array([gap])
    history = np.empty((1, most, len(residual)))
    paths: list[tuple[int, ...]] = [()]
    for size in range(most):
        if not slack.min() > floor:
            return None
        gains = np.einsum("kcn,kcn->kn", values[:, 0], values[:, 1]) / slack
        ahead = np.where(gains > 0, gaps[:, None] - gains, np.inf)
        if not (best := _best(ahead, paths, width)):
            break
        old, rows = np.transpose(best)
        paths, gaps = [(*paths[path], row) for path, row in best], ahead[old, rows]
        if gaps[0] < 0 or size + 1 == most:
            break
        if width > 1:
            history, past = np.empty((len(old), *history.shape[1:])), history[old, :size]
            history[:, :size] = past
        new, root = np.arange(len(old)), np.sqrt(slack[old, rows])[:, None]
        earlier = history[new, None, :size, rows] @ history[:, :size]
        history[:, size] = column = (route.leverages(rows) + earlier[:, 0]) / root
        own = values[old, :, :, rows] / root[:, None]
        values = values[old] + own[..., None] * column[:, None, None]
        slack = slack[old] - column**2
        slack[new, rows] = np.inf  # so a row that has gone has no gain
    return np.array(paths[0], dtype=np.intp), float(gaps[0])
