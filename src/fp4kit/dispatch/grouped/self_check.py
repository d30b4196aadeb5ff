"""Runs a family's grouped kernels against fp64, where the test suite has not. Only users of experts pay."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fp4kit.dispatch import packing
from fp4kit.dispatch.faults import first_fault
from fp4kit.dispatch.grouped import plans
from fp4kit.dispatch.platforms import Platform
from fp4kit.dispatch.self_check import TOLERANCES
from fp4kit.formats import MXFP4, NVFP4
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.grouped.settings import GroupedProblem
from fp4kit.reference import relative_error

# The dtype, the offsets and x's rows. Each has an idle expert and a tail, and they take different kernels.
PRODUCTS = {MXFP4: (torch.float16, [1, 1, 3], 4), NVFP4: (torch.bfloat16, [70, 70, 90], 96)}
N, K = 72, 160
# There are too few outputs for their rounding to average out, and a gradient rounds the weights too.
SLACK = 2

_faults: dict[tuple[Card, str], str | None] = {}


def fault_in(family: str, platform: Platform) -> str | None:
    if platform.is_tested or family == "cpu" or (card := platform.card) is None:
        return None
    if (card, family) not in _faults:
        if platform.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"the grouped kernels check themselves once on {card.name}, which a CUDA graph "
                "cannot wait for; make one call before the capture"
            )
        fault = first_fault(_errors(family, platform), platform)
        _faults[card, family] = (
            fault and f"the grouped {family} kernels failed their check on {card.name}: {fault}"
        )
    return _faults[card, family]


def _errors(family: str, platform: Platform) -> Iterator[str]:
    generator, device = torch.Generator("cpu").manual_seed(0), platform.device
    for format, (dtype, ends, m) in PRODUCTS.items():
        shapes = (len(ends), N, K), (m, K), (m, N)
        weight, x, dy = (
            torch.randn(shape, generator=generator, device="cpu", dtype=dtype) for shape in shapes
        )
        w = packing.quantize(weight.to(device), format, "search", None, None, platform)
        plan = plans.plan_in(family, "", platform.card, GroupedProblem(format, dtype, m, N, K, len(ends)))
        y, dx = (torch.full_like(each, torch.nan, device=device) for each in (dy, x))
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        plan.run(x.to(device), None, w, None, y, offsets)
        plan.differentiate(dy.to(device), w, dx, offsets)

        weights = packing.dequantize(w, torch.float32).cpu().double()
        for name, result, rows, matrices in (
            (plan.explanation.kernel, y, x, weights.mT),
            ("the gradient", dx, dy, weights),
        ):
            exact = weights.new_zeros(result.shape)
            for matrix, first, end in zip(matrices, (0, *ends), ends, strict=False):
                exact[first:end] = rows[first:end].double() @ matrix
            if not (error := relative_error(result, exact)) < SLACK * TOLERANCES[dtype]:
                yield f"{format} ({name}) was off by {error:.1e}"
