"""A small fully connected network, trained to a stationary point."""

from dataclasses import dataclass, field, replace
from math import nan
from typing import Any, Self

import numpy as np

from leverage.data import checks, labels
from leverage.data.rows import Rows
from leverage.linalg.arrays import Array, check_size
from leverage.models.base import BATCH, TRAINED, Model, Tape
from leverage.models.linearised import Batches
from leverage.models.network import ACTIVATIONS, Network, NetworkTape
from leverage.models.training import STATIONARY, train


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MLP(Model):
    """A fully connected network; see `mlp`.

    Attributes:
        gradient: The norm of the mean objective's gradient that training left.
        stationary: Whether that is zero for all purposes. With ReLU it seldom is.
    """

    gradient: float = field(default=nan, metadata=TRAINED)
    stationary: bool = field(default=False, metadata=TRAINED)
    _network: Network
    _steps: int

    @property
    def exact(self) -> bool:
        """False: a network has many stationary points, and training finds one."""
        return False

    @property
    def layers(self) -> list[tuple[Array, Array]]:
        """Each layer's weights (inputs, outputs) and biases, read-only."""
        return self._network.layers(self._theta)

    def forget(self, rows: Any) -> Self:
        """The network trained on from this one without these rows. It keeps every class.

        Where it ends depends on where it started, so it need not equal a fit from the start.
        """
        self._check_trained()
        gone, rest, _ = self._rows.divide(rows)
        return self._retrained(gone, rest) if len(gone) else self

    def _retrained(self, gone: Rows, rest: Rows) -> Self:
        return self._trained(rest)

    def _trained(self, rows: Rows) -> Self:
        smooth = self._network.activation == "tanh" or len(self._network.sizes) == 2
        end = train(Batches(self, rows), self._theta, self._steps, smooth)
        return replace(
            self,
            _rows=rows,
            _theta=end.theta,
            gradient=end.size / len(rows),
            stationary=end.left <= 100 * STATIONARY,
        )

    def _adopt(self, retrained: Any, rest: Rows) -> Self:
        if isinstance(retrained, MLP) and retrained._network != self._network:
            raise ValueError(
                f"retrained is a {retrained._network}, but the original is a {self._network}. "
                "Train it with the same hidden=, activation= and classes=."
            )
        return super()._adopt(retrained, rest)

    def _tape(self, theta: Array, x: Array) -> Tape:
        return NetworkTape(self._network, theta, x)

    @property
    def _width(self) -> int:
        return self._network.sizes[-1]

    @property
    def _batch(self) -> int:
        inputs, *others = self._network.sizes
        return max(1, BATCH // (inputs + 4 * sum(others)))

    def _state(self) -> str:
        state = "stationary" if self.stationary else "not stationary"
        return f"{self._network}, {state}: gradient {self.gradient:.0e}"


def _targets(y: Any, n: int, classes: Any) -> tuple[Array | None, Array, bool]:
    """The classes or None, the targets or class numbers, and whether outputs are shown flat."""
    values, remedy = checks.array(y, "y"), "Pass y as floats to regress on it"
    if classes is None and not hasattr(y, "cat"):
        kind = values.dtype.kind
        if kind == "f" or (kind == "O" and any(isinstance(v, float) for v in values.flat)):
            return None, *checks.targets(y, n)
        if values.ndim > 1 and values.shape[1:] != (1,):
            raise ValueError(
                f"y has shape {values.shape} and does not hold floats. {remedy}, or one label a "
                "row to classify."
            )
        if kind in "iu" and (count := len(np.unique(values))) > max(20, n**0.5):
            raise ValueError(
                f"y holds {count} different whole numbers in {n} rows, which could be labels or "
                f"measurements. {remedy}, or classes=np.unique(y) to classify."
            )
    found, codes = labels.encode(y, n, classes)
    if len(found) < 2:
        raise ValueError(f"y has only the class {found}. {remedy}, or list all in classes=.")
    return found, codes, False


def mlp(
    X: Any,
    y: Any,
    hidden: Any = (32,),
    activation: str = "tanh",
    *,
    alpha: float | None = None,
    lam: float | None = None,
    classes: Any = None,
    sample_weight: Any = None,
    steps: int = 2000,
    rng: Any = 0,
) -> MLP:
    """Train a network on Σ wᵢℓᵢ + alpha‖θ‖²/2, where θ holds the weights and the biases.

    Floats in y mean regression, with ℓ = ‖output − y‖²/2. Integers, booleans, text, a pandas
    categorical, or any y with `classes`, mean cross-entropy with a logit for each class. Integers
    with more than max(20, √n) different values could be either, and are refused.

    Args:
        X: Shape (n, d), best scaled to about 1. It is not copied. If it changes later, the model
            refuses whatever needs a changed row.
        y: Shape (n,), or (n, outputs) for regression.
        hidden: The sizes of the hidden layers; with () the network is linear.
        activation: "tanh" or "relu". A ReLU network's minimum lies on kinks, where the gradient
            is not zero: see `model.gradient`.
        alpha: The penalty on the summed loss, 1 by default.
        lam: The penalty on the mean loss instead: alpha = n · lam.
        classes: All the labels, also those that y lacks.
        sample_weight: Shape (n,), none negative.
        steps: The most L-BFGS steps. Newton's method then has ten times as many Hessian products.
        rng: The seed or NumPy generator that draws the first weights.

    >>> import leverage as lv
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "other", "other", "same"]
    >>> model = lv.mlp(X, y, hidden=(4,), lam=1e-3)
    >>> model.predict(X).tolist() == y, model.stationary
    (True, True)
    """
    checks.same_index(X=X, y=y, sample_weight=sample_weight)
    x = checks.matrix(X, "X")
    found, targets, flat = _targets(y, x.shape[0], classes)
    rows = Rows.checked(X, x, targets, sample_weight)
    sizes = [checks.count(size, "hidden") for size in (hidden if np.ndim(hidden) else [hidden])]
    network = Network(
        (x.shape[1], *sizes, targets.shape[1] if found is None else len(found)),
        checks.choice(activation, "activation", ACTIVATIONS),
    )
    check_size((32, network.size), "The training history", "Use smaller hidden layers.")
    start = MLP(
        alpha=checks.penalty(alpha, lam, len(rows)),
        columns=checks.columns_of(X),
        classes=found,
        _rows=rows,
        _theta=network.initial(np.random.default_rng(rng)),
        _flat=flat,
        _network=network,
        _steps=checks.count(steps, "steps", 0),
    )
    with rows.unwatched():
        return start._trained(rows)
