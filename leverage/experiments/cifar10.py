"""How well each curvature forecasts GradDiff's gap, for a head on frozen ResNet-18 features."""

from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from leverage.analysis.split import Split, split
from leverage.data import checks
from leverage.errors import UnstableError
from leverage.experiments import harness, images
from leverage.experiments.forgetting import CASES, SIDES, Setup
from leverage.experiments.harness import Record, show, spread
from leverage.linalg.arrays import Array
from leverage.methods.graddiff import GradDiff
from leverage.reporting import drawing

HEADLINE = 0.1
SHARES = (0.01, 0.03, HEADLINE, 0.2, 0.4)
"""The rhos, as shares of the GGN's rho_max."""
SPREAD = 0.25
"""The standard deviation of the centred features that the head receives."""
CURVATURES = {"identity": "#999999", "ggn": "#d55e00", "hessian": "#0072b2"}
MEASURES = ("correlation", "error")
PUBLISHED = {
    "published identity": ("0.74 ± 0.04", "0.63 ± 0.06", "0.94 ± 0.02", "0.74 ± 0.07"),
    "published leverage": ("0.89 ± 0.03", "0.82 ± 0.05", "0.97 ± 0.01", "0.87 ± 0.09"),
}


def options(parser: ArgumentParser) -> None:
    harness.common_options(parser)
    parser.add_argument("--data", help="an .npz file with x_train and y_train (default: download)")
    parser.add_argument("--rows", type=int, help="how many of the first images (default: 4000)")
    parser.add_argument("--hidden", type=int, help="hidden units (default: 10)")
    parser.add_argument(
        "--backbone", help=f"a ResNet's name or folder (default: {images.BACKBONE})"
    )


def run(
    out: str | Path,
    seeds: int | None = None,
    quick: bool = False,
    data: str | Path | None = None,
    rows: int | None = None,
    hidden: int = 10,
    backbone: str = images.BACKBONE,
) -> Record:
    """Run the study, print its tables, and write results.json and cifar10.png under `out`.

    Args:
        seeds, rows: By default 5 seeds on the first 4,000 images, or 1 on 400 if `quick`.
        hidden: The number of tanh units.
        data: An .npz file with `x_train`, RGB pixels from 0 to 255 in the shape
            (rows, height, width, 3), and `y_train`. By default CIFAR-10 is downloaded.
        backbone: A ResNet for `transformers`, by its name or its folder.

    Returns:
        What results.json holds.
    """
    seeds = checks.count((1 if quick else 5) if seeds is None else seeds, "seeds")
    setup = Setup((400 if quick else 4000) if rows is None else rows, hidden)
    figure = drawing.figure(11, 5.4)
    size, shares = (96, (0.01, HEADLINE)) if quick else (224, SHARES)
    pixels, labels = images.cifar10(out) if data is None else images.from_file(data)
    y = setup.classes(labels[: setup.rows])
    x = images.features(pixels[: setup.rows], out, size, backbone)
    x -= x.mean(axis=0)
    x *= SPREAD / (x.std() or 1.0)
    settings = asdict(setup) | {
        "checksum": harness.digest(x, y),
        "backbone": backbone,
        "pixels": size,
        "shares_of_rho_max": shares,
    }

    def one(seed: int) -> Record:
        splits = setup.splits(x, y, np.random.default_rng(seed))
        return {case: _case(ggn, shares) for case, ggn in splits}

    records = harness.each_seed(out, settings, range(seeds), one)
    summary, deviations = harness.over_seeds(
        [{case: record[case]["at"][str(HEADLINE)] for case in CASES} for record in records]
    )
    _print(summary, deviations)
    for case in CASES:
        ends = [record[case]["ends"] for record in records]
        summary[case]["seeds"] = reached = sum(end is None or end > HEADLINE for end in ends)
        print(f"{case}: means over the {reached} of {seeds} seeds whose true minimum gets that far")
    _draw(figure, records, shares)
    harness.write_figure(figure, Path(out) / "cifar10.png")
    return harness.write_results(
        out, settings | {"seeds": seeds}, summary, deviations=deviations, seeds=records
    )


