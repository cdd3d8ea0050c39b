"""Stacks of small systems, one for each group of rows that is left out."""

from collections.abc import Iterator

import numpy as np

from leverage.linalg.arrays import EPS, Array


def inflate(hat: Array, right: Array) -> tuple[Array, Array]:
    """(I − P)⁻¹ right for positive semidefinite P (..., m, m), as in statement 6.

    Also returns the slack, a lower bound on the smallest eigenvalue of I − P that is sharp for
    one row or below ½. Where that is lost in rounding it is 0, and the solution has no meaning.
    """
    if hat.shape[-1] == 1:
        slack = np.where(hat < 1 - 8 * EPS, 1 - hat, 0.0)
        return right / np.where(slack > 0, slack, 1.0), slack[..., 0, 0]
    top = np.sqrt(np.einsum("...ij,...ij->...", hat, hat))
    heavy = (top > 0.5) & np.isfinite(top)
    top[heavy] = np.linalg.eigvalsh(hat[heavy])[:, -1]
    slack = np.where(top < 1 - 8 * EPS * hat.shape[-1], 1 - top, 0.0)
    matrix = np.eye(hat.shape[-1]) - hat
    matrix[slack == 0] = np.eye(hat.shape[-1])
    return np.linalg.solve(matrix, right), slack


def outer(stack: Array) -> Array:
    """A Aᵀ for each matrix of a stack."""
    if stack.shape[-2] == 1:
        return np.asarray(np.einsum("...j,...j->...", stack, stack)[..., None])
    return np.asarray(stack @ stack.mT)


def scatter(stack: Array) -> Array:
    """(c, p, p), Σ vvᵀ over the first axis of (k, p, c), for each column."""
    return outer(np.ascontiguousarray(stack.T))


def outers(stack: Array, diagonals: Array) -> Iterator[tuple[slice, Array]]:
    """A diag(f) Aᵀ for a stack (k, m, r) and each column f of `diagonals`, some columns at a time.

    Yields which columns, and their matrices (columns, k, m, m).
    """
    (k, m, r), count = stack.shape, diagonals.shape[1]
    if m > min(count, 32):
        for index in range(count):
            yield slice(index, index + 1), outer(stack * np.sqrt(diagonals[:, index]))[None]
        return
    # The products of pairs of rows serve every column, through one matrix product.
    out = np.empty((count, k, m, m))
    for row in range(m):
        pairs = (stack[:, row:] * stack[:, row, None]).reshape(-1, r)
        sums = (pairs @ diagonals).T.reshape(count, k, -1)
        out[:, :, row, row:] = out[:, :, row:, row] = sums
    yield slice(None), out


def inverted(stack: Array) -> tuple[Array, Array]:
    """The inverses of positive definite matrices, and their condition numbers after scaling.

    One that is singular to working precision gets an infinite condition number.
    """
    if stack.shape[-1] == 1:
        return 1 / stack, np.where(stack[..., 0, 0] > 0, 1.0, np.inf)
    scale = np.sqrt(np.einsum("...ii->...i", stack))[..., None]
    values, vectors = np.linalg.eigh(np.nan_to_num(stack / scale / scale.mT))
    condition = np.where(values[..., 0] > 0, values[..., -1] / values[..., 0], np.inf)
    return outer(vectors / scale / np.sqrt(values)[..., None, :]), condition
