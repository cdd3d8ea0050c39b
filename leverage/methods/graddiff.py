"""Gradient difference: descend on the retained rows and ascend on the forget rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from leverage.data import checks
from leverage.data.ids import shown
from leverage.linalg.arrays import Array, frozen
from leverage.methods.reweighting import ForgetRows, Reweighting


@dataclass(frozen=True, eq=False, repr=False)
class GradDiff(Reweighting):
    """Minimise R − rho F, where F = Σ wⱼℓⱼ / n over the forget rows (statements 7 to 14).

    Attributes:
        weights: Fixed weights w ≥ 0, by default 1. A dict or a pandas Series goes by row id; an
            array has one weight for each forget row, in training order (`split.forget_ids`).

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> split.gap(lv.GradDiff(0.5)).forget, split.gap(lv.GradDiff(0.5, weights={1: 0.4})).forget
    (array([-1.]), array([-0.25]))
    """

    weights: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.weights
        if isinstance(given, Mapping) or checks.index_of(given) is not None:
            given = dict(given.items())
            if len(given) != len(self.weights):
                raise ValueError("weights has repeated labels. Pass weights.to_numpy() instead.")
            checks.weights(list(given.values()), "weights")
        elif given is not None:
            given = frozen(checks.weights(given, "weights"))
        object.__setattr__(self, "weights", given)

    def weight(self, loss: Array, rows: ForgetRows) -> Array:
        if self.weights is None:
            return np.ones(len(loss))
        if not isinstance(self.weights, dict):
            checks.same_length(self.weights, "weights", len(loss), "the forget set")
            return np.asarray(self.weights)
        try:
            return np.array([self.weights[key] for key in rows.ids], dtype=np.float64)
        except KeyError as error:
            raise ValueError(f"weights has no entry for row {shown(error.args[0])}.") from None

    @property
    def _constant(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"GradDiff(rho={self.rho:g}{'' if self.weights is None else ', weighted'})"

    __eq__, __hash__ = object.__eq__, object.__hash__  # the inherited ones would ignore the weights


def trainer_rho(forget_weight: float, retain_weight: float, *, n: int, m: int) -> float:
    """The rho of a trainer that minimises retain_weight · mean_r ℓ − forget_weight · mean_f ℓ.

    It is (forget_weight / retain_weight) (n − m) / m, where m of n rows are forgotten
    (statement 2).

    >>> import leverage as lv
    >>> lv.trainer_rho(1, 1, n=1000, m=100)
    9.0
    """
    checks.count(n, "n", least=checks.count(m, "m") + 1)
    ratio = checks.number(forget_weight, "forget_weight")
    return ratio / checks.number(retain_weight, "retain_weight", positive=True) * (n - m) / m
