"""The dense form: one factor of H, and one eigendecomposition for every rho."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from leverage.analysis.evidence import Estimate
from leverage.analysis.local import Local, Points, Push
from leverage.linalg.arrays import Array
from leverage.linalg.factors import Factor, thin
from leverage.linalg.spectrum import Spectrum, largest, squared_norm


@dataclass(frozen=True, eq=False)
class Directions:
    """A whitened spectrum, whose basis is turned into steps at most once."""

    factor: Factor
    spectrum: Spectrum

    @cached_property
    def steps(self) -> Array:
        return self.factor.unwhiten(self.spectrum.basis)


class Whitened(Local):
    """A split in coordinates where H is the identity, so that K_ff = n VVᵀ.

    Attributes:
        white: V, the whitened Jacobian of the forget rows, of shape (m, block, r).
        drift: The whitened −n∇R. Like every vector here it has a column for each output that
            shares K.
    """

    factor: Factor
    white: Array
    drift: Array

    @abstractmethod
    def images(self, x: Array, columns: Array) -> Array:
        """J @ columns for new rows, with `block` rows for each."""

    @abstractmethod
    def retain_images(self, columns: Array) -> Iterator[Array]:
        """J_r @ columns, in blocks of rows."""

    def constraints(self, fixed: Array) -> Array:
        """Rows that give a step's components along the fixed directions."""
        return fixed.T

    def bounds(self, rhos: Array, weights: Array, modes: Directions) -> Array | None:
        """Bounds on the two RMS gaps, for the models that have them."""
        return None

    @property
    def flat(self) -> Array:
        return self.white.reshape(len(self.white) * self.white.shape[1], self.white.shape[2])

    def roots(self, white: Array, weights: Array) -> Array:
        """√w SᵀV, whose Gram matrix is the forget rows' curvature (statement 26)."""
        root = self.original._loss.root(self.outputs, white)
        return np.asarray(np.sqrt(weights)[:, None, None] * root).reshape(-1, white.shape[2])

    @cached_property
    def spectrum(self) -> Spectrum:
        """That of GradDiff."""
        return Spectrum.of(self.roots(self.white, self.weights))

    def solve(self, rhos: Array, push: Push) -> Points:
        white, delta, start = self.white, self.delta, self.drift
        offset = np.zeros_like(start)
        if push.fixed is not None:
            white, delta, start, offset = self._confined(push.fixed)
        weights = self.weights if push.weight is None else self.weights * push.weight
        if push.slope is not None:
            bend = self.weights * push.slope
            gradients = np.sqrt(np.abs(bend))[:, None] * np.einsum("mc,mcr->mr", delta, white)
            rows = np.concatenate([self.roots(white, weights), gradients])
            spectrum = Spectrum.of(rows, np.append(np.ones(len(rows) - len(bend)), np.sign(bend)))
        elif push.weight is None and push.fixed is None:
            spectrum = self.spectrum
        else:
            spectrum = Spectrum.of(self.roots(white, weights))
        rhos = rhos[(rhos < spectrum.limit) & (rhos * spectrum.values.max(initial=0.0) < 1)]
        pushed = (weights[:, None] * delta).reshape(-1, start.shape[1])
        force = white.reshape(len(pushed), white.shape[2]).T @ pushed
        modes = Directions(self.factor, spectrum)
        if 2 * len(rhos) * start.shape[1] <= len(spectrum.values):
            steps = self.steps(spectrum.resolve(rhos, start, force) + offset[:, None])
        else:  # with many rhos it is cheaper to unwhiten the modes that all steps are made of
            ends = np.hsplit(self.factor.unwhiten(np.hstack([start + offset, force])), 2)
            extra = np.tensordot(modes.steps, spectrum.gains(rhos, start, force), 1)
            steps = self._stacked(extra + ends[0][:, None] + rhos[:, None] * ends[1][:, None])
        bounds: Callable[[], Array | None] | None = None
        if push.fixed is None:
            bounds = partial(self.bounds, rhos, weights, modes)
        return Points(steps, spectrum.limit, np.zeros(len(rhos)), bounds)

    def steps(self, white: Array) -> Array:
        """Whitened steps of shape (r, k, columns) as k steps in the shape of θ."""
        r, k, columns = white.shape
        steps = self.factor.unwhiten(white.reshape(r, k * columns))
        return self._stacked(steps.reshape(len(steps), k, columns))

    def _stacked(self, steps: Array) -> Array:
        return steps.swapaxes(0, 1).reshape(steps.shape[1], *self.original._theta.shape)

    def _confined(self, fixed: Array) -> tuple[Array, Array, Array, Array]:
        """Go to the best point that has the original values along `fixed`; remove those axes."""
        away = self.away.reshape(len(fixed), -1)
        normals, upper = np.linalg.qr(self.factor.whiten(self.constraints(fixed)).T)
        offset = normals @ np.linalg.solve(upper.T, fixed.T @ away)
        moved = (self.flat @ offset).reshape(self.delta.shape)
        delta = self.delta + self.original._loss.curvature(self.outputs)(moved)
        free = float(fixed.shape[1] < len(fixed))
        white = free * (self.flat - (self.flat @ normals) @ normals.T)
        drift = free * (self.drift - normals @ (normals.T @ self.drift))
        return white.reshape(self.white.shape), delta, drift, offset

    @cached_property
    def _influence(self) -> Array:
        """n H⁻¹J_fᵀ."""
        return self.original.n * self.factor.unwhiten(self.flat.T)

    def kernel(self, X: Any) -> Array:
        return self.original._map(X, lambda x: self.images(x, self._influence))

    def spanned(self) -> tuple[Factor, Array]:
        """The factor and V, without any directions that no retained row has."""
        return self.factor, self.flat

    def known_cross_kernel(self) -> Array | None:
        """K_rf, where the whitening has already given it."""
        return None

    def cross_kernel(self) -> Array:
        if (known := self.known_cross_kernel()) is not None:
            return known
        factor, flat = self.spanned()
        out, start = np.empty((len(self.rest) * self.block, len(flat))), 0
        for image in self.retain_images(self.original.n * factor.unwhiten(flat.T)):
            out[start : start + len(image)] = image
            start += len(image)
        return out

    def self_kernel(self) -> Array:
        return np.asarray(self.original.n * (self.flat @ self.flat.T))

    def lambda_max(self) -> Estimate:
        return Estimate(self.original.n * squared_norm(self.flat))

    def retain_gram(self, columns: Array) -> Array:
        """(J_r columns)ᵀ(J_r columns)."""
        return np.asarray(sum(image.T @ image for image in self.retain_images(columns)))

    @cached_property
    def _cross(self) -> Array:
        """A small matrix with the nonzero eigenvalues of K_rfᵀK_rf."""
        if (known := self.known_cross_kernel()) is not None:
            known = thin(known)
            return np.asarray(known @ known.T)
        factor, flat = self.spanned()
        return self.retain_gram(self.original.n * factor.unwhiten(thin(flat).T))

    def cross_norm(self, frobenius: bool) -> Estimate:
        return Estimate((self._cross.trace() if frobenius else largest(self._cross)) ** 0.5)
