"""Turns a model in memory into the entries, config and auxiliary files of a checkpoint."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import json
import math
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fp4kit import nn
from fp4kit.checkpoints import (
    Checkpoint,
    CheckpointError,
    Entry,
    Scheme,
    aux_files,
    carry_over,
    kv_cache,
    staging,
)
from fp4kit.checkpoints.config import CONFIG_FILE
from fp4kit.checkpoints.dialects import WritableDialect
from fp4kit.checkpoints.experts import SeparateExperts
from fp4kit.checkpoints.read import open_checkpoint, without_quantisation
from fp4kit.checkpoints.sources import Folder, Repository, locate
from fp4kit.checkpoints.write import Destination, write_checkpoint
from fp4kit.core.activations import without_auto
from fp4kit.models.hf import architecture, readers
from fp4kit.models.hf.weight_map import WeightMap
from fp4kit.models.structure import owner_of, tensors_of, ties
from fp4kit.tensor import FP4Tensor, PackedTensor


def save_checkpoint(model: Any, destination: Destination, tokenizer: Any) -> None:
    staging.check_target(destination.path, destination.overwrite)
    tensors = _distinct_tensors(model)
    if not any(isinstance(tensor, FP4Tensor) for tensor in tensors.values()):
        raise CheckpointError(f"the {type(model).__name__} has no FP4 weights; call quantize_model first")
    experts = {name: module for name, module in model.named_modules() if isinstance(module, nn.Experts)}
    others = {name: tensor for name, tensor in tensors.items() if owner_of(name) not in experts}
    reverted = _with_original_names(model, others)
    weight_map = WeightMap(model, reverted)
    holders = {
        name: weight_map.modules[owner_of(place.targets[0])] for name, place in weight_map.places.items()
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
    # Entries with no file do not start a new shard.
    entries += [dataclasses.replace(each, file=None) for each in origin.unused(config) + cache_scales]
    origin.check_target(destination.path, entries)
    layers = readers.layers_of(model, entries, config)
    add_aux_files = functools.partial(_add_aux_files, model, origin, tokenizer)
    write_checkpoint(destination, entries, config, layers, add_aux_files, bool(cache_scales))


def _distinct_tensors(model: Any) -> dict[str, Tensor]:
    """Returns the tensors to save. Like `save_pretrained`, it omits dense ones that loading ties again."""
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


def _with_original_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames the tensors as in the original files, which other loaders expect.

    Where that cannot be done, they keep the model's own names, which transformers also reads.
    """
    # Names are mapped by model type, and the config will be written under that of its class.
    if model.config.model_type != type(model.config).model_type:
        return tensors
    try:
        reverted = revert_weight_conversion(model, tensors)
    except NotImplementedError:
        # It would split or join an FP4 weight.
        return tensors
    # It also undoes a `key_mapping`, of which the next reader will know nothing.
    return tensors if WeightMap(model, reverted).unexpected_keys else reverted


def _original_name(model: Any, module: str) -> str:
    """Returns a module's name in the original files. It renames a dummy, as a real stack would be split."""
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
    activations, input_scale = (
        without_auto(getattr(layer, "activations", None)),
        getattr(layer, scale_name, None),
    )
    kind, stored_scale = getattr(layer, "_stored_activations", {}).get(leaf, (None, None))
    if input_scale is None and activations in (None, kind) and dialect.can_express(tensor.format, kind):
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
    return without_quantisation(json.loads(config.to_json_string()))


def _add_aux_files(model: Any, origin: Origin, tokenizer: Any, folder: Path) -> None:
    replaced = (aux_files.GENERATION_CONFIG, *(() if tokenizer is None else aux_files.TOKENIZER))
    origin.copy_aux_files(folder, replaced)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if model.can_generate():
        # Its `save_pretrained` refuses settings that run well, such as a temperature without sampling.
        model.generation_config.to_json_file(
            folder / aux_files.GENERATION_CONFIG, keys_to_pop=["compile_config"]
        )


# --- The checkpoint that the model came from, which may hold more than the model does


