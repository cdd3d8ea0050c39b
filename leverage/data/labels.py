"""Class labels of any type, as class numbers."""

from typing import Any

import numpy as np

from leverage.data import checks
from leverage.data.ids import shown
from leverage.linalg.arrays import Array, frozen


def _missing(label: Any) -> bool:
    same = label == label  # pandas' NA gives neither True nor False
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def labels(value: Any, name: str) -> Array:
    """A vector of labels, none missing. A single column counts as a vector."""
    out = checks.array(value, name)
    if out.dtype.kind in "US" and not isinstance(value, np.ndarray):
        # NumPy would turn a number or a NaN among texts into a text.
        mixed = np.asarray(value, dtype=object)
        out = out if all(isinstance(item, str | bytes) for item in mixed.flat) else mixed
    if out.ndim == 2 and out.shape[1] == 1:
        out = out[:, 0]
    if out.ndim != 1:
        raise ValueError(f"{name} must have one label a row, got shape {out.shape}.")
    missing = np.fromiter(map(_missing, out), bool) if out.dtype.kind == "O" else out != out
    if missing.any():
        index = missing.argmax()
        raise ValueError(f"{name}[{index}] is {shown(out[index])}. Drop or fill missing labels.")
    return out


def distinct(values: Array, name: str) -> tuple[Array, Array]:
    """The sorted distinct labels, and the place of each value among them."""
    try:
        found, codes = np.unique(values, return_inverse=True)
    except TypeError:
        kinds = " and ".join(sorted({type(item).__name__ for item in values}))
        raise TypeError(f"{name} mixes labels of type {kinds}. Give them all one type.") from None
    return frozen(found), codes


def encode(y: Any, n: int, classes: Any = None, name: str = "y") -> tuple[Array, Array]:
    """The sorted classes, by default those in y, and each row's class number in shape (n, 1)."""
    values = labels(y, name)
    checks.same_length(values, name, n)
    present, codes = distinct(values, name)
    if classes is None:
        if present.dtype.kind in "fc":
            odd = present[~np.isfinite(present) | (present != np.round(present))]
            if len(odd):
                raise ValueError(
                    f"{name} holds {shown(odd[0])}, which looks like a measurement. Classes must "
                    "be whole numbers or text."
                )
        return present, codes[:, None]
    classes = distinct(labels(classes, "classes"), "classes")[0]
    places = {label: place for place, label in enumerate(classes.tolist())}
    for label in present.tolist():
        if label not in places:
            raise ValueError(f"{name} holds {label!r}, which is not among the classes {classes}.")
    return classes, np.array([places[label] for label in present.tolist()], np.intp)[codes, None]


def weighted(factors: dict[Any, float] | None, y: Any, n: int, sample_weight: Any) -> Any:
    """The caller's weights for n rows, each times the factor of its class."""
    if not factors:
        return sample_weight
    classes, codes = encode(y, n)
    own = np.ones(n) if sample_weight is None else checks.weights(sample_weight, "sample_weight")
    checks.same_length(own, "sample_weight", n)
    return own * np.array([factors.get(label, 1.0) for label in classes.tolist()])[codes[:, 0]]


def remaining(classes: Array, kept: Array) -> Array:
    """The classes with these numbers, and no trace of the others."""
    if len(kept) == 1:
        raise ValueError(
            f"Without these rows, y has the one class {shown(classes[kept[0]])}, but a classifier "
            "needs at least two."
        )
    # The width of a text type would tell of a dropped label.
    return frozen(np.array(classes[kept].tolist()) if classes.dtype.kind in "SU" else classes[kept])
