"""One Newton step on the retained objective."""

from dataclasses import dataclass
from typing import ClassVar

from leverage.data import checks


@dataclass(frozen=True)
class Newton:
    """θ* − H_r⁻¹∇R(θ*) from the original model θ*, which for ridge is retraining (statement 23).

    Attributes:
        retain_free: Use ∇F(θ*) for −∇R(θ*), which is the same if θ* is stationary. The step is
            then θ* + H⁻¹J_fᵀ(I − B J_f H⁻¹J_fᵀ/n)⁻¹δ/n: only the curvature H of all rows is needed.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [2.0], [3.0]], [0.0, 1.0, 5.0]), [2])
    >>> split.gap(lv.Newton()).rms_forget
    0.0
    """

    retain_free: bool = False
    rho: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        checks.flag(self.retain_free, "retain_free")

    def __repr__(self) -> str:
        return f"Newton({'retain_free=True' if self.retain_free else ''})"
