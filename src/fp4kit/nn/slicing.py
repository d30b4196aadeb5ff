"""Cuts weights, and the modules that hold them, into shards for tensor parallelism."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core.activations import ActQuant
from fp4kit.tensor import QuantizedTensor


class Share(NamedTuple):
    """Which shard to take: number `rank` of `ranks`."""

    rank: int
    ranks: int


def shard_of(tensor: Tensor, dim: int, share: Share) -> Tensor:
    """Returns one shard of `tensor` along `dim`. It is a copy, so that the whole tensor can be freed."""

    def cut(whole: Tensor) -> Tensor:
        size = whole.shape[dim] // share.ranks
        return whole.narrow(dim, share.rank * size, size).clone(memory_format=torch.contiguous_format)

    if not isinstance(tensor, QuantizedTensor):
        return cut(tensor.detach())
    portable, scale = tensor._portable(), tensor.global_scale
    if scale is not None:
        scale = scale.view((1,) * (tensor.dim() - scale.dim()) + scale.shape)
        scale = cut(scale) if scale.shape[dim] > 1 else scale
    spans_k = dim == tensor.dim() - 1 and not portable.format.block_size
    return tensor._like(
        cut(portable.codes), portable.scales.clone() if spans_k else cut(portable.scales), scale
    )


def with_tensors(module: Any, replacements: Mapping[str, Tensor]) -> Any:
    """Returns a deep copy of `module` with some tensors replaced. The replaced tensors are never copied."""
    memo: dict[int, Any] = {}
    for name, new in replacements.items():
        old = getattr(module, name)
        memo[id(old)] = (
            torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
        )
    return copy.deepcopy(module, memo)


def k_multiple(layer: Any) -> int:
    """Returns what a shard's K must be a multiple of, so that no block or rotation straddles two ranks."""
    if not isinstance(weight := layer.weight, QuantizedTensor):
        return 1
    own = ActQuant(layer.activations, weight.rotation).k_multiple(weight.format)
    multiple, k = math.lcm(own, weight._packed.format.block_size or 1), weight.shape[-1]
    # FP8's last block may be short.
    return k if k % multiple else multiple


def divisors(count: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(count) + 1) if count % each == 0]
    return sorted({*small, *(count // each for each in small)})


def cannot_split(layer: str, what: str, size: int, sizes: Iterable[int]) -> ValueError:
    *first, last = map(str, list(sizes)[:12] or [1])
    works = f"{', '.join(first)} or {last}" if first else last
    return ValueError(f"{layer} has {what}, which cannot be split {size} ways; a mesh of {works} would work")
