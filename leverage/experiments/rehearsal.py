"""Catastrophic forgetting on digits, what rehearsal does about it, and how to remove its dip."""

from argparse import ArgumentParser
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from leverage.data import checks, labels
from leverage.errors import require
from leverage.experiments import continual, harness, rehearsal_figures
from leverage.experiments.continual import BATCH, Checkpoint, Condition, Examples
from leverage.experiments.harness import Record, show, spread
from leverage.linalg.arrays import Array
from leverage.reporting import drawing

CONDITIONS = {
    "none": Condition(rehearse=False),
    "rehearsal": Condition(),
    "balanced": Condition(balanced=True),
    "slow": Condition(balanced=True, lr=0.002),
    "hardest": Condition(balanced=True, hardest=True, lr=0.005, smoothing=0.2),
    "guarded": Condition(hardest=True, smoothing=0.1, stiffness=2.0),
}
"""`hardest` and `guarded` were tuned on seeds 1000 to 1019; a study counts from 0."""

ACCURACIES = ("a_start", "a_lowest", "a_end", "b_end")
PUBLISHED = {
    "none": ("0.9948 ± 0.0059", None, "0.0011 ± 0.0041", "0.9822 ± 0.0074"),
    "rehearsal": ("0.9948 ± 0.0059", "0.099 (one seed)", "0.9676 ± 0.0129", "0.9752 ± 0.0090"),
}
PUBLISHED_INSIDE = {
    "logit A at 0, 60": "0.70, -10.46",
    "logit B at 0, 60": "-8.63, 2.67",
    "bias A at 0, 60": "0.09, -0.08",
    "bias B at 0, 60": "-0.11, 0.04",
    "dead at start, end": "0.30, 0.34",
}
PUBLISHED_MOVED = {"none": 15.61, "rehearsal": 23.99}
PUBLISHED_TURNS = ("6 (83%)", "8 (76%)", "8 (54%)", "9 (68%)", "6 (67%)")


def options(parser: ArgumentParser) -> None:
    harness.common_options(parser)
    parser.add_argument("--steps", type=int, help="steps on task B (default: 1500)")
    parser.add_argument("--share", type=float, help="share of a batch to rehearse (default: 3/32)")
    parser.add_argument("--data", help="your own tasks: an .npz file with x_a, y_a, x_b and y_b")


def run(
    out: str | Path,
    seeds: int | None = None,
    quick: bool = False,
    steps: int | None = None,
    share: float = 3 / BATCH,
    tasks: Any = None,
    data: str | Path | None = None,
    conditions: Mapping[str, Condition] | None = None,
) -> Record:
    """Run the study, print its tables, and write results.json and three figures under `out`.

    Args:
        seeds, steps: By default 15 seeds of 1,500 steps on task B, or 2 of 200 if `quick`.
        share: The share of each batch of 32 that comes from task A, rounded to whole rows.
        tasks: `((X_a, y_a), (X_b, y_b))` in place of the digits 0 to 4 and 5 to 9. Labels may be
            of any one type. All features are divided by the largest size of one in task A.
        data: The same as an .npz file, with x_a, y_a, x_b and y_b.
        conditions: By name, to run beside `none` and `rehearsal` in place of the other four.

    Returns:
        What results.json holds.
    """
    seeds = checks.count((2 if quick else 15) if seeds is None else seeds, "seeds")
    steps = checks.count((200 if quick else 1500) if steps is None else steps, "steps")
    rows = round(BATCH * checks.number(share, "share", most=1.0))
    if not 0 < rows < BATCH:
        raise ValueError(f"share={share} rehearses {rows} rows of {BATCH}; choose 1/32 to 31/32.")
    chosen = CONDITIONS
    if conditions is not None:
        if any(conditions.get(name, CONDITIONS[name]) != CONDITIONS[name] for name in PUBLISHED):
            raise ValueError("The names 'none' and 'rehearsal' are taken; give yours others.")
        chosen = {name: CONDITIONS[name] for name in PUBLISHED} | dict(conditions)
    digits = tasks is None and data is None
    a, b, classes = _prepared(_digits() if digits else _given(tasks, data))
    drawing.matplotlib("figure")  # fail now if it is missing, not after the training
    settings = {
        "data": "digits" if digits else "own tasks",
        "checksum": harness.digest(*a, *b),
        "classes": classes.tolist(),
        "steps": steps,
        "rehearsed_rows": rows,
        "conditions": {name: asdict(condition) for name, condition in chosen.items()},
        **continual.SETTINGS,
    }
    records = harness.each_seed(
        out, settings, range(seeds), lambda seed: _seed(Checkpoint(a, b, rows, steps, seed), chosen)
    )
    mean, deviation = harness.over_seeds([record["figures"] for record in records])
    _print(mean, deviation, classes, published=digits)
    rehearsal_figures.write(Path(out), mean, deviation, records[0]["examples"], classes)
    return harness.write_results(
        out,
        settings | {"seeds": seeds},
        mean.pop("summary"),
        deviations=deviation["summary"],
        flip_deviations=deviation["flips"],
        seeds=[record["figures"]["summary"] for record in records],
        **mean,
    )


def _digits() -> Any:
    x, y = require("sklearn.datasets", extra="experiments").load_digits(return_X_y=True)
    return (x[y < 5], y[y < 5]), (x[y >= 5], y[y >= 5])


