"""What the Linears and the experts of a dense model have in common: their weights, and turning into FP4."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4kit.models import linears, stacks

# Gives a layer its FP4 weights, its `activations` and an input scale for each weight.
Adopter = Callable[[Sequence[Any], str | None, Sequence[Tensor | None]], None]


def weight_names(layer: torch.nn.Module) -> tuple[str, ...]:
    """Returns the names of the weights of a Linear or an experts module, quantised or not."""
    return ("weight",) if linears.is_linear(layer) else stacks.projections(layer)


def to_nk_order(layer: Any, stored: Tensor) -> Tensor:
    """Converts a weight from a dense layer's own order to [..., N, K], or back."""
    is_transposed = stacks.is_transposed(layer) if stacks.is_stack(layer) else linears.is_transposed(layer)
    return stored.mT if is_transposed else stored


def adopter(layer: Any) -> Adopter:
    """Returns the function that turns the layer into FP4, in place.

    It examines the layer now, while the weights have their dense shapes.
    """
    if not linears.is_linear(layer):
        experts, gating, output_norm = stacks.replacement_for(layer)

        def adopt_experts(weights: Sequence[Any], activations: str | None, scales: Sequence[Any]) -> None:
            experts._adopt(layer, weights, gating, activations, scales)._output_norm = output_norm

        return adopt_experts

    kind = linears.fp4_class(layer)

    def adopt_linear(weights: Sequence[Any], activations: str | None, scales: Sequence[Any]) -> None:
        assert kind is not None
        layer.out_features, layer.in_features = weights[0].shape
        kind._adopt(layer, weights[0], activations, scales[0])

    return adopt_linear
