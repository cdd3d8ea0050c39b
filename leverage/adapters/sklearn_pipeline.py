"""What surrounds an estimator: Pipelines and searches. Imports sklearn."""

from contextlib import suppress
from copy import deepcopy
from pickle import PicklingError
from typing import Any

from joblib import hash as digest
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import Binarizer, Normalizer, PolynomialFeatures

Steps = list[tuple[str, Any]]
STATELESS = (Binarizer, HashingVectorizer, Normalizer, PolynomialFeatures)
"""Steps that learn nothing and treat each row alone. A `FunctionTransformer` need not."""


def _active(steps: Steps) -> list[Any]:
    return [step for _, step in steps if step is not None and not isinstance(step, str)]


class Preprocessing:
    """Our own copy of a Pipeline's fitted steps before the last, and the name of the last."""

    def __init__(self, steps: Steps, last: str) -> None:
        self.steps, self.last = deepcopy(steps), last
        settings = (item for step in _active(steps) for item in step.get_params().items())
        self.in_place = any(key.endswith("copy") and value is False for key, value in settings)

    def transform(self, X: Any) -> Any:
        X = deepcopy(X) if self.in_place else X
        for step in _active(self.steps):
            X = step.transform(X)
        return X

    def columns(self) -> tuple[str, ...] | None:
        """The names of the transformed columns, if the raw ones had names and all steps tell."""
        steps = _active(self.steps)
        if hasattr(steps[0], "feature_names_in_"):
            with suppress(AttributeError):
                return tuple(make_pipeline(*steps).get_feature_names_out())
        return None

    def before(self, estimator: Any) -> Any:
        """A Pipeline of these steps and a fitted estimator."""
        steps = [*deepcopy(self.steps), (self.last, estimator)]
        unique = len(dict(steps)) == len(steps)  # nested Pipelines may repeat a name
        return Pipeline(steps) if unique else make_pipeline(*_active(steps))

    def strip(self, given: Any) -> Any:
        """The last step of a Pipeline that starts with these very steps; else None."""
        last, steps, _, _ = _peeled(given)
        return last if self._same(steps) else None

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Preprocessing) and self._same(other.steps))

    def _same(self, steps: Steps) -> bool:
        try:
            # A copy no longer shares what a fit happened to share, which a digest would see.
            ours, theirs = ([deepcopy(s) for s in _active(part)] for part in (self.steps, steps))
            return bool(digest(ours) == digest(theirs))
        except PicklingError:  # a lambda, which cannot be compared
            return False


def _peeled(estimator: Any) -> tuple[Any, Steps, str, bool]:
    """The last estimator, the steps before it, its name, and whether a search chose any."""
    steps: Steps = []
    name, searched = "", False
    while isinstance(estimator, Pipeline) or hasattr(estimator, "best_estimator_"):
        if isinstance(estimator, Pipeline):
            *before, (name, estimator) = estimator.steps
            steps += before
        else:
            estimator, searched = estimator.best_estimator_, True
    return estimator, steps, name, searched


def unwrapped(estimator: Any) -> tuple[Any, Preprocessing | None, set[str]]:
    """The last estimator, what comes before it, and what else was learned from the rows."""
    last, steps, name, searched = _peeled(estimator)
    if hasattr(last, "best_params_"):
        raise ValueError(f"This {type(last).__name__} holds no fitted model. Use refit=True.")
    active = _active(steps)
    for step in active:
        if not hasattr(step, "transform"):
            raise ValueError(
                f"The step {type(step).__name__} has no transform, so the rows that reached the "
                "last step are unknown. Convert the last step alone, with those rows."
            )
    learned = {
        "preprocessing": any(type(step) not in STATELESS for step in active),
        "tuning": searched or type(last).__name__.endswith("CV"),
        "class_weight": getattr(last, "class_weight", None) == "balanced",
    }
    return last, Preprocessing(steps, name) if active else None, set(filter(learned.get, learned))
