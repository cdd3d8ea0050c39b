"""A model's rows divided into forget and retain: the entry to every forecast."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from leverage.analysis.check import Check
from leverage.analysis.descent import descend
from leverage.analysis.evidence import Estimate
from leverage.analysis.forecast import checked
from leverage.analysis.gap import Gap
from leverage.analysis.local import Local, Push
from leverage.analysis.modes import Modes
from leverage.analysis.reference import approximate
from leverage.analysis.ridge import Exact
from leverage.analysis.run import Run, optimise, safe_rate
from leverage.analysis.sweep import Sweep
from leverage.data import checks
from leverage.data.tables import quality
from leverage.linalg.arrays import Array, check_size, frozen
from leverage.methods import Method, Newton
from leverage.methods.graddiff import GradDiff
from leverage.models.base import Model
from leverage.models.optimisers import OPTIMISERS
from leverage.models.ridge import Ridge


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """m of a model's n rows to forget, and the rest to retain; see `split`.

    K_af = J_a H_r⁻¹ J_fᵀ is the leverage of the forget rows on the rows a. For ridge it has a row
    for each row of data; otherwise one for each output of each row.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0], [2.0]], [0, 1, 2], alpha=0, intercept=False), [2])
    >>> split.K_ff.round(6), split.K_rf.round(6).ravel(), round(split.rho_max, 6)
    (array([[6.]]), array([3., 3.]), 0.5)
    """

    _local: Local

    @property
    def model(self) -> Model:
        """The original model."""
        return self._local.original

    @property
    def retrained(self) -> Model:
        """The model without the forget rows, from which gaps are measured."""
        return self._local.retrained

    @property
    def reference(self) -> str:
        """Where `retrained` came from."""
        return self._local.reference

    @property
    def exact(self) -> bool:
        """True for ridge; False where gaps are a local approximation."""
        return self._local.exact

    @property
    def n(self) -> int:
        """The number of rows that the original model holds."""
        return self.model.n

    @property
    def forget_ids(self) -> Array:
        """The ids of the forget rows, in training order: the order of every result."""
        return self._local.gone.ids

    @property
    def retain_ids(self) -> Array:
        """The ids of the retained rows, in training order."""
        return self._local.rest.ids

    @cached_property
    def rho_max(self) -> float:
        """GradDiff has a minimum exactly for rho below this (statements 10 and 26)."""
        limit = self._local.solve(np.empty(0), Push()).limit
        assert limit is not None
        return limit

    @cached_property
    def residual_original(self) -> Array:
        """e⁺: the original model's output minus target on the forget rows; δ for a classifier."""
        return frozen(self.model._shaped(self._local.residual(original=True)))

    @cached_property
    def residual_retrained(self) -> Array:
        """e⁻: the same under the retrained model."""
        return frozen(self.model._shaped(self._local.residual(original=False)))

    @cached_property
    def K_ff(self) -> Array:
        """The self leverage."""
        self._check_kernel("K_ff", len(self._local.gone), "split.lambda_max or split.rho_max")
        return frozen(self._local.self_kernel())

    @cached_property
    def K_rf(self) -> Array:
        """The cross leverage."""
        self._check_kernel("K_rf", len(self._local.rest), "split.K_rf_norm or gap.retain")
        return frozen(self._local.cross_kernel())

    def K(self, X: Any) -> Array:
        """The leverage of the forget rows on new rows."""
        self._check_kernel("K(X)", self.model._inputs(X).shape[0], "gap.on(X)")
        return self._local.kernel(X)

    @cached_property
    def lambda_max(self) -> Estimate:
        """The largest eigenvalue of K_ff: a float, whose `error` is 0 unless it is an estimate."""
        self._local.check_kernel()
        return self._local.lambda_max()

    @cached_property
    def K_rf_norm(self) -> Estimate:
        """‖K_rf‖₂, without building K_rf."""
        self._local.check_kernel()
        return self._local.cross_norm(frobenius=False)

    @cached_property
    def K_rf_frobenius(self) -> Estimate:
        """‖K_rf‖_F, without building K_rf."""
        self._local.check_kernel()
        return self._local.cross_norm(frobenius=True)

    def modes(self, rho: float = 0.0) -> Modes:
        """The modes of K_ff, with how much GradDiff amplifies each at this rho. For ridge."""
        return Modes._of(self._local, checks.number(rho, "rho"))

    def gap(self, method: Method) -> Gap:
        """Where a method ends, relative to retraining.

        For GradDiff on ridge, Δ_a = s K_af (I − s K_ff)⁻¹ e⁻ with s = rho / n (statement 9).

        Raises:
            UnstableError: At or past the method's limit.
        """
        return Gap._of(self._local, checked(method))

    def sweep(self, rhos: Any, method: Method | None = None) -> Sweep:
        """The sizes of the gap at each of `rhos`, which replace the method's own rho."""
        return Sweep._of(self._local, GradDiff() if method is None else checked(method), rhos)

    def run(
        self,
        method: Method,
        steps: int = 200,
        lr: float | None = None,
        *,
        optimiser: str = "gd",
        batch_size: int | None = None,
        start: str = "original",
        every: int = 1,
        rng: Any = None,
    ) -> Run:
        """Really optimise the method's objective, R − rho F in means over the n rows.

        Args:
            method: `Newton` has no objective, so its run is its one step.
            steps: The number of steps.
            lr: The learning rate: by default about 1 / λ_max(H_r), or 0.001 for Adam.
            optimiser: "gd" for gradient descent, or "adam".
            batch_size: Draw this many retained rows and as many forget rows for each step; by
                default use all.
            start: From the "original" model, or from the "retrained" one.
            every: Record every so many steps, and the last. A record reads all rows.
            rng: The seed or NumPy generator that draws the batches.
        """
        method, local = checked(method), self._local
        checks.choice(optimiser, "optimiser", OPTIMISERS)
        if batch_size is not None:
            checks.count(batch_size, "batch_size")
        theta, recorded = self._schedule(start, 1 if isinstance(method, Newton) else steps, every)
        lr = self._rate(1e-3 if lr is None and optimiser == "adam" else lr)
        update, rng = OPTIMISERS[optimiser](lr), np.random.default_rng(rng)
        states = optimise(local, method, theta, recorded, update, batch_size, rng)
        return Run._of(local, method, states, lr, "observed")

    def forecast_run(
        self,
        method: GradDiff,
        steps: int = 200,
        lr: float | None = None,
        *,
        start: str = "original",
        every: int = 1,
    ) -> Run:
        """The trace of `run` for GradDiff on ridge, with no iteration (statement 17).

        Its cost grows with the recorded steps alone, and it holds past `rho_max` too.
        """
        if not (isinstance(self._local, Exact) and isinstance(method, GradDiff)):
            raise TypeError("A run has a closed form only for GradDiff on ridge; use split.run.")
        theta, recorded = self._schedule(start, steps, every)
        lr = self._rate(lr)
        states = descend(self._local, method, theta, recorded, lr)
        return Run._of(self._local, method, states, lr, "exact")

    def check(self, method: Method, *, run: Run | None = None) -> Check:
        """Test a forecast against the true stationary point, followed from the retrained model.

        Args:
            method: A reweighting method or `Projected`.
            run: A run of this method, to measure also how far an optimiser ended from that point.

        Raises:
            UnstableError: If the forecast, or the true branch, ends before the method's rho.
        """
        return Check._of(self._local, self.gap(method), run)

    def _schedule(self, start: str, steps: int, every: int) -> tuple[Array, Array]:
        checks.choice(start, "start", ("original", "retrained"))
        recorded = np.arange(0, checks.count(steps, "steps", 0), checks.count(every, "every"))
        model = self.model if start == "original" else self.retrained
        return model._theta, np.append(recorded, steps)

    def _rate(self, lr: float | None) -> float:
        return safe_rate(self._local) if lr is None else checks.number(lr, "lr", positive=True)

    def _check_kernel(self, name: str, rows: int, cheaper: str) -> None:
        local = self._local
        local.check_kernel()
        shape = (rows * local.block, len(local.gone) * local.block)
        check_size(shape, name, f"Use {cheaper}, which needs no such matrix.")

    def __repr__(self) -> str:
        limit = f", rho_max={self.rho_max:.6g}" if self.exact or "rho_max" in vars(self) else ""
        return (
            f"Split(forget {len(self._local.gone):,} of {self.n:,} rows{limit}, "
            f"{quality(self.exact)}, from {self.reference})"
        )


