"""What both kernels know of their operands, besides where the elements lie."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental.gluon import language as gl


class Activations(NamedTuple):
    rows: gl.tensor
    row_scales: gl.tensor


class Weight(NamedTuple):
    row_exponents: gl.tensor
    global_scale: gl.tensor
    global_scale_stride: gl.tensor
    rows: gl.tensor
