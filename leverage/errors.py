"""Numerical failures. Bad input raises `ValueError` or `TypeError` instead."""

from importlib import import_module
from typing import Any


class UnstableError(ArithmeticError):
    """The unlearning objective has no minimum at this rho.

    Attributes:
        rho_max: The limit; every rho below it is stable.

    >>> import leverage as lv
    >>> model = lv.ridge([[1.0], [1.0]], [0.0, 1.0], alpha=0, intercept=False)
    >>> try:
    ...     lv.split(model, [1]).gap(lv.GradDiff(2.0))
    ... except lv.UnstableError as error:
    ...     print(round(error.rho_max, 6))
    1.0
    """

    def __init__(self, message: str, rho_max: float) -> None:
        super().__init__(message, rho_max)
        self.rho_max = rho_max

    def __str__(self) -> str:
        return str(self.args[0])


class PrecisionError(ArithmeticError):
    """The question cannot be answered accurately from what the model holds.

    >>> import leverage as lv
    >>> lv.ridge([[1e-300], [2e-300]], [1e90, 2e90], alpha=0, intercept=False)
    Traceback (most recent call last):
    leverage.errors.PrecisionError: The coefficients lie outside the range of float64...
    """


def require(module: str, extra: str) -> Any:
    """Import an optional library, or name the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install leverage-unlearn with its "
            f"[{extra}] extra."
        ) from error
