"""A layer's weight in a state dict: plain tensors in the portable layout, which any serialiser can hold."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit.formats import FORMATS
from fp4kit.tensor import FP4Tensor

# It is an entry of its own, because safetensors drops the versions that torch keeps beside a state dict.
VERSION = 1
REQUIRED = ("weight_codes", "weight_scales", "weight_rotation", "version")
GLOBAL_SCALE = "weight_global_scale"


def flatten(weight: FP4Tensor) -> dict[str, Tensor]:
    portable = weight._portable()
    numbers = (torch.tensor(number, device="cpu") for number in (weight.rotation or 0, VERSION))
    parts = dict(zip(REQUIRED, (portable.codes, portable.scales, *numbers), strict=True))
    return parts if weight.global_scale is None else {**parts, GLOBAL_SCALE: weight.global_scale}


def unflatten(state: dict[str, Any], prefix: str, held: FP4Tensor) -> list[str]:
    """Replaces a layer's parts in `state` by one `weight` like `held`. Returns the keys that are missing."""
    if (whole := state.get(f"{prefix}weight")) is not None:
        if not isinstance(whole, FP4Tensor):
            raise TypeError("it is not quantised; load it into the dense layer, and then quantise that")
        return []
    parts = {key: state.pop(prefix + key) for key in (*REQUIRED, GLOBAL_SCALE) if prefix + key in state}
    if (version := int(parts.get("version", VERSION))) != VERSION:
        raise ValueError(f"this fp4kit reads version {VERSION} of a layer's state, got {version}")
    if missing := [prefix + key for key in REQUIRED if key not in parts]:
        return missing

    codes, scales, rotation, _ = (parts[key] for key in REQUIRED)
    for format in FORMATS.values():
        if format.name != held.format and 0 < 2 * codes.numel() == format.block_size * scales.numel():
            raise ValueError(f"the layer is {held.format}, got {format.name}")
    if held.global_scale is not None and GLOBAL_SCALE not in parts:
        return [prefix + GLOBAL_SCALE]
    if (rotation := int(rotation) or None) != held.rotation:
        raise ValueError(f"the layer has rotation={held.rotation}, got rotation={rotation}")
    state[f"{prefix}weight"] = FP4Tensor.from_packed(
        codes, scales, held.format, global_scale=parts.get(GLOBAL_SCALE), rotation=rotation, dtype=held.dtype
    )
    return []
