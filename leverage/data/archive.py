"""The container of a saved model: one .npz of plain arrays and a JSON header, with no pickle."""

import io
import json
import os
import zipfile
import zlib
from datetime import date, datetime
from decimal import Decimal
from tokenize import TokenError
from typing import Any
from uuid import UUID

import numpy as np
from numpy.lib.format import read_array

from leverage.data.files import replacing
from leverage.errors import require
from leverage.linalg.arrays import Array

FORMAT, VERSION = "leverage-unlearn model", 1
File = str | os.PathLike[str]
WRITTEN: dict[type, Any] = {
    datetime: lambda text: require("pandas", "pandas").Timestamp(text),
    date: date.fromisoformat,
    UUID: UUID,
    Decimal: Decimal,
}
"""Labels that JSON lacks are kept as {type: text}. This reads them."""


def write(file: File, header: dict[str, Any], arrays: dict[str, Array]) -> None:
    text = json.dumps({"format": FORMAT, "arrays": sorted(arrays)} | header)
    with replacing(file) as stream:
        np.savez(stream, header=np.array(text), **arrays)  # type: ignore[arg-type]


def damaged(file: File, reason: object) -> ValueError:
    return ValueError(
        f"{os.fspath(file)} is damaged, or was not written by model.save ({reason}). Restore it "
        "from a copy."
    )


def read(file: File) -> tuple[dict[str, Any], dict[str, Array]]:
    with open(file, "rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                # Only a member that is read to its end has its checksum tested.
                arrays = {
                    name.removesuffix(".npy"): read_array(io.BytesIO(archive.read(name)))
                    for name in archive.namelist()
                }
            header = json.loads(str(arrays.pop("header")))
            if header["format"] != FORMAT:
                raise ValueError("it has another format")
            newer = header["version"] > VERSION
            if not newer and header["arrays"] != sorted(arrays):
                raise ValueError("an array is missing")
        except (
            *(ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError),
            *(zipfile.BadZipFile, zlib.error, TokenError),
        ) as error:
            raise damaged(file, error) from error
    if newer:
        raise ValueError(
            f"{os.fspath(file)} has format version {header['version']}, which is newer than the "
            f"{VERSION} of this release. Upgrade leverage-unlearn."
        )
    return header, arrays


def _label(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, text),) = value.items()
        return {kind.__name__: read for kind, read in WRITTEN.items()}[name](text)
    return tuple(map(_label, value)) if isinstance(value, list) else value


def pack(values: Any, name: str) -> Array:
    """Labels as an array that needs no pickle: their own type if NumPy has it, else JSON."""
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind != "O":
        plain = np.asarray(values)
        # A text type is as wide as the longest label that it ever held.
        return np.array(plain.tolist()) if plain.dtype.kind in "US" else plain

    def plainer(item: Any) -> Any:
        if isinstance(item, np.number | np.bool_):
            return item.item()
        for kind in WRITTEN:
            if isinstance(item, kind):
                return {kind.__name__: str(item)}
        raise TypeError(
            f"The {name} hold {item!r}, of a type that a file without pickle cannot keep. Fit with "
            "text, numbers, dates or UUIDs instead."
        )

    return np.array(json.dumps(list(values), default=plainer).encode())


def unpack(packed: Array) -> Array:
    if packed.ndim:
        return packed
    return np.fromiter(map(_label, json.loads(packed.item())), dtype=object)


def pack_index(index: Any) -> tuple[list[dict[str, Any]], dict[str, Array]]:
    """A description and an array for each level of a pandas index."""
    levels, arrays = [], {}
    for number in range(index.nlevels):
        level = index.get_level_values(number)
        level = level.astype(level.categories.dtype) if hasattr(level, "categories") else level
        dtype = str(level.dtype)
        if dtype.startswith("period") or getattr(level, "tz", None) is not None:
            level = level.astype(str)
        levels.append({"dtype": dtype})
        arrays[f"labels_{number}"] = pack(level, "row labels")
    try:
        same = unpack_index(levels, arrays).equals(index)
    except (TypeError, ValueError):
        same = False
    if not same:
        raise TypeError(
            f"Row labels of type {index.dtype} would not come back from a file as they are. Fit "
            "with an index of text, numbers, dates or UUIDs."
        )
    return levels, arrays


def unpack_index(levels: list[dict[str, Any]], arrays: dict[str, Array]) -> Any:
    pandas = require("pandas", "pandas")
    parts = [
        pandas.Index(unpack(arrays[f"labels_{number}"]), dtype=level["dtype"], tupleize_cols=False)
        for number, level in enumerate(levels)
    ]
    return parts[0] if len(parts) == 1 else pandas.MultiIndex.from_arrays(parts)
