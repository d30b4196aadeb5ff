"""Registers fp4kit's custom operators with torch, with their meta functions and gradients.

torch's dispatcher costs more host time than a small GEMM takes, so eager calls go straight to `dispatch`.
`needs_dispatcher` says when autograd, torch.compile or a mode must see the call, and then it goes through one
of these operators. An operator takes a packed weight as `tensor.operands` flattens it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad

from fp4kit import dispatch
from fp4kit.core.packed import Packed
from fp4kit.reference.experts import sum_by_expert
from fp4kit.tensor import NUM_OPERAND_TENSORS, NUM_OPERANDS, OPERANDS_SCHEMA, from_operands

# --- Registration


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("fp4kit", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines `fp4kit::<name>` from a schema, an implementation and a meta function, and returns it."""
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4kit::{name}", fake, lib=_library)
    return getattr(torch.ops.fp4kit, name).default


def register_autograd(
    operator: Any, backward: Callable[..., Any], save: Callable[..., None], tangent: Callable[..., Tensor]
) -> None:
    """Gives an operator reverse-mode and forward-mode gradients.

    torch's own `register_autograd` would silently drop a forward-mode tangent. `tangent` takes the result,
    the arguments and the arguments' tangents, and returns the tangent of the first result.
    """
    reverse = make_autograd_impl(operator, Info(backward, save))

    def run(keyset: Any, *args: Any) -> Any:
        if forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
            return reverse(keyset, *args)
        primals, tangents = zip(*map(_unpack_dual, args), strict=True)
        if all(each is None for each in tangents):
            return reverse(keyset, *args)
        result = operator(*primals)
        first, *others = result if isinstance(result, tuple) else (result,)
        dual = forward_ad.make_dual(first, tangent(result, primals, tangents), level=0)
        return (dual, *others) if others else dual

    _library.impl(operator, run, "Autograd", with_keyset=True)


def _unpack_dual(argument: Any) -> tuple[Any, Tensor | None]:
    if not isinstance(argument, Tensor) or not argument.is_floating_point():
        return argument, None
    primal, tangent = forward_ad.unpack_dual(argument, level=0)
    return (argument, None) if tangent is None else (primal, tangent.to(primal.dtype))


def or_zeros(tangent: Tensor | None, primal: Tensor) -> Tensor:
    return torch.zeros_like(primal) if tangent is None else tangent


def is_lazy(tensor: Tensor) -> bool:
    """Returns whether the tensor is a negated view or a ZeroTensor, whose memory does not hold its values."""
    return tensor.is_neg() or tensor._is_zerotensor()


def materialize(tensor: Tensor) -> Tensor:
    """Returns a tensor whose memory holds its values, so that a kernel can read it."""
    return tensor.clone() if not torch.compiler.is_compiling() and is_lazy(tensor) else tensor


def is_traced(x: Tensor, other: Tensor | None = None) -> bool:
    """Returns whether more than backpropagation must see a call: a tracer, a transform or a subclass."""
    return (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or is_lazy(x)
        or (other is not None and (type(other) not in _PLAIN_TYPES or is_lazy(other)))
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def needs_dispatcher(x: Tensor, other: Tensor | None) -> bool:
    """Returns whether a call must go through torch's dispatcher: for autograd, tracing or a subclass."""
    wants_gradient = x.requires_grad or (other is not None and other.requires_grad)
    return (wants_gradient and torch.is_grad_enabled()) or is_traced(x, other)


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns autocast's dtype if autocast is on for x's device, and x's dtype otherwise."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


# --- Operators on packed weights


Arguments = tuple[Any, ...]


def _define_on_weight(name: str, schema: str, body: Callable[..., Tensor], shape: Callable[..., Any]) -> Any:
    """Defines an operator whose first argument is a packed weight.

    `body` and `shape` take the weight as a `Packed`, and then the arguments in `schema`. The last of those is
    the result's dtype.
    """

    def real(*args: Any) -> Tensor:
        return body(from_operands(*args[:NUM_OPERANDS]), *args[NUM_OPERANDS:])

    def fake(*args: Any) -> Tensor:
        w = from_operands(*args[:NUM_OPERANDS])
        return w.codes.new_empty(shape(w, *args[NUM_OPERANDS:]), dtype=args[-1])

    return define(f"{name}({OPERANDS_SCHEMA.format('w')}, {schema}) -> Tensor", real, fake)


def _linear(w: Packed, x: Tensor, *options: Any) -> Tensor:
    return dispatch.linear(x, w, *options)


def _linear_of_packed(w: Packed, *rest: Any) -> Tensor:
    *x, bias, dtype = rest
    return dispatch.linear(from_operands(*x), w, bias, None, None, dtype)


dequantize = _define_on_weight(
    "dequantize", "ScalarType dtype", dispatch.dequantize, lambda w, dtype: w.shape
)
gather_rows = _define_on_weight(
    "gather_rows",
    "Tensor indices, ScalarType dtype",
    dispatch.gather_rows,
    lambda w, indices, dtype: (*indices.shape, w.shape[1]),
)
linear = _define_on_weight(
    "linear",
    "Tensor x, Tensor? bias, str? activations, Tensor? input_scale, ScalarType dtype",
    _linear,
    lambda w, x, *_: (x.shape[0], w.shape[0]),
)
linear_of_packed = _define_on_weight(
    "linear_of_packed",
    OPERANDS_SCHEMA.format("x") + ", Tensor? bias, ScalarType dtype",
    _linear_of_packed,
    lambda w, *rest: (math.prod(from_operands(*rest[:-2]).shape[:-1]), w.shape[0]),
)
input_gradient = _define_on_weight(
    "input_gradient",
    "Tensor dy, ScalarType dtype",
    lambda w, dy, dtype: dispatch.input_gradient(dy, w, dtype),
    lambda w, dy, dtype: (dy.shape[0], w.shape[1]),
)
grouped_linear = _define_on_weight(
    "grouped_linear",
    "Tensor x, Tensor offsets, Tensor? bias, str? activations, Tensor? input_scale, ScalarType dtype",
    lambda w, x, *rest: dispatch.grouped_linear(x, w, *rest[:-1]),
    lambda w, x, *_: (x.shape[0], w.shape[1]),
)
grouped_input_gradient = _define_on_weight(
    "grouped_input_gradient",
    "Tensor dy, Tensor offsets, ScalarType dtype",
    lambda w, dy, offsets, _: dispatch.grouped_input_gradient(dy, w, offsets),
    lambda w, dy, *_: (dy.shape[0], w.shape[2]),
)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor, others: tuple[Tensor, ...] = ()) -> None:
    ctx.save_for_backward(*inputs[:NUM_OPERAND_TENSORS], *others)
    ctx.constants = inputs[NUM_OPERAND_TENSORS:NUM_OPERANDS]
    ctx.dtypes = [getattr(value, "dtype", None) for value in inputs[NUM_OPERANDS:]]


