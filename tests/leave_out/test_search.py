"""Each search for a flip set alone: `flip_set` keeps the best, which hides the others' faults."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

import leverage as lv
from leverage.analysis.held_out.search import Search, State
from leverage.analysis.held_out.walk import walk
from leverage.data.groups import Groups
from tests.leave_out.test_flip import problem, refit


@pytest.mark.parametrize("seed", range(8))
def test_every_search_does_what_a_loop_of_refits_does(seed):
    X, y = problem(seed, 16)
    model = lv.ridge(X, y, 0.1)
    goal = model.coef[0] - 0.45
    search = Search(model, Groups.of(None, model._rows), np.array([[0.0], [1.0], [0.0]]), goal)

    def gap(gone):
        return refit(X, y, gone, 0.1)[0] - goal

    def ranking(gone):
        helpful = [row for row in range(16) if row not in gone and gap([*gone, row]) < gap(gone)]
        return sorted(helpful, key=lambda row: gap([*gone, row]))

    order, gains, _ = search.ranked(search.start)
    assert order.tolist() == ranking([])
    assert gains == pytest.approx([gap([]) - gap([row]) for row in order])
    greedy = []
    while gap(greedy) >= 0 and len(greedy) < 8:
        greedy.append(ranking(greedy)[0])
    state = search.greedy(8)
    assert (list(state.removed), state.gap) == (greedy, pytest.approx(gap(greedy)))
    assert search.greedy(len(greedy) - 1) is None
    assert len(search.beam(len(greedy)).removed) <= len(greedy)
    state = search.one_shot(8)
    assert (state is not None) == (gap(order[:8]) < 0)
    if state:
        assert list(state.removed) == order[: len(state.removed)].tolist()
        assert gap(state.removed) < 0 <= gap(state.removed[:-1])


def searching(d, gap):
    """With weights, an earlier deletion, and a direction over two of three outputs."""
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(2, 1, (15, d)), rng.normal(size=(15, 3)), rng.uniform(0.5, 2, 15)
    model = lv.ridge(X, y, 0.5, sample_weight=weights).forget([3])
    direction = np.outer(rng.normal(size=d + 1), [1, 0, -1])
    goal = np.vdot(direction, model._theta) - gap
    return Search(model, Groups.of(None, model._rows), direction, goal)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("d", [3, 30])
def test_a_walk_takes_the_rows_that_new_rankings_would(d, width, monkeypatch):
    search = searching(d, 1e3)
    ranks, gap = walk(search._first.route, search.direction, search.start.gap, width, 4)
    assert len(set(ranks)) == 4
    assert gap == pytest.approx(search.without(search.start, ranks).gap, abs=1e-9)
    search = searching(d, 1e3 - gap - 1e-6)
    monkeypatch.setattr("leverage.analysis.held_out.search.walk", lambda *_: None)
    search.budget = 4 * width if width > 1 else 100
    assert set((search.beam if width > 1 else search.greedy)(4).removed) == set(ranks)


def test_a_walk_that_a_real_deletion_contradicts_is_dropped(monkeypatch):
    search = searching(3, 1.0)
    state = search.walked(search.start, search._first.route, 1, 2)
    lie = np.array(state.removed), state.gap - 1e-4
    monkeypatch.setattr("leverage.analysis.held_out.search.walk", lambda *_: lie)
    assert search.walked(search.start, search._first.route, 1, 2) is None


def test_a_walk_stays_off_rows_of_leverage_one():
    X, y = problem(0)
    X[:, 1] = np.arange(14) == 5
    search = Search(model := lv.ridge(X, y, 0), Groups.of(None, model._rows), np.eye(3, 1, -1), -9)
    assert walk(search._first.route, search.direction, search.start.gap, 1, 3) is None


@pytest.mark.parametrize("size", range(1, 7))
def test_bisection_finds_the_shortest_prefix_that_crosses(size):
    """The mean of 0, 1, …, 11 falls by ½ with each of its largest terms."""
    model = lv.ridge(np.ones((12, 1)), np.arange(12.0), 0, intercept=False)
    search = Search(model, Groups.of(None, model._rows), np.ones((1, 1)), 5.75 - size / 2)
    state = search.prefix(search.start, np.arange(11, 6, -1))
    assert state.removed == tuple(range(11, 6, -1))[:size]
    assert (state.gap < 0) == (size <= 5)


def test_a_ridge_classifier_keeps_every_class():
    X, y = np.arange(8.0)[:, None], [0] * 7 + [1]
    flip = lv.flip_set(lv.from_sklearn(RidgeClassifier().fit(X, y), X, y), coef=0)
    assert 7 not in flip.ids


def test_a_wide_model_flips():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12, 20)) + 3, rng.normal(size=12)
    model = lv.ridge(X, y)
    flip = lv.flip_set(model, coef=(column := int(np.abs(model.coef).argmin())))
    assert flip.after == pytest.approx(refit(X, y, flip.ids, 1.0)[column])
    assert flip.before * flip.after < 0


@pytest.mark.parametrize("sizes", [(3, 5, 2), (3, 4, 3), (4, 3, 4), (9, 9, 9), (1, 1, 1)])
def test_the_smallest_set_of_any_search_is_kept(sizes):
    model = lv.ridge(*problem(0))
    search = Search(model, Groups.of(None, model._rows), np.ones((3, 1)), 0.0)
    for name, size in zip(("greedy", "one_shot", "beam"), sizes, strict=True):
        state = State((name,) * size, model, -1.0)
        setattr(
            search, name, lambda most, state=state: state if len(state.removed) <= most else None
        )
    best = search.best(8)
    first = ("greedy", "one_shot", "beam")[np.argmin(sizes)]
    assert (best and best.removed) == ((first,) * min(sizes) if min(sizes) <= 8 else None)


def test_rows_without_weight_are_not_ranked_and_one_group_with_weight_stays():
    X, y = problem(0)
    model = lv.ridge(X, y, sample_weight=np.arange(14) < 8)
    groups = Groups.of(np.arange(14) // 4, model._rows)
    searches = [Search(model, groups, sign * np.eye(3, 1, -1), 0.0) for sign in (1, -1)]
    assert sorted(group for s in searches for group in s.ranked(s.start)[0]) == [0, 1]
    assert not any(len(s.ranked(s.without(s.start, np.array([0])))[0]) for s in searches)


def test_a_value_must_pass_the_goal_and_all_but_one_row_may_go():
    model = lv.ridge(np.ones((4, 1)), [1.0, 2.0, 4.0, 8.0], 0.0, intercept=False)
    for past, size in ((7 / 3, 2), (1.5, 3), (1.0, None)):
        assert lv.flip_set(model, 0, past=past, max_size=9).size == size
