"""One picture for each kind of result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from leverage.analysis.leave_out import LeaveOut
from leverage.analysis.path import RidgePath
from leverage.analysis.run import Run
from leverage.analysis.sweep import Sweep
from leverage.data.tables import quality
from leverage.linalg.arrays import Array
from leverage.reporting import drawing
from leverage.reporting.drawing import COLOURS
from leverage.reporting.report import Report

WIDE = 30
"""Values whose largest is this many times their smallest go on a logarithmic axis."""
LABELLED = 5
"""The most influential rows, which an influence plot names."""


def _wide(*series: Array) -> bool:
    values = np.concatenate(series)
    values = values[np.isfinite(values) & (values > 0)]
    return bool(len(values) and values.max() > WIDE * values.min())


def _trace(ax: Any, x: Array, result: Sweep | Run, order: Array | slice) -> list[Any]:
    """Both gaps and their bounds on the left axis, and the forget loss on the right."""
    series = {
        (rows, prefix): values[order]
        for rows in ("forget", "retain")
        for prefix in ("rms", "bound")
        if np.isfinite(values := getattr(result, f"{prefix}_{rows}", np.empty(0))).any()
    }
    loss, right, lines = result.forget_loss[order], ax.twinx(), []
    dots = {"marker": "o", "markersize": 3} if np.isfinite(loss).sum() <= 25 else {}
    for (rows, prefix), values in series.items():
        style = {"label": f"{rows} gap", "lw": 2, **dots}
        if prefix == "bound":
            style = {"label": f"{rows} bound", "lw": 1, "ls": ":"}
        lines += ax.plot(x, values, color=COLOURS[rows], **style)
    lines += right.plot(x, loss, "--", color=COLOURS["loss"], label="forget loss (right)", **dots)
    for axis, drawn in ((ax, list(series.values())), (right, [loss])):
        if drawn and _wide(*drawn):
            axis.set_yscale("log", nonpositive="mask")
    ax.set_ylabel("RMS gap from retraining")
    right.set_ylabel("forget loss")
    return lines


def _title(ax: Any, what: str, result: Sweep | Run, remark: str) -> None:
    ax.set_title(" ")
    drawing.literal(ax.title, type(result.method).__name__, f" {what} ({remark})")


def _sweep(sweep: Sweep, ax: Any) -> None:
    order = np.argsort(sweep.rhos)
    rhos, limit = sweep.rhos[order], sweep.rho_max
    lines = _trace(ax, rhos, sweep, order)
    ax.update_datalim(np.c_[rhos, np.ones(len(rhos))], updatey=False)
    # Rhos spaced by ratios have their median far below their middle.
    if len(rhos) and rhos[0] > 0 and _wide(rhos) and np.median(rhos) < rhos[-1] / 5:
        ax.set_xscale("log")
    if limit is not None and limit < np.inf:
        near = len(rhos) and limit <= rhos[-1] * (1e3 if ax.get_xscale() == "log" else 3)
        style = {"color": "#c62828", "lw": 1.2, "label": f"rho_max = {limit:.4g}"}
        # A distant limit would squeeze the curves, so it is only named.
        lines += [ax.axvline(limit, **style)] if near else ax.plot([], [], " ", **style)
        ax.autoscale_view()
        if near:
            left, right = ax.get_xlim()
            ax.axvspan(limit, right, color="#c62828", alpha=0.07, lw=0)
            ax.set_xlim(left, right)
    ax.set_xlabel("rho")
    _title(ax, "sweep", sweep, quality(sweep.exact))
    drawing.legend(ax, lines, 3 if len(lines) > 4 else 2)


def _run(run: Run, ax: Any) -> None:
    lines = _trace(ax, run.steps, run, slice(None))
    label = f"closest to retraining: step {run.best_step:,}"
    lines.append(ax.axvline(run.best_step, color=COLOURS["test"], lw=1.2, label=label))
    ax.set_xlabel("step")
    ax.locator_params(axis="x", integer=True)
    _title(ax, "run", run, f"{run.kind}, {run.status}")
    drawing.legend(ax, lines, 2)


def _report(report: Report, ax: Any) -> None:
    report._draw(ax)
    ax.set_title(f"Audit against {report.reference}")


def _leave_out(out: LeaveOut, ax: Any) -> None:
    """Residual against leverage; Cook's distance itself where a row has no one residual."""
    cook, kind = out._worst, "groups" if out.grouped else "rows"
    residuals = not out.grouped and out.model._flat
    y = out.studentized if residuals else cook
    shown = np.flatnonzero(np.isfinite(y) & np.isfinite(cook))
    top = shown[np.argsort(-cook[shown], kind="stable")[:LABELLED]]
    areas = 8 + 300 * cook / (cook[shown].max(initial=0.0) or 1.0) if residuals else 0 * cook + 20
    for which, rows, alpha in ((np.setdiff1d(shown, top), "retain", 0.45), (top, "forget", 0.7)):
        style = {"color": COLOURS[rows], "alpha": alpha, "lw": 0, "rasterized": len(which) > 5000}
        ax.scatter(out.hat[which], y[which], areas[which], **style)
    ax.margins(0.08)
    ax.locator_params(axis="x", nbins=5)
    drawing.name_points(ax, out.ids[top], out.hat[top], y[top], np.sqrt(areas[top]) / 2)
    if residuals:
        ax.axhline(0, color="0.7", lw=0.8, zorder=0)
    ax.set_ylabel(
        "studentised residual (area: Cook's distance)" if residuals else "Cook's distance"
    )
    missing = len(y) - len(shown)
    ax.set_xlabel("leverage (hat)" + f"; not shown, being undefined: {missing:,}" * bool(missing))
    ax.set_title(f"Influence of {len(y):,} {kind} ({quality(out.exact)})")


