"""Factors W of an inverse curvature, H⁻¹ = W Wᵀ: factor once, query often."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from leverage.linalg.arrays import Array
from leverage.linalg.spectrum import Spectrum

BLOCK = 60  # OpenBLAS starts threads from 64 columns; see the package docstring


class Factor(ABC):
    """A matrix W of shape (p, r) with H⁻¹ = W Wᵀ, known through its products."""

    @abstractmethod
    def whiten(self, rows: Array) -> Array:
        """rows @ W. Inner products of whitened rows are leverages, x H⁻¹ x'ᵀ."""

    @abstractmethod
    def unwhiten(self, columns: Array) -> Array:
        """W @ columns."""

    def solve(self, columns: Array) -> Array:
        """H⁻¹ @ columns."""
        return self.unwhiten(self.whiten(columns.T).T)


def _blocks(size: int) -> list[slice]:
    return [slice(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK)]


def _invert(upper: Array) -> Array:
    # Inverting the transpose keeps R·R⁻¹ − I small, which is the residual that whitening meets.
    inverse, info = lapack.dtrtri(upper.T, lower=1)
    if info:
        raise np.linalg.LinAlgError("singular triangular matrix")
    return np.asarray(inverse.T)


@dataclass(frozen=True, eq=False)
class Triangular(Factor):
    """W = R⁻¹ for H = RᵀR, applied by block substitution."""

    upper: Array
    inverses: list[tuple[slice, Array]]

    @classmethod
    def of(cls, upper: Array) -> "Triangular":
        """Wrap an upper triangular R; `LinAlgError` if its diagonal holds a zero."""
        return cls(upper, [(k, _invert(upper[k, k])) for k in _blocks(len(upper))])

    def whiten(self, rows: Array) -> Array:
        out = np.empty(rows.shape)
        for k, inverse in self.inverses:
            part = rows[:, k]
            if k.start:
                part = part - out[:, : k.start] @ self.upper[: k.start, k]
            np.matmul(part, inverse, out=out[:, k])
        return out

    def unwhiten(self, columns: Array) -> Array:
        out = np.empty(columns.shape)
        for k, inverse in reversed(self.inverses):
            part = columns[k]
            if k.stop < len(out):
                part = part - self.upper[k, k.stop :] @ out[k.stop :]
            np.matmul(inverse, part, out=out[k])
        return out


def cholesky(matrix: Array, shift: Array | float = 0.0) -> Triangular:
    """Factor matrix + diag(shift); `LinAlgError` unless that is positive definite.

    Written in blocks over `@`, because `np.linalg.cholesky` spends most of its time on
    transposed copies and SciPy's would wake the other BLAS.
    """
    size = len(matrix)
    upper, inverses = np.zeros((size, size)), []
    diagonal = np.zeros(size) + shift
    for k in _blocks(size):
        width = k.stop - k.start
        panel = matrix[k, k.start :] - upper[: k.start, k].T @ upper[: k.start, k.start :]
        lower, info = lapack.dpotrf((panel[:, :width] + np.diag(diagonal[k])).T, lower=1)
        if info:
            raise np.linalg.LinAlgError("matrix is not positive definite")
        upper[k, k] = lower.T
        inverse = _invert(lower.T)
        inverses.append((k, inverse))
        if k.stop < size:
            # One correction makes the product with an inverse as stable as a triangular solve.
            rest = inverse.T @ panel[:, width:]
            upper[k, k.stop :] = rest + inverse.T @ (panel[:, width:] - lower @ rest)
    return Triangular(upper, inverses)


@dataclass(frozen=True, eq=False)
class Woodbury(Factor):
    """The factor of H − AᵀA from that of H, in the few rows of A (statement 6).

    With V = A W and I − VVᵀ = RᵀR, the new inverse is W (I + CCᵀ) Wᵀ for C = VᵀR⁻¹. Further
    removals add columns to C, so a chain never nests.
    """

    base: Factor
    earlier: Array  # the columns of C from earlier removals
    white: Array  # the latest rows, whitened by `base`
    rows: Array  # those, mapped through I + CCᵀ
    core: Triangular

    @classmethod
    def remove(cls, factor: Factor, rows: Array, targets: Array) -> tuple["Woodbury", Array]:
        """Return the factor of H − AᵀA, and (H − AᵀA)⁻¹ Aᵀ targets."""
        base = factor.base if isinstance(factor, Woodbury) else factor
        white = base.whiten(rows)
        if isinstance(factor, Woodbury):
            earlier = factor.columns
            mapped = white + (white @ earlier) @ earlier.T
        else:
            earlier, mapped = np.empty((white.shape[1], 0)), white
        core = cholesky(-(mapped @ white.T), 1.0)
        steps = base.unwhiten(mapped.T @ core.solve(targets))
        return cls(base, earlier, white, mapped, core), steps

    @cached_property
    def columns(self) -> Array:
        """C, built only when the factor is used again."""
        return np.concatenate([self.earlier.T, self.core.whiten(self.rows.T).T]).T

    def whiten(self, rows: Array) -> Array:
        return self.extend(self.base.whiten(rows))

    def extend(self, white: Array) -> Array:
        """`whiten` for rows that `base` has whitened already."""
        return np.concatenate([white, white @ self.columns], axis=1)

    def unwhiten(self, columns: Array) -> Array:
        size = len(self.columns)
        return self.base.unwhiten(columns[:size] + self.columns @ columns[size:])


@dataclass(frozen=True, eq=False)
class LowRank(Factor):
    """W = H^−½ for H = shift · I + AᵀA, from the spectrum of the few rows of A."""

    spectrum: Spectrum
    shift: float

    def whiten(self, rows: Array) -> Array:
        return self.unwhiten(rows.T).T

    def unwhiten(self, columns: Array) -> Array:
        values, basis = self.spectrum
        change = np.expm1(-np.log1p(values / self.shift) / 2)
        return np.asarray((columns + (basis * change) @ (basis.T @ columns)) / self.shift**0.5)


def thin(rows: Array) -> Array:
    """A matrix with the same AᵀA and no more rows than columns."""
    return rows if len(rows) <= rows.shape[1] else np.asarray(np.linalg.qr(rows, mode="r"))


def triangle(matrix: Array) -> Array:
    """The R of a QR factorisation, with min(rows, columns) rows. May overwrite `matrix`."""
    size = min(matrix.shape)
    packed = lapack.dgeqrt(min(32, size), matrix, overwrite_a=True)[0]
    return np.asarray(np.triu(packed[:size]))
