"""Stacks of small systems, one for each group of rows that is left out."""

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