# The keys by which a config counts its draft layers, for multi-token prediction.
_DRAFT_COUNT = re.compile(r"num_nextn_predict_layers|mtp_num_\w*layers|num_mtp_(layers|modules)")


def remember_source(model: Any, source: Folder) -> None:
    """Records where the model came from, by a name that survives a change of directory."""
    path = str(source.folder.absolute() / (source.only or ""))
    model._fp4kit_source = (source.name, source.commit) if isinstance(source, Repository) else (path, None)


class Origin:
    """A model's source checkpoint. It is reopened on saving, so draft layers take no memory until then."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.source: Folder | None = None
        self.checkpoint: Checkpoint | None = None
        stated = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
        name, revision = getattr(model, "_fp4kit_source", stated)
        if not name:
            return
        revision = None if os.path.exists(name) else revision
        try:
            self.source = locate(name, revision)
        except CheckpointError as error:
            warnings.warn(
                f"fp4kit: the model's tokenizer and other files were not copied: {error}", stacklevel=4
            )
            return
        # transformers also loads what fp4kit does not open, such as pickles.
        with contextlib.suppress(CheckpointError):
            self.checkpoint = open_checkpoint(name, revision, tensors_only=True)

    def check_target(self, path: Path, entries: list[Entry]) -> None:
        """Raises if `path` is the source, unless the same FP4 weights are written and nothing is lost."""
        if self.source is None:
            return
        source = self.checkpoint
        is_same = source and _fp4_size(entries) == _fp4_size(list(source.entries.values()))
        if not (source and is_same and not carry_over.changes(source)):
            staging.check_target(path, True, source.files if source else [self.source.folder / CONFIG_FILE])

    def unused(self, config: dict[str, Any]) -> list[Entry]:
        """Returns the source's tensors that the model has no place for, such as draft layers.

        If they cannot be read, the draft layer counts in `config` are set to 0.
        """
        if (source := self.checkpoint) is None:
            if getattr(self._model, "_fp4kit_source", self._model.config.name_or_path):
                _clear_draft_counts(config)
            return []
        carry_over.warn_of_changes(source)
        try:
            # The model itself may be only a part of its source, or have another head.
            whole = architecture.skeleton(source, False)
        except CheckpointError:
            whole = self._model
        unexpected_keys = _unexpected_keys(source, whole)
        # A model with code of its own, or with more layers, may have a place for some.
        unplaced = WeightMap(self._model, unexpected_keys).unexpected_keys
        return [carry_over.carry_entry(each) for name, each in source.entries.items() if name in unplaced]

    def cache_scales(self) -> list[Entry]:
        return carry_over.cache_scales(self.checkpoint) if self.checkpoint else []

    def copy_aux_files(self, target: Path, replaced: tuple[str, ...]) -> None:
        if self.source is not None:
            names = self.source.find_aux_files(self.checkpoint.files if self.checkpoint else ())
            kept = [name for name in names if not aux_files.matches(name, replaced)]
            aux_files.copy(self.source.folder, kept, target)


def _unexpected_keys(source: Checkpoint, model: Any) -> list[str]:
    weight_map = WeightMap(model, source.entries)
    layers = SeparateExperts.among(source.entries.values())
    stacked = {owner: each for each in layers if (owner := weight_map.stack_for(each.layer))}
    used = {entry.name for each in stacked.values() for entry in each.members.values()}
    unexpected_keys = [
        name
        for name in weight_map.unexpected_keys
        if name not in used and not kv_cache.is_kv_cache_tensor(name)
    ]
    if any(owner_of(name) not in stacked for name in weight_map.missing()):
        # It was loaded under a `key_mapping`, so an unexpected key may be one of the model's own weights.
        return list(filter(weight_map.is_expected, unexpected_keys))
    return unexpected_keys


def _fp4_size(entries: list[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries if entry.scheme)


def _clear_draft_counts(config: dict[str, Any]) -> None:
    for section in (config, config.get("text_config") or {}):
        for key in [key for key, count in section.items() if count and _DRAFT_COUNT.fullmatch(key)]:
            section[key] = 0
            warnings.warn(
                f"fp4kit: {key} is now 0, since the source's draft layers cannot be read", stacklevel=5
            )
