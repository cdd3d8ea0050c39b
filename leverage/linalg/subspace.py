"""Rank-deficient problems: the numerical row space of the data, and what lies outside it."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from leverage.linalg.arrays import EPS, Array, gaussian, norms
from leverage.linalg.factors import Factor


def _orthonormal(columns: Array, complement: bool = False) -> Array:
    """A basis of the span of the columns, or of its complement, accurate in every row.

    Rows of very different size stay accurate under Householder QR when they are sorted and the
    columns are pivoted.
    """
    order = np.argsort(-np.abs(columns).max(axis=1, initial=0.0), kind="stable")
    q = scipy.linalg.qr(columns[order], mode="full" if complement else "economic", pivoting=True)[0]
    return np.asarray(q[np.argsort(order), columns.shape[1] if complement else 0 :])


@dataclass(frozen=True, eq=False)
class RowSpace:
    """The span of the centred rows. Its rank does not depend on the units of the columns."""

    basis: Array  # (d, rank), orthonormal
    mean: Array  # (lead, d)
    scale: Array  # column norms before centring: the size of the data's own rounding
    scaled_basis: Array
    singular: Array
    cutoff: float

    @classmethod
    def of(cls, centred: Array, mean: Array, scale: Array, n: int) -> "RowSpace":
        """From any matrix with the same Gram matrix as the n centred rows."""
        d = len(scale)
        scale = np.where(scale > 0, scale, 1e-200)
        tall = d <= 2 * len(centred)
        _, singular, vt = np.linalg.svd(centred / scale, full_matrices=tall)
        cutoff = EPS * (2 + max(n, d) ** 0.5) * singular.max(initial=1.0)
        rank = int((singular > cutoff).sum())
        used = np.any(centred, axis=0).reshape(-1, 1)
        kept = vt[:rank].T * used
        if rank in (0, d):
            basis = np.eye(d, rank)
        elif tall:
            # A column outside every dependency must not leak into the null space through its units.
            noise = min(cutoff / singular[rank - 1], 1e-8)
            null = vt[rank:].T * (norms(vt[rank:]) > noise)[:, None]
            units = np.where(scale > 1e-200, scale, scale.max())
            basis = _orthonormal(null / units[:, None], complement=True)
        else:
            basis = _orthonormal(kept * scale[:, None])
        basis = basis * used
        return cls(basis, mean, scale, kept, singular[:rank], cutoff)

    @property
    def full(self) -> bool:
        return bool(self.basis.shape[0] == self.basis.shape[1])

    def centre(self, rows: Array) -> Array:
        lead = len(self.mean)
        return np.asarray(rows[:, lead:] - rows[:, :lead] @ self.mean)

    def reject(self, rows: Array) -> Array:
        """The part of (k, d) rows that is orthogonal to the row space."""
        return np.asarray(rows - (rows @ self.basis) @ self.basis.T)

    @property
    def null_scale(self) -> float:
        """The size of the columns that the null space involves."""
        return float(np.linalg.norm(self.reject(gaussian(1, len(self.scale))) * self.scale))

    def excludes(self, rows: Array) -> bool:
        """Whether any design row leaves the row space by more than rounding."""
        scaled = self.centre(rows) / self.scale
        inside = scaled @ self.scaled_basis
        outside = np.abs(scaled - inside @ self.scaled_basis.T).max(axis=1)
        noise = self.cutoff * (1 + np.abs(inside / self.singular).sum(axis=1))
        return bool((outside > noise).any())


@dataclass(frozen=True, eq=False)
class Restricted(Factor):
    """A factor whose coefficients stay in a row space; for alpha = 0, that of least norm."""

    space: RowSpace
    inner: Factor

    def whiten(self, rows: Array) -> Array:
        lead = len(self.space.mean)
        reduced = np.concatenate([rows[:, :lead], rows[:, lead:] @ self.space.basis], axis=1)
        return self.inner.whiten(reduced)

    def unwhiten(self, columns: Array) -> Array:
        lead, reduced = len(self.space.mean), self.inner.unwhiten(columns)
        return np.concatenate([reduced[:lead], self.space.basis @ reduced[lead:]])


@dataclass(frozen=True, eq=False)
class Completed(Factor):
    """A restricted factor together with the null space, where the curvature is alpha alone."""

    space: RowSpace
    restricted: Factor
    alpha: float

    def whiten(self, rows: Array) -> Array:
        outside = self.space.reject(self.space.centre(rows)) / self.alpha**0.5
        return np.concatenate([outside, self.restricted.whiten(rows)], axis=1)

    def unwhiten(self, columns: Array) -> Array:
        d = len(self.space.scale)
        outside = self.space.reject(columns[:d].T).T / self.alpha**0.5
        null = np.concatenate([-self.space.mean @ outside, outside])
        return np.asarray(null + self.restricted.unwhiten(columns[d:]))
