"""The pictures of the rehearsal study."""

from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from leverage.experiments.harness import Record, write_figure
from leverage.linalg.arrays import Array
from leverage.reporting import drawing

STYLES: dict[str, Record] = {
    "none": {"color": "black", "lw": 1.6},
    "rehearsal": {"color": "#d55e00", "lw": 1.6},
    "guarded": {"color": "#0072b2", "lw": 2.2, "zorder": 3},
}
CONTROLS = ("#e69f00", "#cc79a7", "#009e73", "#56b4e9", "#999999")
MOST = 12
"""The most classes that a picture names or shows."""


def write(
    out: Path, mean: Record, deviation: Record, examples: list[Record], classes: Array
) -> None:
    write_figure(_accuracy(mean["curves"], deviation["curves"]), out / "rehearsal.png")
    write_figure(_inside(mean["curves"]["none"], mean["summary"]), out / "rehearsal-inside.png")
    write_figure(_turns(np.array(mean["turns"]), examples, classes), out / "rehearsal-turns.png")


def _steps(ax: Any, steps: list[float]) -> None:
    ax.set_xscale("symlog", linthresh=20, linscale=0.8)
    ticks = [tick for tick in (0, 10, 20, 50, 100, 300, 1000, 3000) if tick <= steps[-1]]
    ax.set_xticks(ticks, map(str, ticks))
    ax.set(xlim=(0, steps[-1]), xlabel="step on task B")
    ax.minorticks_off()


def _name_ticks(axis: Any, names: Any) -> None:
    axis.set_ticks(range(len(names)), [""] * len(names))
    for label, name in zip(texts := axis.get_ticklabels(), names, strict=True):
        drawing.literal(label, name)
    axis.set_ticklabels([label.get_text() for label in texts])


def _accuracy(curves: Record, deviations: Record) -> Any:
    figure = drawing.figure(10, 4)
    for ax, task in zip(figure.subplots(1, 2, sharey=True), "ab", strict=True):
        lines = []
        for index, (name, curve) in enumerate(curves.items()):
            style = STYLES.get(name, {"color": CONTROLS[(index - 2) % len(CONTROLS)], "lw": 1.1})
            middle, width = np.array(curve[task]), np.array(deviations[name][task])
            lines += ax.plot(curve["step"], middle, **style)
            band = middle - width, middle + width
            ax.fill_between(curve["step"], *band, color=style["color"], alpha=0.12, lw=0)
        _steps(ax, curve["step"])
        ax.set(title=f"Task {task.upper()}: mean test accuracy ± deviation", ylim=(-0.02, 1.02))
    legend = figure.legend(lines, ["-"] * len(lines), loc="outside right center", frameon=False)
    for label, name in zip(legend.get_texts(), curves, strict=True):
        drawing.literal(label, name)
    return figure


def _inside(curve: Record, summary: Record) -> Any:
    figure = drawing.figure(10, 3.6)
    left, right = figure.subplots(1, 2)
    for task, colour in (("a", "#0072b2"), ("b", "#d55e00")):
        for what, style in (("logit", "-"), ("bias", "--")):
            label = f"{what}, {task.upper()}'s classes"
            left.plot(curve["step"], curve[f"{what}_{task}"], style, color=colour, label=label)
    _steps(left, curve["step"])
    left.set_title("Without rehearsal: means on task A's test rows")
    left.legend(frameon=False, fontsize="small", loc="center right")
    places = np.arange(len(summary))
    for shift, key, label in ((-0.2, "moved", "distance"), (0.2, "path", "path length")):
        values = [figures[key] for figures in summary.values()]
        bars = right.barh(places + shift, values, 0.4, label=label)
        right.bar_label(bars, fmt="%.1f", padding=2, fontsize="x-small")
    _name_ticks(right.yaxis, list(summary))
    right.invert_yaxis()
    right.margins(x=0.12)
    right.set_title("Movement of the first layer")
    right.legend(frameon=False, fontsize="small")
    return figure


def _turns(turns: Array, examples: list[Record], classes: Array) -> Any:
    features = len(examples[0]["x"]) if examples else 0
    side = isqrt(features)
    shown = examples[:MOST] if side * side == features >= 25 else []  # else not square images
    figure, old = drawing.figure(7, 5 if shown else 3.6), np.flatnonzero(~np.isnan(turns[:, 0]))
    grid = figure.add_gridspec(
        1 + bool(shown), len(shown) or 1, height_ratios=(5, 2)[: 1 + bool(shown)]
    )
    ax = figure.add_subplot(grid[0, :])
    ax.imshow(turns[old], cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.set(title="Without rehearsal, at the end", xlabel="predicted class", ylabel="true class")
    if len(classes) <= MOST:
        _name_ticks(ax.xaxis, classes)
        _name_ticks(ax.yaxis, classes[old])
        for (row, column), share in np.ndenumerate(turns[old]):
            if share >= 0.005:
                colour = "white" if share > 0.5 else "black"
                ax.text(column, row, f"{share:.0%}", ha="center", va="center", color=colour)
    for index, example in enumerate(shown):
        ax = figure.add_subplot(grid[1, index], xticks=[], yticks=[], title=" ")
        ax.imshow(np.reshape(example["x"], (side, side)), cmap="gray_r")
        drawing.literal(ax.title, f"{classes[example['was']]} → {classes[example['became']]}")
    return figure
