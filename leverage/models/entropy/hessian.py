"""The Hessian of a logistic objective, whole or from a sample of its terms.

Row i adds wᵢ p_k p_l (e_k − e_l)(e_k − e_l)ᵀ ⊗ aᵢaᵢᵀ for each pair of classes k < l. No term is
negative, so any subset is a curvature too, and most terms of a good classifier are negligible.

Only differences of logits matter, so matrices leave out one reference class. It is the class with
the most curvature: its rounding would swamp a class that is nearly separable.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leverage.linalg import sparse
from leverage.linalg.arrays import Array
from leverage.linalg.factors import triangle
from leverage.linalg.problem import Frame
from leverage.models.entropy.objective import KEPT, Objective, Point, squared

GOLDEN = 0.6180339887498949


class Terms(NamedTuple):
    """For each term: its row, its two classes and its weight."""

    row: Array
    first: Array
    second: Array
    weight: Array

    def only(self, places: Array | slice) -> "Terms":
        return Terms(*(part[places] for part in self))

    def roots(self, design: Array, classes: int) -> Array:
        """Rows A whose AᵀA is the sum of the terms, over the first classes."""
        among, design = np.arange(classes), sparse.dense(design)
        signs = 1.0 * (self.first[:, None] == among) - (self.second[:, None] == among)
        signs *= np.sqrt(self.weight)[:, None]
        return np.reshape(signs[:, :, None] * design[:, None], (-1, classes * design.shape[1]))


@dataclass(frozen=True, eq=False)
class Hessian:
    """The curvature at one point. Vectors run over the classes in `order`, then the features.

    Attributes:
        order: The classes, with the reference last.
        probabilities: Of shape (n, classes), in that order.
        variances: w p (1 − p), of the same shape.
        scores: What a unit weight would add to each row's leverage in each class, times the
            oversampling; None to keep every term.
    """

    order: Array
    weights: Array
    probabilities: Array
    variances: Array
    scores: Array | None = None

    @classmethod
    def at(cls, objective: Objective, point: Point, order: Array | None = None) -> "Hessian":
        p, w = point.probabilities, objective.weights
        if objective.width == 1:
            return cls(np.array([1, 0]), w, p[:, ::-1], w * p * p[:, ::-1])
        # Subtracting from 1 would lose the curvature of a confident row.
        small = p <= 0.5
        variances = w * p * np.where(small, 1 - p, (p * small).sum(axis=1, keepdims=True))
        order = variances.sum(axis=0).argsort() if order is None else order
        return cls(order, w, p[:, order], variances[:, order])

    @property
    def rank(self) -> int:
        """The number of classes other than the reference."""
        return len(self.order) - 1

    @property
    def width(self) -> int:
        """The number of logits."""
        return self.rank + (self.rank > 1)

    @cached_property
    def coupling(self) -> Array:
        """The penalty's matrix over the differences from the reference class."""
        return np.eye(self.rank) - (self.rank > 1) / len(self.order)

    @cached_property
    def _places(self) -> Array:
        return self.order.argsort()

    def reduced(self, gradients: Array) -> Array:
        """Columns (p, c, k) that sum to zero over the classes, as (rank · p, k)."""
        kept = gradients if self.rank == 1 else gradients[:, self.order[:-1]].swapaxes(0, 1)
        return kept.reshape(self.rank * len(gradients), gradients.shape[-1])

    def expanded(self, steps: Array) -> Array:
        """Columns (rank · p, k) of differences, as (p, c, k) with a sum of zero over classes."""
        if self.rank == 1:
            return steps[:, None]
        out = np.zeros((len(self.order), len(steps) // self.rank, steps.shape[1]))
        out[:-1] = steps.reshape(out[:-1].shape)
        return np.asarray(out - out.sum(axis=0) / len(out))[self._places].swapaxes(0, 1)

    def moments(self, objective: Objective) -> tuple[Array, Array]:
        """Σ v a and Σ v a² as (classes, p), for the variances v: the second is the diagonal."""
        sums, squares = np.zeros((2, len(self.order), objective.size))
        for rows, x in objective.blocks():
            sums += objective.frame.transposed_times(x, self.variances[rows]).T
            squares += objective.frame.transposed_times(squared(x), self.variances[rows]).T
        return sums, squares

    def sampled(self, objective: Objective, diagonal: Array, times: float) -> "Hessian":
        """With about `times` terms a parameter, drawn by their share of the diagonal."""
        units = times / (diagonal + objective.penalty.T).T
        scores = [objective.frame.times(squared(x), units) for _, x in objective.blocks()]
        return Hessian(*self._parts, np.concatenate(scores))

    @property
    def _parts(self) -> tuple[Array, Array, Array, Array]:
        return self.order, self.weights, self.probabilities, self.variances

    def terms(self, rows: Array | None = None) -> Iterator[Terms]:
        """The terms of these rows, a first class at a time. A row always gives the same ones."""
        rows = np.arange(len(self.weights)) if rows is None else rows
        p, w = self.probabilities[rows].T.copy(), self.weights[rows].T
        scores = None if self.scores is None else self.scores[rows].T.copy()
        for first in range(self.rank):
            weight = w * p[first] * p[first + 1 :]
            if scores is not None:
                chance = np.minimum(weight * (scores[first] + scores[first + 1 :]), 1.0)
                phase = 2**0.5 * (first * self.rank + np.arange(1, len(weight) + 1))
                draw = GOLDEN * rows + phase[:, None]
                drawn = draw - np.floor(draw) < chance
                weight = np.divide(weight, chance, out=np.zeros(weight.shape), where=drawn)
            later, place = np.nonzero(weight)
            yield Terms(
                rows[place], np.full(len(place), first), first + 1 + later, weight[later, place]
            )

    def matrix(self, objective: Objective) -> Array:
        """The upper triangle of the Hessian, with the penalty."""
        rank, p = self.rank, objective.size
        whole = self.scores is None and not objective.sparse
        out = self._whole(objective) if whole else self._by_pairs(objective)
        np.einsum("kjlj->klj", out)[...] += self.coupling[..., None] * objective.penalty[:, 0]
        return out.reshape(rank * p, rank * p)

    def _whole(self, objective: Objective) -> Array:
        rank, p, lead = self.rank, objective.size, objective.frame.lead
        out, own = np.zeros((rank, p, rank, p)), np.zeros((rank, p, p))
        for rows, x in objective.blocks(KEPT // rank):
            a = Frame(lead).design(x)
            for k in range(rank):
                root = np.sqrt(self.variances[rows, k, None]) * a
                own[k] += root.T @ root
            if rank > 1:
                shares = np.sqrt(self.weights[rows]) * self.probabilities[rows, :-1]
                root = np.multiply(shares[:, :, None], a[:, None], order="C").reshape(len(a), -1)
                out -= (root.T @ root).reshape(out.shape)
        np.einsum("kikj->kij", out)[...] = own
        return out

    def _by_pairs(self, objective: Objective) -> Array:
        rank, p = self.rank, objective.size
        out, height = np.zeros((rank, p, rank, p)), max(int(KEPT / objective.filled), p)
        for k, terms in enumerate(self.terms()):
            edges = np.searchsorted(terms.second, np.arange(rank + 2))
            for other in range(k + 1, rank + 1):
                for top in range(edges[other], edges[other + 1], height):
                    part = terms.only(slice(top, min(top + height, edges[other + 1])))
                    root = objective.design(part.row)
                    if objective.sparse:
                        gram = np.zeros((p, p))
                        sparse.add_gram(gram, sparse.scaled(root, np.sqrt(part.weight)))
                    else:
                        root *= np.sqrt(part.weight)[:, None]
                        gram = root.T @ root
                    out[k, :, k] += gram
                    if other < rank:
                        out[other, :, other] += gram
                        out[k, :, other] -= gram
        return out

    def triangle(self, objective: Objective) -> Array:
        """R with RᵀR = H, by QR, which loses half as many digits as the matrix does."""
        upper = np.kron(
            np.linalg.cholesky(self.coupling).T, np.diag(objective.penalty[:, 0] ** 0.5)
        )
        height = max(KEPT // len(upper), len(upper))
        for terms in self.terms():
            for top in range(0, len(terms.row), height):
                part = terms.only(slice(top, top + height))
                rows = np.concatenate([upper, part.roots(objective.design(part.row), self.rank)])
                # With the largest rows first, an outlier's rounding stays out of the others.
                upper = triangle(rows[np.argsort(-np.abs(rows).max(axis=1))])
        return upper

    @cached_property
    def _likeliest(self) -> Array:
        return np.asarray(self.probabilities.argmax(axis=1))

    def times(self, objective: Objective, vector: Array) -> Array:
        """H @ vector, in one pass."""
        step = vector.reshape(self.rank, -1)
        out = self.coupling @ step if self.rank > 1 else step.copy()
        out *= objective.penalty.T
        for rows, x in objective.streamed():
            moved = objective.frame.times(x, step.T)
            if self.rank == 1:
                moved *= self.variances[rows, :1]
            else:
                p, moved = self.probabilities[rows], np.column_stack([moved, np.zeros(len(moved))])
                # Measured from the likeliest class, a confident row's terms do not cancel.
                moved -= moved[np.arange(len(p)), self._likeliest[rows], None]
                moved -= np.einsum("ic,ic->i", p, moved)[:, None]
                moved = self.weights[rows] * p[:, :-1] * moved[:, :-1]
            out += objective.frame.transposed_times(x, moved).T
        return out.ravel()
