"""The eigenpairs of a matrix AᵀA, found in the smaller of A's two dimensions."""

from typing import NamedTuple

import numpy as np

from leverage.linalg.arrays import EPS, Array


def largest(symmetric: Array) -> float:
    """The largest eigenvalue of a positive semidefinite matrix."""
    return float(np.linalg.eigvalsh(symmetric).max(initial=0.0))


def squared_norm(a: Array) -> float:
    """The square of the spectral norm."""
    return largest(a @ a.T if len(a) < a.shape[1] else a.T @ a)


class Spectrum(NamedTuple):
    """F = basis · diag(values) · basisᵀ, with the largest value first.

    Columns whose value is lost in rounding need not be orthonormal.
    """

    values: Array
    basis: Array

    @classmethod
    def of(cls, rows: Array, signs: Array | None = None) -> "Spectrum":
        """Of Aᵀ diag(signs) A."""
        if signs is not None:
            q, r = np.linalg.qr(rows.T)
            values, vectors = np.linalg.eigh((r * signs) @ r.T)
            return cls(values[::-1].copy(), q @ vectors[:, ::-1].copy())
        if len(rows) >= rows.shape[1]:
            return cls.of_matrix(rows.T @ rows)
        values, vectors = cls.of_matrix(rows @ rows.T)
        values = np.maximum(values, EPS**2 * values.max(initial=0.0))
        return cls(values, rows.T @ (vectors / np.sqrt(np.where(values > 0, values, 1.0))))

    @classmethod
    def of_matrix(cls, matrix: Array) -> "Spectrum":
        """Of a positive semidefinite matrix."""
        values, vectors = np.linalg.eigh(matrix)
        return cls(np.maximum(values[::-1], 0.0), vectors[:, ::-1].copy())

    @property
    def limit(self) -> float:
        """The rho below which I − rho F is positive definite (statements 10 and 26)."""
        top = float(self.values.max(initial=0.0))
        return 1 / top if top > 0 else np.inf

    def resolve(self, rhos: Array, constant: Array, slope: Array) -> Array:
        """(I − rho F)⁻¹ (constant + rho · slope), as (r, rhos, c) from right sides of (r, c)."""
        extra = np.tensordot(self.basis, self.gains(rhos, constant, slope), 1)
        return np.asarray(constant[:, None] + rhos[:, None] * slope[:, None] + extra)

    def gains(self, rhos: Array, constant: Array, slope: Array) -> Array:
        """What `resolve` adds to its right side, in the coordinates of the basis."""
        rho = rhos[:, None]
        scaled = rho * self.values[:, None, None]
        inside = (self.basis.T @ constant)[:, None] + rho * (self.basis.T @ slope)[:, None]
        return np.asarray(scaled / (1 - scaled) * inside)

    def leading(self, share: float, total: float) -> int:
        """How many of the first values it takes to hold this share of `total`."""
        held = np.concatenate([[0.0], np.cumsum(self.values)])
        return int(np.searchsorted(held, share * total * (1 - len(self.basis) * EPS)))
