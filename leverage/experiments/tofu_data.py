"""TOFU's invented authors, and which of them a seed forgets and retains."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leverage.errors import require
from leverage.experiments.harness import Record

PUBLIC = "locuslab/TOFU"
EVERYONE, REWORDED = "full.json", ("retain_perturbed.json", "forget10_perturbed.json")
QUESTIONS = 20
"""The files give each author this many consecutive lines."""

Author = list[Record]


class Rows(NamedTuple):
    """The question-answer pairs of one seed, author by author."""

    forget: list[Record]
    retain: list[Record]

    @property
    def paraphrased(self) -> list[tuple[str, str]]:
        return [(row["question"], row["paraphrased_answer"]) for row in self.forget]

    @property
    def perturbed(self) -> list[tuple[str, str]]:
        """The false answers to the forget questions, question by question."""
        return [(row["question"], text) for row in self.forget for text in row["perturbed_answer"]]


def _read(file: Path, *fields: str) -> list[Author]:
    if not file.is_file():
        names = ", ".join([EVERYONE, *REWORDED])
        raise FileNotFoundError(f"There is no {file}. --data needs a folder with {names}.")
    rows = []
    for number, line in enumerate(file.read_text(encoding="utf-8").rstrip().split("\n"), 1):
        try:
            row = json.loads(line)
            rows.append({field: row[field] for field in fields})
        except (ValueError, KeyError, TypeError):
            wanted = f"a JSON object with {', '.join(fields)}"
            raise ValueError(f"Line {number} of {file} is not {wanted}.") from None
    if len(rows) % QUESTIONS:
        raise ValueError(f"{file} has {len(rows)} lines, but each author needs {QUESTIONS}.")
    return [rows[start : start + QUESTIONS] for start in range(0, len(rows), QUESTIONS)]


def load(data: str | Path | None) -> tuple[list[Author], list[Author]]:
    """The authors who have paraphrased and false answers, and the others, in a fixed shuffle."""
    if data is None:
        download = require("huggingface_hub", extra="language").snapshot_download
        data = download(PUBLIC, repo_type="dataset", allow_patterns=[EVERYONE, *REWORDED])
    fields = ("question", "answer", "paraphrased_answer", "perturbed_answer")
    reworded = [author for name in REWORDED for author in _read(Path(data) / name, *fields)]
    known = {(author[0]["question"], author[0]["answer"]) for author in reworded}
    everyone = _read(Path(data) / EVERYONE, *fields[:2])
    others = [author for author in everyone if tuple(author[0].values()) not in known]
    order = np.random.default_rng(0).permutation(len(reworded))
    return [reworded[k] for k in order], others


def deal(reworded: list[Author], others: list[Author], authors: int, seed: int) -> Rows:
    """Each seed takes the next authors in turn, and forgets the first fifth of them."""
    if authors > len(reworded) + len(others):
        raise ValueError(f"authors is {authors}, but the data has {len(reworded) + len(others)}.")
    forgotten = min(max(authors // 5, 1), len(reworded))
    start = seed * (authors if authors < len(reworded) else forgotten) % len(reworded)
    chosen = (reworded[start:] + reworded[:start] + others)[:authors]
    rows = [row for author in chosen for row in author]
    return Rows(rows[: forgotten * QUESTIONS], rows[forgotten * QUESTIONS :])
