"""Few rows whose removal flips a coefficient or a prediction."""

from bisect import bisect_left
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from leverage.analysis.leave_out import checked, leave_out
from leverage.data import checks
from leverage.data.groups import Groups
from leverage.data.tables import Tabular, cell
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.problem import Frame
from leverage.models.linear import Linear

WORK = 4e9
"""Operations that the search may spend on rankings beyond the few that it needs."""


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


class State(NamedTuple):
    """The groups removed so far, the model without them, and how far it has yet to go."""

    removed: tuple[int, ...]
    model: Linear
    gap: float


class Search:
    """For few groups whose removal takes ⟨direction, θ⟩ below `goal`."""

    def __init__(self, model: Linear, groups: Groups, direction: Array, goal: float) -> None:
        self.model, self.groups, self.direction = model, groups, direction
        # A value that merely lands on the goal must not cross it by rounding.
        self.goal = goal - 1e-11 * np.abs(direction * model._theta).sum()
        self.start = State((), model, float(np.vdot(direction, model._theta) - self.goal))
        size = model._theta.size
        self.budget = int(WORK / (1e7 + model.n * size * (min(size, model.n) + 300)))
        targets, weights = model._rows.targets()
        self.kinds = np.zeros(model.n) if model.classes is None else targets[:, 0]
        if model.classes is None and model._labels is not None:  # ridge on targets of ±1
            self.kinds = model._picks(model._shaped(targets))
        self.weighty = np.ones(model.n, dtype=bool) if weights is None else weights > 0

    def _kept(self, removed: Any) -> Array:
        return ~np.isin(self.groups.codes, removed)

    def without(self, state: State, more: Array) -> State:
        """After an exact deletion. One that takes the last row of a class gets nowhere."""
        removed = (*state.removed, *more.tolist())
        if len(
            np.setdiff1d(self.kinds[self.weighty], self.kinds[self.weighty & self._kept(removed)])
        ):
            return State(removed, state.model, np.inf)
        model = state.model.forget(self.groups.mask(more, self.model._rows))
        return State(removed, model, float(np.vdot(self.direction, model._theta) - self.goal))

    def ranked(self, state: State) -> tuple[Array, Array]:
        """The groups whose removal alone would help, the best first, and by how much."""
        kept = self._kept(state.removed)
        codes = self.groups.codes[kept]
        if state.gap == np.inf or np.ptp(codes[self.weighty[kept]]) == 0:
            return codes[:0], np.empty(0)
        out = leave_out(state.model, codes if self.groups.given else None)
        gains = out._route.along(self.direction)
        order = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains > 0)]
        return np.unique(codes)[order], gains[order]

    def prefix(self, state: State, order: Array) -> State:
        """Remove all of `order`; if that crosses the goal, only as many as bisection needs."""
        whole = self.without(state, order)
        if whole.gap >= 0:
            return whole
        sizes = range(1, len(order))
        place = bisect_left(sizes, True, key=lambda k: self.without(state, order[:k]).gap < 0)
        return self.without(state, order[: place + 1]) if place < len(sizes) else whole

    def greedy(self, most: int) -> State | None:
        """Take the best, and rank again: after each one, or after a share of a long way."""
        state, pace = self.start, max(self.budget // 4, 6)
        while state.gap >= 0:
            order, gains = self.ranked(state)
            if not len(order) or len(state.removed) >= most:
                return None
            needed = int(np.searchsorted(np.cumsum(gains), state.gap))
            count = min(1 + needed // pace, most - len(state.removed))
            ahead = self.prefix(state, order[:count])
            if ahead.gap == np.inf:
                ahead = self.without(state, order[:1])
            state = ahead
        return state

    def one_shot(self, most: int) -> State | None:
        """The first ranking alone, which sometimes avoids a turn that `greedy` takes."""
        order = self.ranked(self.start)[0][:most]
        return state if len(order) and (state := self.prefix(self.start, order)).gap < 0 else None

    def beam(self, most: int) -> State | None:
        """Follow several of the best sets of each size, as far as the budget allows."""
        width, states = min(self.budget // most, 24), [self.start]
        for _ in range(most if width > 1 else 0):
            options = {}
            for state in states:
                order, gains = self.ranked(state)
                for group, gain in zip(order[:width], gains, strict=False):
                    options[frozenset((*state.removed, group))] = (state.gap - gain, state, group)
            best = sorted(options.values(), key=lambda option: option[0])[:width]
            states = [self.without(state, np.array([group])) for _, state, group in best]
            if crossed := [state for state in states if state.gap < 0]:
                return min(crossed, key=lambda state: state.gap)
        return None

    def best(self, most: int) -> State | None:
        found = None
        for method in (self.greedy, self.one_shot, self.beam):
            if most and (state := method(most)):
                found, most = state, len(state.removed) - 1
        return found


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

    Rows are ranked by `leave_out`, and again as they go. Every step is an exact deletion, so the
    set does flip the value; but its size is only an upper bound on the smallest.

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
