"""The gradient of every example's loss, and their inner products, in bounded memory."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from leverage.adapters.language.examples import Example
from leverage.adapters.language.forward import pytorch
from leverage.linalg.arrays import Array

Losses = Callable[[Sequence[Example]], Any]
BLOCK = 2**22
"""How many entries of the gradients are widened to float64 at once."""


def singly(losses: Losses, parameters: Sequence[Any], batch: Sequence[Example]) -> tuple[Any, Any]:
    """Losses (b,) and gradients (b, d), by one backward pass an example."""
    torch, values, rows = pytorch(), [], []
    for example in batch:
        values.append(losses([example]))
        parts = torch.autograd.grad(values[-1].sum(), parameters, materialize_grads=True)
        rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.cat(values).detach(), torch.stack(rows)


def together(
    losses: Losses, module: Any, parameters: Sequence[Any], batch: Sequence[Example]
) -> tuple[Any, Any] | None:
    """The same from one backward pass, or None unless only plain linear layers' weights train.

    Examples do not interact, so the gradient at a layer's output already comes apart by example,
    and that of its weight is Σ over positions of (output gradient)(input)ᵀ.
    """
    torch = pytorch()
    layers = {id(part.weight): part for part in module.modules() if type(part) is torch.nn.Linear}
    if any(id(p) not in layers for p in parameters):
        return None
    seen: dict[Any, list[tuple[Any, Any]]] = {layers[id(p)]: [] for p in parameters}

    def note(layer: Any, inputs: Any, output: Any) -> Any:
        seen[layer].append((inputs[0].detach(), output))
        return output.clone()  # what follows may work in place

    with ExitStack() as stack:
        for layer in seen:
            stack.enter_context(layer.register_forward_hook(note))
        values = losses(batch)
    shape = (len(batch), max(len(tokens) for tokens, _ in batch) - 1)
    if any(len(calls) != 1 or calls[0][0].shape[:-1] != shape for calls in seen.values()):
        return None
    inputs, outputs = zip(*(calls[0] for calls in seen.values()), strict=True)
    slopes = torch.autograd.grad(values.sum(), [*outputs, *parameters], materialize_grads=True)
    rows = []
    for x, slope, total in zip(inputs, slopes, slopes[len(outputs) :], strict=False):
        each = (slope.mT @ x).flatten(1)
        # A weight that is also used outside its layer, as a tied one is, fails to add up.
        rounding = torch.finfo(each.dtype).eps ** 0.5 * each.norm()
        if (each.sum(0) - total.flatten()).norm() > rounding:
            return None
        rows.append(each)
    return values.detach(), torch.cat(rows, dim=1)


def storage(n: int, d: int, dtype: Any, memory: float) -> Array:
    """An empty (n, d) array: in memory if it fits, else in a temporary file without a name."""
    size = n * d * np.dtype(dtype).itemsize
    if size <= memory:
        return np.empty((n, d), dtype)
    folder = tempfile.gettempdir()
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"The gradients of {n} examples over {d} parameters take {size / 1e9:.3g} GB, but "
            f"{folder} has {free / 1e9:.3g} GB free. Point TMPDIR at a larger disk, or use fewer "
            "examples or a lower LoRA rank."
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=(n, d))


def inner_products(rows: Array) -> Array:
    """G Gᵀ in float64, from one pass over blocks of columns."""
    n, d = rows.shape
    gram, width = np.zeros((n, n)), max(BLOCK // n, 1024)
    for left in range(0, d, width):
        block = np.asarray(rows[:, left : left + width], dtype=np.float64)
        gram += block @ block.T
    return gram
