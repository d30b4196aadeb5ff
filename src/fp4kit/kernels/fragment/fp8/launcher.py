"""Writes both operands as FP8, multiplies them with fast accumulation off, and repairs what did not fit."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fp4kit.kernels import forms
from fp4kit.kernels.binary import Binary, Value, pointer
from fp4kit.kernels.card import Card
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.fragment.fp8 import repair, widen
from fp4kit.kernels.fragment.launcher import address_of, aligned
from fp4kit.kernels.fragment.settings import ceil_div
from fp4kit.kernels.fragment.treated import Preparation
from fp4kit.kernels.request import Request
from fp4kit.packed import Packed, as_matrices

# The most of a weight that is ever held as FP8. A larger one goes in bands of rows.
BAND_BYTES = 1 << 28
_WORDS, _SIZE, _K = pointer(torch.int32, aligned=True), Value("i32"), Value("i32", multiple_of_16=True)


def widen_binary(card: Card) -> Binary:
    outputs = pointer(torch.float8_e4m3fn, aligned=True), pointer(torch.float32)
    values = _WORDS, _WORDS, pointer(torch.uint8), *outputs, _SIZE, _SIZE, _K
    return Binary(
        widen.widen_kernel, values, (card.is_hopper,), card.capability, widen.CHUNKS.value, card.is_hopper
    )


def repair_binary(request: Request, card: Card) -> Binary:
    x = (
        pointer(request.dtype, aligned=True),
        Value("i64", multiple_of_16=True),
        pointer(torch.uint8, aligned=True),
    )
    values = *x, _WORDS, _WORDS, pointer(request.bias_dtype), pointer(request.out_dtype), _SIZE, _SIZE, _K
    constants = request.treatment.rotation, card.is_hopper
    return Binary(repair.repair_kernel, values, constants, card.capability, 4, card.is_hopper)


@functools.lru_cache(maxsize=1024)
def _widen_launch(card: Card, device_index: int, n: int, k: int) -> Launch:
    blocks = ceil_div(n, 16 * widen.STRIPS.value) * ceil_div(k, 64 * widen.CHUNKS.value)
    return Launch(widen_binary(card), device_index, (blocks, 1))


def _widen(
    card: Card,
    stream: int,
    source: Packed,
    first_strip: int,
    first_row: int,
    n: int,
    out: Tensor,
    scales: Tensor,
) -> None:
    """n rows of the source, which start at this strip of its codes and at this row of its exponents."""
    rows, k = out.shape
    chunks_before = first_strip * ceil_div(k, 64)
    parts = source.codes.data_ptr() + 512 * chunks_before, source.scales.data_ptr() + 32 * chunks_before
    exponents = address_of(source.row_exponents) + first_row
    _widen_launch(card, out.get_device(), n, k)(
        stream, *parts, exponents, out.data_ptr(), scales.data_ptr(), n, rows, k
    )


class Fp8Launcher:
    def __init__(self, request: Request, card: Card) -> None:
        self._request, self._card = request, card
        self.preparation = Preparation(request, forms.FP8, card)
        self._repairs = forms.FP8.has_misfits(request.treatment) and not request.x_is_packed
        self._repair: Launch | None = None

    def __call__(
        self, x: Tensor | Packed, input_scale: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        request, device_index = self._request, out.get_device()
        m, n, k = request.m, request.n, request.k
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        x_scales = out.new_empty((m, 1), dtype=torch.float32)
        if isinstance(x, Packed):
            self._multiply(stream, self._widen_x(stream, x, x_scales), x_scales, w, bias, out)
            return

        x, values = aligned(x), out.new_empty((m, k), dtype=forms.FP8.dtype(request.treatment, x.dtype))
        misfits = out.new_empty(ceil_div(m, 16) * 16, dtype=torch.uint8) if self._repairs else None
        self.preparation(stream, x, None, values.data_ptr(), x_scales.data_ptr(), address_of(misfits))
        self._multiply(stream, values, x_scales, w, bias, out)
        if misfits is not None:
            if self._repair is None:
                grid = ceil_div(n, repair.BLOCK_N.value), 1
                self._repair = Launch(repair_binary(request, self._card), device_index, grid)
            tensors = misfits, w.codes, w.scales, bias, out
            self._repair(stream, x.data_ptr(), x.stride(0), *map(address_of, tensors), m, n, k)

    def _widen_x(self, stream: int, x: Packed, x_scales: Tensor) -> Tensor:
        matrices, rows, k = as_matrices(x.shape)
        values = x_scales.new_empty((matrices * rows, k), dtype=torch.float8_e4m3fn)
        if rows % 16 == 0:
            matrices, rows = 1, matrices * rows
        for matrix in range(matrices):
            own = slice(matrix * rows, (matrix + 1) * rows)
            _widen(
                self._card,
                stream,
                x,
                matrix * ceil_div(rows, 16),
                own.start,
                rows,
                values[own],
                x_scales[own],
            )
        return values

    def _multiply(
        self, stream: int, x: Tensor, x_scales: Tensor, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        n, k = w.shape
        band = max(1, BAND_BYTES // k // 16) * 16
        # cuBLAS wants N and the bias's address to be multiples of 16.
        if bias is not None and (n % 16 or bias.data_ptr() % 16):
            bias = torch.cat((bias, bias.new_zeros(-n % 16)))
        for first in range(0, n, band):
            rows = min(band, n - first)
            padded = ceil_div(rows, 16) * 16
            weights = x.new_empty((padded, k), dtype=torch.float8_e4m3fn)
            scales = x.new_empty((1, padded), dtype=torch.float32)
            _widen(self._card, stream, w, first // 16, first, rows, weights, scales)
            part = out if padded == rows == n else out.new_empty((len(out), padded))
            some_bias = None if bias is None else bias[first : first + padded]
            torch._scaled_mm(
                x, weights.T, x_scales, scales, some_bias, out_dtype=out.dtype, use_fast_accum=False, out=part
            )
            if part is not out:
                out[:, first : first + rows] = part[:, :rows]
            del weights, part
