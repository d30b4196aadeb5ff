"""Humming (humming-kernels 0.1.21.post1) as a contender, on the same codes and scales as fp4kit."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from fp4kit import FP4Tensor

DEFAULT, TUNED = "Humming default", "Humming tuned"
WEIGHT_CONFIGS = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
}


def _layer(tensors: dict[str, Tensor], w: FP4Tensor, dtype: torch.dtype) -> HummingLayer:
    n, k = w.shape
    config = dict(WEIGHT_CONFIGS[w.format])
    with w.device:
        layer = HummingLayer(
            shape_n=n, shape_k=k, weight_config=config, pad_n_to_multiple=128, torch_dtype=dtype
        )
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def contenders(
    x: Tensor, w: FP4Tensor, copies: int, tuned: Mapping[str, Any] | None = None
) -> dict[str, list[Callable[[], Tensor]]]:
    """Humming with its default settings, and with those that `tuned` holds under "M,N,K"."""
    tensors = {"weight": w.codes, "weight_scale": w.scales}
    if w.global_scale is not None:
        tensors["weight_scale"] = w.scales.view(torch.float8_e4m3fn)
        tensors["weight_scale_2"] = w.global_scale.reshape(1)
    layers = [_layer(tensors, w, x.dtype) for _ in range(copies)]

    # Naming the default, rather than leaving Humming to look it up, compiles one kernel in place of 30.
    defaults = get_heuristics_config(layers[0].humming_config)
    default = next(config for above, up_to, config in defaults if above < len(x) <= up_to)
    configs = {DEFAULT: default}
    if tuned is not None:
        configs[TUNED] = tuned.get(f"{len(x)},{w.shape[0]},{w.shape[1]}", default)
    return {
        name: [functools.partial(layer, x, tuning_config=json.dumps(config)) for layer in layers]
        for name, config in configs.items()
    }
