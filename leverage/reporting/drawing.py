"""What the plots share: colours, figures, users' names as plain text, and grouped bars."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np

from leverage.errors import require
from leverage.linalg.arrays import Array
from leverage.reporting.page import printable

COLOURS = {"forget": "#d55e00", "retain": "#0072b2", "test": "#009e73", "loss": "#444444"}
"""From Okabe and Ito's palette, which colour-blind readers can tell apart."""
LONGEST = 28
"""Characters of a name that a plot shows."""


class Group(NamedTuple):
    name: str
    remark: str
    values: Sequence[float]


def matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", extra="plot")


def figure(width: float, height: float) -> Any:
    """A figure that pyplot does not know, so that it opens no window and needs no closing."""
    return matplotlib("figure").Figure((width, height), layout="constrained")


def svg(draw: Callable[..., None], *arguments: Any) -> bytes:
    """A bar plot as an SVG, in the default style and with the same bytes each time."""
    stream = BytesIO()
    with matplotlib("style").context(["default", {"svg.hashsalt": "leverage"}]):
        ax = figure(5.2, 4).subplots()
        draw(ax, *arguments)
        fit_height(ax)
        ax.figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()


def fit_height(ax: Any) -> None:
    """Give each group of `bars` the same room."""
    ax.figure.set_figheight(1.1 + 0.55 * len(ax.get_yticks()))


@cache
def _family_with(character: str) -> str | None:
    """An installed font that can draw this character."""
    fonts = matplotlib("font_manager")
    for font in sorted(fonts.fontManager.ttflist, key=lambda font: font.name != "DejaVu Sans"):
        # Matplotlib's last resort draws a box for every character.
        if font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name:
            try:
                face = fonts.get_font(font.fname)
            except (OSError, RuntimeError):  # removed since it was listed, or a bitmap font
                continue
            if face.get_char_index(ord(character)):
                return str(font.name)
    return None


def literal(label: Any, name: Any, suffix: str = "") -> None:
    """Make a text artist show a user's name as it is: no formulas, and no boxes for glyphs.

    A character that no installed font has is written as its escape. A long name loses its middle.
    """
    families, shown = list(label.get_fontfamily()), ""
    for character in printable(str(name)):
        family = None if character.isascii() else _family_with(character)
        families += [family] if family and family not in families else []
        shown += character if family or character.isascii() else ascii(character)[1:-1]
    if len(shown) > LONGEST:
        shown = f"{shown[: LONGEST // 2 - 1]}...{shown[2 - LONGEST // 2 :]}"
    label.set(text=shown + suffix, fontfamily=families, parse_math=False, usetex=False)


def name_points(ax: Any, names: Array, x: Array, y: Array, radii: Array) -> None:
    """Write each name beside its point, toward the middle, and past any name already there."""
    ax.autoscale_view()
    places = (ax.transData + ax.transAxes.inverted()).transform(np.c_[x, y])
    taken: list[tuple[float, float]] = []
    for index in np.argsort(-np.abs(places[:, 1] - 0.5)):
        across, height = places[index]
        up, step = height, -0.045 if height > 0.5 else 0.045
        for other in sorted((h for a, h in taken if abs(a - across) < 0.2), reverse=step < 0):
            height = other + step if abs(other - height) < 0.045 else height
        taken.append((across, height))
        side = -1 if across > 0.5 else 1
        label = ax.annotate(
            "",
            (x[index], y[index]),
            (side * (radii[index] + 5), (height - up) * ax.bbox.height * 72 / ax.figure.dpi),
            textcoords="offset points",
            arrowprops={"arrowstyle": "-", "color": "0.5", "lw": 0.6} if height != up else None,
            ha="right" if side < 0 else "left",
            va="center",
            fontsize="small",
            bbox={"facecolor": ax.get_facecolor(), "alpha": 0.8, "lw": 0, "pad": 0.5},
        )
        literal(label, names[index])


def legend(ax: Any, handles: Sequence[Any], columns: int) -> None:
    """A legend under the axis label, where it hides no data."""
    below = matplotlib("transforms").offset_copy(ax.transAxes, ax.figure, y=-32, units="points")
    ax.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=columns,
        frameon=False,
        fontsize="small",
        columnspacing=1.2,
        handlelength=1.6,
    )


def bars(ax: Any, groups: Sequence[Group], limits: Mapping[str, float | None]) -> None:
    """A bar for each set of rows in each group, with its value, and a tick at its limit."""
    values, places = np.array([group.values for group in groups]), np.arange(len(groups))
    height, marked = 0.8 / len(limits), False
    largest = values[np.isfinite(values)].max(initial=0.0) or 1.0
    for index, (rows, limit) in enumerate(limits.items()):
        at, column = places + (index + 0.5) * height - 0.4, values[:, index]
        drawn = np.nan_to_num(column, posinf=1.08 * largest)
        boxes = ax.barh(at, drawn, height, color=COLOURS[rows])
        for place in np.flatnonzero(np.isinf(column)):
            boxes[place].set(hatch="///", edgecolor="white", linewidth=0)
        shown = ["" if np.isnan(value) else f"{value:.3g}" for value in column]
        texts = ax.bar_label(boxes, shown, padding=3, fontsize="x-small")
        if limit is not None and limit <= 1.2 * largest:
            at = at[~np.isnan(column)]
            ax.vlines([limit] * len(at), at - height / 2, at + height / 2, "k", lw=1)
            marked = True
            for place in np.flatnonzero((column < limit) & (column > limit - 0.2 * largest)):
                texts[place].set_bbox({"facecolor": ax.get_facecolor(), "lw": 0, "pad": 0})
    handles = [matplotlib("patches").Patch(color=COLOURS[rows], label=rows) for rows in limits]
    if marked:
        handles += ax.plot([], [], "k|", label="limit")
    ax.set_yticks(places)
    for label, group in zip(labels := ax.get_yticklabels(), groups, strict=True):
        literal(label, group.name, f"\n({group.remark})")
    # The formatter writes the labels again at each draw, so it needs the finished texts.
    ax.set_yticklabels([label.get_text() for label in labels], fontsize="small")
    for place in places[np.isnan(values).all(axis=1)]:
        ax.text(0.01 * largest, place, "no figure", va="center", fontsize="small", color="0.45")
    ax.set(xlim=(0, 1.2 * largest), ylim=(len(groups) - 0.5, -0.5))
    ax.locator_params(axis="x", nbins=5)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)
    legend(ax, handles, 4)
