"""The torch operations that packed tensors support: `F.linear`, `F.embedding`, aliases, copies and casts."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.ops import library
from fp4kit.ops.linear import packed_linear
from fp4kit.tensor import PackedTensor, QuantizedTensor, operands, unsupported_op

aten = torch.ops.aten


def _unsupported(operation: str, *arguments: object) -> NotImplementedError:
    return unsupported_op(next(each for each in arguments if isinstance(each, PackedTensor)), operation)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, PackedTensor):
        raise _unsupported("F.linear except as the weight", input, bias)
    return packed_linear(input, weight, bias)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    """Of `F.embedding`'s options, only `max_norm` changes the result. The others are for the gradient."""
    if not isinstance(weight, QuantizedTensor) or max_norm is not None:
        raise _unsupported("F.embedding except as the weight, and with no max_norm", input, weight)
    checks.dense_tensor(input, "an embedding's indices")
    if input.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"an embedding's indices must be torch.int32 or torch.int64, got {input.dtype}")
    if len(weight._shape) != 2:
        raise ValueError(f"an embedding's weight must be a matrix, got shape {list(weight._shape)}")
    if input.device != weight._codes.device:
        raise ValueError(f"the indices are on {input.device}, but the embedding is on {weight._codes.device}")
    if library.needs_dispatcher(input, None):
        return library.gather_rows(*operands(weight), input, weight.dtype)
    return dispatch.gather_rows(weight._packed, input, weight.dtype)


def _alias(tensor: PackedTensor) -> PackedTensor:
    # An alias of a normal tensor must be a normal tensor, even when it is made in inference mode.
    with torch.inference_mode(tensor.is_inference()):
        return type(tensor)(tensor._packed, tensor.dtype)


def _copy(
    tensor: PackedTensor, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> PackedTensor:
    if dtype is not None:
        checks.float_dtype(dtype, "a quantised tensor's dtype")
    # An empty tensor turns "cuda" into the current device's own name.
    device = tensor.device if device is None else torch.empty(0, device=device).device
    return type(tensor)(dispatch.copy(tensor._packed, device), dtype or tensor.dtype)


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, PackedTensor):
        raise _unsupported("copy_ into an ordinary tensor", source)
    if not isinstance(source, PackedTensor):
        raise _unsupported(f"copy_ from an ordinary tensor ({target._factory} it)", target)
    if (source._format, source.shape) != (target._format, target.shape):
        raise ValueError(f"copy_ needs the same format and shape, got {source} to copy into {target}")
    if source._rotation != target._rotation:
        raise ValueError(f"copy_ needs the same rotation, got {source} to copy into {target}")
    dispatch.copy_into(target._packed, source._packed)
    return target


def _set_data(target: Tensor, source: Tensor) -> None:
    if not (isinstance(target, PackedTensor) and isinstance(source, type(target))):
        raise _unsupported("exchanging .data with another kind of tensor", target, source)
    with torch._C.DisableTorchFunctionSubclass():
        target.data = source
    target._packed = source._packed


def _share_memory(tensor: PackedTensor) -> PackedTensor:
    for part in tensor._packed.tensors.values():
        part.share_memory_()
    return tensor


def _is_shared(tensor: PackedTensor) -> bool:
    return all(part.is_shared() for part in tensor._packed.tensors.values())


def _refuse_export(*args: Any, **kwargs: Any) -> None:
    raise _unsupported("access to its elements from Python, NumPy or DLPack", *args)


PackedTensor._function_handlers.update(
    {
        F.linear: _linear,
        F.embedding: _embedding,
        Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
        Tensor.share_memory_: _share_memory,
        Tensor.is_shared: _is_shared,
        # These would read the wrapper's own storage, which is empty.
        **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__), _refuse_export),
        **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), _refuse_export),
    }
)
PackedTensor._dispatch_handlers.update(
    {
        aten.alias.default: _alias,
        aten.detach.default: _alias,
        aten.clone.default: _copy,
        aten._to_copy.default: _copy,
        aten.copy_.default: _copy_into,
        # Inference mode dispatches these directly, where autograd would have decomposed them.
        aten.linear.default: _linear,
        **{op: op.decompose for op in (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other)},
    }
)
