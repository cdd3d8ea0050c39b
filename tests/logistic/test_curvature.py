"""The Hessians that steer a search. A wrong one still ends at the minimum, but misjudges it."""

import itertools

import numpy as np
import pytest
import scipy.sparse

import leverage as lv
from leverage.linalg.krylov import TOLERANCE
from leverage.linalg.problem import Frame
from leverage.models.entropy import solver
from leverage.models.entropy.hessian import Hessian
from leverage.models.entropy.inverse import Inverse, Whole
from leverage.models.entropy.objective import Objective, centred
from tests.logistic.oracles import (
    assert_refit,
    design,
    expansion,
    minimiser,
    newton_step,
    parameters,
)
from tests.logistic.problems import blobs, drawn, ordinary
from tests.ridge.oracles import FLOOR, relative


class Place:
    """A point away from the minimum, with the plain gradient and Hessian there."""

    def __init__(self, classes, intercept, form=np.asarray, n=40):
        rng = np.random.default_rng(0)
        (X, self.y), self.w = blobs(rng, n, 3, classes, 0.3), rng.uniform(0.3, 3, n)
        self.model = lv.logistic(form(X), self.y, 0.7, intercept=intercept, sample_weight=self.w)
        self.objective, self.A = self.model._objective(self.model._rows), design(X, intercept)
        self.theta = centred(rng.normal(size=self.model._theta.shape)) / 2
        self.point = self.objective.at(self.theta)
        self.hessian = Hessian.at(self.objective, self.point)
        self.gradient, self.whole = self.expansion(self.w)
        self.H = self.reduced(self.whole)

    def expansion(self, w):
        return expansion(self.A, self.y, w, self.theta, 0.7, self.objective.free)

    def reduced(self, whole):
        """Over differences from the reference class, each taken with a sum of zero."""
        (p, c), order = self.theta.shape, self.hessian.order
        spread = np.eye(1) if c == 1 else (np.eye(c) - 1 / c)[:, order[:-1]]
        basis = np.einsum("jl,ck->jckl", np.eye(p), spread).reshape(p * c, -1)
        return basis.T @ whole @ basis


@pytest.fixture(
    params=itertools.product([2, 4], [True, False, "penalised"], [np.array, scipy.sparse.csr_array])
)
def place(request, small_blocks):
    return Place(*request.param)


def test_every_form_of_the_gradient_and_the_hessian(place):
    objective, hessian, H = place.objective, place.hessian, place.H
    upper = hessian.triangle(objective)
    assert relative(upper.T @ upper, H) <= FLOOR
    assert relative(np.triu(hessian.matrix(objective)), np.triu(H)) <= FLOOR
    assert relative([hessian.times(objective, unit) for unit in np.eye(len(H))], H) <= FLOOR
    penalty = np.outer(hessian.coupling.diagonal(), objective.penalty)
    assert relative(hessian.moments(objective)[1][:-1] + penalty, H.diagonal()) <= FLOOR
    along = [objective.value(*objective.at(t * place.theta).place) for t in (1 - 1e-5, 1 + 1e-5)]
    assert relative(np.diff(along) / 2e-5, place.gradient @ place.theta.ravel()) <= 1e-7
    for objective.precise in (False, True):
        assert relative(objective.at(place.theta).gradient, place.gradient) <= FLOOR


def test_every_inverse_gives_the_newton_step(place):
    objective, hessian, gradient = place.objective, place.hessian, place.point.gradient
    step = np.linalg.solve(place.whole, place.gradient)
    for limit in (1e11, 0):  # by Cholesky, and by QR
        inverse = Inverse.factored(objective, hessian, None, limit)
        assert relative(inverse.solve(gradient), step) <= FLOOR
        assert relative(inverse.decrement(gradient), step @ place.gradient) <= FLOOR
        assert inverse.doubt(objective, place.point.probabilities / 3) == pytest.approx(3)
    rough = Inverse.of_diagonal(objective, hessian)
    assert rough.rough and not inverse.rough  # noqa: PT018
    for goal in (1e-3, 1e-9):
        found = rough.iterated(objective, gradient, rough.share(gradient, goal))
        assert (
            np.linalg.norm(
                hessian.reduced(
                    (place.whole @ found.ravel() - place.gradient).reshape(*found.shape, 1)
                )
            )
            <= goal
        )
    W = rough.factor.whiten(np.eye(len(place.H)))
    assert relative(rough.factor.unwhiten(np.eye(W.shape[1])), W) <= FLOOR
    whole = Whole(inverse, objective.frame, place.model._common)
    assert relative(whole.solve(place.gradient[:, None]), step) <= TOLERANCE


