"""From a fitted scikit-learn estimator to a model, and back. sklearn is imported on first use."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from leverage.data import checks, labels
from leverage.errors import require
from leverage.models.base import Model
from leverage.models.linear import Linear
from leverage.models.mlp import MLP

LEARNED = {
    "preprocessing": "the Pipeline's fitted preprocessing",
    "tuning": "the settings that cross-validation chose",
    "class_weight": "the balanced class weights",
}


def _frozen(learned: set[str], given: Any) -> tuple[str, ...]:
    if isinstance(given, bool | np.bool_):
        given = learned if given else ()
    names = given if isinstance(given, list | tuple | set) else [given]
    stay = {checks.choice(name, "frozen, if not True or False,", LEARNED) for name in names}
    if loose := [words for name, words in LEARNED.items() if name in learned - stay]:
        raise ValueError(
            f"The rows also shaped {' and '.join(loose)}, so forgetting rows from the last fit "
            "alone would not equal retraining. To keep that as it is, and accept that it "
            f"remembers the rows, pass frozen={[name for name in LEARNED if name in learned]}."
        )
    return tuple(name for name in LEARNED if name in stay)


def from_sklearn(
    estimator: Any, X: Any, y: Any, sample_weight: Any = None, *, frozen: Any = False
) -> Model:
    """The model that a fitted estimator stands for, with the data that it was fitted on.

    A linear model is solved again to full accuracy, with a warning if the estimator had stopped
    far from there. A network keeps its parameters. A model from a `Pipeline` takes raw rows.

    Args:
        estimator: `LinearRegression`, `Ridge`, `RidgeClassifier`, an L2 `LogisticRegression`, one
            of their CV forms, or an MLP; also at the end of a `Pipeline` or in a search.
        X, y, sample_weight: As they were passed to `fit`. Other data are refused.
        frozen: The parts that were learned from the rows and are to stay as they are, of
            "preprocessing", "tuning" and "class_weight"; True for all that the estimator has.
            Without this they are refused, because `forget` would not equal retraining.

    >>> import leverage as lv
    >>> from sklearn.linear_model import Ridge
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 0.0]
    >>> lv.from_sklearn(Ridge(alpha=2.0).fit(X, y), X, y).forget([3]).coef.round(6)
    array([1.])
    """
    validation = require("sklearn.utils.validation", "sklearn")
    from leverage.adapters import sklearn_match as match
    from leverage.adapters.sklearn_pipeline import unwrapped
    from leverage.adapters.sklearn_reading import READERS, class_factors, untuned

    validation.check_is_fitted(estimator)
    fitted, steps, learned = unwrapped(estimator)
    plain, stay = untuned(fitted), _frozen(learned, frozen)
    checks.same_index(X=X, y=y, sample_weight=sample_weight)
    x, weights = X if steps is None else steps.transform(X), sample_weight
    if weights is not None and not np.ndim(weights):
        weights = np.full(len(y), weights)
    try:
        match.check_shapes(fitted, x, y)
        factors = class_factors(plain, y, n := np.shape(x)[0], weights)
        model = READERS[type(plain)](plain, fitted, x, y, labels.weighted(factors, y, n, weights))
        match.check_fit(plain, fitted, model, (x, y) if weights is None else (x, y, weights))
    except match.Mismatch as sign:
        raise ValueError(match.explained(sign, fitted, steps is not None)) from None

    store, names = model._rows.store, getattr(fitted, "feature_names_in_", None)
    store.ids = replace(store.ids, labels=checks.index_of(X))
    columns = model.columns if names is None else tuple(names)
    recipe = {"kind": type(plain).__name__, "named": names is not None}
    return replace(
        model,
        frozen=stay,
        columns=columns if columns or steps is None else steps.columns(),
        _estimator=recipe
        | deepcopy(plain.get_params())
        | ({"class_weight": factors} if factors else {}),
        _preprocessing=steps,
    )


def to_sklearn(model: Model) -> Any:
    """A new fitted estimator with a model's parameters, of the kind that it came from.

    It is built from the settings and the parameters alone, so it has no record of the first fit.
    A CV estimator or a search comes back as the plain estimator that it chose, because its scores
    remember the rows. A `Pipeline` comes back with a copy of its frozen preprocessing, and balanced
    class weights as the dict that they were frozen at.

    >>> import leverage as lv
    >>> model = lv.ridge([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 0.0], alpha=2.0)
    >>> lv.to_sklearn(model.forget([3])).predict([[2.0]]).round(6)
    array([4.])
    """
    if not isinstance(model, Linear | MLP):
        raise TypeError(
            "model must come from lv.ridge, lv.logistic, lv.mlp or lv.from_sklearn; got "
            f"{model!r:.80}."
        )
    require("sklearn", "sklearn")
    from leverage.adapters.sklearn_writing import written

    steps, estimator = model._preprocessing, written(model)
    return estimator if steps is None else steps.before(estimator)
