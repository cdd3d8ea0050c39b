"""What the two exact routes for ridge share: sums of squares, and real deletions."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from leverage.analysis.held_out.base import Refit, Route
from leverage.analysis.ridge import Exact
from leverage.data.groups import Groups
from leverage.linalg.arrays import EPS, Array, norms
from leverage.linalg.solution import Solution
from leverage.models.ridge import Ridge


class Targets:
    """The size of the targets that remain without each group, against which errors are judged.

    Attributes:
        raw: (G, c), their weighted RMS.
        typical: (G, c), the same around `shift` if that is smaller.
        weight: (G, 1), their total weight.
    """

    def __init__(self, groups: Groups, y: Array, weights: Array, shift: Array | float) -> None:
        self.weight = groups.others(groups.weights)[:, None]
        self.raw, centred = (
            np.sqrt(groups.others(groups.sums(weights[:, None] * part**2)) / self.weight)
            for part in (y, y - shift)
        )
        self.typical = np.minimum(self.raw, centred)


class ExactRoute(Route):
    """A route for ridge. With Q = Σ w e² + alpha‖coef‖² at the minimum:

    Attributes:
        fitted: (n, c), the full model's outputs.
        residual: (n, c), held-out output minus target.
        slack: (G,), 1 − h for single rows.
        total: (c,), Q of the full model.
        objective: (G, c), Q of the model without each group.
    """

    model: Ridge
    fitted: Array
    residual: Array
    slack: Array
    total: Array
    objective: Array

    def __init__(self, model: Ridge, groups: Groups, solution: Solution) -> None:
        super().__init__(model, groups)
        self.solution, self.problem = solution, solution.problem
        self.frame = solution.problem.frame
        self.rest = Targets(groups, self.targets, self.weights, self.frame.y_shift)
        self._known_spent = np.full(len(groups), np.nan)

    @abstractmethod
    def _spent(self) -> Array:
        """The residual degrees of freedom that go with each row, under a penalty."""

    @abstractmethod
    def response(self, direction: Array) -> Array:
        """(n, c), √w aH⁻¹ direction for each design row a."""

    @abstractmethod
    def leverages(self, ranks: Array) -> Array:
        """(k, n), these rows of the hat matrix, apart from their diagonal entries."""

    def _along(self, direction: Array) -> Array:
        force = -np.sqrt(self.weights)[:, None] * self.residual
        return self.groups.sums(np.einsum("ic,ic->i", self.response(direction), force))

    def _in_frame(self, direction: Array) -> Array:
        """The weights on θ in the frame that these weights are on θ as the caller has it."""
        if self.frame.x_shift is None:
            return direction
        return np.asarray(direction - np.outer(np.append(0.0, self.frame.x_shift), direction[0]))

    def _summed(self, a: Array, b: Array) -> Array:
        """Σ w a b over each group."""
        return self.groups.sums(self.weights[:, None] * a * b)

    def _size(self) -> Array:
        """(G, c), the weighted norm that an error in a group's outputs is relative to."""
        centred = self.outputs - self.frame.y_shift
        own = np.minimum(self._summed(centred, centred), self._summed(self.outputs, self.outputs))
        return np.asarray(np.sqrt(own + self.groups.weights[:, None] * self.rest.typical**2))

    def deleted(self, group: int) -> Refit:
        """By a real deletion, whose leverage is checked as that of a split is."""
        model, ranks = self.model, self.groups.ranks(group)
        parts = self.rows.divide(self.groups.mask(group, self.rows))
        slack = spent = hat = np.nan
        if self.groups.given:
            solution = model._without(*parts, "auto")
            frame, lost, outputs = solution.problem.frame, False, []
            for block in parts[0].blocks(solution.problem.size + 64):
                design = frame.design(block.x)
                outputs.append(design @ solution.theta + frame.y_shift)
                design = design if block.w is None else design[block.w > 0]
                if not model.alpha and solution.space and len(design):
                    lost |= solution.space.excludes(design)
        else:
            split = Exact(model, *parts, "auto")
            solution, weight = split.solution, self.weights[ranks[0]]
            outputs = [split.design @ solution.theta + split.frame.y_shift]
            lost = bool(weight and split.unbounded)
            outside = weight * np.square(split.white).sum()
            slack, hat = (0.0, 1.0) if lost else (1 / (1 + outside), outside / (1 + outside))
            moved = solution.problem.outputs(split.factor.unwhiten(split.white[0].T))[:, 0]
            spent = slack * (1 + weight * np.delete(self.weights, ranks) @ moved**2)
        objective = solution.problem.descent(solution.theta)[1] ** 2
        objective += model.alpha * norms(solution.theta[model._lead :]) ** 2
        change = model._theta - model._holding(solution)._theta
        return Refit(change, np.concatenate(outputs), objective, lost, slack, spent, hat)

    def take(self, group: int, refit: Refit) -> None:
        """Put a slower route's answer in place of the shortcut's."""
        ranks = self.groups.ranks(group)
        self.known[group], self.outputs[ranks] = refit.change, refit.outputs
        self.residual[ranks] = refit.outputs - self.targets[ranks]
        moved = refit.outputs - self.fitted[ranks]
        self.distance[group] = np.maximum(self.weights[ranks] @ (self.residual[ranks] * moved), 0)
        self.objective[group] = refit.objective
        self.lost[group] |= refit.lost
        if not np.isnan(refit.slack):
            self.slack[group], self._known_spent[group] = refit.slack, refit.spent
            if refit.slack < 0.5:
                self.hat[group] = 1 - refit.slack
            elif not np.isnan(refit.hat):
                self.hat[group] = refit.hat
            self.distance[group] = self.hat[group] * self.weights[ranks] @ self.residual[ranks] ** 2

    @cached_property
    def freedom(self) -> float:
        """The residual degrees of freedom, ν = Σ (1 − h) over the rows that have weight."""
        if self.model.alpha and not self.groups.given:
            return float(self.slack[self.weights > 0].sum())
        return self.rows.weighty - self.parameters

    @cached_property
    def variance(self) -> Array:
        """(c,), s² = Q / ν. It is NaN for a perfect fit, whose residuals are rounding."""
        size = norms(self.solution.scale[:, None] * self.solution.theta)
        size += np.sqrt(self.weights @ self.targets**2)
        defined = (self.total > (8 * EPS * size) ** 2) & (self.freedom > 0)
        return np.asarray(np.where(defined, self.total, np.nan) / (self.freedom or 1.0))

    @cached_property
    def variance_without(self) -> Array:
        """(n, c), s² of the model without each row."""
        spent = np.ones(len(self.groups))
        if self.model.alpha:
            spent = np.where(np.isnan(self._known_spent), self._spent(), self._known_spent)
        freedom = (self.freedom - spent * (self.weights > 0))[:, None]
        defined = self.objective > (32 * EPS * self.rest.raw) ** 2 * self.rest.weight
        defined &= (freedom > 1e-9 * self.freedom) & ~self.lost[:, None] & (self.variance > 0)
        return np.asarray(self.objective / np.where(defined, freedom, np.nan))
