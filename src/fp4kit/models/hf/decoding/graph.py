"""Runs a step once, and from then on replays it as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4kit.checkpoints.errors import in_a_line
from fp4kit.dispatch.platforms import warn_once

Step = Callable[[Tensor], Tensor]


@dataclass
class _Workshop:
    """Shared by a device's graphs, since cuBLAS keeps a workspace for each stream and torch a pool for each
    graph, long after both have gone."""

    stream: torch.cuda.Stream
    # It keeps the pool alive.
    last_graph: torch.cuda.CUDAGraph | None = None


@functools.cache
def _workshop(device: torch.device) -> _Workshop:
    return _Workshop(torch.cuda.Stream(device))


@contextlib.contextmanager
def _refusing_to_sync() -> Iterator[None]:
    """A sync that reaches the driver during a capture leaves torch's allocator and generator stuck in it."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype|The CUDA Graph is empty")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


class _Replayed:
    """A step's result holds until the next call."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._replay: Step | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._replay is not None:
            return self._replay(tokens)
        # Whatever compiles, loads or is allocated for good does so here.
        logits = self._step(tokens)
        self._replay = self._captured(_workshop(tokens.device), torch.empty_like(tokens))
        return logits

    def _captured(self, workshop: _Workshop, slot: Tensor) -> Step:
        graph = torch.cuda.CUDAGraph()
        pool = None if workshop.last_graph is None else workshop.last_graph.pool()
        with torch.cuda.stream(workshop.stream), _refusing_to_sync():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                logits = self._step(slot)
            except RuntimeError as error:
                # Nothing has run, so the cache is as it was.
                warn_once(
                    f"generate is running without a graph, as none could be captured: {in_a_line(error)}"
                )
                return self._step
            finally:
                graph.capture_end()
        workshop.last_graph = graph

        def replay(tokens: Tensor) -> Tensor:
            slot.copy_(tokens)
            graph.replay()
            return logits

        return replay


@contextlib.contextmanager
def replayed(step: Step, device: torch.device) -> Iterator[Step]:
    """It waits at the end, since the next graph may run on another stream and in the same memory."""
    if device.type != "cuda":
        yield step
        return
    try:
        yield _Replayed(step)
    finally:
        torch.cuda.current_stream(device).synchronize()
