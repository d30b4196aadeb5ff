"""A checkpoint's tokenizer, and text as tokens that its model can take."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from fp4kit.checkpoints import Checkpoint, CheckpointError, companions, documents
from fp4kit.models.hf import architecture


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
