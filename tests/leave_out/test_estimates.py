"""Error estimates against the errors that they describe, from both sides.

Real rounding is too small and too erratic to measure an estimate by. So each test puts in a
rounding unit of 1e-9 and random errors of that size, and compares the result with the estimate.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from leverage.analysis.held_out import dual, penalties, primal, wide_path
from leverage.data.groups import Groups
from leverage.linalg.factors import Triangular, cholesky, triangle
from leverage.linalg.solution import PROBES
from leverage.linalg.stacks import inverted
from tests.leave_out.standard import assert_same, effects
from tests.leave_out.test_routes import threshold
from tests.ridge.problems import around, spectral

UNIT = 1e-9
LABELS = np.arange(24) // 3


def rms(errors, axis=None):
    return np.sqrt(np.mean(np.square(errors), axis=axis))


def changes(route):
    out = np.empty((len(route.groups), *route.model._theta.shape))
    for which, change in route.changes():
        out[which] = change
    return out


def blurred(model, orthogonal, rng):
    """Its solution, with the factor of a Gram matrix, or of rows, that is off by `UNIT`."""
    solution = model._solution
    upper, scale = solution.factor.upper, solution.scale
    noise = UNIT * rng.standard_normal(upper.shape) * scale
    if orthogonal:
        factor = Triangular.of(triangle(upper + noise))
    else:
        noise *= scale[:, None]
        factor = cholesky(upper.T @ upper + np.triu(noise) + np.triu(noise, 1).T)
    return replace(solution, factor=factor, unit=UNIT, orthogonal=orthogonal)


@pytest.mark.parametrize("orthogonal", [False, True])
@pytest.mark.parametrize("condition", [3.0, 100.0])
@pytest.mark.parametrize("lever", [1.0, 6.0])
def test_the_shortcut_for_tall_x(lever, condition, orthogonal, monkeypatch):
    rng = np.random.default_rng(0)
    case = spectral(rng, 24, 4, condition, penalty=1e-9, weights=rng.uniform(0.5, 2, 24))
    case.X[0] *= lever
    model = case.fit()
    make = partial(primal.Primal, model, Groups.of(LABELS, model._rows))
    truth, routes = (
        make(model._solution),
        [make(blurred(model, orthogonal, rng)) for _ in range(20)],
    )
    outputs = [truth._summed(*[r.outputs - truth.outputs] * 2) ** 0.5 for r in routes]
    scale = model._solution.scale[:, None]
    steps = [np.linalg.norm(scale * (changes(r) - changes(truth)), axis=1) for r in routes]
    sizes = np.linalg.norm(scale * model._theta) + np.linalg.norm(scale * changes(truth), axis=1)
    solution = routes[0].solution

    def trusted(in_outputs):
        route = make(solution)
        return not (route.doubtful & ~(route.blurred & in_outputs)).any()

    errors = (rms(outputs, 0) / truth._size()).max(), (rms(steps, 0) / sizes).max()
    for in_outputs, error in ((True, errors[0]), (False, max(errors))):
        estimate = threshold(monkeypatch, "primal", "TOLERANCE", partial(trusted, in_outputs))
        assert 1 <= 10**estimate / error <= 10


@pytest.mark.parametrize("d", range(2, 10))
def test_probes_never_miss_the_weakest_direction(d):
    for seed in range(10):
        solution = spectral(np.random.default_rng(seed), 30, d, 1e3, penalty=0).fit()._solution
        scale, upper = solution.scale, solution.factor.upper
        values, vectors = np.linalg.eigh(upper.T @ upper / np.outer(scale, scale))
        seen = rms((vectors[:, 0] * scale) @ primal._probes(solution)[:, :PROBES]) * values[0]
        assert 0.3 <= seen <= 3


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("labels", [None, LABELS])
@pytest.mark.parametrize("path", [False, True])
def test_the_shortcuts_for_wide_x(path, labels, smooth, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((24, 30))
    case = around(rng, X.cumsum(axis=1) if smooth else X, alpha=0.1, intercept=False)
    model = case.fit()
    groups, solution = Groups.of(labels, model._rows), replace(model._solution, factor=None)

    def result():
        if path:
            return wide_path.wide_squares(solution.problem, groups, np.array([0.1]), False)
        return dual.Dual(model, groups, solution, False)

    def kernel_of(*_):
        kernel = case.X @ case.X.T
        noise = np.triu(rng.standard_normal(kernel.shape))
        if path:  # the decomposition errs in proportion to the largest eigenvalue
            return kernel + UNIT * np.linalg.norm(kernel, 2) / 24**0.5 * (noise + noise.T) / 2
        reach = kernel.diagonal() ** 0.5
        return kernel + UNIT * np.outer(reach, reach) * (noise + np.triu(noise, 1).T)

    module, truth = wide_path if path else dual, result()
    monkeypatch.setattr(module, "rounding", lambda _: UNIT)
    monkeypatch.setattr(wide_path, "SMALL", 0.0)
    with monkeypatch.context() as patch:
        patch.setattr(module, "kernel_of", kernel_of)
        patch.setattr(penalties, "PROMISE", 1.0)
        results = [result() for _ in range(20)]
    if path:
        error = rms(results / truth - 1)
        estimate = threshold(monkeypatch, "penalties", "PROMISE", lambda: result()[0] > 0)
    else:
        outputs = [truth._summed(*[r.outputs - truth.outputs] * 2) ** 0.5 for r in results]
        error = (rms(outputs, 0) / truth._size()).max()
        estimate = threshold(monkeypatch, "dual", "TOLERANCE", lambda: not result().doubtful.any())
    assert 1 <= 10**estimate / error <= (30 if path else 10)


@pytest.mark.parametrize("labels", [None, np.arange(24) // 5])
def test_the_response_of_a_wide_path_is_its_derivative(labels):
    rng = np.random.default_rng(0)
    (p, q), y, root = rng.normal(size=(2, 24)), rng.normal(size=(24, 2)), rng.normal(size=(24, 40))
    groups = Groups.of(labels, lv.ridge(root, y)._rows)
    blocks = groups.codes[:, None] == groups.codes

    def held(t):
        G = root @ root.T + t * (np.outer(p, q) + np.outer(q, p))
        return np.linalg.solve(G * blocks, G @ y)

    pull = np.linalg.solve(root @ root.T * blocks, held(0))
    response = wide_path._response(groups, y, held(0)[:, None], pull[:, None], q[:, None])
    assert 2 * p @ response[:, 0] == pytest.approx(np.square(held(1e-20j)).sum().imag / 1e-20)


@pytest.mark.parametrize("intercept", [False, True])
def test_strong_factors_in_wide_x_take_the_quick_decomposition(intercept):
    rng, alphas = np.random.default_rng(0), np.array([1e-6, 1.0])
    X = rng.normal(size=(24, 2)) @ rng.normal(size=(2, 40)) + 0.003 * rng.normal(size=(24, 40))
    model = lv.ridge(X, rng.normal(size=24), alphas[0], intercept=intercept)
    parts = model._solution.problem, Groups.of(None, model._rows), alphas
    quick, slow = (wide_path.wide_squares(*parts, orthogonal) for orthogonal in (False, True))
    np.testing.assert_allclose(quick, slow, 1e-11, equal_nan=False)


def test_a_doubtful_change_is_refined_only_when_it_is_asked_for(monkeypatch):
    rng = np.random.default_rng(0)
    X, labels = effects(rng, "every level")
    model = lv.ridge(X, rng.normal(size=90))
    truth = lv.leave_out(model, labels)
    assert not truth._route.mended
    monkeypatch.setattr(primal.Primal, "_exposure", lambda *_: 1e9)
    monkeypatch.setattr("leverage.analysis.held_out.choose._affordable", lambda *_: 12)
    out = lv.leave_out(model, labels)
    assert not out._route.known
    assert len(out._route.mended) == 12
    out._route.residual[:] = np.nan  # which is all that the shortcut has
    np.testing.assert_allclose(out.coef_change, truth.coef_change, 0, 1e-12)


def test_sparse_groups_with_their_own_columns_keep_to_the_shortcut():
    rng, labels = np.random.default_rng(0), np.arange(3000) // 30
    codes = labels, rng.integers(60, size=3000), rng.integers(2, size=3000), labels % 3
    X = scipy.sparse.hstack([scipy.sparse.eye_array(a.max() + 1, format="csr")[a] for a in codes])
    y = rng.normal(size=3000)
    out = lv.leave_out(lv.ridge(X, y), labels)
    assert not out._route.known
    assert_same(out, lv.leave_out(lv.ridge(X.toarray(), y), labels), 1e-11)


@pytest.mark.parametrize("orthogonal", [False, True])
@pytest.mark.parametrize("alphas", [(1e-9, 1e-9), (1e-9, 1e-2)])
def test_a_tall_path(alphas, orthogonal, monkeypatch):
    rng = np.random.default_rng(0)
    case = spectral(rng, 24, 4, 30.0, penalty=alphas[0])
    model = case.fit()
    groups = Groups.of(LABELS, model._rows)

    def squares(solution):
        return penalties.Tall(solution, model._rows, np.array(alphas)).squares(groups)[1]

    monkeypatch.setattr(penalties, "PROMISE", 1.0)
    solutions = [blurred(model, orthogonal, rng) for _ in range(20)]
    error = rms(np.array([*map(squares, solutions)]) / squares(model._solution) - 1)
    estimate = threshold(monkeypatch, "penalties", "PROMISE", lambda: squares(solutions[0]) > 0)
    assert 1 <= 10**estimate / error <= 50


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize("path", [False, True])
def test_the_noise_of_a_fit_is_followed_to_the_held_out_outputs(path, kind, monkeypatch):
    rng = np.random.default_rng(0)
    model = spectral(rng, 24, 4, 100.0, penalty=1e-9).fit()
    groups, exact = Groups.of(LABELS, model._rows), model._solution
    noisy = replace(exact, noise=UNIT * np.eye(2)[:, [kind]])

    def result(solution):
        if path:
            return penalties.Tall(solution, model._rows, np.array([model.alpha])).squares(groups)
        return primal.Primal(model, groups, solution)

    drawn = UNIT * rng.standard_normal((20, len(exact.theta), 1))
    move = exact.factor.unwhiten if kind else lambda a: exact.factor.solve(exact.scale[:, None] * a)
    truth, results = (
        result(exact),
        [result(replace(exact, theta=exact.theta + move(a))) for a in drawn],
    )
    if path:
        error = rms(results / truth - 1)
        estimate = threshold(monkeypatch, "penalties", "PROMISE", lambda: result(noisy)[0] > 0)
    else:
        outputs = [truth._summed(*[r.outputs - truth.outputs] * 2) ** 0.5 for r in results]
        error = (rms(outputs, 0) / truth._size()).max()

        def trusted():
            return not ((route := result(noisy)).doubtful & ~route.blurred).any()

        estimate = threshold(monkeypatch, "primal", "TOLERANCE", trusted)
    assert 1 <= 10**estimate / error <= (50 if path else 10)


@pytest.mark.parametrize("shape", [(24, 3), (24, 40)])
def test_one_spoilt_output_makes_a_group_doubtful(shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape), rng.normal(size=(24, 2))
    y[4, 1] = 1e9
    model = lv.ridge(X, y)
    parts = model, Groups.of(LABELS, model._rows), model._solution
    route = dual.Dual(*parts, False) if shape[1] > 24 else primal.Primal(*parts)
    assert route.doubtful[1]


def test_errors_are_judged_against_the_spread_of_targets_far_from_zero():
    X, y = np.random.default_rng(0).normal(size=(2, 24, 2))
    near, far = (lv.leave_out(lv.ridge(X, y + shift), LABELS)._route for shift in (10.0, 1e6))
    np.testing.assert_allclose(far._size(), near._size(), 1e-6)


def test_the_terms_of_sparse_outputs():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(24, 4)) * (rng.random((24, 4)) < 0.5), rng.uniform(1, 9, 24)
    model = lv.ridge(scipy.sparse.csr_array(X), X[:, :2], intercept=False, sample_weight=weights)
    squares = (weights[:, None] * X**2 @ model.coef.T**2).reshape(8, 3, 2).sum(axis=1)
    np.testing.assert_allclose(lv.leave_out(model, LABELS)._route._terms(None), squares**0.5)


def test_the_condition_of_a_block_ignores_the_units_of_its_rows():
    root = np.random.default_rng(0).normal(size=(4, 6))
    root /= np.linalg.norm(root, axis=1, keepdims=True)
    block, units = root @ root.T, np.outer(*[np.logspace(0, 6, 4)] * 2)
    inverse, condition = inverted(np.array([block * units]))
    np.testing.assert_allclose(inverse[0] * units, np.linalg.inv(block), 1e-10)
    assert condition == pytest.approx([np.linalg.cond(block)])
