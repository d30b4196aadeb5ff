"""Looks for cliffs: times the rows at which tiles fill up, and one row more, against cuBLAS.

python benchmarks/cliffs.py > cliffs.json
"""

from __future__ import annotations

import json
import os

from fp4kit.bench.cases import Case
from fp4kit.bench.measure import Options
from fp4kit.cli.bench import run_gemms
from fp4kit.core.environment import describe, find_device

# From gpt-oss, Mistral and Qwen.
WEIGHTS = ((2880, 2880), (6144, 4096), (18944, 3584))
EDGES = (8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 512, 768, 1024)


def main() -> None:
    # fp4kit runs with its default configs, whatever has been tuned on this machine.
    os.environ["FP4KIT_CACHE_DIR"] = os.devnull
    options, figures = Options(find_device("cuda")), {}
    for n, k in WEIGHTS:
        results = run_gemms(
            [Case("", m, n, k) for edge in EDGES for m in (edge, edge + 1)], ["nvfp4"], options
        )
        if not all(result.correct for result in results):
            raise SystemExit(f"a GEMM with the {n}x{k} weight is wrong")
        pairs = list(zip(results[::2], results[1::2], strict=True))
        figures[f"{n}x{k}"] = {
            "largest step": round(max(after.time_us / edge.time_us for edge, after in pairs), 2),
            "largest step of cuBLAS": round(max(after.dense_us / edge.dense_us for edge, after in pairs), 2),
            "microseconds": {result.m: round(result.time_us, 1) for result in results},
            "over cuBLAS": {result.m: round(result.speedup, 2) for result in results},
        }
    print(json.dumps({**describe(options.device), **figures}, indent=1))


if __name__ == "__main__":
    main()
