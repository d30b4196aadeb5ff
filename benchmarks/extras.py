"""Measures what `fp4kit bench` has no suite for: `fake_quantize`, FireEcho's products, and host time.

python benchmarks/extras.py > extras.json
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from overheads import host_microseconds, normal

import fp4kit
from fp4kit import extras
from fp4kit.bench import timing
from fp4kit.compat import fireecho
from fp4kit.environment import describe, find_device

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


def fireecho_products(m: int) -> dict[str, float]:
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
        "fireecho, microseconds": {f"M = {m}": fireecho_products(m) for m in (1, 16, SIZE)},
        "host time, microseconds": host_time(),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
