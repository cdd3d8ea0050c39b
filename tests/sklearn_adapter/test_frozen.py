"""What else was learned from the rows is refused, or stays frozen and says so."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
    TargetEncoder,
)
from sklearn.utils.class_weight import compute_class_weight

import leverage as lv
from tests.sklearn_adapter.cases import (
    GONE,
    KEPT,
    NEW,
    TARGETS,
    WEIGHTS,
    X,
    assert_close,
    fit,
    pickled,
    scores,
)

Y, NEWTON = TARGETS["flat"], {"solver": "newton-cholesky", "tol": 1e-12}
SCALED = make_pipeline(StandardScaler(), Ridge(20.0))
LEARNED = [
    (SCALED, "flat", ["preprocessing"]),
    (make_pipeline(StandardScaler(), LogisticRegression()), "three", ["preprocessing"]),
    (make_pipeline(FunctionTransformer(np.tanh), Ridge()), "flat", ["preprocessing"]),
    (RidgeCV(), "flat", ["tuning"]),
    (RidgeCV(cv=3), "several", ["tuning"]),
    (lv.GroupRidgeCV(), "flat", ["tuning"]),
    (LogisticRegressionCV(Cs=3, cv=2), "three", ["tuning"]),
    (GridSearchCV(Ridge(), {"alpha": [1, 9]}), "flat", ["tuning"]),
    (GridSearchCV(SCALED, {"ridge__alpha": [1, 9]}), "flat", ["preprocessing", "tuning"]),
    (LogisticRegression(class_weight="balanced"), "two", ["class_weight"]),
    (RidgeClassifierCV(class_weight="balanced"), "three", ["tuning", "class_weight"]),
]


@pytest.mark.parametrize(("estimator", "name", "parts"), LEARNED, ids=lambda v: str(v)[:30])
def test_learned_parts_are_refused_until_frozen_and_then_named(estimator, name, parts):
    y = TARGETS[name]
    fitted = fit(estimator, X, y)
    for too_few in (False, parts[1:]):
        with pytest.raises(ValueError, match="would not equal retraining") as error:
            lv.from_sklearn(fitted, X, y, frozen=too_few)
        assert f"frozen={parts}" in str(error.value)
    model = lv.from_sklearn(fitted, X, y, frozen=True)
    assert model.frozen == lv.from_sklearn(fitted, X, y, frozen=parts).frozen == tuple(parts)
    assert_close(model.outputs(NEW), scores(fitted, NEW), 1e-2)
    split, method = lv.split(model, GONE), lv.GradDiff(0.1)
    gap, report = split.gap(method), lv.audit(split, {"method": method})
    results = [model, pickled(model.forget(GONE)), split, split.retrained, split.reference, gap]
    results += [gap.model, split.sweep([0.1]), split.run(method, 1), report, lv.leave_out(model)]
    for result in results:
        assert f"{' and '.join(parts)} frozen" in repr(result)


def test_a_flip_and_a_network_name_them_too():
    model = lv.from_sklearn(fit(SCALED, X, Y), X, Y, frozen=True)
    before = model.predict(NEW[:1])[0]
    flip = lv.flip_set(model, at=NEW[0], past=before + 0.01)
    assert flip.before == pytest.approx(before)
    assert "preprocessing frozen" in repr(flip)
    network = MLPRegressor(
        hidden_layer_sizes=2, activation="tanh", solver="lbfgs", alpha=1, random_state=0
    )
    fitted = fit(make_pipeline(StandardScaler(), network), X, Y)
    model = lv.from_sklearn(fitted, X, Y, frozen=True)
    assert_close(lv.to_sklearn(model).predict(NEW), fitted.predict(NEW))
    assert "preprocessing frozen" in lv.split(model, GONE).reference


def test_a_penalty_tuned_elsewhere_can_be_declared():
    fitted = fit(Ridge(), X, Y)
    assert lv.from_sklearn(fitted, X, Y, frozen="tuning").frozen == ("tuning",)
    assert lv.from_sklearn(fitted, X, Y, frozen=True).frozen == ()
    for wrong in ("alpha", ["scaler"], 1, None):
        with pytest.raises(ValueError, match="must be one of 'preprocessing'"):
            lv.from_sklearn(fitted, X, Y, frozen=wrong)


def test_a_stateless_pipeline_equals_retraining():
    steps = [("a", PolynomialFeatures()), ("b", "passthrough")]
    estimator = Pipeline([*steps, ("c", Pipeline([("a", None), ("b", Ridge())]))])
    model = lv.from_sklearn(fit(estimator, X, Y), X, Y).forget(GONE)
    refit = fit(estimator, X[KEPT], Y[KEPT])
    assert "frozen" not in repr(model)
    assert_close(model.predict(NEW), refit.predict(NEW))
    assert_close(fit(lv.to_sklearn(model), X[KEPT], Y[KEPT]).predict(NEW), refit.predict(NEW))


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_a_pipeline_on_a_real_frame(output):
    frame = pd.DataFrame(X, columns=list("abcd"), index=[f"row {i}" for i in range(len(X))])
    frame = frame.assign(a=frame.a.where(frame.b > -1), town=list("xyz") * 40)
    y, gone = pd.Series(Y, frame.index), frame.index[GONE]
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), list("abcd")),
        (OneHotEncoder(sparse_output=False), ["town"]),
    )
    fitted = fit(
        Pipeline([("in", columns), ("out", Ridge())]).set_output(transform=output), frame, y
    )
    model = lv.from_sklearn(fitted, frame, y, frozen="preprocessing").forget(gone)
    refit = fit(Ridge(), fitted[:-1].transform(frame.drop(gone)), y.drop(gone))
    truth = refit.predict(fitted[:-1].transform(frame))
    assert model.columns[-1] == "onehotencoder__town_z"
    fitted.fit(frame[:50], y[:50])  # the model has its own copy
    back = lv.to_sklearn(pickled(model))
    assert list(back.named_steps) == ["in", "out"]
    assert_close(back.predict(frame), truth)
    assert_close(model.predict(frame), truth)
    assert b"row 17" not in pickle.dumps(model)
    report = lv.audit(lv.split(model, ["row 0"]), {"back": back}, test=(frame, y))
    assert report["back"].test.rms == pytest.approx(report["original"].test.rms)


@pytest.mark.parametrize("kind", [RidgeClassifier(), LogisticRegression(**NEWTON)], ids=str)
def test_balanced_weights_stay_those_of_all_rows(kind):
    y, classes = TARGETS["three"], np.array([2, 5, 7])
    fitted = fit(kind.set_params(class_weight="balanced"), X, y, WEIGHTS)
    model = lv.from_sklearn(fitted, X, y, WEIGHTS, frozen=True)
    assert_close(model.outputs(NEW), scores(fitted, NEW))
    counted = WEIGHTS if isinstance(kind, LogisticRegression) else None
    old = compute_class_weight("balanced", classes=classes, y=y, sample_weight=counted)
    kind.set_params(class_weight=dict(zip(classes, old, strict=True)))
    refit = fit(kind, X[KEPT], y[KEPT], WEIGHTS[KEPT])
    assert_close(model.forget(GONE).outputs(NEW), scores(refit, NEW))


def test_the_scores_of_a_search_do_not_come_back():
    fitted = fit(RidgeCV([0.5, 50.0], store_cv_results=True), X, Y)
    model = lv.from_sklearn(fitted, X, Y, frozen=True).forget(GONE)
    back = lv.to_sklearn(model)
    assert repr(back) == repr(Ridge(float(fitted.alpha_)))
    assert_close(back.coef_, fit(back, X[KEPT], Y[KEPT]).coef_)
    old = [*fitted.cv_results_.ravel(), fitted.best_score_, *fitted.coef_, *X[GONE].ravel()]
    for held in map(pickle.dumps, (model, back)):
        assert not [
            v for v in np.array(old) if v.tobytes() in held or v.byteswap().tobytes() in held
        ]


def test_an_audit_never_passes_transformed_rows_for_raw_ones():
    fitted = fit(SCALED, X, Y)
    model = lv.from_sklearn(fitted, X, Y, frozen=True)
    split, smaller = lv.split(model, GONE), model.forget(GONE)
    same = {"ours": pickled(smaller), "back": lv.to_sklearn(smaller), "first": fitted}
    report = lv.audit(split, same, test=(NEW, Y[:30]))
    for part, raw in (("forget", X[GONE]), ("retain", X[KEPT]), ("test", NEW)):
        truth = lv.compare(fitted.predict(raw), smaller.predict(raw), "values").rms
        assert getattr(report["first"], part).rms == pytest.approx(truth)
        assert max(getattr(report[name], part).rms for name in ("ours", "back")) < 1e-13
    refit = fit(SCALED, X[KEPT], Y[KEPT])
    other = lv.from_sklearn(refit, X[KEPT], Y[KEPT], frozen=True)
    for foreign in (refit, refit.predict, other, fit(Ridge(), X, Y), lv.ridge(X, Y)):
        with pytest.raises(ValueError, match="same fitted preprocessing"):
            lv.audit(split, {"foreign": foreign})
    with pytest.raises(ValueError, match="preprocessing of its own"):
        lv.audit(lv.split(lv.ridge(X, Y), GONE), {"other": other})
    assert_close(split.gap(lv.GradDiff(0.3)).on(X[GONE]), split.gap(lv.GradDiff(0.3)).forget)
    assert_close(split.K(X[GONE]), split.K_ff)


def test_a_reference_needs_the_same_preprocessing():
    y, estimator = TARGETS["two"], make_pipeline(StandardScaler(), LogisticRegression())
    model, other = (
        lv.from_sklearn(fit(estimator, X[rows], y[rows]), X[rows], y[rows], frozen=True)
        for rows in (slice(None), KEPT)
    )
    assert "frozen" in lv.split(model, GONE, retrained=pickled(model.forget(GONE))).reference
    with pytest.raises(ValueError, match="other preprocessing"):
        lv.split(model, GONE, retrained=other)


def test_steps_that_work_in_place_leave_x_alone():
    x, estimator = X.copy(), make_pipeline(StandardScaler(copy=False), Ridge())
    lv.from_sklearn(fit(estimator, X.copy(), Y), x, Y, frozen=True).predict(x)
    assert np.array_equal(x, X)


def test_a_cross_fitted_step_is_explained():
    x = np.round(X)
    with pytest.raises(ValueError, match="fit_transform differs"):
        lv.from_sklearn(fit(make_pipeline(TargetEncoder(), Ridge()), x, Y), x, Y, frozen=True)


def test_hashed_text_needs_nothing_frozen():
    texts, y = [f"w{i % 7} w{i % 5} w{i}" for i in range(40)], np.arange(40) % 7
    pipeline = make_pipeline(HashingVectorizer(n_features=16), Ridge(tol=1e-12))
    model = lv.from_sklearn(pipeline.fit(texts, y), texts, y).forget([0])
    refit = pipeline.fit(texts[1:], y[1:])
    np.testing.assert_allclose(model.predict(texts), refit.predict(texts), atol=1e-8)
