"""Compiles a Gluon kernel for a stated signature, and launches it with next to no host work.

Triton's own launch inspects every argument on every call, which takes longer than a small product.
Stating the signature also lets the tests compile, without a GPU, exactly what a launch would run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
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


@dataclass(frozen=True)
class Value:
    """An argument that is given at launch. Anything else in a signature is a compile-time constant."""

    type: str
    multiple_of_16: bool = False


def pointer(dtype: torch.dtype | None, aligned: bool = False) -> Value | None:
    return None if dtype is None else Value(_POINTERS[dtype], aligned)


@dataclass(frozen=True)
class Binary:
    kernel: Any
    signature: tuple[object, ...]
    capability: int
    warps: int
    # Programmatic dependent launch: the kernel may start early, and waits for its inputs itself.
    overlap: bool

    def compile(self) -> Any:
        arguments = dict(zip(self.kernel.arg_names, self.signature, strict=True))
        types = {name: arg.type if isinstance(arg, Value) else "constexpr" for name, arg in arguments.items()}
        constants = {name: arg for name, arg in arguments.items() if not isinstance(arg, Value)}
        attributes = {
            (index,): [["tt.divisibility", 16]]
            for index, arg in enumerate(self.signature)
            if isinstance(arg, Value) and arg.multiple_of_16
        }
        return triton.compile(
            GluonASTSource(self.kernel, types, constants, attributes),
            target=GPUTarget("cuda", self.capability, 32),
            options={"num_warps": self.warps, "launch_pdl": self.overlap, "enable_fp_fusion": True},
        )


@functools.cache
def load(binary: Binary, device_index: int) -> Callable[..., None]:
    """A function of the grid's two sizes and every argument, with pointers as integers.

    It launches on the current stream. The device must be the current one, now and at each launch.
    """
    compiled = binary.compile()
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    current_stream = torch._C._cuda_getCurrentRawStream

    def launch(blocks_x: int, blocks_y: int, *arguments: object, _module: object = compiled) -> None:
        run(
            blocks_x,
            blocks_y,
            1,
            current_stream(device_index),
            function,
            metadata,
            None,
            None,
            None,
            *arguments,
        )

    return launch
