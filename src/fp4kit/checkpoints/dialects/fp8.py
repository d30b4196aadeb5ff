"""DeepSeek's FP8 checkpoints, and the releases that add FP4 experts to them.

DeepSeek-V4's own experts are MXFP4. NVIDIA's release of it keeps `quant_method: "fp8"`, and states its NVFP4
experts in ModelOpt's keys beside that.
"""

from __future__ import annotations

import torch

from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.base import SCALES, LayeredDialect, Pool, block_size
from fp4kit.checkpoints.dialects.modelopt import ModelOpt
from fp4kit.checkpoints.weights import FP8_DTYPES, Entry, Scheme
from fp4kit.core.formats import MXFP4


class Fp8(LayeredDialect):
    name = "fp8"
    names = ModelOpt.names

    def __init__(self, quant_config: Section) -> None:
        super().__init__(quant_config)
        self.fp8_blocks += block_size(quant_config, "weight_block_size")
        self.formats.add(MXFP4.name)
        self._modelopt = ModelOpt(quant_config) if quant_config.get("quant_algo", str) else None
        if self._modelopt:
            self.formats |= self._modelopt.formats
            self.has_fp8_cache = self._modelopt.has_fp8_cache

    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        return self._modelopt.scheme(layer, format, shape) if self._modelopt else Scheme(format)

    def quantises_fp8_inputs(self, layer: str) -> bool:
        return True

    def take_weights(self, pool: Pool) -> list[Entry]:
        # DeepSeek-V4 calls its block scales `scale`, and stores FP4 codes as signed bytes.
        for name, weight in list(pool.tensors.items()):
            layer, _, part = name.rpartition(".")
            if part != "weight" or weight.dtype not in ("I8", *FP8_DTYPES):
                continue
            if scales := pool.take(f"{layer}.scale"):
                pool.tensors[f"{layer}.{SCALES}"] = scales
                if weight.dtype == "I8":
                    pool.tensors[name] = weight.viewed_as(weight.shape, lambda x: x.view(torch.uint8), "U8")
        return super().take_weights(pool)
