"""Really optimise a method's objective, and record how far the model is from retraining."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leverage.analysis.forecast import projector, weights_at
from leverage.analysis.local import Local, rms
from leverage.data.tables import Tabular
from leverage.linalg.arrays import Array, frozen, gaussian
from leverage.methods import Method, Newton
from leverage.models.base import Model
from leverage.models.linearised import Linearised
from leverage.models.optimisers import Optimiser

DIVERGED = 1e8
"""A run has diverged once its gap is this many times the size of its outputs."""
CONVERGED = 1e-8
"""A run has converged once its gradient has fallen to this share of its largest."""


class State(NamedTuple):
    step: int
    theta: Array
    forget_loss: float
    rms_forget: float
    rms_retain: float
    gradient: float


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
        cls, local: Local, method: Method, states: Iterable[State], lr: float, kind: str
    ) -> "Run":
        def distance(state: State) -> float:
            return len(local.gone) * state.rms_forget**2 + len(local.rest) * state.rms_retain**2

        states, status = iter(states), "unfinished"
        best = last = next(states)
        trace = [(last.step, *last[2:])]
        size = float(rms(local.at_forget.outputs) + rms(local.delta)) + last.rms_retain
        for state in states:
            if not (np.max(state[3:5]) <= DIVERGED * size and np.isfinite(state[2:]).all()):
                status = "diverged"
                break
            trace.append((state.step, *state[2:]))
            best, last = min(best, state, key=distance), state
        steps, *figures = frozen(np.array(trace).T)
        settled = isinstance(method, Newton) or last.gradient <= CONVERGED * figures[-1].max()
        if settled and status == "unfinished":
            status = "converged"

        def model(state: State) -> Model:
            origin = f"step {state.step} of a run of {method!r}"
            return local.original._moved(state.theta.copy(), local.rest, origin)

        return cls(
            method, status, kind, local.reference, lr, model(last), best.step, model(best),
            frozen(steps.astype(int)), *figures,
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
) -> Iterator[State]:
    """The states of a run on R − rho F at the `recorded` steps."""
    model, n, m = local.original, local.original.n, len(local.gone)
    free = projector(local, method)

    def draw(total: int) -> Array:
        return np.sort(rng.choice(total, min(batch_size or total, total), replace=False))

    wanted = set(recorded.tolist())
    for step in range(recorded[-1] + 1):
        forget = Linearised(local.forget_rows, theta)
        if not forget.losses.max() < 1e100:
            yield State(step, theta, np.inf, np.inf, np.inf, np.inf)
            return
        weights = method.rho * weights_at(local, method, forget.losses)
        if batch_size is None or step in wanted:
            gradient, rms_retain = local.retained(theta)
            gradient = free(gradient - forget.gradient(weights)) / n
        if step in wanted:
            loss, rms_forget = forget.losses.mean(), rms(forget.outputs - local.at_forget.outputs)
            size = float(np.linalg.norm(gradient))
            yield State(step, theta, float(loss), float(rms_forget), rms_retain, size)
        if isinstance(method, Newton):
            theta = local.theta(local.newton(method.retain_free).steps[0])
            continue
        if batch_size is not None:
            # Each part is scaled up to its whole set, so that the gradient is unbiased.
            block, drawn = local.rest.take(draw(n - m)), np.bincount(draw(m), minlength=m)
            tape = model._tape(theta, block.x)
            delta = block.weighted(model._loss.gradient(tape.outputs, block.y))
            gradient = (n - m) / len(delta) * tape.pull(delta) + model._penalise(theta)
            gradient = free(gradient - forget.gradient(weights * drawn * m / drawn.sum())) / n
        theta = theta - free(optimiser(gradient))
