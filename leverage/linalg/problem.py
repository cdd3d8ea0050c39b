"""A weighted ridge problem over rows that are read in blocks, and the passes over them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from leverage.linalg import compensated
from leverage.linalg.arrays import Array, check_size
from leverage.linalg.factors import triangle

CACHED = 2**17
"""Entries in a block that is read more than once, so that it stays in the cache."""


class Block(NamedTuple):
    """Rows in float64: inputs (k, d), targets (k, c), and weights (k,) or None."""

    x: Array
    y: Array
    w: Array | None

    def weighted(self, a: Array, power: float = 1.0) -> Array:
        """The rows of `a` times their weights to this power."""
        return a if self.w is None else a * (self.w**power)[:, None]


class RowSource(Protocol):
    """Where a problem's rows come from."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def weighted(self) -> bool: ...

    def blocks(self, rows: int) -> Iterator[Block]:
        """All rows in order, at most this many at a time."""

    def columns(self, width: int) -> Iterator[Array]:
        """All inputs, at most this many columns at a time."""

    def targets(self) -> tuple[Array, Array | None]:
        """The targets and weights of all rows."""

    def sample(self) -> Block:
        """A few typical rows, with each column of x and y sorted."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Coordinates in which a model with an intercept is well conditioned.

    Parameters have shape (p, c), the intercept first, and describe y − y_shift as a function of
    x − x_shift. The shifts are medians, because a mean lets one outlier spoil every other row.
    """

    lead: int
    x_shift: Array | None = None
    y_shift: Array | float = 0.0

    @classmethod
    def around(cls, rows: RowSource, intercept: bool) -> "Frame":
        if not intercept:
            return cls(0)
        x, y, _ = rows.sample()
        middle, tail = len(x) // 2, len(x) // 8
        centred = (x[tail] <= 0).all() and (x[-1 - tail] >= 0).all()  # then X is read in place
        return cls(1, None if centred else x[middle].copy(), y[middle].copy())

    def centre(self, x: Array) -> Array:
        return x if self.x_shift is None else x - self.x_shift

    def design(self, x: Array) -> Array:
        """A new array of the rows (1, x − x_shift)."""
        out = np.empty((len(x), self.lead + x.shape[1]))
        out[:, : self.lead] = 1.0
        if self.x_shift is None:
            out[:, self.lead :] = x
        else:
            np.subtract(x, self.x_shift, out=out[:, self.lead :])
        return out

    def times(self, centred: Array, theta: Array) -> Array:
        """design @ theta, without building the design."""
        out: Array = centred @ theta[self.lead :]
        if self.lead:
            out += theta[0]
        return out

    def transposed_times(self, centred: Array, columns: Array) -> Array:
        """design.T @ columns, without building the design."""
        out: Array = (columns.T @ centred).T
        return np.concatenate([(np.ones(len(columns)) @ columns)[None], out]) if self.lead else out

    def unshifted(self, step: Array) -> Array:
        """A change of parameters in the caller's coordinates."""
        out = step.copy()
        if self.x_shift is not None:
            out[0] -= self.x_shift @ step[1:]
        return out

    def shifted(self, step: Array) -> Array:
        """The inverse of `unshifted`."""
        out = step.copy()
        if self.x_shift is not None:
            out[0] += self.x_shift @ step[1:]
        return out


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise Σ w‖aᵀθ − y‖² + alpha‖coef‖² over the design rows a of `frame`."""

    rows: RowSource
    alpha: float
    frame: Frame

    @property
    def size(self) -> int:
        """Parameters an output."""
        return self.frame.lead + self.rows.shape[1]

    @property
    def penalty(self) -> Array:
        """The diagonal that the penalty adds to the Gram matrix."""
        out = np.full(self.size, self.alpha)
        out[: self.frame.lead] = 0.0
        return out

    def blocks(self, entries: int = 2 * CACHED, least: int = 8) -> Iterator[Block]:
        """Centred blocks, each a small share of the rows so that its copies are small too."""
        n, d = self.rows.shape
        for x, y, w in self.rows.blocks(max(min(entries // d, n // 32), CACHED // 4 // d, least)):
            yield Block(self.frame.centre(x), y - self.frame.y_shift, w)

    def outputs(self, theta: Array) -> Array:
        """design @ theta for all rows."""
        return np.concatenate([self.frame.times(block.x, theta) for block in self.blocks()])

    def moments(
        self, theta: Array | None = None, weighted: bool = True
    ) -> tuple[Array, Array, Array]:
        """AᵀSA, AᵀSr and the weighted norms of r = y − Aθ, in one pass."""
        lead, p = self.frame.lead, self.size
        check_size((p, p), "The Gram matrix", "For wide X, solver='auto' works in the rows.")
        gram, sums, squares = np.zeros((p, p)), np.zeros(()), np.zeros(())
        # NumPy mirrors the product's triangle, which is slow at a stride that is a power of two.
        part = np.empty((p - lead, (p - lead) | 1))[:, : p - lead]
        for block in self.blocks(32 * CACHED, least=p):  # fewer would be slowed by the sum
            block = block if weighted else block._replace(w=None)
            residual = block.y if theta is None else block.y - self.frame.times(block.x, theta)
            x = block.weighted(block.x, 0.5)
            gram[lead:, lead:] += np.matmul(x.T, x, out=part)
            both = block.weighted(np.concatenate([np.ones((len(x), lead)), residual], axis=1))
            sums = sums + self.frame.transposed_times(block.x, both)
            squares = squares + np.einsum("ij,ij->j", both[:, lead:], residual)
        gram[:, :lead], gram[:lead] = sums[:, :lead], sums[:, :lead].T
        return gram, sums[:, lead:], np.sqrt(squares)

    def descent(self, theta: Array) -> tuple[Array, Array]:
        """Minus the gradient at θ, and the weighted norms of the residuals."""
        out, squares = -self.penalty[:, None] * theta, np.zeros(())
        for block in self.blocks():
            residual = block.y - self.frame.times(block.x, theta)
            weighted = block.weighted(residual)
            out += self.frame.transposed_times(block.x, weighted)
            squares = squares + np.einsum("ij,ij->j", weighted, residual)
        return out, np.sqrt(squares)

    def precise_residual(
        self, block: Block, theta: Array, tail: Array | None = None
    ) -> tuple[Array, compensated.Sliced]:
        """y − A(θ + tail) to full relative accuracy for uncentred rows, and their sliced design."""
        frame, rows, low = self.frame, self.frame.design(block.x), np.zeros(())
        if frame.x_shift is not None:
            low = np.zeros((len(block.x), self.size))
            low[:, 1:] = compensated.two_sum(block.x, -frame.x_shift)[1]
        design = compensated.Sliced(rows, low)
        high, low = compensated.total([block.y, -np.asarray(frame.y_shift), *design.times(-theta)])
        return high + (low if tail is None else low - rows @ tail), design

    def _precise_blocks(self) -> Iterator[Block]:
        return self.rows.blocks(max(CACHED // 2 // self.size, 8))

    def precise_descent(self, theta: Array, tail: Array | None = None) -> tuple[Array, Array]:
        """`descent` with about 40 extra bits."""
        high, low, squares = -self.penalty[:, None] * theta, np.zeros(()), np.zeros(())
        if tail is not None:
            low = -self.penalty[:, None] * tail
        for block in self._precise_blocks():
            residual, design = self.precise_residual(block, theta, tail)
            weighted = block.weighted(residual)
            high, error = compensated.total([high, *design.transposed_times(weighted)])
            low = low + error
            squares = squares + np.einsum("ij,ij->j", weighted, residual)
        return high + low, np.sqrt(squares)

    def precise_dual(self, theta: Array, dual: Array, tail: Array) -> tuple[Array, Array]:
        """Aᵀ dual − (0, coef) and y − Aθ, with about 40 extra bits.

        The first is zero exactly if coef is this combination of the centred rows.
        """
        high, low, residuals, start = -theta, -tail, [], 0
        high[: self.frame.lead] = low[: self.frame.lead] = 0.0
        for block in self._precise_blocks():
            residual, design = self.precise_residual(block, theta, tail)
            terms = design.transposed_times(dual[start : start + len(residual)])
            high, error = compensated.total([high, *terms])
            low, start = low + error, start + len(residual)
            residuals.append(residual)
        return high + low, np.concatenate(residuals)

    def triangle(self, weights: Array | None = None) -> Array:
        """The R of a QR factorisation of √S [A y], built over row blocks; `weights` replace S."""
        n, p, start = self.rows.shape[0], self.size, 0
        upper = None
        for block in self.rows.blocks(max(min(8 * p, n // 32), p, CACHED // p)):
            if weights is not None:
                block = block._replace(w=weights[start : start + len(block.x)])
            start += len(block.x)
            rows = np.concatenate([self.frame.design(block.x), block.y - self.frame.y_shift], 1)
            rows = block.weighted(rows, 0.5)
            rows = rows if upper is None else np.concatenate([upper, rows])
            # With the large rows first, their rounding stays out of the small ones.
            upper = triangle(rows[np.argsort(-np.abs(rows[:, :p]).max(axis=1), kind="stable")])
        assert upper is not None
        return upper
