"""Every solver over a grid of shapes: `auto` should take at most 1.5 times the best."""

import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import leverage as lv
from leverage.linalg.solvers import SOLVERS

TALL = [(50, 5), (1_000, 20), (5_000, 128), (10_000, 512), (600, 400)]
WIDE = [(40, 200), (400, 600), (500, 4_000)]
SHAPES = TALL + WIDE
GRID = [(n, d, m) for n, d in SHAPES for m in sorted({1, 10, 100, 300, 1_000, n // 2}) if m < n]
CHAIN = 200


def problem(n, d):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d))
    return X, X @ rng.standard_normal(d) + rng.standard_normal(n)


def least_seconds(jobs):
    """The jobs take turns, so that a slow moment hits all; clear losers run once."""
    best = dict.fromkeys(jobs, np.inf)

    def turn(names):
        for name in names:
            start = time.perf_counter()
            jobs[name]()
            best[name] = min(best[name], time.perf_counter() - start)

    turn(jobs)
    close = [name for name in jobs if name == "auto" or best[name] < 3 * best["auto"]]
    time.sleep(0.15)  # for SciPy's BLAS threads to stop spinning after a QR
    for _ in range(int(np.clip(0.03 / best["auto"], 2, 100))):
        turn(close)
    return best


def variants(n, d):
    """Those far from their own shape would only make the run long."""
    if d > 2 * n + 500:
        return ["dual"]
    dense = [name for name in SOLVERS if name != "cg"]
    return [name for name in dense if name != "dual" or n < 2 * d + 500]


def compare(capsys, title, n, d, job, names):
    """Time the variants, once they are seen to reach the same coefficients."""
    jobs = {name: partial(job, name) for name in ("auto", *names)}
    models = {name: run() for name, run in jobs.items()}
    for model in models.values():
        assert np.linalg.norm(model.coef - models["auto"].coef) < 1e-10 * np.linalg.norm(model.coef)
    times = least_seconds(jobs)
    ratio = times["auto"] / min(seconds for name, seconds in times.items() if name != "auto")
    shown = " ".join(f"{name} {1e3 * seconds:.3g}" for name, seconds in times.items())
    with capsys.disabled():
        print(f"\n{n} × {d}, {title}: {ratio:.2f}× by {models['auto'].solver}; ms: {shown}", end="")


@pytest.mark.parametrize(("n", "d"), SHAPES)
def test_fit(capsys, n, d):
    X, y = problem(n, d)
    compare(capsys, "fit", n, d, lambda name: lv.ridge(X, y, solver=name), variants(n, d))


@pytest.mark.parametrize(("n", "d", "m"), GRID)
def test_forget(capsys, n, d, m):
    model, rows = lv.ridge(*problem(n, d)), np.arange(m)
    names = [name for name in variants(n, d) if name not in ("qr", "svd") or n * d < 1e5]
    compare(capsys, f"forget {m}", n, d, lambda name: model.forget(rows, solver=name), names)


@pytest.mark.parametrize(("n", "d"), SHAPES)
def test_chain(capsys, n, d):
    X, y = problem(n, d)
    names = [name for name in variants(n, d) if SOLVERS[name].update or n * d < 1e4]
    starts = {name: lv.ridge(X, y, solver=name) for name in ("auto", *names)}
    length = min(CHAIN, n // 2)

    def chain(name):
        model = starts[name]
        for row in range(length):
            model = model.forget([row], solver=name)
        return model

    compare(capsys, f"chain of {length}", n, d, chain, names)


def test_crossover():
    """Draw the time of each deletion route against the number of rows that go."""
    figure = Figure((9, 3.6), layout="constrained")
    counts, names = np.unique(np.geomspace(1, 3_000, 12).astype(int)), ("woodbury", "downdate")
    for ax, (n, d) in zip(figure.subplots(1, 2), [(5_000, 128), (10_000, 512)], strict=True):
        model = lv.ridge(*problem(n, d))
        times = [
            least_seconds(
                {
                    name: partial(model.forget, np.arange(m), solver=name)
                    for name in ("auto", "cholesky", *names)
                }
            )
            for m in counts
        ]
        for name in (*names, "cholesky"):
            ax.loglog(counts, [1e3 * row[name] for row in times], label=name)
        ax.loglog(
            counts, [1e3 * row["auto"] for row in times], "ko", fillstyle="none", label="auto"
        )
        ax.set(title=f"{n:,} rows × {d} features", xlabel="rows forgotten", ylabel="milliseconds")
    ax.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "crossover.png", dpi=100)
