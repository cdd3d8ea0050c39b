"""Losses of one row, as functions of its outputs z (statement 24).

Outputs have shape (k, c). Targets are values of that shape, or class numbers of shape (k, 1).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import scipy  # which loads scipy.special on first use

from leverage.linalg.arrays import Array


class Loss(ABC):
    """A value ℓ, a gradient δ and a curvature B = SSᵀ, for each row."""

    @abstractmethod
    def value(self, outputs: Array, targets: Array) -> Array:
        """ℓ, of shape (k,)."""

    @abstractmethod
    def gradient(self, outputs: Array, targets: Array) -> Array:
        """δ, of shape (k, c)."""

    @abstractmethod
    def curvature(self, outputs: Array) -> Callable[[Array], Array]:
        """The map v ↦ Bv, for v of shape (k, c)."""

    @abstractmethod
    def root(self, outputs: Array, columns: Array) -> Array:
        """Sᵀ times columns of shape (k, c, r)."""


class Squared(Loss):
    """ℓ = ‖z − y‖²/2, so B = I."""

    def value(self, outputs: Array, targets: Array) -> Array:
        return np.asarray(np.square(outputs - targets).sum(axis=-1) / 2)

    def gradient(self, outputs: Array, targets: Array) -> Array:
        return np.asarray(outputs - targets)

    def curvature(self, outputs: Array) -> Callable[[Array], Array]:
        return np.asarray

    def root(self, outputs: Array, columns: Array) -> Array:
        return columns


class Sigmoid(Loss):
    """Cross-entropy of two classes, from the one logit of the second."""

    def probabilities(self, outputs: Array) -> Array:
        """Of shape (k, 2)."""
        return np.asarray(scipy.special.expit(np.concatenate([-outputs, outputs], axis=-1)))

    def value(self, outputs: Array, targets: Array) -> Array:
        return np.asarray(np.logaddexp(0, (1 - 2 * targets) * outputs)[..., 0])

    def gradient(self, outputs: Array, targets: Array) -> Array:
        sign = 1 - 2 * targets
        return np.asarray(sign * scipy.special.expit(sign * outputs))

    def _variance(self, outputs: Array) -> Array:
        return np.asarray(scipy.special.expit(outputs) * scipy.special.expit(-outputs))

    def curvature(self, outputs: Array) -> Callable[[Array], Array]:
        variance = self._variance(outputs)
        return lambda v: variance * v

    def root(self, outputs: Array, columns: Array) -> Array:
        return np.asarray(np.sqrt(self._variance(outputs))[..., None] * columns)


class Softmax(Loss):
    """Cross-entropy from a logit for each class. B = diag(p) − ppᵀ is singular."""

    def probabilities(self, outputs: Array) -> Array:
        """Of shape (k, c)."""
        powers = np.exp(outputs - outputs.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))

    def value(self, outputs: Array, targets: Array) -> Array:
        true = targets == np.arange(outputs.shape[-1])
        margins = outputs - np.where(true, outputs, 0).sum(axis=-1, keepdims=True)
        top = margins.max(axis=-1)
        # log1p of the other classes alone keeps the digits of a loss near zero.
        others = np.where(true, 0, np.exp(margins - top[..., None])).sum(axis=-1)
        return np.asarray(top + np.log1p(others + np.expm1(-top)))

    def gradient(self, outputs: Array, targets: Array) -> Array:
        true = targets == np.arange(outputs.shape[-1])
        others = np.where(true, 0, self.probabilities(outputs))
        return np.where(true, -np.einsum("...c->...", others)[..., None], others)

    def curvature(self, outputs: Array) -> Callable[[Array], Array]:
        p = self.probabilities(outputs)
        likeliest = np.arange(len(p)), p.argmax(axis=1)

        def times(v: Array) -> Array:
            v = v - v[likeliest][:, None]  # or a confident row's curvature is lost in rounding
            return np.asarray(p * (v - np.einsum("kc,kc->k", p, v)[:, None]))

        return times

    def root(self, outputs: Array, columns: Array) -> Array:
        p = self.probabilities(outputs)
        return np.asarray(np.sqrt(p)[..., None] * (columns - p[:, None] @ columns))


def loss_for(classes: Array | None, outputs: int) -> Loss:
    """The loss of a model with these classes (None for regression) and this many outputs."""
    return Squared() if classes is None else Sigmoid() if outputs == 1 else Softmax()
