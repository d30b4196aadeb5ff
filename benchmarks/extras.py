"""Measures what `fp4kit bench` has no suite for: `fake_quantize`, FireEcho's GEMMs, latency and host time.

python benchmarks/extras.py > extras.json
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from overheads import host_microseconds, normal

import fp4kit
from fp4kit import extras
from fp4kit.bench import timing
from fp4kit.compat import fireecho
from fp4kit.core.environment import describe, find_device

SIZE = 4096
# Enough of the smallest weight to exceed twice the L2.
COPIES = 16


def microseconds(contenders: Mapping[str, Sequence[Callable[[], object]]]) -> dict[str, float]:
    times = timing.time_all(contenders, find_device("cuda"))
    return {name: round(time.microseconds, 1) for name, time in times.items()}


def forward_and_backward(x: torch.Tensor, format: str, **options: object) -> object:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(fp4kit.fake_quantize(leaf, format, **options), leaf, x)


def training() -> dict[str, float]:
    xs = [normal(SIZE, SIZE) for _ in range(COPIES)]
    calls = {"clone": torch.clone}
    for format, rule in (("mxfp4", "even"), ("mxfp4", "search"), ("nvfp4", "absmax"), ("nvfp4", "search")):
        for rotation in (None, 32):
            name = f"{format} {rule}, rotation {rotation}"
            calls[name] = partial(forward_and_backward, format=format, scale_rule=rule, rotation=rotation)
    return microseconds({name: [partial(call, x) for x in xs] for name, call in calls.items()})


def fireecho_gemms(m: int) -> dict[str, float]:
    x, dense = normal(m, SIZE), [normal(SIZE, SIZE) for _ in range(COPIES)]
    calls = {"torch.mm": [partial(torch.mm, x, each) for each in dense]}
    for quantize, gemm in (
        (fireecho.quantize_to_mxfp4, fireecho.mxfp4_gemm),
        (fireecho.quantize_to_nvfp4, fireecho.nvfp4_gemm),
    ):
        weights = list(map(quantize, dense))
        for flag in (False, True):
            name = f"{gemm.__name__}, use_hadamard={flag}"
            calls[name] = [partial(gemm, x, each, use_hadamard=flag) for each in weights]
    return microseconds(calls)


@triton.jit
def chase(table: tl.tensor, out: tl.tensor, reads: tl.tensor) -> None:
    place = 0
    for _ in range(reads):
        place = tl.load(table + place, cache_modifier=".cg")
    tl.store(out, place)


def read_latency(reads: int = 1000) -> dict[str, int]:
    """Nanoseconds for each read in a chain through an 8 MB table. Between chains, 268 MB streams by."""
    lines, words = 1 << 16, 32
    table = torch.zeros(lines * words, dtype=torch.int32, device="cuda")
    chain = torch.randperm(lines, device="cuda") * words
    table[chain] = chain.roll(-1).int()
    out, large, stream = table.new_zeros(1), normal(1 << 27), torch.cuda.Stream()

    def measure() -> int:
        steps = {
            "alone": [large.sum],
            "both": [lambda: (large.sum(), chase[(1,)](table, out, reads, num_warps=1))],
        }
        alone, both = timing.time_all(steps, table.device, stream=stream).values()
        return round((both.microseconds - alone.microseconds) * 1e3 / reads)

    plain = measure()
    with extras.L2Cache() as cache:
        cache.pin(table, stream=stream)
        return {"plain": plain, "pinned": measure()}


def host_time() -> dict[str, float]:
    x, dense = normal(16, SIZE), normal(SIZE, SIZE)
    return host_microseconds(
        {
            "torch.mm": partial(torch.mm, x, dense),
            "matmul": partial(extras.matmul, x, dense),
            "residual_linear": partial(extras.residual_linear, x, extras.quantize_residual(dense)),
            "fake_quantize": partial(fp4kit.fake_quantize, x, "nvfp4"),
            "nvfp4_gemm": partial(fireecho.nvfp4_gemm, x, fireecho.quantize_to_nvfp4(dense)),
        }
    )


def main() -> None:
    figures = {
        **describe(find_device("cuda")),
        "fake_quantize, forward and backward, microseconds": training(),
        "fireecho, microseconds": {f"M = {m}": fireecho_gemms(m) for m in (1, 16, SIZE)},
        "read latency, nanoseconds": read_latency(),
        "host time, microseconds": host_time(),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
