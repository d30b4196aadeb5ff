"""Describes matrices to TMA, Hopper's engine for copying boxes of them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

from cuda.bindings import driver as cuda

from fp4kit.kernels.binary import TENSOR_MAP_BYTES
from fp4kit.kernels.cuda_driver import bind_context, call


def aligned_buffer(size: int) -> ctypes.Array[ctypes.c_char]:
    spacious = ctypes.create_string_buffer(size + TENSOR_MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(spacious, -ctypes.addressof(spacious) % TENSOR_MAP_BYTES)


@functools.cache
def _tensor_map_encoder() -> Callable[..., int]:
    """cuda-bindings' own wrapper does not align the map, as the driver requires."""
    address = call(cuda.cuGetProcAddress, b"cuTensorMapEncodeTiled", 12000, 0)
    pointer, number = ctypes.c_void_p, ctypes.c_int
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(address)


class Matrix(NamedTuple):
    element_bytes: int
    # Rows and columns: of the whole, and of what one copy takes.
    shape: tuple[int, int]
    box: tuple[int, int]
    is_swizzled: bool


@functools.lru_cache(maxsize=16384)
def describe_matrix(address: int, matrix: Matrix, stride: int | None = None) -> bytes:
    """The tensor map with which TMA copies boxes of a matrix.

    It depends on nothing else, and torch's allocator hands out the same few addresses again and again.
    """
    bind_context()
    element_bytes, shape, box, swizzled = matrix
    stride = stride or shape[1]
    types, swizzles = cuda.CUtensorMapDataType, cuda.CUtensorMapSwizzle
    tensor_map = aligned_buffer(TENSOR_MAP_BYTES)
    status = _tensor_map_encoder()(
        tensor_map,
        int(
            {2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16, 8: types.CU_TENSOR_MAP_DATA_TYPE_UINT64}[element_bytes]
        ),
        2,
        address,
        struct.pack("2Q", *reversed(shape)),
        struct.pack("Q", stride * element_bytes),
        struct.pack("2I", *reversed(box)),
        struct.pack("2I", 1, 1),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(swizzles.CU_TENSOR_MAP_SWIZZLE_128B if swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE),
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status:
        raise RuntimeError(
            f"TMA cannot read {shape[0]} rows of {shape[1]}, {stride} apart: {cuda.CUresult(status).name}"
        )
    return tensor_map.raw
