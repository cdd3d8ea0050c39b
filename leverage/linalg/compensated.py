"""Residuals and gradients with about 40 extra bits, from ordinary BLAS products.

A matrix is cut into slices so short that products of slices, and their sums, have no rounding
error (the error-free splitting of Ozaki, Ogita, Oishi and Rump).
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from leverage.linalg import sparse
from leverage.linalg.arrays import Array, norms

GAIN = 2.0**-34
"""What the slices take off the rounding error, with room for the largest blocks."""
ALL = slice(None)


def two_sum(a: Array, b: Array | float) -> tuple[Array, Array]:
    """The rounded sum and its exact error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def total(terms: Iterable[Array]) -> tuple[Array, Array]:
    """The sum as a high and a low part."""
    high = low = np.zeros(())
    for term in terms:
        high, error = two_sum(high, term)
        low = low + error
    return high, low


def _sizes(a: Array) -> Array:
    return np.asarray(np.maximum(a.max(axis=0), -a.min(axis=0)))


def _exponents(a: Array) -> Array:
    return np.asarray(np.frexp(_sizes(a))[1])


def _cut(a: Array, exponents: Array, bits: int, columns: Array | slice = ALL) -> list[Array]:
    """Three slices that sum to `a`; the first two lie on a grid of `bits` bits a column.

    For the entries of a sparse matrix, `columns` says where each stands.
    """
    slices: list[Array] = []
    for level in (1, 2):
        big = np.ldexp(1.5, exponents + 52 - level * bits)[columns]
        top = a + big
        top -= big
        a = np.subtract(a, top, out=a if slices else None)
        slices.append(top)
    return [*slices, a]


def _top(a: Array, sizes: Array, columns: Array | slice = ALL) -> Array:
    """`a` on a grid that lies 25 bits below each column's size."""
    big = np.ldexp(1.5, np.frexp(sizes)[1] + 27)[columns]
    top = a + big
    top -= big
    return np.asarray(top)


def long_sums(x: Any, columns: Array) -> tuple[Array, Array, Array]:
    """xᵀ @ columns as an exact and a small part, from one cut.

    The third value holds the squared norms of columns whose plain sums would round as much.
    """
    if sparse.is_sparse(x):
        squares = np.bincount(x.indices, x.data**2, x.shape[1])
        data = _top(x.data, np.sqrt(squares), x.indices)
        top, rest = sparse.like(x, data), sparse.like(x, x.data - data)
    else:
        top = _top(x, np.sqrt(squares := np.einsum("ij,ij->j", x, x)))
        rest = x - top
    high, turned, gain = _top(columns, norms(columns)), top.T, 2.0**-48 * len(columns)
    return turned @ high, turned @ (columns - high) + rest.T @ columns, squares * gain


class Sliced:
    """The matrix high + low, cut once for products from either side."""

    def __init__(self, high: Any, low: Any = None) -> None:
        if sparse.is_sparse(high):
            terms, sizes = int(np.diff(high.indptr).max()), np.zeros(high.shape[1])
            np.maximum.at(sizes, high.indices, np.abs(high.data))
        else:
            terms, sizes = high.shape[1], _sizes(high)
        self.bits = (52 - int(max(high.shape[0], terms)).bit_length()) // 2
        self.exponents, self.used = np.frexp(sizes)[1], sizes[:, None] > 0
        if sparse.is_sparse(high):
            cuts = _cut(high.data, self.exponents, self.bits, high.indices)
            self.slices = [sparse.like(high, cut) for cut in cuts]
        else:
            self.slices = _cut(high, self.exponents, self.bits)
        if low is not None:
            self.slices[-1] += low

    def times(self, columns: Array) -> list[Array]:
        """Terms that sum to matrix @ columns."""
        # Every product in a row must land on one grid, so cut in the units of the outputs.
        units = self.exponents[:, None]
        scaled = np.ldexp(columns * self.used, units)
        parts = [np.ldexp(part, -units) for part in _cut(scaled, _exponents(scaled), self.bits)]
        return self._products(self.slices, parts)

    def transposed_times(self, columns: Array) -> list[Array]:
        """Terms that sum to matrix.T @ columns."""
        parts = _cut(columns, _exponents(columns), self.bits)
        return self._products([piece.T for piece in self.slices], parts)

    @staticmethod
    def _products(left: list[Array], right: list[Array]) -> list[Array]:
        (top, middle, bottom), (high, low, rest) = left, right
        small = top @ rest + middle @ (low + rest) + bottom @ (high + low + rest)
        return [top @ high, top @ low, middle @ high, small]
