"""The accuracy standard of `forget`, applied to every group of a case."""

from dataclasses import replace

import numpy as np

import leverage as lv
from tests.ridge.oracles import FLOOR


def grouping(case, rng):
    """The rows to forget as group 0, and the others in groups of uneven size."""
    n = len(case.X)
    labels = 1 + (rng.integers(1, n + 1) * rng.random(n) ** 2).astype(int)
    labels[case.rows] = 0
    return labels


def weighty(case, labels):
    """Whether at least two groups have weight, so that each can go."""
    return len(set(labels if case.weights is None else labels[case.weights > 0])) > 1


def _over(error, limit):
    return 0.0 if error == 0 else error / limit if limit else np.inf


def _excess(value, exact, measure, size):
    """The error over 100 times the worst QR refit's, or over 1e-11 · size if that is more."""
    truth = measure(exact)
    error, limit = np.hypot.reduce(np.ravel(value - truth)), FLOOR * size
    if not error <= limit:
        worst = [np.hypot.reduce(np.ravel(measure(refit) - truth)) for refit in exact.refits]
        limit = max(limit, 100 * np.nan_to_num(worst, nan=np.inf).max())
    return _over(error, limit)


def group_excess(case, out, labels, group):
    """At most 1 if the group's outputs and coefficient changes meet the standard, in each output.

    Outputs are relative to themselves and the other rows' targets. A change is a difference of two
    fits, so it is relative to the larger, and both fits' errors are allowed for.
    """
    rows = np.flatnonzero(labels == out.ids[group])
    rest = replace(case, rows=rows)
    exact, X, worst = rest.retrained, case.X[rows], 0.0
    zero = np.zeros_like(case.y[rows])
    for k in range(case.y.shape[1]):

        def outputs(fit, k=k):
            return fit.residual(X, zero)[:, k]

        typical = np.average(case.y[rest.kept, k] ** 2, weights=case.part(rest.kept)[2])
        size = np.linalg.norm(outputs(exact)) + np.sqrt(typical * len(rows))
        worst = max(worst, _excess(out.outputs[rows, k], exact, outputs, size))
        both = Difference(case.original, exact)
        size = max(np.linalg.norm(fit.coef[:, k]) for fit in (case.original, exact))
        value = out.coef_change[group, k]
        worst = max(worst, _excess(value, both, lambda fit, k=k: fit.coef[:, k], size))
        size += max(abs(fit.intercept[k]) for fit in (case.original, exact))
        value = out.intercept_change[group, k]
        worst = max(worst, _excess(value, both, lambda fit, k=k: fit.intercept[k], size))
    return worst


class Difference:
    """One fit minus another."""

    def __init__(self, full, rest):
        self.fits = full, rest
        self.coef, self.intercept = full.coef - rest.coef, full.intercept - rest.intercept

    @property
    def refits(self):
        return [Difference(*pair) for pair in zip(*(f.refits for f in self.fits), strict=True)]


def path_excess(case, labels, alpha, error):
    """The same for a mean square of held-out residuals."""
    weights = np.ones(len(labels)) if case.weights is None else case.weights
    parts = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    fits = [replace(case, rows=rows, alpha=alpha).retrained for rows in parts]

    def residuals(models):
        pairs = zip(models, parts, strict=True)
        scaled = [
            np.sqrt(weights[k, None] / weights.sum()) * fit.residual(case.X[k], case.y[k])
            for fit, k in pairs
        ]
        return np.concatenate(scaled).ravel() / np.sqrt(case.y.shape[1])

    truth = residuals(fits)
    miss, limit = abs(error - truth @ truth), FLOOR * (truth @ truth)
    if not miss <= limit:
        for order in zip(*(fit.refits for fit in fits), strict=True):
            lost = 100 * np.abs(residuals(order) - truth)
            limit = max(limit, np.nan_to_num((2 * np.abs(truth) + lost) @ lost, nan=np.inf))
    return _over(miss, limit)


def fit(case, form):
    """With X in another form, such as a sparse one."""
    options = {"intercept": case.intercept, "sample_weight": case.weights}
    return lv.ridge(form(case.X), case.y, case.alpha, **options)


def check(case, labels, groups=None, form=np.asarray):
    """The groups of the forget rows and of the highest leverage, and the last one."""
    single = labels is None
    out = lv.leave_out(fit(case, form), labels)
    labels = np.arange(len(case.X)) if single else labels
    first = np.searchsorted(out.ids, labels[case.rows[0]])
    for group in groups or {first, (out.hat / out.sizes).argmax(), len(out.ids) - 1}:
        assert group_excess(case, out, labels, group) <= 1
    return out


def check_path(case, alphas, labels, form=np.asarray):
    options = {"intercept": case.intercept, "sample_weight": case.weights}
    path = lv.ridge_path(form(case.X), case.y, alphas, labels, **options)
    labels = np.arange(len(case.X)) if labels is None else labels
    for alpha, error in zip(alphas, path.errors, strict=True):
        assert path_excess(case, labels, alpha, error) <= 1


def effects(rng, coding):
    """X with a fixed effect for each of 12 groups, and their labels."""
    labels = rng.permutation(np.arange(90) % 12)
    ones, other = np.eye(12)[labels], rng.standard_normal((90, 3))
    columns = {
        "every level": ones,
        "a reference level": ones[:, 1:],
        "sum to zero": ones[:, 1:] - ones[:, :1],
        "own slopes": np.hstack([ones, ones * (50 + 10 * rng.standard_normal((90, 1)))]),
        "a group-level column": np.hstack([ones, rng.integers(9, size=12)[labels, None]]),
    }
    return np.hstack([columns[coding], other]), labels


def assert_same(out, truth, rtol=1e-9):
    """Every quantity of two leave-outs agrees."""
    names = ["outputs", "hat", "coef_change", "intercept_change", "cooks_distance"]
    names += ["jackknife_covariance", *["studentized", "dfbetas"] * (not truth.grouped)]
    for name in names:
        value = getattr(truth, name)
        size = np.abs(np.nan_to_num(value)).max()
        np.testing.assert_allclose(getattr(out, name), value, 0, rtol * size, err_msg=name)
