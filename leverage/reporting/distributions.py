"""Differences between two classifiers' distributions, with no overflow and no cancellation.

Each row is a distribution: p from the reference and q from the outputs. Arrays have shape (k, c),
where a single column stands for the second of two classes.
"""

from collections.abc import Callable
from math import factorial
from typing import NamedTuple

import numpy as np

from leverage.linalg.arrays import EPS, Array
from leverage.linalg.compensated import two_sum

SERIES = [1 / factorial(k) for k in range(2, 20)]
"""(eᵗ − 1 − t) / t², to rounding for |t| < 1."""
MODERATE = 300.0
"""The spread of logits up to which no probability underflows, and no ratio of two overflows."""


class Difference(NamedTuple):
    change: Array  # q − p
    kl: Array  # KL(p ‖ q) of each row
    log_q: Callable[[], Array]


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


def _bend(t: Array, largest: float = 1.0) -> Array:
    """eᵗ − 1 − t where |t| < 1, by as much of its series as |t| ≤ `largest` needs."""
    terms = next((k for k in range(18) if largest**k * SERIES[k] < EPS / 16), 18)
    out = t * SERIES[terms - 1]
    for coefficient in SERIES[: terms - 1][::-1]:
        out += coefficient
        out *= t
    out *= t
    return out


def _log_softmax(logits: Array) -> Array:
    top = logits.argmax(axis=1)[:, None]
    margins = minus(logits, np.take_along_axis(logits, top, 1))
    # log1p of the other classes alone keeps the digits of a probability near 1.
    others = np.exp(margins)
    np.put_along_axis(others, top, 0.0, 1)
    return np.asarray(margins - np.log1p(others.sum(axis=1, keepdims=True)))


def _moderate(margins: Array, gap: Array) -> tuple[Array, Array]:
    """q − p and the KL from one exponential. It overwrites both arrays.

    With gaps g of mean 0 under p, q = p eᵍ / (1 + s) and KL = log(1 + s), where no term of
    s = Σ p (eᵍ − 1 − g) is negative.
    """
    p = np.exp(margins, out=margins)
    p /= p.sum(axis=1, keepdims=True)
    gap -= np.einsum("kc,kc->k", p, gap)[:, None]
    largest = max(gap.max(), -gap.min())
    bend = _bend(gap, min(largest, 1.0))
    if largest >= 1:
        far, plain = np.abs(gap) >= 1, np.exp(gap)
        plain -= 1 + gap
        plain *= far  # which is much faster than np.where
        bend *= ~far
        bend += plain
    s = np.einsum("kc,kc->k", p, bend)[:, None]
    gap += bend
    gap -= s
    gap *= p
    gap *= 1 / (1 + s)
    return gap, np.log1p(s[:, 0])


def _difference(logits: Array, reference: Array, gap: Array, rest: Array) -> Difference:
    """From two arrays of logits, whose difference is gap + rest."""
    top = np.arange(len(gap)), reference.argmax(axis=1)

    def at_top(values: Array) -> Array:
        return np.asarray(values[top][:, None])

    # Subtracting the logarithms would cancel where q is near p, so there t = log(q / p) comes
    # from the gaps, measured from the gap of the likeliest class.
    gap, margins = (gap - at_top(gap)) + (rest - at_top(rest)), reference - at_top(reference)
    if -margins.min() < MODERATE and -gap.min() < MODERATE and gap.max() < MODERATE:
        return Difference(*_moderate(margins, gap), lambda: _log_softmax(logits))
    log_q, log_p = _log_softmax(logits), _log_softmax(reference)
    q, p = np.exp(log_q), np.exp(log_p)
    shift = at_top(log_p) - at_top(log_q)
    excess = _where(np.abs(gap) < 1, p * np.expm1(gap), lambda: q * np.exp(shift) - p)
    t = gap - np.log1p(excess.sum(axis=1, keepdims=True))
    t = _where((np.abs(shift) < 1) & np.isfinite(t), t, lambda: minus(log_q, log_p))

    # KL = Σ p (eᵗ − 1 − t), in which no term is negative.
    near = np.abs(t) < 1
    change = _where(near, p * np.expm1(t), lambda: q - p)
    terms = _where(near, p * _bend(t), lambda: change - np.where(p > 0, p * t, 0))
    terms[t == -np.inf] = np.inf  # even if p underflows
    return Difference(change, terms.sum(axis=1), lambda: log_q)


@np.errstate(all="ignore")  # only branches that are not taken overflow
def of_logits(logits: Array, reference: Array) -> Difference:
    if logits.shape[1] == 1:
        logits, reference = (np.vstack([np.zeros(len(z)), z.T]).T for z in (logits, reference))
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
