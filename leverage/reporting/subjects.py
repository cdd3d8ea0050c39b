"""Users' own models, of any library, as functions from rows to outputs like the original's."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from leverage.analysis.local import Local
from leverage.data.rows import Rows
from leverage.errors import require
from leverage.linalg.arrays import Array
from leverage.models.base import Model
from leverage.reporting.distributions import unnormalised
from leverage.reporting.measures import check, columns

Function = Callable[[Array], Any]
PROBE = 64
"""Training rows on which to see what kind of outputs a model gives."""


class Subject(NamedTuple):
    source: str
    function: Function  # from float64 rows to unchecked outputs
    only_probabilities: bool = False  # its logits are known only up to a constant in each row
    takes_sparse: bool = False  # otherwise sparse rows are made dense for it, a few at a time


def subject(local: Local, given: Any, name: str) -> Subject:
    """A leverage model, a PyTorch module, a scikit-learn estimator, or a callable."""
    model, torch = local.original, sys.modules.get("torch")
    given = _past_preprocessing(model, given, name)
    _check_fit(model, given, name)
    if isinstance(given, Model):
        source = f"a {type(given).__name__} model" if given._origin is None else given._origin
        return Subject(given._qualified(source), given.outputs, takes_sparse=True)
    source, x = type(given).__name__, _probe(local.rest)
    if torch is not None and isinstance(given, torch.nn.Module):
        with suppress(ValueError):  # another architecture is simply called
            return subject(local, model._adopt(given, local.rest), name)._replace(source=source)
        function = _as_given(model, _module(torch, given))
    elif hasattr(given, "predict") and not isinstance(given, type):
        source, function = _estimator(model, given, x, name)
    elif callable(given) and not isinstance(given, type):
        source, function = getattr(given, "__name__", source), _as_given(model, _calling(given))
    else:
        raise TypeError(
            f"{name} must be a leverage model such as gap.model or run.model, a scikit-learn "
            "estimator, a PyTorch module, or a function from rows to outputs; in models also a "
            f"method such as lv.GradDiff(0.5). Got {given if isinstance(given, type) else source}."
        )
    if model.classes is None or source.endswith("decision_function"):
        return Subject(source, function)
    return _classifier(local, Subject(source, function), x, name)


def _past_preprocessing(model: Model, given: Any, name: str) -> Any:
    """The part of a model that takes rows as they are stored, after the original's Pipeline."""
    steps, ours = model._preprocessing, isinstance(given, Model)
    if ours and given._preprocessing == steps:
        return given if steps is None else replace(given, _preprocessing=None)
    if steps is None:
        if ours:
            raise ValueError(f"{name} has preprocessing of its own. Pass lv.to_sklearn of it.")
        return given
    if (last := steps.strip(given)) is None:
        raise ValueError(
            f"The original holds its rows only as its Pipeline transformed them, so {name} must "
            "have the same fitted preprocessing, as a model from forget or lv.to_sklearn does. "
            "Measure any other model on your raw rows with lv.compare."
        )
    return last


def _probe(rows: Rows) -> Array:
    return rows.take(np.unique(np.linspace(0, len(rows) - 1, PROBE).astype(np.intp))).x


def _as_given(model: Model, function: Function) -> Function:
    """Rows are stored flat and in float64, but a PyTorch model may take images or tokens."""
    if (inputs := getattr(model, "_function", None)) is None:
        return function
    return lambda x: function(x.reshape(len(x), *inputs.shape).astype(inputs.dtype, copy=False))


def _check_fit(model: Model, given: Any, name: str) -> None:
    """Outputs of the right shape would still be misread if classes or features were others."""
    given = getattr(given, "__self__", given)
    ours = isinstance(given, Model)
    classes = given._labels if ours else getattr(given, "classes_", None)
    features = given.columns if ours else getattr(given, "feature_names_in_", None)
    if ours or (classes is not None and model._labels is not None):
        own, right = (np.asarray(labels).tolist() for labels in (classes, model._labels))
        if own != right:
            raise ValueError(
                f"{name} has the classes {own}, but the original has {right}. Pass a function "
                "that gives the original's outputs, with a logit of -inf for a missing class."
            )
    width = given._rows.shape[1] if ours else getattr(given, "n_features_in_", None)
    if width not in (None, wanted := model._rows.shape[1]):
        raise ValueError(f"{name} takes {width} features, but the original takes {wanted}.")
    if features is not None and model.columns is not None and tuple(features) != model.columns:
        raise ValueError(
            f"{name} was fitted on the columns {list(features)}, but the original on "
            f"{list(model.columns)}. Pass a function that selects its columns."
        )


def _calling(function: Function) -> Function:
    """The user's function gets a copy, which it may change, and a frame if it was fitted on one."""
    names = getattr(getattr(function, "__self__", None), "feature_names_in_", None)
    if names is None:
        return lambda x: function(x.copy())
    frame = require("pandas", extra="pandas").DataFrame
    return lambda x: function(frame(x, columns=names, copy=True))


def _module(torch: Any, module: Any) -> Function:
    like = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(0))

    def function(x: Array) -> Any:
        modes = [(part, part.training) for part in module.modules()]
        try:
            with torch.no_grad():
                dtype = like.dtype if x.dtype.kind == "f" else None
                outputs = module.eval()(torch.tensor(x, dtype=dtype, device=like.device))
                return getattr(outputs, "logits", outputs)
        finally:
            for part, training in modes:
                part.training = training

    return function


def _estimator(model: Model, estimator: Any, x: Array, name: str) -> tuple[str, Function]:
    names = ["decision_function", "predict" if model.classes is None else "predict_proba"]
    if model.classes is None and hasattr(estimator, "classes_"):
        names.pop()  # its predictions are labels
    found = {key: _calling(getattr(estimator, key)) for key in names if hasattr(estimator, key)}
    if not found:
        raise TypeError(
            f"{name} is a {type(estimator).__name__} without {' or '.join(names)}, so it has no "
            "outputs like the original's. Pass a function that gives them."
        )
    if len(found) == 2 and model.classes is not None:
        scores, p = (columns(function(x), name) for function in found.values())
        q = (
            scipy.special.softmax(scores, axis=1)
            if scores.shape[1] > 1
            else scipy.special.expit(np.hstack([-scores, scores]))
        )
        if q.shape != p.shape or not np.allclose(q, p, rtol=0, atol=1e-5):
            del found["decision_function"]  # scores that are not logits, as in an SVM
    key = next(iter(found))
    return f"{type(estimator).__name__}.{key}", found[key]


def _classifier(local: Local, raw: Subject, x: Array, name: str) -> Subject:
    """Probabilities have the shape of logits, and must not be taken for them."""
    model, seen = local.original, columns(raw.function(x), name).astype(np.float64)
    if not ((seen >= 0) & (seen <= 1)).all():
        return raw
    if seen.shape[1] == 1:
        logits = model._tape(local.retrained._theta, x).outputs
        if np.ptp(seen) and not ((logits >= 0) & (logits <= 1)).all():
            raise ValueError(
                f"{name} gives one column between 0 and 1, which may be probabilities or labels "
                "and not logits. Return a column of probabilities for each of the two classes."
            )
        return raw
    if unnormalised(seen).any():
        return raw

    def logits_of(x: Array) -> Array:
        p = columns(raw.function(x), name)
        check(p, f"a batch of outputs of {name}", "probabilities")
        with np.errstate(divide="ignore"):
            logs = np.log(p, dtype=np.float64)
        return np.diff(logs) if model._width == 1 else logs

    return Subject(raw.source, logits_of, model._width > 1)
