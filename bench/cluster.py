"""Ridge on a Dask array that is larger than its cluster's memory, beside plain Dask.

Run `python -m bench.cluster [rows ...]` from the root of the repository. Blocks are drawn again
for each pass, as if read from storage.
"""

import sys
import time

import dask.array as da
import numpy as np
from distributed import Client

import leverage as lv

D, BLOCK = 256, 25_000


def timed(name, job):
    start = time.perf_counter()
    value = job()
    print(f"  {name}: {time.perf_counter() - start:.3g} s", flush=True)
    return value


def normal_equations(X, y):
    """One pass, and wrong once X is ill-conditioned."""
    gram, right = da.compute(X.T @ X, X.T @ y)
    return np.linalg.solve(gram, right)


def tall_skinny_qr(X, y):
    """`da.linalg.lstsq` keeps Q, which is as large as X; with y as a column, R is enough."""
    upper = da.linalg.qr(da.hstack([X, y[:, None]]).rechunk({1: -1}))[1].compute()
    return np.linalg.solve(upper[:D, :D], upper[:D, D])


def race(n):
    rng = da.random.default_rng(0)
    X = rng.random((n, D), chunks=(BLOCK, D))
    y = X.sum(axis=1) + rng.random(n, chunks=BLOCK)
    print(f"{n:,} × {D}")
    timed("drawing X once", y.sum().compute)
    model = timed("lv.ridge", lambda: lv.ridge(X, y, alpha=0, intercept=False))
    timed("forget 100 rows of one block", lambda: model.forget(range(100)))
    for peer in (normal_equations, tall_skinny_qr):
        coef = timed(peer.__name__, lambda peer=peer: peer(X, y))
        assert np.abs(coef - model.coef).max() < 1e-9


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, memory_limit="2GB", dashboard_address=None):
        for rows in sys.argv[1:] or (500_000, 5_000_000):
            race(int(rows))
