"""Layers that read the same input, as one product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import nn
from fp4kit.dispatch import concat
from fp4kit.ops.linear import linear
from fp4kit.tensor import FP4Tensor


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether a call of it does more than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def together(may_move: Callable[[], bool], *layers: Any) -> Callable[[Tensor], Sequence[Tensor]]:
    """Gives each layer's output, from one product if they are alike. The layers' values stay as they were.

    The first time, that moves their weights into one allocation, if `may_move()` allows it.
    """
    if not (_are_alike(layers) and (_lie_together(layers) or may_move())):
        return lambda x: [layer(x) for layer in layers]
    first, widths = layers[0], [layer.weight.shape[0] for layer in layers]
    bias = None if first.bias is None else torch.cat([layer.bias for layer in layers])
    if type(first) is torch.nn.Linear:
        dense = concat.concat_in_place([layer.weight for layer in layers]).view(sum(widths), -1)
        return lambda x: F.linear(x, dense, bias).split(widths, -1)
    weight = FP4Tensor(concat.concat_weights([layer.weight._packed for layer in layers]), first.weight.dtype)
    options = {"activations": first.activations, "input_scale": first.input_scale}
    return lambda x: linear(x, weight, bias, **options).split(widths, -1)


def _lie_together(layers: Sequence[Any]) -> bool:
    return concat.are_adjacent([getattr(layer.weight, "_codes", layer.weight) for layer in layers])


def _are_alike(layers: Sequence[Any]) -> bool:
    if any(type(layer) is not type(layers[0]) or is_intercepted(layer) for layer in layers):
        return False
    if type(layers[0]) not in (torch.nn.Linear, nn.Linear):
        return False
    if len({(layer.weight.dtype, layer.bias is None) for layer in layers}) > 1:
        return False
    if type(layers[0]) is torch.nn.Linear:
        return all(type(layer.weight) is torch.nn.Parameter for layer in layers)
    scales = (None if layer.input_scale is None else float(layer.input_scale) for layer in layers)
    treatments = {(layer.activations, scale) for layer, scale in zip(layers, scales, strict=True)}
    return len(treatments) == 1 and concat.can_concat([layer.weight._packed for layer in layers])
