"""Krylov solves, secant steps and continuation, against dense algebra and closed forms."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from leverage.linalg import krylov
from leverage.linalg.continuation import Expansion, follow
from leverage.linalg.secant import MEMORY, Secants, flatten
from tests.ridge.oracles import relative
from tests.ridge.problems import matrix

rngs = st.integers(0, 2**32).map(np.random.default_rng)


def pencil(rng, size=12, rank=4):
    """H with a condition number of 100, a semidefinite F, and their limit."""
    A, B = matrix(rng, size, size, 10), matrix(rng, rank, size, 3)
    scale = 10 ** rng.uniform(-6, 6, 2)
    H, F = scale[0] * A.T @ A, scale[1] * B.T @ B
    return H, F, 1 / scipy.linalg.eigh(F, H, eigvals_only=True)[-1]


@given(rngs, st.booleans())
def test_solves_below_the_limit_report_their_true_residuals(rng, preconditioned):
    H, F, limit = pencil(rng)
    start, constant, slope = rng.normal(size=(3, 12))
    slope, precondition = slope / limit, (lambda v: v / H.diagonal()) if preconditioned else None
    top = krylov.top(F.dot, H.dot, start, precondition)
    assert -1e-12 <= 1 - top.value * limit <= 1e-3
    rest = F @ top.vector - top.value * H @ top.vector
    assert top.residual == pytest.approx(
        relative(rest + F @ top.vector, F @ top.vector), 0.01, 1e-9
    )
    rhos = limit * np.array([0, 0.1, 0.5, 0.999, 1, 2])
    steps, left, found = krylov.below_limit(H.dot, F.dot, rhos, constant, slope, precondition, top)
    assert found / limit == pytest.approx(1 - krylov.MARGIN, abs=1e-8)
    for rho, step, reported in zip(rhos[:4], steps, left, strict=True):
        residual = relative((H - rho * F) @ step, constant + rho * slope)
        assert reported == pytest.approx(residual, 0.01, 1e-11)
        assert residual <= 4 * krylov.TOLERANCE


@given(rngs, st.integers(1, 12), st.integers(2, 8))
def test_the_top_is_found_from_a_start_with_a_small_residual(rng, size, digits):
    """Along a stiff direction the quotient is low, and so is the residual for vᵀHv = 1."""
    stiff = np.geomspace(1, 10.0**digits, size)
    F, H = (B := rng.normal(size=(size, size))).T @ B, np.diag(stiff)
    top = krylov.top(F.dot, H.dot, F @ rng.normal(size=size), lambda v: v / stiff)
    assert top.value == pytest.approx(scipy.linalg.eigh(F, H, eigvals_only=True)[-1], 1e-3)
    assert top.vector @ H @ top.vector == pytest.approx(1)


def test_a_residual_in_a_small_feature_is_not_hidden_by_a_large_one():
    right, residual, units = np.array([3e8, 4.0]), np.array([0.0, 2.0]), np.array([1e16, 1.0])
    assert krylov.relative(residual, right, None) == pytest.approx(2 / 3e8)
    assert krylov.relative(residual, right, lambda v: v / units) == pytest.approx(2 / 5 / 10)


def test_a_failure_raises_and_shows_its_direction(monkeypatch):
    rng = np.random.default_rng(0)
    (H, F, limit), (start, right) = pencil(rng), rng.normal(size=(2, 12))
    past, best = H - 2 * limit * F, scipy.linalg.eigh(F, H)[1][:, -1]
    for attempt in (
        lambda: krylov.solve(past.dot, right),
        lambda: krylov.top(F.dot, past.dot, start),
        lambda: krylov.resolve(H.dot, F.dot, np.array([2 * limit]), right, right, known=best),
    ):
        with pytest.raises(krylov.NegativeCurvatureError) as caught:
            attempt()
        assert caught.value.direction @ past @ caught.value.direction < 0
    with pytest.raises(krylov.NoConvergenceError, match="not finite"):
        krylov.solve(lambda v: v * np.nan, right)
    assert krylov.top(np.zeros_like, H.dot, start)[:2] == (0, 0)
    monkeypatch.setattr(krylov, "ITERATIONS", 1000)
    with pytest.raises(krylov.NoConvergenceError, match="stalled"):
        krylov.top(F.dot, H.dot, start, tolerance=1e-30)


@given(rngs, st.sampled_from([0, 1, 3, MEMORY + 3]), st.booleans())
def test_secant_steps_are_those_of_the_bfgs_formula(rng, count, rescale):
    start, gradient, pairs = np.diag(rng.uniform(0.5, 2, 6)), rng.normal(size=(3, 2)), []
    secants = Secants(lambda g: (start @ g.ravel()).reshape(3, 2), 6, rescale)
    for s in rng.normal(size=(count, 6)):
        pairs.append((s, y := s * rng.uniform(0.5, 2, 6)))
        secants.learn(s.reshape(3, 2), y.reshape(3, 2))
        for downhill in (-y, 0 * y):  # such a pair would spoil positive definiteness
            secants.learn(s.reshape(3, 2), downhill.reshape(3, 2))
    inverse = start * (s @ y / (y @ start @ y) if rescale and count else 1)
    for s, y in pairs[-MEMORY:]:
        turn = np.eye(6) - np.outer(s, y) / (s @ y)
        inverse = turn @ inverse @ turn.T + np.outer(s, s) / (s @ y)
    assert relative(secants.step(gradient), -inverse @ gradient.ravel()) < 1e-10


@given(st.floats(-60, 6), st.sampled_from([0.2, 1, 3]))
def test_a_line_search_stops_just_before_the_minimum(digits, power):
    best, tried = 10**digits, []

    def slope(t):
        tried.append(t)
        return (t / best) ** power - 1

    assert -0.1 <= slope(flatten(slope, 0.1)) <= 0
    assert len(tried) <= 30
    assert best * (1 - 1e-15) <= flatten(lambda t: 1 if t > best else -1, 0.1) <= best


@given(st.floats(-4, 4), st.floats(-4, 4))
def test_continuation_ends_at_the_fold_and_not_on_the_branch_beyond(length, force):
    """The gradient is sin x − rho, with folds at rho = 1 and further minima every 2π."""
    length, force = 10**length, 10**force

    def expand(x, rho):
        def solve(v):
            if not np.cos(x[0] / length) > 0:
                raise np.linalg.LinAlgError
            return v * length / np.cos(x / length)

        return Expansion(np.sin(x / length) - rho * force, np.array([force]), solve)

    shares = np.array([0, 0.3, 0.99, 1.01, 7])
    points, end = follow(expand, np.array([0.3 * length]), shares / force, 1e-6, 1e-14 * length)
    np.testing.assert_allclose(np.ravel(points) / length, np.arcsin(shares[:3]), 0, 1e-10)
    assert end * force == pytest.approx(1, abs=1e-5)
    assert follow(expand, np.zeros(1), shares[:3] / force, 1e-6)[1] is None


@pytest.mark.parametrize("stiffness", [1e2, 1e4, 1e6])
def test_stiff_directions_do_not_hide_the_top_eigenvalue(stiffness):
    """Rows that share a few strong factors, which no diagonal preconditioner evens out."""
    rng = np.random.default_rng(0)
    A = rng.normal(size=(12, 40)) + stiffness * rng.normal(size=(12, 2)) @ rng.normal(size=(2, 40))
    G, R = A[:2], A[2:]
    upper = np.linalg.qr(np.vstack([R, np.eye(40)]), "r")
    truth = np.linalg.norm(np.linalg.solve(upper.T, G.T), 2) ** 2
    top = krylov.top(lambda v: G @ v @ G, lambda v: R @ v @ R + v, G.sum(axis=0), least=1.0)
    assert top.value == pytest.approx(truth, rel=1e-4)
