"""Turn what users pass into arrays and numbers, or say what is wrong with it."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse

from leverage.linalg.arrays import Array, check_size
from leverage.linalg.sparse import Sparse, is_sparse

LARGEST = 1e120
"""The largest magnitude accepted in data, so that squares and their sums stay finite."""


def number(value: Any, name: str, *, positive: bool = False, most: float = np.inf) -> float:
    """A finite number that is at least 0 (above it if `positive`) and at most `most`."""
    if np.ndim(value) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be one real number, got {value!r}.")
    result = float(value)
    if not (np.isfinite(result) and 0 <= result <= most) or (positive and result == 0):
        limits = ("above 0" if positive else "at least 0") + (
            f" and at most {most:g}" if most < np.inf else ""
        )
        raise ValueError(f"{name} must be finite and {limits}, got {value!r}.")
    return result


def count(value: Any, name: str, least: int = 1) -> int:
    """A whole number that is at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, got {value!r}.")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(value: Any, name: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
    return value


def penalty(alpha: Any, lam: Any, n: int) -> float:
    """The penalty on the summed loss, from `alpha` or from `lam`, the penalty on the mean loss."""
    if lam is None:
        return number(1.0 if alpha is None else alpha, "alpha", most=LARGEST**2)
    if alpha is not None:
        raise ValueError(f"Give alpha or lam (alpha = n * lam), not both: {alpha=}, {lam=}.")
    return n * number(lam, "lam", most=LARGEST**2)


def shown(value: Any) -> str:
    return repr(value.item() if isinstance(value, np.generic) else value)


def _entry(name: str, index: tuple[Any, ...], source: Any = None) -> str:
    """How the caller would write one entry: by labels if `source` is a data frame."""
    if index_of(source) is not None:
        labels = (axis[place] for axis, place in zip(source.axes, index, strict=False))
        return f"{name}.loc[{', '.join(map(shown, labels))}]"
    if len(index) == 2 and (columns := columns_of(source)):
        index = (index[0], columns[index[1]])
    return f"{name}[{', '.join(map(shown, index))}]" if index else name


def _frame(value: Any, name: str) -> Array:
    """The numbers of a pandas frame. Left to NumPy, mixed columns would become Python objects."""
    kinds = set(value.dtypes)
    if (
        len(kinds) == 1
        and isinstance(kinds.pop(), np.dtype)
        and value.dtypes.iloc[0].kind in "biuf"
    ):
        return np.asarray(value)
    out = np.empty(value.shape, order="F")
    for place, (label, column) in enumerate(value.items()):
        if column.dtype.name == "category":
            raise TypeError(
                f"{name}[{label!r}] is categorical. Encode it, as pandas.get_dummies does, or make "
                "it a column of numbers."
            )
        if column.dtype.kind in "biuf":
            out[:, place] = column.to_numpy(np.float64, na_value=np.nan)
        else:
            out[:, place] = numeric(column, f"{name}[{label!r}]")
    return out


def is_dask(value: Any) -> bool:
    """Whether this is a Dask array."""
    return hasattr(value, "__dask_graph__") and hasattr(value, "numblocks")


def array(value: Any, name: str) -> Array:
    """Any array-like as a NumPy array, without a copy where its memory can be shared."""
    if hasattr(value, "detach"):  # a PyTorch tensor, perhaps on a GPU or in a type NumPy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    if is_sparse(value) or is_dask(value):
        check_size(value.shape, name, "It would be made dense in memory here; pass a part of it.")
        value = value.toarray() if is_sparse(value) else value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        where = _entry(name, tuple(np.argwhere(np.ma.getmaskarray(value))[0]))
        raise ValueError(f"{where} is masked. Drop or fill the missing values.")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular; its rows differ in length.") from error


def numeric(value: Any, name: str) -> Array:
    """An array of real numbers, in their own type."""
    if hasattr(type(value), "to_dask_array"):
        raise TypeError(
            f"{name} is a Dask data frame, whose index does not identify rows. Pass "
            f"{name}.to_dask_array(), where ids are positions."
        )
    if index_of(value) is not None and value.ndim == 2:
        return _frame(value, name)
    if hasattr(type(value), "collect_schema"):  # Polars would give a date as a count of some unit
        for label, dtype in value.collect_schema().items():
            if dtype.is_temporal():
                raise TypeError(f"{name}[{label!r}] is of type {dtype}. Encode it as numbers.")
    out = array(value, name)
    if out.dtype.kind in "biuf":
        return out
    if out.dtype.kind == "c":
        index = np.unravel_index(np.abs(out.imag).argmax(), out.shape) if out.size else ()
        raise TypeError(f"{name} must be real, but {_entry(name, index)} is complex: {out[index]}.")
    if out.dtype.kind == "O" and all(
        hasattr(kind, "__float__") and not issubclass(kind, str | complex)
        for kind in set(map(type, out.flat))
    ):
        return out.astype(np.float64)
    for index, item in np.ndenumerate(out):
        if not isinstance(item, Real | np.bool_) or isinstance(item, np.timedelta64):
            raise TypeError(
                f"{name} must hold numbers, but {_entry(name, index, value)} is "
                f"{str(item) if isinstance(item, str) else item!r}. "
                "Encode text and dates as numbers, and drop or fill missing values."
            )
    return out.astype(np.float64)


