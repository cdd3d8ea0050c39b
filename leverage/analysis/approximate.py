"""What the dense and the matrix-free local approximation share."""

import numpy as np

from leverage.analysis.curvature import DENSE, Curvature, explained, flat
from leverage.analysis.evidence import Evidence
from leverage.analysis.local import Local, Points, Push, without
from leverage.data.rows import Rows
from leverage.linalg import krylov
from leverage.linalg.arrays import Array, check_size, gaussian
from leverage.linalg.spectrum import Spectrum
from leverage.models.base import Model
from leverage.models.linearised import Batches, Linearised

ESTIMATE = "a Newton estimate of retraining"


def newton(
    original: Model, rest: Batches, kind: str, damping: float, gone: Linearised | None = None
) -> tuple[Array, float]:
    """Statement 23, and the solve's residual; retain-free if given the forget rows at θ*."""
    # The identity is a baseline for forecasts; it would not estimate retraining.
    kind = "ggn" if kind == "identity" else kind
    h = Curvature(Linearised(rest, original._theta), original.n, kind, damping)
    step, residual = h.solve(-h.leftover if gone is None else gone.gradient())
    return original._theta + step, residual


class Approximate(Local):
    """A model that is not ridge, at its reference (statements 24 to 28)."""

    def __init__(
        self,
        original: Model,
        retrained: Model,
        reference: str,
        gone: Rows,
        rest: Rows,
        h: Curvature,
    ) -> None:
        self.original, self.retrained, self.gone, self.rest = original, retrained, gone, rest
        self.reference = original._qualified(reference)
        self.trained, self.h = reference != ESTIMATE, h
        self.at_retain, self.retain_rows = h.rows, h.rows.batches
        self.outputs = self.at_forget.outputs
        self.targets, self.weights = self.forget_rows.targets, self.forget_rows.weights
        self._busy: tuple[float, Array] | None = None
        self.leftover = h.leftover

    def newton(self, retain_free: bool) -> Points:
        self.check_trained("A gap for lv.Newton")
        gone = self.at_original if retain_free else None
        theta, residual = newton(self.original, self.retain_rows, self.h.kind, self.h.damping, gone)
        return Points((theta - self.retrained._theta)[None], np.inf, np.array([residual]))

    def check_push(self, push: Push) -> None:
        inert = self.original._inert
        if push.fixed is not None and inert and self.away[-inert:].any():
            raise ValueError(
                "lv.Projected keeps part of the original model, so its forecast needs a retrained "
                "model with the same batch-norm statistics. Use split.run, or retrain with those "
                "layers in eval mode."
            )

    def busiest(self, energy: float) -> Array:
        if self._busy is None or self._busy[0] != energy:
            self._busy = energy, self._busiest(energy)
        return self._busy[1]

    def _busiest(self, energy: float) -> Array:
        size = self.original._theta.size
        if size <= 2 * DENSE:
            spectrum = Spectrum.of_matrix(self.at_retain.gauss_newton())
            return spectrum.basis[:, : spectrum.leading(energy, spectrum.values.sum())]
        times, count = flat(self.retain_curvature(), self.original._theta.shape), 16
        while True:
            check_size((size, 4 * count), "The fixed directions", "Lower energy in lv.Projected.")
            with explained(self.original):
                spectrum = Spectrum(*krylov.leading(times, gaussian(size), count, 1e-4))
            # The trace of what is left has a small variance, so a few random probes give it.
            rest, rng = 0.0, np.random.default_rng(0)
            for _ in range(16):
                probe = without(spectrum.basis, rng.choice([-1.0, 1.0], size))
                rest += probe @ times(probe) / 16
            needed = spectrum.leading(energy, spectrum.values.sum() + rest)
            if needed <= count or count == size - 1:
                return spectrum.basis[:, :needed]
            count = min(3 * count, size - 1)

    def push(self, step: Array, x: Array) -> Array:
        return self.original._tape(self.retrained._theta, x).push(step)

    def push_forget(self, steps: Array) -> Array:
        return np.array([self.at_forget.push(step) for step in steps])

    def push_retain(self, step: Array) -> Array:
        return self.at_retain.push(step)

    def preconditioner(self) -> krylov.Operator | None:
        return self.h.precondition

    def evidence(self, points: Points, rho: float, weights: Array) -> Evidence:
        step, sizes = points.steps[0], np.zeros(2)
        for rows in (self.at_forget, self.at_retain):
            linear = rows.push(step)
            real = Linearised(rows.batches, self.theta(step)).outputs - rows.outputs
            sizes += np.square(real - linear).sum(), np.square(linear).sum()
        leftover = float(np.linalg.norm(self.leftover))
        force = float(np.linalg.norm(self.at_forget.gradient((rho or 1.0) * weights)))
        return Evidence(
            reference=self.reference,
            curvature=self.h.kind,
            damping=self.h.damping,
            solver_residual=float(points.residuals[0]),
            gradient=leftover / self.original.n,
            gradient_share=leftover / (force + 1e-300),
            rho_ratio=rho / (points.limit or np.inf),
            linearisation_error=float(sizes[0] / (sizes[1] + 1e-300)) ** 0.5,
        )
