"""Dense layers that multiply by one matrix: `torch.nn.Linear`, its subclasses, and GPT-2's `Conv1D`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import nn
from fp4kit.models.layers import probes
from fp4kit.nn.subclasses import fp4_subclass
from fp4kit.ops.quantize import quantize

_PROBE_N, _PROBE_K = 3, 32


def is_conv1d(module: object) -> bool:
    """Returns whether this is a `Conv1D`, or was one. It is a Linear that holds its weight as [K, N]."""
    return "nf" in vars(module) and getattr(module, "weight", torch.empty(0)).dim() == 2


def is_linear(module: object) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def is_transposed(module: object) -> bool:
    return not isinstance(module, torch.nn.Linear) and is_conv1d(module)


def features(layer: Any) -> tuple[int, int]:
    """Returns N and K."""
    if is_transposed(layer):
        return layer.nf, len(layer.weight)
    return layer.out_features, layer.in_features


def is_plain(layer: Any) -> bool:
    """Returns whether the layer's forward pass is `F.linear`, however it is written."""
    if type(layer).forward is torch.nn.Linear.forward:
        return True
    for dtype in (torch.float32, torch.bfloat16):
        x, weight = probes.sample(2, 2, _PROBE_K).to(dtype), probes.sample(_PROBE_N, _PROBE_K).cos().to(dtype)
        bias = None if getattr(layer, "bias", None) is None else x[0, 0, -_PROBE_N:].flip(0) * 1024
        parameters = {"weight": weight.T if is_transposed(layer) else weight, "bias": bias}
        got = probes.run(layer, parameters, x, in_features=_PROBE_K, out_features=_PROBE_N, nf=_PROBE_N)
        if not probes.agree(got, F.linear(x, weight, bias)):
            return False
    return True


def fp4_class(layer: Any) -> type[nn.Linear] | None:
    """Returns the class that the layer gets with an FP4 weight, or None if it cannot have one."""
    if type(layer) is torch.nn.Linear:
        return nn.Linear
    if layer.state_dict().keys() - {"weight", "bias"}:
        return None
    if is_transposed(layer):
        return nn.Linear if is_plain(layer) else None
    own: type = type(layer)
    if is_plain(layer):
        return fp4_subclass(own, False)
    return fp4_subclass(own, True) if _runs_on_fp4(layer) else None


def _runs_on_fp4(layer: Any) -> bool:
    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    n, k = features(layer)
    if k % 16:
        return False
    parameters = {"weight": quantize(empty(n, k)), "bias": None if layer.bias is None else empty(n)}
    return probes.run(layer, parameters, empty(1, 2, k)) is not None
