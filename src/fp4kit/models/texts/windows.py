"""Cuts a file's first tokens into windows that a model can take."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fp4kit.checkpoints.errors import one_line
from fp4kit.models.texts import documents, source
from fp4kit.models.texts.documents import Document

# Far more than any ordinary text has, so one piece of plain text is nearly always enough.
CHARACTERS_PER_TOKEN = 16
MAX_PIECE = 4_000_000
# A tokenizer takes up to a kilobyte for each character that it is given at once.
MAX_TOKENISED = 1 << 19
BATCH_TOKENS = 2048
WINDOW = 512
# Half of what calibration takes, which leaves room for the padding.
MAX_TOKENS = 1 << 23


def window_for(model: Any, asked: int | None) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if asked is None:
        return positions if 0 < positions < WINDOW else WINDOW
    if 0 < positions < asked:
        raise ValueError(f"--window must be at most the model's {positions} positions, got {asked}")
    return asked


def read_windows(
    path: Path, tokenizer: Any, tokens: int, window: int, field: str | None = None, least: int = 2
) -> list[list[int]]:
    """Returns the windows. Each document starts one. Under `tokens` it warns, and under `least` it raises."""
    windows: list[list[int]] = []
    count, piece = 0, min(CHARACTERS_PER_TOKEN * max(tokens, 256), MAX_PIECE)
    opening = _opening(tokenizer)
    with source.opened(path) as text:
        for document in documents.read(text, field, piece):
            for body in _encoded(document, tokenizer, min(piece, MAX_TOKENISED), path):
                start = len(opening) if body[: len(opening)] == opening else 0
                for first in range(start, len(body), window - len(opening)):
                    windows.append((opening + body[first : first + window])[: min(window, tokens - count)])
                    if (count := count + len(windows[-1])) == tokens:
                        return windows
        last_line = text.line - text.ends_a_line
    if not count:
        raise ValueError(f"{path} holds no {documents.wanted(field)} up to its end on line {last_line}")
    if count < least:
        raise ValueError(f"{path} is too short: it ends on line {last_line} after {count} of {least} tokens")
    warnings.warn(f"fp4kit: {path} gives only {count} of the {tokens} tokens asked for", stacklevel=2)
    return windows


def _opening(tokenizer: Any) -> list[int]:
    """Returns the tokens that start every text, such as BOS. A model does badly on a window without them."""
    start = tokenizer("a")["input_ids"][:1]
    return start if start in ([tokenizer.bos_token_id], [tokenizer.cls_token_id]) else []


def _encoded(document: Document, tokenizer: Any, piece: int, path: Path) -> Iterator[list[int]]:
    """Tokenises a document a piece at a time, since only the start of a long record may be needed."""
    line, content = document
    if not isinstance(content, str):
        if not tokenizer.chat_template:
            raise ValueError(f"{path}, line {line}: has chat messages, and the model has no chat template")
        try:
            content = str(tokenizer.apply_chat_template(content, tokenize=False))
        except Exception as error:  # A template may raise anything.
            cause = f"the chat template refuses these messages: {one_line(error)}"
            raise ValueError(f"{path}, line {line}: {cause}") from error
    for first in range(0, len(content), piece):
        yield tokenizer(content[first : first + piece], add_special_tokens=False, verbose=False)["input_ids"]


def padded_batches(windows: list[list[int]]) -> Iterator[dict[str, Tensor]]:
    """Batches windows of similar length. They are padded on the right, which earlier tokens cannot see."""
    waiting = sorted(windows, key=len, reverse=True)
    first = 0
    while first < len(waiting):
        rows = waiting[first : first + max(1, BATCH_TOKENS // len(waiting[first]))]
        first += len(rows)
        tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        mask = torch.arange(tokens.shape[1]) < torch.tensor([[len(row)] for row in rows])
        yield {"input_ids": tokens, "attention_mask": mask.long()}
