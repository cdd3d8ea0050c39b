"""The size of a method's gap over many values of rho."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from leverage.analysis.forecast import forecast, is_exact
from leverage.analysis.local import Local, rms
from leverage.data import checks
from leverage.data.tables import Tabular, cell, quality
from leverage.linalg.arrays import Array, check_size, frozen
from leverage.methods import Method


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Tabular):
    """From `Split.sweep`: arrays with one entry for each rho, in the order given.

    Attributes:
        stable: False at and past `rho_max`, where the figures are NaN.
        forget_loss: The mean loss of the forget rows.
        rms_forget, rms_retain: As in `Gap`.
        bound_forget, bound_retain: As in `Gap`; NaN where none is proved.
        rho_max: The method's limit; None if its branch goes on past every rho.
        reference: Where the retrained model came from.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> sweep = split.sweep([0.5, 2.0])
    >>> sweep.stable, sweep.forget_loss
    (array([ True, False]), array([ 2., nan]))
    """

    method: Method
    exact: bool
    reference: str
    rho_max: float | None
    rhos: Array
    stable: Array
    forget_loss: Array
    rms_forget: Array
    rms_retain: Array
    bound_forget: Array
    bound_retain: Array

    @classmethod
    def _of(cls, local: Local, method: Method, rhos: Any) -> "Sweep":
        rhos = checks.weights(np.atleast_1d(checks.numeric(rhos, "rhos")), "rhos")
        size = max(local.original._theta.size, local.outputs.size)
        check_size((len(rhos), size), "The steps of this sweep", "Sweep fewer rhos at a time.")
        order = np.argsort(rhos)
        points = forecast(local, method, rhos[order])
        reached, figures = order[: len(points.steps)], np.full((5, len(rhos)), np.nan)
        if len(reached):
            gaps = local.push_forget(points.steps)
            figures[0, reached] = local.losses(gaps).mean(axis=1)
            figures[1, reached] = rms(gaps, axis=(1, 2))
            figures[2, reached] = local.rms_retain(points.steps)
            if points.bounds and (bounds := points.bounds()) is not None:
                figures[3:, reached] = bounds.T
        stable = frozen(~np.isnan(figures[1]))
        exact = is_exact(local, method)
        return cls(
            method, exact, local.reference, points.limit, frozen(rhos), stable, *frozen(figures)
        )

    def _title(self) -> str:
        name, source = type(self.method).__name__, f"{quality(self.exact)}, from {self.reference}"
        return f"Sweep of {name} ({source}), rho_max = {cell(self.rho_max)}"

    def _columns(self) -> dict[str, Array]:
        names = (
            "stable",
            "forget_loss",
            "rms_forget",
            "rms_retain",
            "bound_forget",
            "bound_retain",
        )
        return {"rho": self.rhos} | {name: getattr(self, name) for name in names}
