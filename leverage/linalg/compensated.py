"""Residuals and gradients with about 40 extra bits, from ordinary BLAS products.

A matrix is cut into slices so short that products of slices, and their sums, have no rounding
error (the error-free splitting of Ozaki, Ogita, Oishi and Rump).
"""

from collections.abc import Iterable

import numpy as np

from leverage.linalg.arrays import Array

GAIN = 2.0**-34
"""What the slices take off the rounding error, with room for the largest blocks."""


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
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


def _exponents(a: Array) -> Array:
    return np.asarray(np.frexp(np.maximum(a.max(axis=0), -a.min(axis=0)))[1])


def _cut(a: Array, exponents: Array, bits: int) -> list[Array]:
    """Three slices that sum to `a`; the first two lie on a grid of `bits` bits a column."""
    slices = []
    for level in (1, 2):
        big = np.ldexp(1.5, exponents + 52 - level * bits)
        top = a + big
        top -= big
        slices.append(top)
        a = a - top
    return [*slices, a]


class Sliced:
    """The matrix high + low, cut once for products from either side."""

    def __init__(self, high: Array, low: Array | float) -> None:
        self.bits = (52 - max(high.shape).bit_length()) // 2
        self.exponents = _exponents(high)
        self.slices = _cut(high, self.exponents, self.bits)
        self.slices[-1] += low
        self.used = np.any(self.slices[0], axis=0).reshape(-1, 1)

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
        stacked, width = np.concatenate(right, axis=1), right[0].shape[1]
        top, middle, bottom = ((piece @ stacked).reshape(-1, 3, width) for piece in left)
        small = top[:, 2] + middle[:, 1:].sum(axis=1) + bottom.sum(axis=1)
        return [top[:, 0], top[:, 1], middle[:, 0], small]
