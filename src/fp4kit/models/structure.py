"""Helpers that find a model's tensors, ties and layers by name."""

from __future__ import annotations

import sys
from collections.abc import Mapping

import torch
from torch import Tensor

from fp4kit.nn.experts import PROJECTIONS


def is_from_transformers(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def tensors_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Returns the state dict's tensors themselves: FP4 weights stay whole, and tied weights identical."""
    tensors = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                tensors[f"{prefix}.{name}".lstrip(".")] = tensor
    return tensors


def ties(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Maps each name to all the names of the same tensor."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {name: names[id(tensor)] for name, tensor in tensors.items()}


def weight_of(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")


def weight_names(layer: torch.nn.Module) -> tuple[str, ...]:
    """Returns the names of the weights of a Linear or an experts module, quantised or not."""
    return ("weight",) if isinstance(layer, torch.nn.Linear) else PROJECTIONS


def without_peft_wrappers(layer: str) -> str:
    """Returns a layer's name as it was before PEFT wrapped the layer."""
    return ".".join(piece for piece in layer.split(".") if piece not in ("base_layer", "original_module"))


def owner_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def size_of(model: torch.nn.Module) -> int:
    """Returns the size of the model's weights in bytes, with tied weights counted once."""
    return sum({id(tensor): tensor.nbytes for tensor in tensors_of(model).values()}.values())
