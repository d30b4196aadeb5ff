"""Loads a checkpoint's tokenizer, and turns a prompt into tokens that the model can take."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from fp4kit.checkpoints import Checkpoint, CheckpointError, aux_files
from fp4kit.checkpoints.config import Section, check_content
from fp4kit.models.hf.logs import blaming
from fp4kit.models.structure import context_length, vocabulary_size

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
    return min(context_length(model) or MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS)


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
    if token >= (count := vocabulary_size(model)):
        raise ValueError(f"the tokenizer gave token {token}, and the model knows only {count}")


def max_new_tokens(prompt: torch.Tensor, model: Any, wanted: int) -> int:
    """Returns how many of the wanted tokens fit. It needs no weights, so it can run before loading."""
    check_takes_text(model)
    length = prompt.shape[1]
    positions = context_length(model) or length + wanted
    if not 0 < length < positions:
        raise ValueError(f"the prompt has {length} tokens, and the model takes from 1 to {positions - 1}")
    check_token_id(int(prompt.max()), model)
    return min(wanted, positions - length)
