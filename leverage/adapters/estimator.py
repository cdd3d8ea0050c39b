"""A scikit-learn regressor that picks its penalty by exact leave-group-out error."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from leverage.analysis.path import ridge_path
from leverage.data import checks
from leverage.errors import require
from leverage.linalg.arrays import Array
from leverage.models.ridge import ridge

if not TYPE_CHECKING:
    require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data


class GroupRidgeCV(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """`RidgeCV` with groups: the alpha with the least held-out mean square, from `ridge_path`.

    Args:
        alphas: The penalties to try.
        fit_intercept: Whether to fit an intercept, which is not penalised.

    Attributes:
        alpha_: The chosen penalty.
        errors_: The held-out mean square of each of `alphas`.
        coef_, intercept_: The fit on all rows with `alpha_`.

    >>> import leverage as lv
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0.0, 1.0, 2.0, 3.0]
    >>> lv.GroupRidgeCV(alphas=(0.1, 10.0)).fit(X, y, groups=["a", "a", "b", "b"]).alpha_
    0.1
    """

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(self, alphas: Any = (0.1, 1.0, 10.0), *, fit_intercept: bool = True) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Leave out each group in turn, or each row if there are no groups."""
        checks.same_index(X=X, y=y, groups=groups)
        X, y = validate_data(
            self, X, y, accept_sparse="csr", multi_output=True, y_numeric=True, ensure_min_samples=2
        )
        groups = groups if checks.index_of(groups) is None else groups.to_numpy()
        path = ridge_path(X, y, self.alphas, groups=groups, intercept=self.fit_intercept)
        model = ridge(X, y, path.best_alpha, intercept=self.fit_intercept)
        self.alpha_, self.errors_ = float(path.best_alpha), np.array(path.errors)
        self.coef_, self.intercept_ = np.array(model.coef), np.array(model.intercept)[()]
        return self

    def predict(self, X: Any) -> Array:
        """X · coef_ + intercept_."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        return np.asarray(X @ self.coef_.T + self.intercept_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
