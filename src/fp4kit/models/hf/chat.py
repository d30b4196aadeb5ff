"""The messages of `fp4kit chat`, kept within the model's context."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit.models.decoding.loop import Conversation
from fp4kit.models.hf import prompts, replies


class Dialogue:
    """Takes turns of `ask` and `answer`. Only `answer` needs the model's weights."""

    _prompt: Tensor
    _limit: int

    def __init__(self, tokenizer: Any, skeleton: Any, system: str | None, max_new_tokens: int) -> None:
        prompts.check_takes_text(skeleton)
        if not tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template; `fp4kit generate --raw` continues a text")
        self._tokenizer, self._skeleton, self._max_new_tokens = tokenizer, skeleton, max_new_tokens
        self._system = [{"role": "system", "content": system}] if system else []
        self._messages: list[dict[str, str]] = []
        self._conversation = Conversation()

    @property
    def reused(self) -> int:
        """How many of the last prompt's tokens were in the KV cache already."""
        return self._conversation.reused

    def reset(self) -> None:
        self._messages = []

    def ask(self, text: str) -> int:
        """Adds the user's message, and returns how many old ones had to go. If it raises, nothing changes."""
        prompts.check_length(self._tokenizer, text, self._skeleton)
        positions = prompts.max_positions(self._skeleton)
        messages = [*self._messages, {"role": "user", "content": text}]
        longest = positions - min(self._max_new_tokens, positions // 4)
        while (prompt := prompts.encode_messages(self._tokenizer, self._system + messages)).shape[
            1
        ] > longest:
            if len(messages) == 1:
                break
            # Forgetting anything spoils the cache, so half of the exchanges go at once.
            del messages[: 2 * ((len(messages) + 1) // 4)]
        self._limit = prompts.max_new_tokens(prompt, self._skeleton, self._max_new_tokens)
        forgotten, self._prompt, self._messages = len(self._messages) + 1 - len(messages), prompt, messages
        return forgotten

    def answer(
        self, model: Any, temperature: float | None, show: Callable[[str], None], stop: threading.Event
    ) -> replies.Reply:
        """Streams the reply to `show`, until it ends or `stop` is set."""

        def is_stopped(tokens: Tensor, scores: object) -> Tensor:
            return torch.full((1,), stop.is_set(), device=tokens.device)

        # A call that falls back to transformers' loop reuses nothing.
        self._conversation.reused = 0
        reply = replies.answer(
            model,
            self._tokenizer,
            self._prompt,
            self._limit,
            temperature,
            show,
            self._conversation,
            [is_stopped],
        )
        self._messages.append({"role": "assistant", "content": reply.text})
        return reply
