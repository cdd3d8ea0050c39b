"""One pass over the rows for many models, each of which ignores a group of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from leverage.linalg import compensated
from leverage.linalg.arrays import Array
from leverage.linalg.problem import CACHED, Block, Problem


@dataclass(frozen=True, eq=False)
class Masked:
    """K parameter vectors of a problem. Column k is blind to the rows whose code is owners[k]."""

    problem: Problem
    codes: Array
    owners: Array

    def _blocks(self) -> Iterator[tuple[Block, Array]]:
        """Rows, with their weight for each column."""
        start, width = 0, max(self.problem.size, len(self.owners))
        for block in self.problem.rows.blocks(max(2 * CACHED // width, 128)):
            stop = start + len(block.x)
            yield block, block.weighted(self.codes[start:stop, None] != self.owners)
            start = stop

    def descent(self, theta: Array, outputs: Array | None, precise: bool) -> tuple[Array, Array]:
        """Minus the gradients (p, K), and the objectives Σ w e² + alpha‖coef‖² (K,).

        Column k fits output `outputs[k]`. With None it fits zero, so these are −Hθ and θᵀHθ.
        """
        frame = self.problem.frame
        shift: Array | float = 0.0
        if outputs is not None and frame.lead:
            shift = np.asarray(frame.y_shift)[outputs]
        problem = replace(self.problem, frame=replace(frame, y_shift=shift))
        high, low = -problem.penalty[:, None] * theta, np.zeros(())
        objective = -np.einsum("pk,pk->k", high, theta)
        for block, weights in self._blocks():
            y = np.zeros((1, 1)) if outputs is None else block.y[:, outputs]
            if precise:
                residual, design = problem.precise_residual(block._replace(y=y), theta)
                terms = design.transposed_times(weights * residual)
                high, error = compensated.total([high, *terms])
                low = low + error
            else:
                x = frame.centre(block.x)
                residual = y - shift - frame.times(x, theta)
                high += frame.transposed_times(x, weights * residual)
            objective += np.einsum("ik,ik->k", weights * residual, residual)
        return high + low, objective

    def cancellation(self, theta: Array) -> Array:
        """(K,), the norm of the outputs over that of the terms which sum to them; 0 for 0 / 0."""
        frame, sums, terms = self.problem.frame, np.zeros(()), np.zeros(())
        for block, weights in self._blocks():
            x = frame.centre(block.x)
            sums = sums + np.einsum("ik,ik->k", weights, frame.times(x, theta) ** 2)
            terms = terms + np.einsum("ik,ik->k", weights, frame.times(x**2, theta**2))
        return np.asarray(np.sqrt(sums / np.where(terms > 0, terms, 1.0)))
