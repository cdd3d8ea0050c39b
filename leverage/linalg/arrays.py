"""The array type, and the few array helpers that every layer uses."""

from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

EPS = float(np.finfo(np.float64).eps)
DENSE_LIMIT = 4 * 2**30
"""Bytes that one dense matrix may take."""


def rounding(terms: int) -> float:
    """The typical relative error of a blocked BLAS sum of this many terms."""
    return float(EPS * (1 + terms**0.25 / 2))


def norms(a: Array) -> Array:
    """The Euclidean norm of each column."""
    return np.asarray(np.sqrt(np.einsum("i...,i...->...", a, a)))


def distinct(values: Array) -> Array:
    """`np.unique` of a vector, by sorting; its own hashing is many times slower for long ones."""
    ordered = np.sort(values)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def frozen(a: Array) -> Array:
    """Mark an array that we own as read-only, so that results can share it."""
    a.flags.writeable = False
    return a


@lru_cache(maxsize=8)
def gaussian(*shape: int) -> Array:
    """Fixed standard normal numbers, so that estimates and fingerprints are repeatable."""
    return frozen(np.random.default_rng(0).standard_normal(shape))


def fits(*shape: int) -> bool:
    """Whether a dense float64 array of this shape is within `DENSE_LIMIT`."""
    return 8 * prod(shape) <= DENSE_LIMIT


def check_size(shape: tuple[int, ...], name: str, remedy: str) -> None:
    """Refuse a dense float64 result past `DENSE_LIMIT` before any of it is built."""
    if not fits(*shape):
        size = 8 * prod(shape)
        raise MemoryError(
            f"{name} would have shape {shape} and take {size / 2**30:.1f} GiB, over the limit of "
            f"{DENSE_LIMIT / 2**30:g} GiB for one dense matrix. {remedy}"
        )
