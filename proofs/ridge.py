"""Ridge regression of any size: its objectives, their solutions, the notation, and an example."""

import numpy as np
import sympy as sp

import leverage as lv
from proofs.algebra import square, stationary
from proofs.values import Values

n, m, d, a = sp.symbols("n m d a", integer=True, positive=True)
lam, rho = sp.symbols("lambda rho", positive=True)
s = rho / n

X_r, y_r = sp.MatrixSymbol("X_r", n - m, d), sp.MatrixSymbol("y_r", n - m, 1)
X_f, y_f = sp.MatrixSymbol("X_f", m, d), sp.MatrixSymbol("y_f", m, 1)
X_a = sp.MatrixSymbol("X_a", a, d)
theta = sp.MatrixSymbol("theta", d, 1)
I_d, I_m = sp.Identity(d), sp.Identity(m)

# The objectives. The three models come from differentiating them, and from nothing else.
R = square(X_r * theta - y_r) / (2 * n) + lam / 2 * square(theta)
F = square(X_f * theta - y_f) / (2 * n)
original = stationary(R + F, theta)
retrained = stationary(R, theta)
unlearned = stationary(R - rho * F, theta)
gap = X_a * (unlearned - retrained)

# The notation in which the statements are made.
H_r = X_r.T * X_r / n + lam * I_d
H = H_r + X_f.T * X_f / n
M = H_r - s * X_f.T * X_f
K_ff, K_rf, K_af = (rows * H_r.I * X_f.T for rows in (X_f, X_r, X_a))
P = X_f * H.I * X_f.T / n
e_plus, e_minus = X_f * original - y_f, X_f * retrained - y_f

# Any two vectors; and, under the hypothesis MODE, an eigenvector u of K_ff with eigenvalue κ.
v, u = sp.MatrixSymbol("v", d, 1), sp.MatrixSymbol("u", m, 1)
kappa = sp.Symbol("kappa", nonnegative=True)
MODE = K_ff * u - kappa * u

# Seven rows of three features, of which the first two are forgotten; and four new rows.
X = np.array([[2, -1, 1], [1, 3, -2], [3, 1, 0], [-1, 2, 1], [0, 1, -1], [2, 2, 3], [1, 0, 1.0]])
y = np.array([4, -3, 1, 2, 0, -1, 3.0])
NEW = np.array([[1, 1, 1], [0, -2, 1], [3, 0, -1], [2, 1, 0.0]])
FORGET, LAM, RHO = [0, 1], 0.5, 0.25
at = Values({n: 7, m: 2, d: 3, a: 4, lam: LAM, rho: RHO, X_a: NEW})
at |= {X_f: X[:2], y_f: y[:2], X_r: X[2:], y_r: y[2:]}


def shipped(X=X, y=y, rows=FORGET, **options):
    """The package's split of the example, or of other rows."""
    return lv.split(lv.ridge(X, y, **{"lam": LAM, "intercept": False} | options), rows)


def two_rows():
    """The package's split with R = θ²/4 and F = (θ − 1)²/4."""
    return shipped([[1.0], [1.0]], [0.0, 1.0], [1], lam=0)


def energy(w):
    """wᵀH_r w, written as a sum of squares: it is positive unless w = 0 (statement 3)."""
    return square(X_r * w) / n + lam * square(w)
