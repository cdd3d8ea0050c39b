"""Small ridge problems, with each method's objective written out in the plainest way."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from scipy.special import expit

import leverage as lv

EPS = np.finfo(float).eps
THRESHOLD = 30


@dataclass
class Case:
    """The first m rows are forgotten. θ has the intercept in its first row."""

    X: np.ndarray
    y: np.ndarray
    w: np.ndarray
    m: int
    alpha: float
    intercept: bool

    def __post_init__(self):
        self.n = len(self.X)
        self.A = np.hstack([np.ones((self.n, int(self.intercept))), self.X])
        self.f, self.r = slice(self.m), slice(self.m, None)
        self.penalty = np.diag([0.0] * self.intercept + [self.alpha] * self.X.shape[1])
        self.H = self.gram(self.r) + self.penalty
        self.original, self.retrained = self.fit(slice(None)), self.fit(self.r)
        self.model = lv.ridge(
            self.X, self.y, self.alpha, intercept=self.intercept, sample_weight=self.w
        )
        self.split = lv.split(self.model, range(self.m))
        self.condition = np.linalg.cond(self.H) * len(self.H)

    def gram(self, rows, weight=1.0):
        return self.A[rows].T * (self.w[rows] * weight) @ self.A[rows]

    def fit(self, rows):
        right = self.A[rows].T * self.w[rows] @ self.y[rows]
        return np.linalg.solve(self.gram(rows) + self.penalty, right)

    def theta(self, model):
        return np.vstack([model.intercept, model.coef.T])[1 - self.intercept :]

    def residual(self, theta):
        return self.A[self.f] @ theta - self.y[self.f]

    def losses(self, theta):
        return np.square(self.residual(theta)).sum(axis=1) / 2

    def weights(self, method, theta):
        losses = self.losses(theta)
        if isinstance(method, lv.NPO):
            return 2 * expit(-method.beta * (losses - self.losses(self.original)))
        if isinstance(method, lv.SimNPO):
            return 2 * expit(-method.beta * (losses - method.gamma))
        return np.ones(self.m)

    def gradient(self, theta, rho, weights):
        """That of n (R − rho F)."""
        signed = self.w * np.append(-rho * weights, np.ones(self.n - self.m))
        return self.A.T * signed @ (self.A @ theta - self.y) + self.penalty @ theta

    def reach(self, rho, weights):
        """|H⁻¹AᵀS| |y|: rounding y moves θ by ε times this, however the rows cancel in θ."""
        signed = self.w * np.append(rho * weights, np.ones(self.n - self.m))
        return np.abs(np.linalg.solve(self.H, self.A.T * signed)) @ np.abs(self.y)

    def assert_close(self, value, expected, gain=1.0, size=None):
        """The error is under 30 · condition · gain · epsilon, relative to `size`."""
        size = np.abs(expected).max() if size is None else size
        assert np.abs(value - expected).max() <= THRESHOLD * self.condition * gain * EPS * size


def case(seed, n=30, d=4, c=1, m=5, alpha=1.0, intercept=True, weighted=False, offset=0.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * rng.uniform(0.5, 2, d) + offset
    y = X @ rng.normal(size=(d, c)) / d**0.5 + rng.normal(size=(n, c))
    w = rng.uniform(0.2, 3, n) if weighted else np.ones(n)
    return Case(X, y, w, m, alpha, intercept)


@st.composite
def cases(draw):
    n = draw(st.integers(4, 40))
    return case(
        draw(st.integers(0, 2**32)),
        n=n,
        d=draw(st.integers(1, 12)),
        c=draw(st.integers(1, 3)),
        m=draw(st.integers(1, n - 2)),
        alpha=10.0 ** draw(st.floats(-2, 2)),
        intercept=draw(st.booleans()),
        weighted=draw(st.booleans()),
        offset=draw(st.sampled_from([0.0, 3.0])),
    )


@st.composite
def preferences(draw):
    """NPO or SimNPO, as a function of rho and frozen."""
    beta = 10.0 ** draw(st.floats(-2, 1))
    if draw(st.booleans()):
        return lambda rho, **more: lv.NPO(rho, beta, **more)
    gamma = draw(st.floats(0, 2))
    return lambda rho, **more: lv.SimNPO(rho, beta, gamma, **more)
