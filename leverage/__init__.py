"""If these training rows are forgotten, how far will the model be from a retrained one?"""

from typing import TYPE_CHECKING, Any

from leverage.adapters.language import from_language_model
from leverage.adapters.sklearn import from_sklearn, to_sklearn
from leverage.adapters.torch import from_torch
from leverage.analysis.flip import flip_set
from leverage.analysis.leave_out import leave_out
from leverage.analysis.path import ridge_path
from leverage.analysis.split import Split, split
from leverage.errors import PrecisionError, UnstableError
from leverage.methods.graddiff import GradDiff, trainer_rho
from leverage.methods.newton import Newton
from leverage.methods.preference import NPO, SimNPO
from leverage.methods.projected import Projected
from leverage.methods.reweighting import ForgetRows, Reweighting
from leverage.models.base import Model
from leverage.models.logistic import logistic
from leverage.models.mlp import mlp
from leverage.models.ridge import ridge
from leverage.models.saved import load
from leverage.reporting.audit import audit
from leverage.reporting.measures import compare
from leverage.reporting.plots import plot

__all__ = [
    "NPO",
    "ForgetRows",
    "GradDiff",
    "Model",
    "Newton",
    "PrecisionError",
    "Projected",
    "Reweighting",
    "SimNPO",
    "Split",
    "UnstableError",
    "audit",
    "compare",
    "flip_set",
    "from_language_model",
    "from_sklearn",
    "from_torch",
    "leave_out",
    "load",
    "logistic",
    "mlp",
    "plot",
    "ridge",
    "ridge_path",
    "split",
    "to_sklearn",
    "trainer_rho",
]

# GroupRidgeCV derives from scikit-learn's classes, so it loads on first use and not with `*`.
if TYPE_CHECKING:
    from leverage.adapters.estimator import GroupRidgeCV as GroupRidgeCV
else:

    def __getattr__(name: str) -> Any:
        if name != "GroupRidgeCV":
            raise AttributeError(f"module 'leverage' has no attribute {name!r}")
        from leverage.adapters.estimator import GroupRidgeCV

        return GroupRidgeCV
