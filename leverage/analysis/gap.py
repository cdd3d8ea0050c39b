"""The distance of one unlearned model from the retrained one, in outputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from leverage.analysis.evidence import Evidence
from leverage.analysis.forecast import forecast, is_exact, weights_at
from leverage.analysis.local import Local, Points, rms
from leverage.data import checks
from leverage.data.tables import Ranking, cell, quality
from leverage.errors import UnstableError
from leverage.linalg.arrays import Array, frozen
from leverage.methods import Method, Reweighting
from leverage.models.base import Model

SATURATED = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Gap:
    """Δ = f(θ_unlearned) − f(θ_retrained), from `Split.gap`. Each part is computed when asked for.

    Attributes:
        method: The method.
        exact: False for a local approximation, and for frozen weights.
        rho_max: The stability limit of this method. None where the exact stationary point was
            followed and its branch goes on past this rho.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> gap = split.gap(lv.GradDiff(0.5))
    >>> gap.forget, gap.on([[2.0]]), round(gap.bound_retain, 6)
    (array([-1.]), array([-2.]), 1.0)
    """

    method: Method
    exact: bool
    rho_max: float | None
    _local: Local
    _points: Points

    @classmethod
    def _of(cls, local: Local, method: Method) -> "Gap":
        points = forecast(local, method, np.array([method.rho], dtype=np.float64))
        if not len(points.steps):
            assert points.limit is not None
            remedy = "Lower rho or raise the penalty; split.run shows what a run does without one."
            if not points.limit:
                remedy = "A forget row lies outside the span of the others; fit with alpha above 0."
            raise UnstableError(
                f"{method!r} has no minimum next to the retrained model: it is stable only below "
                f"rho_max = {points.limit:.6g}. {remedy}",
                points.limit,
            )
        return cls(method, is_exact(local, method), points.limit, local, points)

    @property
    def reference(self) -> str:
        """Where the retrained model came from."""
        return self._local.reference

    @cached_property
    def model(self) -> Model:
        """The unlearned model."""
        local, step = self._local, self._points.steps[0]
        if local.exact and not step.any():
            return local.retrained
        return local.original._moved(local.theta(step), local.rest, f"unlearned by {self.method!r}")

    @cached_property
    def forget(self) -> Array:
        """Δ on the forget rows in training order, shaped like outputs."""
        return frozen(self._local.original._shaped(self._forget))

    @cached_property
    def retain(self) -> Array:
        """Δ on the retained rows in training order, shaped like outputs."""
        local, step = self._local, self._points.steps[0]
        return frozen(local.original._shaped(local.push_retain(step)))

    def on(self, X: Any) -> Array:
        """Δ on new rows, shaped like outputs."""
        model, step = self._local.original, self._points.steps[0]
        return model._shaped(model._map(X, lambda x: self._local.push(step, x)))

    @property
    def rms_forget(self) -> float:
        """The root mean square of `forget`."""
        return float(rms(self._forget))

    @cached_property
    def rms_retain(self) -> float:
        """The root mean square of `retain`; for ridge it reads no retained row (statement 16)."""
        return float(self._local.rms_retain(self._points.steps)[0])

    @property
    def bound_forget(self) -> float | None:
        """A bound on `rms_forget` (statements 11 and 14); None where none is proved."""
        return None if self._bounds is None else float(self._bounds[0, 0])

    @property
    def bound_retain(self) -> float | None:
        """A bound on `rms_retain`; None where none is proved."""
        return None if self._bounds is None else float(self._bounds[0, 1])

    @property
    def forget_loss(self) -> float:
        """The mean loss of the forget rows at the unlearned model."""
        return float(self._local.losses(self._forget).mean())

    @cached_property
    def weights(self) -> Array:
        """The method's weight on each forget row, at the unlearned model."""
        return frozen(weights_at(self._local, self.method, self._local.losses(self._forget)))

    @cached_property
    def saturated(self) -> bool:
        """Whether the weights have vanished, so that a small gap only says the method did nothing.

        They have if the method pushes with under 1% of GradDiff's force, both at the retrained
        model and at the unlearned one.
        """
        local = self._local
        if not isinstance(self.method, Reweighting) or self.method._constant:
            return False
        weights = np.maximum(self.weights, weights_at(local, self.method, local.losses()))
        force = local.weights[:, None] * local.delta
        return bool(rms(weights[:, None] * force) < SATURATED * rms(force))

    @cached_property
    def evidence(self) -> Evidence | None:
        """What supports a local approximation; None for ridge."""
        return self._local.evidence(self._points, self.method.rho, self.weights)

    def most_affected(self, count: int = 10) -> Ranking:
        """The retained rows with the largest gaps, as RMS over each row's outputs."""
        sizes = rms(self.retain.reshape(len(self.retain), -1), axis=1)
        return Ranking.of(
            "gap", self._local.rest.ids, sizes, checks.count(count, "count"), self.exact
        )

    @cached_property
    def _forget(self) -> Array:
        return np.asarray(self._local.push_forget(self._points.steps)[0])

    @cached_property
    def _bounds(self) -> Array | None:
        return self._points.bounds() if self._points.bounds else None

    def __repr__(self) -> str:
        lines = [f"Gap of {self.method!r} ({quality(self.exact)}), rho_max = {cell(self.rho_max)}"]
        for name, size, bound in (
            ("forget", self.rms_forget, self.bound_forget),
            ("retain", self.rms_retain, self.bound_retain),
        ):
            lines.append(f"  {name} RMS {size:.4g}" + ("" if bound is None else f" ≤ {bound:.4g}"))
        if self._local.original.frozen:
            lines.append(f"  Measured from {self.reference}.")
        if self.saturated:
            lines.append("  The weights have saturated: the method did almost nothing.")
        if self.evidence:
            lines.append(f"  {self.evidence}")
        return "\n".join(lines)
