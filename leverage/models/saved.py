"""A linear model as a file that holds no training row; docs/saving.md gives the format."""

import json
from contextlib import suppress
from math import nan
from typing import Any

import numpy as np

from leverage.data import archive
from leverage.data.ids import Ids
from leverage.data.rows import Rows
from leverage.data.sealed import Sealed, seals
from leverage.linalg import snapshot, solvers
from leverage.linalg.arrays import Array, fits
from leverage.linalg.solution import Solution
from leverage.models.linear import Linear, coarse
from leverage.models.logistic import Logistic
from leverage.models.ridge import Ridge
from leverage.models.ridge_classifier import RidgeClassifier

KINDS = {"ridge": Ridge, "ridge classifier": RidgeClassifier, "logistic": Logistic}
ACCURACY = {
    Ridge: ("error",),
    RidgeClassifier: ("error",),
    Logistic: ("gradient", "distance_estimate", "distance_bound"),
}


def _settings(recipe: dict[str, Any] | None) -> Any:
    """A scikit-learn estimator's settings as JSON, whose own keys would turn classes into text."""
    if recipe is not None and isinstance(weights := recipe.get("class_weight"), dict):
        recipe = recipe | {"class_weight": list(weights.items())}
    return json.loads(
        json.dumps(recipe, default=lambda item: getattr(item, "tolist", lambda: None)())
    )


def _storable(model: Ridge) -> Solution | None:
    """A solution with a Gram matrix that shows no forgotten row, unless that is too large."""
    n, d = model._rows.shape
    if d > n or not fits(d + 1, d + 1) or not model.exact:
        return None
    if not (model._rows.readable or model._solved):
        return None
    solution = model._solution
    if model._rows.readable and not snapshot.faithful(solution):
        solution = solvers.fit(solution.problem)
    return solution if solution.gram is not None else None


def packed(model: Linear) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the arrays of a model's file."""
    if model._preprocessing is not None:
        raise TypeError(
            "This model holds a Pipeline's preprocessing, which only a pickle can keep. To save it "
            "without rows, transform X yourself and convert the last step of the Pipeline alone."
        )
    rows, kind = model._rows, type(model)
    ids = rows.store.ids.only(rows.slots)
    header: dict[str, Any] = {
        "version": archive.VERSION,
        "kind": next(name for name, known in KINDS.items() if known is kind),
        "alpha": model.alpha,
        "features": rows.shape[1],
        "flat": model._flat,
        "weighted": rows.weighted,
        "frozen": model.frozen,
        "origin": model._origin,
        "estimator": _settings(model._recipe()),
        "levels": [],
    }
    errors = [getattr(model, name) for name in ACCURACY[kind]]
    arrays = {
        "theta": model._theta,
        "seals": seals(rows),
        "gone": np.delete(np.arange(ids.length), np.asarray(ids.positions)),
        "accuracy": np.array([nan if error is None else coarse(error) for error in errors]),
    }
    if ids.labels is not None:
        header["levels"], labels = archive.pack_index(ids.labels)
        arrays |= labels
    if model.columns is not None:
        arrays["columns"] = archive.pack(model.columns, "column names")
    if isinstance(model, Logistic):
        header["free"], arrays["classes"] = model._free, archive.pack(model.classes, "classes")
    if isinstance(model, RidgeClassifier):
        arrays |= {"classes": archive.pack(model.labels, "classes"), "counts": model.counts}
    if isinstance(model, Ridge) and (solution := _storable(model)) is not None:
        with suppress(np.linalg.LinAlgError):  # then the Gram matrix is of no use
            arrays |= snapshot.take(solution, model._loaded, int(arrays["seals"].sum()) / 2**64)
    return header, arrays


def load(file: archive.File) -> Linear:
    """The model that `model.save(file)` wrote. It holds no rows until `model.attach(X, y)`.

    >>> import leverage as lv, pathlib, tempfile
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 0.0]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     lv.ridge(X, y, alpha=2.0).save(file := pathlib.Path(folder, "model.npz"))
    ...     model = lv.load(file)
    >>> model.forget([3], X=[[3.0]], y=[0.0]).coef.round(6)
    array([1.])
    """
    header, arrays = archive.read(file)
    try:
        return unpacked(header, arrays)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise archive.damaged(file, repr(error)) from error


def unpacked(header: dict[str, Any], arrays: dict[str, Array]) -> Linear:
    """The inverse of `packed`."""
    if (recipe := header["estimator"]) and isinstance(recipe.get("class_weight"), list):
        recipe = recipe | {"class_weight": dict(recipe["class_weight"])}
    kind, theta, d = KINDS[header["kind"]], arrays["theta"], header["features"]
    if theta.ndim != 2 or len(theta) - d not in (0, 1) or not np.isfinite(theta).all():
        raise ValueError(f"theta does not hold the parameters of {d} features")
    length = len(arrays["seals"]) + len(arrays["gone"])
    labels = archive.unpack_index(header["levels"], arrays) if header["levels"] else None
    ids = Ids(length, np.delete(np.arange(length), arrays["gone"]), labels)
    rows = Rows.all_of(Sealed(arrays["seals"], d, header["weighted"], ids))
    values: dict[str, Any] = dict(zip(ACCURACY[kind], arrays["accuracy"].tolist(), strict=True))
    if kind is Logistic:
        values |= {"classes": archive.unpack(arrays["classes"]), "_free": header["free"]}
        if np.isnan(values["distance_bound"]):
            values["distance_bound"] = None
    else:
        values["solver"] = "loaded"
    if kind is RidgeClassifier:
        values |= {"labels": archive.unpack(arrays["classes"]), "counts": arrays["counts"]}
    if "gram" in arrays:
        values["_solved"] = snapshot.restore(arrays, rows, header["alpha"])
        values["_loaded"] = arrays["gram"]
    model: Linear = kind(
        alpha=header["alpha"],
        columns=tuple(archive.unpack(arrays["columns"])) if "columns" in arrays else None,
        frozen=tuple(header["frozen"]),
        _rows=rows,
        _theta=theta,
        _flat=header["flat"],
        _origin=header["origin"],
        _estimator=recipe,
        **values,
    )
    return model
