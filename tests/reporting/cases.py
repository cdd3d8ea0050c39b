"""Small audits of every kind of model."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import leverage as lv

N, FORGET = 90, np.arange(0, 24, 3)
KINDS = ("ridge", "wide ridge", "several outputs", "weighted frame", "binary", "multiclass", "mlp")


class Case(NamedTuple):
    split: Any
    X: Any
    y: Any
    test: tuple

    def parts(self):
        gone = np.isin(np.arange(N), FORGET)
        training = {"forget": gone, "retain": ~gone}
        return {rows: (self.X[at], self.y[at]) for rows, at in training.items()} | {
            "test": self.test
        }


@cache
def case(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N + 40, 120 if kind == "wide ridge" else 4)) + 1
    scores = (X - 1) @ rng.normal(size=(X.shape[1], 3)) + rng.normal(size=(len(X), 3))
    names, rows = np.array(["cat", "ant", "bee"]), FORGET
    y = {
        "several outputs": scores,
        "binary": names[(scores[:, 0] > 0).astype(int)],
        "multiclass": names[scores.argmax(axis=1)],
        "mlp": 10 * scores.argmax(axis=1) - 5,
    }.get(kind, scores[:, 0])
    if kind == "weighted frame":
        X = pd.DataFrame(X, [f"row {i}" for i in range(len(X))], list("abcd"))
        y, rows = pd.Series(y, X.index), X.index[FORGET]
        model = lv.ridge(X[:N], y[:N], sample_weight=rng.uniform(0, 2, N))
    elif kind == "mlp":
        model = lv.mlp(X[:N], y[:N], hidden=(3,), lam=0.05)
    else:
        model = (lv.logistic if kind in ("binary", "multiclass") else lv.ridge)(X[:N], y[:N])
    return Case(lv.split(model, rows), X[:N], y[:N], (X[N:], y[N:]))
