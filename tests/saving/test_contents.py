"""What a saved model keeps of its estimator, and files whose contents do not fit together."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import leverage as lv
from leverage.data import archive
from leverage.models.saved import packed

X, Y = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20) % 2


def test_class_weights_keep_their_labels(reload):
    estimator = LogisticRegression(class_weight={0: 1.0, 1: 3.0}).fit(X, Y)
    assert lv.to_sklearn(reload(lv.from_sklearn(estimator, X, Y))).class_weight == {0: 1.0, 1: 3.0}


def test_preprocessing_cannot_be_saved(reload):
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)
    with pytest.raises(TypeError, match="only a pickle"):
        reload(lv.from_sklearn(pipeline, X, Y, frozen=True))


@pytest.mark.parametrize("theta", [np.ones(4), np.ones((5, 1)), np.c_[[1, 1, 1, np.nan]]])
def test_parameters_that_do_not_fit_are_damage(theta, tmp_path):
    header, arrays = packed(lv.logistic(X, Y))
    archive.write(tmp_path / "model.npz", header, arrays | {"theta": theta})
    with pytest.raises(ValueError, match=r"damaged.*3 features"):
        lv.load(tmp_path / "model.npz")


@pytest.mark.parametrize("fit", [lv.ridge, lv.logistic])
def test_reported_errors_are_rounded_up_to_a_power_of_two(fit, reload):
    name = "error" if fit is lv.ridge else "distance_estimate"
    before, after = (getattr(m, name) for m in (fit(X, Y), reload(fit(X, Y))))
    assert before <= after < 2 * before
    assert np.frexp(after)[0] == 0.5


def test_only_a_tall_minimiser_keeps_a_gram_matrix():
    tall = lv.ridge(X, Y)
    models = {
        "tall": tall,
        "square": lv.ridge(X[:3], Y[:3]),
        "wide": lv.ridge(X[:2], Y[:2], solver="qr"),
        "unlearned": lv.split(tall, [0]).gap(lv.GradDiff(0.1)).model,
    }
    assert [name for name in models if "gram" in packed(models[name])[1]] == ["tall", "square"]


@pytest.mark.parametrize("given", [{}, {"X": X[:1]}, {"y": Y[:1]}, {"sample_weight": [1.0]}])
def test_a_loaded_model_needs_both_inputs_and_targets(given, reload):
    with pytest.raises(ValueError, match="Pass both X= and y="):
        reload(lv.ridge(X, Y)).forget([0], **given)
