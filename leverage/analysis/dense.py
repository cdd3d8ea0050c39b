"""The local approximation of a model small enough to factor its curvature."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from leverage.analysis.approximate import Approximate
from leverage.analysis.local import Points, Push
from leverage.analysis.whitened import Whitened
from leverage.data import checks
from leverage.linalg.arrays import Array
from leverage.linalg.factors import Factor


class Dense(Approximate, Whitened):
    @cached_property
    def factor(self) -> Factor:  # type: ignore[override]
        assert self.h.factor is not None
        return self.h.factor

    @cached_property
    def white(self) -> Array:  # type: ignore[override]
        size = self.original._theta.size
        parts = [self.factor.whiten(j.reshape(-1, size)) for _, j in self.at_forget.jacobians()]
        return np.concatenate(parts).reshape(*self.outputs.shape, -1)

    @cached_property
    def drift(self) -> Array:  # type: ignore[override]
        return -self.factor.whiten(self.leftover.reshape(1, -1)).T

    def solve(self, rhos: Array, push: Push) -> Points:
        self.check_push(push)
        return super().solve(rhos, push)

    def images(self, x: Array, columns: Array) -> Array:
        theta = self.retrained._theta
        size = max(1, 2**21 // (theta.size * self.block))
        parts = (checks.array(x[k : k + size], "X") for k in range(0, max(x.shape[0], 1), size))
        jacobians = (self.original._tape(theta, part).jacobian() for part in parts)
        return np.concatenate([j.reshape(-1, theta.size) @ columns for j in jacobians])

    def retain_images(self, columns: Array) -> Iterator[Array]:
        size = max(1, 2**21 // (columns.shape[1] * self.block))
        return (self.images(x, columns) for _, x in self.retain_rows.inputs(size))
