"""Projected and Newton on ridge."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import leverage as lv
from tests.methods.problems import case, cases


@given(cases(), st.floats(0, 0.99), st.floats(0, 0.9))
def test_statement_22_projection(c, energy, share):
    values, vectors = np.linalg.eigh(c.gram(c.r))
    held = np.append(0, np.cumsum(values[::-1])) / values.sum()
    Z = vectors[:, : len(values) - np.argmax(held >= energy)]
    if not Z.size:
        gap = c.split.gap(lv.Projected(1e6, energy))
        c.assert_close(
            c.theta(gap.model),
            c.original,
            size=np.abs(c.retrained - c.original).max() + np.abs(c.original).max(),
        )
        return
    limit = 1 / scipy.linalg.eigvalsh(Z.T @ c.gram(c.f) @ Z, Z.T @ c.H @ Z)[-1]
    rho = share * limit
    force = Z.T @ c.A[c.f].T * c.w[c.f] @ c.residual(c.original)
    step = (1 + rho) * Z @ np.linalg.solve(Z.T @ (c.H - rho * c.gram(c.f)) @ Z, force)
    cut = np.append(values, np.inf)[Z.shape[1] - 1 :][:2]
    gain = (1 + values[-1] / (cut[1] - cut[0])) * limit / c.split.rho_max / (1 - share)

    gap = c.split.gap(lv.Projected(rho, energy))
    c.assert_close(gap.rho_max, limit, gain)
    c.assert_close(c.theta(gap.model), c.original + step, gain, np.abs([c.retrained, step]).max())
    assert gap.exact
    assert gap.bound_forget is None
    with pytest.raises(lv.UnstableError):
        c.split.gap(lv.Projected(1.001 * limit, energy))


def test_the_projected_gap_stays_as_rho_vanishes():
    split = case(0).split
    assert split.sweep([0.0]).rms_retain[0] == 0
    assert split.sweep([0.0], lv.Projected()).rms_retain[0] > 0.01


@given(cases(), st.booleans())
def test_statement_23_newton_is_retraining_for_ridge(c, retain_free):
    if retain_free:
        rows, root = np.sqrt(c.w[c.f, None]) * c.A[c.f], np.sqrt(c.w[c.f, None])
        spread = np.linalg.solve(c.H + c.gram(c.f), rows.T)
        step = spread @ np.linalg.solve(np.eye(c.m) - rows @ spread, root * c.residual(c.original))
    else:
        step = -np.linalg.solve(c.H, c.gradient(c.original, 0, np.ones(c.m)))
    gap = c.split.gap(lv.Newton(retain_free))
    size = np.abs([c.original, step]).max()
    c.assert_close(c.theta(gap.model), c.original + step, 1 + 1 / c.split.rho_max, size)
    assert gap.rms_forget == gap.rms_retain == 0


def test_the_most_affected_rows_are_named_by_id():
    gap = case(0, c=2).split.gap(lv.GradDiff(0.2))
    sizes = np.sqrt(np.square(gap.retain).mean(axis=1))
    top = gap.most_affected(3)
    assert top.ids.tolist() == (5 + np.argsort(-sizes)[:3]).tolist()
    assert top.to_frame()["gap"].tolist() == sorted(sizes)[:-4:-1]
