"""The CPU's MoE router: the choice of experts from the logits, and the sort by expert."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4kit.core.formats import DTYPES
from fp4kit.kernels.cpu import compiler, floats, rows
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.kernels.cpu.job import CLAIMED, address_of, as_pointer, fetch_add, inline_ir, inline_llvm
from fp4kit.reference.experts import Routing


class RouteJob(NamedTuple):
    x: int
    logits: int
    rows: int
    offsets: int
    places: int
    weights: int
    tokens: int
    experts: int
    top_k: int
    renormalizes: int
    row_bytes: int
    dtype: int
    scratch: int
    scratch_bytes: int
    counters: int = 0


@inline_llvm
def _choose(job: RouteJob, token: int, line: int) -> None:
    """Writes a token's weights, and leaves its experts in `places`. Ties go to the lower index."""
    logits, is_taken = as_pointer(line, np.float32), as_pointer(line + 4 * job.experts, np.uint8)
    chosen = as_pointer(job.places + 4 * token * job.top_k, np.int32)
    weights = as_pointer(job.weights + 4 * token * job.top_k, np.float32)
    floats.read(job.logits, job.dtype, token * job.experts, 1, line, job.experts)
    for expert in range(job.experts):
        is_taken[expert] = False
    for rank in range(job.top_k):
        best = -1
        for expert in range(job.experts):
            if not is_taken[expert] and (best < 0 or logits[expert] > logits[best]):
                best = expert
        chosen[rank], is_taken[best] = best, True
    top, total = logits[chosen[0]], np.float32(0)
    for expert in range(job.experts):
        logits[expert] = rows.exp(logits[expert] - top)
        total += logits[expert] if is_taken[expert] or not job.renormalizes else np.float32(0)
    for rank in range(job.top_k):
        weights[rank] = logits[chosen[rank]] / total


@inline_ir
def route_kernel(job: RouteJob) -> None:
    """A counting sort, all on the first thread to arrive."""
    if fetch_add(job, CLAIMED):
        return
    offsets, places = as_pointer(job.offsets, np.int32), as_pointer(job.places, np.int32)
    for token in range(job.tokens):
        _choose(job, token, job.scratch)
    for expert in range(job.experts):
        offsets[expert] = 0
    for pair in range(job.tokens * job.top_k):
        offsets[places[pair]] += 1
    first = 0
    for expert in range(job.experts):
        offsets[expert], first = first, first + offsets[expert]
    # Each offset moves from its expert's first row to the end of its rows.
    for pair in range(job.tokens * job.top_k):
        expert = places[pair]
        places[pair] = offsets[expert]
        offsets[expert] += 1
        source = as_pointer(job.x + pair // job.top_k * job.row_bytes, np.uint8)
        target = as_pointer(job.rows + places[pair] * job.row_bytes, np.uint8)
        for byte in range(job.row_bytes):
            target[byte] = source[byte]


def topk_route(
    graph: Graph, x: Tensor, logits: Tensor, top_k: int, renormalize: bool
) -> tuple[Routing, Tensor]:
    """Returns the tokens sorted by their top-k experts, and their fp32 softmax weights."""
    (tokens, width), experts = x.shape, logits.shape[1]
    routing = Routing(
        graph.empty(tokens * top_k, width, x.dtype),
        graph.empty(1, experts, torch.int32)[0],
        graph.empty(tokens, top_k, torch.int32),
    )
    weights = graph.empty(tokens, top_k, torch.float32)
    sorted_rows, offsets, places = map(address_of, routing)
    addresses = address_of(x), address_of(logits), sorted_rows, offsets, places, address_of(weights)
    sizes = tokens, experts, top_k, renormalize, width * x.itemsize, DTYPES.index(logits.dtype)
    job = RouteJob(*addresses, *sizes, **rows.scratch_for(graph, 2 * experts))
    graph.launch(compiler.compiled_once(route_kernel, RouteJob), job)
    return routing, weights
