"""Maps a checkpoint's keys to a model's parameters, by the rules that transformers loads with.

transformers has no public way to apply its rules to a name, so this file alone imports its internals.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key, revert_weight_conversion

from fp4kit import nn
from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, drafts, kv_cache, shards
from fp4kit.checkpoints.errors import abbreviate
from fp4kit.checkpoints.experts import PROJECTION_NAMES, STACKS, Style
from fp4kit.models.layers import has_one_matrix, linears, stacks, to_nk_order
from fp4kit.models.structure import owner_of, tensors_of, ties

# Older files hold these, and models now compute them.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"position_ids$")
_ROW_OPERATIONS = ("Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope")
_FLOATS = ("bf16", "f16", "f32", "f64")


class Place(NamedTuple):
    """Where one of the checkpoint's tensors goes."""

    # The name to give transformers.
    key: str
    # The model's tensors that it fills.
    targets: tuple[str, ...]
    # The operations by which transformers splits the tensor, joins it to others or rearranges it.
    operations: tuple[Any, ...] = ()

    @property
    def is_whole(self) -> bool:
        return not self.operations

    @property
    def passes_unchanged(self) -> bool:
        """Whether a tensor that already has the model's shape arrives unchanged."""
        return all(getattr(each, "check_dims", False) for each in self.operations)

    @property
    def moves_rows(self) -> bool:
        """Whether the operations only move whole rows of a matrix."""
        return all(
            type(each).__name__ in _ROW_OPERATIONS and getattr(each, "dim", 0) in (0, -2)
            for each in self.operations
        )


