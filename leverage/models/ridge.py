"""Ridge regression, from which rows are forgotten exactly."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import nan
from typing import Any, Self

from leverage.data import checks, sealed
from leverage.data.partitioned import Partitioned
from leverage.data.rows import Rows
from leverage.linalg import solvers
from leverage.linalg.arrays import Array
from leverage.linalg.problem import Frame, Problem
from leverage.linalg.solution import Solution
from leverage.linalg.solvers.base import Deletion
from leverage.linalg.solvers.iterative import Iterate
from leverage.models.base import CACHE, TRAINED
from leverage.models.linear import Linear


def _fields(solution: Solution) -> dict[str, Any]:
    frame = solution.problem.frame
    theta = frame.unshifted(solution.theta)
    theta[: frame.lead] += frame.y_shift
    return {
        "_rows": solution.problem.rows,
        "_theta": theta,
        "_solved": solution,
        "solver": solution.solver,
        # A row space is itself rounded, which no residual within it shows.
        "error": max(solution.error, min(solution.defect, 1.0) ** 2 if solution.space else 0.0),
    }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ridge(Linear):
    """A ridge model; see `ridge`.

    Attributes:
        solver: The route that gave the coefficients.
        error: Their estimated relative error.
    """

    solver: str = field(default="none", metadata=TRAINED)
    error: float = field(default=nan, metadata=TRAINED)
    _solved: Solution | None = field(default=None, metadata=CACHE)
    _loaded: Array | None = field(default=None, metadata=CACHE)  # the Gram matrix in its file

    @property
    def exact(self) -> bool:
        return self._origin is None

    def forget(
        self,
        rows: Any,
        *,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        solver: str = "auto",
    ) -> Self:
        """The model retrained without these rows, as accurate as a fit from the start.

        Args:
            rows: A boolean mask, or a collection of ids.
            X, y, sample_weight: For a loaded model, the values of just these rows, in any order.
            solver: The route to try first; see `ridge`.
        """
        return self._forgotten(*self._divide(rows, X, y, sample_weight), solver)

    def _forgotten(self, gone: Rows, rest: Rows, ranks: Array, solver: str) -> Self:
        return self._holding(self._without(gone, rest, ranks, solver), gone)

    def _without(
        self, gone: Rows, rest: Rows, ranks: Array, solver: str, solves: int = 0
    ) -> Solution:
        """The retained rows' solution, from which the caller wants so many further solves."""
        self._check_trained()
        checks.choice(solver, "solver", ("auto", *solvers.SOLVERS))
        before = self._at_hand
        if not len(gone):
            return before
        free = solver == "auto" and "_solution" not in vars(self)  # no factor was needed so far
        if isinstance(before, Iterate) and (solver == "cg" or (free and before.affords(solves))):
            after = solvers.fit(replace(before.problem, rows=rest), "cg")
            return replace(after, spent=before.spent) if isinstance(after, Iterate) else after
        before = self._solution
        lost, kept = (Problem(rows, self.alpha, before.problem.frame) for rows in (gone, rest))
        return solvers.forget(Deletion(before, lost, kept, ranks), solver)

    def _holding(self, solution: Solution, gone: Rows | None = None) -> Self:
        return replace(self, **_fields(solution))

    @cached_property
    def _solution(self) -> Solution:
        """With a stored factor, which conjugate gradients leave until it is needed."""
        solution = self._at_hand
        return solvers.fit(solution.problem) if isinstance(solution, Iterate) else solution

    @cached_property
    def _at_hand(self) -> Solution:
        """A pickle leaves out the factors, which remember forgotten rows; so build them again."""
        if self._solved is None and not self._rows.readable:
            sealed.absent(
                "Nor can it work from their sums, because X had more features than rows or than a "
                "dense factor can hold, or nearly dependent columns under too small an alpha"
            )
        problem = Problem(self._rows, self.alpha, Frame(self._lead))
        return self._solved or solvers.fit(problem, solvers.first(problem))

    def _state(self) -> str:
        claim = "exact to" if self.error < 1e-3 else "ill-conditioned: rounding error about"
        return f"solver={self.solver!r}, {claim} {self.error:.0e}"


def regression_rows(X: Any, y: Any, sample_weight: Any) -> tuple[Rows, bool]:
    """The caller's data as checked rows, and whether y is a flat vector."""
    if checks.is_dask(X) and not X.shape[-1] > X.shape[0]:  # wide X has no small reduction
        return Partitioned.of(X, y, sample_weight)
    checks.same_index(X=X, y=y, sample_weight=sample_weight)
    x = checks.matrix(X, "X")
    targets, flat = checks.targets(y, x.shape[0])
    return Rows.checked(X, x, targets, sample_weight), flat


def ridge(
    X: Any,
    y: Any,
    alpha: float | None = None,
    *,
    lam: float | None = None,
    intercept: bool = True,
    sample_weight: Any = None,
    solver: str = "auto",
) -> Ridge:
    """Minimise Σ wᵢ‖xᵢ·coef + intercept − yᵢ‖² + alpha‖coef‖², as scikit-learn's `Ridge` does.

    Args:
        X: Shape (n, d), tall or wide; dense, SciPy sparse or Dask. It is not copied. If it changes
            later, the model refuses whatever needs a changed row.
        y: Shape (n,) or (n, outputs).
        alpha: The penalty on the summed loss, 1 by default. With 0 this is least squares, and
            where that has many solutions, the one with the least ‖coef‖.
        lam: The penalty on the mean loss instead: alpha = n · lam.
        intercept: Whether to fit an intercept. It is not penalised.
        sample_weight: Shape (n,), none negative.
        solver: The route to try first: "cholesky", "dual" (for d > n), "cg" (for sparse X), "qr"
            or "svd", and for `forget` also "woodbury" or "downdate". "auto" takes the cheapest.
            Any of them gives way to a slower one where it would lose digits; `model.solver` says
            which ran.

    >>> import leverage as lv
    >>> model = lv.ridge([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 0.0], alpha=2.0)
    >>> model.coef.round(6), model.forget([3]).coef.round(6)
    (array([-0.071429]), array([1.]))
    """
    rows, flat = regression_rows(X, y, sample_weight)
    alpha = checks.penalty(alpha, lam, len(rows))
    frame = Frame(int(checks.flag(intercept, "intercept")))
    checks.choice(solver, "solver", ("auto", *solvers.SOLVERS))
    problem = Problem(rows, alpha, frame)
    with rows.unwatched():
        solution = solvers.fit(problem, solvers.first(problem, solver))
    return Ridge(alpha=alpha, columns=checks.columns_of(X), _flat=flat, **_fields(solution))
