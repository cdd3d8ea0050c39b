"""Ridge problems with rows to forget: from a chosen spectrum, and the kinds that break updates."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse
from hypothesis import strategies as st

import leverage as lv
from tests.ridge.oracles import Rational


@dataclass(frozen=True, eq=False)
class Case:
    """X is (n, d), y is (n, c), and `rows` holds the sorted ids to forget."""

    X: np.ndarray
    y: np.ndarray
    rows: np.ndarray
    alpha: float = 1.0
    intercept: bool = True
    weights: np.ndarray | None = None

    @property
    def kept(self):
        return np.delete(np.arange(len(self.X)), self.rows)

    def part(self, rows):
        """X, y and the weights of some rows."""
        return self.X[rows], self.y[rows], None if self.weights is None else self.weights[rows]

    def fit(self, solver="auto"):
        options = {"intercept": self.intercept, "sample_weight": self.weights, "solver": solver}
        X = scipy.sparse.csr_array(self.X) if solver == "cg" else self.X
        return lv.ridge(X, self.y, self.alpha, **options)

    def split(self, solver="auto"):
        return lv.split(self.fit(solver), self.rows, solver=solver)

    def exact(self, rows):
        """The exact fit of some rows."""
        X, y, weights = self.part(rows)
        return Rational(X, y, self.alpha, self.intercept, weights)

    @cached_property
    def original(self):
        return self.exact(slice(None))

    @cached_property
    def retrained(self):
        return self.exact(self.kept)


def matrix(rng, n, d, condition=1.0, rank=None):
    """Random singular vectors, and `rank` singular values falling evenly from 1 to 1/condition."""
    rank = min(n, d) if rank is None else rank
    left, right = (np.linalg.qr(rng.standard_normal((size, rank)))[0] for size in (n, d))
    return (left * np.geomspace(1, 1 / condition, rank)) @ right.T


def around(rng, X, m=None, outputs=1, noise=0.1, **settings):
    """A case with targets that are linear in X up to noise, and m random rows to forget."""
    n, d = X.shape
    signal = X @ rng.standard_normal((d, outputs))
    y = signal / (np.abs(signal).max() or 1.0) + noise * rng.standard_normal((n, outputs))
    m = rng.integers(1, max(n // 3, 1) + 1) if m is None else m
    return Case(X, y, np.sort(rng.choice(n, m, replace=False)), **settings)


def spectral(rng, n, d, condition=1.0, rank=None, scale=1.0, penalty=1e-2, **settings):
    """A case from `matrix`, with alpha = penalty · scale²."""
    X = scale * matrix(rng, n, d, condition, rank)
    return around(rng, X, alpha=penalty * scale**2, **settings)


@st.composite
def spectra(draw, weighted=None, penalised=False, digits=14):
    """Shape, rank, condition (to 10^digits), scale, penalty, intercept, weights and outputs."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, d = draw(st.integers(2, 30)), draw(st.integers(1, 10))
    rank = min(n, d) - draw(st.sampled_from([0, 0, 0, 1, 3]))
    penalty = 10.0 ** -draw(st.integers(-2, 2 * digits))
    weighted = draw(st.booleans()) if weighted is None else weighted
    return spectral(
        rng,
        n,
        d,
        condition=10.0 ** draw(st.integers(0, digits)),
        rank=max(rank, 1),
        scale=10.0 ** draw(st.integers(-8, 8)),
        penalty=penalty if penalised else draw(st.sampled_from([penalty, penalty, 0.0])),
        m=draw(st.integers(1, n - 1)),
        outputs=draw(st.integers(1, 2)),
        intercept=draw(st.booleans()),
        weights=rng.uniform(0.1, 3, n) if weighted else None,
    )


def _power(rng, low, high, size=None):
    return 10.0 ** rng.uniform(low, high, size)


def _plain(rng, n, d):
    return rng.standard_normal((n, d))


def _conditioned(rng, n, d):
    return n**0.5 * matrix(rng, n, d, _power(rng, 0, 14))


def _low_rank(rng, n, d):
    """Small integers, so that the rank is exact."""
    rank = rng.integers(1, min(n, d) + 1)
    return 1.0 * rng.integers(-3, 4, (n, rank)) @ rng.integers(-3, 4, (rank, d))


def _discrete(rng, n, d):
    return 1.0 * rng.integers(0, 3, (n, d)) * (rng.random((n, d)) < rng.uniform(0.1, 1))


def _decimals(rng, n, d):
    """A few values that binary cannot hold, whose rounding errors do not average out."""
    return rng.choice([0.0, 0.1, 0.7], (n, d)) + rng.choice([0.0, 0.1], (n, 1))


def _one_hot(rng, n, d):
    levels = rng.integers(1, d + 1)
    return np.hstack([np.eye(levels)[rng.integers(levels, size=n)], _plain(rng, n, d - levels)])


