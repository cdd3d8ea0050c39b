"""The diagnostics, against R's values and against their definitions on exact refits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import leverage as lv
from tests.ridge.problems import TWISTS, around

NAMES = ("hat", "studentized", "cooks_distance", "dffits", "dfbetas", "covratio")
AGREEMENT = 1e-9


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "target"), [("savings", "sr"), ("stackloss", "stack.loss")])
def test_equal_to_r(data, name, target, weighted):
    """Rows divided by √w and given the weight w are the same fit, so R's values hold for them."""
    frame, r = (pd.read_csv(data / "r" / f"{name}_{part}.csv") for part in ("input", "R"))
    X, y = frame.drop(columns=target), frame[target]
    if weighted:
        w = np.random.default_rng(0).uniform(0.1, 9, len(y))
        design = np.insert(X.to_numpy(), 0, 1, axis=1) / np.sqrt(w)[:, None]
        out = lv.leave_out(lv.ridge(design, y / np.sqrt(w), 0, intercept=False, sample_weight=w))
        change = out.coef_change
    else:
        out = lv.leave_out(lv.ridge(X, y, 0))
        change = np.column_stack([out.intercept_change, out.coef_change])
    values = (r.hat, r.rstudent, r.cooks, r.dffits, r.filter(like="dfbetas_"), r.covratio)
    for statistic, value in zip(NAMES, values, strict=True):
        assert_allclose(getattr(out, statistic), value, rtol=AGREEMENT)
    assert_allclose(change, r.filter(like="dfbeta_"), rtol=AGREEMENT)


class Summary:
    """An exact fit of some rows, with its hat values and s² as the manual defines them."""

    def __init__(self, case, rows):
        X, y, w = case.part(rows)
        self.w, self.fit = np.ones(len(X)) if w is None else w, case.exact(rows)
        self.hat = self.w * self.fit.leverage(X, X).diagonal()
        self.residual = self.fit.residual(X, y)
        total = self.w @ self.residual**2 + case.alpha * (self.fit.coef**2).sum(axis=0)
        self.variance = total / (np.count_nonzero(self.w) - self.hat.sum())
        self.theta = np.vstack([self.fit.intercept, self.fit.coef])


def cooks_distance(case, full, rest):
    moved = full.residual - rest.fit.residual(case.X, case.y)
    distance = full.w @ moved**2 + case.alpha * ((full.theta - rest.theta)[1:] ** 2).sum(axis=0)
    return distance / (full.hat.sum() * full.variance)


def defined(case, row):
    """The statistics of one row, from a real refit."""
    full, rest = Summary(case, slice(None)), Summary(case, np.arange(len(case.X)) != row)
    x, w, s = case.X[[row]], full.w[row], np.sqrt(rest.variance)
    slack = 1 / (1 + w * rest.fit.leverage(x, x).item())
    held = rest.fit.residual(x, case.y[[row]])[0]
    d = x.shape[1]
    # A coefficient is the output at a unit vector minus that at the origin, which a far one drowns.
    far = 2.0**90 * np.eye(d)
    variances = [full.fit.leverage(0 * x, 0 * x).item(), *full.fit.leverage(far, far).diagonal()]
    errors = np.sqrt(variances) / np.append(1, far.diagonal())
    lead = int(not case.intercept)
    return {
        "hat": full.hat[row],
        "studentized": -np.sqrt(w) * full.residual[row] / (s * np.sqrt(slack)),
        "cooks_distance": cooks_distance(case, full, rest),
        "dffits": np.sqrt(w) * (full.residual[row] - held) / (s * np.sqrt(full.hat[row])),
        "dfbetas": ((full.theta - rest.theta)[lead:] / errors[lead:, None] / s).T,
        "covratio": (rest.variance / full.variance) ** full.hat.sum() / slack,
    }


def check(case, row):
    out = lv.leave_out(case.fit())
    for name, value in defined(case, row).items():
        size = np.abs(value).max()
        assert_allclose(getattr(out, name)[row], value, 0, AGREEMENT * size, err_msg=name)


@st.composite
def ordinary(draw):
    rng, wide = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.booleans())
    n, d = (draw(st.integers(5, 9)), 20) if wide else (draw(st.integers(12, 30)), 4)
    return around(
        rng,
        rng.normal(draw(st.sampled_from([0, 3])), 1, (n, d)),
        outputs=draw(st.integers(1, 2)),
        alpha=draw(st.sampled_from([0.01, 1.0, 30.0] + [0.0] * (not wide))),
        intercept=draw(st.booleans()),
        weights=rng.uniform(0.2, 5, n) if draw(st.booleans()) else None,
    )


