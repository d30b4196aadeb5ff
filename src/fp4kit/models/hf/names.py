"""Gives a model's entries the names and forms that its original files have, which other loaders expect."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit import nn
from fp4kit.checkpoints import Entry
from fp4kit.models.hf.weight_map import WeightMap, reverted
from fp4kit.models.structure import owner_of


def as_in_files(model: Any, entries: dict[str, Entry]) -> list[Entry]:
    """Renames the entries. Where it cannot, they keep the model's names, which transformers reads too."""
    modules = [name for name, module in model.named_modules() if isinstance(module, nn.Experts)]
    # Only their module is renamed, since the dialect decides how FP4 experts are stored.
    layers = {name: owner_of(*reverted(model, {f"{name}.stand_in": torch.empty(0)})) for name in modules}
    others = {name: entry for name, entry in entries.items() if owner_of(name) not in layers}
    blanks = reverted(model, {name: torch.empty(each.shape, device="meta") for name, each in others.items()})
    weight_map = WeightMap(model, blanks)
    # The config will be written under its class's model type, and the next reader knows of no `key_mapping`.
    is_understood = not weight_map.unexpected_keys and weight_map.filled == others.keys()
    if model.config.model_type != type(model.config).model_type or not is_understood:
        return [_under_its_own_name(entry, weight_map) for entry in entries.values()]

    @functools.lru_cache(1)
    def converted(names: tuple[str, ...]) -> dict[str, Tensor]:
        return reverted(model, {name: entries[name].read() for name in names})

    renamed: dict[str, Entry] = {}
    for key, blank in blanks.items():
        place = weight_map.places[key]
        first, *_ = members = [entries[name] for name in place.targets]
        if place.is_whole:
            renamed[key] = dataclasses.replace(first, name=key)
        elif not any(each.scheme for each in members):
            read = functools.partial(_part, converted, place.targets, key)
            renamed[key] = dataclasses.replace(first, name=key, shape=tuple(blank.shape), read=read)
        else:
            # Apart, the layers keep their own formats and scales.
            renamed |= {each.name: _under_its_own_name(each, weight_map) for each in members}
    return [
        *renamed.values(),
        *(
            dataclasses.replace(entry, name=f"{layers[owner_of(name)]}.{name.rpartition('.')[2]}")
            for name, entry in entries.items()
            if name not in others
        ),
    ]


def _part(converted: Callable[..., dict[str, Tensor]], names: tuple[str, ...], key: str) -> Tensor:
    return converted(names).pop(key).clone(memory_format=torch.contiguous_format)


def _under_its_own_name(entry: Entry, weight_map: WeightMap) -> Entry:
    if (place := weight_map.place(entry.name)) is None or not place.passes_unchanged:
        raise entry.error("cannot be saved, because transformers would rearrange it on loading")
    return entry
