"""Rank-deficient problems: the numerical row space of the data, and what lies outside it."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from leverage.linalg.arrays import EPS, Array, gaussian, norms
from leverage.linalg.factors import Factor, cholesky


def _orthonormal(columns: Array) -> Array:
    """A basis of the span of the columns, accurate in every row.

    Rows of very different size stay accurate under Householder QR when they are sorted and the
    columns are pivoted.
    """
    order = np.argsort(-np.abs(columns).max(axis=1), kind="stable")
    q = scipy.linalg.qr(columns[order], mode="economic", pivoting=True)[0]
    return np.asarray(q[np.argsort(order)])


def _links(upper: Array, rank: int, inverse: Array, unit: float) -> Array:
    """T with R₁₁T = R₁₂, cleared of entries that are only rounding.

    A column outside every dependency would otherwise leak into the null space through its units.
    """
    square, sizes = upper[:rank, :rank], norms(upper)
    links = scipy.linalg.solve_triangular(square, upper[:rank, rank:])
    slack = unit * (sizes[rank:] + sizes[:rank] @ np.abs(links)) + norms(upper[rank:, rank:])
    dust = np.where(np.abs(links) <= np.outer(norms(inverse.T), slack), links, 0.0)
    return np.asarray(links - dust * (norms(square @ dust) <= slack))


@dataclass(frozen=True, eq=False)
class RowSpace:
    """The span of the centred rows. Its rank does not depend on the units of the columns.

    In columns divided by `scale` and taken in `order`, the rows span the rows of [I links].
    """

    basis: Array  # (d, rank), orthonormal
    mean: Array  # (lead, d)
    scale: Array  # column norms before centring: the size of the data's own rounding
    order: Array
    links: Array
    inverse: Array  # whitens the first `rank` columns of a row with the mean weight
    cutoff: float  # the rounding of a row without its weight

    @classmethod
    def of(
        cls, centred: Array, mean: Array, scale: Array, n: int, weight: float = 1.0
    ) -> "RowSpace":
        """From any matrix with the same Gram matrix as the n centred rows of this mean weight."""
        d, unit = len(scale), EPS * (2 + max(n, len(scale)) ** 0.5)
        scaled = centred / np.where(scale > 0, scale, 1.0)
        singular = np.linalg.svd(scaled, compute_uv=False)
        cutoff = unit * singular.max(initial=1.0)
        rank = int((singular > cutoff).sum())
        cutoff /= weight**0.5
        if rank in (0, d):
            links, inverse = np.zeros((rank, d - rank)), np.zeros((rank, rank))
            return cls(np.eye(d, rank), mean, scale, np.arange(d), links, inverse, cutoff)
        upper, order = scipy.linalg.qr(scaled, mode="r", pivoting=True)
        inverse = scipy.linalg.solve_triangular(upper[:rank, :rank], np.eye(rank))
        links = _links(upper, rank, inverse, unit)
        basis = np.concatenate([np.eye(rank), links.T])
        if links.any():
            tied = np.ix_(np.append(links.any(axis=1), links.any(axis=0)), links.any(axis=1))
            basis[tied] = _orthonormal((basis * scale[order, None])[tied])
        inverse *= weight**0.5
        return cls(basis[np.argsort(order)], mean, scale, order, links, inverse, cutoff)

    @property
    def full(self) -> bool:
        return bool(self.basis.shape[0] == self.basis.shape[1])

    def centre(self, rows: Array) -> Array:
        lead = len(self.mean)
        return np.asarray(rows[:, lead:] - rows[:, :lead] @ self.mean)

    def reduce(self, rows: Array) -> Array:
        """Design rows in the coordinates of the basis."""
        lead = len(self.mean)
        return np.concatenate([rows[:, :lead], rows[:, lead:] @ self.basis], axis=1)

    def reject(self, rows: Array) -> Array:
        """The part of (k, d) rows that is orthogonal to the row space."""
        # The second projection removes what rounding left of a large part inside the space.
        for _ in range(2):
            rows = rows - (rows @ self.basis) @ self.basis.T
        return rows

    def null_step(self, columns: Array) -> Array:
        """The part of (d, k) coefficients that moves no output, with its change of intercept."""
        outside = self.reject(columns.T).T
        return np.concatenate([-self.mean @ outside, outside])

    @property
    def null_scale(self) -> float:
        """The size of the columns that the null space involves."""
        return float(np.hypot.reduce(self.reject(gaussian(1, len(self.scale)))[0] * self.scale))

    def excludes(self, rows: Array) -> bool:
        """Whether any design row leaves the row space by more than rounding."""
        centred, used = self.centre(rows), self.scale > 0
        if centred[:, ~used].any():
            return True
        scaled = (centred / np.where(used, self.scale, 1.0))[:, self.order]
        basic, tied = np.split(scaled, [len(self.links)], axis=1)
        reach = 1 + np.abs(basic @ self.inverse).sum(axis=1)
        noise = self.cutoff * np.outer(reach, 1 + norms(self.links))
        return bool((np.abs(tied - basic @ self.links) > noise).any())


@dataclass(frozen=True, eq=False)
class Restricted(Factor):
    """A factor whose coefficients stay in a row space; for alpha = 0, that of least norm."""

    space: RowSpace
    inner: Factor

    def whiten(self, rows: Array) -> Array:
        return self.inner.whiten(self.space.reduce(rows))

    def unwhiten(self, columns: Array) -> Array:
        lead, reduced = len(self.space.mean), self.inner.unwhiten(columns)
        return np.concatenate([reduced[:lead], self.space.basis @ reduced[lead:]])


def factor_within(space: RowSpace | None, gram: Array, penalty: Array) -> Factor:
    """The Cholesky factor of a Gram matrix with its penalty, within a row space if given."""
    if space is None:
        return cholesky(gram, penalty)
    reduced = space.reduce(space.reduce(gram).T)
    return Restricted(space, cholesky(reduced, penalty[: len(reduced)]))


@dataclass(frozen=True, eq=False)
class Completed(Factor):
    """A restricted factor together with the null space, where the curvature is alpha alone."""

    space: RowSpace
    restricted: Factor
    alpha: float

    def outside(self, rows: Array) -> Array:
        """The first d columns of `whiten`: the part of the rows in the null space."""
        return np.asarray(self.space.reject(self.space.centre(rows)) / self.alpha**0.5)

    def whiten(self, rows: Array) -> Array:
        return np.concatenate([self.outside(rows), self.restricted.whiten(rows)], axis=1)

    def unwhiten(self, columns: Array) -> Array:
        d = len(self.space.scale)
        null = self.space.null_step(columns[:d]) / self.alpha**0.5
        return np.asarray(null + self.restricted.unwhiten(columns[d:]))
