"""Gives a checkpoint's experts the form that the model has them in: a stack for each product."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

from torch import Tensor

from fp4kit.checkpoints import Checkpoint, Entry
from fp4kit.checkpoints.errors import some_of
from fp4kit.checkpoints.experts import STACKS, SeparateExperts, dense, restacked
from fp4kit.models import stacks
from fp4kit.models.hf.placement import Placement


def separate_experts(checkpoint: Checkpoint, placement: Placement) -> dict[str, SeparateExperts]:
    """For each of the model's modules whose experts the checkpoint holds one by one. All are there."""
    found = {}
    for experts in SeparateExperts.among(checkpoint.entries.values()):
        if name := placement.stack_for(experts.layer):
            module = placement.modules[name]
            if not stacks.obstacle(module):
                experts.check(*stacks.matrices(module, module.down_proj).shape)
                found[name] = experts
    return found


def with_stacks(checkpoint: Checkpoint, skeleton: Any) -> Checkpoint:
    """A module's two stacks are then both FP4, or both dense and in its own order."""
    placement = Placement(skeleton, checkpoint.entries)
    layers, expanded = [], []
    for name, experts in separate_experts(checkpoint, placement).items():
        # transformers stacks dense ones itself, if it knows their spelling.
        if experts.has_fp4 or any(entry.name in placement.strays for entry in experts.members.values()):
            module = placement.modules[name]
            made = experts.stacked(stacks.is_interleaved(module))
            if not all(entry.scheme for entry in made if len(entry.shape) == 3):
                made = [_dense(entry, module) if len(entry.shape) == 3 else entry for entry in made]
                expanded += [experts.layer] * experts.has_fp4
            layers.append((experts, made))
    entries = {entry.name: entry for entry in restacked(checkpoint.entries.values(), layers)}

    for name, entry in list(entries.items()):
        layer, _, leaf = name.rpartition(".")
        if entry.scheme and leaf in STACKS and (owner := placement.stack_for(layer)):
            partners = (entries.get(f"{layer}.{each}", entry) for each in STACKS)
            if not all(each.scheme for each in partners):
                entries[name] = _dense(entry, placement.modules[owner])
                expanded.append(layer)
    if expanded:
        cause = "as they are not all FP4 of one kind"
        warnings.warn(f"fp4kit: expanded to {checkpoint.dtype}, {cause}: {some_of(expanded)}", stacklevel=5)
    return dataclasses.replace(checkpoint, entries=entries)


def _dense(stack: Entry, module: Any) -> Entry:
    def read() -> Tensor:
        return stacks.matrices(module, dense(stack.read())).contiguous()

    count, *sides = stack.shape
    shape = count, *sides[:: -1 if module.is_transposed else 1]
    return Entry(stack.name, stack.file, shape, "bf16", stack.nbytes, read)
