"""`Embedding`: a `torch.nn.Embedding` with a 4-bit or 8-bit weight. It dequantises only the rows used."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from fp4kit.nn.state import FP4Module, local
from fp4kit.tensor import QuantizedTensor


class Embedding(FP4Module, torch.nn.Embedding):
    """What `quantize_model` and `load_model` turn an embedding into. A tied head holds the same weight."""

    _input_scales: ClassVar = {"weight": "input_scale"}
    weight: QuantizedTensor  # type: ignore[assignment]

    @classmethod
    def _adopt(cls, layer: Any, weight: QuantizedTensor) -> Embedding:
        return cls._take_over(layer, {"weight": weight}, None, None)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={local(self.weight).format}"
