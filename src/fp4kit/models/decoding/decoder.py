"""Decoders: a KV cache, prefill into it, and a step that replays as a graph."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.dispatch import get_backend
from fp4kit.dispatch.capture import CapturedStep
from fp4kit.models.decoding import blocks
from fp4kit.models.decoding.blocks import FusedModel, Ops
from fp4kit.models.decoding.gpu import GpuOps
from fp4kit.reference.decode import LayerCache

# A prompt of up to this many tokens, over the batch, is bound by the host. So it gets a graph too, which it
# shares with all that round up to the same multiple of a step.
MAX_GRAPHED_TOKENS, GRAPHED_STEP = 512, 32


class Prompt(NamedTuple):
    # All are [sequences, length].
    tokens: Tensor
    mask: Tensor
    positions: Tensor
    # The slots that the whole call can fill.
    max_slots: int

    @classmethod
    def of(
        cls, tokens: Tensor, mask: Tensor | None, positions: Tensor, max_length: int, device: torch.device
    ) -> Prompt:
        tokens = tokens.to(device)
        mask = torch.ones_like(tokens) if mask is None else mask.to(device)
        # The last token of all is never fed back.
        return cls(tokens, mask, positions.to(device).expand_as(tokens), max(max_length - 1, tokens.shape[1]))


class Decoder(ABC):
    """Serves calls of one batch size, one at a time. The logits that it returns are new fp32 tensors."""

    # The slots in the KV cache.
    capacity = 0
    # The step's graph, from the first step on.
    _graph: Any = None

    @property
    def is_captured(self) -> bool:
        """Whether the next step is the replay of a CUDA graph, which returns at once."""
        return getattr(self._graph, "is_captured", False)

    @property
    def failure(self) -> str | None:
        """Why the steps run without a graph, if a capture has failed."""
        return getattr(self._graph, "failure", None)

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def prefill(self, prompt: Prompt, start: int, capacity: int) -> Tensor:
        """Returns the logits after the prompt, whose first `start` tokens are in the cache already."""

    @abstractmethod
    def grow(self, capacity: int) -> None:
        """Moves the cache to a larger one. The next step captures a new graph."""

    @abstractmethod
    def step(self, tokens: Tensor) -> Tensor:
        """Appends one token to each sequence, and returns the next logits."""


class FusedDecoder(Decoder):
    """Runs a `FusedModel`. Each subclass adds a device's kernels and graph."""

    _prompt: Prompt

    def __init__(self, model: FusedModel, sequences: int) -> None:
        self._model, self._backend = model, get_backend(model.device)
        self._tokens = torch.zeros(sequences, 1, dtype=torch.long, device=model.device)
        self._length = self._tokens.new_zeros(1, dtype=torch.int32)
        self._caches: list[LayerCache] = []
        self._angles: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        tensors = [tensor for cache in self._caches for tensor in (cache.keys, cache.values)]
        return sum(each.nbytes for each in tensors + self._angles)

    @abstractmethod
    def _run_prompt(self, tokens: Tensor, start: int) -> Tensor:
        """Returns the logits after tokens that follow the first `start`, in fp32 and before `finish`."""

    def _reserve(self, capacity: int) -> None:
        model, sequences, old = self._model, len(self._tokens), self._caches
        empty = functools.partial(torch.empty, device=model.device)
        visible, self._graph, self._caches = empty((sequences, capacity), dtype=torch.bool), None, []
        self._angles = [
            visible.new_zeros((sequences, capacity, rope.size), dtype=torch.float32) for rope in model.ropes
        ]
        for block in model.blocks:
            both = empty((2, sequences, model.key_heads, capacity, model.head_size), dtype=model.dtype)
            if old:
                # Each layer's old cache is freed before the next layer's new one is made.
                both[0, :, :, : self.capacity], both[1, :, :, : self.capacity] = old.pop(0)[:2]
            self._caches.append(LayerCache(both[0], both[1], visible, self._angles[block.rope]))
        self.capacity = capacity

    def _describe_slots(self) -> None:
        """Fills in the padding and RoPE's angles, for the prompt and for every slot that a step can reach."""
        _, mask, positions, max_slots = self._prompt
        visible, length, end = self._caches[0].visible, mask.shape[1], min(self.capacity, max_slots)
        visible[:, :length], visible[:, length:] = mask, True
        later = positions[:, -1:] + torch.arange(1, end - length + 1, device=positions.device)
        for angles, rope in zip(self._angles, self._model.ropes, strict=True):
            angles[:, :end] = rope.angles(torch.cat((positions, later), 1))

    def prefill(self, prompt: Prompt, start: int, capacity: int) -> Tensor:
        self._prompt = prompt
        if capacity > self.capacity:
            self._reserve(capacity)
        self._describe_slots()
        self._length.fill_(prompt.tokens.shape[1])
        return self._model.finish(self._run_prompt(prompt.tokens[:, start:], start))

    def _prefill(self, ops: Ops, tokens: Tensor, start: int, is_padded: bool) -> Tensor:
        attend = functools.partial(ops.prefill_attention, length=start, is_padded=is_padded)
        return blocks.forward(self._model, ops, tokens, self._caches, attend, self._length - (start + 1))

    def grow(self, capacity: int) -> None:
        self._reserve(capacity)
        self._describe_slots()

    def _forward(self, ops: Ops) -> Tensor:
        attend = functools.partial(ops.decode_attention, length=self._length)
        return blocks.forward(self._model, ops, self._tokens, self._caches, attend)


