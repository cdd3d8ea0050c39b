"""The objective of a logistic model, and the passes over the rows that give its gradient."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leverage.data.rows import Rows
from leverage.linalg import compensated, sparse
from leverage.linalg.arrays import Array, gaussian
from leverage.linalg.problem import CACHED, Block, Frame, Problem
from leverage.models.losses import Sigmoid, Softmax

KEPT = 2**20
"""Entries up to which the rows are read once and kept as one block."""
STORED = 4 * KEPT
"""The same for the entries that sparse rows store. A copy of them costs several passes."""
TINY = CACHED // 4
"""Entries up to which sparse rows are read as one dense block, as SciPy's overhead would rule."""
OFFSET = 16
"""How many times its spread a feature may lie from zero before it is shifted."""


def frame_for(rows: Rows, lead: int, free: bool, before: Frame | None = None) -> Frame:
    """The earlier frame or none if that will do, since a shift costs a copy in every pass.

    Only a free intercept can take up a shift without changing the penalty.
    """
    if not free:
        return before or Frame(lead)
    x = rows.sample().x
    middle, spread = x[len(x) // 2], x[-1 - len(x) // 8] - x[len(x) // 8]
    for frame in filter(None, (before, Frame(1))):
        if (np.abs(frame.centre(middle)) <= OFFSET * spread).all():
            return frame
    return Frame(1, np.where(np.abs(middle) <= OFFSET * spread, 0.0, middle))


def centred(theta: Array) -> Array:
    """θ with a sum of zero over the classes, if each has a logit."""
    width = theta.shape[1]
    return theta if width == 1 else theta - theta @ np.ones((width, 1)) / width


def squared(x: Array) -> Array:
    """Each entry of a dense or a sparse block times itself."""
    block: sparse.Sparse = x
    out: Array = sparse.like(block, block.data**2) if sparse.is_sparse(x) else x * x
    return out


class Runs(Rows):
    """Rows whose blocks end at each forgotten row, so that none is a copy."""

    def _spans(self, rows: int) -> Iterator[Array | slice]:
        edges = [-1, *self.marked.tolist(), self.store.shape[0]]
        for hole, stop in pairwise(edges):
            yield from (slice(top, min(top + rows, stop)) for top in range(hole + 1, stop, rows))


@dataclass(frozen=True, eq=False)
class Point:
    """Parameters in the frame, with the logits of all rows and the gradient."""

    theta: Array
    logits: Array
    gradient: Array

    @property
    def place(self) -> tuple[Array, Array]:
        return self.theta, self.logits

    @cached_property
    def probabilities(self) -> Array:
        """A column for each class, kept above zero so that ratios exist."""
        loss = Sigmoid() if self.theta.shape[1] == 1 else Softmax()
        return np.asarray(np.maximum(loss.probabilities(self.logits), 1e-290))


class Screen(NamedTuple):
    """Each row's product with one random direction, which costs a sixth of a fingerprint.

    A row that keeps its product to 1e-12 of the features' sizes has changed by no more than
    rounding. Any other row has its fingerprint checked.
    """

    direction: Array
    products: Array

    @classmethod
    def of(cls, objective: "Objective", sizes: Array) -> "Screen":
        drawn = gaussian(len(sizes))
        direction = (drawn + np.sign(drawn)) / sizes
        return cls(direction, np.concatenate([x @ direction for _, x in objective.streamed()]))

    def without(self, ranks: Array) -> "Screen":
        return Screen(self.direction, np.delete(self.products, ranks))

    def check(self, rows: Rows, places: slice, x: Array) -> None:
        same = np.abs(x @ self.direction - self.products[places]) <= 1e-12
        if not same.all():
            rows.take(places.start + np.flatnonzero(~same))


class Objective:
    """Σ wᵢ ℓᵢ + alpha‖θ‖²/2 for the length of one call, in which X is checked once.

    Attributes:
        filled: The entries that a row stores, on average. Blocks are CSR arrays if `sparse`.
        screen: A quicker check of X than its fingerprints, if an earlier call left one.
        precise: Whether gradients are summed with about 40 extra bits.
        passes: How often `blocks` has been read.
    """

    def __init__(self, rows: Rows, alpha: float, frame: Frame, free: bool, width: int) -> None:
        self.rows, self.alpha, self.frame, self.width = rows, alpha, frame, width
        self.n, self.size = len(rows), frame.lead + rows.shape[1]
        self.loss = Sigmoid() if width == 1 else Softmax()
        self.targets, weights = rows.targets()
        self.weights = np.ones((self.n, 1)) if weights is None else weights[:, None]
        self.counted = slice(None) if weights is None else weights > 0
        self.penalty = np.full((self.size, 1), alpha)
        self.penalty[: int(free)] = 0.0
        self.free, self.precise, self.sparse = free, False, rows.sparse
        self.sparse &= self.n * self.size > TINY
        self.filled = 1 + rows.store.x.nnz / rows.store.shape[0] if self.sparse else self.size
        self.small = self.n * self.filled <= (STORED if self.sparse else KEPT)
        self.screen: Screen | None = None
        self._checked, self.passes = False, 0
        runs = rows.others and self.n * self.size > CACHED // 8 * len(rows.marked)
        runs &= not self.sparse
        kind = Runs if runs else Rows
        self._source = kind(copy(rows.store), rows.marked, rows.others, rows.weighty)
        # Blocks that are copies must fit the inner cache; views gain more from BLAS threads.
        views = runs and frame.x_shift is None and rows.store.x.dtype == np.float64
        self._entries = max(KEPT, 512 * self.size) if views else CACHED // 2
        self._kept = frame.centre(self._read(rows, np.arange(self.n))) if self.small else None

    def _read(self, rows: Rows, ranks: Array) -> Array:
        x = rows.stored(ranks).x
        return x if self.sparse else sparse.dense(x)

    def _raw(self, entries: int) -> Iterator[Block]:
        if self.sparse:  # each block costs a sweep over the columns too
            return self._source.compressed(int(max(KEPT, 4 * self.size) / self.filled) + 1)
        return self._source.blocks(max(entries // self.size, 16))

    def blocks(self, entries: int = CACHED // 2) -> Iterator[tuple[slice, Array]]:
        """The centred inputs, with their places among the rows."""
        self.passes += 1
        if self._kept is not None:
            yield slice(None), self._kept
            return
        start, screen = 0, None if self._checked else self.screen
        self._source.store.watched &= screen is None  # on our own copy of the store
        for block in self._raw(entries):
            x = self.frame.centre(block.x)
            places = slice(start, start := start + x.shape[0])
            if screen is not None:
                screen.check(self.rows, places, x)
            yield places, x
        self._checked, self._source.store.watched = True, False

    def streamed(self) -> Iterator[tuple[slice, Array]]:
        """`blocks` for a pass that only multiplies them."""
        return self.blocks(self._entries)

    def design(self, ranks: Array) -> Array:
        """The design rows that stand at these places, sparse if X is."""
        if self._kept is not None:
            return Frame(self.frame.lead).design(self._kept[ranks])
        return self.frame.design(self._read(self._source, ranks))

    def residual(self, logits: Array, rows: slice = slice(None)) -> Array:
        """w · δ."""
        return np.asarray(self.weights[rows] * self.loss.gradient(logits, self.targets[rows]))

    def value(self, theta: Array, logits: Array) -> float:
        losses = self.weights[:, 0] @ self.loss.value(logits, self.targets)
        return float(losses + np.vdot(theta, self.penalty * theta) / 2)

    def at(self, theta: Array) -> Point:
        """One pass: each block gives its logits and its gradient while it is in the cache."""
        if self.precise:
            return self._precisely_at(theta)
        theta = np.ascontiguousarray(theta)  # mixed layouts slow every sum of long vectors
        # By columns, since NumPy is slow to reduce over a short last axis.
        logits, gradient = np.empty((self.n, self.width), order="F"), self.penalty * theta
        for rows, x in self.streamed():
            logits[rows] = self.frame.times(x, theta)
            gradient += self.frame.transposed_times(x, self.residual(logits[rows], rows))
        return Point(theta, logits, gradient)

    def _precisely_at(self, theta: Array) -> Point:
        problem, start = Problem(self.rows, self.alpha, self.frame), 0
        logits, high, low = np.empty((self.n, self.width)), self.penalty * theta, np.zeros(())
        blocks = self._source.compressed(sparse.TERMS) if self.sparse else self._raw(CACHED // 2)
        for x, y, _ in blocks:
            rows = slice(start, start := start + len(y))
            zeros = np.zeros((len(y), self.width))
            logits[rows], design = problem.precise_residual(Block(x, zeros, None), -theta)
            parts = [self.residual(logits[rows], rows)]
            if self.width > 1:
                # A row's δ must sum to exactly zero, or rounding moves whole groups of classes.
                excess = sum(compensated.total(parts[0].T))
                parts.append(np.where(y == np.arange(self.width), -np.c_[excess], 0.0))
            terms = [term for part in parts for term in design.transposed_times(part)]
            high, error = compensated.total([high, *terms])
            low = low + error
        return Point(theta, logits, high + low)

    def cold(self) -> Array:
        """The best parameters that ignore X."""
        theta = np.zeros((self.size, self.width))
        if self.free:
            logs = np.log(np.bincount(self.targets[:, 0], self.weights[:, 0]))
            theta[0] = logs[1] - logs[0] if self.width == 1 else logs
        return centred(theta)
