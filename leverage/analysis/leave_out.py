"""Every row or group left out in turn: held-out outputs and deletion diagnostics."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from leverage.analysis.held_out.choose import route_for
from leverage.analysis.held_out.exact import ExactRoute
from leverage.analysis.held_out.newton import OneStep
from leverage.data import checks
from leverage.data.groups import Groups
from leverage.data.tables import Ranking, Tabular, quality
from leverage.linalg.arrays import Array, check_size, frozen
from leverage.models.linear import Linear
from leverage.models.ridge import Ridge


@dataclass(frozen=True, eq=False, repr=False)
class LeaveOut(Tabular):
    """From `leave_out`. Each quantity is computed when it is first asked for.

    There are G groups, or G = n rows. With several outputs, each statistic but `hat` has an axis
    for them after the first. H is the curvature with the penalty, Δθ the full parameters minus
    those without the group, and s₍ᵢ₎ the residual standard deviation without row i. A statistic
    that is undefined is NaN; docs/sensitivity.md says when.
    """

    model: Linear
    _groups: Groups
    _chosen: Array

    @cached_property
    def _route(self) -> ExactRoute | OneStep:
        return route_for(self.model, self._groups, self._chosen)

    @property
    def exact(self) -> bool:
        """Whether every figure is that of a refit, up to rounding."""
        return isinstance(self.model, Ridge) or bool(self._chosen.all())

    @cached_property
    def is_exact(self) -> Array:
        """(G,), the same for each group."""
        out = np.full(len(self.ids), self.exact)
        if not self.exact:
            out[list(self._route.known)] = True
        return frozen(out)

    @property
    def grouped(self) -> bool:
        """Whether groups were given."""
        return self._groups.given

    @property
    def ids(self) -> Array:
        """(G,), the group labels in sorted order, or the row ids in training order."""
        return self._groups.labels

    @property
    def sizes(self) -> Array:
        """(G,), the number of rows in each group."""
        return self._groups.sizes

    @cached_property
    def outputs(self) -> Array:
        """Each row's output from the model without its group, shaped like `model.outputs(X)`."""
        return self._shaped(self._route.outputs)

    @cached_property
    def hat(self) -> Array:
        """(G,), hᵢ = wᵢ xᵢH⁻¹xᵢᵀ; for a group, the sum over its rows."""
        return frozen(self._route.hat)

    @cached_property
    def _changes(self) -> Array:
        """(G, c, p), the intercept first."""
        shape = (len(self.ids), *self.model._theta.T.shape)
        check_size(shape, "The coefficient changes", "Use cooks_distance, or fewer groups.")
        out = np.empty(shape)
        for which, change in self._route.changes():
            out[which] = change.mT
        return frozen(out)

    @property
    def coef_change(self) -> Array:
        """(G, *model.coef.shape), the full model's coefficients minus those without the group."""
        return self._changes[..., self.model._lead :].reshape(-1, *self.model.coef.shape)

    @cached_property
    def intercept_change(self) -> Array:
        """The same for the intercept; 0 if none is fitted."""
        change = self._changes[..., : self.model._lead].sum(axis=-1)
        return frozen(change.reshape(-1, *np.shape(self.model.intercept)))

    @cached_property
    def cooks_distance(self) -> Array:
        """(G,), ΔθᵀHΔθ / (s² Σh). For a logistic model s = 1, and one figure covers all classes."""
        route = self._route
        scale = np.where(route.lost, np.nan, route.parameters or np.nan)[:, None]
        if isinstance(route, OneStep):
            return frozen(np.ravel(route.distance / scale))
        return self._shaped(route.distance / (scale * route.variance))

    @cached_property
    def jackknife_covariance(self) -> Array:
        """(p, p), the intercept first: (G − 1)/G · Σ ΔθΔθᵀ over the groups that have weight."""
        p, c = self.model._theta.shape
        check_size((c, p, p), "The jackknife covariance", "Sum the squares of coef_change.")
        count = np.count_nonzero(self._groups.weights)
        total = self._route.scatter() * ((count - 1) / count)
        return frozen(total[0] if self.model._flat else total)

    @cached_property
    def studentized(self) -> Array:
        """(n,), the externally studentised residual √w (y − ŷ) / (s₍ᵢ₎ √(1 − h)).

        For a logistic model it is the square root of the deviance that goes with the row, with
        the sign of y − p if there are two classes.
        """
        route = self._rowwise("studentized")
        if isinstance(route, OneStep):
            return frozen(route.studentized())
        root = np.sqrt(route.weights * route.slack)[:, None]
        return self._shaped(-root * route.residual / np.sqrt(route.variance_without))

    @cached_property
    def dffits(self) -> Array:
        """(n,), the change in the row's own output in standard errors, √w xΔθ / (s₍ᵢ₎ √h)."""
        route = self._least_squares("dffits")
        root = np.sqrt(route.weights * route.hat)[:, None]
        return self._shaped(-root * route.residual / np.sqrt(route.variance_without))

    @cached_property
    def dfbetas(self) -> Array:
        """(n, p), the intercept first: Δθⱼ / (s₍ᵢ₎ √(H⁻¹)ⱼⱼ)."""
        route = self._rowwise("dfbetas")
        errors = np.sqrt(route.variances().T)
        scaled = self._changes / np.where(errors > 0, errors, np.nan)
        if isinstance(route, ExactRoute):
            scaled /= np.sqrt(route.variance_without)[..., None]
        return self._shaped(scaled)

    @cached_property
    def covratio(self) -> Array:
        """(n,), how the determinant of the covariance grows, (s₍ᵢ₎² / s²)^Σh / (1 − h)."""
        route = self._least_squares("covratio")
        with np.errstate(over="ignore", divide="ignore"):
            ratio = (route.variance_without / route.variance) ** route.parameters
            return self._shaped(ratio / route.slack[:, None])

    def top(self, count: int = 10) -> Ranking:
        """The rows or groups with the largest Cook's distance, over all outputs."""
        count = checks.count(count, "count")
        ranking = Ranking.of("cooks_distance", self.ids, self._worst, count, self.exact)
        return replace(ranking, grouped=self.grouped)

    @property
    def _worst(self) -> Array:
        return np.asarray(np.fmax.reduce(self.cooks_distance.reshape(len(self.ids), -1), axis=1))

    def _rowwise(self, name: str) -> ExactRoute | OneStep:
        if self.grouped:
            raise ValueError(
                f"{name} is defined for single rows. Call lv.leave_out(model) without groups, or "
                "use cooks_distance, coef_change or jackknife_covariance."
            )
        return self._route

    def _least_squares(self, name: str) -> ExactRoute:
        if not isinstance(route := self._rowwise(name), ExactRoute):
            raise ValueError(
                f"{name} is defined for ridge. For a logistic model use studentized, "
                "cooks_distance or dfbetas."
            )
        return route

    def _shaped(self, values: Array) -> Array:
        return frozen(self.model._shaped(values))

    def _title(self) -> str:
        kind = "groups" if self.grouped else "rows"
        claim = self.model._qualified(quality(self.exact))
        return f"Each of {len(self.ids):,} {kind} left out ({claim})"

    def _columns(self) -> dict[str, Array]:
        columns = {"group": self.ids, "rows": self.sizes} if self.grouped else {"id": self.ids}
        columns["hat"] = self.hat
        ridge = isinstance(self.model, Ridge)
        names = ["studentized", "cooks_distance", *(["dffits", "covratio"] if ridge else [])]
        for name in ["cooks_distance"] if self.grouped else names:
            values = getattr(self, name)
            if values.ndim == 1:
                columns[name] = values
            else:
                columns |= {f"{name}_{k}": column for k, column in enumerate(values.T)}
        return columns if ridge else columns | {"exact": self.is_exact}


