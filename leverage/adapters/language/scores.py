"""Which examples unlearning will move, from their gradients at the original model."""

from dataclasses import dataclass

import numpy as np

from leverage.data.tables import Tabular, quality
from leverage.errors import PrecisionError
from leverage.linalg.arrays import Array, frozen
from leverage.linalg.factors import LowRank
from leverage.linalg.spectrum import Spectrum

CONDITION = 1e9
"""Past this condition number of the damped Fisher, fewer than six digits would be right."""


def leverages(gram: Array, m: int, damping: float) -> Array:
    """G H⁻¹ G_fᵀ for H = G_rᵀG_r/n + damping · I, from G Gᵀ with the m forget rows first.

    Only inner products matter, so any n × n matrix with the same Gram matrix can stand for G.
    """
    n = len(gram)
    # Scaling to unit length first keeps the digits of short gradients beside long ones.
    length = np.sqrt(np.diag(gram))
    unit = np.where(length > 0, length, 1.0)
    values, basis = Spectrum.of_matrix(gram / unit / unit[:, None])
    rows = length[:, None] * basis * np.sqrt(values)
    fisher = Spectrum.of(rows[m:] / np.sqrt(n))
    if (least := fisher.values[0] / CONDITION) > damping:
        raise PrecisionError(
            f"damping={damping:g} is lost in the rounding of the Fisher matrix. Use more than "
            f"{least:.3g}, or leave it out."
        )
    white = LowRank(fisher, damping).whiten(rows)
    return np.asarray(white @ white[:m].T)


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Tabular):
    """A ranking of m forget and n − m retained examples by how far they may end from retraining.

    With gᵢ the gradient of example i and H = Σ_r gᵢgᵢᵀ/n + damping · I, K_ij = gᵢᵀH⁻¹gⱼ. K is
    exact up to rounding. The score, learned · √leverage, is a heuristic: only its order counts.
    Arrays of shape (n,) hold the forget examples first, in the order given.

    Attributes:
        K: Shape (n, m).
        loss: ℓ under the original model, (n,).
        learned: How far fine-tuning lowered ℓ, or 0 if it did not, (n,).
        gradient_norm: ‖gᵢ‖₂, (n,).
        damping: The one used.

    >>> import numpy as np
    >>> gradients = np.array([[2.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    >>> scores = Scores.of(gradients @ gradients.T, 1, np.ones(3), np.full(3, 4.0), damping=2 / 3)
    >>> scores.leverage.round(6), scores.forget.round(6)
    (array([4., 2., 0.]), array([6.]))
    """

    K: Array
    loss: Array
    learned: Array
    gradient_norm: Array
    damping: float
    exact = False

    @classmethod
    def of(
        cls, gram: Array, m: int, loss: Array, pretrained: Array, damping: float | None = None
    ) -> "Scores":
        """From G Gᵀ and the losses after and before fine-tuning.

        The default damping is Σ‖gᵢ‖²/n², the mean of the n leading eigenvalues of GᵀG/n.
        """
        squares = np.diag(gram)
        if not (np.isfinite(squares).all() and squares.any()):
            raise ValueError(
                f"The largest squared gradient norm is {squares.max()}, so nothing can be ranked. "
                "Check that the trainable parameters reach the loss, and use float32."
            )
        damping = float(squares.mean() / len(gram)) if damping is None else damping
        learned = np.maximum(pretrained - loss, 0.0)
        K = leverages(gram, m, damping)
        return cls(frozen(K), frozen(loss), frozen(learned), frozen(np.sqrt(squares)), damping)

    @property
    def m(self) -> int:
        """The number of forget examples."""
        return int(self.K.shape[1])

    @property
    def leverage(self) -> Array:
        """Self leverage K_jj of a forget example, cross leverage ‖K_i·‖₂ of a retained one."""
        return np.concatenate([np.diag(self.K), np.linalg.norm(self.K[self.m :], axis=1)])

    @property
    def influence(self) -> Array:
        """Σⱼ K_ij / n: the first-order rise of ℓᵢ along the Newton step H⁻¹∇F, of shape (n,)."""
        return np.asarray(self.K.sum(axis=1) / len(self.K))

    @property
    def score(self) -> Array:
        """learned · √leverage, of shape (n,)."""
        return np.asarray(self.learned * np.sqrt(self.leverage))

    @property
    def forget(self) -> Array:
        """The self scores, of shape (m,)."""
        return self.score[: self.m]

    @property
    def retain(self) -> Array:
        """The cross scores, of shape (n − m,)."""
        return self.score[self.m :]

    def _title(self) -> str:
        return f"Examples by score, at damping {self.damping:.4g} ({quality(self.exact)})"

    def _columns(self) -> dict[str, Array]:
        position = np.arange(len(self.K))
        kept = position >= self.m
        columns = {"rows": np.where(kept, "retain", "forget"), "position": position - self.m * kept}
        for name in ("score", "leverage", "learned", "loss", "gradient_norm"):
            columns[name] = getattr(self, name)
        order = np.lexsort((-self.score, kept))
        return {name: values[order] for name, values in columns.items()}
