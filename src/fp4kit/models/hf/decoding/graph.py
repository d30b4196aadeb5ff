"""Captures a step as a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4kit.checkpoints.errors import in_a_line
from fp4kit.core.environment import warn_once
from fp4kit.dispatch import cuda_graphs
from fp4kit.dispatch.select import has_cuda_bindings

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
    if torch.version.hip or not has_cuda_bindings():
        return None
    from cuda.bindings import driver as cuda

    from fp4kit.kernels.cuda_driver import call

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


def as_graph(step: Step, tokens: Tensor, may_sync: bool) -> tuple[Tensor, Step]:
    """Takes one step, and gives the quickest way to take the next. A result holds until the next call.

    `may_sync` says that the step runs code of which nothing is known.
    """
    if not tokens.is_cuda:
        return step(tokens), step
    workshop, slot = _workshop(tokens.device), torch.empty_like(tokens)
    # What such code sets up on its first call must not become part of the graph.
    first = step(tokens) if may_sync else None
    graph, pool = torch.cuda.CUDAGraph(), None if workshop.last_graph is None else workshop.last_graph.pool()
    cuda_graphs.short_lived.add(graph)
    with torch.cuda.stream(workshop.stream):
        if first is not None and (fault := _rehearse(step, slot)):
            warn_once(f"generate is running without a graph, as a step cannot be captured: {fault}")
            return first, step
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            logits = step(slot)
        finally:
            graph.capture_end()
    workshop.last_graph = graph

    # The graph holds only the addresses of the step's tensors.
    def replay(tokens: Tensor, _in_use: Step = step) -> Tensor:
        slot.copy_(tokens)
        graph.replay()
        return logits

    return replay(tokens) if first is None else first, replay
