"""A fitted scikit-learn estimator from a model's parameters. Imports sklearn."""

from copy import deepcopy
from typing import Any

import numpy as np
from sklearn.preprocessing import LabelBinarizer

from leverage.adapters.sklearn_match import network_loss
from leverage.adapters.sklearn_reading import READERS, penalty_factor, strength
from leverage.models.linear import Linear
from leverage.models.logistic import Logistic
from leverage.models.mlp import MLP

KINDS = {kind.__name__: kind for kind in READERS}


def _nearest(model: Linear | MLP) -> dict[str, Any]:
    """The kind and the settings for a model that came from no estimator."""
    role = "Regressor" if model._labels is None else "Classifier"
    if isinstance(model, MLP):
        network = model._network
        shape = {"hidden_layer_sizes": network.sizes[1:-1], "activation": network.activation}
        return {"kind": f"MLP{role}", "solver": "lbfgs", **shape}
    common = {"fit_intercept": bool(model._lead)}
    if isinstance(model, Logistic):
        solver = "liblinear" if model._lead and not model._free and model._flat else "lbfgs"
        return {"kind": "LogisticRegression", "solver": solver, **common}
    return {"kind": f"Ridge{role}".removesuffix("Regressor"), "alpha": model.alpha, **common}


def written(model: Linear | MLP) -> Any:
    settings = deepcopy(model._recipe() or _nearest(model))
    kind, named = settings.pop("kind"), settings.pop("named", True)
    # The settings may have been saved under another version of scikit-learn.
    known = KINDS[kind]().get_params()
    settings = {k: v for k, v in settings.items() if k in known and str(v) != "deprecated"}
    if isinstance(model, Logistic) and "C" not in settings:
        settings |= strength(model.alpha)
    estimator = KINDS[kind](**settings)
    estimator.n_features_in_ = model._rows.shape[1]
    if named and model.columns and all(isinstance(name, str) for name in model.columns):
        estimator.feature_names_in_ = np.array(model.columns, dtype=object)
    if model._labels is not None:
        estimator.classes_ = np.array(model._labels)
        if not isinstance(model, Logistic):
            negative = 0 if isinstance(model, MLP) else -1
            estimator._label_binarizer = LabelBinarizer(neg_label=negative).fit(estimator.classes_)
    if isinstance(model, MLP):
        _fill_network(estimator, model)
        return estimator
    coef, intercept = np.array(model.coef), np.array(model.intercept)
    if not isinstance(model, Logistic):
        # The shapes that a fit leaves, on which the shape of its predictions depends.
        coef = coef.ravel() if kind.startswith("Ridge") and model._width == 1 else coef
        intercept = intercept if model._labels is None else np.atleast_1d(intercept)
        intercept = intercept if model._lead else np.zeros(())
    estimator.coef_, estimator.intercept_ = coef, intercept[()]
    return estimator


def _fill_network(estimator: Any, model: MLP) -> None:
    layers = [(np.array(weights), np.array(biases)) for weights, biases in model.layers]
    binary = model.classes is not None and len(model.classes) == 2
    if binary and model._width == 2:
        layers[-1] = np.diff(layers[-1][0]), np.diff(layers[-1][1])
    estimator.alpha = model.alpha / penalty_factor(estimator, model.n)
    estimator.coefs_, estimator.intercepts_ = map(list, zip(*layers, strict=True))
    estimator.n_layers_, estimator.n_outputs_ = len(layers) + 1, len(layers[-1][1])
    classifier = "logistic" if binary else "softmax"
    estimator.out_activation_ = "identity" if model.classes is None else classifier
    estimator.loss_ = network_loss(estimator, model)
    # An empty history, from which `partial_fit` and a warm start can go on.
    estimator.n_iter_ = estimator.t_ = estimator._no_improvement_count = 0
    estimator.loss_curve_, estimator.best_loss_ = [], np.inf
