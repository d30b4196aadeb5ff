"""The decode loop, which keeps a GPU one step ahead of the host."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from fp4kit.models.decoding.decoder import Decoder

# The KV cache grows by a quarter, and by at least this many tokens over the batch. That costs a capture,
# which takes as long as ten steps at any batch size, so each sequence gets at least a quarter of them.
MIN_GROWTH = 1024


class Unsupported(Exception):
    """The call must use transformers' own loop, for this reason. Nothing has been generated."""


def capacity_for(length: int, sequences: int, max_slots: int) -> int:
    """Returns the slots for sequences of this length. It rounds up, so that similar calls share a graph."""
    growth = max(MIN_GROWTH // sequences, MIN_GROWTH // 4, 1)
    wanted = min(length + max(length // 4, growth), max_slots)
    step = 1 << max((growth // 4).bit_length() - 1, wanted.bit_length() - 4, 0)
    return wanted + -wanted % step


class Conversation:
    """One sequence's decoder, held from call to call, so that a prompt's known start is computed once."""

    def __init__(self) -> None:
        # The decoder with the tokens in its cache, and what else those keys depend on.
        self._held: tuple[Decoder, Tensor] | None = None
        self._context: object = None
        # How many of the last prompt's tokens were cached.
        self.reused = 0

    def resume(self, prompt: Tensor, context: object) -> Decoder | None:
        """Hands over the decoder, and sets `reused`. The last token always runs, for its logits."""
        held = self._held if context == self._context else None
        self._held, self._context, self.reused = None, context, 0
        if held is None:
            return None
        decoder, tokens = held
        count = min(len(tokens), len(prompt) - 1)
        self.reused = int((tokens[:count] == prompt[:count]).cumprod(0).sum())
        return decoder

    def hold(self, decoder: Decoder, tokens: Tensor) -> None:
        self._held = decoder, tokens


# torch gives a whole row's argmax to one CTA. With a large vocabulary, two rounds take half as long.
ARGMAX_BLOCK, LARGE_VOCABULARY = 64, 1 << 16


def argmax(scores: Tensor) -> Tensor:
    if not scores.is_cuda or scores.shape[1] < LARGE_VOCABULARY or scores.shape[1] % ARGMAX_BLOCK:
        return scores.argmax(1)
    best, within = scores.unflatten(1, (-1, ARGMAX_BLOCK)).max(2)
    block = best.argmax(1, keepdim=True)
    return within.gather(1, block).add_(block, alpha=ARGMAX_BLOCK)[:, 0]


class Sampler:
    """Turns logits into tokens. It never syncs, unless a logits processor or stopping criterion does."""

    def __init__(self, prompt: Tensor, config: Any, processors: Any, criteria: Any) -> None:
        self.sequences, self.finished = prompt, prompt.new_zeros(len(prompt), dtype=torch.bool)
        self._samples, self._processors, self._criteria = config.do_sample, processors, criteria
        # A lone sequence is never padded, as the loop ends with it.
        pads = len(prompt) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = config._pad_token_tensor.to(prompt.device) if pads else None

    def choose(self, logits: Tensor) -> Tensor:
        scores = self._processors(self.sequences, logits.to(self.sequences.device))
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else argmax(scores)
        return tokens if self._pad is None else torch.where(self.finished, self._pad, tokens)

    def append(self, tokens: Tensor) -> tuple[Tensor, bool]:
        """Returns the tokens on the host, and whether every sequence has ended."""
        self.sequences = torch.cat((self.sequences, tokens[:, None]), 1)
        self.finished = self.finished | self._criteria(self.sequences, None)
        on_host, finished = torch.stack((tokens, self.finished)).cpu()
        return on_host.clone(), bool(finished.all())


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def run(decoder: Decoder, logits: Tensor, sampler: Sampler, max_length: int, streamer: Any) -> None:
    """Decodes until every sequence ends, from the prompt's logits on.

    On a GPU, the next replay is launched as soon as its tokens are chosen. The stopping criteria and the copy
    to the host run beside it on another stream, so the step after an early end is wasted.
    """
    try:
        _run(decoder, logits, sampler, max_length, streamer)
    finally:
        if logits.is_cuda:
            # That step may still be running, and the decoder's next call may be on another stream.
            torch.cuda.current_stream().synchronize()


def _run(decoder: Decoder, logits: Tensor, sampler: Sampler, max_length: int, streamer: Any) -> None:
    while True:
        tokens, length = sampler.choose(logits), sampler.sequences.shape[1] + 1
        has_next = length <= min(decoder.capacity, max_length - 1)
        if runs_ahead := has_next and tokens.is_cuda and decoder.is_captured:
            (side := _side_stream(tokens.device)).wait_stream(torch.cuda.current_stream(tokens.device))
            logits = decoder.step(tokens)
        with torch.cuda.stream(side) if runs_ahead else contextlib.nullcontext():
            on_host, has_ended = sampler.append(tokens)
        if streamer is not None:
            streamer.put(on_host)
        if has_ended or length >= max_length:
            return
        if length > decoder.capacity:
            decoder.grow(capacity_for(length, len(tokens), max_length - 1))
        if not runs_ahead:
            logits = decoder.step(tokens)
