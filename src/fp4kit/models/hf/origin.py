"""`Origin`: the checkpoint that a model came from, which may hold more than the model does."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from pathlib import Path
from typing import Any

from fp4kit.checkpoints import (
    Checkpoint,
    CheckpointError,
    Entry,
    aux_files,
    carry_over,
    drafts,
    kv_cache,
    staging,
)
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.experts import SeparateExperts
from fp4kit.checkpoints.read import declares_fp4, open_checkpoint
from fp4kit.checkpoints.sources import Folder, Repository, locate
from fp4kit.checkpoints.weights import FP8
from fp4kit.models.hf import architecture
from fp4kit.models.hf.weight_map import WeightMap
from fp4kit.models.structure import owner_of
from fp4kit.tensor import FP4Tensor


def remember_source(model: Any, source: Folder) -> None:
    """Records where the model came from, by a name that survives a change of directory."""
    path = str(source.folder.absolute() / (source.only or ""))
    model._fp4kit_source = (source.name, source.commit) if isinstance(source, Repository) else (path, None)
    if isinstance(source, Repository):
        # A token must not end up in a pickle.
        model._fp4kit_where = {"subfolder": source.subfolder} | {
            key: value for key, value in source.options.items() if key in ("cache_dir", "local_files_only")
        }


class Origin:
    """A model's source checkpoint. It is reopened on saving, so draft layers take no memory until then."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.source: Folder | None = None
        self.checkpoint: Checkpoint | None = None
        # The model that the source describes, if transformers can build it.
        self.skeleton: Any = None
        self._dense_configs: list[Path] = []
        stated = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
        name, revision = getattr(model, "_fp4kit_source", stated)
        if not name:
            return
        revision, where = None if os.path.exists(name) else revision, getattr(model, "_fp4kit_where", {})
        try:
            source = locate(name, revision, **where)
        except CheckpointError as error:
            warnings.warn(
                f"fp4kit: the model's tokenizer and other files were not copied: {error}", stacklevel=4
            )
            return
        # A model from a subfolder, such as a diffusers pipeline's text encoder, names the folder above it.
        if not source.only and not (source.folder / CONFIG_FILE).exists():
            configs = (Section.read(file) for file in source.folder.glob(f"*/{CONFIG_FILE}"))
            self._dense_configs = [config.file for config in configs if not declares_fp4(config)]
            return
        self.source = source
        # transformers also loads what fp4kit does not open, such as pickles.
        with contextlib.suppress(CheckpointError):
            self.checkpoint = open_checkpoint(name, revision, tensors_only=True, **where)
            self.skeleton = architecture.skeleton(self.checkpoint, False)

    def check_target(self, path: Path, entries: list[Entry]) -> None:
        """Raises if `path` is the source, unless the same packed weights are written and nothing is lost."""
        if self.source is None:
            return staging.check_target(path, True, self._dense_configs)
        source = self.checkpoint
        is_same = source and _packed_sizes(entries) == _packed_sizes(list(source.entries.values()))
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
        carry_over.warn_of_changes(source, _now_fp4(source, self._model))
        # The model itself may be only a part of its source, or have another head.
        unexpected_keys = _unexpected_keys(source, self._model if self.skeleton is None else self.skeleton)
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
        return [
            key
            for key in unexpected_keys
            if weight_map.is_expected(key) or drafts.is_draft(key, source.config)
        ]
    return unexpected_keys


def _now_fp4(source: Checkpoint, model: Any) -> set[str]:
    """Returns the source's FP8 weights that the model holds as FP4."""
    weight_map = WeightMap(model, [name for name, entry in source.entries.items() if entry.storage == FP8])
    return {
        key
        for key, place in weight_map.places.items()
        if isinstance(weight_map.tensors[place.targets[0]], FP4Tensor)
    }


def _packed_sizes(entries: list[Entry]) -> list[int]:
    """Returns the number of weights in FP4, and in FP8."""
    packed = [entry for entry in entries if entry.scheme]
    return [
        sum(math.prod(each.shape) for each in packed if each.is_fp4 == is_fp4) for is_fp4 in (True, False)
    ]


def _clear_draft_counts(config: dict[str, Any]) -> None:
    for section, key in list(drafts.counts(config)):
        section[key] = 0
        warnings.warn(f"fp4kit: {key} is now 0, since the source's draft layers cannot be read", stacklevel=5)
