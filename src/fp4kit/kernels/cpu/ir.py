"""LLVM scalars and vectors with Python operators, for the vector code that Numba cannot express.

A function marked `@emitted` runs once, while a kernel compiles, and emits instructions. So its Python loops
are unrolled, and its lists become registers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

U8, U16, U32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, VOID, POINTER = ir.HalfType(), ir.FloatType(), ir.VoidType(), U8.as_pointer()
vector = ir.VectorType


def _size(type: Any) -> int:
    if isinstance(type, vector):
        return type.count * _size(type.element)
    return 4 if type == F32 else 2 if type == F16 else type.width // 8


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        instruction = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return self.wrap(instruction(self.raw, self.like(other).raw))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """An LLVM scalar or vector. An address is an I64 that counts bytes."""

    builder: Any
    raw: Any

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub"), _operator("mul", "fmul")
    __and__, __or__, __lshift__, __rshift__ = map(_operator, ("and_", "or_", "shl", "lshr"))
    __floordiv__ = _operator("udiv")

    def __len__(self) -> int:
        return self.raw.type.count

    @property
    def element(self) -> Any:
        return getattr(self.raw.type, "element", self.raw.type)

    @property
    def nbytes(self) -> int:
        return _size(self.raw.type)

    def wrap(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def constant(self, type: Any, value: Any) -> Value:
        return self.wrap(ir.Constant(type, value))

    def like(self, other: Any) -> Value:
        """Returns a number, or a list with one per lane, as a constant of this value's type."""
        return other if isinstance(other, Value) else self.constant(self.raw.type, other)

    def call(self, name: str, result: Any, *arguments: Any) -> Value:
        """Calls an LLVM intrinsic, on values or raw constants."""
        raws = [getattr(each, "raw", each) for each in arguments]
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.wrap(self.builder.call(function, raws))

    def call_address(self, argument: Value) -> None:
        """Calls the compiled kernel at this address."""
        function = self.builder.inttoptr(self.raw, ir.FunctionType(VOID, [I64]).as_pointer())
        self.builder.call(function, [argument.raw])

    # Arithmetic

    def minimum(self, limit: Value) -> Value:
        return self.call("llvm.smin.i64", I64, self, limit)

    def fma(self, left: Value, right: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{len(self)}f32", self.raw.type, left, right, self)

    def widened(self, type: Any = I64) -> Value:
        return self.wrap(self.builder.zext(self.raw, type))

    def sign_extended(self, element: Any) -> Value:
        return self.wrap(self.builder.sext(self.raw, vector(element, len(self))))

    def half_to_float(self) -> Value:
        return self.wrap(self.builder.fpext(self.view(F16).raw, vector(F32, len(self))))

    # Lanes

    def view(self, element: Any) -> Value:
        """Reinterprets the bits as a vector of another element type."""
        type = vector(element, self.nbytes // _size(element))
        return self.wrap(self.builder.bitcast(self.raw, type))

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Picks lanes by index. The lanes of `other` are numbered after this value's."""
        mask = ir.Constant(vector(U32, len(lanes)), list(lanes))
        return self.wrap(self.builder.shuffle_vector(self.raw, (self if other is None else other).raw, mask))

    def repeat(self, times: int) -> Value:
        return self.shuffle([*range(len(self))] * times)

    # Memory

    def pointer(self, type: Any = U8, offset: Any = 0) -> Any:
        start = self.builder.inttoptr(self.raw, POINTER)
        return self.builder.bitcast(self.builder.gep(start, [self.like(offset).raw]), type.as_pointer())

    def load(self, type: Any, offset: Any = 0) -> Value:
        return self.wrap(self.builder.load(self.pointer(type, offset), align=1))

    def store(self, value: Value, offset: Any = 0) -> None:
        self.builder.store(value.raw, self.pointer(value.raw.type, offset), align=1)

    def atomic_add(self, number: int) -> Value:
        """Adds to the 64-bit integer at this address, and returns its old value."""
        return self.wrap(self.builder.atomic_rmw("add", self.pointer(I64), I64(number), "acq_rel"))

    def load_acquire(self) -> Value:
        return self.wrap(self.builder.load_atomic(self.pointer(I64), "acquire", 8))

    def prefetch(self, offset: Any = 0) -> None:
        """Prefetches into L2. A prefetch cannot fault, so the address may be out of bounds."""
        self.call("llvm.prefetch.p0", VOID, self.pointer(U8, offset), U32(0), U32(2), U32(1))

    def embed(self, name: str, data: bytes) -> Value:
        """Embeds constant data in the kernel's module, and returns its address."""
        module = self.builder.module
        if name not in module.globals:
            content = cgutils.make_bytearray(data)
            cgutils.global_constant(module, name, content).align = 64
        return self.wrap(self.builder.ptrtoint(module.globals[name], I64))


class Variable:
    """A value that a loop updates. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once_value(initial.builder, initial.raw)

    @property
    def value(self) -> Value:
        return self._initial.wrap(self._initial.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        new.builder.store(new.raw, self._slot)


def concat(parts: Sequence[Value]) -> Value:
    """Concatenates vectors. Their number must be a power of two."""
    if not (half := len(parts) // 2):
        return parts[0]
    first, second = concat(parts[:half]), concat(parts[half:])
    return first.shuffle(range(2 * len(first)), second)


def reduce_lanes(vectors: Sequence[Value]) -> Value:
    """Returns one lane with the sum of each vector. The vector and lane counts are powers of two."""
    whole = concat(vectors)
    while (size := len(whole)) > len(vectors):
        whole = whole.shuffle(range(0, size, 2)) + whole.shuffle(range(1, size, 2))
    return whole


@contextlib.contextmanager
def loop(start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
    with cgutils.for_range_slice(start.builder, start.raw, stop.raw, I64(step)) as (index, _):
        yield start.wrap(index)


@contextlib.contextmanager
def when_equal(value: Value, number: int) -> Iterator[None]:
    with value.builder.if_then(value.builder.icmp_signed("==", value.raw, I64(number))):
        yield


def emitted(function: Callable[..., Value | None], *constants: Any) -> Any:
    """Makes `function(*constants, ...)` callable from Numba, on integers and named tuples of them."""

    def unpacked(context: Any, builder: Any, type: Any, raw: Any) -> Any:
        if isinstance(type, types.BaseNamedTuple):
            fields = (Value(builder, field) for field in cgutils.unpack_tuple(builder, raw))
            return SimpleNamespace(**dict(zip(type.fields, fields, strict=True)))
        return Value(builder, context.cast(builder, raw, type, types.int64))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        typed = zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        result = function(*constants, *(unpacked(context, builder, *each) for each in typed))
        return I64(0) if result is None else result.raw

    def define(_: Any, *arguments: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(arguments)), emit

    functools.update_wrapper(define, function, ("__name__", "__doc__"))
    del define.__wrapped__  # type: ignore[attr-defined]
    return intrinsic(define)


# --- Instructions that LLVM does not select by itself. Tests replace them with plain code.


def permute(instruction: str, table: Value, indices: Value) -> Value:
    """Looks up each lane's index in a table, with the named shuffle instruction."""
    return table.call(f"llvm.{instruction}", table.raw.type, table, indices)


def dpbf16ps(total: Value, left: Value, right: Value) -> Value:
    """Adds to each fp32 lane the dot product of the two bf16 pairs in that lane."""
    return total.call(
        "llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total, left.view(U32), right.view(U32)
    )


class AmxTiles:
    """AMX's eight tile registers, each of 16 rows of 64 bytes."""

    CONFIGURATION_BYTES = 64
    _CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])

    def __init__(self, anchor: Value) -> None:
        self._call = anchor.call

    def configure(self, saved: Value) -> None:
        """Saves the thread's tile config, which other libraries expect back, and loads ours."""
        self._call("llvm.x86.sttilecfg", VOID, saved.pointer())
        self.restore(saved.embed("tile configuration", self._CONFIGURATION))

    def restore(self, saved: Value) -> None:
        self._call("llvm.x86.ldtilecfg", VOID, saved.pointer())

    def load(self, tile: int, address: Value, stride: Value | int) -> None:
        self._call("llvm.x86.tileloadd64", VOID, U8(tile), address.pointer(), address.like(stride))

    def store(self, tile: int, address: Value, stride: Value | int) -> None:
        self._call("llvm.x86.tilestored64", VOID, U8(tile), address.pointer(), address.like(stride))

    def add_product(self, total: int, left: int, right: int) -> None:
        """Accumulates `left` (bf16 [row, pair, 2]) times `right` ([pair, column, 2]) into `total`."""
        self._call("llvm.x86.tdpbf16ps", VOID, U8(total), U8(left), U8(right))
