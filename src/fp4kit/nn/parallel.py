"""Tensor-parallel layers. Each rank of a device mesh holds one shard."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import reference
from fp4kit.core.activations import ActQuant
from fp4kit.nn import collectives, slicing
from fp4kit.nn.collectives import AllGather, AllReduce, CopyToRanks
from fp4kit.nn.experts import Experts
from fp4kit.nn.linear import Linear
from fp4kit.nn.slicing import Share, shard_of, with_tensors
from fp4kit.ops import arguments, library
from fp4kit.ops.library import compute_dtype
from fp4kit.ops.linear import linear
from fp4kit.tensor import operands


def share_in(mesh: Any) -> Share:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh from init_device_mesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, such as mesh['tp'], got shape {list(mesh.shape)}")
    return Share(mesh.get_local_rank(), mesh.size())


def check_layer(layer: Any, name: str) -> None:
    if type(layer) not in (Linear, torch.nn.Linear):
        raise TypeError(f"{name} must be an fp4kit.nn.Linear or a plain Linear, got {type(layer).__name__}")


def _shard_rows(layer: torch.nn.Linear, share: Share) -> torch.nn.Linear:
    local = with_tensors(layer, {name: shard_of(each, 0, share) for name, each in layer.named_parameters()})
    local.out_features //= share.ranks
    return local


class Sharded(torch.nn.Module):
    """A layer whose `local` is this rank's shard, as a module of its own. The original is left unchanged."""

    local: Any

    def __init__(self, mesh: Any) -> None:
        super().__init__()
        self._share, self._mesh = share_in(mesh), mesh

    def extra_repr(self) -> str:
        return f"rank={self._share.rank}, ranks={self._share.ranks}"


class ColumnParallelLinear(Sharded):
    """Shards `layer` along its outputs (N). Every rank takes the same input.

    Args:
        layer: an `fp4kit.nn.Linear` or a dense one, the same on every rank.
        mesh: a `DeviceMesh` of one dimension.
        gather_output: whether every rank returns the whole output, and not only its own shard.
    """

    def __init__(self, layer: torch.nn.Linear, mesh: Any, *, gather_output: bool = False) -> None:
        super().__init__(mesh)
        check_layer(layer, "layer")
        if (n := layer.out_features) % self._share.ranks:
            raise slicing.cannot_split("layer", f"{n} outputs", self._share.ranks, slicing.divisors(n))
        self.local, self.gather_output = _shard_rows(layer, self._share), gather_output

    def forward(self, input: Tensor) -> Tensor:
        group = self._mesh.get_group()
        output = self.local(CopyToRanks.apply(input, group))
        return AllGather.apply(output, group) if self.gather_output else output


class OneHead(Sharded):
    """A key or value projection with fewer heads than ranks. Neighbouring ranks replicate one head."""

    def __init__(self, layer: torch.nn.Linear, mesh: Any, heads: int) -> None:
        super().__init__(mesh)
        self.local = _shard_rows(layer, head := Share(self._share.rank * heads // self._share.ranks, heads))
        collectives.sum_gradients(self.local, mesh.get_group(), *head)

    def forward(self, input: Tensor) -> Tensor:
        return self.local(CopyToRanks.apply(input, self._mesh.get_group()))


class RowParallelLinear(Sharded):
    """Shards `layer` along its inputs (K). Each rank takes its own slice of x and returns the whole output.

    The partial results are all-reduced in fp32, and x is quantised just as the whole layer would quantise it.

    Args:
        layer, mesh: as for `ColumnParallelLinear`.
    """

    def __init__(self, layer: torch.nn.Linear, mesh: Any) -> None:
        super().__init__(mesh)
        check_layer(layer, "layer")
        k, multiple = layer.in_features, slicing.k_multiple(layer)
        if k % (multiple * self._share.ranks):
            what = f"{k} inputs in blocks of {multiple}"
            raise slicing.cannot_split("layer", what, self._share.ranks, slicing.divisors(k // multiple))
        self.local = with_tensors(layer, {"weight": shard_of(layer.weight, 1, self._share)})
        self.local.in_features = k // self._share.ranks
        # The bias is added once, after the all-reduce.
        self.bias, self.local.bias = self.local.bias, None

    def forward(self, input: Tensor) -> Tensor:
        x, group = input.to(compute_dtype(input)), self._mesh.get_group()
        total = AllReduce.apply(self._partial(x, group), group)
        return (total if self.bias is None else total + self.bias).to(x.dtype)

    def _partial(self, x: Tensor, group: Any) -> Tensor:
        """Returns this rank's part of the sum. With no group, x's row scales are this rank's own."""
        if not isinstance(layer := self.local, Linear):
            return layer(x).float()
        w, activations, scale = layer.weight, layer.activations, layer.input_scale
        if scale is not None or not ActQuant(activations).has_row_scales:
            return linear(x, w, activations=activations, input_scale=scale, out_dtype=torch.float32)
        n, k = arguments.check_operands(x, w, activations)
        rows = x.reshape(-1, k)
        scales = self._row_scales(reference.rotate(rows.detach(), w.rotation), activations, group)
        return library.linear(*operands(w), rows, None, activations, scales, torch.float32).view(
            *x.shape[:-1], n
        )

    def _row_scales(self, rows: Tensor, activations: str | None, group: Any) -> Tensor:
        """Returns x's row scales from the amax over all ranks. MAX may drop a NaN, so NaN is sent as inf."""
        amaxes = rows.abs().amax(-1).float().nan_to_num(nan=torch.inf, posinf=torch.inf)
        amaxes = amaxes if group is None else collectives.all_reduce_max(amaxes, group)
        scales = reference.global_scale_for(amaxes, "fp8" if activations == "fp8" else "absmax")
        return scales.where(amaxes.isfinite(), torch.nan)


class ParallelExperts(Sharded):
    """Expert parallelism: each rank holds some whole experts, so no block is split."""

    def __init__(self, experts: Experts, mesh: Any) -> None:
        super().__init__(mesh)
        tensors = (*experts.named_parameters(), *experts.named_buffers())
        parts = {name: shard_of(each, 0, self._share) for name, each in tensors if each.dim()}
        self.local = with_tensors(experts, parts)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        group, first = self._mesh.get_group(), self._share.rank * len(self.local.down_proj)
        x, weights = CopyToRanks.apply(hidden_states, group), CopyToRanks.apply(top_k_weights, group)
        part = self.local._mix(x, top_k_index - first, weights, torch.float32)
        return AllReduce.apply(part, group).to(hidden_states.dtype)


class ParallelEmbedding(Sharded):
    """Shards an embedding along the vocabulary. A rank gives zeros for tokens that it does not hold."""

    def __init__(self, embedding: torch.nn.Embedding, mesh: Any) -> None:
        super().__init__(mesh)
        self.weight = torch.nn.Parameter(
            shard_of(embedding.weight, 0, self._share), embedding.weight.requires_grad
        )

    def forward(self, input: Tensor) -> Tensor:
        (rank, ranks), size = self._share, len(self.weight)
        # A token outside the vocabulary goes to the first or the last rank, which raises the error.
        is_own = (input // size).clamp(0, ranks - 1) == rank
        rows = F.embedding((input - rank * size).where(is_own, 0), self.weight)
        return AllReduce.apply(rows.where(is_own[..., None], 0), self._mesh.get_group())
