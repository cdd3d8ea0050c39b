"""The inverse curvature of sparse rows by conjugate gradients, with a bound on each solve's error.

With the intercept eliminated, H is at least a known diagonal D, which is usually alpha·I. So a
residual g bounds the error of a solve: ‖δ‖_H ≤ ‖g/√D‖.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leverage.errors import PrecisionError
from leverage.linalg import sparse
from leverage.linalg.arrays import Array, check_size, norms
from leverage.linalg.factors import Factor
from leverage.linalg.problem import Block, Problem
from leverage.linalg.spectrum import Spectrum

SOLVED = 1e-11
"""The bound on the relative error of a solve, in the norm of H."""
MOST = 20_000
"""The steps after which any solve gives up."""
WIDTH = 16
"""Right sides that go through one iteration together."""


def stalled() -> PrecisionError:
    return PrecisionError(
        "X is too ill-conditioned for conjugate gradients under this alpha. Raise alpha, or bring "
        "the columns near 1 in size. If X is small enough to factor, pass solver='cholesky' or "
        "'dual'."
    )


def _dots(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", a, b))


class Operator:
    """The curvature of a problem through products with its rows, read once."""

    def __init__(self, problem: Problem, limit: float) -> None:
        (n, d), self.frame, self.alpha = problem.rows.shape, problem.frame, problem.alpha
        (block,) = problem.rows.compressed(n)
        self.block = Block(self.frame.centre(block.x), block.y - self.frame.y_shift, block.w)
        self.root = self.block.weighted(np.ones((n, 1)), 0.5)
        self.mass, self.limit, self.steps = float(norms(self.root)[0] ** 2), limit, 0
        x: sparse.Sparse = self.block.weighted(self.block.x, 0.5)
        self.squares = np.bincount(x.indices, x.data**2, d)
        self.mean = self.frame.lead * (x.T @ self.root) / self.mass
        self.x, self.used = sparse.packed(x)  # hashed features leave most columns empty
        self.floor, self.diagonal = self._diagonals()

    def _diagonals(self) -> tuple[Array, Array]:
        """The roots of D for all columns, and a preconditioner for those in use."""
        spread = np.maximum(self.squares - self.mass * self.mean[:, 0] ** 2, 0.0)[self.used]
        # A few columns in large units, as a price beside words, need a D of their own.
        order = np.argsort(spread)
        lighter = np.append(0.0, np.cumsum(spread[order]))
        apart = np.flatnonzero(spread[order] > 4 * lighter[:-1] + self.alpha)
        first = apart[apart >= len(order) - WIDTH].min(initial=len(order))
        heavy, light, floor = order[first:], lighter[first], np.full(len(self.mean), self.alpha)
        if len(heavy):
            centred = self.x[:, heavy].toarray() - self.root * self.mean[self.used[heavy], 0]
            least = np.linalg.svd(centred / norms(centred), compute_uv=False).min() ** 2
            # Half of the penalty keeps the light columns from standing in for the heavy ones.
            share = least * (len(heavy) < len(centred)) * self.alpha / (2 * light + self.alpha)
            floor[self.used] /= 2
            floor[self.used[heavy]] = self.alpha + share * norms(centred) ** 2
        # Scaling the light columns too would scatter the eigenvalue alpha of a null space.
        diagonal = np.maximum(spread, light / len(self.root)) + self.alpha
        return np.sqrt(floor)[:, None], diagonal[:, None]

    def pull(self, columns: Array) -> Array:
        """Aᵀ√S @ columns."""
        return self.frame.transposed_times(self.block.x, self.root * columns)

    def bound(self, columns: Array) -> Array:
        """At least the norm in H of H⁻¹ @ columns."""
        along = self.frame.lead * columns[0] / self.mass**0.5
        return np.asarray(np.hypot(norms(self._centred(columns) / self.floor), along))

    def solve(self, columns: Array, share: float = 0.0) -> tuple[Array, Array]:
        """H⁻¹ @ columns, and bounds on its errors: `SOLVED` of it, or this share of `bound`."""
        lead, right, enough = self.frame.lead, self._centred(columns), share * self.bound(columns)
        coef, left = right / self.alpha, np.zeros(columns.shape[1])
        for start in range(0, len(left), WIDTH):
            part = slice(start, start + WIDTH)
            coef[self.used, part], left[part] = self._iterate(right[self.used, part], enough[part])
        return np.concatenate([columns[:lead] / self.mass - self.mean.T @ coef, coef]), left

    def _centred(self, columns: Array) -> Array:
        """The right side for the coefficients alone."""
        return np.asarray(columns[self.frame.lead :] - self.mean * columns[0])

    def _iterate(self, residual: Array, enough: Array) -> tuple[Array, Array]:
        x, turned, unit = self.x, self.x.T, self.root / self.mass**0.5
        floor = self.floor[self.used]
        coef, direction = np.zeros_like(residual), np.zeros_like(residual)
        energy, previous = np.zeros(residual.shape[1]), np.ones(residual.shape[1])
        while True:
            left = norms(residual / floor)
            if (left <= np.maximum(SOLVED * np.sqrt(energy), enough)).all():
                return coef, left
            self.steps += 1
            if self.steps > self.limit or not np.isfinite(left).all():
                raise np.linalg.LinAlgError("conjugate gradients did not converge")
            scaled = residual / self.diagonal
            current = _dots(residual, scaled)
            direction *= np.divide(current, previous, out=0 * current, where=previous > 0)
            direction += scaled
            image = x @ direction
            for _ in range(2 * self.frame.lead):  # a mean left by rounding would reach a null space
                image -= unit * _dots(unit, image)
            product = turned @ image + self.alpha * direction
            bend = _dots(direction, product)
            step = np.divide(current, bend, out=0 * current, where=bend > 0)
            coef += step * direction
            residual -= step * product
            energy, previous = energy + step * current, current


@dataclass(frozen=True, eq=False)
class Implicit(Factor):
    """W = H⁻¹ [√penalty, Aᵀ√S], which takes one solve for each product."""

    problem: Problem

    def _solved(self, operator: Operator, columns: Array) -> Array:
        sizes = np.ldexp(1.0, np.frexp(np.abs(columns).max(axis=0))[1])  # so that squares fit
        try:
            return np.asarray(operator.solve(columns / sizes)[0] * sizes)
        except np.linalg.LinAlgError:
            raise stalled() from None

    def operator(self, columns: int) -> Operator:
        return Operator(self.problem, MOST * (1 + columns // WIDTH))

    def whiten(self, rows: Array) -> Array:
        return self.spanned(rows).white

    def spanned(self, rows: Array) -> "Spanned":
        shape = len(rows), self.problem.size + self.problem.rows.shape[0]
        check_size(shape, "The whitened forget rows", "model.forget(rows) needs none.")
        operator = self.operator(len(rows))
        steps = self._solved(operator, rows.T)
        images = operator.root * operator.frame.times(operator.block.x, steps)
        white = np.concatenate([np.sqrt(self.problem.penalty)[:, None] * steps, images]).T
        return Spanned(self, white, steps)

    def unwhiten(self, columns: Array) -> Array:
        operator, p = self.operator(columns.shape[1]), self.problem.size
        right = np.sqrt(self.problem.penalty)[:, None] * columns[:p] + operator.pull(columns[p:])
        return self._solved(operator, right)


@dataclass(frozen=True, eq=False)
class Spanned(Factor):
    """A factor that has solved for some rows, and needs no further solve within their span."""

    base: Implicit
    white: Array
    steps: Array  # W whiteᵀ

    def whiten(self, rows: Array) -> Array:
        return self.base.whiten(rows)

    @cached_property
    def _mixes(self) -> Array:
        """Orthonormal combinations of the whitened rows, but none that cancels many digits."""
        gram = self.white @ self.white.T
        sizes = np.sqrt(gram.diagonal())[:, None] + 1e-150
        values, vectors = Spectrum.of_matrix(gram / sizes / sizes.T)
        kept = values > 1e-8 * values[0]
        return np.asarray(vectors[:, kept] / np.sqrt(values[kept]) / sizes)

    def unwhiten(self, columns: Array) -> Array:
        shares, rest = np.zeros((len(self.white), columns.shape[1])), columns
        for _ in range(2):
            shares += self._mixes @ (self._mixes.T @ (self.white @ rest))
            rest = columns - self.white.T @ shares
        out: Array = self.steps @ shares
        if (beyond := norms(rest) > SOLVED * norms(columns)).any():
            out[:, beyond] += self.base.unwhiten(rest[:, beyond])
        return out
