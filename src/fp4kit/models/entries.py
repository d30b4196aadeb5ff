"""Turns a model's tensors into a checkpoint's entries, wherever they are: in memory, offloaded or spilled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import CheckpointError, Entry, Scheme
from fp4kit.checkpoints.dialects import CompressedTensors, WritableDialect
from fp4kit.core.activations import without_auto
from fp4kit.models.spill import Spill
from fp4kit.models.structure import are_equal, owner_of, tensors_of, ties
from fp4kit.nn.offload import offloaded_tensors
from fp4kit.tensor import PackedTensor, QuantizedTensor


def entries_of(model: Any, dialect: type[WritableDialect] | None, spill: Spill | None) -> dict[str, Entry]:
    """Returns the entries to save, by the model's names. It omits ones that loading ties again."""
    tensors, modules = tensors_of(model), dict(model.named_modules(remove_duplicate=False))
    twins, restored = ties(tensors), kept_ties(model)
    if not any(isinstance(tensor, QuantizedTensor) for tensor in tensors.values()):
        raise CheckpointError(f"the {type(model).__name__} has no FP4 weights; call quantize_model first")
    entries, tied_to = {}, getattr(model, "all_tied_weights_keys", {})
    for name, tensor in tensors.items():
        if isinstance(tensor, PackedTensor) and not isinstance(tensor, QuantizedTensor):
            raise CheckpointError(f"is a {type(tensor).__name__}, which no dialect can express", tensor=name)
        # Other readers need both copies of tied Linears that are packed.
        is_embedding = isinstance(modules[owner_of(tied_to.get(name, name))], torch.nn.Embedding)
        is_restored = name in restored and (is_embedding or not isinstance(tensor, QuantizedTensor))
        if is_restored or name in (getattr(model, "_keys_to_ignore_on_save", None) or ()):
            continue
        layer = modules[owner_of(name)]
        read = (spill and spill.reader([name, *twins[name]], tensor)) or _reader(layer, name, tensor)
        entries[name] = _entry(dialect or CompressedTensors, name, tensor, layer, read)
    return entries


def kept_ties(model: Any) -> set[str]:
    """Returns the weights that transformers would tie to another on loading, and that still are tied."""
    tensors = tensors_of(model)

    def is_tied(names: tuple[str, str]) -> bool:
        first, second = (tensors[name] for name in names)
        if first is second or not (first.is_meta or second.is_meta):
            return first is second
        # accelerate gives each offloaded layer a parameter of its own.
        return are_equal(
            *(_reader(model.get_submodule(owner_of(name)), name, tensors[name])() for name in names)
        )

    return {target for target, _ in filter(is_tied, getattr(model, "all_tied_weights_keys", {}).items())}


def _reader(layer: Any, name: str, tensor: Tensor) -> Callable[[], Tensor]:
    # A copy, because safetensors refuses tensors that share memory.
    if not tensor.is_meta:
        return functools.partial(tensor.detach().to, "cpu", copy=True)
    if (offloaded := offloaded_tensors(layer)) is None:
        raise CheckpointError("has no values: it is on the meta device", tensor=name)
    return lambda: offloaded[name.rpartition(".")[2]].detach().to("cpu", tensor.dtype, copy=True)


def _entry(
    dialect: type[WritableDialect], name: str, tensor: Tensor, layer: Any, read: Callable[[], Tensor]
) -> Entry:
    shape = tuple(tensor.shape)
    if not isinstance(tensor, QuantizedTensor):
        return Entry(name, None, shape, str(tensor.dtype), tensor.nbytes, read)

    leaf = name.rpartition(".")[2]
    activations = without_auto(getattr(layer, "activations", None))
    input_scale = getattr(layer, getattr(layer, "_input_scales", {}).get(leaf, "input_scale"), None)
    kind, stored_scale = getattr(layer, "_stored_activations", {}).get(leaf, (None, None))
    if input_scale is None and activations in (None, kind) and dialect.can_express(tensor._format, kind):
        activations, input_scale = kind, stored_scale
    if activations == "nvfp4" and input_scale is None:
        cause = "has nvfp4 activations but no input_scale, and every dialect needs one"
        raise CheckpointError(cause, tensor=owner_of(name))
    input_rotation = tensor.rotation or getattr(layer, "input_rotation", None)
    scheme = Scheme(tensor._format, activations, input_rotation, getattr(layer, "output_rotation", None))
    scale = None if input_scale is None else input_scale.detach().float().cpu()
    return Entry(name, None, shape, tensor.format, tensor.nbytes, read, scheme, lambda: scale)
