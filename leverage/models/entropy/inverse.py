"""Stand-ins for the inverse Hessian of a logistic objective, and what each costs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from leverage.linalg import compensated, krylov
from leverage.linalg.arrays import EPS, Array, gaussian, norms
from leverage.linalg.factors import Factor, Triangular, Woodbury, cholesky
from leverage.linalg.problem import Frame
from leverage.models.entropy.hessian import Hessian, Terms
from leverage.models.entropy.objective import Objective, Point, Screen

LARGEST = 8192
"""Unknowns up to which the Hessian is factored."""
CONDITION = 1e11
"""The condition number, after scaling, up to which a Cholesky factor steers well."""
ROUGHLY = 0.1
"""The relative residual of a rough solve."""
PRODUCT = 6e-3
"""Nanoseconds for one operation of a large product. Only ratios of such costs are used."""


def pass_cost(objective: Objective) -> float:
    entry = (0.4 + 0.06 * objective.width) * (30 if objective.precise else 1)
    entry *= 5 if objective.sparse else 1
    return 6e4 + objective.n * (objective.filled * entry + 30 * objective.width)


def factor_costs(objective: Objective, times: float) -> tuple[float, float]:
    """The time to build a factor from all terms, and from `times` terms a parameter."""
    n, p, rank = objective.n, objective.size, max(objective.width - 1, 1)
    size, pairs = rank * p, rank * (rank + 1) / 2
    factor = PRODUCT * size**3 + 10 * size**2
    terms = min(times * size, n * pairs)
    drawing = 3 * pass_cost(objective) + pairs * (3e4 + 10 * n)
    if objective.sparse:
        filled, factor = objective.filled, factor + pairs * (5e5 + 3 * p**2)
        term = 100 + 20 * filled + min(3 * filled**2, p * (PRODUCT * p + 2))
        return factor + n * pairs * term, factor + terms * term + drawing
    return (
        factor + n * size * (PRODUCT * (size + p * (rank > 1)) + 2),
        factor + terms * p * (PRODUCT * p + 2) + drawing,
    )


def factorable(objective: Objective) -> bool:
    """Whether to factor. Where X is wide, conjugate gradients need few steps and are cheaper."""
    size = max(objective.width - 1, 1) * objective.size
    return size <= 128 or (size <= LARGEST and objective.size <= 2 * objective.n)


def orthogonal(objective: Objective, hessian: Hessian) -> bool:
    """Whether QR is affordable. It needs a full row for each pair of classes."""
    rank = hessian.rank
    return rank <= 2 or objective.n * rank**4 * objective.size**2 <= 1e10


@dataclass(frozen=True, eq=False)
class Diagonal(Factor):
    """W = 1 / units for centred features over all logits, for their differences from the last.

    Attributes:
        units: (width, p).
        means: (width, p).
        shares: (width, p), or (width, 1) for a free intercept alone. Centring takes
            (row · shares) · means from a row.
    """

    units: Array
    means: Array
    shares: Array

    def whiten(self, rows: Array) -> Array:
        width, p = self.units.shape
        given = rows.reshape(len(rows), max(width - 1, 1), p)
        out = np.concatenate([given, -given.sum(axis=1, keepdims=True)][:width], axis=1)
        for own, means, shares in zip(out.swapaxes(0, 1), self.means, self.shares, strict=True):
            own -= (own[:, : len(shares)] @ shares)[:, None] * means
        out /= self.units
        return out.reshape(len(rows), width * p)

    def unwhiten(self, columns: Array) -> Array:
        out = columns.reshape(*self.units.shape, columns.shape[1]) / self.units[..., None]
        along = np.einsum("cp,cpk->ck", self.means, out)
        out[:, : self.shares.shape[1]] -= self.shares[..., None] * along[:, None]
        return (out[:-1] - out[-1] if len(out) > 1 else out).reshape(-1, columns.shape[1])


@dataclass(frozen=True, eq=False)
class Inverse:
    """A factor of a Hessian, and what tells how far to trust it.

    Attributes:
        diagonal: The Hessian's diagonal, as (rank, p).
        places: Where the present rows stand among the Hessian's.
        condition: An estimate of the factor's condition number; infinite for a rough one.
    """

    hessian: Hessian
    factor: Factor
    diagonal: Array
    places: Array
    condition: float = np.inf

    @classmethod
    def factored(
        cls, objective: Objective, hessian: Hessian, times: float | None, limit: float = CONDITION
    ) -> Self:
        """By Cholesky, from `times` terms a parameter if that is cheaper than all.

        Past the condition number `limit` it takes QR, or where that is too slow, a rough factor.
        """
        whole, sample = factor_costs(objective, times or np.inf)
        if times and 1.5 * sample < whole:
            hessian = hessian.sampled(objective, hessian.moments(objective)[1], times)
        matrix, condition = hessian.matrix(objective), np.inf
        diagonal = matrix.diagonal().copy()
        with suppress(np.linalg.LinAlgError):
            factor = cholesky(matrix)
            condition = float((diagonal / factor.upper.diagonal() ** 2).max())
        if not condition <= limit and orthogonal(objective, hessian):
            factor, condition = Triangular.of(hessian.triangle(objective)), CONDITION
        elif not condition <= CONDITION:
            factor, condition = cholesky(matrix, 10 * diagonal / CONDITION), np.inf
        diagonal = diagonal.reshape(hessian.rank, -1)
        return cls(hessian, factor, diagonal, np.arange(objective.n), condition)

    @classmethod
    def of_diagonal(cls, objective: Objective, hessian: Hessian) -> Self:
        """A rough factor that costs one pass."""
        sums, diagonal = hessian.moments(objective)
        diagonal += objective.penalty.T
        lead, width = objective.frame.lead, objective.width
        # Centring parts the features from the intercept, which halves the passes on real data.
        mass = hessian.variances.sum(axis=0)[:width, None] + 1e-300
        means = sums[:width] / mass
        means[:, : int(objective.free)] = 0.0
        squares = np.maximum(diagonal[:width] - means * sums[:width], 1e-12 * diagonal[:width])
        # Features of like size get one unit. Steps then stay among the combinations of the rows,
        # and off those a wide X has only the slight curvature of the penalty.
        features = squares[:, lead:]
        typical = np.sort(features[:, :: 1 + objective.size // 512])
        np.maximum(features, 4 * typical[:, [typical.shape[1] // 2]], out=features)
        shares = np.ones((width, 1))
        if not objective.free:  # then invert diag(squares) + mass · means meansᵀ
            root = np.sqrt(1 + (means * sums[:width] / squares).sum(axis=1, keepdims=True))
            shares = sums[:width] / squares / (root * (root + 1))
        factor = Diagonal(np.sqrt(squares), means, shares)
        return cls(hessian, factor, diagonal[:-1], np.arange(objective.n))

    @property
    def rough(self) -> bool:
        """Whether the factor is only a preconditioner for `iterated`."""
        return self.condition == np.inf

    def without(self, gone: Objective, ranks: Array, budget: float) -> Self | None:
        """Less the terms of these rows; None if that would lose digits or take too long."""
        hessian, size, factor = self.hessian, self.diagonal.size, self.factor
        if self.condition >= CONDITION or len(ranks) > 2 * size:
            return None
        rows = self.places[ranks]
        terms = Terms(*map(np.concatenate, zip(*hessian.terms(rows), strict=True)))
        count = len(terms.row) + (factor.columns.shape[1] if isinstance(factor, Woodbury) else 0)
        if count > 2 * size or 2 * PRODUCT * len(terms.row) * (size + count) ** 2 > budget:
            return None
        if len(terms.row):
            roots = terms.roots(gone.design(np.searchsorted(rows, terms.row)), hessian.rank)
            try:
                factor = Woodbury.remove(factor, roots, np.zeros((len(roots), 1)))[0]
            except np.linalg.LinAlgError:
                return None
            if not np.square(factor.columns).sum() * self.condition <= CONDITION:
                return None
        return replace(self, factor=factor, places=np.delete(self.places, ranks))

    def screen(self, objective: Objective) -> Screen | None:
        """For the next deletion, if a change that slips through it cannot matter."""
        if objective.small or objective.precise or self.condition > 1e4:
            return None
        if objective.screen is not None:
            return objective.screen
        squares = self.diagonal.min(axis=0) / self.hessian.variances.sum()
        return Screen.of(objective, np.sqrt(squares[objective.frame.lead :]))

    def solve(self, gradient: Array) -> Array:
        """For a gradient in the shape of θ."""
        right = self.hessian.reduced(gradient[..., None])
        return self.hessian.expanded(self.factor.solve(right))[..., 0]

    def decrement(self, gradient: Array) -> float:
        """gᵀH⁻¹g: the squares of a Newton step's logits, summed with their curvatures."""
        white = self.factor.whiten(self.hessian.reduced(gradient[..., None]).T)
        return float(np.vdot(white, white))

    def doubt(self, objective: Objective, probabilities: Array) -> float:
        """About the most by which the factor overstates the curvature at these probabilities."""
        before = self.hessian.probabilities
        before = before if len(before) == len(self.places) else before.take(self.places, axis=0)
        return float((before / probabilities[:, self.hessian.order])[objective.counted].max())

    def share(self, gradient: Array, residual: float) -> float:
        """The relative residual of `iterated` that leaves at most this much of the gradient."""
        units = np.sqrt(self.diagonal).ravel()
        size = units.max() * np.linalg.norm(self.hessian.reduced(gradient[..., None])[:, 0] / units)
        return min(max(residual / (float(size) + 1e-300), 1e-13), ROUGHLY)

    def iterated(self, objective: Objective, gradient: Array, share: float) -> Array:
        """`solve` by conjugate gradients, to this relative residual."""
        hessian, units = self.hessian, np.sqrt(self.diagonal).ravel()
        right = hessian.reduced(gradient[..., None])[:, 0] / units
        step = krylov.solve(
            lambda v: hessian.times(objective, v / units) / units,
            right,
            lambda v: units * self.factor.solve((units * v)[:, None])[:, 0],
            share,
        )
        return hessian.expanded((step / units)[:, None])[..., 0]

    def noise(self, objective: Objective, point: Point) -> tuple[Array, float]:
        """A step that the rounding of the gradient's sums could cause, and a limit on the norm of
        all its rounding."""
        hessian, spread = self.hessian, np.sqrt(self.diagonal)
        force = np.abs(objective.residual(point.logits)).sum(axis=0)
        force = force if objective.width == 1 else force[hessian.order]
        sums = EPS * spread * (force / np.sqrt(hessian.variances.sum(axis=0)))[:-1, None]
        logits = np.linalg.norm(spread) * (spread @ np.abs(point.theta)).max()
        limit = 8 * float(np.linalg.norm(sums) + EPS * logits)
        right = sums.reshape(-1, 1) * gaussian(sums.size, 3)
        right *= compensated.GAIN if objective.precise else 1.0
        # A rough factor may miss a direction that only the penalty holds.
        steps = right / objective.alpha if self.rough else self.factor.solve(right)
        return hessian.expanded(steps[:, [norms(steps).argmax()]])[..., 0], limit


