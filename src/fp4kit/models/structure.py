"""What a model holds, by name."""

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
    """Its state dict, but with the tensors themselves: FP4 weights stay whole, and tied ones identical."""
    tensors = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                tensors[f"{prefix}.{name}".lstrip(".")] = tensor
    return tensors


def ties(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """For each name, all the names of its tensor."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {name: names[id(tensor)] for name, tensor in tensors.items()}


def weight_of(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")


def weight_names(layer: torch.nn.Module) -> tuple[str, ...]:
    """Those of a Linear or of a layer's experts, quantised or not."""
    return ("weight",) if isinstance(layer, torch.nn.Linear) else PROJECTIONS


def unwrapped(layer: str) -> str:
    """A layer's name as it was before PEFT put an adapter round it."""
    return ".".join(piece for piece in layer.split(".") if piece not in ("base_layer", "original_module"))


def owner_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def size_of(model: torch.nn.Module) -> int:
    """The bytes that its weights hold, with tied ones counted once."""
    return sum({id(tensor): tensor.nbytes for tensor in tensors_of(model).values()}.values())
