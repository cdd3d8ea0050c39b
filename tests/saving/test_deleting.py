"""A loaded model answers from the forget rows alone, or says that it cannot."""

import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, RidgeClassifier

import leverage as lv
from tests.ridge.measures import coef_excess
from tests.ridge.oracles import relative
from tests.ridge.problems import Case, around, hard_cases


def plain(**settings):
    rng = np.random.default_rng(0)
    return around(rng, 3 + rng.standard_normal((60, 5)), m=7, outputs=2, **settings)


def brought(case, rows=None):
    values = case.part(case.rows if rows is None else rows)
    return dict(zip(("X", "y", "sample_weight"), values, strict=True))


@given(hard_cases())
def test_a_loaded_model_meets_the_standard_or_refuses(reload, case):
    model = reload(case.fit())
    try:
        smaller = model.forget(case.rows, **brought(case))
    except lv.PrecisionError:
        smaller = model.attach(case.X, case.y, case.weights).forget(case.rows)
    assert coef_excess(smaller, case.retrained) <= 1


@given(hard_cases(), st.booleans())
def test_a_file_between_two_deletions(reload, case, attached):
    assume(len(case.rows) > 1)
    first, second = case.rows[1:], case.rows[:1]  # a twisted row goes last
    try:
        model = case.fit() if attached else reload(case.fit())
        model = reload(model.forget(first, **brought(case, first)))
        smaller = model.forget(second, **brought(case, second))
    except lv.PrecisionError:
        assume(False)
    assert coef_excess(smaller, case.retrained) <= 1


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, 60)])
def test_splits_and_sweeps_need_only_the_forget_rows(reload, weights, intercept):
    case = plain(weights=weights, intercept=intercept)
    ours, full = lv.split(reload(case.fit()), case.rows, **brought(case)), case.split()
    rhos = full.rho_max * np.array([0.1, 0.9])
    for name in ("rho_max", "K_ff", "residual_original", "residual_retrained"):
        assert relative(getattr(ours, name), getattr(full, name)) <= 1e-11
    for got, wanted in [
        (ours.sweep(rhos), full.sweep(rhos)),
        *((ours.gap(m), full.gap(m)) for m in (lv.GradDiff(rhos[0]), lv.NPO(rhos[0], 0.1))),
    ]:
        for name in ("rms_forget", "rms_retain"):
            assert relative(getattr(got, name), getattr(wanted, name)) <= 1e-9
    gap, expected = (split.gap(lv.GradDiff(rhos[0])) for split in (ours, full))
    assert relative(gap.bound_retain, expected.bound_retain) <= 1e-9
    assert relative(gap.on(case.X), expected.on(case.X)) <= 1e-9
    for needs_rows in (lambda: gap.retain, lambda: ours.K_rf, lambda: lv.leave_out(ours.model).hat):
        with pytest.raises(lv.PrecisionError, match="attach"):
            needs_rows()


def test_a_chain_of_files(reload):
    case = plain()
    model = case.fit()
    for row in case.rows:
        model = reload(model).forget([row], **brought(case, [row]))
    assert coef_excess(pickle.loads(pickle.dumps(model)), case.retrained) <= 1


def test_lost_digits_are_refused(reload):
    case = plain()
    case.X[case.rows[0], 2] = 999999999
    with pytest.raises(lv.PrecisionError, match="attach"):
        reload(case.fit()).forget(case.rows, **brought(case))


@pytest.mark.parametrize("noise", [1e-9, 1e-12])
def test_residuals_that_are_lost_in_a_close_fit_are_refused(reload, noise):
    case = plain(noise=noise, alpha=0.0)
    model = reload(case.fit())
    for name in ("residual_original", "residual_retrained"):
        with pytest.raises(lv.PrecisionError, match="attach"):
            getattr(lv.split(model, case.rows, **brought(case)), name)


