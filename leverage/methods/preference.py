"""Preference losses, whose push on a row fades as its loss grows."""

from dataclasses import dataclass

import numpy as np
import scipy

from leverage.data import checks
from leverage.linalg.arrays import Array
from leverage.methods.reweighting import ForgetRows, Reweighting


@dataclass(frozen=True, repr=False)
class NPO(Reweighting):
    """Negative preference optimisation (Zhang et al. 2024): w = 2σ(−beta (ℓ − ℓ_original)).

    Attributes:
        beta: How fast a row's weight fades as its loss rises. Near 0 this is `GradDiff`.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> gap = split.gap(lv.NPO(rho=0.5, beta=0.1))
    >>> gap.forget.round(4), gap.weights.round(4)
    (array([-0.8529]), array([0.9206]))
    """

    beta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self.beta, "beta", positive=True)

    def weight(self, loss: Array, rows: ForgetRows) -> Array:
        return np.asarray(2 * scipy.special.expit(self.beta * (rows.original_loss - loss)))

    def slope(self, loss: Array, rows: ForgetRows) -> Array:
        weight = self.weight(loss, rows)
        return np.asarray(-self.beta * weight * (1 - weight / 2))


@dataclass(frozen=True, repr=False)
class SimNPO(Reweighting):
    """NPO without a reference (Fan et al. 2024): w = (2/T) σ(−beta (ℓ/T − gamma)), T tokens.

    Attributes:
        beta: How fast a row's weight fades as its loss for each token rises.
        gamma: The loss for each token at which the weight is 1 / T.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 3.0], alpha=0, intercept=False), [1])
    >>> split.gap(lv.SimNPO(rho=0.5)).saturated
    True
    """

    beta: float = 2.5
    gamma: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.number(self.beta, "beta", positive=True)
        checks.number(self.gamma, "gamma")

    def weight(self, loss: Array, rows: ForgetRows) -> Array:
        return np.asarray(
            2 * scipy.special.expit(self.beta * (self.gamma - loss / rows.tokens)) / rows.tokens
        )

    def slope(self, loss: Array, rows: ForgetRows) -> Array:
        weight = self.weight(loss, rows)
        return np.asarray(-self.beta * weight * (1 / rows.tokens - weight / 2))
