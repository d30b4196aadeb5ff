"""The decode loop, which keeps the GPU one step ahead of the host, and every reason to fall back."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from fp4kit.dispatch import get_backend
from fp4kit.models.hf.decode import (
    CACHE_ARGUMENTS,
    FusedDecoder,
    PlainDecoder,
    Prompt,
    Step,
    can_fuse_step,
    plain_unsupported_reason,
)
from fp4kit.models.sharding import is_sharded

MODES = ("greedy_search", "sample")
# transformers does not pass these arguments on to a custom decoding method.
WITHHELD = ("assistant_model", "custom_generate", "synced_gpus", "token_healing", "trust_remote_code")
INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_ARGUMENTS)
# These RoPE types choose their frequencies on the host, from the current length.
GROWING_ROTARY_TYPES = ("dynamic", "longrope")
# The KV cache grows by half, and by at least this many tokens. Each growth costs a graph capture.
MIN_GROWTH = 1024

# One call decodes at a time: graphs share a memory pool, and a capture monopolises torch's generator.
_decode_lock = threading.RLock()


class Unsupported(Exception):
    """The call must use transformers' own loop, for this reason. Nothing has been generated or streamed."""


def generate_with_graph(model: Any, inputs: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Runs `model.generate` with fp4kit's decode loop in place of its own.

    transformers still prepares the inputs, the logits processors and the stopping criteria.
    """
    if model.config.is_encoder_decoder:
        raise Unsupported("the model has an encoder")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise Unsupported("the adapter adds to the prompt")
    for name in (*WITHHELD, *CACHE_ARGUMENTS):
        if options.get(name) not in (None, False):
            raise Unsupported(f"{name} was given")
    options = dict(options)
    streamer, tokenizer = options.pop("streamer", None), options.pop("tokenizer", None)
    defaults = options.get("generation_config") or model.generation_config
    if tokenizer is not None and (strings := options.get("stop_strings", defaults.stop_strings)):
        criteria = [
            *(options.get("stopping_criteria") or ()),
            transformers.StopStringCriteria(tokenizer, strings),
        ]
        options |= {"stopping_criteria": transformers.StoppingCriteriaList(criteria), "stop_strings": None}

    def method(model: Any, tokens: Tensor, **rest: Any) -> Tensor:
        return _decode(model, tokens, streamer, **rest)

    return model.generate(inputs=inputs, **options, custom_generate=method)


def _unsupported_reason(model: Any, config: Any, inputs: dict[str, Any]) -> str | None:
    if (mode := config.get_generation_mode().value) not in MODES:
        return f"{mode.replace('_', ' ')} was asked for"
    for name in ("return_dict_in_generate", "prefill_chunk_size", "guidance_scale"):
        if getattr(config, name, None):
            return f"{name} was given"
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        return f"the {config.cache_implementation} cache was asked for"
    for name, value in inputs.items():
        if name not in INPUTS and (isinstance(value, Tensor) or value):
            return f"{name} was given"
    if (positions := inputs.get("position_ids")) is not None and positions.dim() != 2:
        return "its positions have several axes"
    if len({parameter.device for parameter in model.parameters()}) > 1 or is_sharded(model):
        return "the model is not all on one device"
    rotary_types = str([vars(module).get("rope_type") for module in model.modules()])
    for kind in GROWING_ROTARY_TYPES:
        if kind in rotary_types:
            return f"its rotary embedding is of the {kind} type"
    return None


def _decode(
    model: Any,
    tokens: Tensor,
    streamer: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Tensor:
    config = generation_config
    if reason := _unsupported_reason(model, config, inputs):
        raise Unsupported(reason)
    is_fused = can_fuse_step(model, config.max_length)
    if not is_fused and (reason := plain_unsupported_reason(model)):
        raise Unsupported(reason)

    mask, positions = inputs.get("attention_mask"), inputs["position_ids"]
    parts = tokens, torch.ones_like(tokens) if mask is None else mask, positions.expand_as(tokens)
    prompt = Prompt(*(part.to(model.device) for part in parts))
    if streamer is not None:
        streamer.put(tokens.cpu())
    with _decode_lock, get_backend(model.device).current():
        decoder = (FusedDecoder if is_fused else PlainDecoder)(model, prompt)
        sampler = Sampler(prompt.tokens, config, logits_processor, stopping_criteria)
        try:
            _run(decoder, sampler, config.max_length, streamer)
        finally:
            # The next graph may run on another stream, and in the same memory.
            _copy_to_host_async(sampler.finished)()
    if streamer is not None:
        streamer.end()
    return sampler.sequences.to(tokens.device)


class Sampler:
    """Turns logits into tokens. It never syncs, unless a logits processor or stopping criterion does."""

    def __init__(self, prompt: Tensor, config: Any, processors: Any, criteria: Any) -> None:
        self.sequences, self.finished = prompt, prompt.new_zeros(len(prompt), dtype=torch.bool)
        self._samples, self._processors, self._criteria = config.do_sample, processors, criteria
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = config._pad_token_tensor.to(prompt.device) if pads else None

    def __call__(self, logits: Tensor) -> Tensor:
        scores = self._processors(self.sequences, logits.to(torch.float32, copy=True))
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else scores.argmax(-1)
        if self._pad is not None:
            tokens = torch.where(self.finished, self._pad, tokens)
        self.sequences = torch.cat((self.sequences, tokens[:, None]), 1)
        self.finished = self.finished | self._criteria(self.sequences, None)
        return tokens


def _copy_to_host_async(values: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host, and returns a function that waits for that copy alone."""
    copy, event = values.to("cpu", non_blocking=True), torch.cuda.Event() if values.is_cuda else None
    if event is not None:
        event.record()

    def arrived() -> Tensor:
        if event is not None:
            event.synchronize()
        return copy

    return arrived


def _run(decoder: FusedDecoder | PlainDecoder, sampler: Sampler, max_length: int, streamer: Any) -> None:
    """Decodes until every sequence ends.

    Each step is launched before the host reads the previous token, so the step after the last token is
    wasted. A token is streamed before any capture that follows it.
    """
    logits, capacity = decoder.prompt_logits, 0
    step: Step | None = None
    while True:
        tokens = sampler(logits)
        arrived, length = (
            _copy_to_host_async(torch.stack((tokens, sampler.finished))),
            sampler.sequences.shape[1],
        )
        if step is not None and length <= capacity:
            logits = step(tokens)
        else:
            step = None
        on_host, finished = arrived()
        if streamer is not None:
            streamer.put(on_host.clone())
        if finished.all() or length >= max_length:
            return
        if step is None:
            # The last token of all is never fed back.
            capacity = min(length + max(length // 2, MIN_GROWTH), max_length - 1)
            logits, step = decoder.start(tokens, capacity)