def test_other_rows_are_refused(reload):
    case = plain()
    model, X, y = reload(case.fit()), case.X, case.y
    for given_X, given_y in [(X[[4]], y[[4]]), (np.nextafter(X[[3]], 9), y[[3]]), (X[[3]], y[[4]])]:
        with pytest.raises(ValueError, match="under the id 3"):
            model.forget([3], X=given_X, y=given_y)
    with pytest.raises(ValueError, match="under the id 3"):
        model.forget([3], X=X[[3]], y=y[[3]], sample_weight=[2.0])
    with pytest.raises(ValueError, match="position 1 that is not among"):
        model.forget([3], X=X[3:5], y=y[3:5])
    with pytest.raises(ValueError, match="both X= and y="):
        model.forget([3])
    smaller = reload(model.forget([3, 8], X=X[[8, 3]], y=y[[8, 3]]))
    with pytest.raises(ValueError, match="3, which is already forgotten"):
        smaller.forget([3], X=X[[3]], y=y[[3]])
    with pytest.raises(ValueError, match="under the id 0"):
        model.attach(X[::-1], y[::-1])
    with pytest.raises(ValueError, match="Pass the 58 rows that the model holds, or all 60"):
        smaller.attach(X[1:], y[1:])


@pytest.mark.parametrize("form", [np.array, sp.csr_array, lambda X: da.from_array(X, (25, -1))])
@pytest.mark.parametrize("whole", [True, False])
def test_attach_takes_the_remaining_rows_or_all_with_some_erased(reload, form, whole):
    case = plain(weights=np.linspace(1, 2, 60))
    first, second = case.rows[:3], case.rows[3:]
    model = reload(case.fit().forget(first))
    arrays = [np.array(a) for a in (case.X, case.y, case.weights)]
    for array in arrays:
        array[first] = np.nan
    X, y, weights = arrays if whole else (np.delete(a, first, axis=0) for a in arrays)
    smaller = model.attach(form(X), y, weights).forget(second, solver="qr")
    assert coef_excess(smaller, case.retrained) <= 1
    assert np.array_equal(smaller.ids, case.kept)


def test_frames_are_matched_by_label(reload):
    case = plain()
    X = pd.DataFrame(case.X, [f"user{i}" for i in range(60)], list("abcde"))
    y, gone = pd.DataFrame(case.y, X.index), X.index[case.rows]
    model = reload(lv.ridge(X, y))
    assert coef_excess(model.forget(gone, X=X.loc[gone], y=y.loc[gone]), case.retrained) <= 1
    shuffled = X.sample(frac=1, random_state=0)
    attached = model.attach(shuffled, y.loc[shuffled.index])
    assert coef_excess(attached.forget(gone, solver="qr"), case.retrained) <= 1
    with pytest.raises(ValueError, match="column 'e' where"):
        model.predict(X[list("edcba")])


def test_logistic_and_wide_models_predict_and_need_attach_to_forget(reload):
    X = np.random.default_rng(0).standard_normal((30, 40))
    for fit, y in [(lv.ridge, X[:, 0]), (lv.logistic, np.array(list("abc") * 10))]:
        model = reload(original := fit(X, y))
        assert np.array_equal(model.predict(X), original.predict(X))
        with pytest.raises(lv.PrecisionError, match="attach"):
            model.forget([0], X=X[:1], y=y[:1])
        assert relative(model.attach(X, y).forget([0]).coef, fit(X[1:], y[1:]).coef) <= 1e-8


def test_a_ridge_classifier_keeps_its_labels_and_settings(reload):
    X, y = plain().X, np.array(list("abc") * 20)
    model = reload(lv.from_sklearn(RidgeClassifier(alpha=3.0).fit(X, y), X, y))
    ours = lv.to_sklearn(model.forget([0, 1], X=X[:2], y=y[:2]))
    refit = RidgeClassifier(alpha=3.0).fit(X[2:], y[2:])
    assert ours.get_params() == refit.get_params()
    assert relative(ours.coef_, refit.coef_) <= 1e-11
    assert np.array_equal(ours.predict(X), refit.predict(X))


def one_hot(alpha, n=150):
    """Two full sets of dummies, and a column that is the sum of two others."""
    rng = np.random.default_rng(0)
    counts = rng.integers(40, size=(n, 2))
    dummies = [np.eye(k)[rng.integers(k, size=n)] for k in (2, 3)]
    X = np.column_stack([*dummies, counts, counts.sum(axis=1) + 6])
    return around(rng, X, m=40, alpha=alpha)


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_a_long_chain_of_files_with_dependent_columns(reload, alpha):
    case = one_hot(alpha)
    split = lv.split(model := reload(case.fit()), case.rows, **brought(case))
    assert relative(split.rho_max, case.split().rho_max) <= 1e-9
    for row in case.rows:
        model = reload(model.forget([row], **brought(case, [row])))
    assert coef_excess(model, case.retrained) <= 1


