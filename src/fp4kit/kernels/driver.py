"""Launches a `Binary` straight through the CUDA driver.

Triton's own launch inspects every argument and encodes every tensor map on each call, which takes
longer than a small product. The device must be the current one throughout.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading

import torch
from cuda.bindings import driver as cuda

from fp4kit.kernels.binary import SCRATCH_SIZES, TENSOR_MAP_BYTES, Binary
from fp4kit.kernels.cuda_driver import call
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.tensor_maps import aligned_buffer
from fp4kit.kernels.variants import record


@functools.cache
def load(binary: Binary, device_index: int) -> tuple[cuda.CUfunction, int, int]:
    """The kernel, and the warps and shared memory that it needs."""
    compiled = binary.compile()
    module = call(cuda.cuModuleLoadData, compiled.asm["cubin"])
    function = call(cuda.cuModuleGetFunction, module, compiled.name.encode())
    attributes = cuda.CUfunction_attribute
    static = call(cuda.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    limit = DeviceInfo.of(torch.device("cuda", device_index)).shared_memory - static
    call(cuda.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
    call(cuda.cuFuncSetCacheConfig, function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED)
    return function, compiled.metadata.num_warps, compiled.metadata.shared


def _overlapping() -> cuda.CUlaunchAttribute:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _cooperating() -> cuda.CUlaunchAttribute:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    attribute.value.cooperative = 1
    return attribute


def _in_clusters(size: int) -> cuda.CUlaunchAttribute:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = size, 1, 1
    return attribute


def _parameter_layout(binary: Binary) -> tuple[str, list[int]]:
    """A `struct` format for a call's values, and where in it each of the kernel's parameters lies.

    Every integer gets eight bytes, of which a 32-bit parameter reads the low four. The parameters that
    a kernel never reads all share the zeros at the start.
    """
    layout, offsets = f"<{TENSOR_MAP_BYTES}x", []
    for value in binary.values:
        if value:
            offsets += [struct.calcsize(layout), *[0] * len(value.tail_sizes)]
        if value and value.is_tensor_map:
            layout += f"{value.size}s"
        else:
            layout += "f4x" if value and value.type == "fp32" else "q"
    return layout, offsets + [0] * len(SCRATCH_SIZES)


class Launch:
    """A kernel with its grid. Each block claims at least `shared_memory` bytes.

    A `cooperative` launch has all its blocks resident at once, or raises `GridTooLarge`.

    A call takes the stream, then a number for each of the binary's values: zero for one that is
    left out, and for a tensor map what `describe_matrix` returns.
    """

    def __init__(
        self,
        binary: Binary,
        device_index: int,
        grid: tuple[int, int],
        shared_memory: int = 0,
        cluster: int = 1,
        cooperative: bool = False,
    ) -> None:
        self._function, warps, needed = load(binary, device_index)
        self._config = config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * warps, 1, 1
        config.sharedMemBytes = max(shared_memory, needed)
        # Each way of splitting K runs other code of one binary. A string keeps its hash.
        self._variant = f"{id(self._function)}, {grid[1] > 1}, {cluster > 1}, {cooperative}"
        attributes = [_overlapping()] * binary.overlap + [_cooperating()] * cooperative
        if attributes := attributes + [_in_clusters(cluster)] * (cluster > 1):
            config.attrs, config.numAttrs = attributes, len(attributes)

        layout, offsets = _parameter_layout(binary)
        self._buffer = aligned_buffer(struct.calcsize(layout))
        self._fill = functools.partial(struct.Struct(layout).pack_into, self._buffer, 0)
        self._table = (ctypes.c_void_p * len(offsets))(
            *(ctypes.addressof(self._buffer) + at for at in offsets)
        )
        self._table_address = ctypes.addressof(self._table)
        # The driver copies the buffer with the GIL released.
        self._lock = threading.Lock()

    def __call__(self, stream: int, *parameters: float | bytes) -> None:
        record.launched.add(self._variant)
        with self._lock:
            self._fill(*parameters)
            self._config.hStream = stream
            call(cuda.cuLaunchKernelEx, self._config, self._function, self._table_address, 0)
