"""The result of an audit, as a table, as JSON and as a page."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leverage.data import checks
from leverage.data.files import replacing, to_json
from leverage.data.tables import Tabular, cell
from leverage.reporting import drawing, page
from leverage.reporting.entry import PARTS, Entry, Limit, Verdict, judge
from leverage.reporting.page import Section

FORMAT = 1
CAVEAT = "A small gap on these rows is no proof that the forget rows' information was removed."
LISTED = 5
"""The most affected rows that a table lists."""


def _columns(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> dict[str, list[Any]]:
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Report(Tabular):
    """From `audit`. `report[name]` is the `Entry` of one model.

    Attributes:
        reference: Where the retrained model came from.
        kind: "values" or "logits": the units of `rms` and `max`.
        measures: Those of `compare` that apply.
        entries: The retrained model, the original, and then the user's.
        references: The other retrained models.
        limits: The user's limits, one for each figure.
    """

    reference: str
    kind: str
    measures: tuple[str, ...]
    entries: tuple[Entry, ...]
    references: tuple[Entry, ...]
    limits: tuple[Limit, ...]

    def __getitem__(self, name: str) -> Entry:
        for entry in self.entries:
            if entry.name == name:
                return entry
        raise KeyError(f"{name!r} is not among {[entry.name for entry in self.entries]}.")

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry in self.entries)

    @property
    def rows(self) -> dict[str, int]:
        """How many forget, retain and test rows were measured."""
        return {rows: found.n for rows in PARTS if (found := getattr(self.entries[0], rows))}

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """One for each limit on each model but the retrained one. They are never merged."""
        retrained, *others = self.entries
        return tuple(one for entry in others for one in judge(entry, retrained, self.limits))

    def spread(self, measure: str, rows: str | None = None) -> tuple[float, float]:
        """The least and the most of a figure (see `Entry.figure`) among `references`, or NaNs."""
        values = [np.nan, *(entry.figure(measure, rows) for entry in self.references)]
        return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))

    def beyond_noise(self, rows: str) -> list[str]:
        """The models whose gap on these rows is larger than that of every one of `references`.

        The gap is `rms`, or for a classifier `prob_rms`, since seeds may shift all logits freely.
        """
        if not self.references:
            raise ValueError("Seed noise is unknown. Pass more retrained models as references=.")
        most = self.spread(self._size, checks.choice(rows, "rows", self.rows))[1]
        return [entry.name for entry in self.entries if entry.figure(self._size, rows) > most]

    @property
    def _size(self) -> str:
        return "rms" if self.kind == "values" else "prob_rms"

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write strict JSON to a ".json" file, or one self-contained page to a ".html" file."""
        suffix = Path(file).suffix.lower()
        if suffix not in (".json", ".html", ".htm"):
            raise ValueError(f"file must end in .json or .html, got {os.fspath(file)!r}.")
        text = to_json(self._plain()) if suffix == ".json" else self._page()
        with replacing(file) as stream:
            stream.write(text.encode())

    def _title(self) -> str:
        counts = ", ".join(f"{count:,} {rows}" for rows, count in self.rows.items())
        return f"Audit against {self.reference} ({counts} rows)"

    def _columns(self) -> dict[str, list[Any]]:
        return _columns(
            ("model", "rows", "basis", "stability", "rho_max", *self.measures, "auc"),
            (
                (
                    e.name,
                    rows,
                    e.basis,
                    e.stability,
                    *self._figures(e, rows, "rho_max"),
                    e.figure("auc"),
                )
                for e in self.entries
                for rows in self.rows
            ),
        )

    def _figures(self, entry: Entry, rows: str, *first: str) -> list[float]:
        return [*map(entry.figure, first), *(entry.figure(name, rows) for name in self.measures)]

    def _sections(self) -> Iterator[Section]:
        yield self._gaps()
        yield self._models()
        if self.references:
            yield self._noise()
        if self.limits:
            table = _columns(Verdict._fields, self.verdicts)
            yield Section("Limits", "Each figure has its own verdict.", table)
        affected = [
            (
                e.name,
                ", ".join(
                    f"{i} ({v:.3g})" for i, v in zip(top.ids[:LISTED], top.values, strict=False)
                ),
            )
            for e in self.entries[1:]
            if (top := e.most_affected) is not None
        ]
        yield Section("Most affected retained rows", "", _columns(("model", "id (gap)"), affected))

    def _gaps(self) -> Section:
        lines: list[tuple[Any, ...]] = []
        for e in self.entries:
            parts = ["unstable"] if e.stability == "unstable" else self.rows
            for rows in parts:
                figures = self._figures(e, rows if rows in PARTS else "forget")
                lines.append((e.name, e.basis, rows, *figures))
        about = "rms, max and l1 are gaps from the retrained model's outputs."
        if self.kind == "logits":
            about = (
                "rms and max are gaps from the retrained model in logits; prob_rms, prob_max, l1 "
                "and kl are gaps in probabilities."
            )
        return Section(
            "Figures", about, _columns(("model", "basis", "rows", *self.measures), lines)
        )

    def _models(self) -> Section:
        table = _columns(
            ("model", "stability", "rho_max"),
            ((e.name, e.stability, e.rho_max) for e in self.entries),
        )
        about = "An unstable method has no minimum next to the retrained model at its rho."
        if "test" in self.rows:
            table["auc"] = [e.auc for e in self.entries]
            about += " auc is how well a low loss tells forget rows from test rows; its ideal is "
            about += "the retrained model's."
        if self.references:
            beyond = {rows: self.beyond_noise(rows) for rows in self.rows}
            table["beyond noise"] = [
                e.forget and (", ".join(rows for rows in beyond if e.name in beyond[rows]) or "no")
                for e in self.entries
            ]
            about += f" A model is beyond noise where its {self._size} exceeds every reference's."
        return Section("Models", about, table | {"source": [e.source for e in self.entries]})

    def _noise(self) -> Section:
        def span(measure: str, rows: str | None) -> str:
            return " to ".join(map(cell, self.spread(measure, rows)))

        lines = [(name, *(span(name, rows) for rows in self.rows)) for name in self.measures]
        about = f"The range over {len(self.references)} more retrained model"
        about += "s." if len(self.references) > 1 else "."
        if "test" in self.rows:
            about += f" Their auc is {span('auc', None)}."
        return Section("Seed noise", about, _columns(("measure", *self.rows), lines))

    def _notes(self) -> list[str]:
        notes = []
        for e in self.entries:
            notes += [f"{e.name}: {e.note}"] if e.note else []
            notes += [f"{e.name} is a local forecast ({e.evidence})."] if e.evidence else []
        return [*notes, CAVEAT]

    def _plain(self) -> dict[str, Any]:
        def plain(entry: Entry) -> dict[str, Any]:
            top = entry.most_affected
            pairs = [] if top is None else zip(top.ids, top.values, strict=True)
            return asdict(entry) | {"most_affected": [{"id": i, "gap": v} for i, v in pairs]}

        spread: dict[str, Any] = {
            rows: {name: self.spread(name, rows) for name in self.measures} for rows in self.rows
        }
        return {
            "format": FORMAT,
            "reference": self.reference,
            "kind": self.kind,
            "rows": self.rows,
            "models": [plain(entry) for entry in self.entries],
            "references": [plain(entry) for entry in self.references],
            "spread": spread | {"auc": self.spread("auc")} if self.references else None,
            "verdicts": [verdict._asdict() for verdict in self.verdicts],
            "caveat": CAVEAT,
        }

    def _draw(self, ax: Any, measure: str = "rms") -> None:
        shown = self.entries if measure == "loss" else self.entries[1:]
        groups = [
            drawing.Group(
                e.name,
                "unstable" if e.stability == "unstable" else e.basis,
                [e.figure(measure, rows) for rows in self.rows],
            )
            for e in shown
        ]
        if self.references:
            most = [self.spread(measure, rows)[1] for rows in self.rows]
            groups.append(drawing.Group("seed noise", "largest", most))
        limits = {x.rows: x.most for x in self.limits if x.measure == measure != "loss"}
        drawing.bars(ax, groups, {rows: limits.get(rows) for rows in self.rows})
        ax.set_xlabel(self._quantity(measure))

    def _quantity(self, measure: str) -> str:
        units = "logits" if self.kind == "logits" else "outputs"
        names = {"rms": f"RMS gap from retraining, in {units}", "kl": "KL from retraining, in nats"}
        return names.get(measure, "mean loss")

    def _page(self) -> str:
        try:
            pictures = {
                self._quantity(name): drawing.svg(self._draw, name)
                for name in ("rms", "kl" if "kl" in self.measures else "loss")
            }
        except ImportError as error:
            notes = [f"This page has no plots. {error}", *self._notes()]
            return page.document(page.fragment(self._title(), self._sections(), notes))
        return page.document(
            page.fragment(self._title(), self._sections(), self._notes(), pictures)
        )

    def _repr_html_(self) -> str:
        return page.fragment(self._title(), self._sections(), self._notes())

    def __repr__(self) -> str:
        return page.text(self._title(), self._sections(), self._notes())
