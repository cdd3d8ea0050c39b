"""What the studies share: flags, seeds that resume, and results.json."""

import hashlib
import json
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from leverage.data.files import replacing, to_json

Record = dict[str, Any]


def common_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, help="folder for the figures and results.json")
    parser.add_argument("--seeds", type=int, help="how many seeds to run")
    parser.add_argument("--quick", action="store_true", help="a small run through the same code")


def cache_folder(out: str | Path, settings: Mapping[str, Any]) -> Path:
    """Where work done under these settings is kept, so that other settings never reuse it."""
    digest = hashlib.sha256(to_json(dict(sorted(settings.items()))).encode()).hexdigest()
    folder = Path(out) / "cache" / digest[:12]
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


def write_results(
    out: str | Path, settings: Mapping[str, Any], summary: Record, **more: Any
) -> Record:
    results = {"settings": dict(settings), "summary": summary, **more}
    _write(Path(out) / "results.json", results)
    return results


def _write(file: Path, value: Record) -> None:
    with replacing(file) as stream:
        stream.write(to_json(value).encode())
