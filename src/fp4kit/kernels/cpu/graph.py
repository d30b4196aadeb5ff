"""Records a sequence of CPU kernels, and replays it in compiled code: the CPU's answer to a CUDA graph.

A decode step is a few hundred kernels of some microseconds each, and Python takes longer than that to launch
one. A replay wakes the threads once. Each thread then calls every kernel in turn, and claims any work left.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4kit.kernels.cpu import compiler, ir, parallel
from fp4kit.kernels.cpu.ir import I64, Value
from fp4kit.kernels.cpu.job import as_pointer, inline_ir, words_of
from fp4kit.kernels.variants import record

# A node is these words, then its counters and job. After the last node comes a function of 0.
HEADER = FUNCTION, NODE_BYTES, THREADS_INSIDE = range(3)
HEADER_BYTES = 8 * len(HEADER)


class GraphJob(NamedTuple):
    nodes: int
    counters: int = 0


@ir.emitted
def _run_node(node: Value) -> None:
    inside = node + 8 * THREADS_INSIDE
    inside.atomic_add(1)
    node.load(I64, 8 * FUNCTION).call_address(node + HEADER_BYTES)
    inside.atomic_add(-1)


@ir.emitted
def _threads_inside(node: Value) -> Value:
    return (node + 8 * THREADS_INSIDE).load_acquire()


@inline_ir
def graph_kernel(job: GraphJob) -> None:
    """Runs each node, and waits until no thread is left inside it.

    A kernel returns once all its work has been claimed, so it is then finished. Unlike a barrier, this does
    not wait for a thread that has yet to start.
    """
    node = job.nodes
    while as_pointer(node, np.int64)[FUNCTION]:
        _run_node(node)
        while _threads_inside(node):
            pass
        node += as_pointer(node, np.int64)[NODE_BYTES]


class _Nodes:
    """A run of kernels with no Python between them."""

    def __init__(self, threads: int) -> None:
        self.recorded, self._threads = array("q"), threads

    def __call__(self) -> None:
        # A fresh copy has its counters at zero.
        nodes = self.recorded + array("q", [0])
        job = words_of(GraphJob(nodes.buffer_info()[0]))
        parallel.parallel_for(
            compiler.compiled_once(graph_kernel, GraphJob), job.buffer_info()[0], self._threads
        )


class Graph:
    """Runs kernels as they are launched. While recording, it keeps them and their buffers for `replay`.

    It holds only the addresses of any other tensors.
    """

    def __init__(self, is_recording: bool) -> None:
        self.is_recording, self.threads = is_recording, torch.get_num_threads()
        self._steps: list[Callable[[], object]] = []
        self._buffers: list[Tensor] = []
        self._scratch: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self._buffers, *self._scratch.values()))

    def hold(self, tensor: Tensor) -> Tensor:
        if self.is_recording:
            self._buffers.append(tensor)
        return tensor

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self.hold(torch.empty((rows, width), dtype=dtype, device="cpu"))

    def scratch(self, size: int) -> int:
        """Returns the address of memory that is valid within one kernel."""
        if size not in self._scratch:
            self._scratch[size] = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._scratch[size].data_ptr()

    def launch(self, function: Any, job: tuple[int, ...]) -> None:
        """Runs a compiled kernel on all the threads."""
        words, address = words_of(job), ctypes.cast(function, ctypes.c_void_p).value or 0
        if self.is_recording:
            if not (self._steps and isinstance(nodes := self._steps[-1], _Nodes)):
                self._steps.append(nodes := _Nodes(self.threads))
            nodes.recorded += array("q", [address, HEADER_BYTES + 8 * len(words), 0]) + words
        record.launched.add(address)
        parallel.parallel_for(function, words.buffer_info()[0], self.threads)

    def call(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Runs a function that has no kernel, such as the embedding or an adapter. A replay reruns it."""
        out = self.hold(function(*inputs).contiguous())
        if self.is_recording:
            self._steps.append(lambda: out.copy_(function(*inputs)))
        return out

    def replay(self) -> None:
        for step in self._steps:
            step()