def _scores(forecast: Array, observed: Array) -> Record:
    return {
        "correlation": np.corrcoef(forecast.ravel(), observed.ravel())[0, 1],
        "error": np.linalg.norm(forecast - observed) / np.linalg.norm(observed),
    }


def _case(ggn: Split, shares: tuple[float, ...]) -> Record:
    """Each curvature's forecast against one observed stationary point, at shares below 1."""
    splits = {
        kind: ggn
        if kind == "ggn"
        else split(ggn.model, ggn.forget_ids, retrained=ggn.retrained, curvature=kind)
        for kind in CURVATURES
    }
    at: Record = {
        str(share): {kind: {side: dict.fromkeys(MEASURES) for side in SIDES} for kind in splits}
        for share in shares
    }
    ends = None
    for share in shares:
        method = GradDiff(share * ggn.rho_max)
        try:
            observed = ggn.check(method)
        except UnstableError as error:
            ends = error.rho_max / ggn.rho_max
            print(f"  the true stationary point ends near {ends:.2g} of rho_max", flush=True)
            break
        for kind, local in splits.items():
            try:
                gap = observed.gap if kind == "ggn" else local.gap(method)
            except UnstableError as error:
                print(f"  no {kind} forecast at {share} of rho_max: {error}", flush=True)
                continue
            for side in SIDES:
                at[str(share)][kind][side] = _scores(getattr(gap, side), getattr(observed, side))
    return {"forgotten": len(ggn.forget_ids), "rho_max": ggn.rho_max, "ends": ends, "at": at}


def _print(mean: Record, deviation: Record) -> None:
    titles = "Pearson correlation of forecast and observed gap", "Relative error of the forecast"
    for measure, title in zip(MEASURES, titles, strict=True):
        published = PUBLISHED if measure == "correlation" else {}
        columns = {"curvature": [*CURVATURES, *published]}
        for index, (case, side) in enumerate((c, s) for c in CASES for s in SIDES):
            columns[f"{case}: {side}"] = [
                spread(mean[case][kind][side][measure], deviation[case][kind][side][measure], ".4f")
                for kind in CURVATURES
            ] + [row[index] for row in published.values()]
        show(f"{title}, at {HEADLINE} of the GGN's rho_max", columns)


def _draw(figure: Any, records: list[Record], shares: tuple[float, ...]) -> None:
    axes = figure.subplots(2, 2, sharex=True, sharey="row")
    for column, case in zip(axes.T, CASES, strict=True):
        mean = harness.over_seeds([record[case]["at"] for record in records])[0]
        for ax, measure in zip(column, MEASURES, strict=True):
            for kind, colour in CURVATURES.items():
                for side, style in zip(SIDES, ("o-", "s--"), strict=True):
                    values = [mean[str(share)][kind][side][measure] for share in shares]
                    ax.plot(shares, values, style, color=colour, ms=4, label=f"{kind}, {side}")
            for record in records:
                if record[case]["ends"]:
                    ax.axvline(record[case]["ends"], color="black", lw=0.8, ls=":")
            ax.grid(alpha=0.3)
        column[0].set_title(f"Forgetting: {case} (means over seeds)")
        column[1].set(xscale="log", xlabel="rho / rho_max of the GGN")
        column[1].set_xticks(shares, map(str, shares))
    axes[0, 0].set_ylabel("correlation with the observed gap")
    axes[1, 0].set(ylabel="relative error", yscale="log")
    lines = axes[0, 0].get_legend_handles_labels()[0]
    if any(record[case]["ends"] for record in records for case in CASES):
        lines += axes[0, 0].plot([], [], "k:", lw=0.8, label="a seed's true\nminimum ends")
    figure.legend(handles=lines, loc="outside right center", frameon=False)
