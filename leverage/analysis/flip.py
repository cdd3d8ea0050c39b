"""Few rows whose removal flips a coefficient or a prediction."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from leverage.analysis.held_out.search import Search
from leverage.analysis.leave_out import checked
from leverage.data import checks
from leverage.data.groups import Groups
from leverage.data.tables import Tabular, cell
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.problem import Frame
from leverage.models.linear import Linear


@dataclass(frozen=True, eq=False, repr=False)
class FlipSet(Tabular):
    """From `flip_set`. Its size is an upper bound: a smaller set may exist.

    Attributes:
        found: Whether a set was found. If not, `ids` is empty, and one may still exist.
        ids: The row ids or group labels, in the order in which they were chosen.
        mask: Their rows, as `model.forget` takes them even where ids repeat.
        before, after: The value in the full model, and in `model`.
        past: The value that had to be crossed.
        model: The model retrained without the set, so `after` is exact.
    """

    name: str
    found: bool
    grouped: bool
    ids: Array
    mask: Array
    before: float
    after: float
    past: float
    model: Linear
    exact = True

    @property
    def size(self) -> int | None:
        """The number of rows or groups; None if no set was found."""
        return len(self.ids) if self.found else None

    def _title(self) -> str:
        kind, start = "group" if self.grouped else "row", f"{self.name} from {cell(self.before)}"
        if not self.found:
            return f"No {kind}s were found that move {start} past {cell(self.past)}; some may exist"
        exact = self.model._qualified("exact")
        return (
            f"Removing {self.size:,} {kind}{'s' * (self.size != 1)} moves {start} past "
            f"{cell(self.past)}, to {cell(self.after)} ({exact}; the size is an upper bound)"
        )

    def _columns(self) -> dict[str, Array]:
        return {"group" if self.grouped else "id": self.ids}


def _place(value: Any, name: str, labels: Any, count: int) -> int:
    """The position of a label, or else a position itself."""
    labels = [] if labels is None else list(labels)
    if not isinstance(value, bool) and np.ndim(value) < 1 + isinstance(value, tuple):
        if labels.count(value) == 1:
            return int(labels.index(value))
        if isinstance(value, Integral) and 0 <= int(value) < count:
            return int(value)
    named = f", or one of {', '.join(map(str, labels)):.200}" if labels else ""
    raise ValueError(f"{name} must be a position from 0 to {count - 1}{named}; got {value!r}.")


def _target(model: Linear, coef: Any, at: Any, output: Any) -> tuple[str, Array]:
    """The name of the value to flip, and the (p, c) weights on θ that give it."""
    if (coef is None) == (at is None):
        raise ValueError("Give either coef, a column of X, or at, a row of inputs.")
    (p, c), lead = model._theta.shape, model._lead
    if at is None:
        place = _place(coef, "coef", model.columns, p - lead)
        name = f"coefficient {model.columns[place] if model.columns else place!r}"
        row = np.eye(1, p, lead + place)[0]
    else:
        if np.ndim(at) == 1:
            named = checks.index_of(at) is not None
            at = at.to_frame().T if named else checks.numeric(at, "at")[None]
        x = model._inputs(checks.matrix(at, "at") if checks.columns_of(at) is None else at)
        if x.shape[0] != 1:
            raise ValueError(f"at must be one row of inputs, got {x.shape[0]}.")
        name, row = "the output", Frame(lead).design(checks.array(x, "at"))[0]
    if output is not None or c == 1:
        place = _place(
            output or 0 if c == 1 else output, "output", None if c == 1 else model._labels, c
        )
        return name, np.outer(row, np.eye(c)[place])
    if at is None or model._labels is None:
        raise ValueError(f"The model has {c} outputs; choose one with output=.")
    second, first = np.argsort(row @ model._theta)[-2:]
    return "the lead over the second class", np.outer(row, np.eye(c)[first] - np.eye(c)[second])


def flip_set(
    model: Linear,
    coef: Any = None,
    *,
    at: Any = None,
    past: float = 0.0,
    output: Any = None,
    groups: Any = None,
    max_size: int | None = None,
) -> FlipSet:
    """The smallest set that a search finds whose removal moves a value to the other side of `past`.

    Rows are ranked by `leave_out`, and again as they go. An exact deletion confirms the set, so
    it does flip the value; but its size is only an upper bound on the smallest.

    Args:
        model: From `ridge` or `logistic`.
        coef: The coefficient to flip: a column name, or else a position in X.
        at: Or one row of inputs, whose value or logit to flip.
        past: The value to cross; 0 flips the sign, or the predicted class.
        output: Which output or class, if there are several. Without it, `at` flips a classifier's
            first class with its second.
        groups: Labels as in `leave_out`, to remove whole groups.
        max_size: The most rows or groups to remove; half of them by default.

    >>> import leverage as lv
    >>> model = lv.ridge([[0.0], [1.0], [2.0], [3.0], [4.0]], [3.0, 2.0, 2.0, 1.0, 9.0], alpha=0)
    >>> lv.flip_set(model, coef=0)
    Removing 1 row moves coefficient 0 from 1.1 past 0, to -0.6 (exact; the size is an upper bound)
    id
     4
    """
    model = checked(model, "flip_set")
    name, weights = _target(model, coef, at, output)
    if np.ndim(past):
        raise ValueError(f"past must be one number, got {past!r}.")
    goal, partition = float(checks.floats(past, "past")), Groups.of(groups, model._rows)
    most = len(partition) // 2 if max_size is None else checks.count(max_size, "max_size")
    before = float(np.vdot(weights, model._theta))
    if before == goal:
        raise ValueError(f"{name} is {goal:g} already, so it has no side to leave. Change past.")
    sign = np.sign(before - goal)
    search = Search(model, partition, sign * weights, sign * goal)
    state = search.best(min(most, len(partition) - 1)) or search.start
    removed = np.array(state.removed, dtype=np.intp)
    ids, mask = frozen(partition.labels[removed]), frozen(partition.mask(removed, model._rows))
    after = float(np.vdot(weights, state.model._theta))
    return FlipSet(
        name, state.gap < 0, partition.given, ids, mask, before, after, goal, state.model
    )
