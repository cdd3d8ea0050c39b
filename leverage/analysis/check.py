"""A forecast against the true stationary point, with the errors of statement 27 told apart."""

from dataclasses import dataclass

import numpy as np

from leverage.analysis.curvature import explained, flat
from leverage.analysis.forecast import projector, slopes_at, weights_at
from leverage.analysis.gap import Gap
from leverage.analysis.local import Local, rms
from leverage.analysis.run import Run
from leverage.data.tables import cell
from leverage.errors import UnstableError
from leverage.linalg import krylov
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.continuation import Expand, Expansion, follow
from leverage.methods import Newton, Projected, Reweighting
from leverage.models.base import Model
from leverage.models.linearised import Linearised


def _objective(
    local: Local, method: Reweighting | Projected, tolerance: float
) -> tuple[Expand, Array]:
    """The true objective as a function of the step from the reference, and where that starts.

    Its solves stop at this relative residual.
    """
    model, origin = local.original, local.retrained._theta
    free = projector(local, method)
    known, plain = local.preconditioner(), local.retain_curvature()
    size = krylov.typical(flat(lambda v: plain(v) + model._penalise(v), origin.shape), origin.size)
    precondition = known and krylov.confined(known, free, 1 / size)

    def expand(step: Array, rho: float) -> Expansion:
        forget, retain = (
            Linearised(rows, origin + step) for rows in (local.forget_rows, local.retain_rows)
        )
        losses = forget.losses
        weight, slope = weights_at(local, method, losses), slopes_at(local, method, losses)
        h, f = retain.curvature(hessian=True), forget.curvature(weight, slope, hessian=True)
        times = flat(lambda v: h(v) + model._penalise(v) - rho * f(v), origin.shape)
        times = krylov.confined(times, free, size)
        force = free(forget.gradient(weight))
        return Expansion(
            free(retain.gradient() + model._penalise(origin + step)) - rho * force,
            force,
            lambda v: krylov.solve(times, v.ravel(), precondition, tolerance).reshape(v.shape),
        )

    return expand, local.away - free(local.away)


def _correlation(a: Array, b: Array) -> float:
    a, b = a - a.mean(), b - b.mean()
    scale = rms(a) * rms(b)
    return float((a * b).mean() / scale) if scale else np.nan


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """From `Split.check`. Errors are RMS distances, relative to the RMS of the observed gap.

    Attributes:
        gap: The forecast.
        model: The model at the true stationary point.
        forget, retain: Its observed gaps, shaped like outputs.
        correlation_forget, correlation_retain: Pearson's, of the forecast with the observed gap.
        error_forget, error_retain: The errors of the forecast.
        linearisation_error: Over all rows, the error that a forecast with exact Hessians has too.
        curvature_error: The distance of this forecast from that one. Both are NaN if rho is past
            that forecast's limit.
        optimiser_error: The distance of the given run's model from the stationary point, or None.

    >>> import numpy as np, leverage as lv
    >>> X = np.random.default_rng(0).normal(size=(40, 2))
    >>> model = lv.mlp(X, np.sin(X[:, 0]), hidden=(2,), lam=0.01)
    >>> split = lv.split(model, [0, 1], curvature="hessian")
    >>> split.check(lv.GradDiff(split.rho_max / 100)).error_forget < 0.01
    True
    """

    gap: Gap
    model: Model
    forget: Array
    retain: Array
    correlation_forget: float
    correlation_retain: float
    error_forget: float
    error_retain: float
    linearisation_error: float
    curvature_error: float
    optimiser_error: float | None

    @classmethod
    def _of(cls, local: Local, gap: Gap, run: Run | None) -> "Check":
        method, origin, m = gap.method, local.retrained._theta, len(local.gone)
        if isinstance(method, Newton):
            raise TypeError("lv.Newton has no stationary point to follow. Audit its gap.model.")
        if run is not None and repr(getattr(run, "method", None)) != repr(method):
            got = getattr(run, "method", run)
            raise ValueError(f"run must come from split.run({method!r}); got one of {got!r}.")
        # Each step of Newton's method corrects the last one's solve, so these may be rough.
        expand, start = _objective(local, method, 1e-4)
        floor = 1e-7 * np.linalg.norm(gap.model._theta - origin) + 1e-12 * np.linalg.norm(origin)
        with explained(local.original), np.errstate(all="ignore"):
            try:
                points, end = follow(
                    expand, start, np.array([method.rho]), 1e-4, float(floor), resolution=0.01
                )
            except np.linalg.LinAlgError as failure:
                raise UnstableError(
                    f"Newton's method finds no strict minimum next to {local.reference}, so there "
                    "is no stationary point to follow. Train the reference further. A ReLU "
                    "network's minima lie on kinks: compare with split.run(start='retrained').",
                    0.0,
                ) from failure
            if end is not None:
                raise UnstableError(
                    f"The true stationary point of {method!r} ends near rho = {end:.2g}, before "
                    "the forecast does. Check a smaller rho.",
                    float(end),
                )
            first = _objective(local, method, 1e-6)[0](start, method.rho)
            try:
                best = start - first.solve(first.gradient)
            except krylov.NegativeCurvatureError:  # the true branch outlives this forecast
                best = np.full(start.shape, np.nan)
        parts = (local.at_forget, local.at_retain)

        def moved(theta: Array) -> Array:
            return np.concatenate([Linearised(p.batches, theta).outputs - p.outputs for p in parts])

        def error(difference: Array, rows: slice = slice(None)) -> float:
            return float(rms(difference[rows]) / (rms(observed[rows]) + 1e-300))

        observed, ideal = moved(origin + points[0]), np.concatenate([p.push(best) for p in parts])
        forecast = np.concatenate([gap.forget, gap.retain]).reshape(observed.shape)
        shaped = frozen(local.original._shaped(observed))
        return cls(
            gap,
            local.original._moved(origin + points[0], local.rest, f"unlearned by {method!r}"),
            shaped[:m],
            shaped[m:],
            _correlation(forecast[:m], observed[:m]),
            _correlation(forecast[m:], observed[m:]),
            error(forecast - observed, slice(m)),
            error(forecast - observed, slice(m, None)),
            error(ideal - observed),
            error(forecast - ideal),
            None if run is None else error(moved(run.model._theta) - observed),
        )

    def __repr__(self) -> str:
        return (
            f"Forecast of {self.gap.method!r} against the observed stationary point\n"
            f"  reference: {self.gap.reference}\n"
            f"  forget: correlation {self.correlation_forget:.4f}, error {self.error_forget:.2g}\n"
            f"  retain: correlation {self.correlation_retain:.4f}, error {self.error_retain:.2g}\n"
            f"  errors: linearisation {self.linearisation_error:.2g}, curvature "
            f"{self.curvature_error:.2g}, optimiser {cell(self.optimiser_error)}"
        )
