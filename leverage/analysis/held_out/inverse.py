"""H⁻¹ applied to stacks of rows: through its factor, or for sparse rows written out.

A group of sparse rows uses few columns, so its kernel needs only a small block of H⁻¹, and its
cost does not grow with p.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from leverage.analysis.held_out.batch import Stack
from leverage.linalg.arrays import Array
from leverage.linalg.factors import Factor, Triangular
from leverage.linalg.stacks import outer


def _local(stack: Stack) -> tuple[Array, Array] | None:
    """Sparse rows in the s columns of their group, (k, m, s), and those columns, (k, s).

    None if a block of s × s for each group would be far larger than its dense rows.
    """
    (k, m), x, p = stack.ranks.shape, stack.apart(), stack.flat.shape[1]
    used, places = np.unique(x.indices, return_inverse=True)
    owners, columns = np.divmod(used, p)
    within = np.arange(len(used)) - np.searchsorted(owners, owners)
    width = within.max(initial=0) + 1
    if width**2 > 2 * m * p:
        return None
    support = np.zeros((k, width), dtype=np.intp)
    support[owners, within] = columns
    rows = scipy.sparse.csr_array((x.data, within[places], x.indptr), shape=(k * m, width))
    return stack.stacked(rows.toarray()), support


@dataclass(frozen=True, eq=False)
class Inverse:
    """H⁻¹ = WWᵀ for p parameters.

    Attributes:
        plain: Whether H is well enough conditioned to write out its inverse.
        entries: About how many X stores. Past p²/20, W alone is slower than H⁻¹ is to build.
    """

    factor: Factor
    p: int
    plain: bool
    entries: int

    @cached_property
    def rank(self) -> int:
        return int(self.factor.whiten(np.zeros((1, self.p))).shape[1])

    @cached_property
    def _root(self) -> Array:
        """W."""
        if isinstance(self.factor, Triangular):
            return np.asarray(lapack.dtrtri(self.factor.upper.T, lower=1)[0].T)
        return self.factor.unwhiten(np.eye(self.rank))

    @cached_property
    def _matrix(self) -> Array:
        if not isinstance(self.factor, Triangular):
            return np.asarray(self._root @ self._root.T)
        upper = lapack.dlauum(self._root.T, lower=1)[0].T
        return np.asarray(upper + np.triu(upper, 1).T)

    def white(self, stack: Stack) -> Array:
        """(k, m, rank), AW."""
        if self.plain and stack.thin:
            return stack.times(self._root)
        white = self.factor.whiten(rows := stack.dense)
        if not self.plain and isinstance(self.factor, Triangular):
            # One correction makes the product with an inverse as stable as a triangular solve.
            white += self.factor.whiten(rows - white @ self.factor.upper)
        return stack.stacked(white)

    def kernels(self, stack: Stack) -> Iterator[tuple[Array, Array]]:
        """(k, m, m), AH⁻¹Aᵀ; and (k, m), the size of the terms that sum to its diagonal.

        Where there is a quicker way whose terms may cancel, that comes first.
        """
        if self.plain and stack.thin and 20 * self.entries > self.p**2 and (local := _local(stack)):
            rows, support = local
            block = self._matrix[support[:, :, None], support[:, None]]
            terms = np.einsum("kms,kms,kss->km", rows, rows, block)
            yield rows @ block @ rows.mT, terms
        kernel = outer(self.white(stack))
        yield kernel, np.einsum("kii->ki", kernel)

    def solved(self, stack: Stack, force: Array) -> Array:
        """(k, p, c), H⁻¹Aᵀ force for each group."""
        k, m, c = force.shape
        if not self.plain:
            return self.unwhiten(self.white(stack).mT @ force)
        if not stack.thin:
            return self.solve(stack.pulled(force))
        # Row (group, output) of `mix` weights the rows of that group.
        members = np.arange(k * m).reshape(k, 1, m).repeat(c, axis=1).ravel()
        mix = scipy.sparse.csr_array((force.mT.ravel(), members, m * np.arange(k * c + 1)))
        return np.asarray((mix @ stack.flat) @ self._matrix).reshape(k, c, -1).mT

    def solve(self, columns: Array) -> Array:
        """H⁻¹ times each of (k, p, c)."""
        return self._mapped(self.factor.solve(self._flat(columns)), len(columns))

    def unwhiten(self, columns: Array) -> Array:
        """W times each of (k, rank, c)."""
        return self._mapped(self.factor.unwhiten(self._flat(columns)), len(columns))

    @staticmethod
    def _flat(columns: Array) -> Array:
        return columns.swapaxes(0, 1).reshape(columns.shape[1], len(columns) * columns.shape[2])

    @staticmethod
    def _mapped(columns: Array, count: int) -> Array:
        return columns.reshape(len(columns), count, -1).swapaxes(0, 1)
