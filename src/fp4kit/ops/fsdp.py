"""`RowShard`, a rank's rows of a packed weight, which is how FSDP2 shards and gathers one.

FSDP cuts a parameter along its first axis with `chunk`, pads a piece with `new_zeros` and `copy_`, and then
calls the piece's all-gather extension. A shard's parts are in the portable layout, in which every row stands
alone. After each all-gather they are repacked for the device, with no sync.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import row_bytes
from fp4kit.core.layouts import PORTABLE
from fp4kit.core.packed import Packed
from fp4kit.tensor import FP4Tensor, FP8Tensor, PackedTensor, QuantizedTensor, unsupported_op

aten = torch.ops.aten
# It is stored with each row of a shard's bytes.
VERSION = 1


@dataclass
class Whole:
    """What all the views and copies of a shard know of the whole weight."""

    rows: int
    # Whether the gathered weight has been scanned since the shard last changed.
    is_scanned: bool = False


class RowShard(PackedTensor):
    """Consecutive rows of a matrix, or experts of a stack. It has a global scale for each, if it has any."""

    _function_handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    _dispatch_handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}
    _factory = "fully_shard"
    _whole: Whole
    format, rotation = PackedTensor._format, PackedTensor._rotation

    def _with_parts(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> RowShard:
        return _shard(self._packed.with_parts(change), dtype or self.dtype, self._whole)

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], None]:
        """Returns the parts, padded. FSDP's longer signature would need each to have the weight's shape."""
        missing = math.ceil(self._whole.rows / mesh.size()) - len(self)
        parts = self._packed.tensors.values()
        return [
            F.pad(each, (0, 0) * (each.dim() - 1) + (0, missing)) if missing else each for each in parts
        ], None

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], _: None, dtype: torch.dtype, *, out: QuantizedTensor | None = None
    ) -> tuple[QuantizedTensor, list[Tensor]] | None:
        """Refills `out`, or returns the whole weight and the parts that FSDP should free with the outputs."""
        own, whole = self._packed, self._whole
        parts = [each[: whole.rows] for each in outputs]
        if out is not None and whole.is_scanned:
            shape = out._packed.shape
            dispatch.repack_into(out._packed, Packed(own.format, PORTABLE, shape, parts[0], parts[1], None))
            return None
        codes, scales, multiplier = row_bytes.whole_parts(*parts)
        packed = dispatch.from_portable(codes, scales, own.format, multiplier, own.rotation)
        whole.is_scanned = True
        if out is not None:
            dispatch.copy_into(out._packed, packed)
            return None
        weight = (FP8Tensor if own.format.is_fp8 else FP4Tensor)(packed, dtype)
        return weight, [] if packed.layout is PORTABLE else [packed.codes, packed.scales]


def _shard(packed: Packed, dtype: torch.dtype, whole: Whole, size: Sequence[int] | None = None) -> RowShard:
    packed.shape = (len(packed.codes), *packed.shape[1:])
    shard = RowShard(packed, dtype, size)
    shard._whole = whole
    return shard


# --- A shard as plain bytes, for a state dict


def to_bytes(shard: RowShard) -> Tensor:
    """Returns the shard's `row_bytes`, with the rotation's size and the version at the end of each row."""
    rows = row_bytes.join(shard._packed)
    return torch.cat([rows, rows.new_tensor([shard._rotation or 0, VERSION]).expand(len(shard), -1)], 1)


def parts_in(rows: Tensor, like: QuantizedTensor | RowShard) -> list[Tensor]:
    """Returns the portable parts in `to_bytes`' result, which must be of a tensor like `like`."""
    if rows.shape[:-1] != like.shape[:1]:
        raise ValueError(f"bytes of shape {list(rows.shape)} are not the rows of {like}")
    parts = row_bytes.split(rows[:, :-2], like._packed.format, like.shape[1:])
    if (found := rows[:1, -2:].tolist()) not in ([], [wanted := [like._rotation or 0, VERSION]]):
        raise ValueError(f"the layer needs a rotation and a version of {wanted}, got {found[0]}")
    return parts


# --- The operations that FSDP uses


def _as_shard(weight: PackedTensor, operation: str, is_along_rows: bool) -> RowShard:
    if not is_along_rows or weight.dim() not in (2, 3) or not isinstance(weight, (QuantizedTensor, RowShard)):
        raise unsupported_op(weight, operation)
    if isinstance(weight, RowShard):
        return weight
    return _shard(row_bytes.standing_alone(weight._portable()), weight.dtype, Whole(len(weight)))


def _slice(
    shard: RowShard, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> RowShard:
    return _as_shard(shard, "slicing", dim == 0 and step == 1)._with_parts(lambda part: part[start:end])


def _split(weight: PackedTensor, size: int, dim: int = 0) -> list[RowShard]:
    whole = _as_shard(weight, "split", dim == 0)
    return [_slice(whole, 0, first, first + size) for first in range(0, len(whole), size)]


def _new_zeros(weight: PackedTensor, size: Sequence[int], **_: Any) -> RowShard:
    like = _as_shard(weight, "new_zeros", list(size[1:]) == list(weight.shape[1:]) or list(size) == [0])
    return like._with_parts(lambda part: part.new_zeros((size[0], *part.shape[1:])))


def _copy_into(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, RowShard):
        raise unsupported_op(source, "copy_ into another kind of tensor")
    parts = parts_in(to_bytes(source) if isinstance(source, RowShard) else source, target)
    for held, part in zip(target._packed.tensors.values(), parts, strict=True):
        held.copy_(part)
    target._whole.is_scanned = False
    return target


def _copy(shard: RowShard, *, dtype: torch.dtype | None = None, **options: Any) -> RowShard:
    return shard._with_parts(lambda part: aten._to_copy(part, **options), dtype)


def _flatten(shard: RowShard, size: Sequence[int]) -> RowShard:
    """FSDP keeps a flat view of the shard, and never reads it."""
    if list(size) not in ([-1], list(shard.shape)):
        raise unsupported_op(shard, "view")
    return _shard(shard._packed, shard.dtype, shard._whole, [shard.numel()] if len(size) == 1 else size)


def _as_strided(
    weight: PackedTensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Any:
    if (tuple(size), tuple(stride)) != (weight.shape, weight.stride()) or offset:
        raise unsupported_op(weight, "as_strided")
    return PackedTensor._dispatch_handlers[aten.alias.default](weight)


PackedTensor._dispatch_handlers.update(
    {aten.split.Tensor: _split, aten.new_zeros.default: _new_zeros, aten.as_strided.default: _as_strided}
)
RowShard._dispatch_handlers.update(
    {
        **dict.fromkeys((aten.alias.default, aten.detach.default), lambda shard: _slice(shard)),
        **dict.fromkeys((aten.new_zeros.default, aten.new_empty.default), _new_zeros),
        **dict.fromkeys((aten.clone.default, aten._to_copy.default), _copy),
        aten.slice.Tensor: _slice,
        aten.copy_.default: _copy_into,
        aten.view.default: _flatten,
        aten._pin_memory.default: lambda shard, *_: shard._with_parts(Tensor.pin_memory),
        aten.is_pinned.default: lambda shard, *_: shard._codes.is_pinned(),
        # Inference mode dispatches these directly, where autograd would have decomposed them.
        **{op: op.decompose for op in (aten.to.dtype, aten.to.device, aten.to.dtype_layout)},
    }
)
