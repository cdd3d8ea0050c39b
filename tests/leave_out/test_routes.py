"""Each route to the left-out models alone: in `leave_out`, real deletions would hide its faults."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from leverage.analysis.held_out import newton, penalties
from leverage.analysis.held_out.dual import Dual, RowInverse
from leverage.analysis.held_out.primal import Primal
from leverage.analysis.held_out.refine import refined
from leverage.analysis.held_out.wide_path import Modes, wide_squares
from leverage.data.groups import Groups
from leverage.linalg.solution import TOLERANCE
from leverage.models.logistic import Logistic
from tests.leave_out.standard import assert_same, check_path
from tests.logistic.problems import blobs
from tests.ridge.oracles import FLOOR, THRESHOLD, relative
from tests.ridge.problems import around
from tests.ridge.test_routes import rescaled

each_kind = pytest.mark.parametrize(
    ("intercept", "weighted"), [(False, False), (True, False), (True, True)]
)
each_grouping = pytest.mark.parametrize("grouped", [False, True])
each_factor = pytest.mark.parametrize("orthogonal", [False, True])
LABELS = np.random.default_rng(0).permutation(np.repeat(range(7), [1, 1, 2, 2, 2, 3, 7]))
ALPHAS = np.array([0.1, 0.5, 3.0, 40.0])


def ordinary(wide, intercept, weighted, spoil=0.0):
    """With `spoil`, the leverages of the rows range over that many decades."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(len(LABELS), 30 if wide else 3)) + 2
    case = around(rng, X, outputs=2, alpha=0.7, intercept=intercept)
    X *= np.logspace(0, spoil, len(X))[:, None]
    return replace(case, weights=rng.uniform(0.3, 3, len(X)) if weighted else None)


def route_of(case, grouped, orthogonal, form=np.asarray):
    wide = case.X.shape[1] > len(case.X)
    model = replace(case, X=form(case.X)).fit("qr" if orthogonal and not wide else "auto")
    parts = model, Groups.of(LABELS if grouped else None, model._rows), model._solution
    return Dual(*parts, orthogonal) if wide else Primal(*parts)


class Truth:
    """What a route holds, from the normal equations of every refit."""

    def __init__(self, case, grouped):
        n, y, lead = len(case.X), case.y, int(case.intercept)
        A, w = np.c_[np.ones((n, lead)), case.X], rescaled(case).weights
        penalty = np.diag([0.0] * lead + [case.alpha] * case.X.shape[1])

        def fit(w):
            H = A.T * w @ A + penalty
            theta = np.linalg.solve(H, A.T * w @ y)
            objective = w @ (A @ theta - y) ** 2 + penalty.diagonal() @ theta**2
            return theta, objective, w * (A * np.linalg.solve(H, A.T).T).sum(axis=1), H

        labels = LABELS if grouped else np.arange(n)
        member = labels == np.unique(labels)[:, None]
        theta, self.total, hat, H = fit(w)
        thetas, self.objective, hats, _ = map(np.array, zip(*map(fit, w * ~member), strict=True))
        self.fitted, self.outputs = A @ theta, np.einsum("ip,ipc->ic", A, thetas[labels])
        self.residual, self.change, self.hat = self.outputs - y, theta - thetas, member @ hat
        self.distance = np.einsum("gpc,pq,gqc->gc", self.change, H, self.change)
        self.variances, self.squares = np.linalg.inv(H).diagonal(), (w @ self.residual**2).sum()
        if not grouped:
            self.slack, self.variance = 1 - hat, self.total / (n - hat.sum())
            self.variance_without = self.objective / (n - 1 - hats.sum(axis=1))[:, None]

    def check(self, route):
        changes = np.full(self.change.shape, np.nan)
        for which, change in route.changes():
            changes[which] = change
        direction = np.cos(np.arange(changes[0].size)).reshape(changes[0].shape)
        pairs = {
            "changes": (changes, self.change),
            "along": (route.along(direction), np.tensordot(self.change, direction)),
            "scatter": (route.scatter(), np.einsum("gpc,gqc->cpq", self.change, self.change)),
            "variances": (route.variances(), self.variances),
        }
        for name in vars(self).keys() - {"change", "variances", "squares"}:
            pairs[name] = getattr(route, name), getattr(self, name)
        for name, pair in pairs.items():
            assert relative(*pair) <= 100 * FLOOR, name
        assert not route.lost.any()


@each_kind
@each_grouping
@each_factor
@pytest.mark.parametrize("wide", [False, True])
def test_a_shortcut_is_right_and_sure(wide, orthogonal, grouped, intercept, weighted, small_blocks):
    case = ordinary(wide, intercept, weighted)
    truth = Truth(case, grouped)
    for form in (np.asarray, scipy.sparse.csr_array)[: 1 + weighted]:
        truth.check(route := route_of(case, grouped, orthogonal, form))
        assert not route.doubtful.any()


