"""The design rows of groups of one size, stacked for batched products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from leverage.linalg.arrays import Array
from leverage.linalg.problem import Block, Frame

THIN = 1 / 16
"""The share of entries up to which a sparse product beats a dense one."""


class Layout(NamedTuple):
    """A batch has about `height` rows, and a group of up to `width` rows is read in one piece."""

    frame: Frame
    height: int
    width: int


class Stack(NamedTuple):
    """m rows from each of k groups.

    Attributes:
        ranks: (k, m).
        flat: (k·m, p), the design rows; a CSR array if X is sparse.
        y: (k, m, c), the targets in the frame.
        root: (k, m, 1), √weight.
    """

    ranks: Array
    flat: Any
    y: Array
    root: Array

    @classmethod
    def of(cls, ranks: Array, block: Block, frame: Frame) -> "Stack":
        root = np.ones(ranks.size) if block.w is None else np.sqrt(block.w)
        y, shape = block.y - frame.y_shift, (*ranks.shape, -1)
        return cls(ranks, frame.design(block.x), y.reshape(shape), root.reshape(shape))

    @property
    def sparse(self) -> bool:
        return not isinstance(self.flat, np.ndarray)

    @property
    def thin(self) -> bool:
        """Whether a product with a large matrix is quicker as a sparse one."""
        return self.sparse and self.flat.nnz < THIN * self.ranks.size * self.flat.shape[1]

    @property
    def dense(self) -> Array:
        """`flat` as an array."""
        return np.asarray(self.flat.toarray() if self.sparse else self.flat)

    def stacked(self, rows: Array) -> Array:
        """A matrix with a row for each row of `flat`, as (k, m, columns)."""
        return rows.reshape(*self.ranks.shape, rows.shape[1])

    def times(self, columns: Array) -> Array:
        """(k, m, q), the product with the same (p, q) for all groups."""
        return self.stacked((self.flat if self.thin else self.dense) @ columns)

    def apart(self) -> Any:
        """(k·m, k·p), sparse rows with each group in columns of its own."""
        (k, m), x = self.ranks.shape, self.flat
        offsets = np.repeat(x.shape[1] * np.arange(k), np.diff(x.indptr[::m]))
        parts = x.data, x.indices + offsets, x.indptr
        return scipy.sparse.csr_array(parts, shape=(k * m, k * x.shape[1]))

    def own(self, steps: Array) -> Array:
        """(k, m, c), the product of each group with its own part of (k, p, c)."""
        if self.sparse:
            return self.stacked(self.apart() @ np.concatenate(steps))
        return np.asarray(self.stacked(self.flat) @ steps)

    def pulled(self, force: Array) -> Array:
        """(k, p, c), the transpose of `own` for a force of (k, m, c)."""
        if self.sparse:
            k, m, c = force.shape
            return np.asarray(self.apart().T @ force.reshape(k * m, c)).reshape(k, -1, c)
        return np.asarray(np.einsum("kmp,kmc->kpc", self.stacked(self.flat), force))


@dataclass(frozen=True, eq=False)
class Batch:
    """k groups of m rows, read at once unless m is over the layout's width.

    Attributes:
        which: (k,), their numbers.
        ranks: (k, m), where their rows stand.
        take: From ranks to rows.
    """

    which: Array
    ranks: Array
    take: Callable[[Array], Block]
    layout: Layout

    @property
    def size(self) -> int:
        """The rows in a group."""
        return int(self.ranks.shape[1])

    def stacks(self) -> Iterator[Stack]:
        frame, _, width = self.layout
        for start in range(0, self.size, width):
            part = self.ranks[:, start : start + width]
            yield Stack.of(part, self.take(part.ravel()), frame)

    def total(self, terms: Callable[..., tuple[Array, ...]], *given: Array) -> tuple[Array, ...]:
        """The sums of terms(stack, *given). All these arrays have the groups as first axis."""
        sums = None
        for stack in self.stacks():
            new = terms(stack, *given)
            sums = new if sums is None else tuple(map(np.add, sums, new))
        assert sums is not None
        return sums

    def joined(self, values: Callable[..., Array], *given: Array) -> Array:
        """values(stack, *given) for each entry of `ranks`, with one more axis."""
        return np.concatenate([values(stack, *given) for stack in self.stacks()], axis=1)
