"""If these training rows are forgotten, how far will the model be from a retrained one?"""

from leverage.analysis.split import Split, split
from leverage.errors import PrecisionError, UnstableError
from leverage.methods.graddiff import GradDiff, trainer_rho
from leverage.methods.newton import Newton
from leverage.methods.preference import NPO, SimNPO
from leverage.methods.projected import Projected
from leverage.methods.reweighting import ForgetRows, Reweighting
from leverage.models.base import Model
from leverage.models.ridge import ridge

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
    "ridge",
    "split",
    "trainer_rho",
]