def _repeated(rng, n, d):
    """A duplicate column, and a constant one."""
    X = _plain(rng, n, d)
    X[:, 0] = X[:, -1] * rng.choice([1.0, -2.0, 1024.0])
    X[:, d // 2] = rng.choice([0.0, 1.0, 0.1, 1e6]) if rng.random() < 0.6 else X[:, d // 2]
    return X


def _twin_rows(rng, n, d):
    return _plain(rng, n, d)[rng.integers(max(n // 2, 2), size=n)]


def _polynomial(rng, n, d):
    return rng.uniform(0, rng.choice([1, 10]), (n, 1)) ** np.arange(1, min(d, 10) + 1)


def _times(rng, n, d):
    """Unix times beside a constant."""
    X = _plain(rng, n, d)
    X[:, -1], X[:, 0] = 1.0, 1.7e9 + np.round(rng.uniform(0, _power(rng, 2, 7), n))
    return X


DESIGNS = {
    "plain": _plain,
    "conditioned": _conditioned,
    "low rank": _low_rank,
    "discrete": _discrete,
    "decimals": _decimals,
    "one-hot": _one_hot,
    "repeated columns": _repeated,
    "twin rows": _twin_rows,
    "polynomial": _polynomial,
    "times": _times,
    "units": lambda rng, n, d: _plain(rng, n, d) * _power(rng, -6, 6, d),
    "offsets": lambda rng, n, d: _plain(rng, n, d) + _power(rng, 0, 8, d),
    "heavy tails": lambda rng, n, d: _plain(rng, n, d) * np.exp(3 * _plain(rng, n, 1)),
}


def _changed(case, name, where, values):
    array = getattr(case, name).copy()
    array[where] = values
    return replace(case, **{name: array})


def _huge_row(rng, case):
    """By a power of two, which keeps a dependency exact."""
    return _changed(case, "X", case.rows[0], case.X[case.rows[0]] * 2.0 ** rng.integers(3, 41))


def _category(rng, case):
    """A column that only the forget rows use."""
    return _changed(case, "X", (slice(None), 0), np.isin(np.arange(len(case.X)), case.rows))


def _most(rng, case):
    n = len(case.X)
    kept = rng.choice(n, rng.integers(1, min(n, 6)), replace=False)
    return replace(case, rows=np.delete(np.arange(n), kept))


def _zero_weights(rng, case):
    weights = rng.integers(0, 3, len(case.X)) * 1.0
    weights[case.kept[0]] = 1.0
    return replace(case, weights=weights)


def _rescaled(rng, case):
    scale = 2.0 ** rng.integers(-150, 150)
    y = case.y * _power(rng, -45, 45)
    return replace(case, X=case.X * scale, y=y, alpha=case.alpha * scale**2)


TWISTS = {
    "none": lambda rng, case: case,
    "huge row": _huge_row,
    "placeholder": lambda rng, case: _changed(case, "X", (case.rows[0], -1), 999999999.0),
    "huge target": lambda rng, case: _changed(case, "y", case.rows[0], _power(rng, 2, 14)),
    "category": _category,
    "most rows": _most,
    "zero weights": _zero_weights,
    "uneven weights": lambda rng, case: replace(case, weights=_power(rng, -6, 6, len(case.X))),
    "uneven outputs": lambda rng, case: replace(case, y=case.y[:, :1] ** [1, 2] * [1e-9, 1e9]),
    "offset targets": lambda rng, case: replace(case, y=case.y + _power(rng, 1, 9)),
    "constant targets": lambda rng, case: _changed(case, "y", case.kept, rng.choice([0.0, 0.7])),
    "rescaled": _rescaled,
}


def hard(seed, design=None, twist=None):
    """One of `DESIGNS` at a random shape and penalty, changed by one of `TWISTS`."""
    rng = np.random.default_rng(seed)
    design, twist = design or rng.choice(list(DESIGNS)), twist or rng.choice(list(TWISTS))
    d = rng.integers(1, 13)
    n = rng.integers(2, d + 3) if rng.random() < 0.3 else rng.integers(d + 2, 80)
    n = rng.integers(300, 1500) if rng.random() < 0.01 else n
    alpha = rng.choice([0.0, 1.0, _power(rng, -14, -4), _power(rng, -4, 4)])
    noise, intercept = rng.choice([1.0, 0.1, 1e-7]), bool(rng.random() < 0.7)
    case = around(rng, DESIGNS[design](rng, n, d), noise=noise, alpha=alpha, intercept=intercept)
    return TWISTS[twist](rng, case)


def hard_cases():
    names = st.sampled_from(list(DESIGNS)), st.sampled_from(list(TWISTS))
    return st.builds(hard, st.integers(0, 2**32), *names)
