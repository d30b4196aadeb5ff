"""Cuts texts and conversations into windows of tokens that a model can take."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fp4kit.checkpoints.errors import one_line
from fp4kit.models.structure import context_length
from fp4kit.models.texts import records
from fp4kit.models.texts.records import Content, Unclear
from fp4kit.models.texts.source import Source

# Far more than any ordinary text has, so one piece of plain text is nearly always enough.
CHARACTERS_PER_TOKEN = 16
MAX_PIECE = 4_000_000
# A tokenizer takes up to a kilobyte for each character that it is given at once.
MAX_TOKENISED = 1 << 19
BATCH_TOKENS = 2048
WINDOW = 512
# Half of what calibration takes, which leaves room for the padding.
MAX_TOKENS = 1 << 23
# This many records in a row with no text end the reading, which also stops an endless stream of them.
MAX_BLANKS = 100_000


def window_for(model: Any, asked: int | None) -> int:
    positions = context_length(model)
    if asked is None:
        return min(positions or WINDOW, WINDOW)
    if positions and positions < asked:
        raise ValueError(f"--window must be at most the model's {positions} positions, got {asked}")
    return asked


def read_windows(
    source: Source, tokenizer: Any, tokens: int, window: int, field: str | None = None, least: int = 2
) -> list[list[int]]:
    """Returns the first tokens, in windows. Under `tokens` it warns, and under `least` it raises."""
    piece = min(CHARACTERS_PER_TOKEN * max(tokens, 256), MAX_PIECE)
    windows = _first_windows(source.records(field, piece), source.name, field, tokenizer, tokens, window)
    if not (count := sum(map(len, windows))):
        raise ValueError(f"{source.name} holds no text" + ("" if field is None else f" in a field {field!r}"))
    if count < least:
        raise ValueError(f"{source.name} is too short: it ends after {count} of {least} tokens")
    if count < tokens:
        warnings.warn(
            f"fp4kit: {source.name} gives only {count} of the {tokens} tokens asked for", stacklevel=2
        )
    return windows


def all_windows(items: Iterable[Any], tokenizer: Any, window: int) -> list[list[int]]:
    """Returns every token of the texts, conversations or records, in windows."""
    windows = _first_windows(items, "calibration", None, tokenizer, MAX_TOKENS + 1, window)
    if sum(map(len, windows)) > MAX_TOKENS:
        raise ValueError(
            f"calibration has more than {MAX_TOKENS} tokens; pass a part, as with dataset.take(256)"
        )
    return windows


def _first_windows(
    items: Iterable[Any], name: str, field: str | None, tokenizer: Any, tokens: int, window: int
) -> list[list[int]]:
    """Each text starts a window."""
    windows: list[list[int]] = []
    count, last_text, opening = 0, 0, _opening(tokenizer)
    for number, item in enumerate(items, 1):
        try:
            texts = [_text_of(content, tokenizer) for content in records.contents(item, field)]
        except Unclear as cause:
            raise ValueError(f"{name}, record {number}: {cause}") from None
        if number - (last_text := number if texts else last_text) >= MAX_BLANKS:
            raise ValueError(f"{name}, record {number}: there has been no text for {MAX_BLANKS} records")
        for body in (each for text in texts for each in _encoded(text, tokenizer)):
            start = len(opening) if body[: len(opening)] == opening else 0
            for first in range(start, len(body), window - len(opening)):
                windows.append((opening + body[first : first + window])[: min(window, tokens - count)])
                if (count := count + len(windows[-1])) == tokens:
                    return windows
    return windows


def _opening(tokenizer: Any) -> list[int]:
    """Returns the tokens that start every text, such as BOS. A model does badly on a window without them."""
    start = tokenizer("a")["input_ids"][:1]
    return start if start in ([tokenizer.bos_token_id], [tokenizer.cls_token_id]) else []


def _text_of(content: Content, tokenizer: Any) -> str:
    """Applies the chat template to a conversation. Without one, the messages are paragraphs."""
    if isinstance(content, str) or not tokenizer.chat_template:
        return records.words(content)
    try:
        return str(tokenizer.apply_chat_template(content, tokenize=False))
    except Exception as error:  # A template may raise anything.
        raise Unclear(f"the chat template refuses these messages: {one_line(error)}") from error


def _encoded(text: str, tokenizer: Any) -> Iterator[list[int]]:
    """Tokenises a piece at a time, since only the start of a long text may be needed."""
    for first in range(0, len(text), MAX_TOKENISED):
        yield tokenizer(text[first : first + MAX_TOKENISED], add_special_tokens=False, verbose=False)[
            "input_ids"
        ]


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
