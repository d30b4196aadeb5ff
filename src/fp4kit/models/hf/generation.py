"""Text from a prompt, piece by piece, and how fast it came."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fp4kit.checkpoints import Checkpoint, CheckpointError, companions, documents
from fp4kit.models.generating import generate
from fp4kit.models.hf import architecture


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    # Of the tokens after the first. None, if there were none.
    tokens_per_second: float | None


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """For a caller that draws its own."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


def load_tokenizer(checkpoint: Checkpoint, config: Any, trust_remote_code: bool) -> Any:
    # Given no files, transformers makes a tokenizer with an empty vocabulary.
    if not companions.find(checkpoint.folder, companions.VOCABULARY):
        raise CheckpointError("holds no tokenizer; copy its files from the original model", checkpoint.folder)
    for name in companions.find(checkpoint.folder, companions.TOKENIZER):
        documents.check_content(checkpoint.folder / name)
    with architecture.blaming(checkpoint.folder, "load its tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=trust_remote_code
        )


def encode(tokenizer: Any, prompt: str, system: str | None, as_chat: bool) -> torch.Tensor:
    """Token numbers [1, length], through the chat template if there is one."""
    if as_chat and tokenizer.chat_template:
        turns = [
            {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text
        ]
        with architecture.blaming(tokenizer.name_or_path, "apply its chat template"):
            tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)
    elif system is not None:
        raise ValueError("--system needs a chat template, and none is in use")
    else:
        tokens = tokenizer(prompt)
    return torch.tensor([tokens["input_ids"]], dtype=torch.long)


def check_takes_text(model: Any) -> None:
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text")
    if model.main_input_name != "input_ids":
        raise ValueError(f"{type(model).__name__} takes {model.main_input_name}, not a prompt")


def check_known(token: int, model: Any) -> None:
    if token >= (count := model.get_input_embeddings().weight.shape[0]):
        raise ValueError(f"the tokenizer gave token {token}, and the model knows only {count}")


def room_after(prompt: torch.Tensor, model: Any, wanted: int) -> int:
    """How many of the wanted tokens fit. It needs no weights, so a bad prompt is refused before loading."""
    check_takes_text(model)
    length, text_config = prompt.shape[1], model.config.get_text_config()
    positions = getattr(text_config, "max_position_embeddings", None) or length + wanted
    if not 0 < length < positions:
        raise ValueError(f"the prompt has {length} tokens, and the model takes from 1 to {positions - 1}")
    check_known(int(prompt.max()), model)
    return min(wanted, positions - length)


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


def answer(
    model: Any,
    tokenizer: Any,
    prompt: torch.Tensor,
    limit: int,
    temperature: float | None,
    show: Callable[[str], None],
) -> Reply:
    """A `temperature` of None keeps the model's own way of sampling, and 0 takes the likeliest token."""
    options: dict[str, Any] = {"input_ids": prompt.to(model.device), "max_length": None, "num_beams": 1}
    options["attention_mask"] = torch.ones_like(options["input_ids"])
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = tokenizer.pad_token_id or tokenizer.eos_token_id
    if temperature is not None:
        options |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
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
