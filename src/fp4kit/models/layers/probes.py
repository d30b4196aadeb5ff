"""Runs a layer's own `forward` on small made-up tensors, to see what it computes.

The layer itself is not touched, and may be on the meta device. No random numbers are drawn.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def sample(*shape: int) -> Tensor:
    """Returns fp32 values of both signs and of every magnitude, so that a clamp shows wherever it is."""
    ramp = torch.arange(math.prod(shape), dtype=torch.float32, device="cpu").view(shape)
    return ramp.sin() * torch.exp2(ramp % 13 - 2)


def run(layer: Module, parameters: Mapping[str, Tensor | None], *inputs: Tensor, **attributes: Any) -> Any:
    """Returns the layer's output with these parameters and attributes, or None if it raises."""
    shell = copy.copy(layer)
    # Training mode shows any dropout.
    vars(shell).update(attributes, _parameters=dict(parameters), training=True)
    device = inputs[0].device
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False), device:
            return type(layer).forward(shell, *(each.clone() for each in inputs))
    # It is another library's code, on inputs that it may not expect.
    except Exception:
        return None


def agree(got: object, expected: Tensor) -> bool:
    """Returns whether `got` is a tensor like `expected`, and equal to it up to rounding."""
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((got - expected).abs().max() <= 16 * torch.finfo(got.dtype).eps * expected.abs().max())