def split(
    model: Model,
    rows: Any,
    *,
    X: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    solver: str = "auto",
    retrained: Any = None,
    curvature: str = "ggn",
    damping: float = 0.0,
) -> Split:
    """Divide a model's n rows into m to forget and the rest to retain.

    The split holds the retrained model and K_af = J_a H_r⁻¹ J_fᵀ, where H_r is the curvature of
    the retained objective R. From these it finds where a minimiser of R − rho F ends, as gaps of
    shape (m,) and (n − m,), with a last axis if there are several outputs.

    Args:
        model: The original model.
        rows: The rows to forget: a boolean mask, or a collection of ids.
        X, y, sample_weight: For a loaded ridge model, the values of just these rows.
        solver: For ridge, the route to try first; see `ridge`.
        retrained: For other models, your own model trained without the rows, at the same alpha.
            Without it an `mlp` trains on from the original, and a PyTorch model takes the Newton
            estimate.
        curvature: For other models, H_r: "ggn" (Gauss-Newton), "hessian", or "identity".
        damping: For other models, a number to add to the diagonal of H_r.

    >>> import leverage as lv
    >>> model = lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False)
    >>> split = lv.split(model, [1])
    >>> round(split.rho_max, 6), split.sweep([0.25, 0.5, 0.75, 2.0]).rms_forget.round(6)
    (1.0, array([0.333333, 1.      , 3.      ,      nan]))
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from leverage, as lv.ridge(X, y) does; got {model!r}.")
    model._check_trained()
    gone, rest, ranks = model._divide(rows, X, y, sample_weight)
    if not len(gone):
        raise ValueError("rows selects no row, so there is nothing to split off.")
    if not isinstance(model, Ridge):
        checks.choice(solver, "solver of a model other than ridge", ("auto",))
        return Split(approximate(model, gone, rest, retrained, curvature, damping))
    if retrained is not None or damping or curvature not in ("ggn", "hessian"):
        raise ValueError(
            "A ridge split is exact, so it takes no retrained, damping or curvature="
            f"{curvature!r}. Leave them out."
        )
    return Split(Exact(model, gone, rest, ranks, solver))
