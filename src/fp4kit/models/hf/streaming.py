"""Quantises a checkpoint on disk into another, without building the model's weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fp4kit import checks
from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, Scheme, companions, writing
from fp4kit.checkpoints.writing import Destination
from fp4kit.models.hf import architecture
from fp4kit.models.hf.placement import Placement
from fp4kit.models.recipe import Recipe
from fp4kit.models.selection import Selection, select
from fp4kit.models.structure import weight_of


def quantize(
    checkpoint: Checkpoint,
    destination: Destination,
    recipe: Recipe,
    skip: Iterable[str],
    device: torch.device,
    trust_remote_code: bool,
) -> Selection:
    """As `quantize_model` and `save_model`, but a weight that transformers rearranges is left alone."""
    skeleton = architecture.skeleton(checkpoint, trust_remote_code)
    placement = Placement(skeleton, checkpoint.entries)
    placement.check(checkpoint)
    stored = {
        place.targets[0]: checkpoint.entries[name]
        for name, place in placement.places.items()
        if place.is_whole
    }

    def obstacle(layer: str) -> str | None:
        if (entry := stored.get(weight_of(layer))) is None:
            return "the checkpoint holds its weight transposed, or as part of another"
        return "its weight is torch.float64" if entry.storage == "f64" else None

    selection = select(skeleton, recipe, skip, obstacle)
    if not selection.groups:
        reasons = selection.describe_refused() or "every Linear is skipped"
        raise CheckpointError(f"has no layer that can be quantised: {reasons}", checkpoint.folder)
    selection.report(stacklevel=2)

    entries = dict(checkpoint.entries)
    for layers in selection.groups:
        entries |= _quantised([stored[weight_of(layer)] for layer in layers], recipe, device)
    patterns = companions.needed_by(checkpoint.config, checkpoint.folder)
    add_companions = functools.partial(companions.copy, checkpoint.folder, patterns)
    writing.write(destination, list(entries.values()), checkpoint.config, placement.layers(), add_companions)
    return selection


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
