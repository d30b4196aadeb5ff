"""Runs a family against the reference, on hardware or a Triton that the test suite has not seen."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fp4kit import reference
from fp4kit.dispatch import packing, product
from fp4kit.dispatch.faults import first_fault
from fp4kit.dispatch.platforms import Platform
from fp4kit.formats import MXFP4, NVFP4, RESIDUAL, Format
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment import heuristic, routes
from fp4kit.kernels.fragment.settings import Problem, Settings
from fp4kit.kernels.request import Request, Route
from fp4kit.kernels.scaled import settings as scaled_settings
from fp4kit.layouts import AITER
from fp4kit.packed import Packed, Reach
from fp4kit.reference import relative_error
from fp4kit.treatment import UNTREATED, Treatment

# Ragged in both directions, and long enough for every pipeline to wrap round.
N, K = 1000, 2208
TALLEST = 300
TOLERANCES = {torch.bfloat16: 2e-3, torch.float16: 5e-4}
# Each costs a compile. Between them, every decoder, both kernels and every way of splitting K run.
PRODUCTS = {
    MXFP4: ((3, torch.float16), (TALLEST, torch.bfloat16)),
    NVFP4: ((3, torch.bfloat16), (100, torch.float16)),
    RESIDUAL: ((3, torch.float16), (100, torch.bfloat16)),
}


def find_fault(platform: Platform) -> str | None:
    """What went wrong, or None."""
    faults = filter(None, (_fault_with(format, platform) for format in PRODUCTS))
    return first_fault(faults, platform)


def settings_for(problem: Problem, card: Card) -> Settings:
    """The tallest product splits K through scratch memory, which none this small would do by choice."""
    times = heuristic.estimates(heuristic.tiles_for(card), problem, card)
    if problem.m == TALLEST and (splitting := [each for each in times if each.uses_scratch]):
        return min(splitting, key=times.__getitem__)
    return heuristic.choose(problem, card)


def _routes(w: Packed, platform: Platform) -> Iterator[tuple[Request, Route]]:
    """Products with x as it is, and then each way that the family has of rounding it, and the contest's."""
    family, card, format = platform.family, platform.card, w.format

    def request(m: int, dtype: torch.dtype = torch.bfloat16, treatment: Treatment = UNTREATED) -> Request:
        return Request(format, w.layout, w.reach, m, N, K, dtype, dtype, None, treatment)

    def planned(each: Request) -> tuple[Request, Route]:
        explanation, run, *_ = product.plan(platform, *each)
        return each, Route(explanation.kernel, run)

    own = Treatment(format.name)
    for m, dtype in PRODUCTS[format]:
        each = request(m, dtype)
        if card and family == "fragment":
            yield each, routes.on_16_bit_units(settings_for(Problem.of(each), card), each, card)
        else:
            yield planned(each)
    if format.has_corrections:
        return
    yield planned(request(3, treatment=own))
    if format is MXFP4 and w.layout is not AITER:
        yield planned(request(100, treatment=own)._replace(layout=AITER, reach=Reach.UNKNOWN))

    tall = request(TALLEST, treatment=own)
    if card and family == "fragment" and routes.suits_fp8_units(tall, card):
        yield tall, routes.on_fp8_units(tall, card)
    if card and family == "scaled" and not scaled_settings.obstacle(tall, card):
        from fp4kit.kernels.scaled.launcher import route_for

        widest = scaled_settings.UNITS[card.architecture].tiles["codes"][-1]
        yield tall, route_for(scaled_settings.Settings("codes", widest), tall, card)


def _fault_with(format: Format, platform: Platform) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    weight, rule = normal(N, K), format.activation_rule
    w = packing.quantize(weight.to(platform.device), format, rule, None, None, platform)
    global_scale = None if w.global_scale is None else w.global_scale.cpu()
    codes, scales = reference.quantize(weight, format, rule, global_scale)
    stored = w.layout.from_portable(codes, scales, format)
    if not (torch.equal(w.codes.cpu(), stored[0]) and torch.equal(w.scales.cpu(), stored[1])):
        return f"{format} quantised to the wrong bytes"

    corrections = (
        reference.corrections(weight, codes, scales, format, global_scale) if format.has_corrections else None
    )
    weight = reference.dequantize(codes, scales, format, global_scale, corrections=corrections)
    for request, route in _routes(w, platform):
        x = normal(request.m, K).to(request.dtype)
        y = torch.empty((request.m, N), dtype=x.dtype, device=platform.device)
        route.run(x.to(y.device), None, packing.in_layout(w, request.layout, platform), None, y)
        exact = reference.linear(x, weight, request.treatment)
        error = relative_error(y, exact)
        # A code plus its correction is rounded too.
        if not error < TOLERANCES[x.dtype] * (1.5 if format.has_corrections else 1):
            return (
                f"{format} times {request.m} rows of {x.dtype} ({route.description}) was off by {error:.1e}"
            )
    return None
