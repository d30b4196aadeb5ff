"""A model in memory as the entries, config and companions of a checkpoint."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fp4kit import nn
from fp4kit.checkpoints import CheckpointError, Entry, Scheme, companions, reading, staging, writing
from fp4kit.checkpoints.dialects import WritableDialect
from fp4kit.checkpoints.writing import Destination
from fp4kit.models.hf import readers
from fp4kit.models.hf.origin import Origin
from fp4kit.models.hf.placement import Placement
from fp4kit.models.structure import owner_of, tensors_of, ties
from fp4kit.tensor import FP4Tensor, PackedTensor


def save(model: Any, destination: Destination, tokenizer: Any) -> None:
    staging.check_target(destination.path, destination.overwrite)
    tensors = _distinct_tensors(model)
    if not any(isinstance(tensor, FP4Tensor) for tensor in tensors.values()):
        raise CheckpointError(f"the {type(model).__name__} has no FP4 weights; call quantize_model first")
    experts = {name: module for name, module in model.named_modules() if isinstance(module, nn.Experts)}
    others = {name: tensor for name, tensor in tensors.items() if owner_of(name) not in experts}
    reverted = _as_in_the_original_files(model, others)
    placement = Placement(model, reverted)
    holders = {
        name: placement.modules[owner_of(place.targets[0])] for name, place in placement.places.items()
    }
    entry = functools.partial(_entry, destination.dialect)
    entries = [entry(name, tensor, holders.get(name)) for name, tensor in reverted.items()]
    for name, module in experts.items():
        layer = name if reverted is others else _original_name(model, name)
        entries += [
            entry(f"{layer}.{leaf}", each.detach(), module) for leaf, each in module.named_parameters()
        ]
    origin, config = Origin(model), _config(model)
    cache_scales = origin.cache_scales()
    # With no file of their own, they start no shard.
    entries += [dataclasses.replace(each, file=None) for each in origin.unused(config) + cache_scales]
    origin.check_target(destination.path, entries)
    layers = readers.layers_of(model, entries, config)
    add_companions = functools.partial(_add_companions, model, origin, tokenizer)
    writing.write(destination, entries, config, layers, add_companions, bool(cache_scales))


def _distinct_tensors(model: Any) -> dict[str, Tensor]:
    """A dense tensor that transformers will tie on loading is left out, as `save_pretrained` leaves it."""
    tensors = tensors_of(model)
    twins, declared = ties(tensors), model.all_tied_weights_keys
    kept = {}
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise CheckpointError("has no values: it is offloaded, or on the meta device", tensor=name)
        if isinstance(tensor, PackedTensor) and not isinstance(tensor, FP4Tensor):
            raise CheckpointError(f"is a {type(tensor).__name__}, which no dialect can express", tensor=name)
        is_restored = declared.get(name) in twins[name] and not isinstance(tensor, FP4Tensor)
        if not is_restored and name not in (model._keys_to_ignore_on_save or ()):
            kept[name] = tensor.detach()
    return kept


def _as_in_the_original_files(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Other loaders expect those names. Where they cannot be had, transformers reads the model's own too."""
    # Names are mapped by model type, and the config will be written under that of its class.
    if model.config.model_type != type(model.config).model_type:
        return tensors
    try:
        reverted = revert_weight_conversion(model, tensors)
    except NotImplementedError:
        # It would split or join an FP4 weight.
        return tensors
    # It also undoes a `key_mapping`, of which the next reader will know nothing.
    return tensors if Placement(model, reverted).strays else reverted


def _original_name(model: Any, module: str) -> str:
    """Asked of a stand-in, since transformers would split a stack as it renamed it."""
    (key,) = revert_weight_conversion(model, {f"{module}.stand_in": torch.empty(0)})
    return owner_of(key)


def _entry(dialect: type[WritableDialect], name: str, tensor: Tensor, layer: Any) -> Entry:
    # A copy, because safetensors refuses tensors that share memory.
    read = functools.partial(tensor.to, "cpu", copy=True)
    shape = tuple(tensor.shape)
    if not isinstance(tensor, FP4Tensor):
        return Entry(name, None, shape, str(tensor.dtype), tensor.nbytes, read)

    leaf = name.rpartition(".")[2]
    scale_name = nn.Experts._input_scales.get(leaf, "input_scale")
    activations, input_scale = getattr(layer, "activations", None), getattr(layer, scale_name, None)
    kind, stored_scale = getattr(layer, "_stored_activations", {}).get(leaf, (None, None))
    if input_scale is None and activations in (None, kind) and dialect.can_state(tensor.format, kind):
        activations, input_scale = kind, stored_scale
    if activations == "nvfp4" and input_scale is None:
        cause = "has nvfp4 activations but no input_scale, and every dialect needs one"
        raise CheckpointError(cause, tensor=owner_of(name))
    input_rotation = tensor.rotation or getattr(layer, "input_rotation", None)
    scheme = Scheme(tensor.format, activations, input_rotation, getattr(layer, "output_rotation", None))
    scale = None if input_scale is None else input_scale.detach().float().cpu()
    return Entry(name, None, shape, tensor.format, tensor.nbytes, read, scheme, lambda: scale)


def _config(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    tensors = tensors_of(model)
    if any(tensors[target] is not tensors[source] for target, source in model.all_tied_weights_keys.items()):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return reading.without_quantisation(json.loads(config.to_json_string()))


def _add_companions(model: Any, origin: Origin, tokenizer: Any, folder: Path) -> None:
    replaced = (companions.GENERATION_CONFIG, *(() if tokenizer is None else companions.TOKENIZER))
    origin.copy_companions(folder, replaced)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if model.can_generate():
        # Its `save_pretrained` refuses settings that run well, such as a temperature without sampling.
        model.generation_config.to_json_file(
            folder / companions.GENERATION_CONFIG, keys_to_pop=["compile_config"]
        )
