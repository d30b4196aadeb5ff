"""`quantize`, and `fake_quantize` with its straight-through gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.formats import FORMATS, WEIGHT_FORMATS, Format, format_named
from fp4kit.ops import library
from fp4kit.ops.library import materialize
from fp4kit.tensor import FP4Tensor, FP8Tensor, PackedTensor


def quantize(
    x: Tensor,
    format: str = "nvfp4",
    *,
    scale_rule: str = "search",
    global_scale: float | Tensor | None = None,
    rotation: int | None = None,
) -> Any:
    """Quantises x [..., N, K] in blocks along K, ready for the fastest kernels on its device.

    Args:
        x: bf16, fp16 or fp32, with any strides. K must be a multiple of the block size.
        format: "nvfp4" (blocks of 16) or "mxfp4" (blocks of 32), for an `FP4Tensor`. "fp8" gives an
            `FP8Tensor` with a scale for each row, and takes none of the other options.
        scale_rule: "search" gives each block the scale with the least squared error. MXFP4 also has
            "floor", "even", "ceil" and "rceil"; NVFP4 has "absmax" and "four_over_six".
        global_scale: NVFP4's positive multiplier, which broadcasts to [..., N, 1]. By default each
            matrix gets its own, from its finite amax.
        rotation: 16, 32, 64 or 128 stores x under a block Hadamard rotation of that size, which
            spreads outliers. `linear` rotates its input to match, and `dequantize` undoes it.
    """
    packed = dispatch.quantize(
        *check_arguments(x, format, scale_rule, global_scale, rotation, WEIGHT_FORMATS)
    )
    return (FP8Tensor if packed.format.is_fp8 else FP4Tensor)(packed, x.dtype)


def check_arguments(
    x: Tensor,
    format: str,
    scale_rule: str,
    global_scale: float | Tensor | None,
    rotation: int | None,
    known: dict[str, Format] = FORMATS,
) -> tuple[Tensor, Format, str, Tensor | None, int | None]:
    """Checks the arguments, and returns them as `dispatch.quantize` takes them."""
    checks.dense_tensor(x, "x")
    if isinstance(x, PackedTensor):
        raise TypeError(f"x is already {x._format}; call .dequantize() first to quantise it again")
    checks.float_dtype(x.dtype, "x's dtype")
    spec = format_named(format, known=known)
    if spec.is_fp8 and rotation is not None:
        raise ValueError(f"fp8 takes no rotation, got rotation={rotation!r}")
    checks.scale_rule(scale_rule, spec)
    checks.quantisable_shape(tuple(x.shape), spec)
    multiplier = checks.global_scale(global_scale, spec, tuple(x.shape), x.device)
    return materialize(x.detach()), spec, scale_rule, multiplier, checks.rotation(rotation, x.shape[-1])


def fake_quantize(
    x: Tensor,
    format: str,
    *,
    scale_rule: str = "search",
    global_scale: float | Tensor | None = None,
    rotation: int | None = None,
) -> Tensor:
    """Computes `quantize(x, ...).dequantize()` in one pass and without a sync, for training.

    The gradient passes straight through, except at values that were clipped by more than half the top step
    (above 7 times the scale). There it is zero, as in QuEST. Under a rotation this applies to the rotated
    values. The scales get no gradient.
    """
    return with_clipped_bits(x, format, scale_rule, global_scale, rotation)[0]


def with_clipped_bits(
    x: Tensor, format: str, scale_rule: str, global_scale: float | Tensor | None, rotation: int | None
) -> tuple[Tensor, Tensor]:
    """Returns `fake_quantize`'s result, and a bit mask of the values whose gradient is zero."""
    _, spec, _, multiplier, rotation = check_arguments(x, format, scale_rule, global_scale, rotation)
    # Reading a GPU tensor would cost a sync, and reading any tensor would break a compiled graph.
    if isinstance(global_scale, Tensor) and global_scale.is_cpu and not torch.compiler.is_compiling():
        checks.positive_global_scale_tensor(global_scale)
    if library.needs_dispatcher(x, None):
        return _fake_quantize(x, format, scale_rule, multiplier, rotation)
    return dispatch.fake_quantize(x, spec, scale_rule, multiplier, rotation)


def _fake_quantize_impl(x: Tensor, format: str, *options: Any) -> tuple[Tensor, Tensor]:
    return dispatch.fake_quantize(x, FORMATS[format], *options)


def _fake_quantize_meta(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], x.shape[-1] // 8), dtype=torch.uint8)


def _save_clipped(ctx: Any, clipped: Tensor, inputs: tuple[Any, ...]) -> None:
    ctx.save_for_backward(clipped)
    ctx.rotation, ctx.others = inputs[-1], len(inputs) - 1


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """Zeroes the gradient of clipped values. That map is linear and symmetric, so it is its own gradient."""
    return _drop_clipped(dy, *ctx.saved_tensors, ctx.rotation), *[None] * ctx.others


_fake_quantize = library.define(
    "fake_quantize(Tensor x, str format, str rule, Tensor? global_scale, int? rotation) -> (Tensor, Tensor)",
    _fake_quantize_impl,
    _fake_quantize_meta,
)
matrix_amax = library.define(
    "matrix_amax(Tensor x, int? rotation) -> Tensor",
    lambda x, rotation: dispatch.get_backend(x.device).matrix_amax(x[None], rotation).squeeze(0).clone(),
    lambda x, rotation: x.new_empty((), dtype=torch.float32),
)
_drop_clipped = library.define(
    "drop_clipped(Tensor dy, Tensor clipped, int? rotation) -> Tensor",
    dispatch.drop_clipped,
    lambda dy, *_: dy.new_empty(dy.shape),
)
library.register_autograd(
    _fake_quantize,
    _backward,
    lambda ctx, inputs, output: _save_clipped(ctx, output[1], inputs),
    lambda result, primals, tangents: _drop_clipped(tangents[0], result[1], primals[-1]),
)
library.register_autograd(
    _drop_clipped,
    _backward,
    lambda ctx, inputs, output: _save_clipped(ctx, inputs[1], inputs),
    lambda result, primals, tangents: _drop_clipped(tangents[0], *primals[1:]),
)
