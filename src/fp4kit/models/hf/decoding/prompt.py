"""The pass over a prompt, which both decoders leave to the model's own code."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch.nn.functional as F
import transformers
from torch import Tensor

# transformers is renaming the argument.
CACHE_ARGUMENTS = ("cache", "past_key_values")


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


class Prefilled:
    """What the steps go on from."""

    def __init__(self, model: Any, prompt: Prompt) -> None:
        # With no config, it keeps the keys that have left a sliding window.
        cache = transformers.DynamicCache()
        self.model, self.prompt_logits = model, prompt.run(model, cache)
        # Each layer's keys and values, [sequences, heads, slots, size].
        self.cached: list[tuple[Tensor, Tensor]] = [(layer.keys, layer.values) for layer in cache.layers]
        self.positions = prompt.positions[:, -1:] + 1
        self._prompt_mask = prompt.mask

    def mask(self, capacity: int) -> Tensor:
        """Zero for the prompt's padding alone. The slots still to be filled are hidden by causality."""
        return F.pad(self._prompt_mask, (0, capacity - self._prompt_mask.shape[1]), value=1).contiguous()
