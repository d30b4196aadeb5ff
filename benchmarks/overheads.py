"""Measures what surrounds a GEMM on the GPU: host time, the first call, compiles and quantising.

python benchmarks/overheads.py > overheads.json
"""

from __future__ import annotations

import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F

import fp4kit
from fp4kit.bench.cases import MODEL_WEIGHTS
from fp4kit.core.environment import describe, find_device
from fp4kit.core.formats import FORMATS

normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def host_microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Times the host. Bursts are too short to fill the launch queue, so it never waits for the GPU."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                call()
            times[name].append((time.perf_counter() - start) * 1e4)
    return {name: round(statistics.median(values), 1) for name, values in times.items()}


def host_time() -> dict[str, dict[str, float]]:
    dense = normal(4096, 4096)
    w = fp4kit.quantize(dense)
    figures = {}
    for m in (1, 16, 64, 256, 1024):
        x = normal(m, 4096)
        figures[f"M = {m}"] = host_microseconds(
            {
                "F.linear": functools.partial(F.linear, x, dense),
                "fp4kit": functools.partial(fp4kit.linear, x, w),
                "fp4kit, mxfp4 activations": functools.partial(fp4kit.linear, x, w, activations="mxfp4"),
                "fp4kit, nvfp4 activations": functools.partial(fp4kit.linear, x, w, activations="nvfp4"),
            }
        )
    return figures


def first_calls(m: int) -> dict[str, float]:
    """Runs in a process of its own, on an empty compile cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        dense, x, made = normal(4096, 4096), normal(m, 4096), []
        return {
            "quantize": round(seconds(lambda: made.append(fp4kit.quantize(dense))), 2),
            "linear": round(seconds(lambda: fp4kit.linear(x, made[0])), 2),
        }


def compiles(n: int, k: int) -> int:
    """Counts the kernels that are compiled as M goes from 1 to 4096."""
    from fp4kit.kernels import runtime

    w, x = fp4kit.quantize(normal(n, k)), normal(4096, k)
    fp4kit.dispatch.gemm.plan.cache_clear()
    runtime.load.cache_clear()
    for m in (*range(1, 513), *range(520, 4097, 24)):
        fp4kit.linear(x[:m], w)
    return runtime.load.cache_info().misses


def after_warm_up() -> dict[str, float]:
    """Times the host on the first call at each M that the warm-up did not run, and on a later one."""
    layer = fp4kit.nn.Linear(4096, 4096, False, "cuda", torch.bfloat16)
    x, figures = normal(8192, 4096), {}
    fp4kit.dispatch.gemm.plan.cache_clear()
    figures["warm_up to 8192 tokens, with the kernels compiled, ms"] = round(
        seconds(lambda: fp4kit.warm_up(layer, len(x))) * 1e3
    )
    for name in ("first call, microseconds", "second call, microseconds"):
        times = []
        for rows in (x[:m] for m in range(33, len(x), 26)):
            start = time.perf_counter()
            fp4kit.linear(rows, layer.weight)
            times.append((time.perf_counter() - start) * 1e6)
        torch.cuda.synchronize()
        figures[name] = round(statistics.median(times), 1)
    return figures


def quantising() -> dict[str, dict[str, float]]:
    dense, figures = normal(28672, 4096), {}
    for format in FORMATS.values():
        for rule in dict.fromkeys((format.activation_rule, format.scale_rules[-1], "search")):
            call = functools.partial(fp4kit.quantize, dense, format.name, scale_rule=rule)
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            output_bytes = call().nbytes
            figures[f"{format.name} {rule}"] = {
                "peak memory over output": round(
                    (torch.cuda.max_memory_allocated() - before) / output_bytes, 3
                ),
                "ms": round(statistics.median(seconds(call) for _ in range(9)) * 1e3, 2),
            }
    return figures


def main() -> None:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        cold = dict(zip(("M = 1", "M = 64"), pool.map(first_calls, (1, 64)), strict=True))
    figures = {
        **describe(find_device("cuda")),
        "first call, seconds": cold,
        "host time, microseconds": host_time(),
        "compiles": {f"{n}x{k}": compiles(n, k) for n, k in MODEL_WEIGHTS[:2]},
        "a new M": after_warm_up(),
        "quantize 28672x4096": quantising(),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
