"""A private copy of a PyTorch module, as a float64 function of a flat θ. Imports torch."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from leverage.linalg.arrays import Array

NARROW = (torch.float32, torch.float16, torch.bfloat16)
REPLACED: dict[Any, Any] = dict.fromkeys(
    (Tensor.float, Tensor.half, Tensor.bfloat16), Tensor.double
)
# The fused kernel treats the norm as a constant in its second derivative.
REPLACED[torch._weight_norm] = lambda v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim))
_LOCK = threading.RLock()  # a forward pass sets and restores PyTorch's global flags


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype in NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value


class Float64(TorchFunctionMode):
    """Keep a forward pass in float64, also where it says `x.float()` or `torch.zeros(k)`."""

    def __init__(self, notice: Callable[[Tensor], Any] | None) -> None:
        super().__init__()
        self.notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: _widened(value) for name, value in (kwargs or {}).items()}
        out = REPLACED.get(func, func)(*map(_widened, args), **named)
        if not isinstance(out, Tensor):
            return out
        if self.notice:
            self.notice(out)
        return _widened(out)


class Unshared(TorchFunctionMode):
    """Stop a copy's forward pass before it touches a tensor of the module that it came from."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        self.names = {id(tensor): name for name, tensor in tensors.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            for item in value if isinstance(value, tuple | list) else [value]:
                if id(item) in self.names:
                    raise ValueError(
                        f"A copy of the module still uses the original's {self.names[id(item)]}, "
                        "through a closure or a global name. Reach every layer through self in "
                        "forward, or through a hook's own argument."
                    )
        return func(*args, **(kwargs or {}))


