"""The CPU's kernels for the residual sum with its RMS norm, and for the gated activation.

Like those of `attention.py` and `router.py`, they mirror the reference on contiguous tensors.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from fp4kit.core.formats import DTYPES
from fp4kit.kernels.cpu import compiler, floats, rows
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.kernels.cpu.job import CLAIMED, address_of, as_pointer, fetch_add, inline_ir
from fp4kit.reference.decode import Norm, Update
from fp4kit.reference.experts import Gating

# --- The residual sum and the norm


class NormJob(NamedTuple):
    residual: int
    # An update is the weighted sum of `top_k` rows. Without places, that is the token's own row alone.
    update: int
    places: int
    weights: int
    top_k: int
    multiplier: int
    update_norm: int
    norm: int
    total: int
    out: int
    tokens: int
    width: int
    dtype: int
    scratch: int
    scratch_bytes: int
    counters: int = 0


@inline_ir
def add_rms_norm_kernel(job: NormJob) -> None:
    row, width, token = rows.own_scratch(job), job.width, fetch_add(job, CLAIMED)
    spare = row + 4 * width
    values, others = as_pointer(row, np.float32), as_pointer(spare, np.float32)
    while token < job.tokens:
        for column in range(width):
            values[column] = 0
        for pair in range(token * job.top_k, (token + 1) * job.top_k):
            place = as_pointer(job.places, np.int32)[pair] if job.places else token
            weight = as_pointer(job.weights, np.float32)[pair] if job.places else np.float32(1)
            floats.read(job.update, job.dtype, place * width, 1, spare, width)
            for column in range(width):
                values[column] += weight * others[column]
        rows.rms_norm(row, width, job.update_norm, spare)

        floats.read(job.residual, job.dtype, token * width, 1, spare, width)
        for column in range(width):
            values[column] = others[column] + values[column] * floats.from_bits(job.multiplier)
        floats.write(row, job.total, job.dtype, token * width, width)
        floats.read(job.total, job.dtype, token * width, 1, row, width)
        rows.rms_norm(row, width, job.norm, spare)
        floats.write(row, job.out, job.dtype, token * width, width)
        token = fetch_add(job, CLAIMED)


def add_rms_norm(graph: Graph, residual: Tensor, update: Update | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Takes experts' places as int32, with none that is -1, and their weights as fp32."""
    (tokens, width), held = residual.shape, list[object]()
    total, out = (graph.empty(tokens, width, residual.dtype) for _ in range(2))
    added, multiplier, update_norm, places, weights = update or (None, 0.0, None, None, None)
    job = NormJob(
        residual=residual.data_ptr(),
        update=address_of(added),
        places=address_of(places),
        weights=address_of(weights),
        top_k=int(added is not None) if places is None else places.shape[1],
        multiplier=rows.bits(multiplier),
        update_norm=rows.norm_address(graph, update_norm, held),
        norm=rows.norm_address(graph, norm, held),
        total=total.data_ptr(),
        out=out.data_ptr(),
        tokens=tokens,
        width=width,
        dtype=DTYPES.index(residual.dtype),
        **rows.scratch_for(graph, 2 * width),
    )
    graph.launch(compiler.compiled_once(add_rms_norm_kernel, NormJob), job)
    return total, out


# --- The gated activation

# The outputs in one piece of work.
GATE_COLUMNS = 1024


class GateJob(NamedTuple):
    both: int
    out: int
    rows: int
    width: int
    dtype: int
    is_interleaved: int
    alpha: int
    limit: int
    shift: int
    cubic: int
    scratch: int
    scratch_bytes: int
    counters: int = 0


@inline_ir
def gate_kernel(job: GateJob) -> None:
    scratch, across, piece = rows.own_scratch(job), -(-job.width // GATE_COLUMNS), fetch_add(job, CLAIMED)
    gates, ups = as_pointer(scratch, np.float32), as_pointer(scratch + 4 * GATE_COLUMNS, np.float32)
    alpha, limit = floats.from_bits(job.alpha), floats.from_bits(job.limit)
    shift, cubic = floats.from_bits(job.shift), floats.from_bits(job.cubic)
    stride, to_up = (2, 1) if job.is_interleaved else (1, job.width)
    while piece < job.rows * across:
        row, first = piece // across, piece % across * GATE_COLUMNS
        start, size = 2 * row * job.width + first * stride, min(GATE_COLUMNS, job.width - first)
        for half in range(2):
            floats.read(
                job.both, job.dtype, start + half * to_up, stride, scratch + half * 4 * GATE_COLUMNS, size
            )
        for index in range(size):
            # Written so that NaN passes through.
            gate = limit if gates[index] > limit else gates[index]
            up = limit if ups[index] > limit else -limit if ups[index] < -limit else ups[index]
            logit = alpha * (gate + cubic * gate * gate * gate)
            gates[index] = gate * (up + shift) / (np.float32(1) + rows.exp(-logit))
        floats.write(scratch, job.out, job.dtype, row * job.width + first, size)
        piece = fetch_add(job, CLAIMED)


def gate(graph: Graph, both: Tensor, gating: Gating) -> Tensor:
    out, (is_interleaved, *constants) = graph.empty(len(both), both.shape[1] // 2, both.dtype), gating
    sizes = *out.shape, DTYPES.index(both.dtype), is_interleaved
    scratch = rows.scratch_for(graph, 2 * GATE_COLUMNS)
    job = GateJob(both.data_ptr(), out.data_ptr(), *sizes, *map(rows.bits, constants), **scratch)
    graph.launch(compiler.compiled_once(gate_kernel, GateJob), job)
    return out
