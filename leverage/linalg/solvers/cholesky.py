"""The normal equations, refined against the rows: the fastest fit for tall X."""

from dataclasses import replace

import numpy as np

from leverage.linalg.arrays import EPS, Array
from leverage.linalg.factors import cholesky
from leverage.linalg.gram import Gram
from leverage.linalg.problem import Problem
from leverage.linalg.solution import MAX_DEFECT, TOLERANCE, Solution
from leverage.linalg.solvers.base import ENTRY, FLOP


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
    goal = TOLERANCE / 2  # leave room for the rounding of later deletions
    if guess is not None:
        solution = solution.stepped(right - problem.penalty[:, None] * guess, residual, None)[0]
        # A second pass would leave a column noise of ε · residual.
        if solution.error <= goal and (solution.noise[0] <= 4 * EPS * residual).all():
            return solution
    return solution.refined(goal)


def cost(problem: Problem) -> float:
    n, p = problem.rows.shape[0], problem.size
    return 1.5e-4 + FLOP * p * p * (n + p / 2) + ENTRY * p * (6 * n + 4 * p)