def _save_weight_and_offsets(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_weight(ctx, inputs, output, (inputs[NUM_OPERANDS + 1],))


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    wants_x, wants_bias = ctx.needs_input_grad[NUM_OPERANDS : NUM_OPERANDS + 2]
    x_dtype, bias_dtype = ctx.dtypes[:2]
    dx = input_gradient(*ctx.saved_tensors, *ctx.constants, dy, x_dtype) if wants_x else None
    dbias = dy.sum(0, dtype=torch.float32).to(bias_dtype) if wants_bias else None
    return *[None] * NUM_OPERANDS, dx, dbias, None, None, None


def _linear_of_packed_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *[None] * (2 * NUM_OPERANDS), dy.sum(0, dtype=torch.float32).to(ctx.dtypes[-2]), None


def _input_gradient_backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    ddy = linear(*ctx.saved_tensors, *ctx.constants, ddx, None, None, None, ctx.dtypes[0])
    return *[None] * NUM_OPERANDS, ddy, None


def _grouped_linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *weight, offsets = ctx.saved_tensors
    wants_x, _, wants_bias = ctx.needs_input_grad[NUM_OPERANDS : NUM_OPERANDS + 3]
    dx = grouped_input_gradient(*weight, *ctx.constants, dy, offsets, dy.dtype) if wants_x else None
    dbias = sum_by_expert(dy, offsets).to(ctx.dtypes[2]) if wants_bias else None
    return *[None] * NUM_OPERANDS, dx, None, dbias, None, None, None


def _grouped_input_gradient_backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    *weight, offsets = ctx.saved_tensors
    ddy = grouped_linear(*weight, *ctx.constants, ddx, offsets, None, None, None, ddx.dtype)
    return *[None] * NUM_OPERANDS, ddy, None, None


def _linear_tangent(y: Tensor, primals: Arguments, tangents: Arguments) -> Tensor:
    (x, *_), (dx, dbias, *_) = primals[NUM_OPERANDS:], tangents[NUM_OPERANDS:]
    return linear(*primals[:NUM_OPERANDS], or_zeros(dx, x), dbias, None, None, y.dtype)


def _linear_of_packed_tangent(y: Tensor, primals: Arguments, tangents: Arguments) -> Tensor:
    return tangents[-2].to(y.dtype).expand_as(y)


def _grouped_linear_tangent(y: Tensor, primals: Arguments, tangents: Arguments) -> Tensor:
    (x, offsets, *_), (dx, _, dbias, *_) = primals[NUM_OPERANDS:], tangents[NUM_OPERANDS:]
    return grouped_linear(*primals[:NUM_OPERANDS], or_zeros(dx, x), offsets, dbias, None, None, y.dtype)


def _tangent_of_linear_op(operator: Any) -> Callable[..., Tensor]:
    """Returns the tangent function of an operator that is linear in the argument after the weight."""
    at = NUM_OPERANDS
    return lambda result, primals, tangents: operator(*primals[:at], tangents[at], *primals[at + 1 :])


register_autograd(linear, _linear_backward, _save_weight, _linear_tangent)
register_autograd(linear_of_packed, _linear_of_packed_backward, _save_weight, _linear_of_packed_tangent)
register_autograd(
    input_gradient, _input_gradient_backward, _save_weight, _tangent_of_linear_op(input_gradient)
)
register_autograd(grouped_linear, _grouped_linear_backward, _save_weight_and_offsets, _grouped_linear_tangent)
register_autograd(
    grouped_input_gradient,
    _grouped_input_gradient_backward,
    _save_weight_and_offsets,
    _tangent_of_linear_op(grouped_input_gradient),
)
