"""Converts bf16 and fp16 to fp32 and back, by their bits. Numba has neither type, and some CPUs lack F16C."""

from __future__ import annotations

import numpy as np
import torch

from fp4kit.kernels.cpu.ir import F32, U16, U32, Value, vector
from fp4kit.kernels.cpu.job import as_pointer, inline_llvm

# Indices into `formats.DTYPES`.
BF16, FP16, FP32 = range(3)

LOWEST = np.finfo(np.float32).min
_INFINITY = 0x7F800000
_FP16_REBIAS = (127 - 15) << 23
_FP16_MIN_NORMAL = (127 - 14) << 23


@inline_llvm
def from_bits(bits: int) -> np.float32:
    return np.uint32(bits).view(np.float32)


@inline_llvm
def bits_of(value: np.float32) -> int:
    return np.int32(np.float32(value).view(np.int32))  # type: ignore[return-value]


@inline_llvm
def _from_fp16(bits: int) -> np.float32:
    magnitude = bits & 0x7FFF
    if magnitude < 0x400:
        value = np.float32(np.int32(magnitude)) * np.float32(2.0**-24)
    else:
        value = from_bits((magnitude << 13) + _FP16_REBIAS | (_INFINITY if magnitude >= 0x7C00 else 0))
    return -value if bits & 0x8000 else value


@inline_llvm
def _to_nearest_even(bits: int, dropped: int) -> int:
    return (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped


@inline_llvm
def _to_fp16(value: np.float32) -> int:
    magnitude = bits_of(abs(value))
    if magnitude < _FP16_MIN_NORMAL:
        # The ulp of 0.5 is fp16's smallest subnormal, so this addition does the rounding.
        bits = bits_of(abs(value) + np.float32(0.5)) & 0x7FF
    else:
        bits = min(_to_nearest_even(magnitude - _FP16_REBIAS, 13), 0x7C00)
    return 0x7E00 if magnitude > _INFINITY else bits | bits_of(value) >> 16 & 0x8000


@inline_llvm
def read(source: int, dtype: int, start: int, stride: int, target: int, size: int) -> None:
    """Converts strided elements of any dtype to contiguous fp32."""
    values, words = as_pointer(target, np.float32), as_pointer(source + 2 * start, np.uint16)
    if dtype == FP32:
        for index in range(size):
            values[index] = as_pointer(source + 4 * start, np.float32)[index * stride]
    elif dtype == BF16:
        for index in range(size):
            values[index] = from_bits(np.int64(words[index * stride]) << 16)
    else:
        for index in range(size):
            values[index] = _from_fp16(np.int64(words[index * stride]))


@inline_llvm
def write(source: int, target: int, dtype: int, start: int, size: int) -> None:
    """Converts contiguous fp32 to any dtype, rounding to nearest even."""
    values, words = as_pointer(source, np.float32), as_pointer(target + 2 * start, np.uint16)
    if dtype == FP32:
        for index in range(size):
            as_pointer(target + 4 * start, np.float32)[index] = values[index]
    elif dtype == BF16:
        for index in range(size):
            words[index] = 0x7FC0 if np.isnan(values[index]) else _to_nearest_even(bits_of(values[index]), 16)
    else:
        for index in range(size):
            words[index] = _to_fp16(values[index])


def top_halves(values: Value) -> Value:
    """Emits fp32 values as bf16, which must hold them exactly."""
    return values.view(U16).shuffle(range(1, 2 * len(values), 2))


def load_vector(address: Value, start: Value, dtype: torch.dtype, lanes: int) -> Value:
    """Emits a load of contiguous elements as one vector of fp32."""
    if dtype == torch.float32:
        return address.load(vector(F32, lanes), start * 4)
    bits = address.load(vector(U16, lanes), start * 2).widened(vector(U32, lanes))
    if dtype == torch.bfloat16:
        return (bits << 16).view(F32)
    # The product corrects the exponent's bias, for subnormals too. The carry marks an exponent of all ones.
    magnitude = bits & 0x7FFF
    value = ((magnitude << 13).view(F32) * 2.0 ** (127 - 15)).view(U32)
    return (value | (magnitude + 0x400 >> 15) * _INFINITY | (bits & 0x8000) << 16).view(F32)
