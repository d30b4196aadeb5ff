"""Text from a prompt, piece by piece, and how fast it came."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fp4kit.models.generating import generate
from fp4kit.models.hf import logs

# Below this, sampling takes the likeliest token anyway, and the logits may overflow.
LEAST_TEMPERATURE = 1e-6


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    # Of the tokens after the first. None, if there were none.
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


@logs.held()
def answer(
    model: Any,
    tokenizer: Any,
    prompt: torch.Tensor,
    limit: int,
    temperature: float | None,
    show: Callable[[str], None],
) -> Reply:
    """A `temperature` of None keeps the model's own way of sampling, and 0 takes the likeliest token."""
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
    if temperature is not None and temperature < LEAST_TEMPERATURE:
        options |= {"do_sample": False, "temperature": 1.0}
    if model.device.type == "cuda":
        # The kernels for the prompt and for one token compile here, and not on the clock.
        with torch.random.fork_rng([model.device]):
            generate(model, **options, min_new_tokens=2, max_new_tokens=2)

    streamer = _Streamer(tokenizer, show)
    start = time.perf_counter()
    generate(model, **options, max_new_tokens=limit, streamer=streamer)
    first, *later = streamer.arrivals
    rate = len(later) / (later[-1] - first) if later and later[-1] > first else None
    return Reply("".join(streamer.pieces), prompt.shape[1], 1 + len(later), first - start, rate)
