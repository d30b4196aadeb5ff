"""Quantises a checkpoint on disk into another. Without calibration, it streams and never builds the model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, Scheme
from fp4kit.checkpoints.experts import Style, is_stack, separated
from fp4kit.checkpoints.write import Destination, write_checkpoint
from fp4kit.core import checks
from fp4kit.core.activations import without_auto
from fp4kit.models import stacks
from fp4kit.models.hf import architecture, readers
from fp4kit.models.hf.weight_map import WeightMap, separate_experts, with_stacks
from fp4kit.models.recipe import Recipe
from fp4kit.models.selection import select
from fp4kit.models.structure import weight_names, weight_of
from fp4kit.nn.experts import PROJECTIONS


class QuantizeJob:
    """Does what `quantize_model` and `save_model` do, but skips weights that transformers rearranges."""

    def __init__(
        self, checkpoint: Checkpoint, recipe: Recipe, skip: Iterable[str], trust_remote_code: bool
    ) -> None:
        self._checkpoint, self._recipe = checkpoint, recipe
        self.skeleton = architecture.skeleton(checkpoint, trust_remote_code)
        self._weight_map = WeightMap(self.skeleton, checkpoint.entries)
        self._separate = separate_experts(checkpoint, self._weight_map)
        stacked = with_stacks(checkpoint, self.skeleton)
        WeightMap(self.skeleton, stacked.entries).check(stacked)
        self._stored = {
            place.targets[0]: checkpoint.entries[name]
            for name, place in self._weight_map.places.items()
            if place.is_whole
        }
        self.selection = select(self.skeleton, recipe, skip, self._unsupported_reason)
        if not self.selection.layers:
            reasons = self.selection.describe_refused() or "every Linear is skipped"
            raise CheckpointError(f"has no layer that can be quantised: {reasons}", checkpoint.folder)

    def _weights_of(self, layer: str) -> list[Entry | None]:
        if layer in self._separate:
            return list(self._separate[layer].members.values())
        return [self._stored.get(f"{layer}.{leaf}") for leaf in weight_names(self._weight_map.modules[layer])]

    def _unsupported_reason(self, layer: str) -> str | None:
        for entry in self._weights_of(layer):
            if entry is None:
                return "the checkpoint holds its weight transposed, or as part of another"
            if entry.storage == "f64":
                return "its weight is torch.float64"
        return None

    def rounded(self, device: torch.device) -> dict[str, Entry]:
        """Returns entries that quantise their weights as they are read."""
        self.selection.report(stacklevel=2)
        entries: dict[str, Entry] = {}
        for layers in self.selection.groups:
            entries |= _quantizing_entries(
                [self._stored[weight_of(layer)] for layer in layers], self._recipe, device
            )
        for layer in self.selection.experts:
            for group in self._matrices_of(layer):
                entries |= _quantizing_entries(group, self._recipe, device)
        return entries

    def _matrices_of(self, experts: str) -> list[list[Entry]]:
        """Returns each expert's matrices, or else the two stacks as [E, N, K]."""
        if experts in self._separate:
            return self._separate[experts].matrices()
        stored = [self._stored[f"{experts}.{projection}"] for projection in PROJECTIONS]
        return [
            [_transposed(each) if self._weight_map.modules[experts].is_transposed else each]
            for each in stored
        ]

    def taken_from(self, model: Any) -> dict[str, Entry]:
        """Returns entries for the selected layers, from a model in which they have been quantised."""
        layers = {name: model.get_submodule(name) for names in self.selection.groups for name in names}
        entries = [
            _entry_from_layer(self._stored[weight_of(name)], layer, "weight")
            for name, layer in layers.items()
        ]
        for name in self.selection.experts:
            entries += self._experts_from(model.get_submodule(name), name)
        return {entry.name: entry for entry in entries}

    def _experts_from(self, module: Any, name: str) -> list[Entry]:
        if (separate := self._separate.get(name)) is None:
            return [_entry_from_layer(self._stored[f"{name}.{leaf}"], module, leaf) for leaf in PROJECTIONS]
        style = Style(separate.names, stacks.is_interleaved(module))
        blanks = filter(is_stack, separate.stacked(style.is_interleaved))
        members = separated(
            [_entry_from_layer(each, module, each.name.rpartition(".")[2]) for each in blanks], style
        )
        return [dataclasses.replace(each, file=self._checkpoint.entries[each.name].file) for each in members]

    def write(self, quantised: dict[str, Entry], destination: Destination) -> None:
        source = self._checkpoint
        entries = list((source.entries | quantised).values())
        layers = readers.layers_of(self.skeleton, entries, source.config)
        write_checkpoint(destination, entries, source.config, layers, source.copy_aux_files)


def _transposed(stack: Entry) -> Entry:
    count, k, n = stack.shape
    return dataclasses.replace(stack, shape=(count, n, k), read=lambda: stack.read().mT)


def _entry_from_layer(entry: Entry, layer: Any, leaf: str) -> Entry:
    weight, scale = getattr(layer, leaf), getattr(layer, layer._input_scales[leaf])
    scheme = Scheme(weight.format, without_auto(layer.activations), weight.rotation)
    # Layers may be tied, and safetensors refuses tensors that share memory.
    read = weight.detach().clone if leaf == "weight" else weight.detach
    return dataclasses.replace(
        entry,
        shape=tuple(weight.shape),
        storage=scheme.format,
        scheme=scheme,
        read=read,
        read_input_scale=lambda: scale,
    )


def _quantizing_entries(group: list[Entry], recipe: Recipe, device: torch.device) -> dict[str, Entry]:
    """Returns lazy FP4 entries for a group. It may span shards, so its shared scale costs one more read."""

    def finite(entry: Entry) -> Tensor:
        weight = entry.read().to(device)
        if cause := checks.why_not_finite(weight):
            raise entry.error(cause)
        return weight

    @functools.cache
    def global_scale() -> float | None:
        return recipe.shared_scale(map(finite, group)) if recipe.has_global_scale and len(group) > 1 else None

    def reader(entry: Entry) -> Callable[[], Tensor]:
        def read() -> Tensor:
            scale = global_scale()
            return recipe.quantize(finite(entry), scale).cpu()

        return read

    scheme = Scheme(recipe.format, recipe.act_quant.format, recipe.rotation)
    return {
        entry.name: dataclasses.replace(entry, storage=recipe.format, scheme=scheme, read=reader(entry))
        for entry in group
    }
