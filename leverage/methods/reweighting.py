"""Methods that minimise R + (rho/n) Σ φ(ℓ) over the forget rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields

import numpy as np

from leverage.data import checks
from leverage.linalg.arrays import Array


@dataclass(frozen=True, eq=False)
class ForgetRows:
    """What a method may know of the forget rows. Each array has one entry a row.

    Attributes:
        ids: Their ids, in training order.
        original_loss: Their losses under the original model.
        tokens: The lengths of their targets: 1, unless the targets are sequences.

    >>> import numpy as np, leverage as lv
    >>> rows = lv.ForgetRows(ids=np.array([7]), original_loss=np.array([2.0]), tokens=np.ones(1))
    >>> lv.NPO(beta=0.1).weight(np.array([2.0]), rows)
    array([1.])
    """

    ids: Array
    original_loss: Array
    tokens: Array


@dataclass(frozen=True, repr=False)
class Reweighting(ABC):
    """A method that pushes each forget row's loss ℓ up with a weight w(ℓ) = −φ′(ℓ) ≥ 0.

    Subclass it and define `weight`; it then works in `gap`, `sweep`, `run` and `audit`.

    Attributes:
        rho: The weight of the forget term in R − rho F; see `trainer_rho`.
        frozen: Hold the weights at their values for the retrained model (statement 19).

    >>> from dataclasses import dataclass
    >>> import numpy as np, leverage as lv
    >>> @dataclass(frozen=True)
    ... class Fading(lv.Reweighting):
    ...     scale: float = 1.0
    ...     def weight(self, loss, rows):
    ...         return np.exp(-loss / self.scale)
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> split.gap(Fading(rho=0.5, scale=2.0)).forget.round(4)
    array([-0.4288])
    """

    rho: float = 1.0
    frozen: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.number(self.rho, "rho")
        checks.flag(self.frozen, "frozen")

    @abstractmethod
    def weight(self, loss: Array, rows: ForgetRows) -> Array:
        """w(ℓ) for each forget row, from its own loss alone. Both have shape (m,)."""

    def slope(self, loss: Array, rows: ForgetRows) -> Array:
        """w′(ℓ) = −φ″(ℓ), by a central difference unless a subclass has the formula."""
        step = 1e-5 * np.maximum(loss, 1e-3 * loss.mean() + 1e-150)
        low, high = np.maximum(loss - step, 0.0), loss + step
        change = self._weights(high, rows) - self._weights(low, rows)
        return np.asarray(change / (high - low))

    @property
    def _constant(self) -> bool:
        """Whether the weights do not depend on the loss."""
        return False

    def _weights(self, loss: Array, rows: ForgetRows) -> Array:
        name = f"{type(self).__name__}.weight(...)"
        weights = checks.weights(self.weight(loss, rows), name)
        checks.same_length(weights, name, len(loss), "the forget set")
        return weights

    def __repr__(self) -> str:
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        shown = [f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}"
                 for name, value in values.items() if name != "frozen"]  # fmt: skip
        return f"{type(self).__name__}({', '.join(shown + ['frozen=True'] * bool(self.frozen))})"
