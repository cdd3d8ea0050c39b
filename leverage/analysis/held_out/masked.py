"""One pass over the rows for many models, each of which ignores a group of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from leverage.linalg import compensated
from leverage.linalg.arrays import Array
from leverage.linalg.problem import CACHED, Block, Problem


def _added(parts: list[tuple[Array, ...]]) -> tuple[Array, ...]:
    highs, lows, plain = zip(*parts, strict=True)
    high, error = compensated.total(highs)
    return high, error + sum(lows), np.asarray(sum(plain))


@dataclass(frozen=True, eq=False)
class Masked:
    """K parameter vectors of a problem. Column k is blind to the rows whose code is owners[k]."""

    problem: Problem
    codes: Array
    owners: Array

    def _summed(self, function: Callable[["Masked"], tuple[Array, ...]]) -> tuple[Array, ...]:
        """Over the partitions: a sum in two parts, high and low, and a plain one."""
        codes, owners = self.codes, self.owners
        return self.problem.reduce(lambda part: function(Masked(part, codes, owners)), _added)

    def _blocks(self) -> Iterator[tuple[Block, Array]]:
        """Rows in memory, with their weight for each column."""
        rows, start = self.problem.rows, self.problem.rows.start
        width = max(0 if rows.sparse else self.problem.size, len(self.owners))
        height = min(max(2 * CACHED // width, 128), 4096)
        for block in rows.compressed(height) if rows.sparse else rows.blocks(height):
            stop = start + len(block.y)
            yield block, block.weighted(self.codes[start:stop, None] != self.owners)
            start = stop

    def descent(self, theta: Array, outputs: Array | None, precise: bool) -> tuple[Array, Array]:
        """Minus the gradients (p, K), and the objectives Σ w e² + alpha‖coef‖² (K,).

        Column k fits output `outputs[k]`. With None it fits zero, so these are −Hθ and θᵀHθ.
        """
        high, low, squares = self._summed(lambda part: part._descent(theta, outputs, precise))
        penalty = self.problem.penalty[:, None] * theta
        return (high - penalty) + low, squares + np.einsum("pk,pk->k", penalty, theta)

    def _descent(self, theta: Array, outputs: Array | None, precise: bool) -> tuple[Array, ...]:
        frame, theta = self.problem.frame, np.ascontiguousarray(theta)
        if outputs is not None and not outputs.any():  # one column of targets serves them all
            outputs = outputs[:1]
        shift: Array | float = 0.0
        if outputs is not None and frame.lead:
            shift = np.asarray(frame.y_shift)[outputs]
        problem = replace(self.problem, frame=replace(frame, y_shift=shift))
        high, low, squares = np.zeros(theta.shape), np.zeros(()), np.zeros(())
        for block, weights in self._blocks():
            y = np.zeros((1, 1)) if outputs is None else block.y[:, outputs]
            if precise:
                residual, design = problem.precise_residual(block._replace(y=y), theta)
                terms = design.transposed_times(weighted := weights * residual)
                high, error = compensated.total([high, *terms])
                low = low + error
            else:
                x = frame.centre(block.x)
                residual = frame.times(x, theta)
                np.subtract(y - shift, residual, out=residual)
                high += frame.transposed_times(x, weighted := weights * residual)
            squares = squares + np.einsum("ik,ik->k", weighted, residual)
        return high, low, squares

    def cancellation(self, theta: Array) -> Array:
        """(K,), the norm of the outputs over that of the terms which sum to them; 0 for 0 / 0."""
        sums, _, terms = self._summed(lambda part: part._cancellation(theta))
        return np.asarray(np.sqrt(sums / np.where(terms > 0, terms, 1.0)))

    def _cancellation(self, theta: Array) -> tuple[Array, ...]:
        frame, sums, terms = self.problem.frame, np.zeros(()), np.zeros(())
        for block, weights in self._blocks():
            x = frame.centre(block.x)
            sums = sums + np.einsum("ik,ik->k", weights, frame.times(x, theta) ** 2)
            terms = terms + np.einsum("ik,ik->k", weights, frame.times(x**2, theta**2))
        return sums, np.zeros(()), terms
