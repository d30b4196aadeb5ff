"""Jobs, the argument records of the CPU kernels, and the atomic counters through which threads share work."""

from __future__ import annotations

from array import array
from typing import Any, NamedTuple

from numba import njit, types
from numba.extending import intrinsic
from torch import Tensor

from fp4kit.kernels.cpu import ir
from fp4kit.kernels.cpu.ir import Value

# Inlined by LLVM. Numba's cache links by name, which specialised copies share, so nothing may be left to
# link.
INLINED: Any = dict(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline_llvm: Any = njit(**INLINED)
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
    out_stride: int = 0
    global_scale_expert_stride: int = 0
    global_scale_row_stride: int = 0
    # An expanded tile's columns.
    first_step: int = 0
    end_step: int = 0
    # The kernel fills this in.
    counters: int = 0


# Each starts at zero. They count threads started, pieces of x claimed and packed, pieces of the output
# claimed, and subnormal operands found.
COUNTERS = ARRIVED, PACKING, PACKED, CLAIMED, SUBNORMALS = range(5)
COUNTERS_BYTES = 8 * len(COUNTERS)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def words_of(job: tuple[int, ...]) -> array[int]:
    """Returns a job as a kernel reads it: after its counters."""
    return array("q", [0] * len(COUNTERS) + list(job))


def job_reader(kind: Any) -> Any:
    """Returns a function that loads the job after the counters at an address. `kind` is its named tuple."""
    job_type = types.NamedUniTuple(types.int64, len(kind._fields), kind)

    @intrinsic
    def read_job(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            job = Value(builder, arguments[0]).load(context.get_value_type(job_type), COUNTERS_BYTES)
            return builder.insert_value(job.raw, arguments[0], kind._fields.index("counters"))

        return job_type(types.int64), emit

    return read_job


@ir.emitted
def fetch_add(job: Any, counter: Value) -> Value:
    """Adds one to a counter, and returns its old value."""
    return (job.counters + counter * 8).atomic_add(1)


@ir.emitted
def load_acquire(job: Any, counter: Value) -> Value:
    return (job.counters + counter * 8).load_acquire()


@intrinsic
def as_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Casts an address to an indexable pointer to a NumPy type."""
    pointer = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), emit
