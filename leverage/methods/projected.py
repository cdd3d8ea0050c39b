"""Unlearning confined to the directions that the retained rows barely use."""

from dataclasses import dataclass

from leverage.data import checks


@dataclass(frozen=True)
class Projected:
    """Minimise R − rho F from the original model, with its busiest directions fixed (statement 22).

    Its gap does not vanish as rho goes to 0, and `gap.rho_max` is its own stability limit.

    Attributes:
        rho: The weight of the forget term.
        energy: The fixed directions are the fewest top eigenvectors of the retained rows'
            Gauss-Newton curvature, without the penalty, that hold this share of its trace.

    >>> import leverage as lv
    >>> model = lv.ridge([[3.0, 0.0], [0.0, 1.0], [1.0, 1.0]], [3.0, 1.0, 0.0], intercept=False)
    >>> split = lv.split(model, [2])
    >>> round(split.rho_max, 4), round(split.gap(lv.Projected(0.5, energy=0.8)).rho_max, 4)
    (1.6667, 2.0)
    """

    rho: float = 1.0
    energy: float = 0.9

    def __post_init__(self) -> None:
        checks.number(self.rho, "rho")
        checks.number(self.energy, "energy", most=1.0)

    def __repr__(self) -> str:
        return f"Projected(rho={self.rho:g}, energy={self.energy:g})"
