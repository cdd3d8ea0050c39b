"""Train one network on task A and then on task B, and watch what becomes of task A."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from leverage.data import checks
from leverage.experiments.harness import Record
from leverage.linalg.arrays import Array
from leverage.models.losses import Softmax
from leverage.models.network import Network, NetworkTape
from leverage.models.optimisers import Adam

HIDDEN, EPOCHS, LR, BATCH, EVERY = 64, 400, 0.01, 32, 5
HALF_LIFE = 100
"""Steps in which the guard's stiffness halves."""
PROBES = 20
"""Batches whose gradients at the checkpoint give the forecast's step."""
SETTINGS = {
    "hidden": HIDDEN,
    "epochs": EPOCHS,
    "lr": LR,
    "batch": BATCH,
    "every": EVERY,
    "half_life": HALF_LIFE,
    "probes": PROBES,
}


class Examples(NamedTuple):
    x: Array
    y: Array  # class numbers, (rows,)

    def take(self, rows: Array) -> "Examples":
        return Examples(self.x[rows], self.y[rows])


@dataclass(frozen=True)
class Condition:
    """How task B is trained.

    Attributes:
        rehearse: Whether rows of task A replace some of each batch.
        balanced: Whether those rows together weigh as much as the rest of the batch.
        hardest: Rehearse the rows nearest to flipping now, not random ones. Finding them takes a
            forward pass over task A's training rows at each step.
        lr: Adam's learning rate.
        smoothing: The share of each target that is spread evenly over all classes.
        stiffness: How strongly task A's curvature holds the first steps back; see `Guard`.
    """

    rehearse: bool = True
    balanced: bool = False
    hardest: bool = False
    lr: float = LR
    smoothing: float = 0.0
    stiffness: float = 0.0

    def __post_init__(self) -> None:
        for name in ("rehearse", "balanced", "hardest"):
            checks.flag(getattr(self, name), name)
        checks.number(self.lr, "lr", positive=True)
        checks.number(self.smoothing, "smoothing", most=1.0)
        checks.number(self.stiffness, "stiffness")
        if not self.rehearse and (self.balanced or self.hardest):
            raise ValueError("balanced and hardest describe rehearsed rows; set rehearse=True.")


class Guard:
    """Shrink steps along the directions that task A uses, less and less as training goes on.

    A layer's block of the Gauss-Newton curvature is about A ⊗ G, where A is the second moment of
    the layer's inputs on task A. With P = (I + c A / mean eigenvalue of A)^(−1/2), the step is
    P Adam(P gradient): Adam in coordinates where moving task A's outputs costs more.
    """

    def __init__(self, tape: NetworkTape, stiffness: float) -> None:
        self.network, self.spectra = tape.network, []
        for inputs in tape.inputs:
            padded = np.column_stack([inputs, np.ones(len(inputs))])  # the last row is the bias
            values, vectors = np.linalg.eigh(padded.T @ padded)
            self.spectra.append((stiffness * np.maximum(values, 0) / values.mean(), vectors))

    def __call__(self, vector: Array, step: int) -> Array:
        """P times a vector of parameters."""
        fade, parts = 0.5 ** (step / HALF_LIFE), []
        for (values, vectors), block in zip(self.spectra, self.network.blocks(vector), strict=True):
            parts.append(vectors / np.sqrt(1 + fade * values) @ (vectors.T @ block))
        return np.concatenate(parts, axis=None)


def leads(outputs: Array, y: Array) -> Array:
    """How far each row's true logit lies above each of its logits."""
    return np.asarray(outputs[np.arange(len(y)), y, None] - outputs)


def margins(outputs: Array, y: Array) -> Array:
    """The lead of each row's true logit over its best rival."""
    rivals, rows = outputs.T.copy(), np.arange(len(y))
    rivals[y, rows] = -np.inf
    return np.asarray(outputs[rows, y] - rivals.max(axis=0))


def _split(task: Examples, rng: np.random.Generator) -> tuple[Examples, Examples]:
    """Training rows, and a fifth of each class as test rows."""
    order = rng.permutation(len(task.y))
    order = order[np.argsort(task.y[order], kind="stable")]
    return task.take(np.delete(order, slice(0, None, 5))), task.take(order[::5])


