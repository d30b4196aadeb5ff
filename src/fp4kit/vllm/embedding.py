"""The method that loads a packed embedding. It is dequantised, since vLLM shards and ties only dense ones."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from fp4kit.checkpoints import CheckpointError
from fp4kit.checkpoints.dialects.base import SCALES, PartNames
from fp4kit.core.formats import FP8, MXFP4, NVFP4, Format
from fp4kit.tensor import from_parts
from fp4kit.vllm.parts import plain_parameter


class Fp4kitEmbeddingMethod(UnquantizedEmbeddingMethod):
    """Collects the parts as they come, and gives their values to vLLM's own loader. A dense weight passes."""

    def __init__(self, names: PartNames) -> None:
        super().__init__()
        self._names = names
        self._parts: dict[str, Tensor] = {}
        self._placeholders = {names.codes, SCALES, names.global_scale} - {"weight"}

    def create_weights(self, layer: Any, *args: Any, **attributes: Any) -> None:
        super().create_weights(layer, *args, **attributes)
        layer.weight.weight_loader = functools.partial(self._load, layer, "weight")
        for part in self._placeholders:
            layer.register_parameter(
                part, plain_parameter(torch.empty(0), functools.partial(self._load, layer, part))
            )

    def _load(self, layer: Any, part: str, param: Tensor, loaded_weight: Tensor) -> None:
        if part == "weight" and loaded_weight.itemsize > 1:
            return layer.weight_loader(param, loaded_weight)
        self._parts["weight" if part == self._names.codes else part] = loaded_weight.cpu()
        if not {"weight", SCALES} <= self._parts.keys():
            return None
        codes, scales, global_scale = self._parts["weight"], self._parts[SCALES], None
        format: Format = FP8 if codes.is_floating_point() else NVFP4 if scales.is_floating_point() else MXFP4
        if format is FP8:
            scales = scales.reshape(-1, 1).expand(len(codes), 1)
        elif format is NVFP4:
            if (stored := self._parts.get(self._names.global_scale)) is None:
                return None
            global_scale = stored.float().reciprocal() if self._names.holds_divisors else stored.float()
        self._parts = {}
        values = from_parts(format, codes, scales, global_scale, None, layer.weight.dtype).dequantize()
        return layer.weight_loader(layer.weight, values)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._parts:
            raise CheckpointError(
                f"lacks a part, and has only {', '.join(sorted(self._parts))}", tensor="the embedding"
            )
        while self._placeholders:
            delattr(layer, self._placeholders.pop())
        super().process_weights_after_loading(layer)
