"""Scores against the inverse of the whole d × d Fisher matrix."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from leverage.adapters.language.scores import Scores, leverages
from tests.language import cases
from tests.language.cases import assert_close

FORGET, RETAIN = cases.pairs(4), cases.pairs(9, seed=1)


def dense_leverages(G, m, damping):
    H = G[m:].T @ G[m:] / len(G) + damping * np.eye(G.shape[1])
    return G @ np.linalg.solve(H, G[:m].T)


@pytest.mark.parametrize("damping", [None, 1e-3])
def test_scores_are_those_of_the_dense_fisher(damping):
    module = cases.lora("gpt2")
    scores = lv.from_language_model(module, cases.tokenizer()).scores(
        FORGET, RETAIN, damping=damping
    )
    loss, G = cases.dense(module, FORGET + RETAIN)
    with module.disable_adapter():
        before = np.array([cases.loss(module, pair).item() for pair in FORGET + RETAIN])
    assert (before > loss).any()
    assert (before < loss).any()
    damping = damping or np.linalg.eigvalsh(G.T @ G / 13)[-13:].mean()
    K, learned = dense_leverages(G, 4, damping), np.maximum(before - loss, 0)
    assert scores.damping == pytest.approx(damping)
    assert_close(scores.K, K, 1e-9)
    assert_close(scores.forget, learned[:4] * np.diag(K) ** 0.5, 1e-9)
    assert_close(scores.retain, learned[4:] * (K[4:] ** 2).sum(1) ** 0.25, 1e-9)
    assert_close(scores.loss, loss, 1e-12)
    assert_close(scores.gradient_norm, np.linalg.norm(G, axis=1), 1e-12)


def test_influence_is_the_rise_of_each_loss_along_the_newton_step():
    module = cases.lora("gpt2")
    model = lv.from_language_model(module, cases.tokenizer())
    scores, G = model.scores(FORGET, RETAIN), cases.dense(module, FORGET + RETAIN)[1]
    H = G[4:].T @ G[4:] / 13 + scores.damping * np.eye(model.d)
    step, state = 1e-7 * np.linalg.solve(H, G[:4].sum(0) / 13), model.state_dict()
    for weight in state.values():
        weight += weight.new_tensor(step[: weight.numel()]).view_as(weight)
        step = step[weight.numel() :]
    rise = model.with_state(state).loss(FORGET + RETAIN) - scores.loss
    assert_close(scores.influence, rise / 1e-7)


@given(
    m=st.integers(1, 3),
    kept=st.integers(1, 8),
    d=st.integers(1, 12),
    spread=st.floats(0, 4),
    scale=st.floats(-30, 30),
    repeat=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_every_row_of_leverages_keeps_its_digits(m, kept, d, spread, scale, repeat, seed):
    rng, n = np.random.default_rng(seed), m + kept
    G = rng.normal(size=(n, d)) * 10 ** (scale + rng.uniform(-spread, spread, (n, 1)))
    if repeat:
        G[-1] = G[0]
    scores = Scores.of(G @ G.T, m, np.zeros(n), np.ones(n))
    with mpmath.workdps(50):
        rows = mpmath.matrix(G.tolist())
        H = rows[m:, :].T * rows[m:, :] / n + scores.damping * mpmath.eye(d)
        K = np.array((rows * H**-1 * rows.T).tolist(), dtype=float)
    size = np.sqrt(np.outer(np.diag(K), np.diag(K)[:m]))
    # The default damping keeps the condition number under n + 1.
    assert (np.abs(scores.K - K[:, :m]) / size).max() < 30 * (n + 1) * np.finfo(float).eps


def test_a_zero_gradient_has_zero_leverage():
    G = np.array([[1.0, 2.0], [0.0, 0.0], [3.0, 1.0], [0.0, 0.0]])
    assert_close(leverages(G @ G.T, 2, 0.5), dense_leverages(G, 2, 0.5), 1e-14)
    with pytest.raises(ValueError, match="nothing can be ranked"):
        Scores.of(np.zeros((2, 2)), 1, np.ones(2), np.ones(2))


def test_a_damping_lost_in_rounding_is_refused():
    with pytest.raises(lv.PrecisionError, match="damping=1e-20 is lost"):
        leverages(np.eye(3), 1, 1e-20)


def test_the_table_ranks_each_set_and_says_that_it_is_approximate():
    scores = lv.from_language_model(cases.lora(), cases.tokenizer()).scores(FORGET, RETAIN)
    assert "approximate" in repr(scores)
    for rows, frame in scores.to_frame().groupby("rows"):
        assert frame["score"].is_monotonic_decreasing
        np.testing.assert_array_equal(frame["score"], getattr(scores, rows)[frame["position"]])


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": True}, {"use_dora": True}, {"bias": "all"}]
    + [{"init_lora_weights": start} for start in ("pissa", "olora")],
    ids=str,
)
def test_the_pretrained_model_is_asked_for_unless_dropping_lora_gives_it(options):
    words = cases.tokenizer()
    model = lv.from_language_model(cases.lora("gpt2", **options), words)
    with pytest.raises(ValueError, match="Pass pretrained="):
        model.scores(FORGET, RETAIN)
    before = lv.from_language_model(cases.base("gpt2").double().requires_grad_(False), words)
    tuned = model.fine_tune(FORGET, epochs=2, lr=0.01)
    learned = tuned.scores(FORGET, RETAIN, pretrained=before).learned[:4]
    assert_close(learned, np.maximum(before.loss(FORGET) - tuned.loss(FORGET), 0), 1e-9)
