"""Compiles a Gluon or Triton kernel for a stated signature, with or without a GPU.

So the tests can read exactly the machine code that a launch would run.
"""

from __future__ import annotations

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}
# Triton ends every kernel's parameters with two pointers to scratch memory, which these never use.
SCRATCH_SIZES = (8, 8)
TENSOR_MAP_BYTES = 128
# A descriptor's tensor map is followed by its shape and strides, which these never ask for.
DESCRIPTOR_TAIL_SIZES = (4, 4, 8, 8)


@dataclass(frozen=True)
class Value:
    """An argument that is given at launch."""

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
    def attributes(self) -> list[list[object]]:
        if self == TENSOR_MAP:
            return [["tt.nv_tma_desc", 1]]
        return [["tt.divisibility", 16]] if self.multiple_of_16 else []


# It is passed by value, among the kernel's parameters.
TENSOR_MAP = Value("*i8", is_tensor_map=True)


def pointer(dtype: torch.dtype | None, aligned: bool = False) -> Value | None:
    return None if dtype is None else Value(_POINTERS[dtype], aligned)


def descriptor(dtype: torch.dtype, block: tuple[int, int]) -> Value:
    """Triton's own tensor descriptor of a matrix."""
    return Value(f"tensordesc<{_POINTERS[dtype][1:]}{list(block)}>", is_tensor_map=True)


# A value, None for one that is left out, or a named tuple of values.
Argument = Value | tuple[Any, ...] | None


def flatten(arguments: tuple[Any, ...]) -> list[Any]:
    """Arguments in the order of the kernel's parameters."""
    return [value for each in arguments for value in (flatten(each) if isinstance(each, tuple) else [each])]


def _type(argument: Argument) -> object:
    if isinstance(argument, tuple):
        named_tuple: Any = type(argument)
        return named_tuple(*map(_type, argument))
    return "constexpr" if argument is None else argument.type


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    folders = (package / name for name in ("core", "kernels", "reference"))
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class _TritonSource(ASTSource):
    def hash(self) -> str:
        """The key in Triton's cache.

        Its own depends on which kernels the process compiled earlier, so processes miss each other's
        work. It also knows a constant by `str` alone, and not by what its methods work out.
        """
        facts = _source_digest(), self.name, self.signature, self.attrs, self.constants
        return hashlib.sha256(repr(facts).encode()).hexdigest()


class _GluonSource(_TritonSource, GluonASTSource):
    pass


@dataclass(frozen=True)
class Binary:
    kernel: Any
    # The kernel's arguments: first those given at launch, then its constants.
    arguments: tuple[Argument, ...]
    constants: tuple[object, ...]
    capability: int
    warps: int
    # Programmatic dependent launch: the kernel may start early, and waits for its inputs itself.
    overlap: bool
    registers: int | None = None
    # For a kernel that lays out shared memory itself, how much at the start is left to Triton.
    shared_memory_limit: int | None = None
    # How deep Triton pipelines a loop's loads.
    stages: int = 3

    @property
    def values(self) -> list[Value | None]:
        return flatten(self.arguments)

    def compile(self) -> Any:
        names, blanks = self.kernel.arg_names, (None,) * len(self.constants)
        types = dict(zip(names, map(_type, self.arguments + blanks), strict=True))
        given = zip(names, self.arguments + self.constants, strict=True)
        constants = {name: argument for name, argument in given if types[name] == "constexpr"}
        attributes = {
            (index,): value.attributes
            for index, value in enumerate(self.arguments)
            if isinstance(value, Value)
        }
        source = _GluonSource if self.kernel.is_gluon() else _TritonSource
        compiled = triton.compile(
            source(self.kernel, types, constants, attributes),
            target=GPUTarget("cuda", self.capability, 32),
            options={
                "num_warps": self.warps,
                "num_stages": self.stages,
                "maxnreg": self.registers,
                "enable_fp_fusion": True,
            },
        )
        self._check_parameters(compiled)
        return compiled

    def _check_parameters(self, compiled: Any) -> None:
        """Should a new Triton lay them out differently, a launch would fault beyond recovery."""
        if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
            raise RuntimeError(f"Triton wants scratch memory for {compiled.name}")
        if compiled.metadata.shared > (self.shared_memory_limit or compiled.metadata.shared):
            raise RuntimeError(
                f"Triton wants {compiled.metadata.shared} bytes of shared memory for {compiled.name}, "
                f"which leaves it {self.shared_memory_limit}"
            )
        if "ptx" in compiled.asm:
            declared = re.findall(
                r"^\s*\.param .*?\.[buf](\d+) .*?(?:\[(\d+)\])?,?$", compiled.asm["ptx"], re.M
            )
            found = [int(bits) // 8 * int(count or 1) for bits, count in declared]
            given = [size for value in self.values if value for size in (value.size, *value.tail_sizes)]
            expected = [*given, *SCRATCH_SIZES]
            if found != expected:
                raise RuntimeError(f"{compiled.name} takes parameters of {found} bytes, not {expected}")
