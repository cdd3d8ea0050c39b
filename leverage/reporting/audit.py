"""Judge methods and models by their outputs, against the retrained model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from leverage.analysis.forecast import is_exact
from leverage.analysis.local import Local
from leverage.analysis.split import Split
from leverage.data import checks
from leverage.data.rows import Rows
from leverage.data.tables import Ranking, quality
from leverage.errors import UnstableError
from leverage.linalg.arrays import Array
from leverage.linalg.sparse import TERMS, dense, is_sparse
from leverage.methods import Method
from leverage.reporting.entry import Entry, read_limits
from leverage.reporting.measures import MEASURES, Measured, check, columns, encoded, measure
from leverage.reporting.report import Report
from leverage.reporting.subjects import Subject, subject

AFFECTED = 10
READ = 2**17
"""Entries of X to read at a time, which then stay in the cache for their forward pass."""
VALUE_MEASURES = ("loss", "rms", "max", "l1")


class Part(NamedTuple):
    """The forget, the retained or the test rows."""

    over: Callable[[Callable[[Array], Array]], Array]  # a function of rows, over all in batches
    targets: Array
    reference: Array  # the retrained model's outputs
    original: Array


def auc(members: Array, others: Array) -> float:
    """The chance that a member's loss is below another row's, with ties counted half."""
    ordered = np.sort(members)
    below = sum(int(ordered.searchsorted(others, side).sum()) for side in ("left", "right"))
    return below / (2 * len(members) * len(others))


class Auditor:
    """The rows of an audit, on which one model after another is measured."""

    def __init__(self, split: Split, test: Any) -> None:
        self.split, self.local, model = split, split._local, split.model
        self.kind = "values" if model.classes is None else "logits"
        self.height = max(1, min(model._batch // 4, READ // model._rows.shape[1]))

        def both(x: Array) -> Array:
            """In one pass, because reading a row costs more than a linear model's output."""
            return np.stack([m._tape(m._theta, x).outputs for m in (split.retrained, model)], 1)

        def training(rows: Rows) -> Part:
            def over(function: Callable[[Array], Array]) -> Array:
                sparse = rows.sparse and model._takes_sparse and not rows.distributed
                blocks = rows.compressed(TERMS) if sparse else rows.blocks(self.height)
                return np.concatenate([function(block.x) for block in blocks])

            return Part(over, rows.targets()[0], *over(both).swapaxes(0, 1).copy())

        self.parts = {"forget": training(self.local.gone), "retain": training(self.local.rest)}
        if test is not None:
            if not (isinstance(test, tuple | list) and len(test) == 2):
                raise TypeError(f"test must be a pair (X, y), got a {type(test).__name__}.")
            checks.same_index(X_test=test[0], y_test=test[1])
            over = partial(model._map, test[0])
            reference, original = over(both).swapaxes(0, 1).copy()
            if not len(reference):
                raise ValueError("test has no rows. Leave it out, or pass some.")
            y = model._targets(test[1], len(reference))
            targets = encoded(y, "y_test", reference.shape, model.classes)
            self.parts["test"] = Part(over, targets, reference, original)

    def forecast(self, name: str, method: Method) -> Entry:
        entry = Entry(name, repr(method), quality(is_exact(self.local, method)), "stable")
        try:
            gap = self.split.gap(method)
        except UnstableError as error:
            return replace(entry, stability="unstable", rho_max=error.rho_max)
        found, step = {}, gap._points.steps[0]
        for rows, part in self.parts.items():
            moved = part.over(partial(self.local.push, step))
            found[rows] = measure(
                self.kind, part.reference + moved, part.reference, part.targets, moved
            )
        note = "Its weights have saturated: a small gap only says that it did almost nothing."
        entry = replace(
            entry, rho_max=gap.rho_max, evidence=gap.evidence, note=note * gap.saturated
        )
        return self._filled(entry, found, "rms")

    def observe(self, name: str, model: Subject, argument: str) -> Entry:
        def batch(x: Array) -> Array:
            shape = (x.shape[0], self.split.model._width)
            if is_sparse(x) and not model.takes_sparse:
                tops = range(0, shape[0], self.height)
                return np.concatenate([batch(dense(x[top : top + self.height])) for top in tops])
            outputs = columns(model.function(x), argument)
            if outputs.shape != shape:
                raise ValueError(
                    f"{argument} gives outputs of shape {outputs.shape} where the original gives "
                    f"{shape}. Pass a function that gives {self.kind} like the original's."
                )
            return np.array(outputs, dtype=np.float64)  # the function may reuse its buffer

        found = self._measured(lambda part: part.over(batch), argument)
        entry = Entry(name, model.source, "observed")
        if not model.only_probabilities:
            return self._filled(entry, found, "rms")
        for rows, (comparison, by_row) in found.items():
            found[rows] = Measured(replace(comparison, rms=None, max=None), by_row)
        note = "It gives only probabilities, so it has no logit gaps; rows are ranked by prob_rms."
        return self._filled(replace(entry, note=note), found, "prob_rms")

    def own(self, name: str, source: str, outputs: Callable[[Part], Array]) -> Entry:
        return self._filled(Entry(name, source, "observed"), self._measured(outputs, name), "rms")

    def _measured(self, of: Callable[[Part], Array], argument: str) -> dict[str, Measured]:
        found = {}
        for rows, part in self.parts.items():
            check(outputs := of(part), f"the outputs of {argument} on the {rows} rows", self.kind)
            found[rows] = measure(self.kind, outputs, part.reference, part.targets)
        return found

    def _filled(self, entry: Entry, found: Mapping[str, Measured], size: str) -> Entry:
        sizes, exact = found["retain"].by_row[size], entry.basis != "approximate"
        more: dict[str, Any] = {rows: measured.comparison for rows, measured in found.items()}
        top = ~(sizes < np.sort(sizes)[-AFFECTED:][0])  # a stable sort of all takes far longer
        ids = self.split.retain_ids[top]
        more["most_affected"] = Ranking.of("gap", ids, sizes[top], AFFECTED, exact)
        if "test" in found:
            more["auc"] = auc(found["forget"].by_row["loss"], found["test"].by_row["loss"])
        return replace(entry, **more)


