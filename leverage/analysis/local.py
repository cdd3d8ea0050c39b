"""A split, linearised at its retrained model: all that the gap logic needs from any model.

Sums replace means here. With H = n H_r, the forecast of statements 25 and 28 is the step

    (H − rho J_fᵀ C J_f)⁻¹ (rho J_fᵀ w δ − n∇R),     C = w B + w′ δδᵀ,

and K_af = n J_a H⁻¹ J_fᵀ. Ridge is the case J = X, B = I and ∇R = 0.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from leverage.analysis.evidence import Estimate, Evidence
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array, frozen
from leverage.methods.reweighting import ForgetRows
from leverage.models.base import Model
from leverage.models.linearised import Batches, Linearised


def rms(values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    return np.asarray(np.sqrt(np.square(values).mean(axis=axis)))


def without(fixed: Array, step: Array) -> Array:
    """A change of θ, less its part along the orthonormal columns `fixed`."""
    return np.asarray(step - (fixed @ (fixed.T @ step.reshape(len(fixed), -1))).reshape(step.shape))


class Push(NamedTuple):
    """How a method pushes on the forget rows; the default is GradDiff."""

    weight: Array | None = None  # (m,)
    slope: Array | None = None  # (m,) the derivative of the weight by the loss
    fixed: Array | None = None  # orthonormal directions in which θ keeps its original value


class Points(NamedTuple):
    """Where a method ends, at those of some ascending rhos that lie below its limit."""

    steps: Array  # (k, *θ.shape), from the retrained model
    limit: float | None  # None if it is only known to lie past the last rho
    residuals: Array  # (k,) what an iterative solve left, relative to its right side
    bounds: Callable[[], Array | None] | None = None  # (k, 2) on the two RMS gaps, if proved


class Local(ABC):
    """The base of the ridge, dense and matrix-free forms.

    Attributes:
        reference: Where `retrained` came from, in words.
        outputs: Those of the retrained model on the forget rows, (m, c). They may be shifted,
            if `targets` are shifted alike.
        weights: The sample weights of the forget rows.
    """

    exact = False
    trained = True  # `retrained` was really trained, and is no estimate
    reference: str
    original: Model
    retrained: Model
    gone: Rows
    rest: Rows
    outputs: Array
    targets: Array
    weights: Array

    @abstractmethod
    def solve(self, rhos: Array, push: Push) -> Points:
        """The step of the module's docstring, for each rho below the stability limit."""

    @abstractmethod
    def newton(self, retain_free: bool) -> Points:
        """The step from the retrained model to the Newton estimate."""

    @abstractmethod
    def busiest(self, energy: float) -> Array:
        """The directions that `Projected` fixes, as orthonormal columns."""

    @abstractmethod
    def push(self, step: Array, x: Array) -> Array:
        """J step on new rows, (k, c)."""

    @abstractmethod
    def push_forget(self, steps: Array) -> Array:
        """J_f step for each step, (k, m, c)."""

    @abstractmethod
    def push_retain(self, step: Array) -> Array:
        """J_r step, (n − m, c)."""

    @abstractmethod
    def kernel(self, X: Any) -> Array:
        """K between the caller's new rows and the forget rows."""

    @abstractmethod
    def self_kernel(self) -> Array:
        """K_ff."""

    @abstractmethod
    def cross_kernel(self) -> Array:
        """K_rf."""

    @abstractmethod
    def lambda_max(self) -> Estimate:
        """The largest eigenvalue of K_ff."""

    @abstractmethod
    def cross_norm(self, frobenius: bool) -> Estimate:
        """The spectral or the Frobenius norm of K_rf."""

    @property
    def block(self) -> int:
        """The rows of K for each row of data: one if the outputs share K."""
        return self.original._width

    def check_kernel(self) -> None:  # noqa: B027
        """Raise if K does not exist."""

    def check_trained(self, what: str) -> None:
        if not self.trained:
            raise ValueError(
                f"{what} would be circular, because this split's reference is itself the Newton "
                "estimate. Train a model without the rows, and pass it as lv.split(retrained=)."
            )

    def preconditioner(self) -> Callable[[Array], Array] | None:
        """A stand-in for H⁻¹ over θ.ravel(), if there is one."""
        return None

    def theta(self, step: Array) -> Array:
        """The parameters that a step leads to."""
        return np.asarray(self.retrained._theta + step)

    def residual(self, original: bool) -> Array:
        """δ on the forget rows, at the original or at the retrained model."""
        return self.at_original.delta if original else self.delta

    def rms_retain(self, steps: Array) -> Array:
        """The RMS of J_r step for each step."""
        return np.array([rms(self.push_retain(step)) for step in steps])

    def retain_curvature(self) -> Callable[[Array], Array]:
        """The product with the retained rows' Gauss-Newton curvature, without the penalty."""
        return self.at_retain.curvature()

    def retained(self, theta: Array) -> tuple[Array, float]:
        """n∇R at θ, and the RMS gap that θ really has on the retained rows."""
        here = Linearised(self.retain_rows, theta)
        gradient = here.gradient() + self.original._penalise(theta)
        return gradient, float(rms(here.outputs - self.at_retain.outputs))

    def evidence(self, points: Points, rho: float, weights: Array) -> Evidence | None:
        """Why to trust a forecast whose forget rows have these weights; None if it needs none."""
        return None

    def losses(self, gaps: Array | float = 0.0) -> Array:
        """The losses of the forget rows when their outputs move by `gaps`."""
        return self.original._loss.value(self.outputs + gaps, self.targets)

    @property
    def away(self) -> Array:
        """The original parameters minus the retrained ones."""
        return np.asarray(self.original._theta - self.retrained._theta)

    @cached_property
    def delta(self) -> Array:
        return self.original._loss.gradient(self.outputs, self.targets)

    @cached_property
    def known(self) -> ForgetRows:
        losses = self.original_losses()
        return ForgetRows(frozen(self.gone.ids), frozen(losses), frozen(np.ones(len(losses))))

    def original_losses(self) -> Array:
        return self.at_original.losses

    @cached_property
    def forget_rows(self) -> Batches:
        return Batches(self.original, self.gone)

    @cached_property
    def retain_rows(self) -> Batches:
        return Batches(self.original, self.rest)

    @cached_property
    def at_forget(self) -> Linearised:
        return Linearised(self.forget_rows, self.retrained._theta)

    @cached_property
    def at_retain(self) -> Linearised:
        return Linearised(self.retain_rows, self.retrained._theta)

    @property
    def at_original(self) -> Linearised:
        return Linearised(self.forget_rows, self.original._theta)
