"""What a dense model's Linears, embeddings and experts have in common: their weights, and being packed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4kit.models import embeddings, linears, stacks
from fp4kit.nn.state import FP4Module, change_class
from fp4kit.tensor import FP8Tensor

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
        if isinstance(weights[0], FP8Tensor):
            layer._dense_form = dense_form

    return adopt


@contextlib.contextmanager
def fp8_expanded(model: torch.nn.Module) -> Iterator[None]:
    """Makes the layers of an FP8 model dense, so that they can be quantised. Any that are not go back to FP8.

    Beside FP4 layers, FP8 ones were chosen for it, and are left alone.
    """
    layers: list[Any] = [each for each in model.modules() if isinstance(each, FP4Module)]
    weights = {layer: [getattr(layer, leaf) for leaf in weight_names(layer)] for layer in layers}
    is_fp8 = all(isinstance(each, FP8Tensor) for own in weights.values() for each in own)
    expanded: dict[int, Tensor] = {}

    def restore(layer: Any, adopt: Adopter) -> None:
        if not isinstance(layer, FP4Module):
            adopt(weights[layer], layer.activations, [None] * len(weights[layer]))
        elif getattr(layer, weight_names(layer)[0]) is not weights[layer][0]:
            vars(layer).pop("_stored_activations", None)

    with contextlib.ExitStack() as undo:
        for layer in (each for each in layers if is_fp8 and hasattr(each, "_dense_form")):
            dense_class, is_transposed = layer._dense_form
            change_class(layer, dense_class)
            for leaf, weight in zip(weight_names(layer), weights[layer], strict=True):
                if id(weight) not in expanded:
                    values = weight.dequantize()
                    expanded[id(weight)] = torch.nn.Parameter(
                        values.mT.contiguous() if is_transposed else values, False
                    )
                setattr(layer, leaf, expanded[id(weight)])
            undo.callback(restore, layer, adopter(layer))
        expanded.clear()
        yield
