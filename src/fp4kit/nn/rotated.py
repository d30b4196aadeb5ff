"""`RotatedLinear`: the layer for a checkpoint whose Hadamard transforms the kernels cannot fuse."""

from __future__ import annotations

from torch import Tensor

from fp4kit import reference
from fp4kit.nn.linear import Linear


class RotatedLinear(Linear):
    """Rotates its input, its output or both in torch, in blocks of any power of two."""

    input_rotation: int | None = None
    output_rotation: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(reference.rotate(input, self.input_rotation).to(input.dtype))
        return reference.rotate(output, self.output_rotation).to(output.dtype)

    def extra_repr(self) -> str:
        rotations = f"input_rotation={self.input_rotation}, output_rotation={self.output_rotation}"
        return f"{super().extra_repr()}, {rotations}"
