"""The local approximation of a large model, from products alone: J and K are never stored."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from leverage.analysis.approximate import Approximate
from leverage.analysis.curvature import explained, flat
from leverage.analysis.evidence import Estimate
from leverage.analysis.local import Points, Push, without
from leverage.linalg import krylov
from leverage.linalg.arrays import Array

PROBES = 24


class MatrixFree(Approximate):
    def solve(self, rhos: Array, push: Push) -> Points:
        self.check_push(push)
        shape, precondition = self.original._theta.shape, self.h.precondition
        weight = 1.0 if push.weight is None else push.weight
        h: krylov.Operator = self.h.times
        f = flat(self.at_forget.curvature(weight, push.slope), shape)
        constant, slope = -self.leftover.ravel(), self.at_forget.gradient(weight).ravel()
        start, offset = self._start(weight), np.zeros(len(slope))
        if push.fixed is not None:
            free = partial(without, push.fixed)
            offset, start = (self.away - free(self.away)).ravel(), free(start)
            constant, slope = free(constant - h(offset)), free(slope + f(offset))
            size = krylov.typical(h, len(slope))
            h, f = krylov.confined(h, free, size), krylov.confined(f, free, 0.0)
            precondition = precondition and krylov.confined(precondition, free, 1 / size)
        with explained(self.original):
            if push.weight is None and push.fixed is None:
                top = self._top
            else:
                floor = 0.01 / rhos[-1] if push.slope is not None and rhos[-1:].any() else 0.0
                top = krylov.top(f, h, start, precondition, floor, least=self.h.least)
            steps, left, limit = krylov.below_limit(
                h, f, rhos, constant, slope, precondition, top, self.h.least
            )
        return Points((steps + offset).reshape(len(steps), *shape), limit, left)

    def _start(self, weight: Array | float = 1.0) -> Array:
        """A random vector among the forget rows' gradients, where the top eigenvector begins."""
        drawn = np.random.default_rng(0).standard_normal(self.outputs.shape)
        bent = self.original._loss.curvature(self.outputs)(drawn)
        return self.at_forget.pull((self.weights * weight)[:, None] * bent).ravel()

    @cached_property
    def _top(self) -> krylov.Top:
        f, start = flat(self.at_forget.curvature(), self.original._theta.shape), self._start()
        return self._climbed(f, start)

    def _climbed(self, f: krylov.Operator, start: Array) -> krylov.Top:
        return krylov.top(f, self.h.times, start, self.h.precondition, least=self.h.least)

    def _influence(self, cotangent: Array) -> Array:
        """n H⁻¹J_fᵀ cotangent: one solve."""
        right = self.at_forget.pull(cotangent.reshape(self.outputs.shape))
        return self.original.n * self.h.solve(right)[0]

    def _kernel(self, push: Callable[[Array], Array]) -> Array:
        size = self.outputs.size
        columns = [push(self._influence(np.eye(1, size, index))).ravel() for index in range(size)]
        return np.stack(columns, axis=1)

    def kernel(self, X: Any) -> Array:
        return self._kernel(lambda step: self.original._map(X, lambda x: self.push(step, x)))

    def self_kernel(self) -> Array:
        kernel = self._kernel(self.at_forget.push)
        return np.asarray((kernel + kernel.T) / 2)

    def cross_kernel(self) -> Array:
        return self._kernel(self.push_retain)

    def lambda_max(self) -> Estimate:
        rows, drawn = self.at_forget, np.random.default_rng(0).standard_normal(self.outputs.shape)
        f = flat(lambda step: rows.pull(rows.push(step)), rows.theta.shape)
        with explained(self.original):
            start = rows.pull(drawn).ravel()
            value, left, _ = self._climbed(f, start)
        return Estimate(self.original.n * value, self.original.n * value * left)

    def cross_norm(self, frobenius: bool) -> Estimate:
        size, rng = self.outputs.size, np.random.default_rng(0)
        if size <= PROBES:
            norm = float(np.linalg.norm(self.cross_kernel(), "fro" if frobenius else 2))
            return Estimate(norm, norm * krylov.TOLERANCE**0.5)
        if frobenius:
            squares = []
            for _ in range(PROBES):  # the probes scatter far more than a rough solve errs
                right = self.at_forget.pull(rng.choice([-1.0, 1.0], self.outputs.shape))
                with explained(self.original):
                    step = krylov.solve(self.h.times, right.ravel(), self.h.precondition, 1e-4)
                change = self.push_retain(self.original.n * step.reshape(right.shape))
                squares.append(np.square(change).sum())
            norm = float(np.sqrt(np.mean(squares)))
            return Estimate(norm, float(np.std(squares, ddof=1)) / PROBES**0.5 / (norm + 1e-300))

        def normal(vector: Array) -> Array:
            back = self.at_retain.pull(self.push_retain(self._influence(vector)))
            return self.original.n * self.at_forget.push(self.h.solve(back)[0]).ravel()

        with explained(self.original):
            norm = float(krylov.leading(normal, rng.standard_normal(size), 1, 1e-2)[0][0]) ** 0.5
        return Estimate(norm, norm * 5e-3)
