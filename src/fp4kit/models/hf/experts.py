"""Gives a checkpoint's experts the form that the model holds them in: a stack for each projection."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.checkpoints import Checkpoint, Entry, Scheme
from fp4kit.checkpoints.errors import abbreviate
from fp4kit.checkpoints.experts import STACKS, SeparateExperts, restacked
from fp4kit.checkpoints.weights import dense
from fp4kit.core import checks
from fp4kit.models.hf.weight_map import WeightMap
from fp4kit.models.layers import stacks, to_nk_order
from fp4kit.models.recipe import Recipe


class ToQuantise(NamedTuple):
    """The layers that a load is to quantise."""

    modules: Container[str]
    # With this, separate experts are quantised one by one as they are read, since a dense stack is huge.
    # It is None if they must wait for calibration.
    recipe: Recipe | None
    device: torch.device


def with_stacks(
    checkpoint: Checkpoint, skeleton: Any, key_mapping: Mapping[str, str] | None, early: ToQuantise | None
) -> Checkpoint:
    """Returns the checkpoint with its experts stacked. A module's stacks are both packed, or both dense."""
    weight_map = WeightMap(skeleton, checkpoint.entries, key_mapping)
    layers, expanded = [], []
    for experts in SeparateExperts.among(checkpoint.entries.values()):
        name = weight_map.stack_for(experts.layer)
        if not name or stacks.unsupported_reason(module := weight_map.modules[name]):
            continue
        has_gate = stacks.has_gate(module)
        count, hidden_size, intermediate_size = to_nk_order(module, module.down_proj).shape
        experts.check(count, hidden_size, intermediate_size, has_gate)
        if is_chosen := early and name in early.modules:
            experts.members = {key: entry.expanded() for key, entry in experts.members.items()}
        if early and is_chosen and early.recipe:
            _quantise(experts, module, early.recipe, checkpoint.dtype, early.device)
        # transformers would stack most dense experts itself, but calibration must read them again.
        if (
            is_chosen
            or experts.is_packed
            or any(each.name in weight_map.unexpected_keys for each in experts.members.values())
        ):
            made = experts.stacked(stacks.is_interleaved(module), has_gate)
            if not all(entry.scheme for entry in made if len(entry.shape) == 3):
                made = [_dense_stack(entry, module) if len(entry.shape) == 3 else entry for entry in made]
                expanded += [experts.layer] * experts.is_packed
            layers.append((experts, made))
    entries = {entry.name: entry for entry in restacked(checkpoint.entries.values(), layers)}

    for key, entry in list(entries.items()):
        layer, _, leaf = key.rpartition(".")
        if entry.scheme and leaf in STACKS and (owner := weight_map.stack_for(layer)):
            partners = (entries.get(f"{layer}.{each}", entry) for each in STACKS)
            if not all(each.scheme for each in partners):
                entries[key] = _dense_stack(entry, weight_map.modules[owner])
                expanded.append(layer)
    if expanded:
        cause = "as they are not all quantised alike"
        warnings.warn(
            f"fp4kit: expanded to {checkpoint.dtype}, {cause}: {abbreviate(expanded)}", stacklevel=6
        )
    return dataclasses.replace(checkpoint, entries=entries)


def _quantise(
    experts: SeparateExperts, module: Any, recipe: Recipe, dtype: torch.dtype, device: torch.device
) -> None:
    """Replaces the members by FP4 ones, with the values that they would get as part of a stack."""
    axis = int(stacks.is_interleaved(module))

    @functools.lru_cache(1)
    def quantised(matrix: tuple[Entry, ...]) -> dict[str, Tensor]:
        weights = {entry: entry.read().to(device, dtype) for entry in matrix}
        for entry, weight in weights.items():
            if cause := checks.why_not_finite(weight):
                raise entry.error(cause)
        joined = torch.stack(list(weights.values()), axis)
        whole: Any = recipe.quantize(joined.flatten(0, 1), None).cpu()
        parts = (each.unflatten(0, joined.shape[:2]).unbind(axis) for each in (whole.codes, whole.scales))
        return {
            entry.name: whole._like(codes, scales, whole.global_scale)
            for entry, codes, scales in zip(matrix, *parts, strict=True)
        }

    def read(matrix: tuple[Entry, ...], name: str) -> Tensor:
        return quantised(matrix).pop(name)

    scheme = Scheme(recipe.format, input_rotation=recipe.rotation)
    matrix_of = {
        entry.name: tuple(matrix) for matrix in experts.matrices(stacks.has_gate(module)) for entry in matrix
    }
    for key, entry in experts.members.items():
        if matrix := matrix_of.get(entry.name):
            reader = functools.partial(read, matrix, entry.name)
            experts.members[key] = dataclasses.replace(
                entry, storage=recipe.format, scheme=scheme, read=reader
            )


def _dense_stack(stack: Entry, module: Any) -> Entry:
    def read() -> Tensor:
        return to_nk_order(module, dense(stack.read())).contiguous()

    count, *sides = stack.shape
    shape = count, *sides[:: -1 if stacks.is_transposed(module) else 1]
    return Entry(stack.name, stack.file, shape, "bf16", stack.nbytes, read)
