"""`Job`, the argument record of a CPU kernel, and the atomic counters through which threads share work."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import njit, types
from numba.extending import intrinsic

from fp4kit.kernels.cpu import ir
from fp4kit.kernels.cpu.ir import I64, Value

# Inlined by LLVM. Numba's cache links by name, which specialised copies share, so nothing may be left to
# link.
inline_llvm: Any = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Inlined by Numba, for large functions with one caller. LLVM would compile those again at each level.
inline_ir: Any = njit(inline="always")


class Job(NamedTuple):
    """A GEMM's arguments, as 64-bit integers. Strides count elements."""

    # The addresses come first, since only they change from call to call. An absent tensor's is 0.
    codes: int = 0
    scales: int = 0
    global_scales: int = 0
    x: int = 0
    x_scales: int = 0
    bias: int = 0
    offsets: int = 0
    out: int = 0
    packed_x: int = 0
    # Scratch memory that the threads divide, and the bytes for each thread.
    scratch: int = 0
    scratch_bytes: int = 0
    experts: int = 0
    m: int = 0
    n: int = 0
    k: int = 0
    # The rows of x and of the weight in one piece of work.
    block_m: int = 0
    block_n: int = 0
    # The bytes in a row of packed x, or of an expanded tile.
    pitch: int = 0
    x_dtype: int = 0
    bias_dtype: int = 0
    out_dtype: int = 0
    x_row_stride: int = 0
    x_column_stride: int = 0
    x_scale_stride: int = 0
    global_scale_expert_stride: int = 0
    global_scale_row_stride: int = 0
    # An expanded tile's columns.
    first_step: int = 0
    end_step: int = 0
    # The kernel fills this in.
    counters: int = 0


# Each starts at zero. They count threads started, pieces of x claimed and packed, output blocks claimed, and
# subnormal operands found.
COUNTERS = ARRIVED, PACKING, PACKED, MULTIPLYING, SUBNORMALS = range(5)
COUNTERS_BYTES = 8 * len(COUNTERS)
_JOB = types.NamedUniTuple(types.int64, len(Job._fields), Job)


@intrinsic
def read_job(_: Any, address: Any) -> Any:
    """Loads the job that follows the counters at `address`."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        job = Value(builder, arguments[0]).load(context.get_value_type(_JOB), COUNTERS_BYTES)
        return builder.insert_value(job.raw, arguments[0], Job._fields.index("counters"))

    return _JOB(types.int64), emit


@ir.emitted
def fetch_add(job: Any, counter: Value) -> Value:
    """Adds one to a counter with release ordering, and returns its old value."""
    pointer = job.counters.pointer(I64, counter * 8)
    return counter.wrap(counter.builder.atomic_rmw("add", pointer, I64(1), "release"))


@ir.emitted
def load_acquire(job: Any, counter: Value) -> Value:
    return counter.wrap(counter.builder.load_atomic(job.counters.pointer(I64, counter * 8), "acquire", 8))


@intrinsic
def as_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Casts an address to an indexable pointer to a NumPy type."""
    pointer = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), emit
