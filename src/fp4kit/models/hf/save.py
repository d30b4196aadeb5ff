"""Writes a transformers model as a checkpoint: its entries, its config and its auxiliary files."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from fp4kit.checkpoints import aux_files, staging
from fp4kit.checkpoints.read import without_quantisation
from fp4kit.checkpoints.write import Destination, write_checkpoint
from fp4kit.models.entries import entries_of, kept_ties
from fp4kit.models.hf import names, readers
from fp4kit.models.hf.origin import Origin
from fp4kit.models.spill import Spill


def save_checkpoint(
    model: Any, destination: Destination, tokenizer: Any = None, spill: Spill | None = None
) -> None:
    staging.check_target(destination.path, destination.overwrite)
    entries = names.as_in_files(model, entries_of(model, destination.dialect, spill))
    origin, config = Origin(model), _config(model)
    if origin.skeleton is not None and origin.checkpoint and _is_same(config, _config(origin.skeleton)):
        # transformers respells a config's keys, and other readers know the source's.
        keys = origin.checkpoint.config.keys() & {"dtype", "torch_dtype"} or {"dtype"}
        config = origin.checkpoint.config | dict.fromkeys(keys, config["dtype"])
    cache_scales = origin.cache_scales()
    # Entries with no file do not start a new shard.
    entries += [dataclasses.replace(each, file=None) for each in origin.unused(config) + cache_scales]
    origin.check_target(destination.path, entries)
    layers = readers.layers_of(model, entries, config)
    add_aux_files = functools.partial(_add_aux_files, model, origin, tokenizer)
    write_checkpoint(destination, entries, config, layers, add_aux_files, bool(cache_scales))


def _config(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if model.all_tied_weights_keys.keys() - kept_ties(model):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return without_quantisation(json.loads(config.to_json_string()))


def _is_same(first: Any, second: Any) -> bool:
    """Compares two configs, apart from their dtypes and from private keys."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first == second
    keys = [key for key in first.keys() | second.keys() if key != "dtype" and not key.startswith("_")]
    return all(_is_same(first.get(key), second.get(key)) for key in keys)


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
