"""How far the package is from exact arithmetic, as ratios that should be at most 1."""

from dataclasses import replace

import numpy as np

import leverage as lv
from tests.ridge.oracles import excess, relative


def coef_excess(model, exact):
    """Each output is judged alone: its coefficients, and those with the intercept."""
    worst = 0.0
    for j, (coef, intercept) in enumerate(zip(model.coef, model.intercept, strict=True)):
        both = np.append(coef, intercept)
        worst = max(
            worst,
            excess(coef, exact, lambda fit, j=j: fit.coef[:, j]),
            excess(both, exact, lambda fit, j=j: np.append(fit.coef[:, j], fit.intercept[j])),
        )
    return worst


def blurred(case, split):
    """Whether a dependency that holds only up to rounding was taken as exact.

    Then the limit and the gap belong to data within rounding of these, and not to these.
    """
    if split._local.solution.space is None:
        return False
    for rows in (case.kept, slice(None)):
        X, _, weights = case.part(rows)
        X = X if weights is None else X[weights > 0]
        scaled = (X - case.intercept * X[0]) / (np.linalg.norm(X, axis=0) + 1e-300)
        rank = replace(case, alpha=0.0).exact(rows).rank
        if np.linalg.matrix_rank(scaled, tol=1e-13) < rank:
            return True
    return False


def standard(case, smaller, split):
    """The error over what the accuracy standard allows, for each thing that it covers."""
    F, y, weights = case.part(case.rows)

    def residual(fit):
        return fit.residual(F, y)

    def limit(fit):
        return fit.rho_max(F, weights)

    if 0 < limit(case.retrained) < np.inf:
        rho_max = excess(split.rho_max, case.retrained, limit)
    else:
        rho_max = 0.0 if blurred(case, split) else relative(split.rho_max, limit(case.retrained))
    return {
        "fit": coef_excess(split.model, case.original),
        "forget": coef_excess(smaller, case.retrained),
        "e+": excess(split.residual_original, case.original, residual),
        "e-": excess(split.residual_retrained, case.retrained, residual),
        "rho_max": rho_max,
    }


def estimate_ratio(model, exact):
    """The largest coefficient error of the worst output, over `model.error`."""
    error, size = (np.abs(a).max(axis=0) for a in (model.coef.T - exact.coef, exact.coef))
    # A relative error has no meaning where every exact coefficient is 0.
    return float((error[size > 0] / size[size > 0]).max(initial=0.0) / model.error)


def bound_ratios(case, split, share=0.5):
    """The exact RMS gaps over their bounds, at a share of a finite rho_max above 0."""
    F, y, weights = case.part(case.rows)
    rho = share * min(split.rho_max, case.retrained.rho_max(F, weights))
    if not 0 < rho < np.inf or blurred(case, split):
        return {}
    gap, exact = split.gap(lv.GradDiff(rho)), case.retrained.gap(case.X, F, y, rho, weights)
    parts = {"forget": (case.rows, gap.bound_forget), "retain": (case.kept, gap.bound_retain)}
    out = {}
    for name, (rows, bound) in parts.items():
        size = np.hypot.reduce(exact[rows].ravel()) / exact[rows].size ** 0.5
        out[name] = size / bound if bound else np.inf if size else 0.0
    return out
