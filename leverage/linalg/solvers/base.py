"""What a solver is given, and what it must provide."""

from collections.abc import Callable
from typing import NamedTuple

from leverage.linalg.arrays import Array
from leverage.linalg.problem import Problem
from leverage.linalg.solution import Solution


class Deletion(NamedTuple):
    """Rows to remove from a solved problem. Both problems use its frame."""

    before: Solution
    gone: Problem
    rest: Problem
    ranks: Array  # where the rows that go stand among those of `before`


class Solver(NamedTuple):
    """One route to a solution. A route that cannot be taken raises `LinAlgError`.

    Attributes:
        fit: Solve a problem from its rows.
        update: Solve after a deletion from what is stored; None if the route always starts again.
        cost: The estimated seconds of `update`, infinite where it does not apply.
    """

    fit: Callable[[Problem], Solution]
    update: Callable[[Deletion], Solution] | None = None
    cost: Callable[[Deletion], float] | None = None


FLOP = 1.2e-11
"""Seconds for one operation of a large matrix product. Costs matter only relative to each other."""
ENTRY = 6e-10
"""Seconds to read or write one matrix entry outside such a product."""
