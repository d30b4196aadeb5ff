"""Humming (humming-kernels 0.1.21.post1) as a contender, on the same codes and scales as fp4kit."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from fp4kit import FP4Tensor

DEFAULT, TUNED, OVERLAPPED = "Humming default", "Humming tuned", "Humming with dependent launch"
WEIGHT_CONFIGS = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
}


def _tensors(w: FP4Tensor) -> dict[str, Tensor]:
    if w.global_scale is None:
        return {"weight": w.codes, "weight_scale": w.scales}
    scales, global_scale = w.scales.view(torch.float8_e4m3fn), w.global_scale.flatten()
    return {"weight": w.codes, "weight_scale": scales, "weight_scale_2": global_scale}


def _layer(
    tensors: dict[str, Tensor], w: FP4Tensor, dtype: torch.dtype, pad_k: int = 1, **options: Any
) -> HummingLayer:
    experts, n, k = (None, *w.shape)[-3:]
    config = dict(WEIGHT_CONFIGS[w.format])
    with w.device:
        layer = HummingLayer(
            n,
            k,
            config,
            pad_n_to_multiple=128,
            pad_k_to_multiple=pad_k,
            num_experts=experts,
            torch_dtype=dtype,
            **options,
        )
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def _default_config(layer: HummingLayer, rows: int, **options: Any) -> dict[str, Any]:
    """Naming the default, rather than leaving Humming to look it up, compiles one kernel in place of 30."""
    defaults = get_heuristics_config(layer.humming_config, **options)
    return next(config for above, up_to, config in defaults if above < rows <= up_to)


def _calls(
    x: Tensor, layers: Sequence[HummingLayer], configs: Mapping[str, Any]
) -> dict[str, list[Callable[[], Tensor]]]:
    return {
        name: [functools.partial(layer, x, tuning_config=json.dumps(config)) for layer in layers]
        for name, config in configs.items()
    }


def contenders(
    x: Tensor, w: FP4Tensor, copies: int, tuned: Mapping[str, Any] | None = None
) -> dict[str, list[Callable[[], Tensor]]]:
    """Returns Humming with its default config, and with the one that `tuned` holds under "M,N,K"."""
    tensors = _tensors(w)
    layers = [_layer(tensors, w, x.dtype) for _ in range(copies)]

    configs = {DEFAULT: (default := _default_config(layers[0], len(x)))}
    if tuned is not None:
        configs[TUNED] = tuned.get(f"{len(x)},{w.shape[0]},{w.shape[1]}", default)
    return _calls(x, layers, configs)


def w4a8_contenders(x: Tensor, w: FP4Tensor, copies: int) -> dict[str, list[Callable[[], Tensor]]]:
    """Returns Humming's MXFP4 GEMM that quantises x to FP8, with its default config and with PDL on too."""
    tensors = _tensors(w)
    layers = [_layer(tensors, w, x.dtype, input_config={"dtype": "float8e4m3"}) for _ in range(copies)]
    default = _default_config(layers[0], len(x))
    return _calls(x, layers, {DEFAULT: default, OVERLAPPED: {**default, "use_pdl": True}})


def grouped_contenders(
    w: FP4Tensor, all_offsets: Sequence[Tensor], rows: int, dtype: torch.dtype
) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Returns Humming's contiguous grouped GEMM, with its default config and with PDL turned on too."""
    layer, mode = _layer(_tensors(w), w, dtype, pad_k=128), "grouped_contiguous"
    default = _default_config(layer, rows, gemm_type=mode)
    # Its offsets start with a zero.
    layouts = {offsets: torch.nn.functional.pad(offsets, (1, 0)) for offsets in all_offsets}
    compute = json.dumps({"gemm_type": mode})

    def gemm(config: str, x: Tensor, offsets: Tensor) -> Tensor:
        return layer(x, expert_layout=layouts[offsets], compute_config=compute, tuning_config=config)

    configs = {DEFAULT: default, OVERLAPPED: {**default, "use_pdl": True}}
    return {name: functools.partial(gemm, json.dumps(config)) for name, config in configs.items()}
