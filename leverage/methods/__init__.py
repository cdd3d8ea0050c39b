"""Unlearning methods. Each says only how forget rows are weighted, or which directions may move."""

from typing import TypeAlias

from leverage.methods.newton import Newton
from leverage.methods.projected import Projected
from leverage.methods.reweighting import Reweighting

__all__ = ["Method", "Newton", "Projected", "Reweighting"]

Method: TypeAlias = Reweighting | Projected | Newton
