"""What the studies share: flags, seeds that resume, means over seeds, and the files written."""

import hashlib
import json
import time
import zipfile
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leverage.data import tables
from leverage.data.files import replacing, to_json
from leverage.linalg.arrays import Array

Record = dict[str, Any]


def common_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, help="folder for the figures and results.json")
    parser.add_argument("--seeds", type=int, help="how many seeds to run")
    parser.add_argument("--quick", action="store_true", help="a small run through the same code")


def read_arrays(file: str | Path, *names: str) -> list[Array]:
    """The named arrays of an .npz file. Nothing is unpickled."""
    with Path(file).open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise ValueError(f"{file} is not an .npz file. Write it with numpy.savez.")
    with np.load(file) as arrays:
        if not set(names) <= set(arrays):
            raise ValueError(f"{file} must hold {', '.join(names)}, but holds {list(arrays)}.")
        return [arrays[name] for name in names]


def digest(*arrays: Array) -> str:
    """A checksum of data, for the settings: a file's name does not say what it holds."""
    checksum = hashlib.sha256()
    for array in arrays:
        checksum.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return checksum.hexdigest()[:16]


def cache_folder(out: str | Path, settings: Mapping[str, Any]) -> Path:
    """Where work done under these settings is kept, so that other settings never reuse it."""
    key = hashlib.sha256(to_json(dict(sorted(settings.items()))).encode()).hexdigest()
    folder = Path(out) / "cache" / key[:12]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def each_seed(
    out: str | Path, settings: Mapping[str, Any], seeds: Iterable[int], one: Callable[[int], Record]
) -> list[Record]:
    """The record of each seed as plain JSON values, computing only those not yet finished."""
    folder, seeds, records = cache_folder(out, settings), list(seeds), []
    for done, seed in enumerate(seeds, 1):
        file, note = folder / f"seed-{seed}.json", "finished earlier"
        if not file.exists():
            start = time.perf_counter()
            _write(file, one(seed))
            note = f"{time.perf_counter() - start:.1f} s"
        records.append(json.loads(file.read_text(encoding="utf-8")))
        print(f"seed {seed} ({done} of {len(seeds)}): {note}", flush=True)
    return records


def over_seeds(records: Sequence[Any]) -> tuple[Any, Any]:
    """The means and the sample deviations of records of one shape, in that shape.

    A figure that some seeds lack (None) is taken over the others, and is NaN if too few have it.

    >>> over_seeds([{"gap": [1.0, None]}, {"gap": [3.0, 5.0]}])
    ({'gap': [2.0, 5.0]}, {'gap': [1.414..., nan]})
    """
    if isinstance(records[0], Mapping):
        both = {key: over_seeds([record[key] for record in records]) for key in records[0]}
        return {k: v[0] for k, v in both.items()}, {k: v[1] for k, v in both.items()}
    values = np.array(records, dtype=np.float64)
    count = (~np.isnan(values)).sum(axis=0)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(values, axis=0) / count
        variance = np.nansum((values - mean) ** 2, axis=0) / np.maximum(count - 1, 0)
    return mean.tolist(), np.sqrt(variance).tolist()


def spread(mean: float, deviation: float, form: str = ".3f") -> str:
    """A table's cell for a mean and its deviation, either of which may be missing."""
    if np.isnan(mean):
        return "-"
    return f"{mean:{form}}" + ("" if np.isnan(deviation) else f" ± {deviation:{form}}")


def show(title: str, columns: Mapping[str, Sequence[Any]]) -> None:
    print(f"\n{title}\n{tables.text(columns, limit=None)}")


def write_figure(figure: Any, file: Path) -> None:
    with replacing(file) as stream:
        figure.savefig(stream, format="png", dpi=100)


def write_results(
    out: str | Path, settings: Mapping[str, Any], summary: Record, **more: Any
) -> Record:
    results = {"settings": dict(settings), "summary": summary, **more}
    _write(Path(out) / "results.json", results)
    return results


def _write(file: Path, value: Record) -> None:
    with replacing(file) as stream:
        stream.write(to_json(value).encode())
