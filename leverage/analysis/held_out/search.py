"""The search of `flip_set`: rank the groups, delete the best, and rank again."""

from bisect import bisect_left
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from leverage.analysis.held_out.base import Route
from leverage.analysis.held_out.choose import route_for
from leverage.analysis.held_out.exact import ExactRoute
from leverage.analysis.held_out.walk import walk
from leverage.data.groups import Groups
from leverage.linalg.arrays import Array
from leverage.models.linear import Linear

WORK = 4e9
"""Operations that the search may spend on rankings beyond the few that it needs."""
HISTORY = 2**22
"""Entries that a walk may keep, at n a step."""


class State(NamedTuple):
    """The groups removed so far, the model without them, and how far it has yet to go."""

    removed: tuple[int, ...]
    model: Linear
    gap: float


class Ranking(NamedTuple):
    """The groups whose removal alone would help, the best first, and by how much."""

    order: Array
    gains: Array
    route: Route | None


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
        kinds = np.zeros(model.n, dtype=np.intp) if model.classes is None else targets[:, 0]
        if model.classes is None and model._labels is not None:  # ridge on targets of ±1
            kinds = model._picks(model._shaped(targets))
        self.weighty = np.ones(model.n, dtype=bool) if weights is None else weights > 0
        self.kinds, self.classes = kinds, np.count_nonzero(np.bincount(kinds, self.weighty))

    def _kept(self, state: State, more: Any = ()) -> Array:
        """(G,), whether each group is still there."""
        out = np.ones(len(self.groups), dtype=bool)
        out[[*state.removed, *more]] = False
        return out

    def without(self, state: State, more: Array) -> State:
        """After an exact deletion. One that takes the last row of a class gets nowhere."""
        removed, kept = (*state.removed, *more.tolist()), self._kept(state, more)[self.groups.codes]
        if np.count_nonzero(np.bincount(self.kinds, self.weighty & kept)) < self.classes:
            return State(removed, state.model, np.inf)
        model = state.model.forget(self.groups.mask(more, self.model._rows))
        return State(removed, model, float(np.vdot(self.direction, model._theta) - self.goal))

    @cached_property
    def _first(self) -> Ranking:
        return self._ranking(self.start, route_for(self.model, self.groups))

    def _ranking(self, state: State, route: Route) -> Ranking:
        gains = route.along(self.direction)
        helpful = np.flatnonzero(gains > 0)
        order = helpful[np.argsort(-gains[helpful], kind="stable")]
        return Ranking(np.flatnonzero(self._kept(state))[order], gains[order], route)

    def ranked(self, state: State) -> Ranking:
        if not state.removed:
            return self._first
        kept = self._kept(state)
        if state.gap == np.inf or np.count_nonzero(self.groups.weights[kept]) < 2:
            return Ranking(np.empty(0, dtype=np.intp), np.empty(0), None)
        codes = self.groups.codes[kept[self.groups.codes]] if self.groups.given else None
        return self._ranking(state, route_for(state.model, Groups.of(codes, state.model._rows)))

    def walked(self, state: State, route: Route | None, width: int, most: int) -> State | None:
        """Where `walk` leads, if a real deletion agrees. It serves single rows of ridge."""
        if self.groups.given or not isinstance(route, ExactRoute):
            return None
        if (found := walk(route, self.direction, state.gap, width, most)) is None:
            return None
        ahead = self.without(state, np.flatnonzero(self._kept(state))[found[0]])
        return ahead if len(found[0]) and abs(ahead.gap - found[1]) <= 1e-6 * state.gap else None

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
        reach = min(max(HISTORY // self.model.n, 4), 256)
        while state.gap >= 0:
            (order, gains, route), left = self.ranked(state), most - len(state.removed)
            if not len(order) or left <= 0:
                return None
            needed = int(np.searchsorted(np.cumsum(gains), state.gap))
            if 0 < needed < reach and (ahead := self.walked(state, route, 1, min(reach, left))):
                state = ahead
                continue
            count = min(1 + needed // pace, left)
            ahead = self.prefix(state, order[:count])
            if ahead.gap == np.inf:
                ahead = self.without(state, order[:1])
            state = ahead
        return state

    def one_shot(self, most: int) -> State | None:
        """The first ranking alone, which sometimes avoids a turn that `greedy` takes."""
        order = self._first.order[:most]
        return state if len(order) and (state := self.prefix(self.start, order)).gap < 0 else None

    def beam(self, most: int) -> State | None:
        """Follow several of the best sets of each size, as far as the budget allows."""
        width, states = min(self.budget // most, 24), [self.start]
        if width < 2:
            return None
        if state := self.walked(self.start, self._first.route, width, most):
            return state if state.gap < 0 else None
        for _ in range(most):
            options = {}
            for state in states:
                order, gains, _ = self.ranked(state)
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
