"""Deletions are as accurate as starting again, measured against exact arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import leverage as lv
from leverage.linalg.solvers import SOLVERS
from tests.ridge.measures import coef_excess, estimate_ratio, standard
from tests.ridge.oracles import EPS, THRESHOLD, excess, relative
from tests.ridge.problems import DESIGNS, TWISTS, Case, around, hard, hard_cases, spectra

NAMES = ("auto", *SOLVERS)
every_solver = pytest.mark.parametrize("solver", NAMES)


def check(case, solver):
    split = case.split(solver)
    figures = standard(case, split.model.forget(case.rows, solver=solver), split)
    assert max(figures.values()) <= 1, figures


@every_solver
@given(spectra() | hard_cases())
def test_the_standard_holds(solver, case):
    check(case, solver)


@pytest.mark.parametrize("design", DESIGNS)
def test_every_design_with_every_twist(design):
    for seed, twist in enumerate(TWISTS):
        check(hard([seed, list(DESIGNS).index(design)], design, twist), "auto")


@every_solver
@given(spectra(digits=6, penalised=True))
def test_error_is_an_honest_estimate(solver, case):
    model = case.fit(solver)
    assert estimate_ratio(model, case.original) <= THRESHOLD
    assert estimate_ratio(model.forget(case.rows, solver=solver), case.retrained) <= THRESHOLD


def failure(name):
    """Ordinary deletions on which the textbook update loses its digits."""
    rng = np.random.default_rng(0)
    X, rows, alpha = rng.standard_normal((300, 12)), np.arange(10), 1.0
    if name == "polynomial":
        X, alpha = rng.uniform(0, 1, (300, 1)) ** np.arange(10), 1e-14
    elif name == "Unix times":
        X[:, 0], X[:, 1], alpha = 1.0, 1.7e9 + rng.uniform(0, 1e4, 300), 1e-12
    y = around(rng, X).y
    if name == "huge row":
        X[0] *= 1e6
    elif name == "placeholder":
        X[0, 3] = 999999999
    elif name == "huge target":
        y[0] = 1e12
    elif name == "category":
        X[:, 0], alpha = np.arange(300) < 10, 1e-10
    elif name == "all but five":
        rows, alpha = np.arange(295), 1e-8
    return Case(X, y, rows, alpha, intercept=False)


FAILURES = (
    *("huge row", "placeholder", "huge target", "category", "all but five"),
    *("polynomial", "Unix times"),
)


@pytest.mark.parametrize("name", FAILURES)
def test_the_textbook_update_fails(name):
    case = failure(name)
    F, y, _ = case.part(case.rows)
    inverse = np.linalg.inv(case.X.T @ case.X + case.alpha * np.eye(F.shape[1]))
    theta, core = inverse @ (case.X.T @ case.y), np.eye(len(F)) - F @ inverse @ F.T
    theta += inverse @ F.T @ np.linalg.lstsq(core, F @ theta - y, rcond=0)[0]
    assert excess(theta, case.retrained, lambda fit: fit.coef) > 1


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", FAILURES)
def test_where_the_textbook_update_fails(name, intercept):
    case = replace(failure(name), intercept=intercept)
    for solver in NAMES:
        assert coef_excess(case.fit(solver).forget(case.rows, solver=solver), case.retrained) <= 1
    if len(case.rows) < 100:
        check(case, "auto")


def nist(data, name):
    """The case, and NIST's own estimates with the intercept first."""
    lines = (data / "nist" / f"{name}.dat").read_text().splitlines()
    table = np.array([line.split() for line in lines[60:] if line.strip()], dtype=float)
    words = [line.split() for line in lines[:60]]
    stated = [float(w[1]) for w in words if len(w) == 3 and w[0][0] == "B" and w[0][1:].isdigit()]
    X = table[:, 1:] if table.shape[1] > 2 else table[:, 1:] ** np.arange(1, len(stated))
    return Case(X, table[:, :1], np.array([1, 7, len(X) - 1]), alpha=0.0), np.array(stated)


