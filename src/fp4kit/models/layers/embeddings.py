"""Dense embeddings: `torch.nn.Embedding`, and subclasses such as Gemma's, which scales the rows."""

from __future__ import annotations

from typing import Any

import torch

from fp4kit.models.layers import probes
from fp4kit.nn.embedding import Embedding
from fp4kit.nn.subclasses import fp4_subclass
from fp4kit.ops.quantize import quantize


def packed_class(layer: Any) -> type[Embedding] | None:
    """Returns the class that the layer gets with a packed weight, or None if it cannot have one."""
    if layer.max_norm is not None:
        return None
    own: type = type(layer)
    if own is torch.nn.Embedding:
        return Embedding
    parameters = {name: each if each is None else each.to("meta") for name, each in layer._parameters.items()}
    parameters["weight"] = quantize(layer.weight.to("meta"), "fp8")
    tokens = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    return None if probes.run(layer, parameters, tokens) is None else fp4_subclass(own, True)
