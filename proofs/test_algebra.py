"""The tools of the proofs accept what is true and nothing that is false."""

import numpy as np
import pytest
import sympy as sp

from proofs.algebra import Symmetric, hessian, proved, square, stationary
from proofs.values import Values

k, j = sp.symbols("k j", integer=True, positive=True)
A, B, S = sp.MatrixSymbol("A", k, k), sp.MatrixSymbol("B", k, k), Symmetric("S", k, k)
Q, x, b = sp.MatrixSymbol("Q", k, j), sp.MatrixSymbol("x", k, 1), sp.MatrixSymbol("b", k, 1)
I_k, I_j = sp.Identity(k), sp.Identity(j)
at = Values({k: 2, j: 1, A: [2, 1, 0, 3], B: [1, 4, 2, 1], S: [2, 1, 1, 5], Q: [0.6, 0.8]})
ORTHONORMAL = [Q.T * Q - I_j]


@pytest.mark.parametrize(
    ("left", "right", "wrong"),
    [
        ((A + B) ** 2, A**2 + A * B + B * A + B**2, A**2 + 2 * A * B + B**2),
        (sp.Transpose(A * S), S * A.T, S * A),
        (sp.Inverse(A * B), B.I * A.I, A.I * B.I),
        (A.I - B.I, A.I * (B - A) * B.I, A.I * (A - B) * B.I),
        ((I_k + A * B).I * A, A * (I_k + B * A).I, A * (I_k + A * B).I),
        (sp.Transpose((A + S).I), (A.T + S).I, (A + S).I),
        (Q * Q.T * Q * Q.T, Q * Q.T, I_k),
    ],
    ids=["square", "transpose", "inverse", "resolvent", "push", "symmetry", "projection"],
)
def test_an_identity_is_proved_and_its_false_twin_is_not(left, right, wrong):
    assert proved(left, right, given=ORTHONORMAL)
    assert at.same(left, right)
    assert not proved(left, wrong, given=ORTHONORMAL)
    assert at.different(left, wrong)


def test_a_hypothesis_is_used_only_when_given():
    assert not proved(Q * Q.T * Q, Q)


def test_a_scalar_that_may_be_zero_is_not_cancelled():
    real, positive = sp.Symbol("r", real=True), sp.Symbol("p", positive=True)
    assert proved(A, given=[positive * A])
    assert not proved(A, given=[real * A])


def test_least_squares_is_solved_from_its_objective():
    objective = square(A * x - b) / 2
    assert proved(hessian(objective, x), A.T * A)
    assert (at | {b: [1, 2]}).same(stationary(objective, x), np.linalg.solve(at(A), [1, 2]))
