"""The sizes of steps on a ridge model's retained rows, from a Gram matrix (statement 16)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.gram import Gram
from leverage.linalg.solution import Solution


@dataclass(frozen=True, eq=False)
class Retained:
    """Products of X_r columns, without sample weights (statement 18).

    The rows are read only where the Gram matrix would leave a relative error above `tolerance`.

    Attributes:
        before, after: The solutions with and without the forget rows.
        gone: The design of those rows, in the frame of `after`.
    """

    before: Solution
    after: Solution
    gone: Array
    tolerance: float

    @cached_property
    def _gram(self) -> Gram | None:
        before, problem = self.before, self.after.problem
        if problem.rows.weighted and before.problem.frame is problem.frame and before.plain_gram:
            return before.plain_gram.without(self.gone)
        return self.after.plain_gram

    @cached_property
    def _scale(self) -> Array:
        """The norms of the columns of X_r."""
        problem = self.after.problem
        if not problem.rows.weighted:
            return self.after.scale
        if self._gram is not None:
            return self._gram.scale
        squares = sum((block.x**2).sum(axis=0) for block in problem.blocks())
        ones = np.full(problem.frame.lead, problem.rows.shape[0])
        return np.asarray(np.append(ones, squares) ** 0.5)

    def rounding(self, columns: Array) -> float:
        """How much the rounding of the columns can change ‖X_r columns‖."""
        return float(EPS * np.hypot.reduce(self._scale * norms(columns.T)))

    def _stored(self, columns: Array, groups: int) -> Array | None:
        """Gram @ columns, unless the summed squares of a group of columns would lose digits."""
        if self._gram is None:
            return None
        product = self._gram.times(columns)
        squares = np.einsum("ij,ij->j", columns, product)
        lost = self._gram.rounding * norms(self._gram.scale[:, None] * columns) ** 2
        spare = (self.tolerance * squares - lost).reshape(groups, -1).sum(axis=1)
        return product if (spare >= 0).all() else None

    def gram(self, columns: Array) -> Array:
        """(X_r columns)ᵀ(X_r columns)."""
        if (product := self._stored(columns, 1)) is None:
            return self.after.problem.squares(columns, pairs=True)
        return np.asarray(columns.T @ product)

    def rms(self, steps: Array) -> Array:
        """The RMS of X_r step for each of k steps, from the shape (k, p, c)."""
        (k, p, c), problem = steps.shape, self.after.problem
        columns = steps.swapaxes(0, 1).reshape(p, k * c)
        if (product := self._stored(columns, k)) is None:
            squares = problem.squares(columns)
        else:
            squares = np.einsum("ij,ij->j", columns, product)
        return np.asarray(np.sqrt(squares.reshape(k, c).mean(axis=1) / problem.rows.shape[0]))
