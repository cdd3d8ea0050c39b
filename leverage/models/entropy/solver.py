"""Minimise a logistic objective by quasi-Newton steps, steered by a factor of the Hessian.

A new factor is built once the passes since the last have cost as much as it would. So a small
problem takes Newton steps, a large one starts on the diagonal, and a deletion seldom builds any.
Where the Hessian is too large to factor, conjugate gradients give Newton's steps.
"""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from leverage.data.ids import shown
from leverage.errors import PrecisionError
from leverage.linalg.arrays import EPS, Array
from leverage.linalg.problem import Frame
from leverage.linalg.secant import Secants, flatten
from leverage.models.entropy import inverse as inverses
from leverage.models.entropy.hessian import Hessian
from leverage.models.entropy.inverse import ROUGHLY, Inverse
from leverage.models.entropy.objective import Objective, Point, Screen, centred, squared

PROMISE = 1e-8
"""The largest error of a result; see `Search.error`."""
TOLERANCE = PROMISE / 2
STEPS = 1000
COARSE, FINE = 8.0, 128.0
"""Terms a parameter in the first factor of a fit, and in the one that it keeps."""
CHEAP = 4
"""The passes that a factor may cost and still be built without hesitation."""
MILD = 1e6
"""The largest curvature over alpha at which conjugate gradients may stand in for a factor."""
LASTING = 30
"""The passes for which conjugate gradients keep a diagonal that has gone stale."""
NEAR = 1.1
"""The factor by which a step may change a probability and still see a constant curvature."""


@dataclass(frozen=True, eq=False)
class Minimum:
    """Where a search ended.

    Attributes:
        distance: An estimate of the distance of θ from the minimiser.
        rounding: The most that rounding should have hidden of the gradient's norm.
    """

    frame: Frame
    point: Point
    inverse: Inverse
    distance: float
    rounding: float
    screen: Screen | None


def _norm(a: Array) -> float:
    return sqrt(np.vdot(a, a))


