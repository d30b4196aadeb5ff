"""The few torch operations that an FP4Tensor supports."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import checks, dispatch
from fp4kit.ops.linear import linear
from fp4kit.tensor import FP4Tensor, unsupported

aten = torch.ops.aten


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, FP4Tensor):
        raise unsupported("F.linear except as the weight")
    return linear(input, weight, bias)


def _alias(tensor: FP4Tensor) -> FP4Tensor:
    # An alias of an ordinary tensor is ordinary, even when it is made in inference mode.
    with torch.inference_mode(tensor.is_inference()):
        return FP4Tensor(tensor._packed, tensor.dtype)


def _copy(
    tensor: FP4Tensor, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> FP4Tensor:
    if dtype is not None:
        checks.float_dtype(dtype, "an FP4Tensor's dtype")
    # An empty tensor turns "cuda" into the current device's own name.
    device = tensor.device if device is None else torch.empty(0, device=device).device
    return FP4Tensor(dispatch.copy(tensor._packed, device), dtype or tensor.dtype)


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, FP4Tensor):
        raise unsupported("copy_ into an ordinary tensor")
    if not isinstance(source, FP4Tensor):
        raise unsupported("copy_ from an ordinary tensor (fp4kit.quantize it)")
    if (source.format, source.shape) != (target.format, target.shape):
        raise ValueError(f"copy_ needs the same format and shape, got {source} to copy into {target}")
    if source.rotation != target.rotation:
        raise ValueError(f"copy_ needs the same rotation, got {source} to copy into {target}")
    dispatch.copy_into(target._packed, source._packed)
    return target


def _set_data(target: Tensor, source: Tensor) -> None:
    if not (isinstance(target, FP4Tensor) and isinstance(source, FP4Tensor)):
        raise unsupported("exchanging .data with an ordinary tensor")
    with torch._C.DisableTorchFunctionSubclass():
        target.data = source
    target._packed = source._packed


def _refuse_export(*args: Any, **kwargs: Any) -> None:
    raise unsupported("conversion to a list or to NumPy")


FP4Tensor._function_handlers.update(
    {
        F.linear: _linear,
        Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
        **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), _refuse_export),
    }
)
FP4Tensor._dispatch_handlers.update(
    {
        aten.alias.default: _alias,
        aten.detach.default: _alias,
        aten.clone.default: _copy,
        aten._to_copy.default: _copy,
        aten.copy_.default: _copy_into,
        # Inference mode hands these over whole, where autograd would have reduced them to the above.
        aten.linear.default: _linear,
        **{op: op.decompose for op in (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other)},
    }
)
