import numpy as np
import pytest


@pytest.fixture
def X():
    """Small whole numbers, which every numeric type holds exactly."""
    return np.random.default_rng(0).integers(0, 9, size=(40, 4)).astype(float)


@pytest.fixture
def y():
    return np.random.default_rng(1).integers(0, 9, size=40).astype(float)
