"""`fake_quantize`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.formats import FORMATS
from fp4kit.ops import registry
from fp4kit.ops.quantize import checked


def fake_quantize(
    x: Tensor,
    format: str,
    *,
    scale_rule: str = "search",
    global_scale: float | Tensor | None = None,
    rotation: int | None = None,
) -> Tensor:
    """`quantize(x, ...).dequantize()` in one pass and with no sync, for training.

    The gradient passes straight through, except where a value was clipped by more than half the top
    step, which is above 7 scales. There it is zero, as in QuEST. Under a rotation, those are the
    rotated values. The scales get no gradient.
    """
    return with_clipped_bits(x, format, scale_rule, global_scale, rotation)[0]


def with_clipped_bits(
    x: Tensor, format: str, scale_rule: str, global_scale: float | Tensor | None, rotation: int | None
) -> tuple[Tensor, Tensor]:
    _, spec, _, multiplier, rotation = checked(x, format, scale_rule, global_scale, rotation)
    # Looking at any other tensor would cost a sync, or break the graph.
    if isinstance(global_scale, Tensor) and global_scale.is_cpu and not torch.compiler.is_compiling():
        checks.positive_global_scale_tensor(global_scale)
    if registry.torch_must_see(x, None):
        return _fake_quantize(x, format, scale_rule, multiplier, rotation)
    return dispatch.fake_quantize(x, spec, scale_rule, multiplier, rotation)


def _run(x: Tensor, format: str, *options: Any) -> tuple[Tensor, Tensor]:
    return dispatch.fake_quantize(x, FORMATS[format], *options)


def _shapes(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((*x.shape[:-1], x.shape[-1] // 8), dtype=torch.uint8)


def _save(ctx: Any, clipped: Tensor, inputs: tuple[Any, ...]) -> None:
    ctx.save_for_backward(clipped)
    ctx.rotation, ctx.others = inputs[-1], len(inputs) - 1


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """It serves both operators: dropping is a symmetric linear map, and so its own gradient."""
    return _drop_clipped(dy, *ctx.saved_tensors, ctx.rotation), *[None] * ctx.others


_fake_quantize = registry.define(
    "fake_quantize(Tensor x, str format, str rule, Tensor? global_scale, int? rotation) -> (Tensor, Tensor)",
    _run,
    _shapes,
)
_drop_clipped = registry.define(
    "drop_clipped(Tensor dy, Tensor clipped, int? rotation) -> Tensor",
    dispatch.drop_clipped,
    lambda dy, *_: dy.new_empty(dy.shape),
)
registry.differentiate(
    _fake_quantize,
    _backward,
    lambda ctx, inputs, output: _save(ctx, output[1], inputs),
    lambda result, primals, tangents: _drop_clipped(tangents[0], result[1], primals[-1]),
)
registry.differentiate(
    _drop_clipped,
    _backward,
    lambda ctx, inputs, output: _save(ctx, inputs[1], inputs),
    lambda result, primals, tangents: _drop_clipped(tangents[0], *primals[1:]),
)
