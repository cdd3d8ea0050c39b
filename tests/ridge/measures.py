"""How far the package is from exact arithmetic, as ratios that should be at most 1."""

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
        rho_max = relative(split.rho_max, limit(case.retrained))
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
    """The exact RMS gaps over their bounds, at a share of rho_max; none if that is 0 or infinite."""
    F, y, weights = case.part(case.rows)
    rho = share * min(split.rho_max, case.retrained.rho_max(F, weights))
    if not 0 < rho < np.inf:
        return {}
    gap, exact = split.gap(lv.GradDiff(rho)), case.retrained.gap(case.X, F, y, rho, weights)
    parts = {"forget": (case.rows, gap.bound_forget), "retain": (case.kept, gap.bound_retain)}
    out = {}
    for name, (rows, bound) in parts.items():
        size = np.hypot.reduce(exact[rows].ravel()) / exact[rows].size ** 0.5
        out[name] = size / bound if bound else np.inf if size else 0.0
    return out
