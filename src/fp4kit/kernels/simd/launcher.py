"""Describes a product to a kernel, and runs it on a team."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fp4kit.formats import DTYPES
from fp4kit.kernels import cpu
from fp4kit.kernels.cpu import tiling
from fp4kit.kernels.simd import compiler, expand, fused, panels, settings, staging, teams
from fp4kit.kernels.simd.job import COUNTERS_BYTES, SUBNORMALS, Job
from fp4kit.kernels.simd.settings import Settings
from fp4kit.kernels.simd.units import STEP, Unit
from fp4kit.packed import Packed, global_scale_strides

CACHE_LINE = 64
EXPANDED_ROWS_EACH = 16
_ZEROS, _JOB = bytes(COUNTERS_BYTES), struct.Struct(f"{len(Job._fields)}q")


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _run(function: Any, threads: int, job: Job) -> array[int]:
    """Returns the counters as the kernel left them."""
    words = array("q", _ZEROS + _JOB.pack(*job))
    teams.run(function, words.buffer_info()[0], threads)
    return words


@functools.lru_cache(maxsize=1024)
def _pieces(
    method: ModuleType, unit: Unit, m: int, experts: int, n: int, k: int, threads: int
) -> tuple[int, int, int, int, int]:
    """A block's sides, and the bytes for a staged row, for all of them, and for a thread's scratch."""
    block_m, block_n = settings.blocks_for(m, n, experts, threads)
    # The extra line keeps a tile's rows of x out of each other's sets in L1.
    pitch = (k + -k % STEP) * unit.operand_bytes + CACHE_LINE
    return block_m, block_n, pitch, (m + -m % staging.ROWS) * pitch, method.scratch_bytes(block_m, block_n)


def _multiply(
    method: ModuleType,
    unit: Unit,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor | None = None,
) -> bool:
    """Returns whether the result stands. It does not if the unit took a subnormal operand for zero."""
    experts, n, k = (1, *w.shape)[-3:]
    threads = settings.threads_for(m := x.numel() // k, n, k)
    block_m, block_n, pitch, staged_bytes, scratch_bytes = _pieces(method, unit, m, experts, n, k, threads)
    memory = torch.empty(staged_bytes + threads * scratch_bytes, dtype=torch.uint8, device="cpu")
    codes, scales, staged = w.codes.contiguous(), w.scales.contiguous(), memory.data_ptr()
    x_row_stride, x_column_stride = x.stride() if x.dim() == 2 else (k, 1)
    expert_stride, row_stride = global_scale_strides(w)
    job = Job(
        n=n,
        k=k,
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        block_n=block_n,
        out=out.data_ptr(),
        block_m=block_m,
        m=m,
        experts=experts,
        offsets=_address(offsets),
        x=x.data_ptr(),
        x_dtype=DTYPES.index(x.dtype),
        x_row_stride=x_row_stride,
        x_column_stride=x_column_stride,
        x_scales=_address(x_scales),
        x_scale_stride=0 if x_scales is None else x_scales.stride(0),
        global_scales=_address(w.global_scale),
        global_scale_expert_stride=expert_stride,
        global_scale_row_stride=row_stride,
        bias=_address(bias),
        bias_dtype=0 if bias is None else DTYPES.index(bias.dtype),
        out_dtype=DTYPES.index(out.dtype),
        staged=staged,
        pitch=pitch,
        scratch=staged + staged_bytes,
        scratch_bytes=scratch_bytes,
    )
    return not _run(compiler.compiled(method, unit, w.format), threads, job)[SUBNORMALS]


def _expanded_tiles(unit: Unit, w: Packed) -> cpu.ExpandedTiles:
    """Each is overwritten by the next."""
    (n, k), (tallest, widest) = w.shape, settings.expanded_tile()
    function = compiler.compiled(expand, unit, w.format)
    codes, scales = w.codes.contiguous(), w.scales.contiguous()
    room = torch.empty(min(n, tallest), min(k + -k % STEP, widest), dtype=torch.float32, device="cpu")
    for rows in tiling.spans(0, n, tallest):
        for columns in tiling.spans(0, k, widest):
            height, width = rows.stop - rows.start, columns.stop - columns.start
            job = Job(
                n=height,
                k=k,
                codes=codes[rows].data_ptr(),
                scales=scales[rows].data_ptr(),
                block_n=EXPANDED_ROWS_EACH,
                out=room.data_ptr(),
                pitch=room.stride(0) * 4,
                first_step=columns.start // STEP,
                end_step=-(-columns.stop // STEP),
            )
            _run(function, settings.threads_for(1, height, width), job)
            yield rows, columns, room[:height, :width]


def _through_torch(
    unit: Unit,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor | None = None,
) -> bool:
    """Returns False at once if the user has let torch's matmul round its fp32 operands."""
    if torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):  # type: ignore[attr-defined]
        return False
    product = functools.partial(cpu.linear, expand=functools.partial(_expanded_tiles, unit))
    if offsets is None:
        product(x.reshape(-1, w.shape[1]), x_scales, w, bias, out.view(-1, w.shape[0]))
    else:
        cpu.grouped_linear(x, x_scales, w, bias, out, offsets, product)
    return True


def launcher_for(chosen: Settings) -> Callable[..., bool]:
    """It takes a `Run`'s arguments and any offsets. A contiguous x and its output may have any rank.

    If it returns False, another kernel must do the work.
    """
    if chosen.method == "expand":
        return functools.partial(_through_torch, chosen.unit)
    return functools.partial(_multiply, fused if chosen.method == "fused" else panels, chosen.unit)