@contextmanager
def recording() -> Iterator[None]:
    """Record gradients, whatever the caller has switched off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def _unfused() -> Iterator[None]:
    """The fused kernels for attention and for recurrent layers have no second derivative."""
    with _LOCK, sdpa_kernel(SDPBackend.MATH):
        # Not cudnn.flags(), which also reads the TF32 settings and raises for some of them.
        before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = before


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}


def statistics(module: nn.Module) -> dict[str, Tensor]:
    """What batch, instance and spectral norm keep up to date, which differs after training."""
    ends = ("running_mean", "running_var", "._u", "._v", "weight_u", "weight_v")
    return {name: tensor for name, tensor in module.named_buffers() if name.endswith(ends)}


def flattened(module: nn.Module) -> Array:
    """θ: the trainable parameters, then the running statistics."""
    tensors = (trainable(module) | statistics(module)).values()
    return torch.cat([tensor.detach().cpu().double().reshape(-1) for tensor in tensors]).numpy()


class Function:
    """f(θ, x) for inputs of one shape and type.

    Attributes:
        template: The module with θ erased, so that a pickle holds no earlier parameters.
        free: How many entries of θ are trainable.
    """

    @recording()
    def __init__(self, module: nn.Module, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        # Results of an earlier forward pass cannot be copied. NaN shows if one is used again.
        stale = {
            id(value): torch.full_like(value.detach(), torch.nan)
            for layer in module.modules()
            for value in vars(layer).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
        self.template, self.shape = copy.deepcopy(module, stale), shape
        self.dtype = np.dtype(np.float64) if dtype.kind == "f" else dtype
        self.free = sum(tensor.numel() for tensor in trainable(module).values())
        # A __deepcopy__ may share tensors with the original, or ignore those that we place.
        theirs = set(map(id, self._slots(module).values()))
        placed = {
            id(slot): nn.Parameter(slot.detach(), slot.requires_grad)
            for slot in self.slots.values()
        }
        filled = self._slots(copy.deepcopy(self.template, self._fixed | placed))
        if theirs & set(placed) or set(map(id, filled.values())) != set(map(id, placed.values())):
            raise ValueError(
                "The module's parameters cannot be replaced in a copy, as happens with TorchScript "
                "or a custom __deepcopy__. Pass the plain nn.Module."
            )
        self.template.zero_grad()
        for tensor in self.slots.values():
            tensor.detach().zero_()

    @staticmethod
    def _slots(module: nn.Module) -> dict[str, Tensor]:
        return trainable(module) | statistics(module)

    @cached_property
    def slots(self) -> dict[str, Tensor]:
        """The template's tensors that θ fills, in order."""
        return self._slots(self.template)

    @cached_property
    def _fixed(self) -> dict[int, Tensor]:
        """The template's other tensors in float64, by identity, for all passes to share."""
        slots, found = set(map(id, self.slots.values())), {}
        for layer in self.template.modules():
            for value in (*layer.parameters(False), *layer.buffers(False), *vars(layer).values()):
                if isinstance(value, Tensor) and id(value) not in slots:
                    found[id(value)] = _widened(value.detach())
        return found

    @cached_property
    def room(self) -> int | None:
        """How many numbers fill a sixteenth of the smallest GPU, if all of θ is on GPUs."""
        devices = {slot.device for slot in self.slots.values()}
        if any(device.type != "cuda" for device in devices):
            return None
        return (
            min(int(torch.cuda.get_device_properties(d).total_memory) for d in devices) // 8 // 16
        )

    def __getstate__(self) -> dict[str, Any]:
        """Without the caches, which go by identity."""
        return {name: vars(self)[name] for name in ("template", "shape", "dtype", "free")}

    def tensors(self, flat: Array) -> list[Tensor]:
        """Copies of the parts of θ, or of its trainable start, each on its own device."""
        parts, start = [], 0
        for slot in self.slots.values():
            if start < len(flat):
                part = flat[start : start + slot.numel()].reshape(tuple(slot.shape))
                parts.append(torch.tensor(part, device=slot.device))
            start += slot.numel()
        return parts

    @recording()
    def module(self, theta: Array) -> nn.Module:
        """A new module with these parameters, in the original's types and modes."""
        module = copy.deepcopy(self.template)
        for slot, value in zip(self._slots(module).values(), self.tensors(theta), strict=True):
            slot.detach().copy_(value)
        return module

    @recording()
    def __call__(
        self, theta: Array, x: Array, notice: Callable[[Tensor], Any] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs for flat rows, and the trainable tensors at the start of their graph."""
        values = [
            nn.Parameter(value) if slot.requires_grad else value
            for slot, value in zip(self.slots.values(), self.tensors(theta), strict=True)
        ]
        # A copy around θ, unlike functional_call, reaches every reference to a shared weight, and
        # takes with it whatever the module remembers of its inputs.
        placed = dict(zip(map(id, self.slots.values()), values, strict=True))
        module = copy.deepcopy(self.template, self._fixed | placed)
        module.eval()
        for layer in module.modules():
            if isinstance(layer, nn.Embedding):
                layer.sparse = False
        # A copy, because a module may change its input in place.
        inputs = torch.from_numpy(np.array(x, self.dtype, order="C").reshape(len(x), *self.shape))
        with _unfused(), Float64(notice):
            out = module(inputs.to(values[0].device))
        out = getattr(out, "logits", out)
        if not isinstance(out, Tensor):
            raise TypeError(
                f"The module must return one tensor, got {type(out).__name__}. Wrap it in a module "
                "that picks the outputs."
            )
        return out, [value for value in values if value.requires_grad]

    def footprint(self, theta: Array, x: Array) -> int:
        """How many numbers a forward pass makes for each row, judged from the first of these."""

        def made(rows: Array) -> int:
            seen: dict[int, torch.UntypedStorage] = {}

            def notice(tensor: Tensor) -> None:
                if tensor.layout == torch.strided:
                    seen[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

            with torch.autograd.graph.saved_tensors_hooks(notice, lambda _: torch.empty(0)):
                self(theta, rows, notice)
            return sum(storage.nbytes() for storage in seen.values()) // 8

        return (made(x[[0] * 4]) - made(x[[0] * 2])) // 2

    def difference(self, module: nn.Module) -> str | None:
        """The first thing, other than θ, in which another module differs from ours."""

        def described(module: nn.Module) -> dict[str, Any]:
            slots = self._slots(module)
            tensors = dict(module.named_parameters()) | dict(module.named_buffers())
            return {
                f"the layer {name or 'at the top'}": (type(layer).__name__, layer.extra_repr())
                for name, layer in module.named_modules()
            } | {
                f"the tensor {name}": tensor.shape if name in slots else tensor.detach().cpu()
                for name, tensor in tensors.items()
                if not name.endswith("num_batches_tracked")
            }

        ours, theirs = described(self.template), described(module)
        for name in ours | theirs:
            a, b = ours.get(name), theirs.get(name)
            if isinstance(a, Tensor) and isinstance(b, Tensor):
                if a.shape != b.shape or not torch.equal(a.double(), b.double()):
                    return f"{name}, which is not trainable"
            elif type(a) is not type(b) or a != b:
                return name
        return None if list(self.slots) == list(self._slots(module)) else "the order of its layers"
