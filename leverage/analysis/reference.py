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


def _apparent_alpha(model: Model, theta: Array, leftover: Array) -> float:
    """The penalty at which θ is nearly stationary, if there is one; otherwise the model's own.

    Training at another alpha leaves a gradient along θ (statement 1). So does stopping before
    unused weights have decayed, but then the gradient of the loss alone does not lie along θ.
    """
    pull = model._penalise(theta)
    if (count := np.count_nonzero(pull)) < 2:
        return model.alpha
    excess = float(np.vdot(leftover, pull) / np.vdot(pull, pull))
    across = np.linalg.norm(leftover - excess * pull) / np.linalg.norm(pull)
    # Among few parameters, only a very small angle is unlikely to come about by chance.
    angle = min(1 / 3, 1e-6 ** (1 / (count - 1)))
    aligned = across < angle * min(abs(excess), max(abs(1 - excess), 3e-3)) and excess < 1.001
    return model.alpha * max(1 - excess, 0.0) if aligned else model.alpha


def _check_penalty(model: Model, rest: Rows, alpha: float, source: str) -> None:
    # Keeping lam in place of alpha is off by the forgotten share of the rows.
    if abs(alpha - model.alpha) > model.alpha * max(0.1 * (1 - len(rest) / model.n), 1e-5):
        raise ValueError(
            f"{source} trained with alpha ≈ {alpha:.6g}, but the original has alpha = "
            f"{model.alpha:.6g}. Retrain with that alpha, which on the mean loss of the "
            f"{len(rest)} retained rows is lam = {model.alpha / len(rest):.6g}."
        )


def approximate(
    model: Model, gone: Rows, rest: Rows, given: Any, kind: str, damping: float
) -> Approximate:
    """Linearise at the caller's retrained model, else at our own, else at the Newton estimate."""
    kind, damping = checks.choice(kind, "curvature", KINDS), checks.number(damping, "damping")
    fitted = model._retrained(gone, rest) if given is None else None
    rows = Batches(model, rest)
    if given is not None:
        retrained, reference = model._adopt(given, rest), "the given retrained model"
        if isinstance(given, Model):
            _check_penalty(model, rest, given.alpha, "retrained was")
            reference = ESTIMATE if given._origin == ESTIMATE else reference
    elif fitted is not None:
        retrained, reference = fitted, "retraining from the original model"
    else:
        theta = newton(model, rows, kind, damping)[0]
        retrained, reference = model._moved(theta, rest, ESTIMATE), ESTIMATE
    h = Curvature(Linearised(rows, retrained._theta), model.n, kind, damping, fitted)
    if given is not None and reference != ESTIMATE:
        alpha = _apparent_alpha(model, retrained._theta, h.leftover)
        _check_penalty(model, rest, alpha, "The gradient of retrained shows that it was")
    small = len(gone) * model._width * model._theta.size <= BATCH and h.factor is not None
    return (Dense if small else MatrixFree)(model, retrained, reference, gone, rest, h)
