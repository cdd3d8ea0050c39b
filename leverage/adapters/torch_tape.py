"""Products with a PyTorch module's Jacobian and Hessian, from one kept forward pass."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leverage.adapters.torch_module import Function, recording
from leverage.linalg.arrays import Array
from leverage.linalg.kronecker import kronecker
from leverage.models.base import Tape
from leverage.models.losses import Loss
from leverage.models.network import drawn_cotangent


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


class Linears(TorchFunctionMode):
    """Note the input, the parameters and the output of each linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, list[Tensor], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is not nn.functional.linear or len(args) < 2 or args[1].ndim != 2:
            return out
        self.calls.append((args[0].detach(), list(args[1:]), out))
        return out.clone()  # the next layer may work in place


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
        if self._bent is None or self._bent[0] is not delta:
            # u has the value δ and hangs on the outputs. A backward pass through Jᵀu brings J step
            # to u, where a hook applies `middle`, and so collects both terms at once.
            u = self.end - self.end.detach() + self._tensor(delta)
            self._bent = delta, u, _pulled([self.end], self.leaves, [u], graph=True)
        _, u, pulled = self._bent
        with u.register_hook(lambda v: self._tensor(middle(v.cpu().numpy()))):  # type: ignore[no-untyped-call]
            return self._flat(_pulled(pulled, self.leaves, self._parts(step)))

    @recording()
    def preconditioner(
        self, loss: Loss, weights: Array, shift: float
    ) -> Callable[[Array], Array] | None:
        """A Kronecker form for each linear layer, and 1 / shift for all other parameters."""
        with Linears() as seen:
            tape = TorchTape(self.function, self.theta, self.x)
        ends = np.cumsum([leaf.numel() for leaf in tape.leaves])
        places = {
            id(leaf): slice(end - leaf.numel(), end)
            for leaf, end in zip(tape.leaves, ends, strict=True)
        }
        layers = []
        for inputs, parameters, out in seen.calls:
            if out.requires_grad and id(parameters[0]) in places:  # a shared weight counts once
                slices = [places.pop(id(p)) for p in parameters if id(p) in places]
                layers.append((inputs, slices, out))
        if not layers:
            return None
        seed, solves = self._tensor(drawn_cotangent(loss, self.outputs, weights)), []
        cotangents = _pulled([tape.end], [out for *_, out in layers], [seed])
        for (inputs, slices, _), cotangent in zip(layers, cotangents, strict=True):
            left, right = (t.reshape(-1, t.shape[-1]).cpu().numpy() for t in (cotangent, inputs))
            index = np.r_[slices[0]].reshape(left.shape[1], -1)
            if len(slices) > 1 and len(bias := np.r_[slices[1]]) == len(index):
                index, right = np.c_[index, bias], np.c_[right, np.ones(len(right))]
            solves.append((index, kronecker(left, right, shift)))

        def solve(step: Array) -> Array:
            out = step / shift
            for index, inverse in solves:
                out[index] = inverse(step[index])
            return out

        return solve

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
        raise ValueError(
            "The module's outputs on the first rows are not all finite, or come from a tensor "
            "that it computed from its parameters earlier. Compute such a tensor in forward."
        )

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
    # In proportion to θ, like the penalty's pull: what is 0, such as a padding row, stays 0.
    step = np.append((step * theta)[: function.free], np.zeros(len(theta) - function.free))
    pushed = tape._pushed(step)
    allowed = 1e-3 * np.abs(pushed).max() + 1e-5 * np.abs(tape.outputs).max()
    for h in (1e-6, 1e-8):  # the longer step may cross a kink
        up, down = (TorchTape(function, theta + t * step, x).outputs for t in (h, -h))
        if np.abs((up - down) / (2 * h) - pushed).max() <= allowed:
            return
    raise ValueError(
        "The module's outputs move with a trainable parameter in a way that its gradient does not "
        "show, as after detach(), no_grad() or rounding. Freeze it with requires_grad_(False)."
    )
