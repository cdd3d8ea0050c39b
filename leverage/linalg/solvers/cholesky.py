"""The normal equations, refined against the rows: the fastest fit for tall X."""

from dataclasses import replace

import numpy as np

from leverage.linalg.arrays import EPS, Array
from leverage.linalg.factors import cholesky
from leverage.linalg.gram import Gram
from leverage.linalg.problem import Problem
from leverage.linalg.solution import MAX_DEFECT, TOLERANCE, Solution
from leverage.linalg.solvers.base import ENTRY, FLOP

GOAL = TOLERANCE / 2
"""This leaves room for the rounding of later deletions."""


def _sharpened(solution: Solution) -> Solution:
    """For where plain sums round too much, as with full one-hot columns under a small penalty."""
    descent, residual, lost = solution.problem.long_descent(solution.theta)
    used = solution.scale > 0
    # Only the penalty acts on a constant column, so its coefficient stays exactly 0.
    descent[~used] = -solution.problem.alpha * solution.theta[~used]
    summed = (lost[used] / solution.scale[used, None]).max(axis=0, initial=0.0)
    solution = solution.stepped(descent, residual, None, summed)[0]
    return solution if solution.error <= GOAL else solution.refined(GOAL, plain=False)


def _guess(part: Problem) -> Array | None:
    gram, right, _ = part.moments()
    try:
        theta = cholesky(gram, part.penalty).solve(right)
    except np.linalg.LinAlgError:
        return None
    return theta if np.isfinite(theta).all() else None


def fit(problem: Problem) -> Solution:
    """From a good guess, the pass that builds the Gram matrix is the correction too."""
    guess = problem.pilot(_guess)
    gram, right, residual = problem.moments(guess)
    factor = cholesky(gram, problem.penalty)
    scale = np.sqrt(gram.diagonal())
    theta = factor.solve(right) if guess is None else guess
    solution = Solution.start(problem, "cholesky", theta, factor, scale)
    # Squares this small have lost digits to underflow.
    if solution.defect > MAX_DEFECT or (scale**2 + problem.penalty).min() < 1e-280:
        raise np.linalg.LinAlgError("too ill-conditioned for the normal equations")
    solution = replace(solution, gram=Gram(gram, scale, solution.unit))
    if guess is not None:
        solution = solution.stepped(right - problem.penalty[:, None] * guess, residual, None)[0]
        # A second pass would leave a column noise of ε · residual.
        if solution.error <= GOAL and (solution.noise[0] <= 4 * EPS * residual).all():
            return solution
    else:
        residual = np.sqrt(np.abs(residual**2 - np.einsum("ij,ij->j", theta, right)))
    if replace(solution, noise=np.array([EPS * residual, 0 * residual])).error <= GOAL:
        return solution.refined(GOAL)
    return _sharpened(solution)


def cost(problem: Problem) -> float:
    n, p = problem.rows.shape[0], problem.size
    return 1.5e-4 + FLOP * p * p * (n + p / 2) + ENTRY * p * (6 * n + 4 * p)
