"""Quantises a checkpoint on disk into another. Without calibration, the model's weights are never built."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fp4kit import checks
from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, Scheme, companions, writing
from fp4kit.checkpoints.writing import Destination
from fp4kit.models.hf import architecture
from fp4kit.models.hf.placement import Placement
from fp4kit.models.recipe import Recipe
from fp4kit.models.selection import select
from fp4kit.models.structure import weight_of


class Job:
    """As `quantize_model` and `save_model`, but a weight that transformers rearranges is left alone."""

    def __init__(
        self, checkpoint: Checkpoint, recipe: Recipe, skip: Iterable[str], trust_remote_code: bool
    ) -> None:
        self._checkpoint, self._recipe = checkpoint, recipe
        self.skeleton = architecture.skeleton(checkpoint, trust_remote_code)
        self._placement = Placement(self.skeleton, checkpoint.entries)
        self._placement.check(checkpoint)
        self._stored = {
            place.targets[0]: checkpoint.entries[name]
            for name, place in self._placement.places.items()
            if place.is_whole
        }
        self.selection = select(self.skeleton, recipe, skip, self._obstacle)
        if not self.selection.groups:
            reasons = self.selection.describe_refused() or "every Linear is skipped"
            raise CheckpointError(f"has no layer that can be quantised: {reasons}", checkpoint.folder)

    def _obstacle(self, layer: str) -> str | None:
        if (entry := self._stored.get(weight_of(layer))) is None:
            return "the checkpoint holds its weight transposed, or as part of another"
        return "its weight is torch.float64" if entry.storage == "f64" else None

    def rounded(self, device: torch.device) -> dict[str, Entry]:
        """Entries that quantise their weights as they are read."""
        self.selection.report(stacklevel=2)
        entries: dict[str, Entry] = {}
        for layers in self.selection.groups:
            entries |= _quantised([self._stored[weight_of(layer)] for layer in layers], self._recipe, device)
        return entries

    def taken_from(self, model: Any) -> dict[str, Entry]:
        """Entries for the selection's layers, from a model in which they have been quantised."""
        layers = {name: model.get_submodule(name) for names in self.selection.groups for name in names}
        entries = (_of_layer(self._stored[weight_of(name)], layer) for name, layer in layers.items())
        return {entry.name: entry for entry in entries}

    def write(self, quantised: dict[str, Entry], destination: Destination) -> None:
        source = self._checkpoint
        patterns = companions.needed_by(source.config, source.folder)
        add_companions = functools.partial(companions.copy, source.folder, patterns)
        entries = list((source.entries | quantised).values())
        writing.write(destination, entries, source.config, self._placement.layers(), add_companions)


def _of_layer(entry: Entry, layer: Any) -> Entry:
    scheme = Scheme(layer.weight.format, layer.activations, layer.weight.rotation)
    read, scale = layer.weight.detach().clone, layer.input_scale
    return dataclasses.replace(
        entry, storage=scheme.format, scheme=scheme, read=read, read_input_scale=lambda: scale
    )


def _quantised(group: list[Entry], recipe: Recipe, device: torch.device) -> dict[str, Entry]:
    """A group may lie in several shards, so its weights are read once more for their shared scale."""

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

    scheme = Scheme(recipe.format, recipe.activations, recipe.rotation)
    return {
        entry.name: dataclasses.replace(entry, storage=recipe.format, scheme=scheme, read=reader(entry))
        for entry in group
    }
