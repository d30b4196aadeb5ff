"""`quantize`."""

from __future__ import annotations

from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.formats import Format, format_named
from fp4kit.ops.registry import resolved
from fp4kit.tensor import FP4Tensor
from fp4kit.wrapper import PackedTensor


def quantize(
    x: Tensor,
    format: str = "nvfp4",
    *,
    scale_rule: str = "search",
    global_scale: float | Tensor | None = None,
    rotation: int | None = None,
) -> FP4Tensor:
    """Quantises x [..., N, K] in blocks along K, ready for the fastest kernels on its device.

    Args:
        x: bf16, fp16 or fp32, with any strides. K must be a multiple of the block size.
        format: "nvfp4" (blocks of 16) or "mxfp4" (blocks of 32).
        scale_rule: "search" takes each block's scale of least squared error. MXFP4 also has
            "floor", "even", "ceil" and "rceil"; NVFP4 has "absmax" and "four_over_six".
        global_scale: NVFP4's positive multiplier, which broadcasts to [..., N, 1]. By default each
            matrix gets its own, from its largest finite magnitude.
        rotation: 16, 32, 64 or 128 stores x under a block Hadamard rotation of that size, which
            spreads outliers. `linear` rotates its input to match, and `dequantize` undoes it.
    """
    return FP4Tensor(dispatch.quantize(*checked(x, format, scale_rule, global_scale, rotation)), x.dtype)


def checked(
    x: Tensor, format: str, scale_rule: str, global_scale: float | Tensor | None, rotation: int | None
) -> tuple[Tensor, Format, str, Tensor | None, int | None]:
    """The arguments as `dispatch.quantize` takes them."""
    checks.dense_tensor(x, "x")
    if isinstance(x, PackedTensor):
        raise TypeError(f"x is already {x._format}; call .dequantize() first to quantise it again")
    checks.float_dtype(x.dtype, "x's dtype")
    spec = format_named(format)
    checks.scale_rule(scale_rule, spec)
    checks.quantisable_shape(tuple(x.shape), spec)
    multiplier = checks.global_scale(global_scale, spec, tuple(x.shape), x.device)
    return resolved(x.detach()), spec, scale_rule, multiplier, checks.rotation(rotation, x.shape[-1])
