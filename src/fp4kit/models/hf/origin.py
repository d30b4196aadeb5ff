"""The checkpoint that a model in memory came from, which may hold more than the model does."""

from __future__ import annotations

import contextlib
import math
import os
import re
import warnings
from pathlib import Path
from typing import Any

from fp4kit.checkpoints import (
    Checkpoint,
    CheckpointError,
    Entry,
    companions,
    documents,
    kv_cache,
    portable,
    staging,
)
from fp4kit.checkpoints.experts import SeparateExperts
from fp4kit.checkpoints.reading import open_checkpoint
from fp4kit.checkpoints.sources import Folder, Repository, locate
from fp4kit.models.hf import architecture
from fp4kit.models.hf.placement import Placement
from fp4kit.models.structure import owner_of

# The keys by which a config counts its draft layers, for multi-token prediction.
_DRAFT_COUNT = re.compile(r"num_nextn_predict_layers|mtp_num_\w*layers|num_mtp_(layers|modules)")


def remember(model: Any, source: Folder) -> None:
    """By a name that still holds after a change of directory."""
    path = str(source.folder.absolute() / (source.only or ""))
    model._fp4kit_source = (source.name, source.commit) if isinstance(source, Repository) else (path, None)


class Origin:
    """It is opened again when the model is saved, so that draft layers take no memory meanwhile."""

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
        """A source may be written over only by the same FP4 weights, with nothing lost."""
        if self.source is None:
            return
        source = self.checkpoint
        is_same = source and _fp4_size(entries) == _fp4_size(list(source.entries.values()))
        if not (source and is_same and not portable.changes(source)):
            staging.check_target(
                path, True, source.files if source else [self.source.folder / documents.CONFIG]
            )

    def unused(self, config: dict[str, Any]) -> list[Entry]:
        """The source's tensors that transformers has no place for, such as draft layers.

        If they cannot be had, `config` stops claiming draft layers.
        """
        if (source := self.checkpoint) is None:
            if getattr(self._model, "_fp4kit_source", self._model.config.name_or_path):
                _disclaim_drafts(config)
            return []
        portable.warn_of_changes(source)
        try:
            # The model itself may be only a part of its source, or have another head.
            whole = architecture.skeleton(source, False)
        except CheckpointError:
            whole = self._model
        strays = _strays(source, whole)
        # A model with code of its own, or with more layers, may have a place for some.
        homeless = Placement(self._model, strays).strays
        return [portable.carried(each) for name, each in source.entries.items() if name in homeless]

    def cache_scales(self) -> list[Entry]:
        return portable.cache_scales(self.checkpoint) if self.checkpoint else []

    def copy_companions(self, target: Path, replaced: tuple[str, ...]) -> None:
        if self.source is not None:
            names = self.source.companions(self.checkpoint.files if self.checkpoint else ())
            kept = [name for name in names if not companions.matches(name, replaced)]
            companions.copy(self.source.folder, kept, target)


def _strays(source: Checkpoint, model: Any) -> list[str]:
    placement = Placement(model, source.entries)
    layers = SeparateExperts.among(source.entries.values())
    stacked = {owner: each for each in layers if (owner := placement.stack_for(each.layer))}
    used = {entry.name for each in stacked.values() for entry in each.members.values()}
    strays = [name for name in placement.strays if name not in used and not kv_cache.belongs(name)]
    if any(owner_of(name) not in stacked for name in placement.missing()):
        # It was loaded under a `key_mapping`, so a stray may be one of the model's own weights.
        return list(filter(placement.is_expected, strays))
    return strays


def _fp4_size(entries: list[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries if entry.scheme)


def _disclaim_drafts(config: dict[str, Any]) -> None:
    for section in (config, config.get("text_config") or {}):
        for key in [key for key, count in section.items() if count and _DRAFT_COUNT.fullmatch(key)]:
            section[key] = 0
            warnings.warn(
                f"fp4kit: {key} is now 0, since the source's draft layers cannot be read", stacklevel=5
            )
