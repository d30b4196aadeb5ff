"""Chooses the kernels for a product over experts, and runs them."""

from fp4kit.dispatch.grouped.product import explain, input_gradient, linear

__all__ = ["explain", "input_gradient", "linear"]