@each_kind
@each_grouping
@pytest.mark.parametrize("way", ["refined", "deleted", "deleted from wide rows"])
def test_a_slower_route_can_take_every_group(way, grouped, intercept, weighted, small_blocks):
    case = ordinary("wide" in way, intercept, weighted)
    case.X[0] *= 30  # this row nearly owns a direction, and its group one of them wholly
    case.X[:, 1] = LABELS[0] == LABELS
    route = route_of(case, grouped, False)
    groups = np.arange(len(route.groups))
    refits = dict(refined(route, groups)) if way == "refined" else None
    for group in groups.tolist():
        route.outputs[route.groups.ranks(group)] = route.objective[group] = np.nan
        route.take(group, route.deleted(group) if refits is None else refits[group])
    Truth(case, grouped).check(route)


def path_of(case, grouped, orthogonal, alphas):
    model = replace(case, alpha=alphas[0]).fit("qr" if orthogonal else "auto")
    groups = Groups.of(LABELS if grouped else None, model._rows)
    if case.X.shape[1] > len(case.X):
        return wide_squares(model._solution.problem, groups, alphas, orthogonal)
    return penalties.Tall(model._solution, model._rows, alphas).squares(groups)


@each_kind
@each_grouping
@each_factor
@pytest.mark.parametrize("wide", [False, True])
def test_one_decomposition_serves_a_path(wide, orthogonal, grouped, intercept, weighted):
    case = ordinary(wide, intercept, weighted)
    truth = [Truth(replace(case, alpha=alpha), grouped).squares for alpha in ALPHAS]
    np.testing.assert_allclose(path_of(case, grouped, orthogonal, ALPHAS), truth, FLOOR)


def threshold(monkeypatch, module, name, trusted):
    """To 3%, the logarithm of the smallest tolerance at which a route trusts itself."""
    low, high = -18.0, 0.0
    while high - low > 0.01:
        monkeypatch.setattr(
            f"leverage.analysis.held_out.{module}.{name}", 10 ** (low / 2 + high / 2)
        )
        low, high = (low, low / 2 + high / 2) if trusted() else (low / 2 + high / 2, high)
    return high


@each_factor
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("path", [False, True])
def test_an_estimated_error_has_no_units(path, wide, orthogonal, monkeypatch):
    """Powers of two change no rounding, so an estimate that moves has a term of wrong dimension."""
    base = ordinary(wide, False, True, spoil=1)

    def estimate(**units):
        case = rescaled(base, **units)
        if path:
            alphas = ALPHAS * case.alpha
            return threshold(
                monkeypatch,
                "penalties",
                "PROMISE",
                lambda: np.isfinite(path_of(case, True, orthogonal, alphas)).all(),
            )
        module = "dual" if wide else "primal"
        return threshold(
            monkeypatch,
            module,
            "TOLERANCE",
            lambda: not route_of(case, True, orthogonal).doubtful.any(),
        )

    plain = estimate()
    for size in (2.0**-16, 2.0**16):
        for units in ({"x": size}, {"y": size}, {"w": size}):
            assert estimate(**units) == pytest.approx(plain, abs=0.02), units


def test_a_second_copy_of_wide_rows_in_other_columns_blurs_no_eigenvalue_more():
    X, blurs = ordinary(True, False, False).X, []
    for copies in (1, 2):
        rows = np.kron(np.eye(copies), X)
        problem = lv.ridge(rows, rows[:, 0], intercept=False)._solution.problem
        modes = Modes.of_kernel(problem, ALPHAS)
        blurs.append((modes.left * modes.right)[::copies])
    np.testing.assert_allclose(*blurs, 100 * FLOOR)


@each_factor
@pytest.mark.parametrize("row", [3, -1])
@pytest.mark.parametrize("size", [0.0, 1e-145, -1e-145])
def test_dependent_wide_rows_without_a_penalty_have_no_inverse(size, row, orthogonal):
    case = replace(ordinary(True, False, False), alpha=0.0)
    case.X[row] *= size
    with pytest.raises(np.linalg.LinAlgError):
        RowInverse.of(case.fit()._solution.problem, orthogonal)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("slack", [newton.SLACK, 0.999])
@each_grouping
def test_a_newton_step_does_not_depend_on_its_factor_or_blocks(
    classes, slack, grouped, request, monkeypatch
):
    rng = np.random.default_rng(0)
    X, y = blobs(rng, 3 * len(LABELS), 3, classes)
    model, labels = (
        lv.logistic(X, y, sample_weight=rng.uniform(0.5, 2, len(y))),
        np.repeat(LABELS, 3) if grouped else None,
    )
    truth = lv.leave_out(model, labels)
    assert_same(truth, truth)  # its parts are computed now
    factor = newton._factor

    def chosen(at):
        with monkeypatch.context() as patch:
            patch.setattr(newton, "SLACK", slack)
            return factor(at)

    monkeypatch.setattr(newton, "_factor", chosen)
    monkeypatch.setattr(Logistic, "_inverse", lambda _: None)
    request.getfixturevalue("small_blocks")
    assert_same(lv.leave_out(model, labels), truth)


