"""Data on which logistic solvers go wrong. Each case spoils an ordinary problem in place."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp


@dataclass
class Case:
    X: np.ndarray
    y: np.ndarray
    gone: np.ndarray
    alpha: float = 1.0
    w: np.ndarray | None = None

    @property
    def kept(self):
        return np.delete(np.arange(len(self.y)), self.gone)

    def options(self, intercept, rows=slice(None)):
        weights = None if self.w is None else self.w[rows]
        return {"alpha": self.alpha, "intercept": intercept, "sample_weight": weights}


def blobs(rng, n, d, classes, apart=1.0):
    y = np.arange(n) % classes
    return rng.standard_normal((n, d)) + apart * rng.standard_normal((classes, d))[y], y


def documents(n, d, classes, words=8):
    """Word counts beside a year, and labels that depend on the words."""
    rng = np.random.default_rng(0)
    places = np.repeat(np.arange(n), words), (d * rng.random(n * words) ** 2).astype(int)
    counts = sp.csr_array((np.ones(n * words), places), shape=(n, d))
    y = (counts @ rng.standard_normal((d, classes)) + rng.gumbel(size=(n, classes))).argmax(axis=1)
    return sp.hstack([counts, 2000 + rng.integers(9, size=(n, 1))], format="csr"), y


def ordinary(case, rng):
    pass


def separable(case, rng):
    case.X[:, 0] += 12 * case.y
    case.alpha = 1e-12


def separable_after(case, rng):
    """Only the forgotten rows lie on the wrong side."""
    case.X[case.kept, 0] += 12 * case.y[case.kept]
    case.X[case.gone, 0] += 12 * (case.y.max() - case.y[case.gone])
    case.alpha = 1e-8


def separable_groups(case, rng):
    case.X[:, 0] += 20 * (case.y >= (case.y.max() + 1) // 2)
    case.alpha = 1e-11


def unix_times(case, rng):
    case.X[:, 0] = np.round(1.7e9 + 1e6 * case.X[:, 0])
    case.X[:, 1] = np.round(1.7e9 + 1e3 * case.X[:, 1])


def mixed_units(case, rng):
    case.X *= np.logspace(-8, 8, case.X.shape[1])
    case.alpha = 1e-6


def pixels(case, rng):
    case.X = np.clip(100 * case.X, 0, 255).astype(np.uint8)
    case.X[3:, -1] = 0


def one_hot(case, rng):
    case.X = np.c_[case.X[:, :1], np.eye(3)[rng.integers(3, size=len(case.y))]]
    case.alpha = 1e-10


def repeated_column(case, rng):
    case.X[:, 0] = np.round(1e4 * case.X[:, 0]) + 1e7
    case.X[:, 1] = 3 * case.X[:, 0]
    case.alpha = 1e-6


def outlier_forgotten(case, rng):
    case.X[case.gone[0]] *= 1e9


def outlier_kept(case, rng):
    case.X[case.kept[0]] = 999999999


def outlier_cell(case, rng):
    case.X[case.gone[0], 0], case.X[case.kept[0], 1] = 1e12, -1e12


def thinned_class(case, rng):
    case.gone = np.flatnonzero(case.y == 0)[1:]
    case.alpha = 1e-4


def few_left(case, rng):
    case.gone = np.arange(case.y.max() + 1, len(case.y))
    case.alpha = 1e-6


def zero_weights(case, rng):
    case.w = rng.random(len(case.y)) * (np.arange(len(case.y)) % 5 > 0)
    case.X[case.w == 0] *= 1e12


def heavy_row(case, rng):
    case.w = np.ones(len(case.y))
    case.w[case.gone[0]], case.w[case.kept[0]] = 1e10, 1e6


def wide(case, rng):
    case.X, case.y, case.gone = rng.standard_normal((8, 10)), case.y[:8], case.gone[:1] % 8
    case.alpha = 1e-9


def huge_alpha(case, rng):
    case.alpha = 1e12


def constant(case, rng):
    case.X[:] = 3.0


CASES = [
    ordinary,
    separable,
    separable_after,
    separable_groups,
    unix_times,
    mixed_units,
    pixels,
    one_hot,
    repeated_column,
    outlier_forgotten,
    outlier_kept,
    outlier_cell,
    thinned_class,
    few_left,
    zero_weights,
    heavy_row,
    wide,
    huge_alpha,
    constant,
]


def drawn(spoil, classes, seed, n=48, d=3):
    rng = np.random.default_rng(seed)
    case = Case(*blobs(rng, n, d, classes), np.sort(rng.choice(n, 4, replace=False)))
    spoil(case, rng)
    return case


def fill_value(case, rng):
    """Too large for three classes, whose coefficients would have to agree to 30 digits."""
    case.X[case.gone[0], 0], case.X[case.kept[0], 1] = 1e30, -1e30
