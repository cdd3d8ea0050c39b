"""A 64-bit checksum of each row, to notice when the caller changes X after the fit."""

from functools import lru_cache

import numpy as np

from leverage.linalg.arrays import Array
from leverage.linalg.sparse import Sparse, is_sparse

TILE = 2**16


def scramble(words: Array) -> Array:
    """The output function of SplitMix64. Saved files depend on it, so it is no library's."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31))


@lru_cache(maxsize=8)
def _keys(d: int) -> Array:
    return scramble(np.arange(1, d + 1, dtype=np.uint64)) | np.uint64(1)


def _bits(values: Array) -> Array:
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # −0.0 becomes 0.0
    # A product carries bits only upward, so fold the sign and the exponent down.
    mixed: Array = bits >> np.uint64(32)
    mixed ^= bits
    return mixed


def _of_sparse(x: Sparse) -> Array:
    """A zero adds nothing, so these equal those of the dense rows."""
    ends, total = np.zeros(len(x.indptr), dtype=np.uint64), np.zeros(1, dtype=np.uint64)
    for start in range(0, x.nnz, TILE):
        span = slice(start, min(start + TILE, x.nnz))
        running = total + np.cumsum(_bits(x.data[span]) * _keys(x.shape[1])[x.indices[span]])
        first, last = np.searchsorted(x.indptr, (span.start, span.stop), side="right")
        ends[first:last], total = running[x.indptr[first:last] - start - 1], running[-1:]
    return np.diff(ends)


def fingerprints(x: Array) -> Array:
    """A wrapping sum over the bits of each entry: exact, so the order of summation is free."""
    if is_sparse(x):
        return _of_sparse(x)
    n, d = x.shape
    if abs(x.strides[0]) < abs(x.strides[1]):
        height = min(max(n, 1), TILE // 8)
    else:
        height = max(1, TILE // d)
    width, out = TILE // height, np.zeros(n, dtype=np.uint64)
    for top in range(0, n, height):
        for left in range(0, d, width):
            mixed = _bits(x[top : top + height, left : left + width])
            out[top : top + height] += np.einsum("ij,j->i", mixed, _keys(d)[left : left + width])
    return out


def seal(prints: Array, y: Array, w: Array | None) -> Array:
    """The checksum of each whole row, from that of its inputs, its targets and its weight."""
    rest = fingerprints(np.column_stack([y, np.ones(len(y)) if w is None else w]))
    return scramble(scramble(prints) + rest)
