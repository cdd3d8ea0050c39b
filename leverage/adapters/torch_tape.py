"""Products with a PyTorch module's Jacobian and Hessian, from one kept forward pass."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from leverage.adapters.torch_module import Function, recording
from leverage.linalg.arrays import Array
from leverage.models.base import Tape


def _pulled(
    ends: Sequence[Tensor],
    starts: Sequence[Tensor],
    seeds: Sequence[Tensor],
    *,
    graph: bool = False,
    many: bool = False,
) -> list[Tensor]:
    """A backward pass that keeps its graph, with zeros for what is not connected."""
    live = [index for index, end in enumerate(ends) if end.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(starts)
    if live:
        found = torch.autograd.grad(
            [ends[index] for index in live],
            starts,
            [seeds[index] for index in live],
            retain_graph=True,
            create_graph=graph,
            allow_unused=True,
            is_grads_batched=many,
        )
    lead = seeds[0].shape[:many]
    return [
        start.new_zeros((*lead, *start.shape)) if part is None else part
        for start, part in zip(starts, found, strict=True)
    ]


class TorchTape(Tape):
    """Jᵀu is linear in u, so a backward pass through it gives J v with no new forward pass.

    Attributes:
        room: How many products over these rows fit in memory at once.
    """

    @recording()
    def __init__(self, function: Function, theta: Array, x: Array, room: int = 1) -> None:
        self.function, self.theta, self.x, self.room = function, theta, x, room
        out, self.leaves = function(theta, x)
        self.end = out.reshape(len(x), -1)
        self.outputs = self.end.detach().cpu().numpy()
        self._bent: tuple[Array, Tensor, list[Tensor]] | None = None

    def _tensor(self, values: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values, np.float64), device=self.end.device)

    def _flat(self, parts: list[Tensor], *lead: int) -> Array:
        out, start = np.zeros((*lead, len(self.theta))), 0
        for part, leaf in zip(parts, self.leaves, strict=True):
            view = out[..., start : start + leaf.numel()]
            view[:] = part.detach().cpu().numpy().reshape(view.shape)
            start += leaf.numel()
        return out

    def _parts(self, step: Array) -> list[Tensor]:
        return self.function.tensors(step[: self.function.free])

    @cached_property
    def _transposed(self) -> tuple[Tensor, list[Tensor]]:
        u = torch.zeros_like(self.end, requires_grad=True)
        return u, _pulled([self.end], self.leaves, [u], graph=True)

    @recording()
    def _pushed(self, step: Array) -> Array:
        u, pulled = self._transposed
        return _pulled(pulled, [u], self._parts(step))[0].cpu().numpy()

    def push(self, step: Array) -> Array:
        free = self.function.free
        if not step[free:].any():
            return self._pushed(step)
        # Running statistics have no derivative, so their part is a real forward pass.
        theta = np.append(self.theta[:free], self.theta[free:] + step[free:])
        moved = TorchTape(self.function, theta, self.x).outputs
        return np.asarray(self._pushed(step) + moved - self.outputs)

    @recording()
    def pull(self, cotangent: Array) -> Array:
        return self._flat(_pulled([self.end], self.leaves, [self._tensor(cotangent)]))

    @recording()
    def product(self, step: Array, middle: Callable[[Array], Array], delta: Array | None) -> Array:
        if delta is None:
            return self.pull(middle(self._pushed(step)))
        if self._bent is None or not np.array_equal(self._bent[0], delta):
            # u has the value δ and hangs on the outputs. A backward pass through Jᵀu brings J step
            # to u, where a hook applies `middle`, and so collects both terms at once.
            u = self.end - self.end.detach() + self._tensor(delta)
            self._bent = delta, u, _pulled([self.end], self.leaves, [u], graph=True)
        _, u, pulled = self._bent
        with u.register_hook(lambda v: self._tensor(middle(v.cpu().numpy()))):  # type: ignore[no-untyped-call]
            return self._flat(_pulled(pulled, self.leaves, self._parts(step)))

    @recording()
    def jacobian(self) -> Array:
        """By rows or by columns, whichever are fewer."""
        (k, c), free = self.outputs.shape, self.function.free
        out, count = np.zeros((k * c, len(self.theta))), min(k * c, free)
        for start in range(0, count, self.room):
            size = min(self.room, count - start)
            units = self._tensor(np.eye(size, count, start))
            if count < free:
                rows = _pulled([self.end], self.leaves, [units.reshape(size, k, c)], many=True)
                out[start : start + size] = self._flat(rows, size)
            else:
                u, pulled = self._transposed
                parts = units.split([leaf.numel() for leaf in self.leaves], dim=1)  # type: ignore[no-untyped-call]
                seeds = [
                    part.reshape(size, *leaf.shape).to(leaf.device)
                    for part, leaf in zip(parts, self.leaves, strict=True)
                ]
                columns = _pulled(pulled, [u], seeds, many=True)[0]
                out[:, start : start + size] = columns.reshape(size, -1).T.cpu().numpy()
        return out.reshape(k, c, -1)


def check_derivatives(function: Function, theta: Array, x: Array) -> None:
    """Refuse a module whose rows are not each a fixed, twice differentiable function of θ."""
    tape, rng = TorchTape(function, theta, x), np.random.default_rng(0)
    if not np.isfinite(tape.outputs).all():
        raise ValueError("The module's outputs on the first rows are not all finite.")

    def differ(a: Array, b: Array) -> bool:
        return not np.abs(a - b).max() <= 1e-9 * np.abs(tape.outputs).max()

    if any(differ(TorchTape(function, theta, x).outputs, tape.outputs) for _ in range(3)):
        raise ValueError(
            "The module is not deterministic: in eval mode it gave different outputs for the same "
            "rows. Make its randomness follow self.training, as in F.dropout(x, p, self.training)."
        )
    if differ(TorchTape(function, theta, x[[-1, -1]]).outputs, tape.outputs[-1]):
        raise ValueError(
            "The module's output for a row depends on the other rows of the batch. Give batch norm "
            "track_running_stats=True, and keep the rows on the first axis (batch_first=True)."
        )
    step, cotangent = rng.standard_normal(len(theta)), rng.standard_normal(tape.outputs.shape)
    pushed, pulled = tape._pushed(step) * cotangent, tape.pull(cotangent) * step
    if not abs(pushed.sum() - pulled.sum()) <= 1e-8 * np.abs(pulled).sum():
        raise ValueError(
            "The module's backward pass is not finite, or cannot itself be differentiated. Write "
            "a custom autograd.Function's backward in PyTorch operations, or freeze what feeds it."
        )
