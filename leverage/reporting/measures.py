"""How far one array of outputs is from another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from leverage.data import checks
from leverage.data.labels import encode
from leverage.data.tables import Tabular
from leverage.linalg.arrays import Array
from leverage.models.losses import Squared
from leverage.reporting import distributions

KINDS = ("logits", "probabilities", "values")
MEASURES = ("accuracy", "loss", "rms", "max", "prob_rms", "prob_max", "l1", "kl")
BLOCK = 2**16
"""Numbers to work on at a time, so that the temporaries stay small."""


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """From `compare`. A measure that does not apply is None.

    Attributes:
        kind: "logits", "probabilities" or "values".
        n: The number of rows.
        rms, max: The root mean square and the largest size of outputs − reference, in that kind.
        prob_rms, prob_max: The same for probabilities, q − p.
        l1: The mean over rows of Σ|q − p|, or for values of Σ|outputs − reference|.
        kl: The mean over rows of KL(p ‖ q), in nats.
        accuracy: The share of rows whose largest output is at their label.
        loss: The mean of −log q(label), or for values of ‖outputs − labels‖²/2.
    """

    kind: str
    n: int
    rms: float | None
    max: float | None
    l1: float
    prob_rms: float | None = None
    prob_max: float | None = None
    kl: float | None = None
    accuracy: float | None = None
    loss: float | None = None

    def _title(self) -> str:
        return f"Comparison of {self.kind} on {self.n:,} row{'s' * (self.n != 1)}"

    def _columns(self) -> dict[str, list[float]]:
        return {name: [value] for name in MEASURES if (value := getattr(self, name)) is not None}


class Measured(NamedTuple):
    comparison: Comparison
    by_row: dict[str, Array]


def _spans(values: Array) -> Iterator[tuple[slice, Array]]:
    size = max(1, BLOCK // values.shape[1])
    order: Any = "F" if size > values.shape[1] else "C"  # NumPy is slow along a short axis
    for start in range(0, len(values), size):
        span = slice(start, start + size)
        yield span, np.asarray(values[span], np.float64, order)


def _sizes(gaps: Array) -> tuple[Array, Array]:
    """The RMS and the largest size along the last axis, scaled so that no square underflows."""
    largest = np.abs(gaps).max(axis=-1)
    if largest.max() < 1e140 and not largest[largest < 1e-140].any():
        return np.sqrt(np.einsum("...c,...c->...", gaps, gaps) / gaps.shape[-1]), largest
    scale = np.ldexp(1.0, np.frexp(np.minimum(largest, 1e300))[1])
    return scale * np.sqrt(np.square(gaps / scale[..., None]).mean(axis=-1)), largest


def _by_row(kind: str, q: Array, p: Array, gap: Array, targets: Array | None) -> dict[str, Array]:
    rows: dict[str, Array] = {}
    if kind == "values":
        if targets is not None:
            rows["loss"] = Squared().value(q, targets)
    else:
        differ = distributions.of_logits if kind == "logits" else distributions.of_probabilities
        change, rows["kl"], log_q = differ(q, p)
        rows["prob_rms"], rows["prob_max"] = _sizes(change)
        if targets is not None:
            even = 0.0 if kind == "logits" else 0.5
            picks = q.argmax(axis=1) if q.shape[1] > 1 else q[:, 0] > even
            rows["accuracy"] = picks == targets[:, 0]
            rows["loss"] = np.abs(np.take_along_axis(log_q(), targets.astype(np.intp), 1)[:, 0])
    rows["l1"] = np.abs(gap if kind == "values" else change).sum(axis=1)
    rows["rms"], rows["max"] = _sizes(change if kind == "probabilities" else gap)
    return rows


@np.errstate(under="ignore")
def measure(
    kind: str, outputs: Array, reference: Array, targets: Array | None, gap: Array | None = None
) -> Measured:
    """Every measure of checked arrays. A known `gap` has digits that their difference lacks."""
    blocks = []
    for (rows, q), (_, p) in zip(_spans(outputs), _spans(reference), strict=True):
        known = distributions.minus(q, p) if gap is None else gap[rows]
        blocks.append(_by_row(kind, q, p, known, None if targets is None else targets[rows]))
    by_row = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    totals = {
        name: float(_sizes(v)[0] if "rms" in name else v.max() if "max" in name else v.mean())
        for name, v in by_row.items()
    }
    return Measured(Comparison(kind, len(outputs), **totals), by_row)


def columns(value: Any, name: str) -> Array:
    """Outputs of any framework, in shape (rows, outputs) and in their own type."""
    out = checks.array(value, name)
    if out.dtype.kind == "V" and "float" in out.dtype.name:  # bfloat16 from JAX or TensorFlow
        out = out.astype(np.float32)
    out = checks.numeric(out, name)
    if out.ndim not in (1, 2) or not out.size:
        raise ValueError(
            f"{name} must have shape (rows,) or (rows, outputs), and not be empty; got "
            f"{out.shape}. Join several axes of rows with reshape(-1, outputs)."
        )
    return out.reshape(len(out), -1)


def _faults(rows: Array, kind: str) -> Iterator[tuple[Any, str]]:
    """Which rows break each rule of their kind, with the rule."""
    several, usable = rows.shape[1] > 1, np.abs(rows) <= checks.LARGEST
    if kind == "probabilities":
        remedy = "For logits or log-probabilities pass kind='logits'."
        inside = (rows >= 0) & (rows <= (2 if several else 1))
        yield ~inside.all(axis=1), f"Probabilities lie between 0 and 1. {remedy}"
        if several:
            yield distributions.unnormalised(rows), f"A row of probabilities sums to 1. {remedy}"
    elif kind == "values":
        yield ~usable.all(axis=1), f"Values must be finite and at most {checks.LARGEST:g} in size."
    else:
        rule = f"A logit is at most {checks.LARGEST:g} in size or infinite, and never NaN."
        yield ~(usable | np.isinf(rows)).all(axis=1), rule
        if several:
            undefined = np.isneginf(rows).all(axis=1) | (np.isposinf(rows).sum(axis=1) > 1)
            yield undefined, "Logits that are all -inf, or +inf twice, give no probabilities."


def check(values: Array, name: str, kind: str) -> None:
    """Refuse the first row that is not of this kind."""
    if kind != "probabilities" and max(float(values.max()), -float(values.min())) <= checks.LARGEST:
        return
    for span, rows in _spans(values):
        for wrong, rule in _faults(rows, kind):
            if wrong.any():
                row = rows[wrong.argmax()]
                shown = np.array2string(row, threshold=12, max_line_width=400)
                if kind == "probabilities" and len(row) > 1 and np.isfinite(row).all():
                    shown += f", with sum {sum(row.tolist()):.8g}"
                raise ValueError(f"Row {span.start + wrong.argmax()} of {name} is {shown}. {rule}")


def encoded(labels: Any, name: str, shape: tuple[int, ...], classes: Array | None) -> Array:
    """The targets of outputs of this shape: values, or class numbers in one column."""
    if classes is not None:
        return encode(labels, shape[0], classes, name)[1]
    targets = columns(labels, name)
    if targets.shape != shape:
        raise ValueError(f"{name} has shape {targets.shape}, but the outputs have shape {shape}.")
    check(targets, name, "values")
    return targets


def compare(outputs: Any, reference: Any, kind: str, labels: Any = None) -> Comparison:
    """Measure how far a model's outputs are from those of a reference, such as a retrained model.

    With p the reference's probabilities and q the model's, `l1` is the mean of Σ|q − p| and `kl`
    that of Σ p log(p/q), which is infinite where only q is 0. `rms` and `max` are in the units of
    `kind`. See `Comparison` for the rest.

    Args:
        outputs, reference: Arrays, tensors or data frames of shape (rows,) or (rows, outputs).
            One column of logits or probabilities is that of the second of two classes.
        kind: "logits", which may be infinite; "probabilities", whose rows must sum to 1 within
            their rounding; or "values", for regression.
        labels: For `accuracy` and `loss`: class numbers from 0, or the true values.

    >>> import leverage as lv
    >>> result = lv.compare([[0.51, 0.49]], [[0.99, 0.01]], kind="probabilities", labels=[1])
    >>> result.accuracy, round(result.l1, 6), round(result.kl, 4)
    (0.0, 0.96, 0.6177)
    """
    checks.choice(kind, "kind", KINDS)
    checks.same_index(outputs=outputs, reference=reference, labels=labels)
    ours, theirs = checks.columns_of(outputs), checks.columns_of(reference)
    if ours and theirs and ours != theirs and set(ours) == set(theirs):
        raise ValueError(
            f"outputs has the columns {ours}, but reference has them in the order {theirs}. "
            "Pass outputs[reference.columns]."
        )
    q, p = columns(outputs, "outputs"), columns(reference, "reference")
    if q.shape != p.shape:
        raise ValueError(f"outputs has shape {q.shape}, but reference has shape {p.shape}.")
    check(q, "outputs", kind)
    check(p, "reference", kind)
    classes = None if kind == "values" else np.arange(max(2, q.shape[1]))
    targets = None if labels is None else encoded(labels, "labels", q.shape, classes)
    return measure(kind, q, p, targets).comparison
