"""Which layers share an NVFP4 global scale. A serving engine fuses those that read one input into one matrix.

Engines differ in what they fuse, so a set takes in all that could be: the Linears of one width in one
attention or MLP module, at any depth. Sharing costs no accuracy, since block scales span 2^14.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from fp4kit.core.formats import E2M1_MAX, E4M3_MAX
from fp4kit.models.structure import owner_of, unwrapped, weight_of
from fp4kit.tensor import FP4Tensor

# These read the module's own results. Under any other name, such a layer shares needlessly but harmlessly.
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj")


def bond_of(name: str, modules: Mapping[str, Module]) -> tuple[str, int | None]:
    """A key that a Linear has in common with the others of its set."""
    layer = unwrapped(name)
    if layer.rpartition(".")[2] in OUTPUT_PROJECTIONS or not layer:
        return layer, None
    scope = owner_of(layer)
    if isinstance(modules[scope], torch.nn.Sequential):
        return layer, None
    # A block is a member of a list, and attention and the MLP are its children.
    pieces = scope.split(".")
    if blocks := [depth for depth, piece in enumerate(pieces) if piece.isdigit()]:
        scope = ".".join(pieces[: blocks[-1] + 2])
    return scope, modules[name].in_features  # type: ignore[return-value]


def groups(
    layers: Iterable[str], modules: Mapping[str, Module], tied: Mapping[str, list[str]]
) -> list[list[str]]:
    """The sets among these Linears. Two sets are one if a weight is tied between them."""
    group_of = {name: [name] for name in layers}
    firsts: dict[object, str] = {}
    for name in list(group_of):
        for bond in (bond_of(name, modules), tied[weight_of(name)][0]):
            group, other = group_of[firsts.setdefault(bond, name)], group_of[name]
            if group is not other:
                group += other
                group_of.update(dict.fromkeys(other, group))
    return list({id(group): group for group in group_of.values()}.values())


def joined_scale(earlier: Sequence[Any], amax: float) -> float | None:
    """The global scale of a set's NVFP4 weights, for new members with this largest magnitude.

    If those would saturate, the scale is doubled and the block scales halved, which changes no value.
    None, if that cannot be done exactly or the weights do not agree.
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
