"""Finds the layers that must share an NVFP4 global scale.

A serving engine fuses layers that read the same input, such as q, k and v, into one GEMM with one global
scale. Engines differ in what they fuse, so a set includes every candidate: the Linears with the same K in one
attention or MLP module, at any depth. Sharing costs no accuracy, because block scales span a range of 2^14.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from fp4kit.core.formats import E2M1_MAX, E4M3_MAX
from fp4kit.models.layers import linears
from fp4kit.models.structure import owner_of, weight_of, without_peft_wrappers
from fp4kit.tensor import FP4Tensor

# These layers read the module's own results. One under another name shares needlessly, but harmlessly.
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj")


def set_key(name: str, modules: Mapping[str, Module]) -> tuple[str, int | None]:
    """Returns a key that a Linear shares with the other members of its fused set."""
    layer = without_peft_wrappers(name)
    if layer.rpartition(".")[2] in OUTPUT_PROJECTIONS or not layer:
        return layer, None
    scope = owner_of(layer)
    if isinstance(modules[scope], torch.nn.Sequential):
        return layer, None
    # A block is a member of a list, and attention and the MLP are its children.
    pieces = scope.split(".")
    if blocks := [depth for depth, piece in enumerate(pieces) if piece.isdigit()]:
        scope = ".".join(pieces[: blocks[-1] + 2])
    return scope, linears.features(modules[name])[1]


def groups(
    layers: Iterable[str], modules: Mapping[str, Module], tied: Mapping[str, list[str]]
) -> list[list[str]]:
    """Groups these Linears into fused sets. Two sets merge if a weight is tied between them."""
    group_of = {name: [name] for name in layers}
    firsts: dict[object, str] = {}
    for name in list(group_of):
        for bond in (set_key(name, modules), tied[weight_of(name)][0]):
            group, other = group_of[firsts.setdefault(bond, name)], group_of[name]
            if group is not other:
                group += other
                group_of.update(dict.fromkeys(other, group))
    return list({id(group): group for group in group_of.values()}.values())


def extend_scale(earlier: Sequence[Any], amax: float) -> float | None:
    """Returns the global scale for new members, with this amax, of a set that is partly quantised.

    If the new members would saturate, the global scale is doubled and the earlier weights' block scales are
    halved, which changes no value. Returns None if that is not exact, or if the earlier weights disagree.
    """
    if len(scales := {scale for weight in earlier for scale in weight.global_scale.flatten().tolist()}) != 1:
        return None
    (scale,) = scales
    if amax <= (largest := scale * E4M3_MAX * E2M1_MAX):
        return scale
    factor = 2.0 ** math.ceil(math.log2(amax / largest))
    exact = [weight.scales.view(torch.float8_e4m3fn).float() / factor for weight in earlier]
    halved = [each.to(torch.float8_e4m3fn) for each in exact]
    if not all(torch.equal(each.float(), wanted) for each, wanted in zip(halved, exact, strict=True)):
        return None
    for weight, block_scales in zip(earlier, halved, strict=True):
        options = {"global_scale": scale * factor, "rotation": weight.rotation}
        weight.detach().copy_(FP4Tensor.from_packed(weight.codes, block_scales, "nvfp4", **options))
    return scale * factor