class WeightMap:
    def __init__(
        self, model: Any, names: Iterable[str], key_mapping: Mapping[str, str] | None = None
    ) -> None:
        self.model = model
        self.tensors = tensors_of(model)
        self.ties = ties(self.tensors)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.places: dict[str, Place] = {}
        # The keys that have no place, each with what the model would call it.
        self.unexpected_keys: dict[str, str] = {}
        # Some rules wait for an earlier key, so the order must be the loader's.
        for name in sorted(names, key=_natural_order):
            if place := self.place(name):
                self.places[name] = place
            else:
                self.unexpected_keys[name] = self._renamed(name)[0]
        self.filled = {target for place in self.places.values() for target in place.targets}

    def _renamed(self, key: str, by_rules: bool = True) -> tuple[str, str | None]:
        rules = (self._renamings, self._converters) if by_rules else ([], [])
        return rename_source_key(key, *rules, self.model.base_model_prefix, self.tensors)

    def place(self, name: str) -> Place | None:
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
            return Place(key, (target,))
        rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
        first, *others = rule.target_patterns
        return Place(
            key, (target, *(target.replace(first, other) for other in others)), tuple(rule.operations)
        )

    def renames_alike(self, name: str, ending: str) -> bool:
        """Returns whether a part named `name + ending` would go to the same module as the weight."""
        wanted, prefix = self.places[name].targets[0] + ending, self.model.base_model_prefix
        rules = self._renamings, self._converters
        renamed, _ = rename_source_key(name + ending, *rules, prefix, {wanted: True})
        return wanted in (renamed, name + ending)

    def missing(self) -> list[str]:
        """Returns the model's tensors that nothing fills."""
        optional = self.model._keys_to_ignore_on_load_missing or ()
        return [
            name
            for name, twins in self.ties.items()
            if self.filled.isdisjoint(twins) and not any(re.search(pattern, name) for pattern in optional)
        ]

    def is_linear_weight(self, target: str) -> bool:
        return target.endswith(".weight") and linears.is_linear(self.modules[owner_of(target)])

    def is_matrix(self, target: str) -> bool:
        """Returns whether this is the weight of a Linear or an embedding."""
        return target.endswith(".weight") and has_one_matrix(self.modules[owner_of(target)])

    def is_stack(self, target: str) -> bool:
        return target.rpartition(".")[2] in STACKS and stacks.is_stack(self.modules[owner_of(target)])

    def stack_for(self, layer: str) -> str | None:
        """Returns the name of the module that holds the experts that the checkpoint calls `layer`."""
        place = self.place(f"{layer}.down_proj")
        return owner_of(place.targets[0]) if place and self.is_stack(place.targets[0]) else None

    def style(self) -> Style:
        """Returns the experts' style, with the projection names that transformers reads."""
        for name, module in self.modules.items():
            if stacks.is_stack(module) or isinstance(module, nn.Experts):
                known = [each for each in PROJECTION_NAMES if self._find(f"{name}.0.{each[-1]}.weight")]
                return Style((known or PROJECTION_NAMES)[0], stacks.is_interleaved(module))
        return Style()

    def check(self, checkpoint: Checkpoint, is_exact: bool) -> None:
        """Raises unless the checkpoint fits the model. transformers would silently fill gaps at random.

        Unless `is_exact`, the model may lack parts of the checkpoint, and add its own outside its blocks.
        """
        for entry in checkpoint.entries.values():
            self._check_experts(entry)
        self._check_complete(checkpoint, is_exact)
        sources: dict[str, str] = {}
        for name, place in self.places.items():
            if place.is_whole:
                entry, (target,) = checkpoint.entries[name], place.targets
                if sources.setdefault(target, name) != name:
                    raise entry.error(f"and {sources[target]} are both the model's {target}")
                self._check_fit(entry, target)
        if is_exact:
            self._check_unexpected_keys(checkpoint)

    def _check_experts(self, entry: Entry) -> None:
        """Raises on FP4 experts that cannot run. Dequantising them would take several times the memory."""
        if not (entry.is_fp4 and (place := self.places.get(entry.name))):
            return
        target, reason = place.targets[0], None
        if stacks.is_stack(module := self.modules[owner_of(target)]):
            reason = stacks.unsupported_reason(module)
        if not reason and self.is_stack(target) and len(entry.shape) == 3 and place.passes_unchanged:
            return self._check_fit(entry, target)
        if self.is_stack(target) or (".experts." in entry.name and not self.is_linear_weight(target)):
            reason = reason or f"{type(module).__name__} holds them in an unknown layout"
            raise entry.error(
                f"is an expert's FP4 weight that cannot run, as {reason}; load_tensors reads it"
            )

    def _check_complete(self, checkpoint: Checkpoint, is_exact: bool) -> None:
        for name in self.missing():
            if not (is_exact or re.search(r"\.\d+\.", name)):
                continue
            file = checkpoint.files[0] if len(checkpoint.files) == 1 else checkpoint.folder / shards.INDEX
            raise CheckpointError(f"is missing, and {type(self.model).__name__} needs it", file, name)

    def _check_fit(self, entry: Entry, target: str) -> None:
        tensor = self.tensors[target]
        if entry.scheme:
            tensor = to_nk_order(self.modules[owner_of(target)], tensor)
        if entry.shape != tensor.shape:
            raise entry.error(
                f"has shape {list(entry.shape)}, but config.json calls for {list(tensor.shape)}"
            )
        is_float = entry.is_quantised or entry.storage in _FLOATS
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and not is_float:
            raise entry.error(f"must have a floating-point dtype, got {entry.storage.upper()}")

    def is_expected(self, unexpected: str) -> bool:
        """Returns whether transformers knows the key and ignores it, as it does a draft layer's."""
        patterns = (*_OBSOLETE, *(self.model._keys_to_ignore_on_load_unexpected or ()))
        return any(
            re.search(each, key)
            for each in patterns
            for key in (unexpected, self.unexpected_keys[unexpected])
        )

    def _check_unexpected_keys(self, checkpoint: Checkpoint) -> None:
        unused = []
        for name, renamed in self.unexpected_keys.items():
            if (
                kv_cache.is_kv_cache_tensor(name)
                or self.is_expected(name)
                or drafts.is_draft(name, checkpoint.config)
            ):
                continue
            entry, pieces = checkpoint.entries[name], renamed.split(".")
            owners = (self.modules.get(".".join(pieces[:end])) for end in range(1, len(pieces)))
            if entry.is_quantised or any(
                map(linears.is_linear, [each for each in owners if each is not None])
            ):
                raise entry.error(
                    f"has no place in the {type(self.model).__name__} that config.json describes"
                )
            unused.append(name)
        if unused:
            warnings.warn(
                f"fp4kit: {type(self.model).__name__} has no use for {abbreviate(unused)}", stacklevel=6
            )


def _natural_order(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in name.split(".")]


def reverted(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Applies the rules backwards, as `save_pretrained` does."""
    return revert_weight_conversion(model, tensors)
