"""Settings for every test, proof and doctest."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

_common = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", max_examples=25, derandomize=True, **_common)
settings.register_profile("long", max_examples=1000, print_blob=True, **_common)
settings.load_profile("quick")  # or: pytest --hypothesis-profile=long

# Test matrices are small, and the BLAS threads of parallel workers would only fight.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def data():
    """The folder of public reference data."""
    if "LEVERAGE_DATA" not in os.environ:
        pytest.skip("set LEVERAGE_DATA to the folder of reference data; see docs/developing.md")
    return Path(os.environ["LEVERAGE_DATA"])
