"""The held-out error of ridge over many penalties."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leverage.analysis.held_out.choose import exact_route
from leverage.analysis.held_out.penalties import Tall
from leverage.analysis.held_out.wide_path import wide_squares
from leverage.data import checks
from leverage.data.groups import Groups
from leverage.data.tables import Tabular, cell
from leverage.linalg import solvers
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.problem import Frame, Problem
from leverage.models.ridge import Ridge, regression_rows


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


def _penalised(model: Ridge, alpha: float, solver: str = "auto") -> Ridge:
    """The fit of the model's rows with this penalty."""
    solution = solvers.fit(Problem(model._rows, float(alpha), Frame(model._lead)), solver)
    return replace(model, alpha=float(alpha))._holding(solution)


def _decomposed(model: Ridge, groups: Groups, alphas: Array, orthogonal: bool) -> Array:
    """The held-out squares from one decomposition; NaN where they would be inaccurate."""
    n, d = model._rows.shape
    with suppress(np.linalg.LinAlgError):
        # Near d = n every leverage is close to 1, so that 1 − h keeps its digits only in the rows.
        # They are quicker a little sooner, but the second try suits unlike columns better in d.
        if d > (0.9 if orthogonal else 0.7) * n and not model._rows.distributed:
            problem = Problem(
                model._rows, float(alphas[0]), Frame.around(model._rows, bool(model._lead))
            )
            return wide_squares(problem, groups, alphas, orthogonal)
        solution = _penalised(model, alphas[0], "qr" if orthogonal else "auto")._solution
        return Tall(solution, model._rows, alphas).squares(groups)
    return np.full(len(alphas), np.nan)


def _squares(model: Ridge, groups: Groups, alphas: Array) -> Array:
    """The held-out squares for rising penalties."""
    out = _decomposed(model, groups, alphas, False)
    if (left := np.isnan(out)).any():
        out[left] = _decomposed(model, groups, alphas[left], True)
    # A larger penalty to start from loses fewer digits, so the upper half gets another try.
    lower, upper = np.array_split(np.flatnonzero(np.isnan(out)), 2)
    for index in lower:
        route = exact_route(_penalised(model, alphas[index]), groups)
        out[index] = route.weights @ np.square(route.residual).sum(axis=1)
    if len(upper):
        out[upper] = _squares(model, groups, alphas[upper])
    return out


def ridge_path(
    X: Any,
    y: Any,
    alphas: Any,
    groups: Any = None,
    *,
    intercept: bool = True,
    sample_weight: Any = None,
) -> RidgePath:
    """The exact leave-one-out or leave-group-out error of `ridge` for each penalty.

    It is Σ wᵢ‖ŷᵢ − yᵢ‖² / (c Σ wᵢ) for c outputs, where ŷᵢ comes from the fit without the group of
    row i. One decomposition serves all penalties; any for which it would lose digits is solved
    on its own, as in `leave_out`.

    Args:
        X, y, intercept, sample_weight: As in `ridge`.
        alphas: Penalties on the summed loss, in any order; 0 is least squares.
        groups: As in `leave_out`.

    >>> import leverage as lv
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0.0, 2.0, 1.0, 3.0]
    >>> path = lv.ridge_path(X, y, [0, 1, 100])
    >>> path.errors.round(3), path.best_alpha
    (array([1.327, 1.581, 2.202]), 0.0)
    """
    alphas = checks.weights(np.atleast_1d(checks.numeric(alphas, "alphas")), "alphas")
    if not len(alphas):
        raise ValueError("alphas is empty; give at least one penalty.")
    distinct, places = np.unique(alphas, return_inverse=True)
    rows, flat = regression_rows(X, y, sample_weight)
    # It stays unfitted, since the decomposition of wide X needs no coefficients.
    blank = np.zeros(
        (checks.flag(intercept, "intercept") + rows.shape[1], rows.targets()[0].shape[1])
    )
    model = Ridge(alpha=0.0, columns=None, _rows=rows, _theta=blank, _flat=flat)
    partition = Groups.of(groups, model._rows)
    with model._rows.unwatched(), np.errstate(all="ignore"):
        squares = _squares(model, partition, distinct)
    errors = squares[places] / (model._width * partition.weights.sum())
    return RidgePath(frozen(alphas), frozen(errors), partition.given)
