"""Concatenates several weights into one taller matrix that shares their memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.dispatch.packing import fence


def are_adjacent(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors lie end to end in one allocation, in this order."""
    first = tensors[0]
    starts = itertools.accumulate((tensor.numel() for tensor in tensors), initial=first.storage_offset())
    storage = first.untyped_storage().data_ptr()
    return all(
        tensor.is_contiguous()
        and (tensor.untyped_storage().data_ptr(), tensor.storage_offset()) == (storage, at)
        for tensor, at in zip(tensors, starts, strict=False)
    )


def concat_in_place(tensors: Sequence[Tensor]) -> Tensor:
    """Returns all their elements as one vector, and makes the tensors views of it if they are not yet."""
    first, sizes = tensors[0], [tensor.numel() for tensor in tensors]
    if are_adjacent(tensors):
        return first.detach().as_strided((sum(sizes),), (1,))
    # Keep the tensors' mode: a weight that became an inference tensor could never be trained over again.
    with torch.inference_mode(first.is_inference()):
        whole = torch.cat([tensor.detach().flatten() for tensor in tensors])
        for tensor, piece in zip(tensors, whole.split(sizes), strict=True):
            tensor.data = piece.view(tensor.shape)
    return whole


def can_concat(parts: Sequence[Packed]) -> bool:
    """Whether the weights can be concatenated. Tiles run along K first, so only row padding prevents it."""
    kinds = {(each.format, each.layout, each.shape[1], each.rotation) for each in parts}
    return len(kinds) == 1 and all(map(_ends_on_a_tile, parts[:-1]))


def _ends_on_a_tile(packed: Packed) -> bool:
    n, k = packed.shape
    taller = packed.layout.storage_shapes((n + 1, k), packed.format)
    return all(
        math.prod(shape) > part.numel()
        for shape, part in zip(taller, (packed.codes, packed.scales), strict=True)
    )


def concat_weights(parts: Sequence[Packed]) -> Packed:
    """Returns one matrix with all their rows, which shares their codes and scales."""
    first, rows = parts[0], [part.shape[0] for part in parts]
    shape = sum(rows), first.shape[1]
    codes, scales = (
        concat_in_place([getattr(part, name) for part in parts]).view(stored)
        for name, stored in zip(
            ("codes", "scales"), first.layout.storage_shapes(shape, first.format), strict=True
        )
    )
    exact_dtype = min(part.exact_dtype for part in parts)
    whole = Packed(first.format, first.layout, shape, codes, scales, None, None, exact_dtype, first.rotation)
    if global_scales := [part.global_scale for part in parts if part.global_scale is not None]:
        whole.global_scale = torch.cat(
            [each.expand(n, 1) for each, n in zip(global_scales, rows, strict=True)]
        )
    if exponents := [part.row_exponents for part in parts if part.row_exponents is not None]:
        whole.row_exponents = torch.cat(exponents)
    fence(whole)
    return whole
