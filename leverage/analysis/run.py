"""Really optimise a method's objective, and record how far the model is from retraining."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from leverage.analysis.local import Local, rms
from leverage.analysis.objective import HUGE, DivergedError, Objective, Stretch, objective_of
from leverage.data.tables import Tabular
from leverage.errors import PrecisionError
from leverage.linalg.arrays import Array, frozen, gaussian
from leverage.methods import Method, Newton
from leverage.models.base import Model
from leverage.models.optimisers import Optimiser

DIVERGED = 1e8
"""A run has diverged once its gap is this many times the size of its outputs."""
CONVERGED = 1e-8
"""A run has converged once its gradient has fallen to this share of its largest."""


@dataclass(frozen=True, eq=False, repr=False)
class Run(Tabular):
    """From `Split.run`: a trace, with one entry for each recorded step.

    Attributes:
        status: "converged", "unfinished", or "diverged". A run that diverges stops, and keeps
            the steps before that.
        kind: "observed", or "exact" for the closed form of `Split.forecast_run`.
        reference: Where the retrained model came from.
        lr: The learning rate.
        model: The model at the last recorded step.
        best_step, best_model: Where the RMS gap over all training rows was smallest.
        steps: The step numbers, from 0.
        forget_loss: The mean loss of the forget rows.
        rms_forget, rms_retain: The gaps from the retrained model.
        gradient: The norm of the objective's gradient over all rows.
    """

    method: Method
    status: str
    kind: str
    reference: str
    lr: float
    model: Model
    best_step: int
    best_model: Model
    steps: Array
    forget_loss: Array
    rms_forget: Array
    rms_retain: Array
    gradient: Array

    @property
    def diverged(self) -> bool:
        return self.status == "diverged"

    @classmethod
    @np.errstate(all="ignore")  # overflow is divergence, which the result reports
    def _of(
        cls, local: Local, method: Method, stretches: Iterable[Stretch], lr: float, kind: str
    ) -> "Run":
        parts: list[Array] = []
        status, counts, least = "unfinished", [len(local.gone), len(local.rest)], np.inf
        size = float(rms(local.at_forget.outputs) + rms(local.delta))
        try:
            for steps, thetas, figures in stretches:
                size += 0.0 if parts else figures[2, 0]
                sound = np.isfinite(figures).all(0) & (figures[1:3].max(0) <= DIVERGED * size)
                sound[0] |= not parts  # the start is always kept
                if count := len(steps) if sound.all() else int(sound.argmin()):
                    distances = counts @ figures[1:3, :count] ** 2
                    if distances[place := distances.argmin()] < least or not parts:
                        least, best = distances[place], (int(steps[place]), thetas[place])
                    last = int(steps[count - 1]), thetas[count - 1]
                    parts.append(np.vstack([steps, figures])[:, :count])
                if count < len(steps):
                    raise DivergedError
        except DivergedError:
            if not parts:
                raise PrecisionError(
                    f"A forget row's loss is above {HUGE:g} before the run starts. Rescale y."
                ) from None
            status = "diverged"
        steps, *trace = frozen(np.hstack(parts))
        settled = isinstance(method, Newton) or trace[-1][-1] <= CONVERGED * trace[-1].max()
        if settled and status == "unfinished":
            status = "converged"

        def model(step: int, theta: Array) -> Model:
            origin = f"step {step} of a run of {method!r}"
            return local.original._moved(theta.copy(), local.rest, origin)

        return cls(
            method, status, kind, local.reference, lr, model(*last), best[0], model(*best),
            frozen(steps.astype(int)), *trace,
        )  # fmt: skip

    def _title(self) -> str:
        ending = f"{self.status} after step {self.steps[-1]}"
        if self.diverged:
            ending += " (rho is past its limit, or lr is too large)"
        return (
            f"Run of {self.method!r} ({self.kind}, against {self.reference}): {ending}; "
            f"closest to retraining at step {self.best_step}"
        )

    def _columns(self) -> dict[str, Array]:
        names = ("forget_loss", "rms_forget", "rms_retain", "gradient")
        return {"step": self.steps} | {name: getattr(self, name) for name in names}


def safe_rate(local: Local) -> float:
    """About 1 / λ_max(H_r), at which gradient descent on R is stable, by power iteration."""
    theta = local.retrained._theta
    vector, curvature = gaussian(*theta.shape), local.retain_curvature()
    for _ in range(12):
        vector = vector / np.linalg.norm(vector)
        vector = curvature(vector) + local.original._penalise(vector)
        if not vector.any():
            return 1.0
    return float(local.original.n / np.linalg.norm(vector))


def optimise(
    local: Local,
    method: Method,
    theta: Array,
    recorded: Array,
    optimiser: Optimiser,
    batch_size: int | None,
    rng: np.random.Generator,
) -> Iterator[Stretch]:
    """The `recorded` steps of a run on R − rho F."""
    objective = (objective_of if batch_size is None else Objective)(local, method)
    wanted, last = set(recorded.tolist()), int(recorded[-1])
    records: list[tuple[int, Array, Any, Any]] = []

    def stretch() -> Stretch:
        steps, thetas, squares, notes = zip(*records, strict=True)
        records.clear()
        figures = np.vstack([objective.figures(notes), np.sqrt(squares)])
        return Stretch(np.array(steps), thetas, figures)

    try:
        for step in range(last + 1):
            if batch_size is None or step in wanted:
                gradient, note = objective.at(theta)
            if step in wanted:
                records.append((step, theta, np.vdot(gradient, gradient), note))
                if len(records) == objective.length or step == last:
                    yield stretch()
            if step == last:
                break
            if isinstance(method, Newton):
                theta = local.theta(local.newton(method.retain_free).steps[0])
                continue
            if batch_size is not None:
                gradient = objective.drawn(theta, batch_size, rng)
            theta = theta - objective.free(optimiser(gradient))
    except Exception:
        if records:  # they may show that the run had diverged before a method's weights failed
            yield stretch()
        raise
