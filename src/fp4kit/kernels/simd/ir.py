"""LLVM's scalars and vectors under Python's operators, for what Numba cannot say.

A function marked `@emitted` runs once, while a kernel compiles, and leaves instructions behind. So its
Python loops are unrolled, and its lists are registers.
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
F32, VOID, POINTER = ir.FloatType(), ir.VoidType(), U8.as_pointer()
vector = ir.VectorType


def _size(type: Any) -> int:
    if isinstance(type, vector):
        return type.count * _size(type.element)
    return 4 if type == F32 else type.width // 8


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        instruction = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return self.wrap(instruction(self.raw, self.like(other).raw))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """An address is an I64, and counts bytes."""

    builder: Any
    raw: Any

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub"), _operator("mul")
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
        """A number, or a list with one for each lane, in this value's type."""
        return other if isinstance(other, Value) else self.constant(self.raw.type, other)

    def call(self, name: str, result: Any, *arguments: Any) -> Value:
        """One of LLVM's intrinsics, on values or raw constants."""
        raws = [getattr(each, "raw", each) for each in arguments]
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.wrap(self.builder.call(function, raws))

    # Arithmetic

    def at_most(self, limit: Value) -> Value:
        return self.call("llvm.smin.i64", I64, self, limit)

    def plus_product(self, left: Value, right: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{len(self)}f32", self.raw.type, left, right, self)

    def widened(self) -> Value:
        return self.wrap(self.builder.zext(self.raw, I64))

    # Lanes

    def view(self, element: Any) -> Value:
        """The same bits, as a vector of another element."""
        type = vector(element, self.nbytes // _size(element))
        return self.wrap(self.builder.bitcast(self.raw, type))

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The lanes of `other` are numbered after this one's."""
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

    def prefetch(self, offset: Any = 0) -> None:
        """Into L2. It cannot fault, so the address may lie past the end."""
        self.call("llvm.prefetch.p0", VOID, self.pointer(U8, offset), U32(0), U32(2), U32(1))

    def embed(self, name: str, data: bytes) -> Value:
        """The address of a copy of the data in the kernel's own code."""
        module = self.builder.module
        if name not in module.globals:
            content = cgutils.make_bytearray(data)
            cgutils.global_constant(module, name, content).align = 64
        return self.wrap(self.builder.ptrtoint(module.globals[name], I64))


class Variable:
    """A register that a loop changes."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = cgutils.alloca_once_value(initial.builder, initial.raw)

    @property
    def value(self) -> Value:
        return self._initial.wrap(self._initial.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        new.builder.store(new.raw, self._slot)


def joined(parts: Sequence[Value]) -> Value:
    """Vectors, end to end. Their number is a power of two."""
    if not (half := len(parts) // 2):
        return parts[0]
    first, second = joined(parts[:half]), joined(parts[half:])
    return first.shuffle(range(2 * len(first)), second)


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
