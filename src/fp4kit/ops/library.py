"""The operators on packed weights, which take one as `wrapper.operands` gives it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core.activations import ROTATIONS
from fp4kit.core.packed import Packed
from fp4kit.dispatch import gemm
from fp4kit.ops import registry
from fp4kit.reference.experts import sum_by_expert
from fp4kit.wrapper import from_operands

# The backward pass expands about this many weights at a time.
CPU_BAND_ELEMENTS = 1 << 20
GPU_BAND_ELEMENTS = 1 << 24
# A band starts on a whole chunk of every layout, and on a whole rotation.
BAND_ALIGNMENT = max(ROTATIONS)

_PACKED_SCHEMA = (
    "Tensor {0}_codes, Tensor {0}_scales, Tensor? {0}_global_scale, Tensor? {0}_row_exponents, "
    "Tensor? {0}_corrections, str {0}_format, str {0}_layout, SymInt[] {0}_shape, "
    "int {0}_exact_dtype, int? {0}_rotation"
)
_WEIGHT_TENSORS, _WEIGHT_ARGUMENTS = 5, 10
Arguments = tuple[Any, ...]


def _define(name: str, schema: str, body: Callable[..., Tensor], shape: Callable[..., Any]) -> Any:
    """`body` and `shape` take the weight as one record, then `schema`, whose last is the result's dtype."""

    def real(*args: Any) -> Tensor:
        return body(from_operands(*args[:_WEIGHT_ARGUMENTS]), *args[_WEIGHT_ARGUMENTS:])

    def fake(*args: Any) -> Tensor:
        w = from_operands(*args[:_WEIGHT_ARGUMENTS])
        return w.codes.new_empty(shape(w, *args[_WEIGHT_ARGUMENTS:]), dtype=args[-1])

    return registry.define(f"{name}({_PACKED_SCHEMA.format('w')}, {schema}) -> Tensor", real, fake)


def _linear(w: Packed, x: Tensor, *options: Any) -> Tensor:
    return dispatch.linear(x, w, *options)


def _linear_of_packed(w: Packed, *rest: Any) -> Tensor:
    *x, bias, dtype = rest
    return dispatch.linear(from_operands(*x), w, bias, None, None, dtype)


