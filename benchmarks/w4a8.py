"""Times W4A8 on the FP8 tensor cores, beside W4A16, cuBLAS and Humming's W4A8, in one run.

pip install humming-kernels==0.1.21.post1
python benchmarks/w4a8.py > w4a8.json
"""

from __future__ import annotations

import functools
import json
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

import humming_peer
import torch
import torch.nn.functional as F
from torch import Tensor

import fp4kit
from fp4kit import reference
from fp4kit.bench import cases, experts, timing
from fp4kit.bench.measure import PEER_ERROR, Options, check, operands, with_copies
from fp4kit.core.activations import ActQuant
from fp4kit.core.environment import describe, find_device
from fp4kit.core.formats import FORMATS

Calls = list[Callable[[], Tensor]]

ROWS = (16, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
TOKENS = (1024, 4096)
MODES = (None, "fp8", "auto")
W4A16 = "fp4kit W4A16"


def cold(weight: Any) -> list[Any]:
    return with_copies(weight, timing.copies_needed(weight.nbytes, weight.device))


def cublas_fp8(x: Tensor, dense: Tensor) -> Calls:
    """Returns the ceiling: both operands are FP8 already, and nothing is ever promoted."""
    x, dense = ((each * (448 / each.abs().max())).to(torch.float8_e4m3fn) for each in (x, dense))
    one = torch.ones((), device=x.device)
    multiply = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
    return [functools.partial(multiply, x, each.T, one, one) for each in cold(dense)]


def contenders(case: cases.Case, device: torch.device) -> dict[str, Calls]:
    """Returns the calls to time, after checking each FP4 GEMM against fp64."""
    x, dense = operands(case, Options(device))
    calls = {"cuBLAS bf16": [functools.partial(F.linear, x, each) for each in cold(dense)]}
    calls["cuBLAS FP8"] = cublas_fp8(x, dense)
    for format in FORMATS:
        weights = cold(w := fp4kit.quantize(dense, format))
        for mode in MODES:
            name = f"{format} {mode or 'bf16'}"
            calls[name] = [functools.partial(fp4kit.linear, x, each, activations=mode) for each in weights]
            if not (checked := check(calls[name][0](), x, w, mode)).is_correct:
                raise RuntimeError(f"{name} is off by {checked.error:.1e} at {case}")
        if format == "mxfp4":
            exact = reference.linear(x[checked.rows], w.dequantize(), ActQuant("fp8"))
            for name, peer in humming_peer.w4a8_contenders(x, w, len(weights)).items():
                if not (error := reference.relative_error(peer[0]()[checked.rows], exact)) < PEER_ERROR:
                    raise RuntimeError(f"{name} is off by {error:.1e} at {case}")
                calls[name] = peer
    return calls


def time_gemm(case: cases.Case, device: torch.device) -> dict[str, Any]:
    times = {
        name: each.microseconds for name, each in timing.time_all(contenders(case, device), device).items()
    }
    times["Humming"] = min(times.pop(humming_peer.DEFAULT), times.pop(humming_peer.OVERLAPPED))
    # Each graph had a memory pool of its own.
    torch.cuda.empty_cache()
    return {"m": case.m, "n": case.n, "k": case.k, "us": {name: round(us, 2) for name, us in times.items()}}


def own_w4a16(w: fp4kit.FP4Tensor, *_: object) -> dict[str, experts.GroupedGemm]:
    return {W4A16: lambda x, offsets: fp4kit.grouped_linear(x, w, offsets)}


def time_experts(layer: experts.Layer, tokens: int, format: str, device: torch.device) -> dict[str, Any]:
    result = experts.measure(layer, tokens, format, Options(device, activations="fp8"), own_w4a16)
    if not result.correct:
        raise RuntimeError(f"{layer.name} is off by {result.error:.1e} with {tokens} tokens")
    times = {"fp8": result.time_us, "bf16": result.peer_us[W4A16], "torch bf16": result.dense_us}
    return {
        "layer": layer.name,
        "tokens": tokens,
        "format": format,
        "us": {k: round(v, 1) for k, v in times.items()},
    }


def logged(row: dict[str, Any]) -> dict[str, Any]:
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> None:
    # fp4kit runs with its default configs, whatever has been tuned on this machine.
    os.environ["FP4KIT_CACHE_DIR"] = os.devnull
    device = find_device("cuda")
    gemms = [logged(time_gemm(cases.Case("", m, n, k), device)) for m in ROWS for n, k in cases.MODEL_WEIGHTS]
    means = {
        m: {
            name: round(statistics.geometric_mean(row["us"][name] for row in gemms if row["m"] == m), 1)
            for name in gemms[0]["us"]
        }
        for m in ROWS
    }
    layers = [
        logged(time_experts(layer, tokens, format, device))
        for layer in experts.LAYERS["cuda"]
        for tokens in TOKENS
        for format in FORMATS
    ]
    print(json.dumps({**describe(device), "means": means, "experts": layers, "gemms": gemms}, indent=1))


if __name__ == "__main__":
    main()
