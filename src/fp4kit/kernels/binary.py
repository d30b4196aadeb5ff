"""Compiles a Gluon kernel for a stated signature, with or without a GPU.

So the tests can read exactly the machine code that a launch would run.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.experimental.gluon._runtime import GluonASTSource

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}
# Triton ends every kernel's parameters with two pointers to scratch memory, which these never use.
SCRATCH_SIZES = (8, 8)
TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class Value:
    """An argument that is given at launch."""

    type: str
    multiple_of_16: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        """The bytes of each parameter that it becomes."""
        if self.type.startswith("tensordesc"):
            # A tensor map, then the matrix's two sizes and two strides.
            return TENSOR_MAP_BYTES, 4, 4, 8, 8
        return (4,) if self.type == "i32" else (8,)


def pointer(dtype: torch.dtype | None, aligned: bool = False) -> Value | None:
    return None if dtype is None else Value(_POINTERS[dtype], aligned)


@dataclass(frozen=True)
class Binary:
    kernel: Any
    # The kernel's arguments: first its values, with None for one that is left out, then its constants.
    values: tuple[Value | None, ...]
    constants: tuple[object, ...]
    capability: int
    warps: int
    # Programmatic dependent launch: the kernel may start early, and waits for its inputs itself.
    overlap: bool
    registers: int | None = None

    def compile(self) -> Any:
        arguments = dict(zip(self.kernel.arg_names, self.values + self.constants, strict=True))
        types = {name: arg.type if isinstance(arg, Value) else "constexpr" for name, arg in arguments.items()}
        constants = {name: arg for name, arg in arguments.items() if not isinstance(arg, Value)}
        attributes = {
            (index,): [["tt.divisibility", 16]]
            for index, value in enumerate(self.values)
            if value and value.multiple_of_16
        }
        compiled = triton.compile(
            GluonASTSource(self.kernel, types, constants, attributes),
            target=GPUTarget("cuda", self.capability, 32),
            options={"num_warps": self.warps, "maxnreg": self.registers, "enable_fp_fusion": True},
        )
        self._check_parameters(compiled)
        return compiled

    def _check_parameters(self, compiled: Any) -> None:
        """Should a new Triton lay them out differently, a launch would fault beyond recovery."""
        if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
            raise RuntimeError(f"Triton wants scratch memory for {compiled.name}")
        if "ptx" in compiled.asm:
            declared = re.findall(
                r"^\s*\.param .*?\.[bu](\d+) .*?(?:\[(\d+)\])?,?$", compiled.asm["ptx"], re.M
            )
            found = [int(bits) // 8 * int(count or 1) for bits, count in declared]
            expected = [*(size for value in self.values if value for size in value.sizes), *SCRATCH_SIZES]
            if found != expected:
                raise RuntimeError(f"{compiled.name} takes parameters of {found} bytes, not {expected}")