class Search:
    """One minimisation.

    Attributes:
        informed: Whether steps come from more than the Hessian's diagonal.
        moved: The largest factor by which the last step changed a probability.
        plain: Whether that step came from the present factor alone.
        strayed: The product of those factors over the steps that `secants` remembers.
        age: Passes since the last factor; `spent` is the whole cost so far, in passes.
        share: The relative residual of the last step from conjugate gradients.
        stale: The product of those factors since their diagonal was read, in pass number `read`.
    """

    inverse: Inverse
    share, stale, read = ROUGHLY, 1.0, 0

    def __init__(self, objective: Objective, start: Point, inverse: Inverse | None) -> None:
        self.objective, self.here = objective, start
        self.dense, self.informed = inverses.factorable(objective), inverse is not None
        self.times = COARSE if inverse is None else FINE
        self.moved, self.strayed, self.age, self.spent = np.inf, 1.0, 0, 0.0
        self.best, self.stalls, self.plain = np.inf, 0, False
        if inverse is None and self.dense and self.price() < CHEAP:
            self.rebuild()
        else:
            self.inverse = inverse or Inverse.of_diagonal(objective, Hessian.at(objective, start))
            self.secants = Secants(self.inverse.solve, start.theta.size, rescale=inverse is None)

    def price(self) -> float:
        """What a new factor costs, in passes."""
        if not self.dense:
            return 0.0
        cost = min(inverses.factor_costs(self.objective, self.times))
        return cost / inverses.pass_cost(self.objective)

    def rebuild(self) -> None:
        objective, self.spent = self.objective, self.spent + self.price()
        if self.dense:
            for name in ("inverse", "secants"):  # so that two large factors are not held at once
                vars(self).pop(name, None)
            self.inverse = Inverse.factored(objective, Hessian.at(objective, self.here), self.times)
        elif self.stale < 2 or (self.moved >= NEAR and objective.passes < self.read + LASTING):
            hessian = Hessian.at(objective, self.here, self.inverse.hessian.order)
            self.inverse = replace(self.inverse, hessian=hessian)
        else:
            self.inverse = Inverse.of_diagonal(objective, Hessian.at(objective, self.here))
            self.stale, self.read = 1.0, objective.passes
        solve = self.iterated if self.inverse.rough else self.inverse.solve
        self.secants = Secants(solve, self.here.theta.size)
        self.times = min(4 * self.times, 1e30)
        self.age, self.strayed, self.informed, self.plain = 0, 1.0, True, False

    def needed(self, gradient: Array) -> float:
        """The relative residual at which conjugate gradients leave a negligible error."""
        return self.inverse.share(gradient, self.objective.alpha * TOLERANCE / 10)

    def iterated(self, gradient: Array) -> Array:
        """A Newton step, no finer than the curvature is constant. Each restart costs passes."""
        self.share = max(self.needed(gradient), min(max(self.moved - 1, 1e-4), ROUGHLY))
        return self.inverse.iterated(self.objective, gradient, self.share)

    def run(self, keep: bool) -> Minimum:
        """With `keep`, end on a fine, fresh factor, if that costs no more than the search has."""
        for _ in range(STEPS):
            near = self.moved < NEAR
            if near and self.strayed > 100 and self.informed:
                self.secants.order.clear()  # they saw another curvature
                self.strayed = 1.0
            step = self.secants.step(self.here.gradient)
            error = self.error(step) if near else np.inf
            progress = error < 0.7 * self.best or not near
            self.best, self.stalls = (error, 0) if progress else (self.best, self.stalls + 1)
            stalled = self.stalls >= (4 if self.price() < CHEAP else 12)
            if error <= TOLERANCE or stalled:
                if isinstance(verdict := self.judge(step, stalled), Minimum):
                    return verdict
                if verdict is None:
                    continue
                step = verdict
            elif keep and error < 1e-3 and self.dense and self.price() >= CHEAP:
                keep, self.times = False, max(self.times, FINE)
                if self.price() < 2 * self.spent and not self.fresh():
                    self.rebuild()
                    continue
            self.advance(step)
            if self.age >= self.price() and (self.moved > 1.01 or self.age >= 3 or not self.dense):
                self.rebuild()
        raise self.failure(f"it did not settle in {STEPS} steps")

    def fresh(self) -> bool:
        """Whether the factor has all terms, at nearly the present curvature."""
        inverse = self.inverse
        whole = inverse.hessian.scores is None and not inverse.rough
        return whole and inverse.doubt(self.objective, self.here.probabilities) < NEAR

    def error(self, step: Array) -> float:
        """The norm of a step in the caller's coordinates, or relative to the coefficients if they
        are smaller than 1. An entry past 10,000 counts in proportion to itself."""
        frame = self.objective.frame
        theta, step = frame.unshifted(self.here.theta), frame.unshifted(step)
        relative = _norm(step[frame.lead :]) / (_norm(theta[frame.lead :]) + 1e-300)
        return max(_norm(step / np.maximum(1e-4 * np.abs(theta), 1.0)), relative)

    def judge(self, step: Array, stalled: bool) -> Minimum | Array | None:
        """When steps are small or stop shrinking: the result, or a step that is still needed, or
        None after sharpening the factor, the gradient or the evidence."""
        objective, here = self.objective, self.here
        doubt = self.inverse.doubt(objective, here.probabilities)
        loose = doubt > 2 or self.inverse.hessian.scores is not None
        if not self.informed and self.price() > max(2 * self.spent, 10 * CHEAP):
            # The search came this far without a factor. Unless alpha is tiny, it can end so.
            self.dense &= bool(self.inverse.diagonal.max() > MILD * objective.alpha)
        if not self.informed or doubt > 100 or (stalled and loose):
            self.rebuild()
            self.best, self.stalls = np.inf, 0
            return None
        inverse = self.inverse
        if inverse.rough and (self.secants.order or self.needed(here.gradient) < self.share):
            newton = -inverse.iterated(objective, here.gradient, self.needed(here.gradient))
        else:
            newton = -inverse.solve(here.gradient) if self.secants.order else step
        if not stalled and doubt * self.error(newton) > TOLERANCE:
            return step if 10 * self.error(step) > self.error(newton) else newton
        # While one huge row holds most of the curvature, steps are tiny but move its logit by 1.
        # Only a row with less curvature than the decrement can do so, and a plain step shows it.
        decrement = inverse.decrement(here.gradient)
        least = (objective.weights * here.probabilities)[objective.counted].min()
        if least < 10 * doubt * decrement and not (self.plain and doubt * (self.moved - 1) < 0.5):
            self.advance(newton, plain=True)
            return None
        noise, rounding = inverse.noise(objective, here)
        if not objective.precise and (stalled or self.error(noise) > TOLERANCE):
            objective.precise = True
            self.here = objective.at(here.theta)
            self.secants.order.clear()
            self.best, self.stalls = np.inf, 0
            return None
        frame = objective.frame
        theta = frame.unshifted(here.theta)
        distance = _norm(frame.unshifted(newton)) + _norm(frame.unshifted(noise))
        if not distance <= 2 * PROMISE * max(_norm(theta), 1.0):
            raise self.failure(f"rounding leaves an error of about {distance:.0e}")
        if not decrement <= 1e-4 * inverse.hessian.variances.sum():
            raise self.failure("a change in their last digit moves the logits too far")
        distance += EPS * (1 + _norm(theta))
        if inverse.rough:  # what conjugate gradients may have left
            distance += min(TOLERANCE / 10, _norm(here.gradient) / objective.alpha)
        return Minimum(frame, here, inverse, distance, rounding, inverse.screen(objective))

    def advance(self, step: Array, plain: bool = False) -> None:
        """Take the step, or a multiple that the logits along it show to be better."""
        objective, here = self.objective, self.here
        ahead = objective.at(centred(here.theta + step))
        if not np.isfinite(ahead.gradient.sum() + ahead.logits.sum()):
            raise self.failure("a step left the range of float64")
        self.moved = self._moved(ahead)
        if (length := self._length(step, ahead)) != 1:
            ahead = objective.at(centred(here.theta + length * step))
            self.moved, self.age = max(self.moved, self._moved(ahead)), self.age + 1
            if (np.abs(length * step) <= EPS * np.abs(here.theta)).all():
                self.moved = 1.0  # no step is possible, which counts as a stall
        if self.dense:  # otherwise the next step is Newton's
            self.secants.learn(centred(ahead.theta - here.theta), ahead.gradient - here.gradient)
        self.here, self.age, self.spent = ahead, self.age + 1, self.spent + 1
        self.strayed, self.stale = self.strayed * self.moved, self.stale * self.moved
        self.plain = plain

    def _moved(self, ahead: Point) -> float:
        ratios = (self.here.probabilities / ahead.probabilities)[self.objective.counted]
        return float(max(ratios.max(), 1 / ratios.min()))

    def _length(self, step: Array, ahead: Point) -> float:
        objective, here = self.objective, self.here
        start, end = -float(np.vdot(here.gradient, step)), np.vdot(ahead.gradient, step)
        flat = -start * (0.25 if self.informed else 0.9) <= end <= 0
        if start <= 0:  # only rounding can point a step uphill
            return float(self.moved < NEAR)
        if flat or (self.moved < NEAR and abs(end) <= 0.9 * start):
            return 1.0
        # Past the minimum a small slope proves nothing, as the loss of a lost row rises linearly.
        if end > 0 and objective.value(*ahead.place) < objective.value(*here.place) - start / 4:
            return 1.0
        change, first = ahead.logits - here.logits, objective.residual(here.logits)
        if (np.abs(change) <= 1e-12 * (1 + np.abs(here.logits))).all():
            return 1.0  # the logits moved by little more than their rounding
        bend = np.vdot(objective.penalty * step, step)

        def slope(t: float) -> float:
            grown = objective.residual(here.logits + t * change) - first
            return float(np.vdot(grown, change) + t * bend - start)

        return flatten(slope, start / 8)

    def failure(self, cause: str) -> PrecisionError:
        objective = self.objective
        squares = [squared(x) @ np.ones(x.shape[1]) for _, x in objective.blocks()]
        sizes = np.sqrt(np.concatenate(squares)) * (objective.weights[:, 0] > 0)
        remedy = "Raise alpha, scale the features alike, or drop redundant features."
        if sizes.max() > 1e6 * np.median(sizes[objective.counted]):
            row = shown(objective.rows.ids[sizes.argmax()])
            remedy = f"Row {row} of X has a norm of {sizes.max():.0e}: drop or correct it."
        return PrecisionError(
            f"At alpha={objective.alpha:g}, float64 cannot give the logistic coefficients to "
            f"{PROMISE:g}: {cause}. {remedy}"
        )


def minimise(objective: Objective, start: Array | Point, inverse: Inverse | None = None) -> Minimum:
    """The minimum from these parameters, or from a point whose factor is known."""
    with np.errstate(all="ignore"):
        point = start if isinstance(start, Point) else objective.at(start)
        search = Search(objective, point, inverse)
        try:
            return search.run(keep=inverse is None)
        except np.linalg.LinAlgError as error:
            raise search.failure(f"the curvature is too ill-conditioned ({error})") from error
        finally:
            vars(search).clear()  # its secants refer back to it, and would keep the rows alive
