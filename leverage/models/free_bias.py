"""A network whose biases have no penalty, as scikit-learn trains it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from leverage.data import labels
from leverage.linalg.arrays import Array
from leverage.models.mlp import MLP
from leverage.models.network import Network


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FreeBiasMLP(MLP):
    """Two classes share one logit. With more, the last biases sum to zero."""

    def forget(self, rows: Any) -> Self:
        """The network trained on from this one without these rows.

        A class that loses all its rows is dropped, as by a refit; its bias would run to −∞.
        """
        self._check_trained()
        rest = self._rows.divide(rows)[1]
        if self.classes is None or len(rest) == self.n:
            return super().forget(rows)
        kept = np.unique(rest.targets()[0])
        if len(kept) == len(self.classes):
            return super().forget(rows)
        classes = labels.remaining(self.classes, kept)
        *layers, last = (np.vstack(layer) for layer in self.layers)
        last = last[:, kept] - last[:, kept].mean(axis=1, keepdims=True)
        last = np.diff(last) if len(kept) == 2 else last
        fewer = replace(
            self,
            classes=classes,
            _theta=np.concatenate([layer.ravel() for layer in (*layers, last)]),
            _network=Network((*self._network.sizes[:-1], last.shape[1]), self._network.activation),
            _flat=len(kept) == 2,
        )
        return fewer._trained(rest.relabelled(lambda codes: np.searchsorted(kept, codes)))

    def _penalise(self, theta: Array) -> Array:
        out = self.alpha * theta
        for _, biases in self._network.layers(out):
            biases[:] = 0.0
        if self.classes is not None and self._width > 1:
            # Softmax ignores a common shift of the last biases; this holds their sum at zero.
            out[-self._width :] = theta[-self._width :].mean()
        return out
