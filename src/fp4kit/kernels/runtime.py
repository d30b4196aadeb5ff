"""Compiles a Gluon or Triton kernel for a stated signature, and launches it through the CUDA driver.

Triton's own launcher inspects every argument and encodes every tensor map on each call, which takes longer
than a small GEMM. Here a `KernelSpec` fixes the signature once, and a `Launch` packs each call's arguments
into a prepared buffer. Compiling needs no GPU, so tests read exactly the machine code that would run.
Launching needs the tensors' device to be the current one.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import operator
import re
import struct
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from cuda.bindings import driver as cuda
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from fp4kit.kernels.cuda_driver import bind_context, call
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import record

# --- Signatures

_POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}
# Triton appends two scratch pointers to every kernel's parameters. These kernels never read them.
SCRATCH_SIZES = (8, 8)
TENSOR_MAP_BYTES = 128
# Triton follows a descriptor's tensor map with its shape and strides. These kernels never read them.
DESCRIPTOR_TAIL_SIZES = (4, 4, 8, 8)


@dataclass(frozen=True)
class Param:
    """The type of a kernel argument whose value is given at launch."""

    type: str
    multiple_of_16: bool = False
    is_tensor_map: bool = False

    @property
    def size(self) -> int:
        return TENSOR_MAP_BYTES if self.is_tensor_map else 4 if self.type in ("i32", "fp32") else 8

    @property
    def tail_sizes(self) -> tuple[int, ...]:
        return DESCRIPTOR_TAIL_SIZES if self.type.startswith("tensordesc") else ()

    @property
    def struct_format(self) -> str:
        """Every integer gets eight bytes, of which a 32-bit parameter reads the low four."""
        return f"{self.size}s" if self.is_tensor_map else "f4x" if self.type == "fp32" else "q"

    @property
    def attributes(self) -> list[list[object]]:
        if self == TENSOR_MAP:
            return [["tt.nv_tma_desc", 1]]
        return [["tt.divisibility", 16]] if self.multiple_of_16 else []


I32, I64, FP32 = Param("i32"), Param("i64"), Param("fp32")
I32_X16, I64_X16 = Param("i32", multiple_of_16=True), Param("i64", multiple_of_16=True)
# A CUtensorMap, passed by value like a `__grid_constant__` parameter.
TENSOR_MAP = Param("*i8", is_tensor_map=True)


def pointer(dtype: torch.dtype | None, aligned: bool = False) -> Param | None:
    """Returns a pointer type, or None to compile the kernel without that argument."""
    return None if dtype is None else Param(_POINTER_TYPES[dtype], aligned)


def descriptor(dtype: torch.dtype, block: tuple[int, int]) -> Param:
    """Returns the type of Triton's own tensor descriptor, for a matrix."""
    return Param(f"tensordesc<{_POINTER_TYPES[dtype][1:]}{list(block)}>", is_tensor_map=True)


