"""What a pass over rows needs from a sparse block, in time proportional to its non-zeros."""

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from leverage.linalg.arrays import Array

Sparse: TypeAlias = Any
"""A `scipy.sparse.csr_array` with no entry stored twice."""

TERMS = 4096
"""The rows in one sparse product. It sums in sequence, so more would add rounding."""


def is_sparse(x: Any) -> bool:
    return not isinstance(x, np.ndarray) and scipy.sparse.issparse(x)


def dense(x: Any) -> Array:
    """A block as an array, whether it is sparse or not."""
    return np.asarray(x.toarray() if is_sparse(x) else x)


def like(x: Sparse, data: Array) -> Sparse:
    """The pattern of x with other entries."""
    return scipy.sparse.csr_array((data, x.indices, x.indptr), shape=x.shape)


def rows(x: Sparse, span: Array | slice) -> Sparse:
    """x[span], where a run of rows shares the memory of x."""
    if not isinstance(span, slice):
        return x[span]
    start, stop, _ = span.indices(x.shape[0])
    if stop - start == x.shape[0]:
        return x
    ends = x.indptr[start : stop + 1]
    parts = x.data[ends[0] : ends[-1]], x.indices[ends[0] : ends[-1]], ends - ends[0]
    return scipy.sparse.csr_array(parts, shape=(stop - start, x.shape[1]))


def scaled(x: Sparse, factors: Array) -> Sparse:
    """Each row times its factor."""
    return like(x, x.data * np.repeat(factors, np.diff(x.indptr)))


def scattered(values: Array, columns: Array, d: int) -> Sparse:
    """A matrix of d columns that has `values` in these, and is empty elsewhere."""
    k, width = values.shape
    parts = values.ravel(), np.tile(columns, k), width * np.arange(k + 1)
    return scipy.sparse.csr_array(parts, shape=(k, d))


def shifted(x: Sparse, shift: Array) -> Sparse:
    """x − shift. A median is 0 in all but the mostly filled columns, so this stays sparse."""
    (k, d), columns = x.shape, np.flatnonzero(shift)
    return x - scattered(np.tile(shift[columns], (k, 1)), columns, d)


def led(x: Sparse, value: float) -> Sparse:
    """x behind a constant first column."""
    first = scattered(np.full((x.shape[0], 1), value), np.zeros(1, dtype=np.int32), 1)
    return scipy.sparse.hstack([first, x], format="csr")


def packed(x: Sparse) -> tuple[Sparse, Array]:
    """x without its empty columns, and the numbers of the others."""
    used = np.zeros(x.shape[1], dtype=bool)
    used[x.indices] = True
    places = np.cumsum(used, dtype=x.indices.dtype) - 1
    parts = x.data, places[x.indices], x.indptr
    return scipy.sparse.csr_array(parts, shape=(x.shape[0], used.sum())), np.flatnonzero(used)


def add_gram(out: Array, x: Sparse) -> None:
    """out += xᵀx. BLAS is quicker for a row that is short, or over a twentieth full.

    A few full rows are not worth setting apart.
    """
    (k, d), counts = x.shape, np.diff(x.indptr)
    full = counts > max(d / 20, 8)
    full = (full & (np.square(counts[full], dtype=float).sum() > x.nnz)) | (d <= 32)
    heavy = int(np.count_nonzero(full))
    light, dense = (x[~full], x[full]) if 0 < heavy < k else (x, x)
    for start in range(0, k - heavy, TERMS):
        part = rows(light, slice(start, start + TERMS))
        product = part.T @ part
        out[np.repeat(np.arange(d), np.diff(product.indptr)), product.indices] += product.data
    height = max(min(d, 1024), 2**18 // d)
    for start in range(0, heavy, height):
        part = rows(dense, slice(start, start + height)).toarray()
        out += part.T @ part