def _input_gradient(w: Packed, dy: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy @ w`, one band of columns at a time, so that each sum is a single dense product."""
    n, k = w.shape
    dx = dy.new_empty((len(dy), k), dtype=dtype)
    # Many CPUs have no fast 16-bit product.
    dy = dy.float() if dy.is_cpu or dy.dtype != dtype else dy
    elements = CPU_BAND_ELEMENTS if dy.is_cpu else GPU_BAND_ELEMENTS
    width = max(1, elements // max(n, 1) // BAND_ALIGNMENT) * BAND_ALIGNMENT
    with torch.autocast(dy.device.type, enabled=False):
        for first in range(0, k, width):
            columns = slice(first, first + width)
            dx[:, columns] = dy @ dispatch.dequantize(w, dy.dtype, columns)
    return dx


dequantize = _define("dequantize", "ScalarType dtype", dispatch.dequantize, lambda w, dtype: w.shape)
linear = _define(
    "linear",
    "Tensor x, Tensor? bias, str? activations, Tensor? input_scale, ScalarType dtype",
    _linear,
    lambda w, x, *_: (x.shape[0], w.shape[0]),
)
linear_of_packed = _define(
    "linear_of_packed",
    _PACKED_SCHEMA.format("x") + ", Tensor? bias, ScalarType dtype",
    _linear_of_packed,
    lambda w, *rest: (math.prod(from_operands(*rest[:-2]).shape[:-1]), w.shape[0]),
)
input_gradient = _define(
    "input_gradient",
    "Tensor dy, ScalarType dtype",
    _input_gradient,
    lambda w, dy, dtype: (dy.shape[0], w.shape[1]),
)
grouped_linear = _define(
    "grouped_linear",
    "Tensor x, Tensor offsets, Tensor? bias, str? activations, Tensor? input_scale, ScalarType dtype",
    lambda w, x, *rest: gemm.grouped_linear(x, w, *rest[:-1]),
    lambda w, x, *_: (x.shape[0], w.shape[1]),
)
grouped_input_gradient = _define(
    "grouped_input_gradient",
    "Tensor dy, Tensor offsets, ScalarType dtype",
    lambda w, dy, offsets, _: gemm.grouped_input_gradient(dy, w, offsets),
    lambda w, dy, *_: (dy.shape[0], w.shape[2]),
)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor, others: tuple[Tensor, ...] = ()) -> None:
    ctx.save_for_backward(*inputs[:_WEIGHT_TENSORS], *others)
    ctx.constants = inputs[_WEIGHT_TENSORS:_WEIGHT_ARGUMENTS]
    ctx.dtypes = [getattr(value, "dtype", None) for value in inputs[_WEIGHT_ARGUMENTS:]]


def _save_stack(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_weight(ctx, inputs, output, (inputs[_WEIGHT_ARGUMENTS + 1],))


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[_WEIGHT_ARGUMENTS : _WEIGHT_ARGUMENTS + 2]
    x_dtype, bias_dtype = ctx.dtypes[:2]
    dx = input_gradient(*ctx.saved_tensors, *ctx.constants, dy, x_dtype) if wants_x else None
    dbias = dy.sum(0, dtype=torch.float32).to(bias_dtype) if wants_bias else None
    return *[None] * _WEIGHT_ARGUMENTS, dx, dbias, None, None, None


def _linear_of_packed_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *[None] * (2 * _WEIGHT_ARGUMENTS), dy.sum(0, dtype=torch.float32).to(ctx.dtypes[-2]), None


def _input_gradient_backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    ddy = linear(*ctx.saved_tensors, *ctx.constants, ddx, None, None, None, ctx.dtypes[0])
    return *[None] * _WEIGHT_ARGUMENTS, ddy, None


def _grouped_linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *weight, offsets = ctx.saved_tensors
    wants_x, _, wants_bias = ctx.needs_input_grad[_WEIGHT_ARGUMENTS : _WEIGHT_ARGUMENTS + 3]
    dx = grouped_input_gradient(*weight, *ctx.constants, dy, offsets, dy.dtype) if wants_x else None
    dbias = sum_by_expert(dy, offsets).to(ctx.dtypes[2]) if wants_bias else None
    return *[None] * _WEIGHT_ARGUMENTS, dx, None, dbias, None, None, None


def _grouped_input_gradient_backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    *weight, offsets = ctx.saved_tensors
    ddy = grouped_linear(*weight, *ctx.constants, ddx, offsets, None, None, None, ddx.dtype)
    return *[None] * _WEIGHT_ARGUMENTS, ddy, None, None


def _linear_tangent(y: Tensor, primals: Arguments, tangents: Arguments) -> Tensor:
    (x, *_), (dx, dbias, *_) = primals[_WEIGHT_ARGUMENTS:], tangents[_WEIGHT_ARGUMENTS:]
    return linear(*primals[:_WEIGHT_ARGUMENTS], registry.or_zeros(dx, x), dbias, None, None, y.dtype)


def _linear_of_packed_tangent(y: Tensor, primals: Arguments, tangents: Arguments) -> Tensor:
    return tangents[-2].to(y.dtype).expand_as(y)


def _grouped_linear_tangent(y: Tensor, primals: Arguments, tangents: Arguments) -> Tensor:
    (x, offsets, *_), (dx, _, dbias, *_) = primals[_WEIGHT_ARGUMENTS:], tangents[_WEIGHT_ARGUMENTS:]
    return grouped_linear(
        *primals[:_WEIGHT_ARGUMENTS], registry.or_zeros(dx, x), offsets, dbias, None, None, y.dtype
    )


def _same_map(operator: Any) -> Callable[..., Tensor]:
    """The tangent of an operator that is linear in the one argument after the weight."""
    at = _WEIGHT_ARGUMENTS
    return lambda result, primals, tangents: operator(*primals[:at], tangents[at], *primals[at + 1 :])


registry.differentiate(linear, _linear_backward, _save_weight, _linear_tangent)
registry.differentiate(linear_of_packed, _linear_of_packed_backward, _save_weight, _linear_of_packed_tangent)
registry.differentiate(input_gradient, _input_gradient_backward, _save_weight, _same_map(input_gradient))
registry.differentiate(grouped_linear, _grouped_linear_backward, _save_stack, _grouped_linear_tangent)
registry.differentiate(
    grouped_input_gradient, _grouped_input_gradient_backward, _save_stack, _same_map(grouped_input_gradient)
)
