"""Any PyTorch module as a model. PyTorch is imported on first use."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from leverage.adapters.datasets import DatasetStore, Inputs
from leverage.data import checks, labels
from leverage.data.rows import Rows
from leverage.errors import require
from leverage.linalg.arrays import Array
from leverage.models.base import BATCH, Model, Tape

if TYPE_CHECKING:
    from leverage.adapters.torch_module import Function

PROBE = 16
"""The rows on which a module is tried out."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TorchModel(Model):
    """A PyTorch module and its training rows; see `from_torch`."""

    _function: "Function"
    _outputs: int
    _footprint: int

    @property
    def exact(self) -> bool:
        """False: nothing says that the module minimises its loss."""
        return False

    @property
    def module(self) -> Any:
        """A new module with these parameters, in the types, device and mode of the original."""
        return self._function.module(self._theta)

    def forget(self, rows: Any) -> NoReturn:
        """Refused: only your own training loop can retrain a module."""
        raise TypeError(
            "A PyTorch model cannot be retrained here. Train it without the rows yourself, or take "
            "lv.split(model, rows).retrained, which is only a Newton estimate of retraining."
        )

    def _adopt(self, retrained: Any, rest: Rows) -> Self:
        from leverage.adapters.torch_module import flattened

        known = isinstance(retrained, TorchModel)
        module = retrained.module if known else _checked(retrained, "retrained")
        if difference := self._function.difference(module):
            raise ValueError(
                f"retrained differs from the original module in {difference}. Retrain a copy with "
                "the same layers and the same frozen parameters."
            )
        theta = retrained._theta if known else flattened(module)
        checks.finite(theta, "retrained's parameters")
        return replace(self, _theta=theta, _rows=rest)

    def _tape(self, theta: Array, x: Array) -> Tape:
        from leverage.adapters.torch_tape import TorchTape

        return TorchTape(self._function, theta, x, max(1, self._batch // len(x)))

    def _penalise(self, theta: Array) -> Array:
        out = self.alpha * theta
        out[self._function.free :] = 0.0
        return out

    def _threads(self) -> AbstractContextManager[Any]:
        # Threads that NumPy leaves spinning after a dot product slow PyTorch's down fivefold.
        limited: AbstractContextManager[Any] = _numpy_pools().limit(limits=1)
        return limited

    @property
    def _inert(self) -> int:
        return len(self._theta) - self._function.free

    @property
    def _width(self) -> int:
        return self._outputs

    @property
    def _batch(self) -> int:
        # The graphs of the products hold about twice more than the forward pass.
        features, room = self._rows.shape[1], self._function.room or BATCH
        return max(1, room // (2 * features + 3 * max(self._footprint - features, self._width)))

    def _inputs(self, X: Any) -> Array:
        x, function = checks.numeric(X, "X"), self._function
        if x.ndim and x.shape[1:] == function.shape:
            x = x.reshape(len(x), prod(function.shape))
        elif x.shape[1:] != self._rows.shape[1:]:
            raise ValueError(
                f"X has shape {x.shape}, but each training row has shape {function.shape}."
            )
        x = super()._inputs(x if self.columns is None else X)
        if function.dtype.kind != "f":
            _check_whole(x, function.dtype)
        return x

    def _map(self, X: Any, function: Any) -> Array:
        if len(self._inputs(X)):
            return super()._map(X, function)
        return np.asarray(function(self._rows.take(np.zeros(1, np.intp)).x)[:0])

    def _state(self) -> str:
        name = type(self._function.template).__name__
        return f"{name} with {self._function.free:,} trainable parameters, as given"


@cache
def _numpy_pools() -> Any:
    return (
        require("threadpoolctl", "torch").ThreadpoolController().select(prefix="libscipy_openblas")
    )


def _check_whole(x: Array, dtype: np.dtype[Any]) -> None:
    """Rows pass through float64 on their way to a module that takes integers."""
    with np.errstate(invalid="ignore"):
        for part in np.array_split(x, 1 + x.size // 2**20):
            wide = part.astype(np.float64)
            if (lost := (wide.astype(dtype) != part) | (np.abs(wide) >= 2**53)).any():
                raise ValueError(
                    f"X holds {part[lost][0]}, but the module's inputs are of type {dtype} and "
                    "must be below 2**53."
                )


def _checked(module: Any, name: str) -> Any:
    torch = require("torch", "torch")
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(module).__name__}.")
    # Compiled and parallel wrappers only change how the module inside is run.
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)
    if not any(tensor.requires_grad for tensor in module.parameters()):
        raise ValueError(f"{name} has no parameter that requires gradients, so nothing can move.")
    for key, tensor in module.named_parameters():
        if not tensor.is_floating_point() and tensor.requires_grad:
            raise TypeError(f"{name}.{key} is {tensor.dtype}; trainable parameters must be real.")
        if tensor.device.type in ("mps", "meta"):
            raise ValueError(
                f"{name}.{key} is on {tensor.device}, which cannot compute in float64. Move the "
                "module to the CPU."
            )
    return module


def _targets(y: Any, n: int, shape: tuple[int, ...], loss: str) -> tuple[Array | None, Array]:
    """The classes and the targets of a module whose outputs for a row have this shape."""
    width = prod(shape)
    if loss == "squared":
        values = checks.floats(y, "y")
        checks.same_length(values, "y", n)
        if values.squeeze().shape != np.empty((n, *shape), dtype=[]).squeeze().shape:
            raise ValueError(f"y has shape {values.shape}, but the outputs have {(n, *shape)}.")
        return None, values.reshape(n, width)
    if len(shape) > 1 and width != shape[0]:
        raise ValueError(
            f"Cross-entropy needs one vector of logits a row, but the outputs have {(n, *shape)}."
        )
    return labels.encode(y, n, np.arange(max(width, 2)))


def from_torch(
    module: Any,
    data: Any,
    *,
    loss: str = "cross_entropy",
    alpha: float | None = None,
    lam: float | None = None,
) -> TorchModel:
    """Wrap a module that was trained on Σ ℓᵢ + alpha‖θ‖²/2; θ is what requires gradients.

    The model works on its own copy, in eval mode and in float64, on the module's device.

    Args:
        module: Maps a batch of inputs to one tensor with a row for each.
        data: The training rows: a pair (X, y) of tensors or arrays, or a map-style Dataset of
            pairs, which is read in batches. Inputs may have any shape, and may be integers. If
            they change later, the model refuses whatever needs a changed row.
        loss: "cross_entropy" of logits against class numbers, where one logit stands for two
            classes; or "squared", ℓ = ‖output − y‖²/2.
        alpha: The penalty on the summed loss.
        lam: The penalty on the mean loss instead, which is SGD's `weight_decay`. Give one of them.

    >>> import torch, leverage as lv
    >>> line = torch.nn.Linear(1, 1, bias=False)
    >>> _ = torch.nn.init.constant_(line.weight, 0.5)
    >>> model = lv.from_torch(line, ([[1.0], [1.0]], [0.0, 1.0]), loss="squared", alpha=0)
    >>> gap = lv.split(model, [1]).gap(lv.GradDiff(0.5))
    >>> round(gap.rho_max, 6), round(gap.model.module.weight.item(), 6)
    (1.0, -1.0)
    """
    module, torch = _checked(module, "module"), require("torch", "torch")
    from leverage.adapters.torch_module import Function, Unshared, flattened
    from leverage.adapters.torch_tape import check_derivatives

    checks.choice(loss, "loss", ("cross_entropy", "squared"))
    if alpha is None and lam is None:
        raise TypeError("Give the penalty that the module was trained with: lam= or alpha=, or 0.")
    if type(data) is torch.utils.data.TensorDataset:
        data = data.tensors
    source: Inputs | Array
    if isinstance(data, tuple | list) and len(data) == 2:
        X, y = data
        checks.same_index(X=X, y=y)
        x = np.atleast_1d(checks.numeric(X, "X"))
        checks.finite(x, "X")
        source, shape = x.reshape(len(x), prod(x.shape[1:])), x.shape[1:]
    elif isinstance(data, torch.utils.data.Dataset) and hasattr(data, "__len__") and len(data):
        X, source = None, Inputs(data)
        shape, (prints, y) = source.row_shape, source.scan()
    else:
        raise TypeError(
            "data must be a pair (X, y), or a map-style Dataset with at least one row; for a "
            f"DataLoader, pass its dataset. Got {type(data).__name__}."
        )
    n, theta = len(source), flattened(module)
    if not prod(source.shape):
        raise ValueError(f"X must have at least one row and one feature, got {source.shape}.")
    alpha = checks.penalty(alpha, lam, n)
    checks.finite(theta, "module's parameters")
    if source.dtype.kind != "f":
        for start in range(0, n, size := max(1, 2**20 // source.shape[1])):
            _check_whole(source[start : start + size], source.dtype)
    try:
        function = Function(module, shape, source.dtype)
        with Unshared(module):
            footprint = function.footprint(theta, source[:1])
        probe = source[: min(max(BATCH // (3 * footprint + 1), 2), PROBE)]
        probe = probe[np.arange(max(len(probe), 2)) % len(probe)]
        out = tuple(function(theta, probe)[0].shape)
        if out[:1] != (len(probe),):
            raise ValueError(f"The module gave outputs of shape {out} for {len(probe)} rows.")
        check_derivatives(function, theta, probe)
    except RuntimeError as error:
        raise ValueError(
            f"The module could not be copied, run on {source.dtype} rows of shape {shape}, and "
            f"differentiated twice: {error}"
        ) from error
    classes, targets = _targets(y, n, out[1:], loss)
    width = prod(out[1:])
    return TorchModel(
        alpha=alpha,
        columns=checks.columns_of(X),
        classes=classes,
        _rows=Rows.all_of(DatasetStore(source, prints, targets))
        if isinstance(source, Inputs)
        else Rows.checked(X, source, targets, None),
        _theta=theta,
        _flat=len(out) == 1 or (width == 1 and classes is not None),
        _function=function,
        _outputs=width,
        _footprint=footprint,
    )
