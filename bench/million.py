"""Time and peak memory of one forecast for a million parameters, on a GPU if there is one.

python bench/million.py [rows]
"""

import copy
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import leverage as lv

ROWS = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
FORGET, ALPHA = ROWS // 20, ROWS / 100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def trained(start, X, y, steps):
    """A copy after L-BFGS in float32."""
    module = copy.deepcopy(start)
    optimiser = torch.optim.LBFGS(
        module.parameters(), max_iter=steps, history_size=5, line_search_fn="strong_wolfe"
    )

    def objective():
        optimiser.zero_grad()
        penalty = sum(tensor.square().sum() for tensor in module.parameters())
        value = nn.functional.cross_entropy(module(X), y, reduction="sum") + ALPHA / 2 * penalty
        value.backward()
        return value.detach()

    optimiser.step(objective)
    return module


def peak():
    """In MiB, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10


def main():
    with np.load(Path(os.environ["LEVERAGE_DATA"]) / "mnist_70k.npz") as file:
        X = torch.tensor(file["x_train"][:ROWS], device=DEVICE).flatten(1) / 255
        y = torch.tensor(file["y_train"][:ROWS], device=DEVICE).long()
    torch.manual_seed(0)
    layers = nn.Linear(784, 1024), nn.Tanh(), nn.Linear(1024, 256), nn.Tanh(), nn.Linear(256, 10)
    original = trained(nn.Sequential(*layers).to(DEVICE), X, y, 150)
    retrained = trained(original, X[FORGET:], y[FORGET:], 350)
    before, start = peak(), time.perf_counter()
    model = lv.from_torch(original, (X, y), alpha=ALPHA)
    split = lv.split(model, range(FORGET), retrained=retrained)
    print(model, split.gap(lv.GradDiff(split.rho_max / 5)), sep="\n")
    print(f"{time.perf_counter() - start:.1f} s; peak {peak()} MiB, and {before} MiB in training")
    if DEVICE == "cuda":
        print(f"{torch.cuda.max_memory_allocated() // 2**20} MiB on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
