"""Runs a step once, and from then on replays it as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4kit.checkpoints.errors import in_a_line
from fp4kit.dispatch.platforms import has_cuda_bindings, warn_once

Step = Callable[[Tensor], Tensor]


@dataclass
class _Workshop:
    """Shared by a device's graphs: cuBLAS would keep a workspace for every stream, and torch every pool."""

    stream: torch.cuda.Stream
    # It keeps the pool alive.
    last_graph: torch.cuda.CUDAGraph | None = None


@functools.cache
def _workshop(device: torch.device) -> _Workshop:
    return _Workshop(torch.cuda.Stream(device))


def _rehearse(step: Step, tokens: Tensor) -> str | None:
    """Why the step cannot be captured, if it cannot. It does not run.

    This capture is the driver's alone, since one of torch's that fails leaves its allocator stuck in it.
    """
    from cuda.bindings import driver as cuda

    from fp4kit.kernels.cuda_calls import call

    stream = torch.cuda.current_stream().cuda_stream
    call(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        step(tokens)
    except RuntimeError as error:
        return in_a_line(error, 120)
    finally:
        status, graph = cuda.cuStreamEndCapture(stream)
        if status == cuda.CUresult.CUDA_SUCCESS:
            call(cuda.cuGraphDestroy, graph)
    return None


class _Replayed:
    """A step's result holds until the next call."""

    def __init__(self, step: Step, may_sync: bool) -> None:
        self._step, self._rehearses = step, may_sync and not torch.version.hip and has_cuda_bindings()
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
        with torch.cuda.stream(workshop.stream):
            if self._rehearses and (fault := _rehearse(self._step, slot)):
                warn_once(f"generate is running without a graph, as a step cannot be captured: {fault}")
                return self._step
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                logits = self._step(slot)
            finally:
                graph.capture_end()
        workshop.last_graph = graph

        def replay(tokens: Tensor) -> Tensor:
            slot.copy_(tokens)
            graph.replay()
            return logits

        return replay


@contextlib.contextmanager
def replayed(step: Step, may_sync: bool, device: torch.device) -> Iterator[Step]:
    """It waits at the end, since the next graph may run on another stream and in the same memory."""
    if device.type != "cuda":
        yield step
        return
    try:
        yield _Replayed(step, may_sync)
    finally:
        torch.cuda.current_stream(device).synchronize()
