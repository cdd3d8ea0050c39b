"""Each loss against its derivatives in many digits, entry by entry, however sure a row is."""

import mpmath
import numpy as np
import pytest

from leverage.linalg.arrays import EPS
from leverage.models.losses import loss_for
from tests.network.cases import THRESHOLD


@pytest.mark.parametrize("true", [0, 1])
@pytest.mark.parametrize("logits", [[0.5], [-40], [40], [1, -2, 0.5], [3, 45, -1], [-50, -9]])
def test_a_cross_entropy_keeps_its_digits(logits, true):
    z, y = np.array([logits], dtype=float), np.array([[true]])
    loss, c = loss_for(np.arange(2), len(logits)), len(logits)
    with mpmath.workdps(80):
        powers = np.array([mpmath.exp(v) for v in [0] * (c == 1) + logits])
        p = powers / powers.sum()
        value, delta = -mpmath.log(p[true]), (p - (np.arange(len(p)) == true))[-c:]
        B = (np.diag(p) - np.outer(p, p))[-c:, -c:].astype(float)
    unit = THRESHOLD * EPS
    np.testing.assert_allclose(loss.value(z, y), float(value), unit)
    np.testing.assert_allclose(loss.gradient(z, y)[0], delta.astype(float), unit)
    np.testing.assert_allclose(loss.curvature(z.repeat(c, 0))(np.eye(c)), B, unit)
    root = loss.root(z, np.eye(c)[None])[0]
    np.testing.assert_allclose(root.T @ root, B, 0, unit * np.abs(B).max())
