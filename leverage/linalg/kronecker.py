"""A preconditioner for a layer of weights, in the manner of EKFAC (George et al. 2018)."""

from collections.abc import Callable

import numpy as np

from leverage.linalg.arrays import Array, gaussian

RANK = 32


def _axes(rows: Array, weights: Array) -> Array:
    """Roughly the leading eigenvectors of Σ w · row rowᵀ, as orthonormal columns."""
    size = rows.shape[1]
    basis = np.eye(size)
    if size > RANK:
        basis = np.linalg.qr(rows.T @ (weights[:, None] * (rows @ gaussian(size, RANK))))[0]
        basis = np.linalg.qr(rows.T @ (weights[:, None] * (rows @ basis)))[0]
    inside = rows @ basis
    return np.asarray(basis @ np.linalg.eigh((inside.T * weights) @ inside)[1])


def kronecker(left: Array, right: Array, shift: float) -> Callable[[Array], Array]:
    """Roughly the inverse of shift · I + Σ vec(l rᵀ) vec(l rᵀ)ᵀ, as a map of matrices.

    l and r are the rows of `left` and `right`. The map is diagonal over the products of their
    leading axes, and takes the mean curvature over the other axes.
    """
    squares = [np.einsum("ki,ki->k", rows, rows) for rows in (left, right)]
    u, v = _axes(left, squares[1]), _axes(right, squares[0])
    shares = []
    for rows, axes, total in zip((left, right), (u, v), squares, strict=True):
        inside = np.square(rows @ axes)
        outside = np.maximum(total - inside.sum(axis=1), 0) / max(1, len(axes) - axes.shape[1])
        shares.append(np.column_stack([inside, outside]))
    scale = 1 / (shares[0].T @ shares[1] + shift)
    rest, by_u, by_v = scale[-1, -1], scale[:-1, -1:], scale[-1, :-1]
    both = scale[:-1, :-1] - by_u - by_v + rest

    def solve(matrix: Array) -> Array:
        rows = u.T @ matrix
        out = rest * matrix + u @ ((by_u - rest) * rows + (both * (rows @ v)) @ v.T)
        return np.asarray(out + ((matrix @ v) * (by_v - rest)) @ v.T)

    return solve