def flatten(args: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Replaces each named tuple by its fields, under names such as "schedule.steps.value"."""
    flat: dict[str, Any] = {}
    for name, value in args.items():
        is_struct = hasattr(value, "_asdict")
        flat |= flatten(value._asdict(), f"{prefix}{name}.") if is_struct else {prefix + name: value}
    return flat


def _triton_type(arg: Any) -> object:
    if hasattr(arg, "_asdict"):
        return type(arg)(*map(_triton_type, arg))
    return arg.type if isinstance(arg, Param) else "constexpr"


@dataclass(frozen=True)
class ParamSymbols:
    """The PTX symbols of a kernel's tensor maps. Gluon has no way to take a parameter's address.

    A kernel with an argument called `SYMBOLS` is given one of these.
    """

    kernel: str
    indices: tuple[tuple[str, int], ...]

    def symbol(self, name: str) -> str:
        return f"{self.kernel}_param_{dict(self.indices)[name]}"

    def __repr__(self) -> str:
        return self.kernel


# --- Compiling


@functools.cache
def _source_digest() -> str:
    """Returns a hash of every source file that a kernel can import."""
    package = Path(__file__).parents[1]
    files = sorted(
        file for name in ("core", "reference", "kernels") for file in (package / name).rglob("*.py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _TritonSource(ASTSource):
    def hash(self) -> str:
        """Returns the key for Triton's cache.

        Triton's own key depends on which kernels the process compiled earlier, so processes miss each
        other's work. It also identifies a constexpr by `str` alone, and not by what its methods compute.
        """
        key = _source_digest(), self.name, self.signature, self.attrs, self.constants
        return hashlib.sha256(repr(key).encode()).hexdigest()


class _GluonSource(_TritonSource, GluonASTSource):
    pass


@dataclass(frozen=True)
class KernelSpec:
    """A kernel with everything that is fixed when it compiles."""

    kernel: Any
    # Every argument by name: a `Param`, a named tuple of them, or else the value of a constexpr.
    args: Mapping[str, Any]
    capability: int
    num_warps: int
    # Programmatic dependent launch: the kernel may start early, and waits for its inputs itself.
    pdl: bool
    max_registers: int | None = None
    # For a kernel that lays out shared memory itself, the bytes at the start that are left to Triton.
    triton_shared_memory: int | None = None
    # The depth to which Triton pipelines a loop's loads.
    num_stages: int = 3

    def __post_init__(self) -> None:
        names = [name for name in self.kernel.arg_names if name != "SYMBOLS"]
        missing, unknown = sorted(names - self.args.keys()), sorted(self.args.keys() - names)
        if missing or unknown:
            raise TypeError(f"{self.kernel.__name__} has missing arguments {missing} and unknown {unknown}")
        object.__setattr__(self, "args", {name: self.args[name] for name in names})

    def __hash__(self) -> int:
        return hash((self.kernel.fn, *self.args.values()))

    @property
    def params(self) -> dict[str, Param]:
        """The arguments that are given at launch, in the kernel's order."""
        return {name: arg for name, arg in flatten(self.args).items() if isinstance(arg, Param)}

    @property
    def symbols(self) -> ParamSymbols:
        indices, index = [], 0
        for name, param in self.params.items():
            indices += [(name, index)] * param.is_tensor_map
            index += 1 + len(param.tail_sizes)
        return ParamSymbols(self.kernel.__name__, tuple(indices))

    def compile(self) -> Any:
        given = {**self.args, "SYMBOLS": self.symbols}
        args = {name: given[name] for name in self.kernel.arg_names}
        types = {name: _triton_type(arg) for name, arg in args.items()}
        constants = {name: arg for name, arg in args.items() if types[name] == "constexpr"}
        attributes = {(at,): arg.attributes for at, arg in enumerate(args.values()) if isinstance(arg, Param)}
        source = _GluonSource if self.kernel.is_gluon() else _TritonSource
        compiled = triton.compile(
            source(self.kernel, types, constants, attributes),
            target=GPUTarget("cuda", self.capability, 32),
            options={
                "num_warps": self.num_warps,
                "num_stages": self.num_stages,
                "maxnreg": self.max_registers,
                "enable_fp_fusion": True,
            },
        )
        self._check_abi(compiled)
        return compiled

    def _check_abi(self, compiled: Any) -> None:
        """Raises if Triton laid out parameters or memory unexpectedly, since a launch would then fault."""
        if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
            raise RuntimeError(f"Triton wants scratch memory for {compiled.name}")
        if compiled.metadata.shared > (self.triton_shared_memory or compiled.metadata.shared):
            raise RuntimeError(
                f"Triton wants {compiled.metadata.shared} bytes of shared memory for {compiled.name}, "
                f"which leaves it only {self.triton_shared_memory}"
            )
        if "ptx" in compiled.asm:
            declared = re.findall(
                r"^\s*\.param .*?\.[buf](\d+) .*?(?:\[(\d+)\])?,?$", compiled.asm["ptx"], re.M
            )
            found = [int(bits) // 8 * int(count or 1) for bits, count in declared]
            sizes = [size for param in self.params.values() for size in (param.size, *param.tail_sizes)]
            if found != (expected := [*sizes, *SCRATCH_SIZES]):
                raise RuntimeError(f"{compiled.name} takes parameters of {found} bytes, not {expected}")


# --- Launching


@functools.cache
def load(spec: KernelSpec, device_index: int) -> tuple[cuda.CUfunction, int, int]:
    """Compiles and loads a kernel. Returns the function, its warps and Triton's own shared memory."""
    compiled = spec.compile()
    module = call(cuda.cuModuleLoadData, compiled.asm["cubin"])
    function = call(cuda.cuModuleGetFunction, module, compiled.name.encode())
    attributes = cuda.CUfunction_attribute
    static = call(cuda.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    limit = DeviceInfo.of(torch.device("cuda", device_index)).shared_memory - static
    call(cuda.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit)
    call(cuda.cuFuncSetCacheConfig, function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED)
    return function, compiled.metadata.num_warps, compiled.metadata.shared


def _pdl_attribute() -> cuda.CUlaunchAttribute:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _cooperative_attribute() -> cuda.CUlaunchAttribute:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    attribute.value.cooperative = 1
    return attribute


def _cluster_attribute(size: int) -> cuda.CUlaunchAttribute:
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = size, 1, 1
    return attribute


def _aligned_buffer(size: int) -> ctypes.Array[ctypes.c_char]:
    spacious = ctypes.create_string_buffer(size + TENSOR_MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(spacious, -ctypes.addressof(spacious) % TENSOR_MAP_BYTES)


class ArgBuffer:
    """The memory from which the driver reads a launch's arguments, and its table of pointers into it.

    The arguments that change from call to call come first, so that one `pack_into` writes them all. Tensor
    maps lead, for alignment. Then come the fixed arguments, and zeros for those that the kernel never reads.
    """

    def __init__(self, params: Mapping[str, Param], fixed: Mapping[str, Any]) -> None:
        fixed = flatten(fixed)
        if unknown := sorted(fixed.keys() - params.keys()):
            raise TypeError(f"the kernel takes no arguments {unknown} at launch")
        changing = sorted(params.keys() - fixed.keys(), key=lambda name: (-params[name].size, name))
        layout, offsets = "<", {}
        for name in (*changing, *fixed):
            offsets[name] = struct.calcsize(layout)
            layout += params[name].struct_format
        zeros = struct.calcsize(layout)
        self._memory = _aligned_buffer(zeros + 8)
        head = struct.Struct("<" + "".join(params[name].struct_format for name in changing))
        tail = struct.Struct("<" + "".join(params[name].struct_format for name in fixed))
        tail.pack_into(self._memory, head.size, *fixed.values())

        table = [
            at for name, param in params.items() for at in (offsets[name], *[zeros] * len(param.tail_sizes))
        ]
        table += [zeros] * len(SCRATCH_SIZES)
        self.table = (ctypes.c_void_p * len(table))(*(ctypes.addressof(self._memory) + at for at in table))
        # `fill(*pick(args))` writes a call's arguments. Every kernel has at least two that change.
        self.pick = operator.itemgetter(*changing)
        self.fill = functools.partial(head.pack_into, self._memory, 0)


class Launch:
    """A loaded kernel, with the arguments that are the same in every call.

    Args:
        fixed: those arguments, by name.
        shared_memory: the least that each CTA requests.
        cooperative: whether all CTAs must be resident at once. If they cannot, a call raises `GridTooLarge`.
        splits: the grid's second axis. A call gives the first.
    """

    def __init__(
        self,
        spec: KernelSpec,
        device_index: int,
        fixed: Mapping[str, Any],
        shared_memory: int = 0,
        cluster_size: int = 1,
        cooperative: bool = False,
        splits: int = 1,
    ) -> None:
        self._function, num_warps, triton_shared_memory = load(spec, device_index)
        self._config = config = cuda.CUlaunchConfig()
        config.gridDimY, config.gridDimZ = splits, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * num_warps, 1, 1
        config.sharedMemBytes = max(shared_memory, triton_shared_memory)
        attributes = [_pdl_attribute()] * spec.pdl + [_cooperative_attribute()] * cooperative
        if attributes := attributes + [_cluster_attribute(cluster_size)] * (cluster_size > 1):
            config.attrs, config.numAttrs = attributes, len(attributes)
        # Each kind of split-K runs different code in one binary. A string caches its hash.
        self._variant = f"{id(self._function)}, {splits > 1}, {cluster_size > 1}, {cooperative}"
        self.names = frozenset(spec.params)
        self._buffer = buffer = ArgBuffer(spec.params, fixed)
        self._pick, self._fill, self._table = buffer.pick, buffer.fill, ctypes.addressof(buffer.table)
        # The driver copies the buffer with the GIL released.
        self._lock = threading.Lock()

    def __call__(self, stream: int, ctas: int, args: Mapping[str, Any]) -> None:
        """Launches with the other arguments, by name: addresses, numbers and `make_tma_desc`'s results.

        Names that this variant of the kernel does not take are ignored.
        """
        record.launched.add(self._variant)
        with self._lock:
            self._fill(*self._pick(args))
            self._config.hStream, self._config.gridDimX = stream, ctas
            call(cuda.cuLaunchKernelEx, self._config, self._function, self._table, 0)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def allocate(size: int, stream: int) -> int:
    """Allocates from torch's caching allocator, in a fraction of the host time that a tensor takes."""
    return int(torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream))


def free(address: int) -> None:
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


# --- TMA descriptors


class TmaMatrix(NamedTuple):
    """A row-major matrix, or a contiguous stack of them, as TMA sees it."""

    element_bytes: int
    # Of the whole, and of the box that one copy moves.
    shape: tuple[int, ...]
    box: tuple[int, ...]
    # Whether boxes are swizzled in shared memory. A box is then 64 or 128 bytes wide, as its swizzle is.
    is_swizzled: bool


@functools.cache
def _tensor_map_encoder() -> Callable[..., int]:
    """Returns `cuTensorMapEncodeTiled`. The wrapper in cuda-bindings does not align the map, as it must."""
    address = call(cuda.cuGetProcAddress, b"cuTensorMapEncodeTiled", 12000, 0)
    pointer, number = ctypes.c_void_p, ctypes.c_int
    return ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(address)


@functools.lru_cache(maxsize=16384)
def make_tma_desc(address: int, matrix: TmaMatrix, stride: int | None = None) -> bytes:
    """Returns the tensor map for a matrix at this address.

    Caching works because a map depends on nothing else, and torch's allocator reuses a few addresses.
    """
    bind_context()
    element_bytes, shape, box, swizzled = matrix
    rank, stride = len(shape), stride or shape[-1]
    swizzle = (
        f"CU_TENSOR_MAP_SWIZZLE_{box[-1] * element_bytes}B" if swizzled else "CU_TENSOR_MAP_SWIZZLE_NONE"
    )
    dtype = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")
    tensor_map = _aligned_buffer(TENSOR_MAP_BYTES)
    status = _tensor_map_encoder()(
        tensor_map,
        int(dtype),
        rank,
        address,
        struct.pack(f"{rank}Q", *reversed(shape)),
        struct.pack("2Q", stride * element_bytes, shape[-2] * stride * element_bytes),
        struct.pack(f"{rank}I", *reversed(box)),
        struct.pack("3I", 1, 1, 1),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cuda.CUtensorMapSwizzle, swizzle)),
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status:
        raise RuntimeError(
            f"TMA cannot read a {' x '.join(map(str, shape))} matrix with row stride {stride}: "
            f"{cuda.CUresult(status).name}"
        )
    return tensor_map.raw