@given(ordinary())
def test_definitions_under_a_penalty_and_weights(case):
    check(case, case.rows[0])


@pytest.mark.parametrize("alpha", [1e-9, 1.0])
@pytest.mark.parametrize("twist", ["huge row", "placeholder", "huge target", "category"])
def test_definitions_at_an_outlier(twist, alpha):
    rng = np.random.default_rng(0)
    case = TWISTS[twist](rng, around(rng, rng.standard_normal((30, 3)), m=1, alpha=alpha))
    check(case, case.rows[0])


@given(ordinary())
def test_cooks_distance_and_jackknife_of_groups(case):
    labels = np.arange(len(case.X)) % 3
    out, full = lv.leave_out(case.fit(), labels), Summary(case, slice(None))
    rests = [Summary(case, labels != label) for label in range(3)]
    assert_allclose(out.hat, np.bincount(labels, full.hat), AGREEMENT)
    assert_allclose(out.cooks_distance, [cooks_distance(case, full, r) for r in rests], AGREEMENT)
    changes = np.array([full.theta - rest.theta for rest in rests])[:, int(not case.intercept) :]
    covariance = 2 / 3 * np.einsum("gic,gjc->cij", changes, changes)
    assert_allclose(out.jackknife_covariance, covariance, 0, AGREEMENT * covariance.max())


def test_a_row_without_weight_changes_nothing():
    rng = np.random.default_rng(0)
    case = around(rng, rng.standard_normal((20, 3)), alpha=0.0, weights=rng.uniform(1, 2, 20))
    case.weights[0] = 0.0
    model = case.fit()
    out, without = lv.leave_out(model), lv.leave_out(model.forget([0]))
    for name in NAMES:
        assert_allclose(getattr(out, name)[1:], getattr(without, name), AGREEMENT)
        assert_allclose(getattr(out, name)[0], name == "covratio", AGREEMENT)
    assert_allclose(out.jackknife_covariance, without.jackknife_covariance, AGREEMENT)
    assert_allclose(out.outputs[0], model.outputs(case.X)[0], AGREEMENT)


def undefined(out):
    """The rows at which each statistic is NaN."""
    flags = {name: np.isnan(getattr(out, name)).reshape(len(out.ids), -1) for name in NAMES}
    return {name: set(np.flatnonzero(a.any(axis=1))) for name, a in flags.items() if a.any()}


def test_leverage_one_is_undefined_for_that_row_or_group_alone():
    rng = np.random.default_rng(0)
    case = TWISTS["category"](rng, around(rng, rng.standard_normal((20, 3)), m=1, alpha=0.0))
    (row,), out = case.rows, lv.leave_out(case.fit())
    assert undefined(out) == {name: {row} for name in NAMES[1:]}
    assert out.hat[row] == 1
    assert np.isfinite(out.outputs).all()
    grouped = lv.leave_out(case.fit(), np.arange(20) // 4)
    assert np.flatnonzero(np.isnan(grouped.cooks_distance)).tolist() == [row // 4]
    assert not undefined(lv.leave_out(replace(case, alpha=1e-9).fit()))


@pytest.mark.parametrize(("n", "d"), [(20, 3), (4, 3), (5, 12)])
def test_a_perfect_fit_has_no_scale(n, d):
    X = np.random.default_rng(0).standard_normal((n, d))
    out = lv.leave_out(lv.ridge(X, X.sum(axis=1) + 0.3, 0))
    assert undefined(out) == {name: set(range(n)) for name in NAMES[1:]}


def test_a_perfect_fit_without_one_row_has_no_scale_for_it():
    X = np.random.default_rng(0).standard_normal((20, 3))
    out = lv.leave_out(lv.ridge(X, X.sum(axis=1) + np.eye(20)[4], 0))
    assert undefined(out) == {name: {4} for name in NAMES if name not in ("hat", "cooks_distance")}


def test_one_degree_of_freedom_leaves_none_without_a_row():
    rng = np.random.default_rng(0)
    out = lv.leave_out(lv.ridge(rng.standard_normal((5, 3)), rng.standard_normal(5), 0))
    assert np.isnan(out.studentized).all()
    assert np.isfinite(out.cooks_distance).all()


def test_a_small_penalty_is_close_to_none():
    rng = np.random.default_rng(0)
    case = around(rng, rng.standard_normal((20, 3)), alpha=0.0)
    plain, penalised = (lv.leave_out(replace(case, alpha=alpha).fit()) for alpha in (0.0, 1e-13))
    for name in NAMES:
        assert_allclose(getattr(penalised, name), getattr(plain, name), AGREEMENT)