@each_factor
@each_grouping
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("cause", ["huge row", "huge target", "near twins"])
def test_a_shortcut_knows_when_it_has_lost_digits(cause, wide, grouped, orthogonal, monkeypatch):
    """It never trusts a result whose true error is 30 times its tolerance."""
    case, row = replace(ordinary(wide, False, True), alpha=1e-9), np.argmin(LABELS)
    if cause == "huge row":
        case.X[row] *= 1e4
    elif cause == "huge target":
        case.y[row] = 1e9
    else:
        twins = case.X if wide else case.X.T
        twins[1] = twins[0] + 1e-3 * twins[1]
    labels, outputs = LABELS if grouped else np.arange(len(LABELS)), np.zeros(case.y.shape)
    for rows in labels == np.unique(labels)[:, None]:
        outputs[rows] = case.exact(~rows).residual(case.X[rows], outputs[rows])
    route = route_of(case, grouped, orthogonal)
    errors = (np.sqrt(route._summed(*[route.outputs - outputs] * 2)) / route._size()).max(axis=1)
    for module in ("primal", "dual"):
        monkeypatch.setattr(
            f"leverage.analysis.held_out.{module}.TOLERANCE", errors.max() / THRESHOLD
        )
    assert route_of(case, grouped, orthogonal).doubtful[errors.argmax()]

    def path(promise):
        monkeypatch.setattr(penalties, "PROMISE", promise)
        return path_of(case, grouped, orthogonal, np.array([case.alpha, 1.0]))[0]

    error = relative(path(1.0), case.weights @ np.square(outputs - case.y).sum(axis=1))
    assert error <= FLOOR or np.isnan(path(error / THRESHOLD))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("size", [1e1, 1e2, 1e3, 1e4])
def test_a_shortcut_trusts_no_objective_that_has_cancelled(size, wide):
    """One target holds nearly all of the objective, and a row's statistics divide by the rest."""
    case = replace(ordinary(wide, False, False), alpha=30.0)
    case.y[0] = size
    route, truth = route_of(case, False, False), Truth(case, False)
    assert route.doubtful[0] or relative(route.objective[0], truth.objective[0]) <= TOLERANCE


@each_factor
@pytest.mark.parametrize("weight", [1e2, 1e4, 1e6, 1e8])
def test_a_shortcut_trusts_no_slack_that_has_cancelled(weight, orthogonal):
    """A heavy row on a fit near 0 has sure outputs, but its statistics divide by 1 − h."""
    case = replace(ordinary(False, False, True), alpha=1e-3)
    case.y[0] = 0.0
    case.y[1:] -= case.X[1:] @ case.fit().forget([0]).coef.T
    case.weights[0], row = weight, case.X[:1]
    route = route_of(case, False, orthogonal)
    slack = 1 / (1 + weight * case.exact(slice(1, None)).leverage(row, row)[0, 0])
    trusted = route.blurred[0] or not route.doubtful[0]
    assert not trusted or relative(route.slack[0], slack) <= TOLERANCE


@pytest.mark.parametrize("size", [30, 100, 300, 1000])
def test_a_wide_path_with_one_large_row_meets_the_standard(size):
    case = ordinary(True, False, True)
    case.X[np.argmin(LABELS)] *= size
    check_path(case, [1.0, 10.0], None)


@each_grouping
@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_a_row_holds_a_direction_only_if_it_has_weight(weight, grouped):
    case, row = replace(ordinary(False, True, True), alpha=0.0), int(np.argmax(LABELS == 5))
    case.X[:, 1], case.weights[row] = np.arange(len(LABELS)) == row, weight
    with np.errstate(all="ignore"):  # as in `exact_route`
        route, group = route_of(case, grouped, True), 5 if grouped else row
        refits = route.deleted(group), dict(refined(route, np.array([group])))[group]
    assert [refit.lost for refit in refits] == [bool(weight)] * 2


def test_a_small_hat_value_of_a_wide_row_keeps_its_digits():
    case = ordinary(True, False, False)
    case.X[4] *= 1e-6
    truth = case.original.leverage(case.X, case.X).diagonal()
    np.testing.assert_allclose(lv.leave_out(case.fit()).hat, truth, 100 * FLOOR)


def test_a_refit_that_fails_for_another_reason_than_a_lost_class_raises(monkeypatch):
    def refused(*_):
        raise ValueError("a changed row")

    model = lv.logistic(*blobs(np.random.default_rng(0), 12, 2, 2))
    monkeypatch.setattr(Logistic, "_retrained", refused)
    with pytest.raises(ValueError, match="a changed row"):
        lv.leave_out(model, exact=True).outputs  # noqa: B018
