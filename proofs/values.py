"""Numbers for the symbols, which tie a derivation to the package and reject wrong formulas."""

from functools import reduce

import numpy as np
import sympy as sp

SAME = 1e-9
"""The relative distance up to which two values agree. Every example is well conditioned."""
DIFFERENT = 1e-3
"""The relative distance from which they disagree."""


class Values(dict):
    """A map from symbols to numbers. Call it to evaluate an expression; `|` sets more symbols."""

    def __or__(self, more):
        return Values({**self, **more})

    def __call__(self, e):
        """A float or an array, without axes of length one. Numbers pass through."""
        return np.squeeze(self._value(e) if isinstance(e, sp.Basic | sp.MatrixBase) else e)[()]

    def same(self, a, b, within=SAME):
        return self._distance(a, b) <= within

    def different(self, a, b):
        return self._distance(a, b) >= DIFFERENT

    def _distance(self, a, b):
        a, b = np.ravel(self(a)).astype(float), np.ravel(self(b)).astype(float)
        assert a.shape == b.shape
        return np.linalg.norm(a - b) / (max(np.linalg.norm(a), np.linalg.norm(b)) or 1.0)

    def _value(self, e):
        match e:
            case sp.MatrixBase():
                return np.reshape([self._value(entry) for entry in e], e.shape)
            case sp.MatrixSymbol():
                return np.reshape(self[e], [int(self._value(size)) for size in e.shape])
            case sp.Identity():
                return np.eye(int(self._value(e.rows)))
            case sp.Transpose():
                return self._value(e.arg).T
            case sp.MatPow():  # an inverse too
                return np.linalg.matrix_power(self._value(e.base), int(self._value(e.exp)))
            case sp.MatAdd():
                return sum(map(self._value, e.args))
            case sp.MatMul():
                return reduce(np.dot, map(self._value, e.args))
        return float(e.xreplace({symbol: sp.S(self[symbol]) for symbol in e.free_symbols}))


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def top(matrix):
    """λ_max of a symmetric matrix."""
    return np.linalg.eigvalsh(np.atleast_2d(matrix))[-1]
