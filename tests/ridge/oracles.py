"""Independent answers for ridge: exact rational arithmetic, and a plain QR refit.

`Rational` and `Refit` take the same arguments and have the same methods, so the accuracy standard
is one comparison: see `allowed`.
"""

from functools import cached_property

import numpy as np
import scipy.linalg
from flint import fmpq, fmpq_mat

EPS = np.finfo(float).eps
THRESHOLD = 30
"""The one limit on every error ratio, such as error / (condition × epsilon)."""
FLOOR = 1e-11
"""A relative error that meets the accuracy standard whatever a QR refit reaches."""


def fraction(value):
    return fmpq(*float(value).as_integer_ratio())


def rational(a):
    """A float matrix, or a vector as one column, with no rounding."""
    a = np.asarray(a, dtype=float)
    a = a[:, None] if a.ndim == 1 else a
    return fmpq_mat(*a.shape, [fmpq(*v.as_integer_ratio()) for v in a.ravel().tolist()])


def rounded(matrix):
    """The nearest floats."""
    values = [int(v.p) / int(v.q) for v in matrix.entries()]
    return np.array(values).reshape(matrix.nrows(), matrix.ncols())


def ones(rows):
    return fmpq_mat(rows, 1, [1] * rows)


def eye(size):
    return rational(np.eye(size))


def weighted(weights, matrix):
    """diag(weights) @ matrix."""
    if weights is None:
        return matrix
    rows = zip(map(fraction, weights), matrix.tolist(), strict=True)
    return fmpq_mat([[weight * value for value in row] for weight, row in rows])


def relative(value, truth):
    """‖value − truth‖ / ‖truth‖, safe from overflow; equal values have no error."""
    value, truth = np.ravel(value), np.ravel(truth)
    if np.array_equal(value, truth):
        return 0.0
    size = np.abs(truth).max()
    if not (np.isfinite(value).all() and 0 < size < np.inf):
        return np.inf
    with np.errstate(over="ignore"):
        return float(np.hypot.reduce((value - truth) / size) / np.linalg.norm(truth / size))


def _top(kernel, weights):
    root = np.ones(len(kernel)) if weights is None else np.sqrt(weights)
    return np.linalg.eigvalsh(root[:, None] * kernel * root)[-1]


class Rational:
    """The ridge fit of these very floats, of least norm where alpha = 0 leaves a choice.

    Results are rounded once, at the end. `coef` is (d, c) and `intercept` is (c,). Leverage is
    x H⁻¹ x'ᵀ for the summed objective, so K = n · leverage.
    """

    def __init__(self, X, y, alpha, intercept=True, weights=None):
        self.data = X, y, alpha, intercept, weights
        x, y = rational(X), rational(y)
        n, d = x.nrows(), x.ncols()
        mass = ones(n) if weights is None else rational(weights)
        self._share = 1 / sum(mass.entries()) if intercept else fmpq(0)
        self._mean, level = (mass.transpose() * a * self._share for a in (x, y))
        centred = x - ones(n) * self._mean
        left = weighted(weights, centred).transpose()
        self._gram = left * centred + eye(d) * fraction(alpha)
        self._basis = None
        self.rank = d if alpha else self._gram.rank()
        if self.rank < d:
            self._basis = fmpq_mat(self._gram.rref()[0].tolist()[: max(self.rank, 1)])
        self._coef = self._solve(left * y)
        self._intercept = level - self._mean * self._coef
        self.coef, self.intercept = rounded(self._coef), rounded(self._intercept)[0]

    def _solve(self, columns):
        """The pseudo-inverse of the centred curvature, times columns."""
        if self._basis is None:
            return self._gram.solve(columns)
        if not self.rank:
            return columns * 0
        basis = self._basis.transpose()
        return basis * (self._basis * self._gram * basis).solve(self._basis * columns)

    def _centred(self, X):
        return rational(X) - ones(len(X)) * self._mean

    def _residual(self, X, y):
        return rational(X) * self._coef + ones(len(X)) * self._intercept - rational(y)

    def _leverage(self, A, F):
        shared = ones(len(A)) * ones(len(F)).transpose() * self._share
        return self._centred(A) * self._solve(self._centred(F).transpose()) + shared

    def residual(self, X, y):
        """Output minus target, (rows, c)."""
        return rounded(self._residual(X, y))

    def leverage(self, A, F):
        return rounded(self._leverage(A, F))

    def spans(self, F):
        """Whether the curvature holds every one of these rows, so that K exists."""
        if self._basis is None or not len(F):
            return True
        columns = self._centred(F).transpose()
        return self._gram * self._solve(columns) == columns

    def rho_max(self, F, weights=None):
        """GradDiff's limit for the forget rows F, if this is the retrained model."""
        if not self.spans(F if weights is None else F[weights > 0]):
            return 0.0
        top = float(_top(self.leverage(F, F), weights))
        return 1 / top if top else np.inf

    def gap(self, A, F, y, rho, weights=None):
        """GradDiff's gap on the rows A, from the stationary point of R − rho F itself."""
        X, _, _, intercept, own = self.data
        signed = np.ones(len(X)) if own is None else own
        lead = np.ones((1, int(intercept)))

        def design(rows):
            return rational(np.hstack([lead.repeat(len(rows), 0), rows]))

        kept, gone = design(X), design(F)
        push = weighted(weights, gone).transpose() * fraction(rho)
        penalty = rational(np.diag(np.append(0 * lead, np.full(X.shape[1], self.data[2]))))
        curvature = weighted(signed, kept).transpose() * kept + penalty - push * gone
        force = push * self._residual(F, y)
        if self._basis is None:
            return rounded(design(A) * curvature.solve(force))
        if not self.rank + intercept:
            return np.zeros((len(A), force.ncols()))
        # As in the fit, the least norm is that of the coefficients, and the intercept is free.
        spans = [[0] * intercept + row for row in self._basis.tolist()[: self.rank]]
        basis = fmpq_mat([[1] + [0] * X.shape[1]] * intercept + spans)
        step = (basis * curvature * basis.transpose()).solve(basis * force)
        return rounded(design(A) * basis.transpose() * step)

    @cached_property
    def refits(self):
        """QR refits of the same rows in five orders."""
        X, y, alpha, intercept, weights = self.data
        orders = [np.random.default_rng(seed).permutation(len(X)) for seed in range(5)]
        return [
            Refit(X[k], y[k], alpha, intercept, None if weights is None else weights[k], self.rank)
            for k in orders
        ]


