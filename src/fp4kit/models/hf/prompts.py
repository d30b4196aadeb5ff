"""A checkpoint's tokenizer, and text as tokens that its model can take."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from fp4kit.checkpoints import Checkpoint, CheckpointError, companions, documents
from fp4kit.models.hf.logs import blaming

MAX_PROMPT_TOKENS = 1 << 21
# Characters that are counted at a time, and the most tokens that cutting the text there can add.
PIECE, CUT_TOKENS = 1 << 16, 16


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    """It fetches a hub model's other files."""
    names = checkpoint.source.companions(checkpoint.files)
    return any(companions.matches(name, companions.VOCABULARY) for name in names)


def load_tokenizer(checkpoint: Checkpoint, config: Any, trust_remote_code: bool) -> Any:
    # Given no files, transformers makes a tokenizer with an empty vocabulary.
    if not has_tokenizer(checkpoint):
        raise CheckpointError("holds no tokenizer; copy its files from the original model", checkpoint.folder)
    for name in companions.find(checkpoint.folder, companions.TOKENIZER):
        documents.check_content(checkpoint.folder / name)
    with blaming(checkpoint.folder, "load its tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=trust_remote_code
        )


def check_special_tokens(checkpoint: Checkpoint) -> None:
    stated = documents.Section.read(checkpoint.folder / companions.GENERATION_CONFIG)
    for key, value in stated.values.items():
        numbers = value if isinstance(value, list) else [value]
        if key.endswith("_token_id") and value is not None and any(type(each) is not int for each in numbers):
            raise stated.refusal(key, "must be a whole number, or a list of them")


def check_length(tokenizer: Any, prompt: str, model: Any) -> None:
    """Refuses a prompt that is far too long without tokenising all of it, which could take gigabytes."""
    limit, count = min(_positions(model) or MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS), 0
    for first in range(0, len(prompt) - PIECE, PIECE):
        tokens = tokenizer(prompt[first : first + PIECE], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]
        if (count := count + len(tokens) - CUT_TOKENS) >= limit:
            raise ValueError(f"the prompt has over {count} tokens, and the model takes from 1 to {limit - 1}")


def _positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def encode(tokenizer: Any, prompt: str, system: str | None, as_chat: bool) -> torch.Tensor:
    """Token numbers [1, length], through the chat template if there is one."""
    if as_chat and tokenizer.chat_template:
        turns = [
            {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text
        ]
        with blaming(tokenizer.name_or_path, "apply its chat template"):
            tokens = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, return_dict=True, tokenizer_kwargs={"verbose": False}
            )
    elif system is not None:
        raise ValueError("--system needs a chat template, and none is in use")
    else:
        tokens = tokenizer(prompt, verbose=False)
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
    length = prompt.shape[1]
    positions = _positions(model) or length + wanted
    if not 0 < length < positions:
        raise ValueError(f"the prompt has {length} tokens, and the model takes from 1 to {positions - 1}")
    check_known(int(prompt.max()), model)
    return min(wanted, positions - length)
