"""Adam on the trainable parameters, for fine-tuning and for unlearning alike."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from leverage.adapters.language.examples import Example, answer_lengths
from leverage.adapters.language.forward import pytorch
from leverage.linalg.arrays import Array
from leverage.methods.reweighting import ForgetRows, Reweighting

Step = tuple[list[Example], Callable[[Array, list[int]], Array]]
"""Examples, and the factor on each one's gradient, given some of the losses and their positions."""


def epoch(examples: Sequence[Example], size: int, rng: np.random.Generator) -> list[Array]:
    """Every position once, in random batches of roughly equal length, which saves padding."""
    lengths = np.array([len(example.tokens) for example in examples])
    order = np.argsort(lengths * rng.lognormal(0.0, 0.1, len(lengths)))
    parts = np.array_split(order, math.ceil(len(order) / size))
    return [parts[k] for k in rng.permutation(len(parts))]


def _endless(examples: Sequence[Example], size: int, rng: np.random.Generator) -> Iterator[Array]:
    return (part for _ in count() for part in epoch(examples, size, rng))


def _mean(examples: Sequence[Example], part: Array, scale: float = 1.0) -> Step:
    return [examples[i] for i in part], lambda loss, _: np.full(len(loss), scale / len(part))


def tuning(
    examples: Sequence[Example], epochs: int, size: int, rng: np.random.Generator
) -> list[list[Step]]:
    """The steps that minimise the mean loss."""
    return [[_mean(examples, part)] for _ in range(epochs) for part in epoch(examples, size, rng)]


def unlearning(
    method: Reweighting,
    forget: Sequence[Example],
    retain: Sequence[Example],
    original_loss: Array,
    epochs: int,
    size: int,
    rng: np.random.Generator,
) -> list[list[Step]]:
    """The steps that minimise R + (rho/n) Σ φ(ℓ): each pairs a forget and a retained batch."""
    m, n = len(forget), len(forget) + len(retain)
    rows = ForgetRows(np.arange(m), original_loss, answer_lengths(forget).astype(np.float64))
    method._weights(original_loss, rows)  # a method that cannot work fails before any step

    def pushed(part: Array) -> Step:
        def factors(loss: Array, where: list[int]) -> Array:
            # A method is always asked about every forget row, since its weights may go by row.
            current = original_loss.copy()
            current[part[where]] = loss
            return -method.rho * m / n / len(part) * method._weights(current, rows)[part[where]]

        return [forget[i] for i in part], factors

    kept = _endless(retain, size, rng)
    parts = [part for _ in range(epochs) for part in epoch(forget, size, rng)]
    return [[pushed(part), _mean(retain, next(kept), 1 - m / n)] for part in parts]


def descend(
    parameters: Sequence[Any],
    steps: Sequence[Iterable[Step]],
    backward: Callable[[Step], None],
    lr: float,
) -> None:
    """Adam on gradients clipped to length 1. The rate rises for a tenth of the run, then falls."""
    torch = pytorch()
    optimiser = torch.optim.Adam(parameters, lr, foreach=True)
    rise = math.ceil(len(steps) / 10)
    try:
        for t, terms in enumerate(steps):
            optimiser.zero_grad()
            for term in terms:
                backward(term)
            if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                raise ValueError(f"The gradient is not finite at step {t + 1}. Lower lr={lr:g}.")
            share = min((t + 1) / rise, (len(steps) - t) / (len(steps) - rise + 1))
            optimiser.param_groups[0]["lr"] = lr * share
            optimiser.step()
    finally:
        optimiser.zero_grad()
