"""Loads and saves a diffusers model, such as Flux's transformer. Its files use the model's own names."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, shards, staging
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.errors import one_line
from fp4kit.checkpoints.read import without_quantisation
from fp4kit.checkpoints.write import Destination, Layers, write_checkpoint
from fp4kit.core import environment
from fp4kit.models.entries import entries_of
from fp4kit.models.intake import Intake
from fp4kit.models.layers import has_one_matrix
from fp4kit.models.layers.weight_uses import direct_users
from fp4kit.models.recipe import FP4Config
from fp4kit.models.selection import select, why_not_packed
from fp4kit.models.spill import Spill
from fp4kit.models.structure import owner_of, tensors_of

CLASS_KEY = "_class_name"


def skeleton(checkpoint: Checkpoint, kind: Any = None, **options: Any) -> Any:
    """Builds the checkpoint's model, with its parameters on the meta device."""
    diffusers = environment.require("diffusers", "diffusers", "this checkpoint")
    from accelerate import init_empty_weights

    stated = Section(checkpoint.config, checkpoint.folder / CONFIG_FILE)
    kind = kind or getattr(diffusers, stated.get(CLASS_KEY, str), None)
    if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
        raise stated.invalid(CLASS_KEY, f"must be a model that diffusers {diffusers.__version__} knows")
    try:
        with init_empty_weights():
            return kind.from_config(dict(stated.values), **options)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise CheckpointError(
            f"diffusers cannot build a model from it: {one_line(error)}", stated.file
        ) from error


def load_checkpoint(
    checkpoint: Checkpoint,
    name: str,
    device_map: Any,
    activations: str | None,
    trust_remote_code: bool,
    advance: Callable[[int], None] = lambda total: None,
    *,
    kind: Any = None,
    model_args: tuple[Any, ...] = (),
    quantization_config: FP4Config | None = None,
    spill: Spill | None = None,
    **options: Any,
) -> Any:
    """Takes the arguments of transformers' counterpart in `load.py`."""
    device, model = _one_device(device_map), skeleton(checkpoint, kind, **options)
    chosen = set(select(model, quantization_config).layers if quantization_config else ())
    checkpoint = dataclasses.replace(checkpoint, entries=dict(_fitted(checkpoint, model, chosen)))
    stored = {key: entry for key, entry in checkpoint.entries.items() if entry.scheme}
    intake = Intake(model, stored, activations, quantization_config, spill)
    if spill is not None:
        spill.sources = checkpoint.entries
    for key, held in tensors_of(model).items():
        keeps_fp32 = not set(key.split(".")).isdisjoint(model._keep_in_fp32_modules or ())
        dtype = (
            held.dtype if not held.is_floating_point() else torch.float32 if keeps_fp32 else checkpoint.dtype
        )
        tensor = checkpoint.entries[key].read().to(device, dtype)
        if intake.wants(key) or isinstance(held, torch.nn.Parameter):
            intake.take(key, tensor)
        else:
            setattr(model.get_submodule(owner_of(key)), key.rpartition(".")[2], tensor)
        advance(len(checkpoint.entries))
    if spill is None:
        # For the buffers that no file holds.
        model.to(device)
    intake.finish()
    model.register_to_config(_name_or_path=name)
    return model.eval()


def _one_device(device_map: Any) -> torch.device:
    places = (
        set(device_map.values())
        if isinstance(device_map, dict)
        else {"cpu" if device_map is None else device_map}
    )
    if len(places) > 1 or places & {"disk", "auto", "balanced", "balanced_low_0", "sequential"}:
        raise ValueError(
            f"a diffusers model loads on one device, and its pipeline offloads it; got {device_map!r}"
        )
    return torch.device(*places)


def _fitted(checkpoint: Checkpoint, model: Any, chosen: Container[str]) -> Iterator[tuple[str, Entry]]:
    """Checks and yields each entry. FP8 is expanded if its layer cannot hold it, or is to be quantised."""
    tensors, modules = tensors_of(model), dict(model.named_modules(remove_duplicate=False))
    users, kind = direct_users(modules), type(model).__name__
    for key in tensors.keys() - checkpoint.entries.keys():
        raise CheckpointError(f"is missing, and {kind} needs it", checkpoint.files[0], key)
    for key, entry in checkpoint.entries.items():
        if key not in tensors:
            raise entry.error(f"has no place in the {kind} that config.json describes")
        if entry.shape != tensors[key].shape:
            raise entry.error(
                f"has shape {list(entry.shape)}, but config.json calls for {list(tensors[key].shape)}"
            )
        layer = modules[owner_of(key)]
        reason = entry.scheme and (
            why_not_packed(layer, users) if has_one_matrix(layer) else "no Linear holds it"
        )
        if reason and entry.is_fp4:
            raise entry.error(f"is FP4, and cannot run, as {reason}")
        yield key, entry.expanded() if reason or (owner_of(key) in chosen and not entry.is_fp4) else entry


def save_checkpoint(
    model: Any, destination: Destination, tokenizer: Any = None, spill: Spill | None = None
) -> None:
    """Writes `model.safetensors`. diffusers alone looks for another name, and so raises."""
    if tokenizer is not None:
        raise ValueError("a diffusers model has no tokenizer; its pipeline saves that")
    config = without_quantisation(json.loads(model.to_json_string()))
    _check_not_source(destination, str(config.pop("_name_or_path", "")))
    entries = entries_of(model, destination.dialect, spill)
    embeddings = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    write_checkpoint(
        destination, list(entries.values()), config, Layers(embeddings=embeddings), lambda folder: None
    )


def _check_not_source(destination: Destination, source: str) -> None:
    """Refuses to replace the dense weights. `source` is the model's folder, or its pipeline's."""
    if os.path.isdir(source):
        patterns = [prefix + each for prefix in ("", "*/") for each in shards.OF_DIFFUSERS]
        staging.check_target(
            destination.path,
            destination.overwrite,
            [file for each in patterns for file in Path(source).glob(each)],
        )
