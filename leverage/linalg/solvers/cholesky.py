"""The normal equations, refined against the rows: the fastest fit for tall X."""

from dataclasses import replace

import numpy as np

from leverage.linalg.factors import cholesky
from leverage.linalg.gram import Gram
from leverage.linalg.problem import Problem
from leverage.linalg.solution import MAX_DEFECT, TOLERANCE, Solution
from leverage.linalg.solvers.base import ENTRY, FLOP


def fit(problem: Problem) -> Solution:
    gram, right, _ = problem.moments()
    factor = cholesky(gram, problem.penalty)
    scale = np.sqrt(gram.diagonal())
    solution = Solution.start(problem, "cholesky", factor.solve(right), factor, scale)
    # Squares this small have lost digits to underflow.
    if solution.defect > MAX_DEFECT or (scale**2 + problem.penalty).min() < 1e-280:
        raise np.linalg.LinAlgError("too ill-conditioned for the normal equations")
    # Stay under the tolerance, to leave room for the rounding of later deletions.
    return replace(solution, gram=Gram(gram, scale, solution.unit)).refined(TOLERANCE / 2)


def cost(problem: Problem) -> float:
    n, p = problem.rows.shape[0], problem.size
    return 1.5e-4 + FLOP * p * p * (n + p / 2) + ENTRY * p * (6 * n + 4 * p)