def _given(tasks: Any, data: str | Path | None) -> Any:
    if data is None:
        return tasks
    if tasks is not None:
        raise ValueError(f"Give tasks or data, not both: data={data!r}.")
    x_a, y_a, x_b, y_b = harness.read_arrays(data, "x_a", "y_a", "x_b", "y_b")
    return (x_a, y_a), (x_b, y_b)


def _prepared(tasks: Any) -> tuple[Examples, Examples, Array]:
    """Both tasks, scaled alike and with class numbers, and the classes."""
    try:
        (x_a, y_a), (x_b, y_b) = tasks
    except (TypeError, ValueError):
        raise ValueError("tasks must be two pairs: ((X_a, y_a), (X_b, y_b)).") from None
    columns = checks.columns_of(x_a), checks.columns_of(x_b)
    if None not in columns and columns[0] != columns[1]:
        raise ValueError("X_a and X_b have different columns. Pass X_b[X_a.columns].")
    xs, ys = [], []
    for task, x, y in (("a", x_a, y_a), ("b", x_b, y_b)):
        checks.same_index(**{f"X_{task}": x, f"y_{task}": y})
        xs.append(checks.floats(checks.matrix(x, f"X_{task}"), f"X_{task}"))
        found, codes = labels.encode(y, len(xs[-1]), name=f"y_{task}")
        ys.append(found.astype(object)[codes[:, 0]])
        if len(codes) < 5:
            raise ValueError(f"X_{task} has {len(codes)} rows; to hold a fifth out it needs 5.")
    if xs[0].shape[1] != xs[1].shape[1]:
        raise ValueError(f"X_a has {xs[0].shape[1]} features, but X_b has {xs[1].shape[1]}.")
    classes, codes = labels.distinct(np.concatenate(ys), "y_a with y_b")
    if len(classes) < 2:
        raise ValueError(f"The tasks hold only the class {classes[0]!r}; they need at least two.")
    scale, parts = np.abs(xs[0]).max(initial=0.0) or 1.0, np.split(codes, [len(xs[0])])
    return Examples(xs[0] / scale, parts[0]), Examples(xs[1] / scale, parts[1]), classes


def _seed(start: Checkpoint, conditions: Mapping[str, Condition]) -> Record:
    summary, curves, predicted = {}, {}, {}
    for name, condition in conditions.items():
        summary[name], curves[name], predicted[name] = start.watch(condition)
    (x, y), (first, *_, last) = start.a_test, predicted["none"]
    turns, examples = np.full((start.network.sizes[-1],) * 2, np.nan), []
    for old in np.unique(y):
        turns[old] = np.bincount(last[y == old], minlength=len(turns)) / (y == old).sum()
        typical = np.flatnonzero((y == old) & (first == old) & (last == turns[old].argmax()))
        examples += [{"was": old, "became": last[row], "x": x[row]} for row in typical[:1]]
    flips = start.flips(predicted["none"])
    figures = {"summary": summary, "curves": curves, "turns": turns, "flips": flips}
    return {"figures": figures, "examples": examples}


def _print(mean: Record, deviation: Record, classes: Array, published: bool) -> None:
    def table(title: str, ours: Record, theirs: Record, source: str = "one seed of 3,000") -> None:
        if published:
            title, ours = f"{title} (published: {source} steps)", ours | theirs
        show(title, ours)

    def cells(part: str, key: str, form: str) -> list[str]:
        return [
            spread(mean[part][name][key], deviation[part][name][key], form) for name in mean[part]
        ]

    names = list(mean["summary"])
    accuracies: Record = {"condition": names.copy()}
    for key in ACCURACIES:
        accuracies[key] = cells("summary", key, ".4f")
    for name, row in PUBLISHED.items() if published else ():
        for column, value in zip(accuracies.values(), (f"published {name}", *row), strict=True):
            column.append(value)
    table("Test accuracy, observed", accuracies, {}, "15 seeds of 1,500")

    curves, none = mean["curves"]["none"], mean["summary"]["none"]
    at = min(60 // continual.EVERY, len(curves["step"]) - 1)
    pairs = [
        (curves[key][0], curves[key][at]) for key in ("logit_a", "logit_b", "bias_a", "bias_b")
    ]
    table(
        "Inside the network without rehearsal",
        {
            "mean": [name.replace("60", f"{curves['step'][at]:g}") for name in PUBLISHED_INSIDE],
            "ours": [
                f"{u:.2f}, {v:.2f}" for u, v in [*pairs, (none["dead_start"], none["dead_end"])]
            ],
        },
        {"published": list(PUBLISHED_INSIDE.values())},
    )
    table(
        "The first layer's distance from the checkpoint, and the length of its path",
        {"condition": names} | {key: cells("summary", key, ".2f") for key in ("moved", "path")},
        {"published moved": [PUBLISHED_MOVED.get(name) for name in names]},
    )
    turns = {old: row for old, row in enumerate(np.array(mean["turns"])) if not np.isnan(row[0])}
    table(
        "What task A's classes turn into without rehearsal",
        {
            "class": [classes[old] for old in turns],
            "becomes": [f"{classes[row.argmax()]} ({row.max():.0%})" for row in turns.values()],
        },
        {"published": list(PUBLISHED_TURNS)},
    )
    show(
        "Forecasts at the checkpoint of which task A test rows flip first",
        {"forecast": list(mean["flips"])}
        | {key: cells("flips", key, ".2f") for key in ("spearman", "first_fifth")},
    )
