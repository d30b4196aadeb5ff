"""Modules whose weights stay 4-bit."""

from fp4kit.nn.experts import Experts
from fp4kit.nn.linear import Linear
from fp4kit.nn.parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "Experts", "Linear", "RowParallelLinear"]
