"""How results with one row for each item print, and become data frames."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leverage.errors import require
from leverage.linalg.arrays import Array, frozen

SHOWN = 24
"""The most rows that a repr prints."""


def cell(value: Any) -> str:
    """A value as it stands in a table; a missing one is a dash."""
    if value is None or isinstance(value, float | np.floating):
        return "-" if value is None or np.isnan(value) else f"{value:.4g}"
    return str(value)


def text(columns: Mapping[str, Sequence[Any] | Array], limit: int | None = SHOWN) -> str:
    """Aligned columns, with the middle rows of a long table left out."""
    printed = []
    for name, values in columns.items():
        if limit is not None and len(values) > limit:
            values = [*values[: limit // 2], "…", *values[-(limit // 2) :]]
        cells = [name, *map(cell, values)]
        width = max(map(len, cells))
        printed.append([item.rjust(width) for item in cells])
    return "\n".join("  ".join(row) for row in zip(*printed, strict=True))


class Tabular(ABC):
    """A result that is a table under a title."""

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _columns(self) -> Mapping[str, Sequence[Any] | Array]: ...

    def to_frame(self) -> Any:
        """The table as a pandas DataFrame."""
        return require("pandas", extra="pandas").DataFrame(self._columns())

    def __repr__(self) -> str:
        return f"{self._title()}\n{text(self._columns())}"


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Tabular):
    """Row ids with a figure for each, the largest first."""

    name: str
    ids: Array
    values: Array
    exact: bool
    grouped: bool = False

    @classmethod
    def of(cls, name: str, ids: Array, values: Array, count: int, exact: bool) -> "Ranking":
        order = np.argsort(-values, kind="stable")[:count]
        return cls(name, frozen(ids[order]), frozen(values[order]), exact)

    def _title(self) -> str:
        return f"{'Groups' if self.grouped else 'Rows'} by {self.name} ({quality(self.exact)})"

    def _columns(self) -> dict[str, Array]:
        return {"group" if self.grouped else "id": self.ids, self.name: self.values}


def quality(exact: bool) -> str:
    return "exact" if exact else "approximate"
