"""The eigenvectors of K_ff, along which GradDiff amplifies the residual (statement 12)."""

from dataclasses import dataclass

import numpy as np

from leverage.analysis.local import Local
from leverage.analysis.whitened import Whitened
from leverage.data.tables import Tabular, quality
from leverage.linalg.arrays import Array, frozen


@dataclass(frozen=True, eq=False, repr=False)
class Modes(Tabular):
    """From `Split.modes`: one entry for each mode, the largest eigenvalue first.

    With sample weights W these are the modes of W^½K_ffW^½ and of the residual W^½e⁻.

    Attributes:
        eigenvalues: λᵢ of K_ff. If the forget rows outnumber the features, the last mode stands
            for the whole null space of K_ff: it is the direction of the residual there.
        vectors: The orthonormal eigenvectors uᵢ as columns, with one row for each forget row.
        coefficients: cᵢ = uᵢᵀe⁻, with a column for each output if there are several.
        share: cᵢ² / ‖e⁻‖², which sums to 1.
        amplification: gᵢ = 1 / (1 − rho λᵢ / n); infinite for a mode that is unstable at this rho.

    >>> import leverage as lv
    >>> split = lv.split(lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False), [1])
    >>> modes = split.modes(0.75)
    >>> modes.eigenvalues, modes.amplification
    (array([2.]), array([4.]))
    """

    rho: float
    eigenvalues: Array
    vectors: Array
    coefficients: Array
    share: Array
    amplification: Array
    exact: bool = True

    @classmethod
    def _of(cls, local: Local, rho: float) -> "Modes":
        if not (local.exact and isinstance(local, Whitened)):
            raise TypeError(
                "Modes exist for ridge models only. Take the eigenvectors of split.K_ff instead."
            )
        local.check_kernel()
        roots = local.roots(local.white, local.weights)
        residual = np.sqrt(local.weights)[:, None] * local.delta
        vectors, singular, _ = np.linalg.svd(roots, full_matrices=False)
        rank = len(local.original._theta)  # a factor may have more columns than there are features
        vectors, singular = vectors[:, :rank], singular[:rank]
        if (spare := min(len(roots) - len(singular), residual.shape[1])) > 0:
            whole = np.linalg.qr(np.hstack([vectors, residual]))[0]
            vectors = np.hstack([vectors, whole[:, len(singular) :]])
        values = np.append(singular**2, np.zeros(max(spare, 0)))
        coefficients = vectors.T @ residual
        squares = np.square(coefficients).sum(axis=1)
        left = 1 - rho * values
        gain = np.divide(1, left, out=np.full(len(left), np.inf), where=left > 0)
        shown = local.original._shaped(coefficients)
        arrays = (local.original.n * values, vectors, shown, squares / (squares.sum() or 1.0), gain)
        return cls(rho, *map(frozen, arrays))  # type: ignore[arg-type]

    def _title(self) -> str:
        return f"Modes of K_ff at rho = {self.rho:g} ({quality(self.exact)})"

    def _columns(self) -> dict[str, Array]:
        return {
            "eigenvalue": self.eigenvalues,
            "amplification": self.amplification,
            "share": self.share,
        }