def test_a_factor_less_some_rows_is_that_of_the_others(place):
    inverse, rows, w = (
        Inverse.factored(place.objective, place.hessian, None),
        place.model._rows,
        place.w.copy(),
    )
    for ids in ([3], [1, 30]):
        gone, rows, ranks = rows.divide(ids)
        lost = Objective(
            gone, 0.7, place.objective.frame, place.objective.free, place.objective.width
        )
        assert inverse.without(lost, ranks, 0.0) is None
        inverse, w[ids] = inverse.without(lost, ranks, np.inf), 0.0
        H = place.reduced(place.expansion(w)[1])
        assert relative(inverse.factor.solve(H), np.eye(len(H))) <= FLOOR


@pytest.mark.parametrize("classes", [2, 4])
def test_a_sample_of_terms_is_small_and_close_to_the_whole(classes):
    place = Place(classes, True, n=6000)
    objective, hessian, times = place.objective, place.hessian, 128
    sample = hessian.sampled(objective, hessian.moments(objective)[1], times)
    count = sum(len(terms.row) for terms in sample.terms())
    assert count == pytest.approx(times * classes * objective.size, rel=0.15)
    values = scipy.linalg.eigvalsh(sample.matrix(objective), place.H, lower=False)
    assert np.abs(values - 1).max() <= 3 / times**0.5
    some = np.arange(5, 6000, 7)
    for part, terms in zip(sample.terms(some), sample.terms(), strict=True):
        np.testing.assert_array_equal(part, terms.only(np.isin(terms.row, some)))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("intercept", [True, "penalised"])
def test_the_reported_figures_are_sharp_where_a_search_stops_early(
    classes, intercept, route, monkeypatch
):
    monkeypatch.setattr(solver, "PROMISE", 1.0)
    monkeypatch.setattr(solver, "TOLERANCE", 1e-2)
    case = drawn(ordinary, classes, 0, n=24)
    X = case.X + 50 * (intercept is True)
    model = lv.logistic(X, case.y, 0.3, intercept=intercept)
    theta = parameters(model)
    gradient = expansion(design(X, True), case.y, np.ones(24), theta, 0.3, intercept is True)[0]
    assert model.gradient == pytest.approx(np.linalg.norm(gradient), 1e-3)
    distance = np.linalg.norm(theta - minimiser(X, case.y, theta, 0.3, intercept))
    assert 1 / 2 <= model.distance_estimate / distance <= (2 if route != "iterated" else np.inf)
    assert intercept is True or model.distance_bound == pytest.approx(model.gradient / 0.3, 1e-3)
    assert model.exact


@pytest.mark.parametrize("classes", [2, 3])
def test_small_blocks_change_nothing(classes, route, small_blocks):
    case = drawn(ordinary, classes, 0)
    model = lv.logistic(case.X, case.y, intercept="penalised").forget(case.gone[:2])
    model = model.forget(case.gone[2:])
    assert_refit(model, case.X[case.kept], case.y[case.kept], intercept="penalised")
    assert ("a bound" in repr(model)) == (model.distance_bound <= 1e-8)


def test_a_search_that_does_not_settle_raises(monkeypatch):
    monkeypatch.setattr(solver, "STEPS", 1)
    with pytest.raises(lv.PrecisionError, match=r"did not settle.*Raise alpha"):
        lv.logistic(*blobs(np.random.default_rng(0), 20, 2, 2))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("precise", [False, True])
def test_the_measures_of_rounding_have_the_right_units(classes, precise, small_blocks):
    """Scaling X by x and the weights by w, with alpha to match, changes no logit."""
    X, y = blobs(np.random.default_rng(0), 60, 3, classes)
    theta = centred(np.cos(np.arange(3.0 * (classes if classes > 2 else 1))).reshape(3, -1))

    def figures(x, w):
        model = lv.logistic(x * X, y, w * x * x, intercept=False, sample_weight=np.full(60, w))
        objective = model._objective(model._rows)
        objective.precise = precise
        point = objective.at(theta / x)
        inverse = Inverse.factored(objective, Hessian.at(objective, point), None)
        (step, limit), screen = inverse.noise(objective, point), inverse.screen(objective)
        found = [*(x * step.ravel()), limit / (w * x), inverse.share(point.gradient, 1e-6 * w * x)]
        assert (screen is None) == precise
        return found if precise else [*found, *screen.products]

    plain = figures(1.0, 1.0)
    for x, w in ((2.0**-12, 1.0), (2.0**12, 1.0), (1.0, 2.0**-12), (1.0, 2.0**12)):
        assert figures(x, w) == pytest.approx(plain, 1e-6, 0)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_failure_blames_a_huge_row_only_if_it_has_weight(weight, monkeypatch):
    monkeypatch.setattr(solver, "STEPS", 0)
    X, y = blobs(np.random.default_rng(0), 20, 2, 2)
    X[7] = 3e8, -4e8
    with pytest.raises(lv.PrecisionError, match=r"Row 7 .* 5e\+08" if weight else "Raise alpha"):
        lv.logistic(X, y, sample_weight=np.where(np.arange(20) == 7, weight, 1.0))