def checked(model: Any, caller: str) -> Linear:
    """A trained ridge or logistic model."""
    if not isinstance(model, Linear):
        raise TypeError(
            f"{caller} takes a model from lv.ridge, lv.logistic or lv.from_sklearn, got "
            f"{model!r:.80}. For a network, use lv.split."
        )
    model._check_trained()
    return model


def leave_out(model: Linear, groups: Any = None, *, exact: Any = False) -> LeaveOut:
    """Leave out every row, or every group, in turn. A whole row goes, whatever its weight.

    With P a group's block of the hat matrix and e its residuals, its held-out residuals are
    (I − P)⁻¹e (statement 6). For ridge that is exact, and as accurate as `model.forget`: a group
    for which it would lose digits is solved from the other rows. For a logistic model it is one
    Newton step (statement 23), which is approximate.

    Args:
        model: From `ridge` or `logistic`, also after `forget`.
        groups: A label of any type for each row of the original X, or for each that the model
            holds now. If X had a pandas index, a Series is aligned with it.
        exact: For a logistic model, the row ids or group labels to refit; True for all.

    >>> import leverage as lv
    >>> model = lv.ridge([[0.0], [1.0], [2.0], [3.0], [4.0]], [1.0, 3.0, 5.0, 7.0, 0.0], alpha=0)
    >>> out = lv.leave_out(model)
    >>> out.hat.round(6), out.outputs[4].round(6), out.coef_change[4].round(6)
    (array([0.6, 0.3, 0.2, 0.3, 0.6]), np.float64(9.0), array([-1.8]))
    >>> lv.leave_out(model, ["a", "a", "b", "b", "c"]).outputs.round(2)
    array([11.5 ,  9.  ,  1.19,  0.77,  9.  ])
    """
    model = checked(model, "leave_out")
    partition = Groups.of(groups, model._rows)
    if isinstance(exact, bool | np.bool_):
        return LeaveOut(model, partition, np.full(len(partition), exact))
    return LeaveOut(model, partition, partition.chosen(exact, model._rows))
