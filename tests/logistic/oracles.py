"""Refits that share no code with the package."""

import numpy as np
from flint import arb, arb_mat, ctx

exactly = np.frompyfunc(lambda value: arb(float(value)), 1, 1)
midpoints = np.frompyfunc(lambda value: value.mid(), 1, 1)


def parameters(model, intercept=True):
    """θ of shape (p, c), from the public attributes."""
    return np.vstack([model.intercept, model.coef.T]) if intercept else model.coef.T


def design(X, intercept):
    X = np.asarray(X, dtype=float)
    return np.c_[np.ones(len(X)), X] if intercept else X


def expansion(a, codes, w, theta, alpha, free):
    """The gradient and Hessian over θ.ravel(), in the arithmetic of the arguments."""
    p, c = theta.shape
    z = a @ theta
    z = np.hstack([0 * z, z]) if c == 1 else z
    powers = np.exp(z - z[np.arange(len(z)), z.astype(float).argmax(axis=1), None])
    prob = (powers / powers.sum(axis=1, keepdims=True))[:, -c:]
    truth = (codes[:, None] == np.arange(z.shape[1]))[:, -c:].astype(int)
    penalty = np.kron(np.diag([int(j >= free) for j in range(p)]), np.eye(c, dtype=int)) * alpha
    if free and c > 1:
        penalty[:c, :c] += 1  # holds the sum of the intercepts at zero
    hessian = penalty.reshape(p, c, p, c).copy()
    for k in range(c):
        for m in range(c):
            hessian[:, k, :, m] += (a.T * (w * prob[:, k] * (int(k == m) - prob[:, m]))) @ a
    gradient = (a.T @ (w[:, None] * (prob - truth))).ravel() + penalty @ theta.ravel()
    return gradient, hessian.reshape(p * c, p * c)


def minimiser(X, y, start, alpha=1.0, intercept=True, sample_weight=None, classes=None):
    """Newton's method in 1,200 bits. The minimum is unique, so the start only saves time."""
    codes = np.searchsorted(np.unique(y) if classes is None else classes, y)
    w = np.ones(len(y)) if sample_weight is None else sample_weight
    with ctx.workprec(1200):
        a, w, theta = exactly(design(X, intercept)), exactly(w), exactly(start)
        for _ in range(40):
            gradient, hessian = expansion(a, codes, w, theta, arb(alpha), intercept is True)
            right = arb_mat(gradient[:, None].tolist())
            step = arb_mat(hessian.tolist()).solve(right, algorithm="approx")
            step = np.array(step.entries()).reshape(theta.shape)
            theta = midpoints(theta - step)
            sizes = np.r_[step.ravel(), (a @ step).ravel()].astype(float)
            if np.abs(sizes).max() < 1e-13:
                return theta.astype(float)
    raise AssertionError("The start is far from the minimum.")


def newton_step(X, y, theta, alpha=1.0, intercept=True, sample_weight=None):
    """For a well-conditioned problem too large for `minimiser`: θ's error, to first order."""
    codes = np.unique(y, return_inverse=True)[1]
    w = np.ones(len(y)) if sample_weight is None else sample_weight
    gradient, hessian = expansion(design(X, intercept), codes, w, theta, alpha, intercept is True)
    return np.linalg.solve(hessian, gradient)


def assert_refit(model, X, y, **options):
    """The model is the minimiser on these rows, and knows how far it is from it."""
    theta = parameters(model, options.get("intercept", True))
    truth = minimiser(X, y, theta, **options)
    assert np.abs(theta - truth).max() <= 1e-8 * max(1.0, np.abs(truth).max())
    distance = np.linalg.norm(theta - truth)
    assert distance <= 30 * model.distance_estimate, (distance, model.distance_estimate)
    assert (model.distance_bound is None) == (options.get("intercept", True) is True)
    if model.distance_bound is not None:
        assert distance <= model.distance_bound
