"""A wide logistic model in the span of its rows, where it has at most n features.

With X = ZQᵀ for orthonormal Q, every gradient lies among the columns of Q, and so do the
coefficients and each Newton step. Z comes from a pivoted Cholesky factor of XXᵀ.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import lapack

from leverage.analysis.held_out.dual import kernel_of
from leverage.data.ids import Ids
from leverage.data.rows import Rows
from leverage.data.stores import Store
from leverage.linalg.arrays import EPS, Array
from leverage.linalg.factors import Triangular
from leverage.linalg.problem import Frame, Problem
from leverage.models.logistic import Logistic


@dataclass(frozen=True, eq=False)
class Span:
    """Q = X[pivots]ᵀ R⁻¹, of shape (d, r).

    Attributes:
        z: (n, r), the rows in that basis.
    """

    model: Logistic
    pivots: Array
    factor: Triangular
    z: Array

    @classmethod
    def of(cls, model: Logistic, weights: Array) -> Self | None:
        """None unless X is wide, and the rounding of its kernel is far below the penalty."""
        n, d = model._rows.shape
        if d <= n:
            return None
        kernel = kernel_of(Problem(model._rows, model.alpha, Frame(0)))
        if not 0 < EPS * kernel.trace() * weights.max() <= 1e-6 * model.alpha:
            return None
        lower, order, rank, _ = lapack.dpstrf(kernel.T, lower=1, overwrite_a=1)
        lower = np.tril(lower[:, :rank])
        return cls(model, order[:rank] - 1, Triangular.of(lower[:rank].T), lower[order.argsort()])

    def narrow(self) -> Logistic:
        """The same model on the rows of Z."""
        model = self.model
        rows = Rows.all_of(Store(self.z, *model._rows.targets(), Ids(model.n)))
        rows.store.watched = False
        return replace(model, _rows=rows, _theta=self.project(model._theta), _minimum=None)

    def _x(self) -> Array:
        return self.model._rows.stored(self.pivots).x

    def project(self, theta: Array) -> Array:
        """From (p, k) to the span, with the intercept left as it is."""
        lead = self.model._lead
        return np.concatenate([theta[:lead], self.factor.whiten((self._x() @ theta[lead:]).T).T])

    def lift(self, theta: Array) -> Array:
        """The transpose of `project`."""
        lead = self.model._lead
        return np.concatenate([theta[:lead], self._x().T @ self.factor.unwhiten(theta[lead:])])
