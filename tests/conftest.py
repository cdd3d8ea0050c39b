import sys

import pytest

SIZES = {"CACHED": 32, "BLOCK": 64, "KEPT": 64, "STORED": 64, "TINY": 0, "TERMS": 16}


@pytest.fixture
def small_blocks(monkeypatch):
    """Small problems are read in many blocks and batches, as large ones are."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("leverage.linalg.", "leverage.models.", "leverage.analysis.")):
            for constant in SIZES.keys() & vars(module).keys():
                monkeypatch.setattr(module, constant, SIZES[constant])
