"""Forget some digits from a ridge classifier, forecast unlearning methods, and audit them."""

import os
import sys
from argparse import ArgumentParser
from pathlib import Path

import numpy as np

from leverage.analysis.split import split
from leverage.data import tables
from leverage.data.files import replacing
from leverage.errors import require
from leverage.methods.graddiff import GradDiff, trainer_rho
from leverage.methods.preference import NPO
from leverage.methods.projected import Projected
from leverage.models.ridge import ridge
from leverage.reporting import drawing
from leverage.reporting.audit import audit
from leverage.reporting.plots import plot
from leverage.reporting.report import Report

ALPHA, TRAINING_ROWS, DIGIT, FORGOTTEN = 1.0, 1400, 3, 100


def options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", help="folder for the figure and the page (default: leverage-demo)")


def _show(text: str) -> None:
    """Print, even if a path does not fit the console's encoding or the reader has gone."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # or the flush at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(out: str | Path = "leverage-demo") -> Report:
    """Print the demo, and write demo.png, audit.html and audit.json under `out`."""
    digits = require("sklearn.datasets", extra="demo").load_digits()
    Ridge = require("sklearn.linear_model", extra="demo").Ridge
    left, right = drawing.figure(11, 4.4).subplots(1, 2, width_ratios=(5, 4))
    folder = Path(out)
    folder.mkdir(parents=True, exist_ok=True)

    X, X_test = np.split(digits.data / 16, [TRAINING_ROWS])
    y, y_test = np.split(np.eye(10)[digits.target], [TRAINING_ROWS])
    rows = np.flatnonzero(y[:, DIGIT])[:FORGOTTEN]
    model = ridge(X, y, alpha=ALPHA)
    refit = Ridge(alpha=ALPHA).fit(np.delete(X, rows, axis=0), np.delete(y, rows, axis=0))
    error = np.abs(model.forget(rows).coef - refit.coef_).max()

    parts = split(model, rows)
    limit, usual = parts.rho_max, trainer_rho(1, 1, n=len(X), m=len(rows))
    sweep = parts.sweep(limit * np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9]))
    names = ("rhos", "forget_loss", "rms_forget", "rms_retain")
    table = tables.text({name.replace("rhos", "rho"): getattr(sweep, name) for name in names})

    models = {
        "scikit-learn refit": refit,
        "GradDiff": GradDiff(limit / 2),
        "GradDiff 1:1": GradDiff(usual),
        "NPO": NPO(limit / 2, beta=1.0),
        "Projected": Projected(limit / 2),
    }
    report = audit(parts, models, test=(X_test, y_test), limits={"rms_forget": 0.05})
    report.save(folder / "audit.html")
    report.save(folder / "audit.json")
    plot(parts.sweep(limit * np.linspace(0.02, 0.95, 94)), left)
    plot(report, right)
    with replacing(folder / "demo.png") as stream:
        left.figure.savefig(stream, format="png", dpi=100)

    story = f"""\
1. Forget. A ridge classifier on {len(X):,} digits forgets {len(rows)} images of a {DIGIT}.
Its coefficients are then within {error:.0e} of a scikit-learn refit.

2. Forecast. GradDiff ascends on the forget rows with a weight rho, and has a minimum only below
rho_max = {limit:.4g}. Weighting the two mean losses 1:1 is rho = {usual:g}. As rho grows, the
forget loss rises, which looks like forgetting, but the gap from retraining grows too:

{table}

3. {report}

Wrote {folder / "demo.png"}, {folder / "audit.html"} and {folder / "audit.json"}."""
    _show(story)
    return report
