"""Captures a decode step as a CUDA graph, and replays it.

It captures through the CUDA driver where it can. torch's own capture stops other threads from drawing random
numbers, and leaves the allocator stuck if it fails.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit.dispatch import cuda_graphs
from fp4kit.dispatch.select import has_cuda_bindings

Step = Callable[[], Tensor]


class _Pool:
    """The memory pool that a device's graphs share, and the order in which they run.

    With a pool each, torch would hold on to every pool. Sharing is safe because one replay runs at a time,
    and its result is copied out before the next.
    """

    def __init__(self, index: int) -> None:
        self.index, self.handle = index, torch.cuda.graph_pool_handle()
        # The last graph of torch's keeps the pool alive.
        self.last_graph: object = None
        self.last_stream: torch.cuda.Stream | None = None
        self.lock, self._is_held = threading.RLock(), False

    def allocating(self, step: Step) -> Tensor:
        """Runs a step with this thread's allocations in the pool, which then lasts as long as this object."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.index, self.handle)
        try:
            return step()
        finally:
            torch._C._cuda_endAllocateToPool(self.index, self.handle)
            release = functools.partial(torch._C._cuda_releasePool, self.index, self.handle)
            if self._is_held:
                release()
            else:
                self._is_held, weakref.finalize(self, release).atexit = True, False


_pools: dict[int, _Pool] = {}


def release_pools() -> None:
    """Lets each pool be freed with its last graph."""
    _pools.clear()


@functools.cache
def _capture_stream(index: int) -> tuple[torch.cuda.Stream, Any]:
    """Returns the device's one stream for captures, as cuBLAS keeps a workspace for each, and its lock."""
    # torch hands out 32 streams in turn for each priority, and users seldom ask for this one.
    return torch.cuda.Stream(index, priority=-1), threading.RLock()


def _destroy(executable: Any) -> None:
    from cuda.bindings import driver as cuda

    # The collector may run inside the user's own capture, which this call would end.
    if not torch.cuda.is_current_stream_capturing():
        cuda.cuGraphExecDestroy(executable)


def _capture_with_driver(step: Step, pool: _Pool) -> tuple[Tensor, Callable[[], object]]:
    from cuda.bindings import driver as cuda

    from fp4kit.kernels.cuda_driver import bind_context, call

    bind_context()
    stream = torch.cuda.current_stream().cuda_stream
    call(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        out = pool.allocating(step)
    except BaseException:
        status, graph = cuda.cuStreamEndCapture(stream)
        if status == cuda.CUresult.CUDA_SUCCESS:
            call(cuda.cuGraphDestroy, graph)
        raise
    graph = call(cuda.cuStreamEndCapture, stream)
    try:
        executable = call(cuda.cuGraphInstantiate, graph, 0)
    finally:
        call(cuda.cuGraphDestroy, graph)

    def replay() -> None:
        call(cuda.cuGraphLaunch, executable, torch.cuda.current_stream().cuda_stream)

    weakref.finalize(replay, _destroy, executable).atexit = False
    return out, replay


def _capture_with_torch(step: Step, pool: _Pool) -> tuple[Tensor, Callable[[], object]]:
    cuda_graphs.own.add(graph := torch.cuda.CUDAGraph())
    graph.capture_begin(pool.handle, capture_error_mode="thread_local")
    try:
        out = step()
    finally:
        graph.capture_end()
    pool.last_graph = graph
    return out, graph.replay


class CapturedStep:
    """Runs a step as it is the first time, and from then on as a graph. The device must be the current one.

    So whatever a step sets up on its first call, such as a self-test, stays out of the graph. The graph holds
    only addresses, and never the step, so it keeps no model alive.
    """

    # Why the step could not be captured.
    failure: str | None = None

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_run = device, False
        self._graph: tuple[_Pool, Tensor, Callable[[], object]] | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self, step: Step) -> Tensor:
        """Returns the step's result, as a new fp32 tensor."""
        if self._has_run and self._device.type == "cuda" and not (self.is_captured or self.failure):
            self._capture(step)
        self._has_run = True
        return step().float() if self._graph is None else self._replay(*self._graph)

    def _capture(self, step: Step) -> None:
        index = self._device.index
        pool, (stream, lock) = _pools.setdefault(index, _Pool(index)), _capture_stream(index)
        has_driver = has_cuda_bindings() and not torch.version.hip
        with lock, torch.cuda.stream(stream):
            try:
                self._graph = pool, *(_capture_with_driver if has_driver else _capture_with_torch)(step, pool)
            except RuntimeError as error:
                if not has_driver:
                    raise
                self.failure = str(error).strip().partition("\n")[0]

    def _replay(self, pool: _Pool, out: Tensor, replay: Callable[[], object]) -> Tensor:
        with pool.lock:
            if pool.last_stream not in (None, stream := torch.cuda.current_stream()):
                stream.wait_stream(pool.last_stream)
            pool.last_stream = stream
            replay()
            return out.to(torch.float32, copy=True)
