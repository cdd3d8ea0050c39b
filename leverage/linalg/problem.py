"""A weighted ridge problem over rows that are read in blocks, and the passes over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from leverage.linalg import compensated, sparse
from leverage.linalg.arrays import Array, check_size
from leverage.linalg.design import RUN, RowSource
from leverage.linalg.design import Block as Block
from leverage.linalg.design import Frame as Frame
from leverage.linalg.factors import triangle

T = TypeVar("T")
CACHED = 2**17
"""Entries in a block that is read more than once, so that it stays in the cache."""


def _on_part(function: Callable[["Problem"], T], alpha: float, frame: Frame, rows: RowSource) -> T:
    return function(Problem(rows, alpha, frame))


def _runs(rows: int) -> int:
    """The rows in a block, in whole runs if there is one."""
    return rows - rows % RUN or rows


def _summed(parts: list[Any]) -> Any:
    return tuple(map(sum, zip(*parts, strict=True)))


def _precisely_summed(parts: list[tuple[Array, Array, Array]]) -> tuple[Array, Array, Array]:
    """Of triples (high, low, something for each row)."""
    highs, lows, rest = zip(*parts, strict=True)
    high, error = compensated.total(highs)
    return high, error + sum(lows), np.concatenate(rest)


def _stacked(size: int, parts: list[Array]) -> Array:
    """The R of these rows. With the large ones first, their rounding stays out of the small."""
    rows = np.concatenate(parts)
    return triangle(rows[np.argsort(-np.abs(rows[:, :size]).max(axis=1), kind="stable")])


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimise Σ w‖aᵀθ − y‖² + alpha‖coef‖² over the design rows a of `frame`.

    Each pass is written for rows in memory, and `reduce` takes it to wherever they are.
    """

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

    def reduce(self, function: Callable[["Problem"], T], combine: Callable[[list[T]], T]) -> T:
        """Combine the function's values on the partitions. It must not refer to this problem."""
        if not self.rows.distributed:
            return function(self)
        return self.rows.reduce(partial(_on_part, function, self.alpha, self.frame), combine)

    def pilot(self, function: Callable[["Problem"], T]) -> T | None:
        """The function's value on one partition of many, or None."""
        return self.rows.pilot(partial(_on_part, function, self.alpha, self.frame))

    def _raw(self, rows: int) -> Iterator[Block]:
        if not self.rows.sparse:
            return self.rows.blocks(rows)
        # Each block has a cost in d, and rows with few entries add few terms to a sum.
        n, d = self.rows.shape
        rows = n * max(d, sparse.TERMS) // (self.rows.entries + 1)
        return self.rows.compressed(min(max(rows, sparse.TERMS), 8 * sparse.TERMS))

    def blocks(self, entries: int = 2 * CACHED, least: int = 8) -> Iterator[Block]:
        """Centred blocks, sparse if the rows are, and so small that their copies are small too."""
        n, d = self.rows.shape
        raw = self._raw(_runs(max(min(entries // d, n // 32), CACHED // 2 // d, least)))
        # Unlike a loop, this lets go of each raw block as soon as it is centred.
        return map(self._centred, raw)

    def _centred(self, block: Block) -> Block:
        return Block(self.frame.centre(block.x), block.y - self.frame.y_shift, block.w)

    def images(self, columns: Array) -> Iterator[Array]:
        """design @ columns, in blocks of rows."""
        if self.rows.distributed:
            return iter([self.outputs(columns)])
        return (self.frame.times(block.x, columns) for block in self.blocks())

    def outputs(self, theta: Array) -> Array:
        """design @ theta for all rows."""
        return self.reduce(lambda part: np.concatenate(list(part.images(theta))), np.concatenate)

    def squares(self, columns: Array, weighted: bool = False, pairs: bool = False) -> Array:
        """The squared norms of design @ columns; with `pairs`, all their inner products."""

        def summed(part: Problem) -> Array:
            out = np.zeros(())
            for block in part.blocks():
                image = part.frame.times(block.x, columns)
                image = block.weighted(image, 0.5) if weighted else image
                out = out + (image.T @ image if pairs else np.einsum("ij,ij->j", image, image))
            return out

        return self.reduce(summed, partial(np.sum, axis=0))

    def moments(
        self, theta: Array | None = None, weighted: bool = True
    ) -> tuple[Array, Array, Array]:
        """AᵀSA, AᵀSr and the weighted norms of r = y − Aθ, in one pass."""
        p = self.size
        check_size((p, p), "The Gram matrix", "For wide X, solver='auto' works in the rows.")
        gram, sums, squares = self.reduce(lambda part: part._moments(theta, weighted), _summed)
        return gram, sums, np.sqrt(squares)

    def _moments(self, theta: Array | None, weighted: bool) -> tuple[Array, Array, Array]:
        lead, p = self.frame.lead, self.size
        gram, sums, squares = np.zeros((p, p)), np.zeros(()), np.zeros(())
        # NumPy mirrors the product's triangle, which is slow at a stride that is a power of two.
        part = np.empty((p - lead, (p - lead) | 1))[:, : p - lead]
        for block in self.blocks(32 * CACHED, least=p):  # fewer would be slowed by the sum
            block = block if weighted else block._replace(w=None)
            residual = block.y if theta is None else block.y - self.frame.times(block.x, theta)
            x = block.weighted(block.x, 0.5)
            if self.rows.sparse:
                sparse.add_gram(gram[lead:, lead:], x)
            else:
                gram[lead:, lead:] += np.matmul(x.T, x, out=part)
            if lead:
                ones = block.weighted(np.ones((len(residual), 1)))
                gram[0] += self.frame.transposed_times(block.x, ones)[:, 0]
            pulled = block.weighted(residual)
            sums = sums + self.frame.transposed_times(block.x, pulled)
            squares = squares + np.einsum("ij,ij->j", pulled, residual)
        gram[:, :lead] = gram[:lead].T
        return gram, sums, squares

    def descent(self, theta: Array) -> tuple[Array, Array]:
        """Minus the gradient at θ, and the weighted norms of the residuals."""
        out, squares = self.reduce(lambda part: part._descent(theta), _summed)
        return out - self.penalty[:, None] * theta, np.sqrt(squares)

    def _descent(self, theta: Array) -> tuple[Array, Array]:
        out, squares = np.zeros_like(theta), np.zeros(())
        for block in self.blocks():
            residual = block.y - self.frame.times(block.x, theta)
            weighted = block.weighted(residual)
            out += self.frame.transposed_times(block.x, weighted)
            squares = squares + np.einsum("ij,ij->j", weighted, residual)
        return out, squares

    def long_descent(self, theta: Array) -> tuple[Array, Array, Array]:
        """`descent` near the minimum, with plain residuals but about 20 extra bits in the sums.

        The third value is the rounding of each sum, over ε.
        """
        high, low, rest = self.reduce(lambda part: part._long(theta), _precisely_summed)
        sizes, residual = np.split(np.sqrt(rest.sum(axis=0)), [self.size])
        out, lost = (high - self.penalty[:, None] * theta) + low, np.outer(sizes, residual)
        if (shift := self.frame.x_shift) is not None:  # centring the rows would round them
            out[1:] -= np.outer(shift, out[0])
            lost[1:] += np.outer(np.abs(shift), lost[0] + np.abs(out[0]))
        return out, residual, lost

    def _long(self, theta: Array) -> tuple[Array, Array, Array]:
        frame, high, low, rest = self.frame, np.zeros(()), np.zeros(()), np.zeros(())
        for block in self._raw(_runs(CACHED // 2 // self.size + 8)):
            centred = self._centred(block)
            residual = centred.y - frame.times(centred.x, theta)
            pulled = block.weighted(residual)
            parts = (np.ones((len(pulled), frame.lead)), block.x)
            sums = (compensated.long_sums(x, pulled) for x in parts)
            exact, small, sizes = map(np.concatenate, zip(*sums, strict=True))
            high, error = compensated.two_sum(high, exact)
            sizes *= 1.0 if block.w is None else block.w.max()
            squares = np.einsum("ij,ij->j", pulled, residual)
            low, rest = low + (error + small), rest + np.append(sizes, squares)
        return high, low, rest[None]

    def precise_residual(
        self, block: Block, theta: Array, tail: Array | None = None
    ) -> tuple[Array, compensated.Sliced]:
        """y − A(θ + tail) to full relative accuracy for uncentred rows, and their sliced design."""
        frame, rows = self.frame, self.frame.design(block.x, "F")  # each column has its own grid
        design = compensated.Sliced(rows, frame.design_error(block.x))
        high, low = compensated.total([block.y, -np.asarray(frame.y_shift), *design.times(-theta)])
        return high + (low if tail is None else low - rows @ tail), design

    def _precise(
        self, theta: Array, tail: Array | None, dual: Array | None
    ) -> tuple[Array, Array, Array]:
        """Aᵀ dual, or else AᵀSr, in two parts; and r, or else its weighted squares by block."""
        high, low, rest, start = np.zeros(()), np.zeros(()), [], self.rows.start
        for block in self._raw(max(CACHED // 2 // self.size, 8)):
            residual, design = self.precise_residual(block, theta, tail)
            if dual is None:
                pulled = block.weighted(residual)
                rest.append(np.einsum("ij,ij->j", pulled, residual)[None])
            else:
                pulled = dual[start : start + len(residual)]
                rest.append(residual)
            high, error = compensated.total([high, *design.transposed_times(pulled)])
            low, start = low + error, start + len(residual)
        return high, low, np.concatenate(rest)

    def precise_descent(self, theta: Array, tail: Array | None = None) -> tuple[Array, Array]:
        """`descent` with about 40 extra bits."""
        high, low, squares = self.reduce(
            lambda part: part._precise(theta, tail, None), _precisely_summed
        )
        if tail is not None:
            low = low - self.penalty[:, None] * tail
        return (high - self.penalty[:, None] * theta) + low, np.sqrt(squares.sum(axis=0))

    def precise_dual(self, theta: Array, dual: Array, tail: Array) -> tuple[Array, Array]:
        """Aᵀ dual − (0, coef) and y − Aθ, with about 40 extra bits.

        The first is zero exactly if coef is this combination of the centred rows.
        """
        high, low, residuals = self.reduce(
            lambda part: part._precise(theta, tail, dual), _precisely_summed
        )
        lead = self.frame.lead
        high = np.concatenate([high[:lead], high[lead:] - theta[lead:]])
        return high + np.concatenate([low[:lead], low[lead:] - tail[lead:]]), residuals

    def triangle(self, weights: Array | None = None) -> Array:
        """The R of a QR factorisation of √S [A y], built over row blocks; `weights` replace S."""
        return self.reduce(lambda part: part._triangle(weights), partial(_stacked, self.size))

    def _triangle(self, weights: Array | None) -> Array:
        n, p, start = self.rows.shape[0], self.size, self.rows.start
        upper: list[Array] = []
        for block in self.rows.blocks(max(min(8 * p, n // 32), p, CACHED // p)):
            if weights is not None:
                block = block._replace(w=weights[start : start + len(block.x)])
            start += len(block.x)
            rows = np.concatenate([self.frame.design(block.x), block.y - self.frame.y_shift], 1)
            upper = [_stacked(p, [*upper, block.weighted(rows, 0.5)])]
        return upper[0]
