"""Chooses the CPU's kernel for a product. Each checks itself once, since CPUs and LLVMs vary so widely."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core.environment import warn_once
from fp4kit.core.formats import Format
from fp4kit.core.layouts import PORTABLE, Layout
from fp4kit.core.packed import Packed
from fp4kit.dispatch.platforms import Platform
from fp4kit.dispatch.self_check import Verdict, describe_failure
from fp4kit.kernels.cpu import (
    config,
    parallel,  # noqa: F401 (teams must hear of every fork)
    torch_tiles,
)
from fp4kit.kernels.cpu.config import CpuConfig, Isa
from fp4kit.reference import relative_error

# Between them, M's rows need every tile of every kernel. N and K are ragged, and span more than a panel.
M, N, K = 47, 37, 544
TOLERANCE = 1e-5


class Choice(NamedTuple):
    """Without `run`, torch's tiles take the product."""

    reason: str
    description: str = ""
    # Takes a `Run`'s arguments, and then any offsets. A contiguous x and its output may have any rank.
    run: Callable[..., None] | None = None


@functools.cache
def available() -> tuple[tuple[Isa, ...], str]:
    """This CPU's units with the fastest first, and a reason that lists them or says why there are none."""
    try:
        from fp4kit.kernels.cpu.compiler import host_isas

        isas = host_isas()
    except Exception as error:  # A Numba that does not suit this NumPy or LLVM fails in many ways.
        return (), f"Numba cannot be used ({describe_failure(error)})"
    return isas, f"the CPU has {', '.join(map(str, isas)) or 'no vector isa that there is a kernel for'}"


def _errors(chosen: CpuConfig, format: Format) -> Iterator[str]:
    from fp4kit.kernels.cpu.launch import launcher_for

    generator, k = torch.Generator("cpu").manual_seed(0), K + format.block_size
    weight, x = (
        torch.randn(rows, k, generator=generator, device="cpu", dtype=torch.bfloat16) for rows in (N, M)
    )
    one = x.new_ones(1, dtype=torch.float32) if format.has_global_scale else None
    codes, scales = reference.quantize(weight, format, format.activation_rule, one)
    y = x.new_full((M, N), torch.nan, dtype=torch.float32)
    # A kernel that declines is safe, though its result tells nothing.
    if launcher_for(chosen)(x, None, Packed(format, PORTABLE, (N, k), codes, scales, one), None, y):
        exact = x.double() @ reference.dequantize(codes, scales, format, one).double().T
        if not (error := relative_error(y, exact)) < TOLERANCE:
            yield f"{format} was off by {error:.1e}"


@functools.cache
def _fault_in(chosen: CpuConfig, format: Format, platform: Platform) -> str | None:
    verdict = Verdict(platform, f"{chosen} kernel")
    verdict.check(lambda: next(_errors(chosen, format), None))
    return verdict.fault


def choose(platform: Platform, format: Format, layout: Layout, dtype: torch.dtype, rows: int) -> Choice:
    """For `rows` of x to each matrix. The kernel is compiled now, or read from the cache."""
    if platform.device.type != "cpu" or platform.gpu is not None:
        return Choice(platform.reason)
    if platform.is_forced:
        warn_once(f"using the slower torch tiles, because {platform.reason}")
        return Choice(platform.reason)
    if format.has_corrections or layout is not PORTABLE:
        return Choice(f"the CPU's vector kernels do not read {format} in the {layout.name} layout")
    isas, reason = available()
    for chosen in config.candidates(isas, dtype, rows):
        if (fault := _fault_in(chosen, format, platform)) is None:
            return Choice(reason, str(chosen), _with_fallback(chosen, platform))
        reason = fault
    if not isas:
        warn_once(f"using the slower torch tiles, because {reason}")
    return Choice(reason)


def _with_fallback(chosen: CpuConfig, platform: Platform) -> Callable[..., None]:
    from fp4kit.kernels.cpu.launch import launcher_for

    launch = launcher_for(chosen)

    def run(
        x: Tensor,
        x_scales: Tensor | None,
        w: Packed,
        bias: Tensor | None,
        out: Tensor,
        offsets: Tensor | None = None,
    ) -> None:
        if launch(x, x_scales, w, bias, out, offsets):
            return
        # The fused kernel in fp32 never declines.
        exact = choose(platform, w.format, w.layout, torch.float32, 1).run
        if offsets is None:
            (exact or torch_tiles.linear)(
                x.reshape(-1, w.shape[1]), x_scales, w, bias, out.view(-1, w.shape[0])
            )
        else:
            (exact or torch_tiles.grouped_linear)(x, x_scales, w, bias, out, offsets)

    run.takes_any_rank = True  # type: ignore[attr-defined]
    return run
