"""What an approximate result carries, so that its reader can judge it."""

from dataclasses import dataclass
from typing import Self

DOUBTFUL = 0.1
"""The gradient share, or the linearisation error, above which a forecast is in doubt."""


class Estimate(float):
    """A number with an error bar.

    Attributes:
        error: About two standard errors, or a solver's residual; 0 for a direct computation.
    """

    error: float

    def __new__(cls, value: float, error: float = 0.0) -> Self:
        self = super().__new__(cls, value)
        self.error = float(error)
        return self

    def __repr__(self) -> str:
        return f"{self:.6g} ± {self.error:.1g}" if self.error else float.__repr__(self)


@dataclass(frozen=True)
class Evidence:
    """Why to trust, or to doubt, a local approximation. Smaller is better throughout.

    Attributes:
        reference: Where the retrained model came from.
        curvature: "ggn", "hessian" or "identity".
        damping: What was added to the diagonal of H_r.
        solver_residual: The relative residual of the linear solve; 0 for a direct one.
        gradient: ‖∇R‖ at the reference, which is 0 at a true minimum (statement 28).
        gradient_share: ‖∇R‖ over the method's push ‖rho ∇F‖. From about 0.1 upward, the gap
            shows the unfinished training of the reference as much as the method.
        rho_ratio: rho / rho_max.
        linearisation_error: The distance of the forecast from a real forward pass of the
            unlearned model, relative to the forecast, over all training rows.

    >>> import leverage as lv
    >>> model = lv.mlp([[0.0], [1.0], [2.0]], [0.0, 1.0, 1.5], hidden=(2,), lam=0.1)
    >>> lv.split(model, [2]).gap(lv.GradDiff(0.001)).evidence.doubts
    ()
    """

    reference: str
    curvature: str
    damping: float
    solver_residual: float
    gradient: float
    gradient_share: float
    rho_ratio: float
    linearisation_error: float

    @property
    def doubts(self) -> tuple[str, ...]:
        """What these figures say against the forecast, each with its remedy."""
        found = {
            "the reference is far from stationary, so train it further with the same penalty": (
                self.gradient_share
            ),
            "the step is too long to linearise, so trust split.run instead": (
                self.linearisation_error
            ),
        }
        return tuple(doubt for doubt, figure in found.items() if not figure <= DOUBTFUL)

    def __str__(self) -> str:
        figures = ", ".join(
            f"{name.replace('_', ' ')}: {value if isinstance(value, str) else format(value, '.2g')}"
            for name, value in vars(self).items()
        )
        return "; doubt: ".join([figures, *self.doubts])
