"""Modules whose weights stay 4-bit."""

from fp4kit.nn.experts import Experts
from fp4kit.nn.linear import Linear

__all__ = ["Experts", "Linear"]
