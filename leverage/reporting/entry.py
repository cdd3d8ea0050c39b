"""What an audit finds out about one model, and the verdicts of the user's limits on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan, nan
from typing import Any, NamedTuple

from leverage.analysis.evidence import Evidence
from leverage.data import checks
from leverage.data.tables import Ranking
from leverage.reporting.measures import Comparison

PARTS = ("forget", "retain", "test")
LEVELS = ("accuracy", "loss", "auc")
"""Figures whose ideal is not 0 but the retrained model's, so that a limit is on the distance."""


@dataclass(frozen=True, eq=False)
class Entry:
    """One method or model in a `Report`.

    Attributes:
        name: Its name in the report.
        source: What it is, in words.
        basis: Its figures are "exact", an "approximate" forecast, or "observed" in a real model.
        stability: "stable" or "unstable" for a method; None for a model.
        rho_max: A method's limit, as in `Gap`.
        forget, retain, test: Its outputs against the retrained model's. None if it is unstable,
            or without test rows.
        auc: The chance that a forget row has a lower loss than a test row; ties count half.
        most_affected: The ten retained rows with the largest gaps.
        evidence: What supports an approximate forecast.
        note: What else the reader should know, or "".
    """

    name: str
    source: str
    basis: str
    stability: str | None = None
    rho_max: float | None = None
    forget: Comparison | None = field(default=None, repr=False)
    retain: Comparison | None = field(default=None, repr=False)
    test: Comparison | None = field(default=None, repr=False)
    auc: float | None = None
    most_affected: Ranking | None = field(default=None, repr=False)
    evidence: Evidence | None = field(default=None, repr=False)
    note: str = field(default="", repr=False)

    def figure(self, measure: str, rows: str | None = None) -> float:
        """A measure on the "forget", "retain" or "test" rows, or "auc"; NaN if there is none."""
        holder = self if rows is None else getattr(self, rows)
        value = None if holder is None else getattr(holder, measure)
        return nan if value is None else float(value)


class Limit(NamedTuple):
    measure: str
    rows: str | None
    most: float

    @property
    def key(self) -> str:
        suffix = "" if self.rows is None else f"_{self.rows}"
        return f"{self.measure}{'_gap' * (self.measure in LEVELS)}{suffix}"


class Verdict(NamedTuple):
    """One limit on one figure of one model.

    Attributes:
        verdict: "pass" if the value is at most the limit, "fail" if it is over, "unstable" for a
            method with no figures, and "unknown" if the model does not have this one.
    """

    model: str
    figure: str
    verdict: str
    value: float
    limit: float
    basis: str


def read_limits(given: Any, measures: Sequence[str], parts: Sequence[str]) -> tuple[Limit, ...]:
    """The user's limits. One that names its rows overrides one for all rows."""
    if not isinstance(given, Mapping):
        raise TypeError(f"limits must be a dict, such as {{'rms_forget': 0.1}}; got {given!r}.")
    known = [Limit(measure, rows, nan) for measure in measures for rows in parts]
    known += [Limit("auc", None, nan)] * ("test" in parts)
    general = {limit.key: limit._replace(rows=None).key for limit in known}
    for key in given:
        if key not in general and key not in general.values():
            raise ValueError(
                f"limits holds {key!r}, but this audit has the figures "
                f"{', '.join(dict.fromkeys(general.values()))}. A limit on one set of rows ends in "
                f"{' or '.join('_' + rows for rows in parts)}. A name with _gap is the distance "
                "from the retrained model's figure."
            )
    most = {key: checks.number(value, f"limits[{key!r}]") for key, value in given.items()}
    limits = (x._replace(most=most.get(x.key, most.get(general[x.key], nan))) for x in known)
    return tuple(limit for limit in limits if not isnan(limit.most))


def judge(entry: Entry, retrained: Entry, limits: Sequence[Limit]) -> Iterator[Verdict]:
    for limit in limits:
        value, slack = entry.figure(limit.measure, limit.rows), 0.0
        if limit.measure in LEVELS:
            value = abs(value - retrained.figure(limit.measure, limit.rows))
            # One row in 100 must pass a limit of 0.01, though 1 − 0.99 rounds to more.
            slack = 0.0 if limit.measure == "loss" else 2.0**-52
        verdict = "pass" if value <= limit.most + slack else "fail"
        if isnan(value):
            verdict = "unstable" if entry.stability == "unstable" else "unknown"
        yield Verdict(entry.name, limit.key, verdict, value, limit.most, entry.basis)
