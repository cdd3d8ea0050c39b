"""What a route to the left-out models provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leverage.data.groups import Groups
from leverage.linalg.arrays import Array
from leverage.linalg.problem import CACHED
from leverage.linalg.stacks import scatter
from leverage.models.linear import Linear

BLOCK = CACHED // 2
"""Entries in the rows of one batch of groups. Larger temporaries cost page faults."""


class Route(ABC):
    """The models without each of G groups, for n rows, p parameters an output and c outputs.

    Attributes:
        outputs: (n, c), each row's from the model without its group.
        hat: (G,), the trace of each group's block of the hat matrix.
        distance: (G, c), ΔθᵀHΔθ; (G, 1) where the outputs share one loss.
        lost: (G,), whether the other rows leave some direction of θ undetermined.
        known: The change in θ, (p, c), of the groups that did not take the shortcut.
        later: Gives the same for those whose change alone needs a slower route.
    """

    outputs: Array
    hat: Array
    distance: Array

    def __init__(self, model: Linear, groups: Groups) -> None:
        self.model, self.groups, self.rows = model, groups, model._rows
        self.targets, weights = self.rows.targets()
        self.weights = np.ones(model.n) if weights is None else weights
        self.lost = np.zeros(len(groups), dtype=bool)
        self.known: dict[int, Array] = {}
        self.later: Callable[[], dict[int, Array]] = dict

    @cached_property
    def mended(self) -> dict[int, Array]:
        """All the changes that do not come from the shortcut."""
        return self.later() | self.known

    @abstractmethod
    def _changes(self) -> Iterator[tuple[Array, Array]]:
        """`changes` by the shortcut."""

    @abstractmethod
    def variances(self) -> Array:
        """The diagonal of H⁻¹ in the caller's coordinates: (p, c), or (p, 1) if it is shared."""

    def changes(self) -> Iterator[tuple[Array, Array]]:
        """Blocks of group numbers (k,), with θ minus the θ without each of them, (k, p, c)."""
        known = np.zeros(len(self.groups), dtype=bool)
        known[list(self.mended)] = True
        for which, change in self._changes():
            for place in np.flatnonzero(known[which]):
                change[place] = self.mended[which[place]]
            yield which, change

    @abstractmethod
    def _along(self, direction: Array) -> Array:
        """`along` by the shortcut."""

    def along(self, direction: Array) -> Array:
        """(G,), the inner product of each change with a direction of shape (p, c)."""
        out = self._along(direction)
        out[list(self.mended)] = [np.vdot(change, direction) for change in self.mended.values()]
        return out

    def scatter(self) -> Array:
        """(c, p, p), Σ ΔθΔθᵀ over the groups."""
        return np.asarray(sum(scatter(change) for _, change in self.changes()))

    @cached_property
    def parameters(self) -> float:
        """The effective number of parameters, which is the rank if there is no penalty."""
        total = float(self.hat.sum())
        return total if self.model.alpha else float(round(total))


class Refit(NamedTuple):
    """A ridge model without one group of m rows.

    Attributes:
        change: (p, c), as in `Route.changes`.
        outputs: (m, c), on the rows of the group.
        objective: (c,), Σ w e² + alpha‖coef‖² over the other rows.
        lost: As in `Route`.
        slack: 1 − h of a single row; NaN if the shortcut's value stands.
        spent: The residual degrees of freedom that go with that row; NaN likewise.
        hat: h itself, whose digits 1 − slack would lose if it is small; NaN likewise.
    """

    change: Array
    outputs: Array
    objective: Array
    lost: bool
    slack: float
    spent: float
    hat: float = np.nan
