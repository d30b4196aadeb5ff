"""Measures what L2 control gains for a table that is read between GEMMs with a large weight."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.bench import timing
from fp4kit.bench.cases import MODEL_WEIGHTS, Case
from fp4kit.bench.measure import Options, operands
from fp4kit.extras import L2Cache
from fp4kit.ops import linear, quantize
from fp4kit.tensor import FP4Tensor

TABLE_COLUMNS = 4096
GATHERED_ROWS = 256


class TableCase(NamedTuple):
    # "gather" reads some random rows, as an embedding does. "scan" reads all rows, in a GEMM.
    access: str
    table_rows: int


def table_cases(device: torch.device) -> list[TableCase]:
    rows = (1024, 2048, 3072) if device.type == "cuda" else (16,)
    return list(itertools.starmap(TableCase, itertools.product(("gather", "scan"), rows)))


@dataclass(frozen=True)
class L2Result:
    access: str
    table_bytes: int
    weight_bytes: int
    pinned_bytes: int
    # Why less than the whole table is pinned, if it is.
    reason: str
    # One step, with the L2 left alone, with the table pinned, and with each weight marked as streaming.
    plain_us: float
    pinned_us: float
    streaming_us: float
    # Whether pinning left the results as they were.
    correct: bool


def measure(case: TableCase, options: Options) -> L2Result:
    device, is_gpu = options.device, options.device.type == "cuda"
    x, dense = operands(Case("", 1, MODEL_WEIGHTS[1][0] if is_gpu else 16, TABLE_COLUMNS), options)
    w, (_, table) = quantize(dense), operands(Case("", 1, case.table_rows, TABLE_COLUMNS), options)
    # A weight for each step, as in a model. Each has an arena, so that a window takes its scales too.
    weights = [L2Cache.arena(w)[0] for _ in range(timing.GRAPH_CALLS)]
    generator = torch.Generator(device).manual_seed(0)
    lookups = torch.randint(
        len(table), (timing.GRAPH_CALLS, GATHERED_ROWS), generator=generator, device=device
    )
    stream, cache = torch.cuda.Stream(device) if is_gpu else None, L2Cache(device)

    def step(rows: Tensor, weight: FP4Tensor, streams: bool = False) -> tuple[Tensor, Tensor]:
        read = F.embedding(rows, table) if case.access == "gather" else F.linear(x, table)
        if streams:
            cache.set_streaming(weight, stream=stream)
        return read, linear(x, weight)

    def time_of(call: Callable[..., object]) -> float:
        calls = [functools.partial(call, *pair) for pair in zip(lookups, weights, strict=True)]
        return timing.time_all({"": calls}, device, stream=stream)[""].microseconds

    expected, plain_us = step(lookups[0], w), time_of(step)
    with cache:
        streaming_us = time_of(functools.partial(step, streams=True))
    with cache:
        placement, pinned_us = cache.pin(table, stream=stream), time_of(step)
    with cache:
        cache.pin(table)
        is_same = all(map(torch.equal, step(lookups[0], w), expected))
    sizes = table.nbytes, w.nbytes, placement.pinned_bytes
    return L2Result(case.access, *sizes, placement.reason, plain_us, pinned_us, streaming_us, is_same)