class Checkpoint:
    """One seed's splits, its network trained on task A, and the batches that all conditions share.

    Args:
        rows: How many rows of a batch are rehearsed.
    """

    def __init__(self, a: Examples, b: Examples, rows: int, steps: int, seed: int) -> None:
        rng, old, new, self.probe_rng = np.random.default_rng(seed).spawn(4)
        (self.a, self.a_test), (self.b, self.b_test) = _split(a, rng), _split(b, rng)
        self.classes = {"a": np.unique(a.y), "b": np.unique(b.y)}
        self.network = Network((a.x.shape[1], HIDDEN, int(max(a.y.max(), b.y.max())) + 1), "relu")
        self.old = old.integers(len(self.a.y), size=(steps, rows))
        self.new = new.integers(len(self.b.y), size=(steps, BATCH))
        self.theta, adam = self.network.initial(rng), Adam(LR)
        for _ in range(EPOCHS):
            self.theta = self.theta - adam(self.gradient(self.theta, self.a, 1 / len(self.a.y)))

    def tape(self, theta: Array, rows: Examples) -> NetworkTape:
        return NetworkTape(self.network, theta, rows.x)

    def gradient(
        self, theta: Array, rows: Examples, weights: Array | float, smoothing: float = 0.0
    ) -> Array:
        tape = self.tape(theta, rows)
        delta = Softmax().gradient(tape.outputs, rows.y[:, None])
        if smoothing:
            delta -= smoothing / delta.shape[1]
            delta[np.arange(len(delta)), rows.y] += smoothing
        return tape.pull(weights * delta)

    def train(self, condition: Condition) -> Iterator[Array]:
        """θ at the checkpoint and after each step on task B, with fresh Adam state."""
        theta, adam, count = self.theta, Adam(condition.lr), self.old.shape[1]
        guard = (
            Guard(self.tape(theta, self.a), condition.stiffness) if condition.stiffness else None
        )
        weights = np.full((BATCH, 1), 1 / BATCH)
        if condition.balanced:
            weights[:count], weights[count:] = 0.5 / count, 0.5 / (BATCH - count)
        rough = self.a.x.astype(np.float32)  # enough to rank rows, at half the cost
        yield theta
        for step, (old, new) in enumerate(zip(self.old, self.new, strict=True)):
            batch = self.b.take(new)
            if condition.hardest:
                outputs = NetworkTape(self.network, theta.astype(np.float32), rough).outputs
                nearest = margins(outputs, self.a.y).argsort()
                old = nearest[np.arange(count) % len(nearest)]
            if condition.rehearse:
                batch.x[:count], batch.y[:count] = self.a.take(old)
            gradient = self.gradient(theta, batch, weights, condition.smoothing)
            change = guard(adam(guard(gradient, step)), step) if guard else adam(gradient)
            theta = theta - change
            yield theta

    def watch(self, condition: Condition) -> tuple[Record, Record, Array]:
        """A condition's figures, its curves, and task A's predicted classes after every step."""
        predicted, marks, path = [], [], 0.0
        first = before = self.network.layers(self.theta)[0][0]
        for step, theta in enumerate(self.train(condition)):
            tape = self.tape(theta, self.a_test)
            predicted.append(tape.outputs.argmax(axis=1))
            weights, biases = tape.layers[0][0], tape.layers[1][1]
            path, before = path + float(np.linalg.norm(weights - before)), weights
            if step % EVERY == 0 or step == len(self.new):
                right = self.tape(theta, self.b_test).outputs.argmax(axis=1) == self.b_test.y
                marks.append((step, right.mean(), tape.outputs.mean(axis=0), biases.copy()))
        steps, b, logits, offsets = map(np.array, zip(*marks, strict=True))
        a = (np.array(predicted) == self.a_test.y).mean(axis=1)
        curves = {"step": steps, "a": a[steps], "b": b}
        for task, classes in self.classes.items():
            curves[f"logit_{task}"] = logits[:, classes].mean(axis=1)
            curves[f"bias_{task}"] = offsets[:, classes].mean(axis=1)
        figures = {
            "a_start": a[0],
            "a_lowest": a.min(),
            "a_end": a[-1],
            "b_end": b[-1],
            "lowest_step": a.argmin(),
            "dead_start": self.dead(self.theta),
            "dead_end": self.dead(theta),
            "moved": np.linalg.norm(before - first),
            "path": path,
        }
        return figures, curves, np.array(predicted)

    def dead(self, theta: Array) -> float:
        """The share of hidden units that no training row of task A activates."""
        return float(1 - self.tape(theta, self.a).inputs[1].any(axis=0).mean())

    def flip_forecasts(self) -> dict[str, Array]:
        """For each test row of task A, scores that are lower the sooner it should flip.

        The leverage forecast moves the logits by −J_A D J_Bᵀδ a step: the cross leverage of task
        B's residuals, with Adam's scaling D in place of the inverse curvature. It needs no step
        to be taken. Its score is the number of steps until the first rival catches up.
        """
        tape, y, adam = self.tape(self.theta, self.a_test), self.a_test.y, Adam(LR)
        probes = self.probe_rng.integers(len(self.b.y), size=(PROBES, BATCH))
        changes = [adam(self.gradient(self.theta, self.b.take(rows), 1 / BATCH)) for rows in probes]
        lead, closing = leads(tape.outputs, y), leads(tape.push(np.mean(changes, axis=0)), y)
        steps = np.divide(lead, closing, out=np.full(lead.shape, np.inf), where=closing > 0)
        return {
            "leverage": steps.min(axis=1),
            "margin": margins(tape.outputs, y),
            "margin_b": lead[:, self.classes["b"]].min(axis=1),
        }

    def flips(self, predicted: Array) -> Record:
        """Score the forecasts against the step at which each row that began right was first wrong.

        `first_fifth` is the share of the fifth forecast to flip first that were among the first
        fifth to do so, ties included.
        """
        wrong = predicted != self.a_test.y
        began_right = ~wrong[0]
        observed = np.where(wrong.any(axis=0), wrong.argmax(axis=0), len(wrong))[began_right]
        scores = {}
        for name, forecast in self.flip_forecasts().items():
            forecast, fifth = forecast[began_right], -(-len(observed) // 5)
            scores[name] = {"spearman": np.nan, "first_fifth": np.nan}
            if min(len(set(observed)), len(set(forecast))) > 1:
                early = observed <= np.sort(observed)[fifth - 1]
                scores[name] = {
                    "spearman": spearmanr(forecast, observed).statistic,
                    "first_fifth": early[forecast.argsort()[:fifth]].mean(),
                }
        return scores
