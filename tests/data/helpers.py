import numpy as np


def assert_same(model, other):
    """Equal to the accuracy that `forget` promises."""
    ours, theirs = (np.append(m.coef, m.intercept) for m in (model, other))
    assert np.abs(ours - theirs).max() <= 1e-11 * np.abs(theirs).max()