class GpuDecoder(FusedDecoder):
    def _reserve(self, capacity: int) -> None:
        # For each rounded length, the tokens that its graph reads.
        self._prompt_graphs: dict[int, tuple[Tensor, CapturedStep]] = {}
        super()._reserve(capacity)

    def _run_prompt(self, tokens: Tensor, start: int) -> Tensor:
        (sequences, length), ops = tokens.shape, GpuOps(self._backend)
        rounded = min(length + -length % max(GRAPHED_STEP // sequences, 1), self.capacity)
        if start or sequences * rounded > MAX_GRAPHED_TOKENS:
            return self._prefill(ops, tokens, start, is_padded=not self._prompt.mask.all()).float()
        if rounded not in self._prompt_graphs:
            static = self._tokens.new_empty(sequences, rounded)
            self._prompt_graphs[rounded] = static, CapturedStep(tokens.device)
        # No real token sees those that are added, and the steps overwrite their slots.
        static, graph = self._prompt_graphs[rounded]
        static[:, :length], static[:, length:] = tokens, tokens[:, -1:]
        return graph(functools.partial(self._prefill, ops, static, 0, is_padded=True))

    def _run_step(self) -> Tensor:
        logits = self._forward(GpuOps(self._backend))
        self._length += 1
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens[:, None])
        self._graph = self._graph or CapturedStep(self._model.device)
        return self._model.finish(self._graph(self._run_step))


class CpuDecoder(FusedDecoder):
    _logits: Tensor

    @property
    def nbytes(self) -> int:
        return super().nbytes + (0 if self._graph is None else self._graph.nbytes)

    def _new_graph(self, is_recording: bool) -> tuple[Any, Ops]:
        # These import Numba.
        from fp4kit.kernels.cpu.graph import Graph
        from fp4kit.models.decoding.cpu import CpuOps

        return (graph := Graph(is_recording)), CpuOps(self._backend, graph)  # type: ignore[arg-type]

    def _run_prompt(self, tokens: Tensor, start: int) -> Tensor:
        return self._prefill(self._new_graph(is_recording=False)[1], tokens, start, is_padded=True).float()

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens.copy_(tokens[:, None])
        if self._graph is None:
            graph, ops = self._new_graph(is_recording=True)
            self._logits, self._graph = self._forward(ops), graph
        else:
            self._graph.replay()
        self._length += 1
        return self._model.finish(self._logits.to(torch.float32, copy=True))
