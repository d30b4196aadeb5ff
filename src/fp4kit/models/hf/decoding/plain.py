"""A step through the model's own code, arranged so that every step launches the same kernels."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import cache_utils

from fp4kit.models.hf.decoding.graph import Step, as_graph
from fp4kit.models.hf.decoding.prompt import CACHE_ARGUMENTS, Prefilled, Prompt

# These take the mask as it is. Flash attention reads it on the host.
IMPLEMENTATIONS = ("sdpa", "eager")


def obstacle(model: Any) -> str | None:
    name, takes = type(model).__name__, inspect.signature(model.forward).parameters
    is_usual = "position_ids" in takes and any(argument in takes for argument in CACHE_ARGUMENTS)
    if not (is_usual and model._can_compile_fullgraph and _has_only_keys_and_values(model.config)):
        return f"{name} cannot run on a static cache of keys and values"
    if (implementation := model.config.get_text_config()._attn_implementation) not in IMPLEMENTATIONS:
        return f"its attention is {implementation}, and a graph needs sdpa or eager"
    return None


def _has_only_keys_and_values(config: Any) -> bool:
    kinds = cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer
    return all(type(layer) in kinds for layer in cache_utils.StaticCache(config, 1).layers)


class _ConstantsByKernel(TorchFunctionMode):
    """In transformers 5.17, eager attention's mask uploads a zero on every step, which no graph can do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and isinstance(args[0], (int, float)):
            func, args = torch.full, ((), *args)
        return func(*args, **(kwargs or {}))


class PlainDecoder(Prefilled):
    def start(self, tokens: Tensor, capacity: int) -> tuple[Tensor, Step]:
        """Moves the cache, which is full, into a larger one, and takes a step."""
        # A sliding window's own cache counts on the host, which a graph would freeze. The mask slides anyway.
        layers, mask = [cache_utils.StaticLayer(capacity) for _ in self.cached], self.mask(capacity)
        for index, layer in enumerate(layers):
            self.cached[index] = layer.update(*self.cached[index])
        cache = cache_utils.Cache(layers)

        def step(tokens: Tensor) -> Tensor:
            with _ConstantsByKernel():
                logits = Prompt(tokens[:, None], mask, self.positions).run(self.model, cache)
            self.positions += 1
            return logits

        return as_graph(step, tokens, may_sync=True)