def _path(path: RidgePath, ax: Any) -> None:
    order = np.argsort(path.alphas)
    alphas, errors = path.alphas[order], path.errors[order]
    ax.plot(alphas, errors, color=COLOURS["retain"], marker="o", markersize=3)
    label = f"best alpha = {path.best_alpha:.4g}"
    best = ax.plot(path.best_alpha, errors.min(), "o", color=COLOURS["forget"], label=label)
    if _wide(alphas) and alphas[0] > 0:
        ax.set_xscale("log")
    elif _wide(alphas):  # linear below the least positive alpha, so that 0 has a place
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(alphas[alphas > 0][0])))
    if _wide(errors) and errors.all():
        ax.set_yscale("log")
    ax.autoscale_view()
    ax.set(xlabel="alpha", ylabel="held-out mean squared error")
    ax.set_title(f"Leave-{'group' if path.grouped else 'one'}-out error ({quality(path.exact)})")
    drawing.legend(ax, best, 1)


DRAW: dict[type, Callable[[Any, Any], None]] = {
    Sweep: _sweep,
    Run: _run,
    Report: _report,
    LeaveOut: _leave_out,
    RidgePath: _path,
}


def plot(result: Any, ax: Any = None) -> Any:
    """Draw a sweep, a run, a report, a leave-out or a ridge path, and return the Matplotlib axes.

    Args:
        result: From `split.sweep`, `split.run`, `audit`, `leave_out` or `ridge_path`.
        ax: The axes to draw on; by default those of a new pyplot figure.

    >>> import leverage as lv
    >>> from matplotlib.figure import Figure
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> lv.plot(split.sweep([0.25, 0.5, 0.75]), ax=Figure().subplots()).get_title()
    'GradDiff sweep (exact)'
    """
    if type(result) not in DRAW:
        kinds = ", ".join(kind.__name__ for kind in DRAW)
        raise TypeError(f"result must be one of {kinds}; got a {type(result).__name__}.")
    if ax is not None and not isinstance(ax, drawing.matplotlib("axes").Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, got a {type(ax).__name__}.")
    axes = drawing.matplotlib("pyplot").subplots(layout="constrained")[1] if ax is None else ax
    DRAW[type(result)](result, axes)
    if ax is None and isinstance(result, Report):
        drawing.fit_height(axes)
    return axes
