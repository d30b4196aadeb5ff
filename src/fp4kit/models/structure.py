"""Helpers that find a model's tensors, ties and layers by name."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp4kit.tensor import PackedTensor

Model = TypeVar("Model", bound=torch.nn.Module)


def is_from_transformers(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def is_from_diffusers(model: object) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def context_length(model: Any) -> int | None:
    """Returns the most positions that the model takes, if its config says."""
    config = model.config.get_text_config() if is_from_transformers(model) else None
    positions = getattr(config, "max_position_embeddings", None) or 0
    return positions if positions > 0 else None


def vocabulary_size(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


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


def ties_of(model: torch.nn.Module) -> dict[str, list[str]]:
    """Returns the model's `ties`, with those that transformers will make once it has loaded the weights."""
    tensors = tensors_of(model)
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if all(name in tensors and tensors[name].is_meta for name in (target, source)):
            tensors[target] = tensors[source]
    return ties(tensors)


def assign(model: torch.nn.Module, twins: Iterable[str], tensor: Tensor) -> None:
    """Makes the tensor one parameter under all these names, which transformers will not initialise."""
    parameter: Any = torch.nn.Parameter(tensor, type(tensor) is Tensor)
    parameter._is_hf_initialized = True
    for name in twins:
        setattr(model.get_submodule(owner_of(name)), name.rpartition(".")[2], parameter)


def empty(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Moves these weights to the meta device, and keeps their ties."""
    weights = {name: model.get_parameter(name) for name in names}
    for first, twins in ties(weights).items():
        if first == twins[0]:
            assign(model, twins, weights[first].detach().to("meta"))


def home_of(model: torch.nn.Module) -> torch.device:
    """Returns the device of the model's inputs."""
    return next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Compares two tensors, either of which may be packed. One on the meta device equals no other."""
    if first.is_meta or second.is_meta or isinstance(first, PackedTensor) != isinstance(second, PackedTensor):
        return False
    if not (isinstance(first, PackedTensor) and isinstance(second, PackedTensor)):
        return torch.equal(first.cpu(), second.cpu())
    parts = zip(*(each._portable().tensors.values() for each in (first, second)), strict=True)
    return repr(first) == repr(second) and all(torch.equal(*pair) for pair in parts)


def weight_of(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")


def without_peft_wrappers(layer: str) -> str:
    """Returns a layer's name as it was before PEFT wrapped the layer."""
    return ".".join(piece for piece in layer.split(".") if piece not in ("base_layer", "original_module"))


def owner_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def size_of(model: torch.nn.Module) -> int:
    """Returns the size of the model's weights in bytes, with tied weights counted once."""
    return sum({id(tensor): tensor.nbytes for tensor in tensors_of(model).values()}.values())
