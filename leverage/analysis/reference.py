"""Choose and check the retrained model around which a local approximation is made."""

from typing import Any

import numpy as np

from leverage.analysis.approximate import ESTIMATE, Approximate, newton
from leverage.analysis.curvature import KINDS, Curvature
from leverage.analysis.dense import Dense
from leverage.analysis.matrix_free import MatrixFree
from leverage.data import checks
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array
from leverage.models.base import BATCH, Model
from leverage.models.linearised import Batches, Linearised


def _check_penalty(model: Model, rest: Rows, theta: Array, leftover: Array) -> None:
    """A reference trained at another alpha is left with a gradient along θ (statement 1)."""
    pull = model._penalise(theta)
    if not pull.any():
        return
    excess = float(np.vdot(leftover, pull) / np.vdot(pull, pull))
    other = np.linalg.norm(leftover - excess * pull)
    noticeable = max(0.1 * (1 - len(rest) / model.n), 1e-6)
    if abs(excess) > noticeable and abs(excess) * np.linalg.norm(pull) > 3 * other:
        raise ValueError(
            f"The gradient of retrained shows that it was trained with alpha ≈ "
            f"{model.alpha * (1 - excess):.4g}, but the original has alpha = {model.alpha:.4g}. "
            f"Retrain with that alpha, which on the mean loss of the {len(rest)} retained rows is "
            f"lam = {model.alpha / len(rest):.6g}."
        )


def approximate(
    model: Model, gone: Rows, rest: Rows, given: Any, kind: str, damping: float
) -> Approximate:
    """Linearise at the caller's retrained model, else at our own, else at the Newton estimate."""
    settings = model.n, checks.choice(kind, "curvature", KINDS), checks.number(damping, "damping")
    rows, fitted = Batches(model, rest), None
    if given is not None:
        retrained, reference = model._adopt(given, rest), "the given retrained model"
    elif (fitted := model._retrained(gone, rest)) is not None:
        retrained, reference = fitted, "retraining from the original model"
    else:
        # The identity is a baseline for the forecast; it would not estimate retraining.
        usable = settings[0], "ggn" if kind == "identity" else kind, settings[2]
        theta = newton(model, Curvature(Linearised(rows, model._theta), *usable), None)[0]
        retrained, reference = model._moved(theta, rest, ESTIMATE), ESTIMATE
    h = Curvature(Linearised(rows, retrained._theta), *settings, fitted)
    small = len(gone) * model._width * model._theta.size <= BATCH and h.factor is not None
    local = (Dense if small else MatrixFree)(model, retrained, reference, gone, rest, h)
    if given is not None:
        _check_penalty(model, rest, retrained._theta, local.leftover)
    return local
