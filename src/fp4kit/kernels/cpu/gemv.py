"""The CPU's dense GEMV, for the layers of a decoder that are not FP4: the head, routers, and any skipped.

Without bf16 instructions, torch's own reads a bf16 weight at under half of the memory's bandwidth.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4kit.core.formats import DTYPES
from fp4kit.kernels.cpu import compiler, floats, ir, rows
from fp4kit.kernels.cpu.config import BLOCKS_PER_THREAD, CACHE_LINE
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.kernels.cpu.ir import F32, Value, Variable, vector
from fp4kit.kernels.cpu.job import CLAIMED, address_of, as_pointer, fetch_add, inline_ir

# The rows that are taken at once, and the lanes along a row. A row's size must be a multiple of it.
LANES = 8
# The most of the weight in one piece of work. It stays in L2 for all the rows of x.
BLOCK_BYTES = 256 << 10
# Each row of x converts the weight again. Past this many, torch is faster if the CPU multiplies their dtype.
FEW_ROWS = 4


def row_addresses(dtype: torch.dtype, matrix: Value, first: Value, count: Value, size: Value) -> list[Value]:
    """Returns where eight rows start. Those past the end repeat the last, since the others may hold NaNs."""
    return [matrix + (first + each).minimum(count - 1) * size * dtype.itemsize for each in range(LANES)]


def dots(dtype: torch.dtype, x: Value, matrix: Value, out: Value, count: Value, size: Value) -> None:
    """Emits `out = matrix @ x`, with x and `out` in fp32. It writes `count` values, rounded up to `LANES`."""
    with ir.loop(count.like(0), count, LANES) as first:
        starts = row_addresses(dtype, matrix, first, count, size)
        totals = [Variable(count.constant(vector(F32, LANES), None)) for _ in starts]
        with ir.loop(size.like(0), size, LANES) as d:
            # Rows are too short for the hardware prefetcher, so prefetch the next eight.
            for offset in range(0, LANES * LANES * dtype.itemsize, CACHE_LINE):
                starts[0].prefetch((size + d) * LANES * dtype.itemsize + offset)
            part = x.load(vector(F32, LANES), d * 4)
            for total, start in zip(totals, starts, strict=True):
                total.value = total.value.fma(part, floats.load_vector(start, d, dtype, LANES))
        out.store(ir.reduce_lanes([total.value for total in totals]), first * 4)


class GemvJob(NamedTuple):
    x: int
    weight: int
    bias: int
    out: int
    out_stride: int
    m: int
    n: int
    k: int
    block_n: int
    scratch: int
    scratch_bytes: int
    counters: int = 0


def gemv_kernel(dtype: torch.dtype) -> Callable[[GemvJob], None]:
    multiply, code, itemsize = ir.emitted(dots, dtype), DTYPES.index(dtype), dtype.itemsize

    @inline_ir
    def gemv(job: GemvJob) -> None:
        acc, first = rows.own_scratch(job), fetch_add(job, CLAIMED) * job.block_n
        bias, x = acc + 4 * job.block_n, acc + 8 * job.block_n
        while first < job.n:
            count = min(job.block_n, job.n - first)
            if job.bias:
                floats.read(job.bias, code, first, 1, bias, count)
            for m in range(job.m):
                floats.read(job.x, code, m * job.k, 1, x, job.k)
                multiply(x, job.weight + first * job.k * itemsize, acc, count, job.k)
                for n in range(count if job.bias else 0):
                    as_pointer(acc, np.float32)[n] += as_pointer(bias, np.float32)[n]
                floats.write(acc, job.out, code, m * job.out_stride + first, count)
            first = fetch_add(job, CLAIMED) * job.block_n

    return gemv


@functools.cache
def _compiled(dtype: torch.dtype) -> Any:
    return compiler.compile_kernel(f"gemv_{DTYPES.index(dtype)}", gemv_kernel(dtype), GemvJob)


def takes(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Returns whether `dense_linear` can read these tensors of one dtype, and is faster than torch."""
    is_contiguous = weight.is_contiguous() and (bias is None or bias.is_contiguous())
    # torch converts fp16 with one instruction, which not every CPU has.
    if not is_contiguous or x.shape[1] % LANES or x.dtype == torch.float16:
        return False
    has_bf16 = any(isa.takes_bf16 for isa in compiler.host_isas())
    return len(x) <= FEW_ROWS or (x.dtype == torch.bfloat16 and not has_bf16)


def dense_linear(
    graph: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """Returns `F.linear(x, weight, bias)`. Only `out` may have a row stride."""
    (m, k), n = x.shape, len(weight)
    out = graph.empty(m, n, x.dtype) if out is None else out
    operands = address_of(x), address_of(weight), address_of(bias), address_of(out)
    widest = min(n // (BLOCKS_PER_THREAD * graph.threads), BLOCK_BYTES // (k * x.itemsize))
    block_n = max(widest & -LANES, LANES)
    job = GemvJob(*operands, out.stride(0), m, n, k, block_n, **rows.scratch_for(graph, 2 * block_n + k))
    graph.launch(_compiled(x.dtype), job)
    return out
