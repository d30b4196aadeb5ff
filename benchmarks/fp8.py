"""Times FP8 weights against dense bf16 ones, with a scale for each row and for each 128 columns of a row.

python benchmarks/fp8.py > fp8.json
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
from fp4kit.bench import timing
from fp4kit.bench.measure import with_copies
from fp4kit.core.environment import describe, find_device
from fp4kit.reference import relative_error

# Those of a Llama-3.1-8B block, as N and K.
WEIGHTS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
ROWS = {"cuda": (1, 16, 64, 256, 2048), "cpu": (1, 4)}
BLOCK = 128
# Of the result against fp32, by whether x may be rounded to FP8.
TOLERANCE = {None: 0.005, "auto": 0.04}


def measure(m: int, n: int, k: int, device: torch.device) -> dict[str, float]:
    """Returns each contender's time in microseconds."""
    x, dense = (torch.randn(rows, k, device=device, dtype=torch.bfloat16) for rows in (m, n))
    by_row = fp4kit.quantize(dense, "fp8")
    scales = by_row.scales * (1 + torch.rand(n, k // BLOCK, device=device))
    by_block = fp4kit.FP8Tensor.from_packed(by_row.codes, scales, block_size=BLOCK)
    cases = {"rows": (by_row, None), "blocks": (by_block, None), "rows, auto": (by_row, "auto")}
    calls: dict[str, Any] = {"bf16": (F.linear, dense)}
    for name, (w, activations) in cases.items():
        calls[name] = (call := functools.partial(fp4kit.linear, activations=activations)), w
        error = relative_error(call(x, w), x.float() @ w.dequantize(torch.float32).T)
        if not error < TOLERANCE[activations]:
            raise RuntimeError(f"{name} is off by {error:.1e} at {m, n, k}")
    contenders = {
        name: [
            functools.partial(call, x, each)
            for each in with_copies(w, timing.copies_needed(w.nbytes, device))
        ]
        for name, (call, w) in calls.items()
    }
    return {name: round(each.microseconds, 2) for name, each in timing.time_all(contenders, device).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    device, results = find_device(parser.parse_args().device), []
    for m in ROWS[device.type]:
        for n, k in WEIGHTS:
            results.append({"m": m, "n": n, "k": k, "microseconds": measure(m, n, k, device)})
            print(results[-1], file=sys.stderr)
    print(json.dumps({**describe(device), "results": results}, indent=1))


if __name__ == "__main__":
    main()
