"""What a dense model's Linears, embeddings and experts have in common: their weights, and being packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4kit.models.layers import embeddings, linears, stacks

# Gives a layer its packed weights, its `activations` and an input scale for each weight.
Adopter = Callable[[Sequence[Any], str | None, Sequence[Tensor | None]], None]


def has_one_matrix(layer: object) -> bool:
    return linears.is_linear(layer) or isinstance(layer, torch.nn.Embedding)


def weight_names(layer: torch.nn.Module) -> tuple[str, ...]:
    """Returns the names of the weights of a Linear, an embedding or an experts module, quantised or not."""
    return ("weight",) if has_one_matrix(layer) else stacks.projections(layer)


def _is_transposed(layer: Any) -> bool:
    return stacks.is_transposed(layer) if stacks.is_stack(layer) else linears.is_transposed(layer)


def to_nk_order(layer: Any, stored: Tensor) -> Tensor:
    """Converts a weight from a dense layer's own order to [..., N, K], or back."""
    return stored.mT if _is_transposed(layer) else stored


def adopter(layer: Any) -> Adopter:
    """Returns the function that turns the layer into fp4kit's, in place.

    It examines the layer now, while the weights have their dense shapes.
    """
    dense_form = type(layer), _is_transposed(layer)
    is_embedding, is_linear = isinstance(layer, torch.nn.Embedding), linears.is_linear(layer)
    find: Any = (
        embeddings.packed_class
        if is_embedding
        else linears.fp4_class
        if is_linear
        else stacks.replacement_for
    )
    kind = find(layer)

    def adopt(weights: Sequence[Any], activations: str | None, scales: Sequence[Any]) -> None:
        if is_embedding:
            kind._adopt(layer, weights[0])
        elif is_linear:
            layer.out_features, layer.in_features = weights[0].shape
            kind._adopt(layer, weights[0], activations, scales[0])
        else:
            experts, gating, output_norm = kind
            experts._adopt(layer, weights, gating, activations, scales)._output_norm = output_norm
        layer._dense_form = dense_form

    return adopt
