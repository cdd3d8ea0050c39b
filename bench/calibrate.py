"""Check error estimates, bounds and the accuracy standard against exact arithmetic.

Run `python -m bench.calibrate [problems] [first seed]` from the root of the repository.
"""

import sys
import warnings
from collections import defaultdict

import numpy as np

import leverage as lv
from leverage.data.tables import text
from leverage.linalg.solvers import SOLVERS
from tests.ridge.measures import bound_ratios, estimate_ratio, standard
from tests.ridge.problems import hard

LIMITS = (1, 3, 10, 100)


def ratios(seed):
    """Figures that should be at most 1. Every other problem goes to a named solver."""
    case = hard(seed)
    solver = list(SOLVERS)[seed // 2 % len(SOLVERS)] if seed % 2 else "auto"
    model = case.fit(solver)
    smaller = model.forget(case.rows, solver=solver)
    split = lv.split(model, case.rows, solver=solver)
    out = {f"{k}: error / standard": v for k, v in standard(case, smaller, split).items()}
    out["fit: error / estimate"] = estimate_ratio(model, case.original)
    out["forget: error / estimate"] = estimate_ratio(smaller, case.retrained)
    return out | {f"{k} gap: exact / bound": v for k, v in bound_ratios(case, split).items()}


def main(count=10_000, first=0):
    warnings.simplefilter("error")
    figures = defaultdict(dict)
    for seed in range(first, first + count):
        for name, value in ratios(seed).items():
            figures[name][seed] = value
    table = defaultdict(list)
    for name, by_seed in figures.items():
        values = np.array(list(by_seed.values()))
        row = {"ratio": name, "problems": len(values), "median": np.median(values)}
        row |= {f"over {limit}": int((values > limit).sum()) for limit in LIMITS}
        row |= {"worst": values.max(), "seeds": sorted(by_seed, key=by_seed.get)[:-4:-1]}
        for column, value in row.items():
            table[column].append(value)
    print(text(table, limit=None))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
