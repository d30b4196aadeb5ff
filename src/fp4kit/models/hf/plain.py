"""`PlainDecoder`: the model's own code over a static KV cache, so that all steps launch alike."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import cache_utils

from fp4kit.dispatch.capture import CapturedStep
from fp4kit.models.decoding.decoder import Decoder, Prompt

# transformers is renaming the argument.
CACHE_ARGUMENTS = ("cache", "past_key_values")
# These implementations use the mask on the GPU. FlashAttention reads it on the host.
IMPLEMENTATIONS = ("sdpa", "eager")
# These RoPE types choose their frequencies from the current length.
GROWING_ROTARY_TYPES = ("dynamic", "longrope")
# A model that overrides one of these may change its inputs from step to step, in ways that this does not.
LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")


def unsupported_reason(model: Any, is_asked: bool) -> str | None:
    name, takes = type(model).__name__, inspect.signature(model.forward).parameters
    is_usual = "position_ids" in takes and any(argument in takes for argument in CACHE_ARGUMENTS)
    if not (is_usual and model._can_compile_fullgraph and _has_only_keys_and_values(model.config)):
        return f"{name} cannot run on a static cache of keys and values"
    if (implementation := model.config.get_text_config()._attn_implementation) not in IMPLEMENTATIONS:
        return f"its attention is {implementation}, and a graph needs sdpa or eager"
    stock = transformers.GenerationMixin
    if not is_asked and any(getattr(type(model), each) is not getattr(stock, each) for each in LOOP_METHODS):
        return "it prepares its own inputs"
    if model.training:
        return "it is in training mode"
    rotary_types = str([vars(module).get("rope_type") for module in model.modules()])
    for kind in GROWING_ROTARY_TYPES:
        if kind in rotary_types:
            return f"its rotary embedding is of the {kind} type"
    return None


def _has_only_keys_and_values(config: Any) -> bool:
    kinds = cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer
    return all(type(layer) in kinds for layer in cache_utils.StaticCache(config, 1).layers)


class _ConstantsByKernel(TorchFunctionMode):
    """Creates scalar constants with a kernel. transformers 5.17 uploads one each step, which no graph can."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and isinstance(args[0], (int, float)):
            func, args = torch.full, ((), *args)
        return func(*args, **(kwargs or {}))


class PlainDecoder(Decoder):
    def __init__(self, model: Any, sequences: int) -> None:
        # The model holds its idle decoders.
        self._model = weakref.proxy(model)
        self._tokens, self._positions = torch.zeros(2, sequences, 1, dtype=torch.long, device=model.device)
        self._mask = self._tokens.new_ones(sequences, 0)
        # A sliding-window cache counts on the host, which a graph would freeze. The mask slides anyway.
        self._layers: list[Any] = []

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self._layers)

    def _forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any) -> Tensor:
        takes = inspect.signature(self._model.forward).parameters
        options = {next(filter(takes.__contains__, CACHE_ARGUMENTS)): cache, "use_cache": True}
        if "logits_to_keep" in takes:
            options["logits_to_keep"] = 1
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        return self._model(**inputs, **options, return_dict=True).logits[:, -1]

    def _store(self, filled: list[Any], capacity: int) -> None:
        """Moves each layer's keys and values into the static cache, which is made anew if it is too small."""
        if capacity > self.capacity:
            self._mask = F.pad(self._mask, (0, capacity - self.capacity), value=1)
            self._layers = [cache_utils.StaticLayer(capacity) for _ in filled]
            self.capacity, self._graph = capacity, None
        for layer in self._layers:
            layer.reset()
            layer.update((source := filled.pop(0)).keys, source.values)

    def prefill(self, prompt: Prompt, start: int, capacity: int) -> Tensor:
        # With no config, the cache keeps the keys that have left a sliding window.
        cache, length = transformers.DynamicCache(), prompt.tokens.shape[1]
        for index, layer in enumerate(self._layers if start else ()):
            cache.update(layer.keys[:, :, :start], layer.values[:, :, :start], index)
        logits = self._forward(prompt.tokens[:, start:], prompt.mask, prompt.positions[:, start:], cache)
        self._store(cache.layers, capacity)
        # The mask hides only the prompt's padding. Causality hides the unfilled slots.
        self._mask[:, :length], self._mask[:, length:] = prompt.mask, 1
        self._positions.copy_(prompt.positions[:, -1:] + 1)
        return logits.float()

    def grow(self, capacity: int) -> None:
        self._store(self._layers, capacity)

    def _run_step(self) -> Tensor:
        with _ConstantsByKernel():
            logits = self._forward(self._tokens, self._mask, self._positions, cache_utils.Cache(self._layers))
        self._positions += 1
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens[:, None])
        self._graph = self._graph or CapturedStep(self._tokens.device)
        return self._graph(self._run_step)