@pytest.mark.parametrize("name", ["Norris", "Pontius", "Longley", "Wampler1", "Filip"])
def test_nist(data, name):
    case, stated = nist(data, name)
    for solver in NAMES:
        check(case, solver)
    # NIST solved the decimal data, so their rounding to binary limits the agreement.
    model, exact = case.fit(), np.append(case.original.intercept, case.original.coef)
    limit = relative(exact, stated) + THRESHOLD * model.error
    assert relative(np.append(model.intercept, model.coef), stated) <= limit < 1e-6


@every_solver
@given(st.integers(0, 2**32), st.booleans())
def test_a_dependency_up_to_rounding_counts_as_exact(solver, seed, intercept):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((20, 3)) @ rng.standard_normal((3, 6)) + 100 * intercept
    case = around(rng, X, alpha=0.0, intercept=intercept)
    kept, y, _ = case.part(case.kept)
    centred = kept - intercept * kept.mean(axis=0)
    least, _, _, singular = np.linalg.lstsq(centred, y - intercept * y.mean(axis=0), rcond=1e-10)
    condition = np.linalg.norm(kept) / singular[2]
    split = case.split(solver)
    size = np.linalg.norm(least) + np.linalg.norm(y) / singular[2]
    assert np.linalg.norm(split.retrained.coef.T - least) <= THRESHOLD * EPS * condition * size
    assert split.rho_max > 0


@pytest.mark.parametrize("y_scale", [1e-290, 1e-160, 1.0, 1e110])
@pytest.mark.parametrize("x_scale", [1e-290, 1e-160, 1e-100, 1.0, 1e110])
@pytest.mark.parametrize("shape", [(12, 3), (4, 7)])
def test_extreme_scales_are_right_or_refused(shape, x_scale, y_scale):
    rng = np.random.default_rng(0)
    plain = around(rng, rng.standard_normal(shape), m=2)
    for alpha in (0.0, 1.0):
        case = replace(plain, X=plain.X * x_scale, y=plain.y * y_scale, alpha=alpha)
        try:
            smaller = case.fit().forget(case.rows)
        except lv.PrecisionError:
            assert min(x_scale, y_scale) < 1e-120 or y_scale / x_scale > 1e200
        else:
            assert coef_excess(smaller, case.retrained) <= 1


@pytest.mark.parametrize("solver", ["auto", "woodbury", "downdate", "dual"])
@pytest.mark.parametrize("design", ["heavy tails", "one-hot", "offsets"])
def test_a_long_chain_that_ends_wide(design, solver):
    rng = np.random.default_rng(1)
    case = around(rng, DESIGNS[design](rng, 200, 8), alpha=0.0 if design == "one-hot" else 1e-3)
    model = case.fit(solver)
    for row in range(198):
        model = model.forget([row], solver=solver)
        if row % 40 == 39 or row > 188:
            assert coef_excess(model, case.exact(slice(row + 1, None))) <= 1


class Chain(RuleBasedStateMachine):
    """Deletions of any size by any solver, each from any earlier model."""

    @initialize(case=hard_cases(), solver=st.sampled_from(NAMES))
    def fit(self, case, solver):
        self.case, self.models = case, [case.fit(solver)]

    @rule(data=st.data(), solver=st.sampled_from(NAMES), split=st.booleans())
    def forget(self, data, solver, split):
        model, weights = self.models[-1], self.case.weights
        # One row with weight must remain.
        last = model.ids[0 if weights is None else weights[model.ids].argmax()]
        spare = [int(row) for row in model.ids if row != last]
        if not spare:
            return
        rows = data.draw(st.lists(st.sampled_from(spare), min_size=1, max_size=8, unique=True))
        if split:
            model = lv.split(model, rows, solver=solver).retrained
        else:
            model = model.forget(rows, solver=solver)
        assert set(model.ids) == {last, *spare} - set(rows)
        assert coef_excess(model, self.case.exact(model.ids)) <= 1
        self.models.append(model)

    @precondition(lambda self: len(self.models) > 1)
    @rule()
    def go_back(self):
        self.models.pop()


TestChain = Chain.TestCase
TestChain.settings = settings(stateful_step_count=15)
