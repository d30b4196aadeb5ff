"""Times the CPU GEMM against the faster of torch's fp32 and bf16, and against reading memory.

python benchmarks/cpu.py --threads 1 16 > cpu.json
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
from typing import Any

import torch
import torch.nn.functional as F

import fp4kit
from fp4kit.bench import cases, timing
from fp4kit.bench.measure import Options, check, operands, with_copies
from fp4kit.core.environment import describe
from fp4kit.core.formats import FORMATS

CPU = torch.device("cpu")
WEIGHTS = (4096, 4096), (4096, 14336)
ROWS = 1, 4, 16, 256


def copies_of(n: int, k: int) -> dict[str, list[torch.Tensor]]:
    _, dense = operands(cases.Case("", 1, n, k), Options(CPU))
    weights = {
        format: fp4kit.quantize(dense, format, scale_rule=FORMATS[format].activation_rule)
        for format in FORMATS
    }
    weights |= {"bf16": dense, "fp32": dense.float()}
    return {name: with_copies(w, timing.copies_needed(w.nbytes, CPU)) for name, w in weights.items()}


def measure(m: int, weights: dict[str, list[Any]]) -> dict[str, Any]:
    n, k = weights["bf16"][0].shape
    x = torch.randn(m, k, generator=torch.Generator().manual_seed(0)).bfloat16()
    contenders = {
        name: [
            functools.partial(fp4kit.linear if name in FORMATS else F.linear, x.to(w.dtype), w)
            for w in copies
        ]
        for name, copies in weights.items()
    }
    if m == 1:
        contenders["sum"] = [w.sum for w in weights["fp32"]]
    times = {name: each.microseconds for name, each in timing.time_all(contenders, CPU).items()}
    result = {"m": m, "n": n, "k": k, "threads": torch.get_num_threads()}
    result["us"] = {name: round(time) for name, time in times.items()}
    if m == 1:
        # The fastest that torch gets through the fp32 weight, by either means.
        result["bandwidth_gb_per_s"] = round(4 * n * k / min(times["sum"], times["fp32"]) / 1e3, 1)
    for format in FORMATS:
        w = weights[format][0]
        if not check(fp4kit.linear(x, w), x, w, None).is_correct:
            sys.exit(f"{format} is wrong at M, N, K = {m}, {n}, {k}")
        speedup = min(times["bf16"], times["fp32"]) / times[format]
        result[format] = {"kernel": fp4kit.explain(x, w).kernel, "speedup": round(speedup, 2)}
        if m == 1:
            share = w.nbytes / times[format] / 1e3 / result["bandwidth_gb_per_s"]
            result[format]["bandwidth_share"] = round(share, 2)
    print(result, file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    counts, machine, results = parser.parse_args().threads, describe(CPU), []
    for n, k in WEIGHTS:
        weights = copies_of(n, k)
        for threads in counts:
            torch.set_num_threads(threads)
            results += [measure(m, weights) for m in ROWS]
    print(json.dumps({**machine, "results": results}, indent=1))


if __name__ == "__main__":
    main()
