"""Rows as the solvers see them: in blocks, from any source, and in a centred frame."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from leverage.linalg import compensated, sparse
from leverage.linalg.arrays import Array

T = TypeVar("T")
RUN = 64
"""Short rows that are centred as one, because NumPy pays for each inner loop."""


class Block(NamedTuple):
    """Rows in float64: inputs (k, d), targets (k, c), and weights (k,) or None."""

    x: Array  # a CSR array only from `compressed`, and in the passes over such rows
    y: Array
    w: Array | None

    def weighted(self, a: Array, power: float = 1.0) -> Array:
        """The rows of `a` times their weights to this power."""
        if self.w is None:
            return a
        factors = self.w**power
        out: Array = sparse.scaled(a, factors) if sparse.is_sparse(a) else a * factors[:, None]
        return out


class RowSource(Protocol):
    """Where a problem's rows come from."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def weighted(self) -> bool: ...

    @property
    def sparse(self) -> bool: ...

    @property
    def entries(self) -> int:
        """About how many entries of x are stored."""

    @property
    def readable(self) -> bool:
        """False if the rows are gone, so that a pass over them raises."""

    @property
    def distributed(self) -> bool:
        """Whether the rows are elsewhere, so that a pass should go through `reduce`."""

    @property
    def start(self) -> int:
        """For one partition, the rank of its first row."""

    def reduce(self, function: Callable[[Any], T], combine: Callable[[list[T]], T]) -> T:
        """Combine the function's values on each partition, in order."""

    def pilot(self, function: Callable[[Any], T]) -> T | None:
        """The function's value on one partition; None unless that costs far less than a pass."""

    def blocks(self, rows: int) -> Iterator[Block]:
        """All rows in order, at most this many at a time."""

    def compressed(self, rows: int) -> Iterator[Block]:
        """The same for sparse rows, with x as a CSR array."""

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
        if self.x_shift is None:
            return x
        out: Array
        if sparse.is_sparse(x):
            out = sparse.shifted(x, self.x_shift)
        elif x.flags.c_contiguous and len(x) % RUN == 0 and x.shape[-1] < 128:
            out = (x.reshape(-1, len(self._shifts)) - self._shifts).reshape(x.shape)
        else:
            out = x - self.x_shift
        return out

    @cached_property
    def _shifts(self) -> Array:
        return np.tile(np.asarray(self.x_shift), RUN)

    def design(self, x: Array, order: Literal["C", "F"] = "C") -> Array:
        """A new array of the rows (1, x − x_shift)."""
        out: Array
        if sparse.is_sparse(x):
            out = sparse.led(self.centre(x), 1.0) if self.lead else x.copy()
            return out
        out = np.empty((len(x), self.lead + x.shape[1]), order=order)
        out[:, : self.lead] = 1.0
        if self.x_shift is None:
            out[:, self.lead :] = x
        else:
            np.subtract(x, self.x_shift, out=out[:, self.lead :])
        return out

    def design_error(self, x: Any) -> Any:
        """What rounding took from `design(x)`; None if nothing."""
        if self.x_shift is None:
            return None
        columns, thin = np.flatnonzero(self.x_shift), sparse.is_sparse(x)
        shifted = x[:, columns].toarray() if thin else x[:, columns]
        error = compensated.two_sum(shifted, -self.x_shift[columns])[1]
        if thin:
            return sparse.scattered(error, 1 + columns, 1 + x.shape[1])
        out = np.zeros((len(x), 1 + x.shape[1]), order="F")
        out[:, 1 + columns] = error
        return out

    def times(self, centred: Array, theta: Array) -> Array:
        """design @ theta, without building the design."""
        out: Array = centred @ theta[self.lead :]
        if self.lead:
            out += theta[0]
        return out

    def transposed_times(self, centred: Array, columns: Array) -> Array:
        """design.T @ columns, without building the design."""
        out: Array = centred.T @ columns if sparse.is_sparse(centred) else (columns.T @ centred).T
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
