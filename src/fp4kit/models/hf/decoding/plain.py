"""A step through the model's own code, arranged so that every step launches the same kernels."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils

from fp4kit.models.hf.decoding.graph import Step, as_graph

# transformers is renaming the argument.
CACHE_ARGUMENTS = ("cache", "past_key_values")
# These take the mask as it is. Flash attention reads it on the host.
IMPLEMENTATIONS = ("sdpa", "eager")


class Prompt(NamedTuple):
    # All are [sequences, length].
    tokens: Tensor
    mask: Tensor
    positions: Tensor

    def run(self, model: Any, cache: Any) -> Tensor:
        """The logits that follow the last token."""
        takes = inspect.signature(model.forward).parameters
        options = {next(filter(takes.__contains__, CACHE_ARGUMENTS)): cache, "use_cache": True}
        if "logits_to_keep" in takes:
            options["logits_to_keep"] = 1
        inputs = {"input_ids": self.tokens, "attention_mask": self.mask, "position_ids": self.positions}
        return model(**inputs, **options, return_dict=True).logits[:, -1]

    def next_positions(self) -> Tensor:
        return self.positions[:, -1:] + 1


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


class PlainDecoder:
    def __init__(self, model: Any, prompt: Prompt, capacity: int) -> None:
        self._model, self._cache = model, cache_utils.StaticCache(model.config, capacity)
        # A sliding window's own cache counts on the host, which a graph would freeze. The mask slides anyway.
        self._cache.layers = [cache_utils.StaticLayer(capacity) for _ in self._cache.layers]
        # The slots still to be filled are hidden by causality.
        self._mask = F.pad(prompt.mask, (0, capacity - prompt.mask.shape[1]), value=1)
        self.prompt_logits = prompt._replace(mask=self._mask).run(model, self._cache)
        self._positions = prompt.next_positions()

    def start(self, tokens: Tensor) -> tuple[Tensor, Step]:
        return as_graph(self._step, tokens, may_sync=True)

    def _step(self, tokens: Tensor) -> Tensor:
        logits = Prompt(tokens[:, None], self._mask, self._positions).run(self._model, self._cache)
        self._positions += 1
        return logits
