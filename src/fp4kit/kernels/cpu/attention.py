"""The CPU's attention over a KV cache, for a few tokens of each sequence.

One kernel applies the QK norm and RoPE and appends to the cache. The next gives each query head to one
thread, which reads the cache in its own dtype, eight slots at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4kit.core.formats import DTYPES
from fp4kit.kernels.cpu import compiler, floats, gemv, ir, rows
from fp4kit.kernels.cpu.gemv import LANES
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.kernels.cpu.ir import F32, Value, vector
from fp4kit.kernels.cpu.job import CLAIMED, address_of, as_pointer, fetch_add, inline_ir
from fp4kit.reference.decode import Heads, LayerCache


class AttentionJob(NamedTuple):
    qkv: int
    keys: int
    values: int
    visible: int
    angles: int
    length: int
    # The first kernel leaves the queries here, and the second replaces them with its results.
    out: int
    query_norm: int
    key_norm: int
    sinks: int
    sinks_dtype: int
    scale: int
    window: int
    rows: int
    tokens: int
    query_heads: int
    key_heads: int
    size: int
    rotary: int
    capacity: int
    dtype: int
    scratch: int
    scratch_bytes: int
    counters: int = 0


@inline_ir
def rope_append_kernel(job: AttentionJob) -> None:
    line, size, half, row = rows.own_scratch(job), job.size, job.rotary // 2, fetch_add(job, CLAIMED)
    values, heads = as_pointer(line, np.float32), job.query_heads + 2 * job.key_heads
    while row < job.rows:
        sequence, slot = row // job.tokens, as_pointer(job.length, np.int32)[0] + row % job.tokens
        angles = as_pointer(job.angles + 4 * (sequence * job.capacity + slot) * job.rotary, np.float32)
        for head in range(heads):
            floats.read(job.qkv, job.dtype, (row * heads + head) * size, 1, line, size)
            is_query, is_value = head < job.query_heads, head >= job.query_heads + job.key_heads
            if not is_value:
                rows.rms_norm(line, size, job.query_norm if is_query else job.key_norm, line + 4 * size)
                for d in range(half):
                    low, high, cos, sin = values[d], values[half + d], angles[d], angles[half + d]
                    values[d], values[half + d] = low * cos - high * sin, high * cos + low * sin
            key_head = sequence * job.key_heads + (head - job.query_heads) % job.key_heads
            target = job.out if is_query else job.values if is_value else job.keys
            index = row * job.query_heads + head if is_query else key_head * job.capacity + slot
            floats.write(line, target, job.dtype, index * size, size)
        row = fetch_add(job, CLAIMED)


def _accumulate(
    dtype: torch.dtype, acc: Value, values: Value, weights: Value, count: Value, size: Value
) -> None:
    with ir.loop(count.like(0), count, LANES) as first:
        slots = gemv.row_addresses(dtype, values, first, count, size)
        shares = [weights.load(vector(F32, 1), (first + each) * 4).repeat(LANES) for each in range(LANES)]
        with ir.loop(size.like(0), size, LANES) as d:
            total = acc.load(vector(F32, LANES), d * 4)
            for share, slot in zip(shares, slots, strict=True):
                total = total.fma(share, floats.load_vector(slot, d, dtype, LANES))
            acc.store(total, d * 4)


def attention_kernel(dtype: torch.dtype) -> Callable[[AttentionJob], None]:
    score, accumulate = ir.emitted(gemv.dots, dtype), ir.emitted(_accumulate, dtype)
    code, itemsize = DTYPES.index(dtype), dtype.itemsize

    @inline_ir
    def attend(job: AttentionJob) -> None:
        line, size, item = rows.own_scratch(job), job.size, fetch_add(job, CLAIMED)
        weights = line + 4 * size
        acc, scores = as_pointer(line, np.float32), as_pointer(weights, np.float32)
        while item < job.rows * job.query_heads:
            row, head = item // job.query_heads, item % job.query_heads
            end = as_pointer(job.length, np.int32)[0] + row % job.tokens + 1
            sequence, oldest = row // job.tokens, max(end - job.window, 0)
            key_head = sequence * job.key_heads + head * job.key_heads // job.query_heads
            start, count = (key_head * job.capacity + oldest) * size * itemsize, end - oldest
            visible = as_pointer(job.visible + sequence * job.capacity + oldest, np.uint8)

            # A sink is one more score. Without one, a padding token that sees nothing still gets zeros.
            scores[0] = floats.LOWEST
            if job.sinks:
                floats.read(job.sinks, job.sinks_dtype, head, 1, weights, 1)
            top = sink = scores[0]
            floats.read(job.out, code, item * size, 1, line, size)
            score(line, job.keys + start, weights, count, size)
            for slot in range(count):
                scores[slot] = scores[slot] * floats.from_bits(job.scale) if visible[slot] else -np.inf
            for slot in range(count):
                top = max(top, scores[slot])
            for slot in range(count):
                scores[slot] = rows.exp(scores[slot] - top)
            for slot in range(count, count + -count % LANES):
                scores[slot] = 0

            for d in range(size):
                acc[d] = 0
            accumulate(line, job.values + start, weights, count, size)
            total = rows.total(weights, count) + rows.exp(sink - top)
            for d in range(size):
                acc[d] /= total
            floats.write(line, job.out, code, item * size, size)
            item = fetch_add(job, CLAIMED)

    return attend


@functools.cache
def _compiled(dtype: torch.dtype) -> tuple[Any, Any]:
    attend = compiler.compile_kernel(
        f"attention_{DTYPES.index(dtype)}", attention_kernel(dtype), AttentionJob
    )
    return compiler.compiled_once(rope_append_kernel, AttentionJob), attend


def decode_attention(graph: Graph, qkv: Tensor, heads: Heads, cache: LayerCache, length: Tensor) -> Tensor:
    """Takes any number of tokens for each sequence, though with many the reference's GEMMs are faster."""
    (sequences, key_heads, capacity, size), sinks, held = cache.keys.shape, heads.sinks, list[object]()
    out = graph.empty(len(qkv), qkv.shape[1] - 2 * key_heads * size, qkv.dtype)
    job = AttentionJob(
        qkv=qkv.data_ptr(),
        **{name: each.data_ptr() for name, each in cache._asdict().items()},
        length=length.data_ptr(),
        out=out.data_ptr(),
        query_norm=rows.norm_address(graph, heads.query_norm, held),
        key_norm=rows.norm_address(graph, heads.key_norm, held),
        sinks=address_of(sinks),
        sinks_dtype=0 if sinks is None else DTYPES.index(sinks.dtype),
        scale=rows.bits(heads.scale),
        window=heads.window or capacity,
        rows=len(qkv),
        tokens=len(qkv) // sequences,
        query_heads=out.shape[1] // size,
        key_heads=key_heads,
        size=size,
        rotary=cache.angles.shape[2],
        capacity=capacity,
        dtype=DTYPES.index(qkv.dtype),
        **rows.scratch_for(graph, 2 * size + capacity + LANES),
    )
    for kernel in _compiled(qkv.dtype):
        graph.launch(kernel, job)
    return out
