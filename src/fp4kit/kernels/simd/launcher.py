"""Describes a product to a kernel, and runs it on a team."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.formats import DTYPES
from fp4kit.kernels import cpu
from fp4kit.kernels.cpu import tiling
from fp4kit.kernels.simd import compiler, expand, fused, panels, settings, staging, teams
from fp4kit.kernels.simd.job import COUNTERS, COUNTERS_BYTES, SUBNORMALS, Job
from fp4kit.kernels.simd.settings import Settings
from fp4kit.kernels.simd.units import STEP, Unit
from fp4kit.packed import Packed, global_scale_strides

CACHE_LINE = 64
EXPANDED_ROWS_EACH = 16
# Allocating costs about as much as a small product, so memory of this size is kept for the next.
KEPT_BYTES = 1 << 20

_ADDRESSES = struct.Struct(f"{Job._fields.index('scratch') + 1}q")
# As many as have been in use at once.
_kept: list[Tensor] = []


def _words(job: Job) -> array[int]:
    return array("q", [0] * len(COUNTERS) + list(job))


class _Launch(NamedTuple):
    function: Any
    threads: int
    # The counters and the job, less its addresses.
    words: array[int]
    staged_bytes: int
    all_bytes: int


def _prepare(
    method: ModuleType,
    unit: Unit,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
) -> _Launch:
    experts, n, k = (1, *w.shape)[-3:]
    threads = settings.threads_for(m := x.numel() // k, n, k)
    block_m, block_n = settings.blocks_for(m, n, experts, threads)
    x_row_stride, x_column_stride = x.stride() if x.dim() == 2 else (k, 1)
    expert_stride, row_stride = global_scale_strides(w)
    job = Job(
        scratch_bytes=method.scratch_bytes(block_m, block_n),
        experts=experts,
        m=m,
        n=n,
        k=k,
        block_m=block_m,
        block_n=block_n,
        # The extra line keeps a tile's rows of x out of each other's sets in L1.
        pitch=(k + -k % STEP) * unit.operand_bytes + CACHE_LINE,
        x_dtype=DTYPES.index(x.dtype),
        bias_dtype=0 if bias is None else DTYPES.index(bias.dtype),
        out_dtype=DTYPES.index(out.dtype),
        x_row_stride=x_row_stride,
        x_column_stride=x_column_stride,
        x_scale_stride=0 if x_scales is None else x_scales.stride(0),
        global_scale_expert_stride=expert_stride,
        global_scale_row_stride=row_stride,
    )
    function, staged_bytes = compiler.compiled(method, unit, w.format), (m + -m % staging.ROWS) * job.pitch
    return _Launch(function, threads, _words(job), staged_bytes, staged_bytes + threads * job.scratch_bytes)


class _Launcher:
    """Between a model's layers the caches are cold, and Python is slow. So it repeats as little as it can."""

    def __init__(self, method: ModuleType, unit: Unit) -> None:
        self._prepare = functools.partial(_prepare, method, unit)
        self._last: tuple[Any, Any] = None, None

    def multiply(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        w: Packed,
        bias: Tensor | None,
        out: Tensor,
        offsets: Tensor | None = None,
    ) -> bool:
        """Returns whether the result stands. It does not if the unit took a subnormal operand for zero."""
        global_scale = w.global_scale
        key = (
            (w.format, w.shape, None if global_scale is None else global_scale.shape),
            (x.shape, x.stride(), x.dtype, None if x_scales is None else x_scales.stride()),
            (None if bias is None else bias.dtype, out.dtype, torch.get_num_threads()),
        )
        last_key, launch = self._last
        if key != last_key:
            launch = self._prepare(x, x_scales, w, bias, out)
            self._last = key, launch

        function, threads, words, staged_bytes, all_bytes = launch
        spares = _kept if all_bytes <= KEPT_BYTES else []
        try:
            memory = spares.pop()
        except IndexError:
            memory = torch.empty(max(all_bytes, KEPT_BYTES), dtype=torch.uint8, device="cpu")
        codes, scales, words = w.codes.contiguous(), w.scales.contiguous(), words[:]
        tensors = codes, scales, global_scale, x, x_scales, bias, offsets, out, memory
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        _ADDRESSES.pack_into(words, COUNTERS_BYTES, *addresses, addresses[-1] + staged_bytes)
        teams.run(function, words.buffer_info()[0], threads)
        spares.append(memory)
        return not words[SUBNORMALS]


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
            words = _words(job)
            teams.run(function, words.buffer_info()[0], settings.threads_for(1, height, width))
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
    return _Launcher(fused if chosen.method == "fused" else panels, chosen.unit).multiply
