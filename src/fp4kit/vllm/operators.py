"""Operators that hide an FP4 layer from vLLM's compiler.

vLLM traces a model once with M symbolic, drops the guards, and caches the graph on disk by config. A weight's
scales decide which kernels can run it, and a config says nothing of them. So the graph gets only the weight's
codes, as an ordinary parameter, and the operator finds the layer by their address.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from fp4kit.ops import library, linear
from fp4kit.tensor import FP4Tensor
from fp4kit.vllm.parts import plain_parameter

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_for(layer: torch.nn.Module, weight: FP4Tensor) -> torch.nn.Parameter:
    """Returns the parameter by which the operators find the layer. It shares the weight's memory."""
    handle = plain_parameter(weight._codes.detach().view(torch.uint8))
    _layers[handle.data_ptr()] = layer
    return handle


def _linear(handle: Tensor, x: Tensor, bias: Tensor | None, n: int) -> Tensor:
    layer = _layers[handle.data_ptr()]
    return linear(x, layer.weight, bias, activations=layer.activations)


def _experts(handle: Tensor, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return _layers[handle.data_ptr()].forward(x, chosen, weights)


run_linear = library.define(
    "vllm_linear(Tensor handle, Tensor x, Tensor? bias, int n) -> Tensor",
    _linear,
    lambda handle, x, bias, n: x.new_empty((*x.shape[:-1], n)),
)
run_experts = library.define(
    "vllm_experts(Tensor handle, Tensor x, Tensor chosen, Tensor weights) -> Tensor",
    _experts,
    lambda handle, x, chosen, weights: x.new_empty(x.shape),
)
