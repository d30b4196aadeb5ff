"""Writes both operands as FP8, multiplies them with fast accumulation off, and repairs what did not fit."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fp4kit.core.packed import Packed, as_matrices
from fp4kit.kernels import problem
from fp4kit.kernels.binary import Binary, Value, pointer
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.fragment.fp8 import repair, widen
from fp4kit.kernels.fragment.launcher import address_of, aligned
from fp4kit.kernels.fragment.settings import ceil_div
from fp4kit.kernels.fragment.treated import Preparation
from fp4kit.kernels.problem import DeviceInfo, Request
from fp4kit.kernels.variants import record

# The most of a weight that is ever held as FP8. A larger one goes in bands of rows.
BAND_BYTES = 1 << 28
_WORDS, _SIZE, _K = pointer(torch.int32, aligned=True), Value("i32"), Value("i32", multiple_of_16=True)


def widen_binary(gpu: DeviceInfo) -> Binary:
    outputs = pointer(torch.float8_e4m3fn, aligned=True), pointer(torch.float32)
    values = _WORDS, _WORDS, pointer(torch.uint8), *outputs, _SIZE, _SIZE, _K
    return Binary(
        widen.widen_kernel, values, (gpu.is_hopper,), gpu.capability, widen.CHUNKS.value, gpu.is_hopper
    )


def repair_binary(request: Request, gpu: DeviceInfo) -> Binary:
    x = pointer(request.dtype, aligned=True), Value("i64", multiple_of_16=True)
    overflow_rows = pointer(torch.uint8, aligned=True)
    outputs = pointer(request.bias_dtype), pointer(request.out_dtype)
    values = *x, overflow_rows, _WORDS, _WORDS, *outputs, _SIZE, _SIZE, _K
    constants = request.act_quant.rotation, gpu.is_hopper
    return Binary(repair.repair_kernel, values, constants, gpu.capability, 4, gpu.is_hopper)


@functools.lru_cache(maxsize=1024)
def _widen_launch(gpu: DeviceInfo, device_index: int, blocks: int) -> Launch:
    return Launch(widen_binary(gpu), device_index, (blocks, 1))


def _widened(
    source: Packed, rows: range, out_rows: int, gpu: DeviceInfo, stream: int
) -> tuple[Tensor, Tensor]:
    """These rows of each matrix as E4M3, and a column of their scales. They start on a strip."""
    matrices, _, k = as_matrices(source.shape)
    values = source.codes.new_empty((matrices * out_rows, k), dtype=torch.float8_e4m3fn)
    scales = source.codes.new_empty((matrices * out_rows, 1), dtype=torch.float32)
    blocks = matrices * ceil_div(len(rows), 16 * widen.STRIPS.value) * ceil_div(k, 64 * widen.CHUNKS.value)
    chunks_before = rows.start // 16 * ceil_div(k, 64)
    _widen_launch(gpu, values.get_device(), blocks)(
        stream,
        source.codes.data_ptr() + 512 * chunks_before,
        source.scales.data_ptr() + 32 * chunks_before,
        address_of(source.row_exponents) + rows.start,
        *(values.data_ptr(), scales.data_ptr()),
        *(len(rows), out_rows, k),
    )
    return values, scales


class Fp8Launcher:
    def __init__(self, request: Request, gpu: DeviceInfo) -> None:
        self._request, self._gpu = request, gpu
        self.preparation = Preparation(request, problem.FP8, gpu)
        self._repairs = problem.FP8.can_overflow(request.act_quant)
        self._repair: Launch | None = None

    def __call__(
        self, x: Tensor | Packed, input_scale: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        request, device_index = self._request, out.get_device()
        m, n, k = request.m, request.n, request.k
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        if isinstance(x, Packed):
            rows = as_matrices(x.shape)[1]
            self._multiply(stream, *_widened(x, range(rows), rows, self._gpu, stream), w, bias, out)
            return

        x, values = aligned(x), out.new_empty((m, k), dtype=problem.FP8.dtype(request.act_quant, x.dtype))
        x_scales = out.new_empty((m, 1), dtype=torch.float32)
        overflow_rows = out.new_empty(ceil_div(m, 16) * 16, dtype=torch.uint8) if self._repairs else None
        self.preparation(stream, x, None, values.data_ptr(), x_scales.data_ptr(), address_of(overflow_rows))
        self._multiply(stream, values, x_scales, w, bias, out)
        if overflow_rows is not None:
            if self._repair is None:
                grid = ceil_div(n, repair.BLOCK_N.value), 1
                self._repair = Launch(repair_binary(request, self._gpu), device_index, grid)
            tensors = overflow_rows, w.codes, w.scales, bias, out
            self._repair(stream, x.data_ptr(), x.stride(0), *map(address_of, tensors), m, n, k)

    def _multiply(
        self, stream: int, x: Tensor, x_scales: Tensor, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        n, k = w.shape
        band = max(1, BAND_BYTES // k // 16) * 16
        # Off cuBLAS, torch picks its output type by the bias, and with none writes bf16 (pytorch#187569).
        if bias is None and out.dtype == torch.float16:
            bias = out.new_zeros(n)
        record.launched.add((torch._scaled_mm, x.dtype, out.dtype, bias is None))
        # cuBLAS wants N and the bias's address to be multiples of 16.
        if bias is not None and (n % 16 or bias.data_ptr() % 16):
            bias = torch.cat((bias, bias.new_zeros(-n % 16)))
        for first in range(0, n, band):
            rows = range(first, min(first + band, n))
            padded = ceil_div(len(rows), 16) * 16
            weights, scales = _widened(w, rows, padded, self._gpu, stream)
            part = out if padded == len(rows) == n else out.new_empty((len(out), padded))
            some_bias = None if bias is None else bias[first : first + padded]
            torch._scaled_mm(
                *(x, weights.T, x_scales, scales.view(1, padded), some_bias),
                out_dtype=out.dtype,
                use_fast_accum=False,
                out=part,
            )
            if part is not out:
                out[:, first : rows.stop] = part[:, : len(rows)]
            # The next band can then take their memory.
            del weights, part
