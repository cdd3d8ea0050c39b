"""The retained curvature H = n H_r of a model that is not ridge: factored if small."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leverage.errors import PrecisionError, UnstableError
from leverage.linalg import krylov
from leverage.linalg.arrays import EPS, Array
from leverage.linalg.factors import Factor, LowRank, cholesky
from leverage.linalg.spectrum import Spectrum
from leverage.models.base import BATCH, Model
from leverage.models.linearised import Linearised

KINDS = ("ggn", "hessian", "identity")
DENSE = 1024
"""Parameters, or outputs of all retained rows, up to which H is factored."""


@contextmanager
def explained(model: Model) -> Iterator[None]:
    """Run a solver over this model's products; turn a failure into an error with a remedy."""
    try:
        with model._threads():
            yield
    except krylov.NoConvergenceError as error:
        raise PrecisionError(
            f"The curvature is too ill-conditioned: {error}. Pass damping= to lv.split, raise the "
            "penalty, or scale the features alike."
        ) from error
    except np.linalg.LinAlgError as error:
        raise UnstableError(
            "The solve met negative or zero curvature, so the model is not at a strict minimum "
            "of the retained loss. Pass damping= to lv.split. With curvature='hessian', you can "
            "also train the retrained model further, or take curvature='ggn'.",
            0.0,
        ) from error


def flat(times: krylov.Operator, shape: tuple[int, ...]) -> krylov.Operator:
    """A map over the shape of θ, as a map of flat vectors."""
    return lambda vector: times(vector.reshape(shape)).ravel()


@dataclass(frozen=True, eq=False)
class Curvature:
    """H over θ.ravel(), with the penalty and the damping.

    Attributes:
        rows: The retained rows, linearised.
        n: The number of rows before the split.
        fitted: A model at this θ that may know a factor or a preconditioner for these rows.
    """

    rows: Linearised
    n: int
    kind: str
    damping: float
    fitted: Model | None = None

    @cached_property
    def _data(self) -> krylov.Operator:
        return self.rows.curvature(hessian=self.kind == "hessian")

    @cached_property
    def leftover(self) -> Array:
        """n∇R, which is 0 at a true minimum."""
        return np.asarray(self.rows.gradient() + self.rows.model._penalise(self.rows.theta))

    def _added(self, step: Array) -> Array:
        model = self.rows.model
        out = np.asarray(model._penalise(step) + self.n * self.damping * step)
        if inert := model._inert:  # nothing pushes there, so any curvature above 0 will do
            out[-inert:] += (model.alpha or 1.0) * step[-inert:]
        return out

    def times(self, vector: Array) -> Array:
        if self.kind == "identity":
            return self.n * (1 + self.damping) * vector
        step = vector.reshape(self.rows.theta.shape)
        return np.asarray(self._data(step) + self._added(step)).ravel()

    @cached_property
    def factor(self) -> Factor | None:
        """From the smaller of parameter and output space; None if both are large."""
        theta, model = self.rows.theta, self.rows.model
        outputs = len(self.rows.batches.rows) * model._width
        if self.kind == "identity":
            nothing = Spectrum(np.empty(0), np.empty((theta.size, 0)))
            return LowRank(nothing, self.n * (1 + self.damping))
        if self.fitted and not self.damping and (known := self.fitted._inverse()):
            return known
        shift = self._added(np.ones(theta.shape)).ravel()
        if self.kind == "ggn" and not (model.alpha or self.damping) and outputs < theta.size:
            raise PrecisionError(
                f"Without a penalty, {outputs:,} retained outputs leave the curvature of "
                f"{theta.size:,} parameters singular. Fit with a penalty, or pass damping= to "
                "lv.split."
            )
        few = outputs <= min(DENSE, theta.size, BATCH // theta.size)
        if few and self.kind == "ggn" and shift.min() == shift.max() > 0:
            spectrum = Spectrum.of(np.concatenate(list(self.rows.roots())))
            if 1e4 * EPS * spectrum.values.max(initial=0) < shift[0]:  # or rounding hides the rest
                return LowRank(spectrum, shift[0])
        if theta.size > DENSE:
            return None
        if self.kind == "ggn":
            added = map(flat(self._added, theta.shape), np.eye(theta.size))
            matrix = self.rows.gauss_newton() + np.array(list(added))
        else:
            matrix = np.array([self.times(unit) for unit in np.eye(theta.size)])
        with explained(self.rows.model):
            factor = cholesky(matrix)
            if not (factor.upper.diagonal() ** 2 > 1e4 * EPS * matrix.diagonal()).all():
                raise krylov.NoConvergenceError("it is singular to working precision")
        return factor

    @property
    def least(self) -> float:
        """What the penalty and the damping add to the diagonal."""
        return self.rows.model.alpha + self.n * self.damping

    @cached_property
    def precondition(self) -> krylov.Operator | None:
        if (factor := self.factor) is not None:
            return lambda vector: factor.solve(vector[:, None])[:, 0]
        known = self.fitted._preconditioner() if self.fitted else None
        known = known or self.rows.preconditioner(self.least)
        return known and flat(known, self.rows.theta.shape)

    def solve(self, right: Array) -> tuple[Array, float]:
        """H⁻¹ right in the shape of θ, and the relative residual."""
        if self.factor is not None:
            return self.factor.solve(right.reshape(-1, 1)).reshape(right.shape), 0.0
        x, residual = np.zeros(right.size), right.ravel()
        for _ in range(3):  # a feature in large units stops the first solve early
            with explained(self.rows.model):
                x += krylov.solve(self.times, residual, self.precondition)
            residual = right.ravel() - self.times(x)
            left = krylov.relative(residual, right.ravel(), self.precondition)
            if left <= 100 * krylov.TOLERANCE:
                break
        return x.reshape(right.shape), left
