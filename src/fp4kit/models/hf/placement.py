"""Where in a model each of a checkpoint's tensors goes, by the rules that transformers loads with."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from fp4kit import nn
from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, kv_cache, shards
from fp4kit.checkpoints.errors import some_of
from fp4kit.checkpoints.experts import SPELLINGS, STACKS, Style
from fp4kit.models import stacks
from fp4kit.models.structure import owner_of, tensors_of, ties

# Older files hold these, and models now compute them.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$")
_FLOATS = ("bf16", "f16", "f32", "f64")


class Place(NamedTuple):
    # The name to give transformers.
    key: str
    # The model's tensors that it fills.
    targets: tuple[str, ...]
    # False, if transformers splits it, joins it to others or rearranges it.
    is_whole: bool


class Placement:
    def __init__(self, model: Any, names: Iterable[str]) -> None:
        self.model = model
        self.tensors = tensors_of(model)
        self.ties = ties(self.tensors)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.places: dict[str, Place] = {}
        # The others, with what the model would call them.
        self.strays: dict[str, str] = {}
        for name in sorted(names, key=dot_natural_key):
            if place := self._place(name):
                self.places[name] = place
            else:
                self.strays[name] = self._renamed(name)[0]
        self.filled = {target for place in self.places.values() for target in place.targets}

    def _renamed(self, key: str, by_rules: bool = True) -> tuple[str, str | None]:
        rules = (self._renamings, self._converters) if by_rules else ([], [])
        return rename_source_key(key, *rules, self.model.base_model_prefix, self.tensors)

    def _place(self, name: str) -> Place | None:
        # A text model that was cut out of a multimodal one keeps the prefix that it had there.
        keys = dict.fromkeys((name, name.replace("language_model.", "", 1)))
        return next(filter(None, map(self._find, keys)), None)

    def _find(self, key: str) -> Place | None:
        target, pattern = self._renamed(key)
        if target not in self.tensors and key in self.tensors:
            target, pattern = self._renamed(key, by_rules=False)
        if target not in self.tensors:
            return None
        if pattern is None:
            return Place(key, (target,), True)
        first, *others = next(
            rule for rule in self._converters if pattern in rule.source_patterns
        ).target_patterns
        return Place(key, (target, *(target.replace(first, other) for other in others)), False)

    def renames_alike(self, name: str, ending: str) -> bool:
        """Whether a part of a weight, named with this ending, would go to the same module as the weight."""
        wanted, prefix = self.places[name].targets[0] + ending, self.model.base_model_prefix
        rules = self._renamings, self._converters
        renamed, _ = rename_source_key(name + ending, *rules, prefix, {wanted: True})
        return wanted in (renamed, name + ending)

    def missing(self) -> list[str]:
        """The model's tensors that nothing fills."""
        optional = self.model._keys_to_ignore_on_load_missing or ()
        return [
            name
            for name, twins in self.ties.items()
            if self.filled.isdisjoint(twins) and not any(re.search(pattern, name) for pattern in optional)
        ]

    def is_linear_weight(self, target: str) -> bool:
        return target.endswith(".weight") and isinstance(self.modules[owner_of(target)], torch.nn.Linear)

    def is_stack(self, target: str) -> bool:
        return target.rpartition(".")[2] in STACKS and stacks.is_stack(self.modules[owner_of(target)])

    def stack_for(self, layer: str) -> str | None:
        """The module that holds what a checkpoint calls this layer of experts."""
        place = self._place(f"{layer}.down_proj")
        return owner_of(place.targets[0]) if place and self.is_stack(place.targets[0]) else None

    def style(self) -> Style:
        """The spelling that transformers reads, if it reads either."""
        for name, module in self.modules.items():
            if stacks.is_stack(module) or isinstance(module, nn.Experts):
                known = [each for each in SPELLINGS if self._find(f"{name}.0.{each[0]}.weight")]
                return Style((known or SPELLINGS)[0], stacks.is_interleaved(module))
        return Style()

    def check(self, checkpoint: Checkpoint) -> None:
        """transformers would fill what is missing with random numbers, and drop what it does not know."""
        for entry in checkpoint.entries.values():
            self._check_experts(entry)
        self._check_complete(checkpoint)
        sources: dict[str, str] = {}
        for name, place in self.places.items():
            if place.is_whole:
                entry, (target,) = checkpoint.entries[name], place.targets
                if sources.setdefault(target, name) != name:
                    raise entry.error(f"and {sources[target]} are both the model's {target}")
                self._check_fit(entry, target)
        self._check_strays(checkpoint)

    def _check_experts(self, entry: Entry) -> None:
        """Expanding them would take several times the memory that the user has allowed for."""
        if not (entry.scheme and (place := self.places.get(entry.name))):
            return
        target, reason = place.targets[0], None
        if stacks.is_stack(module := self.modules[owner_of(target)]):
            reason = stacks.obstacle(module)
        if not reason and self.is_stack(target) and len(entry.shape) == 3:
            return self._check_fit(entry, target)
        if ".experts." in entry.name and not (place.is_whole and self.is_linear_weight(target)):
            reason = reason or f"{type(module).__name__} holds them in a way of its own"
            raise entry.error(
                f"is an expert's FP4 weight that cannot run, as {reason}; load_tensors reads it"
            )

    def _check_complete(self, checkpoint: Checkpoint) -> None:
        for name in self.missing():
            file = checkpoint.files[0] if len(checkpoint.files) == 1 else checkpoint.folder / shards.INDEX
            raise CheckpointError(f"is missing, and {type(self.model).__name__} needs it", file, name)

    def _check_fit(self, entry: Entry, target: str) -> None:
        tensor = self.tensors[target]
        if entry.scheme and self.is_stack(target):
            tensor = stacks.matrices(self.modules[owner_of(target)], tensor)
        if entry.shape != tensor.shape:
            raise entry.error(
                f"has shape {list(entry.shape)}, but config.json calls for {list(tensor.shape)}"
            )
        is_float = entry.is_quantised or entry.storage in _FLOATS
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and not is_float:
            raise entry.error(f"must have a floating-point dtype, got {entry.storage.upper()}")

    def is_expected(self, stray: str) -> bool:
        """Whether transformers knows of the tensor and passes over it, as it does a draft layer's."""
        patterns = (*_OBSOLETE, *(self.model._keys_to_ignore_on_load_unexpected or ()))
        return any(re.search(each, key) for each in patterns for key in (stray, self.strays[stray]))

    def _check_strays(self, checkpoint: Checkpoint) -> None:
        unused = []
        for name, renamed in self.strays.items():
            if kv_cache.belongs(name) or self.is_expected(name):
                continue
            entry, pieces = checkpoint.entries[name], renamed.split(".")
            owners = (self.modules.get(".".join(pieces[:end])) for end in range(1, len(pieces)))
            if entry.is_quantised or any(isinstance(owner, torch.nn.Linear) for owner in owners):
                raise entry.error(
                    f"has no place in the {type(self.model).__name__} that config.json describes"
                )
            unused.append(name)
        if unused:
            warnings.warn(
                f"fp4kit: {type(self.model).__name__} has no use for {some_of(unused)}", stacklevel=6
            )