@pytest.mark.parametrize("sign", [1, -1])
def test_only_a_feature_far_from_zero_is_shifted(sign):
    X, y = blobs(np.random.default_rng(0), 1000, 3, 2)
    X = sign * (X + np.array([0.0, 8.0, 1e3]))
    frame = lv.logistic(X, y)._minimum.frame
    assert frame.x_shift.tolist() == [0, 0, pytest.approx(np.median(X[:, 2]), abs=X[:, 2].std())]
    assert lv.logistic(X[:, :2], y)._minimum.frame.x_shift is None


@pytest.mark.parametrize("goal", [1e-2, 1e-5, 1e-8])
def test_a_rough_solve_meets_its_goal_whatever_the_units(goal):
    rng = np.random.default_rng(0)
    X, y = blobs(rng, 60, 40, 3, 0.3)
    model = lv.logistic(X * np.logspace(-2, 3, 40), y, 1e-4)
    objective, hessian = model._hessian()
    rough, gradient = Inverse.of_diagonal(objective, hessian), centred(rng.normal(size=(41, 3)))
    step = rough.iterated(objective, gradient, rough.share(gradient, goal))
    differences = (step[:, hessian.order[:-1]] - step[:, hessian.order[-1:]]).T.ravel()
    left = hessian.times(objective, differences) - hessian.reduced(gradient[..., None])[:, 0]
    assert np.linalg.norm(left) <= goal


def test_the_diagonal_is_exact_for_one_feature_and_its_intercept():
    X, y = blobs(np.random.default_rng(0), 60, 1, 2)
    objective, hessian = lv.logistic(X + 5, y)._hessian()
    factor, H = Inverse.of_diagonal(objective, hessian).factor, hessian.matrix(objective)
    assert relative(np.linalg.eigvals(factor.solve(H)).real.max(), 1.0) <= FLOOR
    assert relative(np.linalg.det(factor.solve(H)), 1 / 4) <= FLOOR  # a feature's unit is doubled


@pytest.mark.parametrize("classes", [2, 3])
def test_a_rough_search_ends_on_a_full_solve_and_a_fresh_diagonal(classes):
    X, y = blobs(np.random.default_rng(0), 30, 200, classes, 0.3)
    model = lv.logistic(X + 1, y, 0.01)
    objective, hessian = model._hessian()
    fresh = Inverse.of_diagonal(objective, hessian).diagonal
    assert (
        np.abs(np.log2(np.sort(model._minimum.inverse.diagonal, 0) / np.sort(fresh, 0))).max() <= 2
    )
    distance = np.linalg.norm(newton_step(X + 1, y, parameters(model), 0.01))
    assert distance <= model.distance_estimate <= distance + 2 * solver.TOLERANCE / 10


@pytest.mark.parametrize(
    ("theta", "step", "error"),
    [((0, 3), (3, 4), 5), ((9, 1e-3), (0, 1e-6), 1e-3), ((1e6, 1), (1, 0), 1e-2)],
    ids=["absolute", "small coefficients", "a huge entry"],
)
def test_how_the_error_of_a_step_is_measured(theta, step, error):
    model = lv.logistic([[-1.0], [1.0]], [0, 1])
    objective = model._objective(model._rows)
    objective.frame = Frame(1)
    search = solver.Search(
        objective, objective.at(np.array([theta], float).T), model._minimum.inverse
    )
    assert search.error(np.array([step], float).T) == pytest.approx(error)


@pytest.mark.parametrize("intercept", [False, "penalised"])
@pytest.mark.parametrize("d", [1, 5])
def test_without_a_free_intercept_the_rough_factor_holds_the_mean_row(d, intercept):
    """Opposite rows about their mean, each along one axis, leave it nothing to miss."""
    X = 30 + np.kron(np.eye(d), [[1.0], [-1.0]]).repeat(2, axis=0)
    objective, hessian = lv.logistic(X, np.arange(4 * d) % 2, intercept=intercept)._hessian()
    H, rough = hessian.matrix(objective), Inverse.of_diagonal(objective, hessian).factor
    values = np.linalg.eigvalsh(rough.whiten(rough.whiten(np.triu(H) + np.triu(H, 1).T).T))
    assert 1 / 6 <= values[0] <= values[-1] <= 1 + FLOOR  # a unit is at most √6 too large


@pytest.mark.parametrize("intercept", [True, False, "penalised"])
def test_the_stability_limit_of_wide_x_far_from_zero(intercept):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 700)) + 1e4 * (rng.random(700) < 0.2)
    split = lv.split(lv.logistic(X, np.arange(30) % 3, intercept=intercept), [20, 22])
    blocks = [np.diag(p) - np.outer(p, p) for p in split.retrained.probabilities(X[[20, 22]])]
    bent = split.K_ff.reshape(6, 6) @ scipy.linalg.block_diag(*blocks) / split.n
    assert split.rho_max * np.linalg.eigvals(bent).real.max() == pytest.approx(1, abs=1e-3)