def _square(values: Array) -> float:
    """The sum of the squares, through BLAS where the memory allows."""
    if values.flags.forc:
        return float(np.dot(flat := values.ravel("K"), flat))
    return float(np.einsum(values, axes := list(range(values.ndim)), values, axes, []))


def _first_bad(values: Array) -> tuple[Any, ...] | None:
    with np.errstate(all="ignore"):
        if values.dtype.kind != "f" or _square(values) < 1e240:
            return None
    rows = np.atleast_1d(values)
    step = max(1, 2**20 // max(1, rows[:1].size))
    for start in range(0, len(rows), step):
        bad = np.argwhere(~(np.abs(rows[start : start + step], dtype=np.longdouble) <= LARGEST))
        if len(bad):
            return (start + bad[0][0], *bad[0][1:])[: values.ndim]
    return None


def finite(values: Any, name: str, source: Any = None, rows: Array | None = None) -> None:
    """Refuse NaN, infinity and magnitudes past `LARGEST`.

    The first is named as `source` has it, or with its number in `rows` for a part of an array.
    """
    stored = values.data[: values.nnz] if is_sparse(values) else values
    if (index := _first_bad(stored)) is None:
        return
    value = stored[index]
    if is_sparse(values):
        index = (np.searchsorted(values.indptr, index[0], "right") - 1, values.indices[index[0]])
    if rows is not None:
        index = (rows[index[0]], *index[1:])
    raise ValueError(
        f"{_entry(name, index, source)} is {value}. Values must be finite, not NaN, and at most "
        f"{LARGEST:g} in size: drop, fill or rescale them."
    )


def floats(value: Any, name: str) -> Array:
    """A finite float64 copy."""
    out = numeric(value, name)
    finite(out, name, value)
    return np.array(out, dtype=np.float64, order="C")


def _compressed(value: Any, name: str) -> Sparse:
    """A CSR array with sorted, distinct entries. It shares the memory of one that has them."""
    out = scipy.sparse.csr_array(value)
    numeric(out.data, f"{name}.data")
    if not out.has_canonical_format:
        out = out.astype(np.float64, copy=True)
        out.sum_duplicates()
    return out


def matrix(value: Any, name: str) -> Array:
    """Rows of features, not yet checked to be finite: dense, or a CSR array if they are sparse."""
    if hasattr(type(value), "sparse") and value.ndim == 2 and value.size:  # a pandas frame
        fills = {str(getattr(dtype, "fill_value", "dense")) for dtype in set(value.dtypes)}
        value = value.sparse.to_coo() if fills <= {"0", "0.0", "False"} else value
    out: Array = _compressed(value, name) if is_sparse(value) else numeric(value, name)
    if out.ndim != 2:
        raise ValueError(
            f"{name} must have shape (rows, features), got {out.shape}. For one feature use "
            f"{name}.reshape(-1, 1), and for one row {name}.reshape(1, -1)."
        )
    return out


def same_length(values: Array, name: str, n: int, other: str = "X") -> None:
    if values.shape[:1] != (n,):
        raise ValueError(f"{name} has shape {values.shape}, but {other} has {n} rows.")


def targets(value: Any, n: int, name: str = "y") -> tuple[Array, bool]:
    """Regression targets of shape (n, c), and whether they came as a flat vector."""
    out = floats(value, name)
    same_length(out, name, n)
    if out.ndim > 2 or 0 in out.shape[1:]:
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), got {out.shape}.")
    return (out[:, None], True) if out.ndim == 1 else (out, False)


def weights(value: Any, name: str) -> Array:
    """A vector of finite weights, none negative."""
    out = floats(value, name)
    if out.ndim != 1:
        raise ValueError(f"{name} must have one number a row, got shape {out.shape}.")
    if (out < 0).any():
        raise ValueError(f"{name}[{out.argmin()}] is {out.min()}; weights cannot be negative.")
    return out


def some_weight(found: Any) -> None:
    if not found:
        raise ValueError("sample_weight is 0 for every row, which leaves nothing to fit.")


def index_of(value: Any) -> Any:
    """The index of a pandas object, or None."""
    return value.index if hasattr(value, "iloc") else None


def columns_of(value: Any) -> tuple[Any, ...] | None:
    """The column names of a data frame, or None."""
    if not hasattr(value, "columns"):
        return None
    # The `columns` of an Arrow table are its data.
    return tuple(value.column_names if hasattr(type(value), "column_names") else value.columns)


def same_index(**named: Any) -> None:
    """Refuse pandas objects whose rows would be paired differently by label and by position."""
    indexed = [(name, value.index) for name, value in named.items() if index_of(value) is not None]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"{indexed[0][0]} and {name} have different indexes. Align them, as in "
                f"{name}.loc[{indexed[0][0]}.index], or pass {name}.to_numpy() to pair by position."
            )
