"""The "cpu" backend: vector kernels on a CPU, and plain torch as the last resort on any device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core.environment import warn_once
from fp4kit.core.formats import Format
from fp4kit.core.layouts import PORTABLE, Layout
from fp4kit.core.packed import Packed
from fp4kit.dispatch import self_test
from fp4kit.dispatch.backend import Backend, Explanation, Plan, quantizing_first, x_prefix
from fp4kit.kernels.cpu import config, torch_tiles
from fp4kit.kernels.cpu import parallel as parallel  # It must hear of every fork, so it is imported early.
from fp4kit.kernels.cpu.config import HALF, CpuConfig, Isa
from fp4kit.kernels.problem import GemmProblem

# The self-test's shape. M needs every tile of every kernel. N and K are ragged, and span more than a panel.
M, N, K = 47, 37, 544
TOLERANCE = 1e-5


@functools.cache
def available_isas() -> tuple[tuple[Isa, ...], str]:
    """Returns this CPU's instruction sets, fastest first, and a reason that lists them or says why not."""
    try:
        from fp4kit.kernels.cpu.compiler import host_isas

        isas = host_isas()
    except Exception as error:  # A Numba that does not suit this NumPy or LLVM fails in many ways.
        return (), f"Numba cannot be used ({self_test.describe_failure(error)})"
    return isas, f"the CPU has {', '.join(map(str, isas)) or 'no instruction set that has a kernel'}"


def _test_kernel(chosen: CpuConfig, format: Format) -> str | None:
    from fp4kit.kernels.cpu.launch import launcher_for

    generator, k = torch.Generator("cpu").manual_seed(0), K + (HALF if format.is_fp8 else format.block_size)
    weight, x = (
        torch.randn(rows, k, generator=generator, device="cpu", dtype=torch.bfloat16) for rows in (N, M)
    )
    one = x.new_ones(1, dtype=torch.float32) if format.has_global_scale else None
    if format.is_fp8:
        codes, scales = reference.quantize_fp8(weight)[0], weight[:, : format.row_widths(k)[1]].float()
        values = reference.dequantize_fp8(codes, scales, format)
    else:
        codes, scales = reference.quantize(weight, format, format.activation_rule, one)
        values = reference.dequantize(codes, scales, format, one)
    y = x.new_full((M, N), torch.nan, dtype=torch.float32)
    # A kernel that declines is safe, though its result shows nothing.
    if not launcher_for(chosen)(x, None, Packed(format, PORTABLE, (N, k), codes, scales, one), None, y):
        return None
    error = reference.relative_error(y, x.double() @ values.double().T)
    return None if error < TOLERANCE else f"{format} was off by {error:.1e}"


@functools.cache
def _failure_of(chosen: CpuConfig, format: Format, backend: Backend) -> str | None:
    """Self-tests a vector kernel. Each is tested in every process, since CPUs and LLVMs vary so widely."""
    status = self_test.KernelStatus(backend, f"{chosen} kernel")
    self_test.run_self_test(status, functools.partial(_test_kernel, chosen, format))
    return status.failure


class _Choice(NamedTuple):
    reason: str
    # None leaves the GEMM to `torch_tiles`.
    config: CpuConfig | None = None


class CpuBackend(Backend):
    name = "cpu"

    def plan(self, problem: GemmProblem) -> Plan:
        rows = problem.m // problem.num_matrices
        reason, chosen = self._choose(problem.format, problem.layout, problem.k, problem.operand_dtype, rows)
        vector_kernel = self._launcher(chosen) if chosen else None
        is_fallback = self.device.type not in ("cpu", "meta")
        if problem.experts is not None:
            kernel = f"grouped {chosen}" if chosen else "torch tiles for each expert"
            explanation = Explanation(self.name, x_prefix(problem) + kernel, reason)
            run = quantizing_first(vector_kernel or torch_tiles.grouped_linear, problem, torch_tiles)
            return Plan(explanation, run, torch_tiles.grouped_gradient, is_fallback)
        explanation = Explanation(self.name, f"{x_prefix(problem)}{chosen or 'torch tiles'}", reason)
        run = quantizing_first(vector_kernel or torch_tiles.linear, problem, torch_tiles)
        return Plan(explanation, run, is_fallback=is_fallback, takes_any_rank=run is vector_kernel)

    def graph_config(self, w: Packed, dtype: torch.dtype, rows: int) -> CpuConfig | None:
        """Returns the kernel for `rows` of x per matrix, if it is one that a graph can replay."""
        chosen = self._choose(w.format, w.layout, w.shape[-1], dtype, rows).config
        return chosen if chosen and chosen.method != "expand" else None

    def _choose(self, format: Format, layout: Layout, k: int, dtype: torch.dtype, rows: int) -> _Choice:
        """Chooses a kernel for `rows` of x per matrix, and compiles it or reads it from the cache."""
        if self.device.type != "cpu" or self.gpu is not None:
            return _Choice(self.reason)
        if self.is_forced:
            warn_once(f"using the slower torch tiles, because {self.reason}")
            return _Choice(self.reason)
        if format.has_corrections or layout is not PORTABLE:
            return _Choice(f"the CPU's vector kernels do not read {format} in the {layout.name} layout")
        if k % HALF or format.block_size % HALF:
            reason = f"the CPU's vector kernels need FP8's K and blocks to be multiples of {HALF}"
            warn_once(f"using the slower torch tiles, because {reason}")
            return _Choice(reason)
        isas, reason = available_isas()
        for chosen in config.candidates(isas, dtype, rows):
            if not config.reads(chosen, format):
                continue
            if (failure := _failure_of(chosen, format, self)) is None:
                return _Choice(reason, chosen)
            reason = failure
        if not isas:
            warn_once(f"using the slower torch tiles, because {reason}")
        return _Choice(reason)

    def _launcher(self, chosen: CpuConfig) -> Callable[..., None]:
        """Returns the kernel, dense or grouped. If it declines a call, another kernel redoes that in fp32."""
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
            in_fp32 = self._choose(w.format, w.layout, w.shape[-1], torch.float32, 1).config
            exact = self._launcher(in_fp32) if in_fp32 else None
            if offsets is None:
                (exact or torch_tiles.linear)(
                    x.reshape(-1, w.shape[1]), x_scales, w, bias, out.view(-1, w.shape[0])
                )
            else:
                (exact or torch_tiles.grouped_linear)(x, x_scales, w, bias, out, offsets)

        return run
