"""What the CPU's decoder kernels do to one row of fp32 values, in loops that LLVM vectorises."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
import torch
from numba import njit

from fp4kit.core.formats import DTYPES
from fp4kit.kernels.cpu import floats
from fp4kit.kernels.cpu.config import CACHE_LINE
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.kernels.cpu.job import ARRIVED, INLINED, as_pointer, fetch_add, inline_llvm
from fp4kit.reference.decode import Norm

# --- Arguments


def bits(number: float) -> int:
    """Returns a number as a job holds it. `floats.from_bits` reads it."""
    return int.from_bytes(struct.pack("<f", number), "little")


def norm_address(graph: Graph, norm: Norm | None, held: list[object]) -> int:
    """Returns the address of a record that `rms_norm` reads, or 0 for no norm. `held` keeps it alive."""
    if norm is None:
        return 0
    fields = norm.weight.data_ptr(), DTYPES.index(norm.weight.dtype), bits(norm.epsilon), bits(norm.offset)
    held.append(record := graph.hold(torch.tensor(fields, dtype=torch.int64, device="cpu")))
    return record.data_ptr()


def scratch_for(graph: Graph, values: int) -> dict[str, int]:
    """Returns a job's fields for this many fp32 values in each thread."""
    size = 4 * values + -4 * values % CACHE_LINE
    return {"scratch": graph.scratch(graph.threads * size), "scratch_bytes": size}


@inline_llvm
def own_scratch(job: Any) -> int:
    return job.scratch + fetch_add(job, ARRIVED) * job.scratch_bytes


# --- Arithmetic

# Adding this rounds to a whole number, which is then in the mantissa's low bits.
_ROUNDER = np.float32(1.5 * 2**23)
_LOG2_E = np.float32(math.log2(math.e))
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = np.float32(355 / 512)
_LN2_LOW = np.float32(math.log(2) - 355 / 512)
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7))
# Beyond these, e^x is not a normal fp32 number.
_LOWEST, _HIGHEST = np.float32(-87), np.float32(88)


@inline_llvm
def exp(x: np.float32) -> np.float32:
    """Returns e^x within three ulps. A call to the C library's would keep a loop scalar."""
    raised = x * _LOG2_E + _ROUNDER
    exponent = raised - _ROUNDER
    r, c = x - exponent * _LN2_HIGH - exponent * _LN2_LOW, _TAYLOR
    power = c[0] + r * (c[1] + r * (c[2] + r * (c[3] + r * (c[4] + r * (c[5] + r * c[6])))))
    power *= floats.from_bits(floats.bits_of(raised) + 127 << 23)
    return np.float32(0) if x < _LOWEST else np.float32(np.inf) if x > _HIGHEST else power


@njit(**INLINED, fastmath={"reassoc", "contract"})
def dot(left: int, right: int, size: int) -> np.float32:
    result = np.float32(0)
    for index in range(size):
        result += as_pointer(left, np.float32)[index] * as_pointer(right, np.float32)[index]
    return result


@njit(**INLINED, fastmath={"reassoc"})
def total(row: int, size: int) -> np.float32:
    result = np.float32(0)
    for index in range(size):
        result += as_pointer(row, np.float32)[index]
    return result


@inline_llvm
def rms_norm(row: int, size: int, norm: int, spare: int) -> None:
    """Normalises a row in place, unless `norm` is 0. It overwrites `size` values at `spare`."""
    if norm:
        fields = as_pointer(norm, np.int64)
        values, gains = as_pointer(row, np.float32), as_pointer(spare, np.float32)
        floats.read(fields[0], fields[1], 0, 1, spare, size)
        epsilon, offset = floats.from_bits(fields[2]), floats.from_bits(fields[3])
        factor = np.float32(1) / np.sqrt(dot(row, row, size) / np.float32(size) + epsilon)
        for index in range(size):
            values[index] *= factor * (gains[index] + offset)
