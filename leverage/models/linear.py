"""Linear models: θ has shape (p, c), with the intercept, if any, in its first row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leverage.linalg.arrays import Array, frozen
from leverage.linalg.problem import Frame
from leverage.models.base import Model, Tape


class LinearTape(Tape):
    def __init__(self, frame: Frame, theta: Array, x: Array) -> None:
        self.frame, self.x = frame, x
        self.outputs = self.push(theta)

    def push(self, step: Array) -> Array:
        return self.frame.times(self.x, step)

    def pull(self, cotangent: Array) -> Array:
        return self.frame.transposed_times(self.x, cotangent)

    def jacobian(self) -> Array:
        k, c = self.outputs.shape
        return np.kron(self.frame.design(self.x), np.eye(c)).reshape(k, c, -1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Linear(Model):
    """f(θ, x) = x · coef + intercept."""

    _takes_sparse = True

    @property
    def coef(self) -> Array:
        """As in scikit-learn: (features,) for a flat regression target, or (outputs, features)."""
        coef = self._theta[self._lead :].T
        return coef[0] if self._flat and self.classes is None else coef

    @cached_property
    def intercept(self) -> Array | float:
        """A number for a flat regression target, else one for each output; 0 if none is fitted."""
        values = frozen(self._theta[: self._lead].sum(axis=0))
        return float(values[0]) if self._flat and self.classes is None else values

    @property
    def _lead(self) -> int:
        return len(self._theta) - self._rows.shape[1]

    @property
    def _width(self) -> int:
        return int(self._theta.shape[1])

    def _tape(self, theta: Array, x: Array) -> Tape:
        return LinearTape(Frame(self._lead), theta, x)

    def _penalise(self, theta: Array) -> Array:
        out = self.alpha * theta
        out[: self._lead] = 0.0
        return out
