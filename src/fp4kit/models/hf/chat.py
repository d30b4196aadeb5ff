"""The text side of `fp4kit generate` and `chat`: tokenises a prompt, then streams and times the reply."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from fp4kit.checkpoints import Checkpoint, CheckpointError, aux_files
from fp4kit.checkpoints.config import Section, check_content
from fp4kit.models.decoding import hook
from fp4kit.models.decoding.loop import Conversation
from fp4kit.models.hf import logs
from fp4kit.models.hf.logs import blaming

# --- Tokenising a prompt


MAX_PROMPT_TOKENS = 1 << 21
# How many characters are tokenised at a time, and the most tokens that one cut can add.
PIECE, CUT_TOKENS = 1 << 16, 16


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint has a tokenizer. For a hub model, this fetches the auxiliary files."""
    names = checkpoint.source.find_aux_files(checkpoint.files)
    return any(aux_files.matches(name, aux_files.VOCABULARY) for name in names)


def load_tokenizer(checkpoint: Checkpoint, config: Any, trust_remote_code: bool) -> Any:
    # Given no files, transformers makes a tokenizer with an empty vocabulary.
    if not has_tokenizer(checkpoint):
        raise CheckpointError("holds no tokenizer; copy its files from the original model", checkpoint.folder)
    for name in aux_files.find(checkpoint.folder, aux_files.TOKENIZER):
        check_content(checkpoint.folder / name)
    with blaming(checkpoint.folder, "load its tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=trust_remote_code
        )


def check_special_tokens(checkpoint: Checkpoint) -> None:
    stated = Section.read(checkpoint.folder / aux_files.GENERATION_CONFIG)
    for key, value in stated.values.items():
        numbers = value if isinstance(value, list) else [value]
        if key.endswith("_token_id") and value is not None and any(type(each) is not int for each in numbers):
            raise stated.invalid(key, "must be a whole number, or a list of them")


def check_length(tokenizer: Any, prompt: str, model: Any) -> None:
    """Refuses a prompt that is far too long without tokenising all of it, which could take gigabytes."""
    limit, count = max_positions(model), 0
    for first in range(0, len(prompt) - PIECE, PIECE):
        tokens = tokenizer(prompt[first : first + PIECE], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        if (count := count + len(tokens) - CUT_TOKENS) >= limit:
            raise ValueError(f"the prompt has over {count} tokens, and the model takes from 1 to {limit - 1}")


def max_positions(model: Any) -> int:
    return min(_positions(model) or MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS)


def _positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def encode(tokenizer: Any, prompt: str, system: str | None, as_chat: bool) -> torch.Tensor:
    """Returns the prompt's token ids [1, length], through the chat template if there is one."""
    if as_chat and tokenizer.chat_template:
        turns = ("system", system), ("user", prompt)
        return encode_messages(tokenizer, [{"role": role, "content": text} for role, text in turns if text])
    if system is not None:
        raise ValueError("--system needs a chat template, and none is in use")
    return torch.tensor([tokenizer(prompt, verbose=False)["input_ids"]], dtype=torch.long)


def encode_messages(tokenizer: Any, messages: list[dict[str, str]]) -> torch.Tensor:
    with blaming(tokenizer.name_or_path, "apply its chat template"):
        tokens = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, tokenizer_kwargs={"verbose": False}
        )
    return torch.tensor([tokens["input_ids"]], dtype=torch.long)


def check_takes_text(model: Any) -> None:
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} does not generate text")
    if model.main_input_name != "input_ids":
        raise ValueError(f"{type(model).__name__} takes {model.main_input_name}, not a prompt")


def check_token_id(token: int, model: Any) -> None:
    if token >= (count := model.get_input_embeddings().weight.shape[0]):
        raise ValueError(f"the tokenizer gave token {token}, and the model knows only {count}")


def max_new_tokens(prompt: torch.Tensor, model: Any, wanted: int) -> int:
    """Returns how many of the wanted tokens fit. It needs no weights, so it can run before loading."""
    check_takes_text(model)
    length = prompt.shape[1]
    positions = _positions(model) or length + wanted
    if not 0 < length < positions:
        raise ValueError(f"the prompt has {length} tokens, and the model takes from 1 to {positions - 1}")
    check_token_id(int(prompt.max()), model)
    return min(wanted, positions - length)


# --- Streaming a reply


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
