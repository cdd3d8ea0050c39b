"""Differences between two classifiers' distributions, with no overflow and no cancellation.

Each row is a distribution: p from the reference and q from the outputs. Arrays have shape (k, c),
where a single column stands for the second of two classes.
"""

from collections.abc import Callable
from math import factorial
from typing import NamedTuple

import numpy as np

from leverage.linalg.arrays import Array
from leverage.linalg.compensated import two_sum

SERIES = [1 / factorial(k) for k in range(19, 1, -1)]
"""(eᵗ − 1 − t) / t², to rounding for |t| < 1."""


class Difference(NamedTuple):
    change: Array  # q − p
    kl: Array  # KL(p ‖ q) of each row
    log_q: Array


def minus(a: Array, b: Array) -> Array:
    """a − b, where equal infinities differ by 0."""
    with np.errstate(invalid="ignore"):
        out: Array = a - b
    if np.isnan(out).any():
        out[a == b] = 0.0
    return out


def _where(usual: Array, values: Array, others: Callable[[], Array]) -> Array:
    """`np.where`, which computes the others only if some are needed."""
    return values if usual.all() else np.where(usual, values, others())


def _series(t: Array) -> Array:
    """`np.polyval(SERIES, t)`, without its temporaries."""
    out = np.full_like(t, SERIES[0])
    for coefficient in SERIES[1:]:
        out *= t
        out += coefficient
    return out


def _log_softmax(logits: Array) -> Array:
    top = logits.argmax(axis=1)[:, None]
    margins = minus(logits, np.take_along_axis(logits, top, 1))
    # log1p of the other classes alone keeps the digits of a probability near 1.
    others = np.exp(margins)
    np.put_along_axis(others, top, 0.0, 1)
    return np.asarray(margins - np.log1p(others.sum(axis=1, keepdims=True)))


def _difference(logits: Array, reference: Array, gap: Array, rest: Array) -> Difference:
    """From two arrays of logits, whose difference is gap + rest."""
    log_q, log_p = _log_softmax(logits), _log_softmax(reference)
    q, p, top = np.exp(log_q), np.exp(log_p), log_p.argmax(axis=1)[:, None]

    def at_top(values: Array) -> Array:
        return np.take_along_axis(values, top, 1)

    # t = log(q / p). Subtracting the logarithms would cancel where q is near p, so there t comes
    # from the gaps, measured from the gap of the likeliest class.
    gap = (gap - at_top(gap)) + (rest - at_top(rest))
    shift = at_top(log_p) - at_top(log_q)
    excess = _where(np.abs(gap) < 1, p * np.expm1(gap), lambda: q * np.exp(shift) - p)
    t = gap - np.log1p(excess.sum(axis=1, keepdims=True))
    t = _where((np.abs(shift) < 1) & np.isfinite(t), t, lambda: minus(log_q, log_p))

    # KL = Σ p (eᵗ − 1 − t), in which no term is negative.
    near = np.abs(t) < 1
    change = _where(near, p * np.expm1(t), lambda: q - p)
    terms = _where(near, p * t * t * _series(t), lambda: change - np.where(p > 0, p * t, 0))
    terms[t == -np.inf] = np.inf  # even if p underflows
    return Difference(change, terms.sum(axis=1), log_q)


@np.errstate(all="ignore")  # only branches that are not taken overflow
def of_logits(logits: Array, reference: Array) -> Difference:
    if logits.shape[1] == 1:
        logits, reference = (np.hstack([np.zeros_like(z), z]) for z in (logits, reference))
    # What rounding took from the gap is all of it, if the logits differ by a large constant.
    return _difference(logits, reference, *two_sum(logits, -reference))


@np.errstate(all="ignore")
def of_probabilities(q: Array, p: Array) -> Difference:
    """Rows are scaled to sum to 1, which their rounding may have kept them from."""
    log_q, log_p, change = np.log(q), np.log(p), q - p
    if q.shape[1] == 1:
        log_q, log_p = np.hstack([np.log1p(-q), log_q]), np.hstack([np.log1p(-p), log_p])
        change, p = np.hstack([-change, change]), np.hstack([1 - p, p])
    gap = np.where(np.abs(change) < p / 2, np.log1p(change / p), log_q - log_p)
    return _difference(log_q, log_p, gap, np.zeros_like(gap))


def unnormalised(rows: Array) -> Array:
    """Which rows miss a sum of 1 by more than their rounding explains.

    The precision is read from the digits, since a conversion to float64 hides the type.
    """
    c, miss = rows.shape[1], np.abs(rows.sum(axis=1) - 1)
    wrong: Array = ~(miss <= 30 * c**0.5 * 2.0**-23)
    for bits in (11, 8):  # float16, whose small values lose 2⁻²⁵ each, and bfloat16
        short = (np.ldexp(np.frexp(rows[wrong])[0], bits) % 1 == 0).all(axis=1)
        wrong[wrong] = ~(short & (miss[wrong] <= 4 * 2.0**-bits + c * 2.0**-25))
    return wrong