@dataclass(frozen=True, eq=False)
class Whole(Factor):
    """An `Inverse` over θ.ravel() in the caller's coordinates.

    A shift common to all classes has only the curvature `common` of the penalty, one a feature.
    """

    inverse: Inverse
    frame: Frame
    common: Array

    def whiten(self, rows: Array) -> Array:
        hessian = self.inverse.hessian
        width = hessian.width
        columns: Array = rows.T.reshape(len(self.common), width, len(rows))
        sums = columns.sum(axis=1)
        if self.frame.x_shift is not None:
            columns = columns - np.r_[0.0, self.frame.x_shift][:, None, None] * columns[0]
        if width == 1:
            return self.inverse.factor.whiten(columns[:, 0].T)
        white = self.inverse.factor.whiten(hessian.reduced(columns - columns.mean(1)[:, None]).T)
        return np.concatenate([white, sums.T / np.sqrt(width * self.common)], axis=1)

    def unwhiten(self, columns: Array) -> Array:
        hessian, p = self.inverse.hessian, len(self.common)
        own = columns if hessian.rank == 1 else columns[:-p]
        steps = hessian.expanded(self.inverse.factor.unwhiten(own))
        steps = self.frame.unshifted(steps.reshape(p, -1)).reshape(steps.shape)
        if hessian.rank > 1:
            steps += (columns[-p:] / np.sqrt(hessian.width * self.common)[:, None])[:, None]
        return steps.reshape(p * hessian.width, columns.shape[1])
