"""The direct building blocks, each alone: a slower route would hide their faults from a model."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from leverage.linalg import compensated, sparse, stacks
from leverage.linalg.factors import BLOCK, LowRank, Triangular, Woodbury, cholesky, thin, triangle
from leverage.linalg.gram import Gram
from leverage.linalg.kronecker import RANK, kronecker
from leverage.linalg.problem import Frame, Problem
from leverage.linalg.spectrum import Spectrum, squared_norm
from leverage.linalg.subspace import Completed, RowSpace
from tests.ridge.oracles import EPS, THRESHOLD, rational, relative, rounded, weighted
from tests.ridge.problems import matrix

rngs = st.integers(0, 2**32).map(np.random.default_rng)


def close(value, truth, condition=1.0):
    assert np.shape(value) == np.shape(truth)
    assert relative(value, truth) <= THRESHOLD * EPS * condition


def assert_factors(factor, H):
    """Both products are by one matrix W, and WWᵀ inverts H."""
    W, condition = factor.whiten(np.eye(len(H))), np.linalg.cond(H)
    close(factor.unwhiten(np.eye(W.shape[1])), W, condition)
    close(W @ W.T, np.linalg.inv(H), condition)
    close(factor.solve(H), np.eye(len(H)), condition)


@pytest.mark.parametrize("p", [1, 5, BLOCK, BLOCK + 1, 2 * BLOCK + 7])
def test_every_factor_inverts_its_matrix(p):
    rng = np.random.default_rng(p)
    A, shift = rng.normal(size=(p + 9, p)), rng.uniform(0.5, 2, p)
    gram, H = Gram(A.T @ A, np.ones(p), EPS), A.T @ A + np.diag(shift)
    assert_factors(factor := cholesky(gram.stored, shift), H)
    assert_factors(Triangular.of(triangle(A.copy())), A.T @ A)
    assert_factors(LowRank(Spectrum.of(A[:3]), 0.3), A[:3].T @ A[:3] + 0.3 * np.eye(p))
    for rows in np.split(A[:6], [1, 4]):
        targets, H = rng.normal(size=(len(rows), 2)), H - rows.T @ rows
        (factor, steps), gram = Woodbury.remove(factor, rows, targets), gram.without(rows)
        assert_factors(factor, H)
        close(steps, np.linalg.solve(H, rows.T @ targets), np.linalg.cond(H))
        close(gram.dense() + np.diag(shift), H)
        close(gram.times(np.eye(p)), gram.dense())
    with pytest.raises(np.linalg.LinAlgError):
        cholesky(H, -1.01 * np.linalg.eigvalsh(H)[0])
    with pytest.raises(np.linalg.LinAlgError):
        Triangular.of(np.diag(np.arange(p * 1.0)))


def test_cholesky_is_backward_stable_across_blocks():
    A = matrix(np.random.default_rng(0), 2 * BLOCK, 2 * BLOCK, condition=1e6)
    A[:, :BLOCK] = matrix(np.random.default_rng(1), 2 * BLOCK, BLOCK, condition=1e6)
    upper = cholesky(A.T @ A, 1e-13).upper
    close(upper.T @ upper, A.T @ A + 1e-13 * np.eye(len(A)))


@given(rngs, st.integers(1, 7), st.integers(1, 7), st.booleans())
def test_a_spectrum_is_that_of_its_matrix(rng, m, p, signed):
    A, signs = matrix(rng, m, p, 10), rng.uniform(-1, 1, m) if signed else None
    F = A.T @ A if signs is None else (A.T * signs) @ A
    spectrum, top = Spectrum.of(A, signs), np.linalg.eigvalsh(F)[-1]
    close((spectrum.basis * spectrum.values) @ spectrum.basis.T, F)
    assert (np.diff(spectrum.values) <= 0).all()
    assert abs(1 / spectrum.limit - max(top, 0)) <= THRESHOLD * EPS
    rhos, (constant, slope) = np.array([0, 0.2, 0.7]), rng.normal(size=(2, p, 2))
    truth = [np.linalg.solve(np.eye(p) - rho * F, constant + rho * slope) for rho in rhos]
    close(spectrum.resolve(rhos, constant, slope), np.stack(truth, axis=1), 100)
    close(squared_norm(A), 1.0)
    close(thin(A).T @ thin(A), A.T @ A)
    assert len(thin(A)) == min(m, p)


@given(rngs, st.sampled_from([1, 2, 5]), st.sampled_from([1, 3, 6]))
def test_stacks_equal_a_loop(rng, m, count):
    tops = np.array([1e-3, 0.2, 0.6, 0.99, 1.0])
    Z = np.array([top**0.5 * matrix(rng, m, 6, 5) for top in tops])
    hat, right, diagonals = stacks.outer(Z), rng.normal(size=(5, m, 2)), rng.random((6, count))
    close(hat, np.array([z @ z.T for z in Z]))
    close(stacks.scatter(right), np.array([v.T @ v for v in np.moveaxis(right, 2, 0)]))
    inflated, slack = stacks.inflate(hat, right)
    close(inflated[:4], np.linalg.solve(np.eye(m) - hat[:4], right[:4]), 100)
    assert np.isfinite(inflated).all()
    assert (slack <= 1 - tops + THRESHOLD * EPS).all()
    assert (slack[:2] >= 1 - m**0.5 * tops[:2] - THRESHOLD * EPS).all()
    close(slack[2:], 1 - tops[2:])
    out = np.full((count, 5, m, m), np.nan)
    for some, block in stacks.outers(Z, diagonals):
        out[some] = block
    close(out, np.einsum("kir,ra,kjr->akij", Z, diagonals, Z))
    units, size = 2.0 ** rng.integers(-30, 30, (m, 1)), np.linalg.norm(Z, axis=2, keepdims=True)
    inverse, condition = stacks.inverted(units * hat * units.T)
    close(units * inverse * units.T, np.linalg.inv(hat), 100)
    close(condition, np.linalg.cond(Z / size) ** 2, 100)


@pytest.mark.parametrize("shape", [(500, 1), (1, 500)])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_long_sum_of_like_terms_stays_on_the_grid(shape, form):
    rng = np.random.default_rng(0)
    A, x, y = (rng.uniform(0.9, 1, size) for size in (shape, (shape[1], 1), (shape[0], 1)))
    sliced = compensated.Sliced(form(A))
    for terms, left, right in ((sliced.times(x), A, x), (sliced.transposed_times(y), A.T, y)):
        high, low = map(rational, compensated.total(terms))
        error = rounded(high + low - rational(left) * rational(right))
        assert (np.abs(error) <= compensated.GAIN * EPS * (left @ right)).all()


@given(rngs, st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_sliced_products_have_their_extra_bits(rng, k, d, compressed):
    units = 2.0 ** rng.integers(-40, 40, d)
    A = rng.normal(size=(k, d)) * units * (rng.random((k, d)) < 0.7)
    A = -np.abs(A) if k % 2 else A
    low, form = A * EPS * rng.random(A.shape), scipy.sparse.csr_array if compressed else np.array
    sliced, whole = compensated.Sliced(form(A), form(low)), rational(A) + rational(low)
    x, y = rng.normal(size=(d, 2)) / units[:, None], rng.normal(size=(k, 2)) * [1, 1e9]
    for terms, exact, size in (
        (sliced.times(x), whole * rational(x), np.abs(A).max(axis=0) @ np.abs(x)),
        (
            sliced.transposed_times(y),
            whole.transpose() * rational(y),
            np.outer(np.abs(A).max(axis=0), np.abs(y).sum(axis=0)),
        ),
    ):
        high, rest = map(rational, compensated.total(terms))
        assert (np.abs(rounded(high + rest - exact)) <= compensated.GAIN * EPS * size).all()


@pytest.mark.parametrize("d", [5, 300])
def test_a_sparse_gram_matrix_from_light_and_heavy_rows(d, monkeypatch):
    monkeypatch.setattr(sparse, "TERMS", 7)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, d)) * (rng.random((40, d)) < rng.choice([0.02, 0.5], (40, 1)))
    sparse.add_gram(out := np.eye(d), scipy.sparse.csr_array(X))
    close(out, np.eye(d) + X.T @ X)


@pytest.fixture(params=itertools.product([np.array, scipy.sparse.csr_array], [0, 1], [False, True]))
def passes(request, small_blocks):
    """A nearly exact fit, with its design and targets in the frame, unrounded, and its weights."""
    (form, lead, weights), rng = request.param, np.random.default_rng(0)
    X = rng.normal(size=(43, 3)) + np.array([0, 2, -2])
    y = X @ rng.normal(size=(3, 2)) + 5 * lead + 1e-9 * rng.normal(size=(43, 2))
    w = rng.choice([0.25, 1.0, 4.0], 43) if weights else np.ones(43)
    rows = lv.ridge(form(X), y, sample_weight=w if weights else None)._rows
    A, y, frame = rational(np.c_[np.ones((43, lead)), X]), rational(y), Frame(0)
    if lead:
        frame = Frame(1, np.array([0, 2.1, -0.3]), np.array([4.9, 5.1]))
        A -= rational(np.tile(np.r_[0, frame.x_shift], (43, 1)))
        y -= rational(np.tile(frame.y_shift, (43, 1)))
    return Problem(rows, 0.5, frame), A, y, w


def test_passes_over_blocks_equal_their_formulas(passes):
    (problem, A, y, w), rng = passes, np.random.default_rng(1)
    A, y, theta = rounded(A), rounded(y), rng.normal(size=(problem.size, 2))
    images, r = A @ theta, y - A @ theta
    close(problem.outputs(theta), images)
    close(problem.squares(theta), (images**2).sum(axis=0))
    close(problem.squares(theta, weighted=True, pairs=True), images.T * w @ images)
    close(problem.moments(weighted=False)[0], A.T @ A)
    descent = A.T * w @ r - np.r_[0 * theta[:-3], 0.5 * theta[-3:]]
    sizes = np.sqrt(w @ r**2)
    for value, truth in zip(
        (*problem.moments(theta), *problem.descent(theta), *problem.precise_descent(theta)),
        (A.T * w @ A, A.T * w @ r, sizes, descent, sizes, descent, sizes),
        strict=True,
    ):
        close(value, truth)
    both, other = np.c_[A, y], rng.random(43)
    for upper, mass in ((problem.triangle(), w), (problem.triangle(other), other)):
        close(upper.T @ upper, both.T * mass @ both)


def test_long_sums_have_the_rounding_that_they_report(passes):
    """At θ = 0 the residuals are exact and only their sums round."""
    problem, A, y, w = passes
    theta = np.zeros((problem.size, 2))
    pulled = rational(w[:, None] * rounded(y))
    truth = rounded(A.transpose() * pulled)
    descent, residual, lost = problem.long_descent(theta)
    close(residual, np.sqrt(w @ rounded(y) ** 2))
    assert (np.abs(descent - truth) <= 2 * EPS * (lost + np.abs(truth))).all()


@pytest.mark.parametrize("least", [1.0, 1e-12, 0.0])
def test_a_light_row_hides_no_rounding_of_sums_that_cancel(least):
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=(40, 3)), rng.normal(size=(40, 2)), rng.uniform(1, 3, 40)
    w[0], options = least, {"alpha": 0.0, "intercept": False, "sample_weight": w}
    y -= X @ lv.ridge(X, y, **options).coef.T
    descent, _, lost = lv.ridge(X, y, **options)._solution.problem.long_descent(np.zeros((3, 2)))
    truth = rounded(rational(X.T) * rational(w[:, None] * y))
    assert (np.abs(descent - truth) <= 2 * EPS * (lost + np.abs(truth))).all()


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_long_sums_keep_what_cancels(form):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4)) * [1e-9, 1, 1e9, 0]
    r = rng.normal(size=(300, 2)) * [1e-5, 1e5]
    r -= (basis := np.linalg.qr(x[:, :3])[0]) @ (basis.T @ r)
    exact, small, squares = compensated.long_sums(form(x), r)
    lost = EPS * np.outer(np.sqrt(squares), np.linalg.norm(r, axis=0))
    assert (np.abs(exact + small - rounded(rational(x.T) * rational(r))) <= lost).all()
    assert (squares <= 1e-11 * (x**2).sum(axis=0)).all()


def test_precise_passes_show_what_is_left_at_the_minimum(passes):
    problem, A, y, w = passes
    problem, left = replace(problem, alpha=2.0**-30), weighted(w, A).transpose()
    H = left * A + rational(np.diag(problem.penalty))
    best = H.solve(left * y)
    theta = rounded(best)
    tail = rounded(best - rational(theta)) / 2
    at = rational(theta) + rational(tail)
    assert relative(problem.precise_descent(theta, tail)[0], rounded(left * y - H * at)) < 1e-6
    dual = rounded(weighted(w, y - A * best)) / problem.alpha
    apart, residual = problem.precise_dual(theta, dual, tail)
    truth = A.transpose() * rational(dual) - rational(np.diag(problem.penalty > 0)) * at
    assert relative(apart, rounded(truth)) < 1e-6
    close(residual, rounded(y - A * at))


@given(rngs, st.integers(1, 4), st.integers(0, 1))
def test_a_row_space_in_any_units(rng, rank, lead):
    units = 2.0 ** rng.integers(-4, 4, 5)
    span = np.c_[np.eye(rank), rng.integers(-3, 4, (rank, 5 - rank))][:, rng.permutation(5)] * units
    X, y = rng.normal(size=(12, rank)) @ span + lead * units, rng.normal(size=12)
    solution = lv.ridge(X, y, 0.0, intercept=bool(lead), solver="svd")._solution
    space, design, null = (
        solution.space,
        solution.problem.frame.design,
        scipy.linalg.null_space(span),
    )
    assert isinstance(space, RowSpace)
    close(space.reject(np.eye(5)), null @ null.T, 1e3)
    inside = rng.normal(size=(3, rank)) @ span + lead * units
    assert not space.excludes(design(inside))
    assert space.excludes(design(np.r_[inside, inside[:1] + 1e-7 * null[:, 0]]))
    problem = replace(solution.problem, alpha=0.7)
    inner = cholesky(
        space.reduce(design(X)).T @ space.reduce(design(X)), problem.penalty[: lead + rank]
    )
    whole = Completed(space, replace(solution.factor, inner=inner), 0.7)
    assert_factors(whole, design(X).T @ design(X) + np.diag(problem.penalty))


@pytest.mark.parametrize("sizes", [(3, 4), (RANK + 5, 3), (RANK + 2, RANK + 4)])
def test_kronecker_is_diagonal_over_its_axes_with_the_mean_curvature_elsewhere(sizes):
    """The rows lie along the coordinates, so those are the axes, and the answer is a division."""
    rng = np.random.default_rng(0)
    lengths = [np.r_[rng.uniform(1, 2, RANK), np.full(9, 0.01)][:size] for size in sizes]
    i, j = np.indices(sizes).reshape(2, -1)
    left, right = np.diag(lengths[0])[i], np.diag(lengths[1])[j]
    G = rng.normal(size=sizes)
    truth = G / (np.outer(*lengths) ** 2 + 1e-4)
    assert relative(kronecker(left, right, 1e-4)(G), truth) < 1e-5
