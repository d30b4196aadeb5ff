"""Streams and times a model's reply, for `fp4kit generate` and `fp4kit chat`."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fp4kit.models.decoding import hook
from fp4kit.models.decoding.loop import Conversation
from fp4kit.models.hf import logs

# Below this, sampling takes the likeliest token anyway, and the logits may overflow.
MIN_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    # The rate of the tokens after the first, or None if there were none.
    tokens_per_second: float | None


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show
        self.pieces: list[str] = []
        self.arrivals: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        # The tokens are on the CPU by now, so the GPU has finished with them.
        if not self.next_tokens_are_prompt:
            self.arrivals += [time.perf_counter()] * value.numel()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.pieces.append(text)
        self.show(text)


@logs.deferred()
def answer(
    model: Any,
    tokenizer: Any,
    prompt: torch.Tensor,
    limit: int,
    temperature: float | None,
    show: Callable[[str], None],
    conversation: Conversation | None = None,
    criteria: Sequence[Callable[..., torch.Tensor]] = (),
) -> Reply:
    """Streams a reply to `show`. A `temperature` of None keeps the model's sampling, and 0 is greedy."""
    options: dict[str, Any] = {
        "input_ids": prompt.to(model.device),
        "max_length": None,
        "tokenizer": tokenizer,
    }
    options |= {"num_beams": 1, "num_return_sequences": 1}
    options["attention_mask"] = torch.ones_like(options["input_ids"])
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = tokenizer.pad_token_id or tokenizer.eos_token_id
    if temperature is not None:
        options |= {"do_sample": True, "temperature": temperature}
    elif model.generation_config.do_sample:
        temperature = model.generation_config.temperature
    if temperature is not None and temperature < MIN_TEMPERATURE:
        options |= {"do_sample": False, "temperature": 1.0}
    if conversation is None:
        # Warm up, so that compiling is not timed. A CPU's long prefill takes more time than it would save.
        is_gpu = model.device.type == "cuda"
        short = {name: options[name][:, : None if is_gpu else 32] for name in ("input_ids", "attention_mask")}
        with torch.random.fork_rng([model.device] * is_gpu):
            hook.generate(model, None, options | short | {"min_new_tokens": 2, "max_new_tokens": 2})

    streamer, start = _Streamer(tokenizer, show), time.perf_counter()
    options |= {"max_new_tokens": limit, "streamer": streamer, "stopping_criteria": list(criteria)}
    hook.generate(model, None, options, conversation)
    first, *later = streamer.arrivals
    rate = len(later) / (later[-1] - first) if later and later[-1] > first else None
    return Reply("".join(streamer.pieces), prompt.shape[1], 1 + len(later), first - start, rate)
