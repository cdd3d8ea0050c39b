"""What the MNIST and CIFAR-10 studies share: one network, and two ways to choose forget rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from leverage.analysis.split import Split, split
from leverage.data import checks, labels
from leverage.linalg.arrays import Array
from leverage.models.mlp import mlp

CASES = ("random", "class")
SIDES = ("forget", "retain")


@dataclass(frozen=True)
class Setup:
    """A two-layer tanh network on `rows` rows, of which a twentieth is forgotten at random."""

    rows: int
    hidden: int
    lam: float = 0.01

    def __post_init__(self) -> None:
        checks.count(self.rows, "rows", 20)
        checks.count(self.hidden, "hidden")

    def classes(self, y: Any) -> Array:
        """The class number of each label, once it is known that there are enough rows."""
        if len(y) < self.rows:
            raise ValueError(
                f"The data has {len(y):,} images, but this run needs {self.rows:,}. "
                "Give more, or lower --rows."
            )
        return labels.encode(y, len(y), name="y_train")[1][:, 0]

    def splits(self, x: Array, y: Array, rng: np.random.Generator) -> Iterator[tuple[str, Split]]:
        """The network's split for each of `CASES`."""
        model = mlp(x, y, (self.hidden,), "tanh", lam=self.lam, classes=np.unique(y), rng=rng)
        chosen = rng.choice(len(y), len(y) // 20, replace=False), y == rng.choice(np.unique(y))
        for case, rows in zip(CASES, chosen, strict=True):
            print(f"  forgetting: {case}", flush=True)
            yield case, split(model, rows)
