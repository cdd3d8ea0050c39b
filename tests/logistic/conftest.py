"""Small problems, sent down the routes that large ones take."""

import pytest

from leverage.models.entropy import inverse, objective


@pytest.fixture(params=["newton", "secant", "damped", "iterated"])
def route(request, monkeypatch):
    """A factor for each step; a costly, sampled one over streamed rows; no QR; or no factor."""
    if request.param == "secant":
        monkeypatch.setattr(objective, "KEPT", 0)
        monkeypatch.setattr(objective, "STORED", 0)
        monkeypatch.setattr(inverse, "factor_costs", lambda _, k: (3e6 if k < 1e4 else 1e6, 1e6))
    elif request.param == "damped":
        monkeypatch.setattr(inverse, "orthogonal", lambda *_: False)
    elif request.param == "iterated":
        monkeypatch.setattr(inverse, "factorable", lambda _: False)
    return request.param
