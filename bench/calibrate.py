"""Check error estimates, bounds and the accuracy standard against exact arithmetic.

Run `python -m bench.calibrate ridge|logistic [problems] [first seed]` from the root of the
repository. Each figure is a ratio that should be at most 1.
"""

import sys
import warnings
from collections import defaultdict

import numpy as np

import leverage as lv
from leverage.data.tables import text
from leverage.linalg.solvers import SOLVERS
from leverage.models.saved import packed, unpacked
from tests.logistic.oracles import minimiser, parameters
from tests.logistic.problems import CASES, drawn
from tests.ridge.measures import bound_ratios, coef_excess, estimate_ratio, standard
from tests.ridge.problems import hard

LIMITS = (1, 3, 10, 100)


def loaded(case, model):
    X, y, weights = case.part(case.rows)
    try:
        smaller = unpacked(*packed(model)).forget(case.rows, X=X, y=y, sample_weight=weights)
    except lv.PrecisionError:
        return {}
    return {
        "loaded forget: error / standard": coef_excess(smaller, case.retrained),
        "loaded forget: error / estimate": estimate_ratio(smaller, case.retrained),
    }


def ridge(seed):
    """Every other problem goes to a named solver."""
    case = hard(seed)
    solver = list(SOLVERS)[seed // 2 % len(SOLVERS)] if seed % 2 else "auto"
    model = case.fit(solver)
    smaller = model.forget(case.rows, solver=solver)
    split = lv.split(model, case.rows, solver=solver)
    out = {f"{k}: error / standard": v for k, v in standard(case, smaller, split).items()}
    out["fit: error / estimate"] = estimate_ratio(model, case.original)
    out["forget: error / estimate"] = estimate_ratio(smaller, case.retrained)
    out |= {f"{k} gap: exact / bound": v for k, v in bound_ratios(case, split).items()}
    return out | loaded(case, model)


def logistic(seed):
    case = drawn(CASES[seed % len(CASES)], 2 + seed % 2, seed, n=24)
    intercept, rows = [True, False, "penalised"][seed % 3], case.kept
    model = lv.logistic(case.X, case.y, **case.options(intercept)).forget(case.gone)
    theta = parameters(model, intercept)
    truth = minimiser(case.X[rows], case.y[rows], theta, **case.options(intercept, rows))
    size, distance = max(1.0, np.abs(truth).max()), np.linalg.norm(theta - truth)
    out = {"error / 1e-8": np.abs(theta - truth).max() / size / 1e-8}
    for name in ("distance_estimate", "distance_bound"):
        if (reported := getattr(model, name)) is not None:
            out[f"distance / {name}"] = distance and distance / reported
    return out


def main(ratios, count=10_000, first=0):
    warnings.simplefilter("error")
    figures, refused = defaultdict(dict), []
    for seed in range(first, first + count):
        try:
            for name, value in ratios(seed).items():
                figures[name][seed] = value
        except lv.PrecisionError:
            refused.append(seed)
    table = defaultdict(list)
    for name, by_seed in figures.items():
        values = np.array(list(by_seed.values()))
        row = {"ratio": name, "problems": len(values), "median": np.median(values)}
        row |= {f"over {limit}": int((~(values <= limit)).sum()) for limit in LIMITS}
        row |= {"worst": values.max(), "seeds": sorted(by_seed, key=by_seed.get)[:-4:-1]}
        for column, value in row.items():
            table[column].append(value)
    print(text(table, limit=None), f"Seeds refused with PrecisionError: {refused}", sep="\n")


if __name__ == "__main__":
    main({"ridge": ridge, "logistic": logistic}[sys.argv[1]], *map(int, sys.argv[2:]))
