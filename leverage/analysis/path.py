"""The held-out error of ridge over many penalties."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from leverage.analysis.leave_out import leave_out
from leverage.data import checks
from leverage.data.tables import Tabular, cell
from leverage.linalg.arrays import Array, frozen
from leverage.models.ridge import ridge


@dataclass(frozen=True, eq=False, repr=False)
class RidgePath(Tabular):
    """From `ridge_path`: one entry for each penalty, in the order given.

    Attributes:
        errors: The weighted mean square of the held-out residuals, over rows and outputs.
        grouped: Whether groups were left out, and not rows.
    """

    alphas: Array
    errors: Array
    grouped: bool
    exact = True

    @property
    def best_alpha(self) -> float:
        """The penalty with the least error; the first, if several tie."""
        return float(self.alphas[self.errors.argmin()])

    def _title(self) -> str:
        kind = "group" if self.grouped else "one"
        return f"Leave-{kind}-out error of ridge (exact), best_alpha = {cell(self.best_alpha)}"

    def _columns(self) -> dict[str, Array]:
        return {"alpha": self.alphas, "error": self.errors}


def ridge_path(
    X: Any,
    y: Any,
    alphas: Any,
    groups: Any = None,
    *,
    intercept: bool = True,
    sample_weight: Any = None,
) -> RidgePath:
    """The exact leave-one-out or leave-group-out error for each penalty."""
    alphas = checks.weights(np.atleast_1d(checks.numeric(alphas, "alphas")), "alphas")
    errors = []
    for alpha in alphas:
        model = ridge(X, y, alpha, intercept=intercept, sample_weight=sample_weight)
        route = leave_out(model, groups)._route
        errors.append(np.average(np.square(route.residual).mean(axis=1), weights=route.weights))
    return RidgePath(frozen(alphas), frozen(np.array(errors)), groups is not None)