def _named(local: Local, models: Any) -> dict[str, Method | Subject]:
    if not isinstance(models, Mapping):
        raise TypeError(
            "models must be a dict from names to methods or models, such as "
            f"{{'npo': lv.NPO(0.5)}}; got a {type(models).__name__}."
        )
    named = {
        str(name): item if isinstance(item, Method) else subject(local, item, f"models[{name!r}]")
        for name, item in models.items()
    }
    if len(named) < len(models):
        raise ValueError(f"Two of the names {list(models)} read the same. Rename one.")
    return named


def audit(
    split: Split,
    models: Mapping[str, Any],
    *,
    test: tuple[Any, Any] | None = None,
    references: Sequence[Any] = (),
    limits: Mapping[str, float] | None = None,
) -> Report:
    """Measure how far each method or model is from retraining, on forget, retain and test rows.

    Every figure is one of `compare`'s, against `split.retrained`, and counts each row once whatever
    its sample weight. The original model is included as the baseline of doing nothing.

    Args:
        split: From `lv.split`. Its reference must be a model that was really trained.
        models: By name: methods, whose gaps are forecast, and models, whose gaps are observed. A
            model comes from leverage, scikit-learn or PyTorch, or is a function from an array of
            rows to outputs like the original's.
        test: Rows (X, y) that no model was trained on.
        references: More models retrained without the forget rows, with other seeds. Their spread
            shows how large a gap retraining itself can have.
        limits: The most that each figure may be, such as {"rms": 0.1, "kl_forget": 0.01}.
            "accuracy_gap", "loss_gap" and "auc_gap" are distances from the retrained model's.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> methods = {"gentle": lv.GradDiff(0.2), "harsh": lv.GradDiff(2.0)}
    >>> report = lv.audit(split, methods, limits={"rms_forget": 0.3})
    >>> [(v.model, round(v.value, 6), v.verdict) for v in report.verdicts]
    [('original', 0.5, 'fail'), ('gentle', 0.25, 'pass'), ('harsh', nan, 'unstable')]
    """
    if not isinstance(split, Split):
        raise TypeError(f"split must come from lv.split(model, rows); got {split!r}.")
    local = split._local
    local.check_trained("An audit")
    if not isinstance(references, list | tuple | None):
        raise TypeError(f"references must be a list of models; got a {type(references).__name__}.")
    named = _named(local, models)
    others = {f"references[{i}]": model for i, model in enumerate(references or ())}
    others = {name: subject(local, model, name) for name, model in others.items()}
    auditor = Auditor(split, test)
    measures = VALUE_MEASURES if auditor.kind == "values" else MEASURES
    bounds = read_limits({} if limits is None else limits, measures, tuple(auditor.parts))

    def unused(name: str) -> str:
        return unused(f"({name})") if name in named else name

    entries = [
        auditor.own(unused("retrained"), split.reference, lambda part: part.reference),
        auditor.own(unused("original"), "doing nothing", lambda part: part.original),
    ]
    for name, item in named.items():
        if isinstance(item, Subject):
            entries.append(auditor.observe(name, item, f"models[{name!r}]"))
        else:
            entries.append(auditor.forecast(name, item))
    spread = tuple(auditor.observe(name, model, name) for name, model in others.items())
    return Report(split.reference, auditor.kind, measures, tuple(entries), spread, bounds)
