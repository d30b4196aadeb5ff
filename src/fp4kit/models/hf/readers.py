"""Works out what a checkpoint's config must say about the model, and what transformers would misread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from fp4kit.checkpoints import CheckpointError, Entry
from fp4kit.checkpoints.dialects import CompressedTensors, ModelOpt
from fp4kit.checkpoints.write import Layers
from fp4kit.models.hf import architecture
from fp4kit.models.hf.weight_map import WeightMap
from fp4kit.models.layers import linears, stacks
from fp4kit.models.structure import owner_of


def layers_of(model: Any, entries: Sequence[Entry], config: dict[str, Any]) -> Layers:
    """Describes the model's layers, for entries that are about to be written with this config."""
    weight_map = WeightMap(model, [entry.name for entry in entries])
    whole = {name: place.targets[0] for name, place in weight_map.places.items() if place.is_whole}
    owners = {owner_of(name): owner_of(target) for name, target in whole.items() if name.endswith(".weight")}
    embeddings = {
        layer for layer, name in owners.items() if isinstance(weight_map.modules[name], torch.nn.Embedding)
    }
    # A Linear that arrives in pieces, or as part of another tensor, is ignored unless those are FP4.
    fp4 = [weight_map.places[each.name] for each in entries if each.scheme and each.name in weight_map.places]
    listed = {*whole.values(), *(target for place in fp4 for target in place.targets)}
    unlisted = [
        owner_of(name)
        for name in weight_map.tensors
        if name not in listed and weight_map.is_linear_weight(name)
    ]
    dense = [weight_map.places.get(each.name) for each in entries if not each.scheme]
    stacked = [
        place.targets[0] for place in dense if place and weight_map.tensors[place.targets[0]].dim() == 3
    ]
    experts = [
        name for name in map(owner_of, stacked) if stacks.holds_experts(name, weight_map.modules[name])
    ]
    return Layers(
        {layer: name for layer, name in owners.items() if layer != name},
        embeddings,
        unlisted,
        weight_map.style(),
        list(dict.fromkeys(experts)),
        functools.partial(_misreading, model, config),
    )


def _misreading(model: Any, config: dict[str, Any], dialect: str, entries: Sequence[Entry]) -> str | None:
    """Returns what transformers would get wrong, with the model's own code or with its built-in class."""
    models = [model]
    if not type(model).__module__.startswith("transformers."):
        with contextlib.suppress(CheckpointError):
            models.append(architecture.built_in(config))
    for each in models:
        weight_map = WeightMap(each, [entry.name for entry in entries])
        if dialect == CompressedTensors.name and (mistake := _with_compressed_tensors(weight_map, entries)):
            return mistake
        # transformers does not know ModelOpt, and raises only if packed codes land on a dense weight.
        if dialect == ModelOpt.name and not any(e.scheme and e.name in weight_map.places for e in entries):
            return "fill the FP4 layers with random weights"
    return None


def _with_compressed_tensors(weight_map: WeightMap, entries: Sequence[Entry]) -> str | None:
    """Returns the mistake, if any. transformers reads FP4 into Linears, and only MXFP4 into experts."""
    for name in weight_map.missing():
        return f"fill {name} with random weights"
    for name, module in weight_map.modules.items():
        # It makes a list of MLPs of Llama 4's experts, which a dense stack does not fill.
        if stacks.is_stack(module) and stacks.is_presorted(module):
            return f"rebuild {name} and leave it empty"
    for entry in entries:
        if (place := weight_map.places.get(entry.name)) is None:
            continue
        target = place.targets[0]
        if not place.is_whole and entry.name.endswith(".weight"):
            if not (entry.scheme and weight_map.tensors[target].dim() == 3):
                return f"lose {target}, which it puts together from other tensors"
            if entry.scheme.format == "nvfp4":
                return "drop the experts' global scales"
        elif entry.scheme and isinstance(weight_map.modules[owner_of(target)], torch.nn.Embedding):
            if entry.is_fp4 or len(weight_map.ties[target]) > 1:
                return f"fail to unpack {target}"
        elif entry.scheme and not (
            weight_map.is_linear_weight(target)
            and not linears.is_conv1d(weight_map.modules[owner_of(target)])
            and weight_map.renames_alike(entry.name, "_packed")
        ):
            return f"fill {target} with random weights"
    return None
