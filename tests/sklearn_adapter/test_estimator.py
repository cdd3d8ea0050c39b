"""GroupRidgeCV, as scikit-learn expects of a regressor and against real refits."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GroupKFold, LeaveOneGroupOut, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import leverage as lv
from tests.sklearn_adapter.cases import NEW, TARGETS, X, assert_close

ALPHAS = [30.0, 0.01, 3.0, 300.0]
GROUPS = np.random.default_rng(1).choice(list("abcdefg"), len(X))


@parametrize_with_checks([lv.GroupRidgeCV()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("name", ["flat", "several"])
def test_errors_are_those_of_real_refits(name, intercept):
    y, folds = TARGETS[name], list(LeaveOneGroupOut().split(X, groups=GROUPS))
    ridges = [Ridge(alpha, fit_intercept=intercept) for alpha in ALPHAS]
    errors = np.array([np.mean((cross_val_predict(r, X, y, cv=folds) - y) ** 2) for r in ridges])
    fitted = lv.GroupRidgeCV(ALPHAS, fit_intercept=intercept).fit(X, y, GROUPS)
    assert_close(fitted.errors_, errors, 1e-12)
    assert fitted.alpha_ == ALPHAS[errors.argmin()]
    assert_close(fitted.predict(NEW), ridges[errors.argmin()].fit(X, y).predict(NEW), 1e-12)


def test_without_groups_it_is_ridge_cv():
    y = TARGETS["flat"]
    ours, theirs = lv.GroupRidgeCV(ALPHAS).fit(X, y), RidgeCV(ALPHAS).fit(X, y)
    assert ours.alpha_ == theirs.alpha_
    assert ours.errors_.min() == pytest.approx(-theirs.best_score_, rel=1e-12)


def test_groups_arrive_through_pipelines_and_routing():
    y, x = TARGETS["flat"], StandardScaler().fit_transform(X)
    pipeline = make_pipeline(StandardScaler(), lv.GroupRidgeCV(ALPHAS))
    truth = lv.ridge_path(x, y, ALPHAS, GROUPS).errors
    assert_close(pipeline.fit(X, y, groupridgecv__groups=GROUPS)[-1].errors_, truth)
    with sklearn.config_context(enable_metadata_routing=True):
        more = {"cv": GroupKFold(2), "return_estimator": True, "return_indices": True}
        found = cross_validate(pipeline[-1], X, y, params={"groups": GROUPS}, **more)
    rows = found["indices"]["train"][0]
    truth = lv.ridge_path(X[rows], y[rows], ALPHAS, GROUPS[rows]).errors
    assert_close(found["estimator"][0].errors_, truth)


def test_series_of_a_shuffled_frame():
    frame = pd.DataFrame(X).assign(y=TARGETS["flat"], group=GROUPS).sample(frac=1, random_state=0)
    x, estimator = frame[[0, 1, 2, 3]], lv.GroupRidgeCV(ALPHAS)
    truth = lv.ridge_path(X, TARGETS["flat"], ALPHAS, GROUPS).errors
    assert_close(estimator.fit(x, frame.y, frame.group).errors_, truth)
    with pytest.raises(ValueError, match="X and groups have different indexes"):
        estimator.fit(x, frame.y, frame.group.sort_index())