def test_least_squares_refuses_to_lose_a_category(reload):
    case = one_hot(0.0)
    rows = np.flatnonzero(case.X[:, 2])
    with pytest.raises(lv.PrecisionError, match="attach"):
        reload(case.fit()).forget(rows, **brought(case, rows))


def test_saving_alone_uses_up_no_digits(reload):
    model = first = reload(one_hot(0.01).fit())
    for _ in range(20):
        model = reload(model)
    errors = [m.forget([]).error for m in (first, model)]
    assert errors[1] <= 2 * errors[0]


@pytest.mark.parametrize("seed", range(3))
def test_files_remember_a_direction_that_drains_slowly(reload, seed):
    """No one row has much leverage, but together they amplify the first errors a millionfold."""
    rng = np.random.default_rng(seed)
    X, along = rng.standard_normal((200, 12)), np.full(12, 12**-0.5)
    X -= np.outer(X @ along, along) * (1 - 1e-4)
    X[:60] += np.outer(np.geomspace(10, 1e-3, 60), along)
    case = Case(X, X @ rng.standard_normal((12, 1)), np.arange(60), alpha=1e-9)
    model = reload(case.fit())
    with pytest.raises(lv.PrecisionError):  # noqa: PT012
        for row in case.rows:
            model = reload(model.forget([row], **brought(case, [row])))
    assert coef_excess(model, case.exact(model.ids)) <= 1


@pytest.mark.parametrize("kind", [RidgeClassifier, LogisticRegression])
@pytest.mark.parametrize("class_weight", ["balanced", {"a": 0.3}])
def test_the_file_has_the_class_weights(reload, kind, class_weight):
    X, y, w = plain().X, np.array(list("aaabbc") * 10), np.linspace(1, 2, 60)
    fitted = kind(class_weight=class_weight, tol=1e-8).fit(X, y, sample_weight=w)
    original = lv.from_sklearn(fitted, X, y, w, frozen=True)
    model = reload(original) if kind is RidgeClassifier else reload(original).attach(X, y, w)
    smaller = model.forget([0, 5], X=X[[0, 5]], y=y[[0, 5]], sample_weight=w[[0, 5]])
    kept = smaller.ids
    refit = lv.to_sklearn(smaller).fit(X[kept], y[kept], sample_weight=w[kept])
    assert relative(smaller.coef, refit.coef_) <= 1e-5
    assert relative(smaller.coef, original.forget([0, 5]).coef) <= 1e-8


@pytest.mark.parametrize("kind", [RidgeClassifier, LogisticRegression])
def test_dropping_a_class_needs_attach_which_takes_dask(reload, kind):
    X, y = plain().X, np.array(list("abc") * 20)
    lazy, gone = da.from_array(X, (25, -1)), y == "a"
    original = lv.from_sklearn(kind().fit(X, y), lazy, y)
    with pytest.raises(lv.PrecisionError, match="attach"):
        reload(original).forget(gone, X=X[gone], y=y[gone])
    smaller = reload(original).attach(lazy, y).forget(gone)
    assert relative(smaller.coef, original.forget(gone).coef) <= 1e-8
    assert set(smaller.predict(X)) == {"b", "c"}


def test_attach_shares_a_frame_with_erased_rows(reload):
    X = pd.DataFrame(np.random.default_rng(0).standard_normal((8000, 100)), np.arange(8000) * 2)
    y = X[0] + X[1] ** 2
    model = reload(lv.ridge(X, y).forget([6]))
    X.loc[6] = np.nan
    tracemalloc.start()
    attached = model.attach(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.to_numpy().nbytes / 2
    refit = lv.ridge(X.drop([6, 8]), y.drop([6, 8]))
    assert relative(attached.forget([8], solver="cholesky").coef, refit.coef) <= 1e-11
    with pytest.raises(ValueError, match="6, which is already forgotten"):
        attached.forget([6])
    with pytest.raises(ValueError, match="lacks the label 8"):
        model.attach(X.drop([6, 8]), y.drop([6, 8]))


def test_no_rows_are_no_change(reload):
    case = plain()
    assert reload(case.fit()).forget([], **brought(case, [])).n == 60