class Refit:
    """Centre, stack √alpha · I below, and solve by Householder QR in float64.

    Given a `rank` below d, it first turns to that many leading right singular vectors.
    """

    @np.errstate(all="ignore")
    def __init__(self, X, y, alpha, intercept=True, weights=None, rank=None):
        (n, d), y = X.shape, np.reshape(y, (len(X), -1))
        weights = np.ones(n) if weights is None else weights
        self._share = 1 / weights.sum() if intercept else 0.0
        self._mean, level = ((weights * self._share) @ a for a in (X, y))
        root = np.sqrt(weights)[:, None]
        stacked = np.vstack([root * (X - self._mean), np.sqrt(alpha) * np.eye(d)])
        self._basis = np.eye(d) if rank in (None, d) else np.linalg.svd(stacked)[2][:rank].T
        q, self._upper = np.linalg.qr(stacked @ self._basis)
        self.coef = self._basis @ self._divide(q[:n].T @ (root * (y - level)), "N")
        self.intercept = level - self._mean @ self.coef

    def _divide(self, columns, trans):
        if not (len(columns) and self._upper.diagonal().all()):
            return columns * np.nan
        return scipy.linalg.solve_triangular(self._upper, columns, trans, check_finite=False)

    def residual(self, X, y):
        return X @ self.coef + self.intercept - np.reshape(y, (len(X), -1))

    def leverage(self, A, F):
        a, f = (self._divide(((rows - self._mean) @ self._basis).T, "T") for rows in (A, F))
        return a.T @ f + self._share

    def rho_max(self, F, weights=None):
        kernel = self.leverage(F, F)
        return 1 / _top(kernel, weights) if np.isfinite(kernel).all() else np.nan


def allowed(exact, measure):
    """The standard: 100 times the worst QR refit's relative error in `measure(fit)`, or 1e-11."""
    truth = measure(exact)
    with np.errstate(all="ignore"):
        return max(FLOOR, *(100 * relative(measure(refit), truth) for refit in exact.refits))


def excess(value, exact, measure):
    """The error of `value` over what the standard allows: at most 1 where it is met."""
    error = relative(value, measure(exact))
    if error <= FLOOR:
        return error / FLOOR
    limit = allowed(exact, measure)
    return error / limit if limit < np.inf else 0.0
