"""A Llama-style decoder as plain records, and its forward pass on any device's fused kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit import nn
from fp4kit.models.decoding.projection import Projection
from fp4kit.models.decoding.survey import is_intercepted
from fp4kit.reference.decode import Heads, LayerCache, Norm, Rms, Update
from fp4kit.reference.experts import Gating

# --- The model


class Mlp(NamedTuple):
    gate_up: Projection
    gating: Gating
    down: Projection

    def has_width(self, width: int) -> bool:
        if len(down := self.down.shapes[0]) != 2 or down[0] != width:
            return False
        return self.gate_up.shapes in ([(2 * down[1], width)], [(down[1], width)] * 2)


class Mixture(NamedTuple):
    router_weight: Tensor
    router_bias: Tensor | None
    top_k: int
    # Whether the chosen experts' weights are scaled to a sum of 1.
    renormalizes: bool
    # Takes the tokens, their experts and their weights.
    experts: Any

    def has_width(self, width: int) -> bool:
        count, stack = len(self.router_weight), self.experts.down_proj if self.has_plain_fp4_experts else None
        return (
            self.router_weight.shape == (count, width)
            and 0 < self.top_k <= count
            and (self.router_bias is None or self.router_bias.shape == (count,))
            and (stack is None or stack.shape[:2] == (count, width))
        )

    @property
    def has_plain_fp4_experts(self) -> bool:
        return type(self.experts).forward is nn.Experts.forward and not is_intercepted(self.experts)


class Block(NamedTuple):
    """One decoder layer. The output norms are Gemma's, and act before the residual sums."""

    attention_norm: Norm
    qkv: Projection
    heads: Heads
    # An index into `FusedModel.ropes`.
    rope: int
    out: Projection
    attention_output_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Mixture
    mlp_output_norm: Norm | None


class Rope(NamedTuple):
    # The dimensions of a head that it rotates.
    size: int
    # Gives `LayerCache.angles` for positions [sequences, slots].
    angles: Callable[[Tensor], Tensor]


class FusedModel(NamedTuple):
    embed: Callable[[Tensor], Tensor]
    blocks: list[Block]
    norm: Norm
    head: Projection
    # Acts on the fp32 logits.
    finish: Callable[[Tensor], Tensor]
    ropes: list[Rope]
    residual_multiplier: float
    key_heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    def has_sizes(self, width: int, query_heads: int) -> bool:
        """Returns whether all the parts fit each other, which the kernels take on trust."""
        queries, keys = query_heads * self.head_size, self.key_heads * self.head_size

        def have(size: int, *norms: Norm | None) -> bool:
            return all(norm is None or norm.weight.shape == (size,) for norm in norms)

        return (
            have(width, self.norm)
            and [shape[1:] for shape in self.head.shapes] == [(width,)]
            and all(rope.size <= self.head_size for rope in self.ropes)
        ) and all(
            have(width, each.attention_norm, each.attention_output_norm, each.mlp_norm, each.mlp_output_norm)
            and have(self.head_size, each.heads.query_norm, each.heads.key_norm)
            and (each.heads.sinks is None or each.heads.sinks.shape == (query_heads,))
            and each.qkv.shapes in ([(queries + 2 * keys, width)], [(queries, width), *[(keys, width)] * 2])
            and each.out.shapes == [(width, queries)]
            and each.mlp.has_width(width)
            for each in self.blocks
        )


# --- What a device provides


class Stream(NamedTuple):
    """The residual stream [tokens, width], and its norm for the GEMM that comes next."""

    total: Tensor
    normed: Tensor
    norm: Norm
    # If set, `normed` has yet to be divided by this.
    rms: Rms | None = None


class Ops(ABC):
    """The operations of a forward pass on one device. All tensors are contiguous."""

    @abstractmethod
    def embed(self, model: FusedModel, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def add_rms_norm(self, residual: Tensor, update: Update | None, norm: Norm) -> Stream: ...

    @abstractmethod
    def project(self, projection: Projection, stream: Stream, gating: Gating | None = None) -> Tensor:
        """Projects the stream's norm, and applies any gated activation."""

    @abstractmethod
    def project_and_add(self, projection: Projection, update: Update, residual: Tensor, norm: Norm) -> Stream:
        """Does `add_rms_norm`, with the update's rows projected first."""

    @abstractmethod
    def mix(self, mixture: Mixture, stream: Stream) -> Update:
        """Runs the router and the experts on the stream's norm."""

    @abstractmethod
    def decode_attention(self, qkv: Tensor, heads: Heads, cache: LayerCache, length: Tensor) -> Tensor: ...

    @abstractmethod
    def prefill_attention(
        self, qkv: Tensor, heads: Heads, cache: LayerCache, length: int, is_padded: bool
    ) -> Tensor: ...


# --- The forward pass


def forward(
    model: FusedModel,
    ops: Ops,
    tokens: Tensor,
    caches: list[LayerCache],
    attend: Callable[[Tensor, Heads, LayerCache], Tensor],
    last: Tensor | None = None,
) -> Tensor:
    """Returns one row of logits for each sequence of `tokens` [sequences, length].

    For a prompt, `last` holds the index of the token whose logits are wanted.
    """
    blocks, multiplier = model.blocks, model.residual_multiplier
    next_norms = [*(block.attention_norm for block in blocks[1:]), model.norm]
    stream = ops.add_rms_norm(ops.embed(model, tokens), None, blocks[0].attention_norm)
    for block, cache, next_norm in zip(blocks, caches, next_norms, strict=True):
        attended, residual = attend(ops.project(block.qkv, stream), block.heads, cache), stream.total
        if block is blocks[-1] and last is not None:
            # The cache is complete, so the other tokens are done with.
            attended, residual = (
                each.unflatten(0, tokens.shape).index_select(1, last)[:, 0] for each in (attended, residual)
            )
        update = Update(attended, multiplier, block.attention_output_norm)
        stream = ops.project_and_add(block.out, update, residual, block.mlp_norm)

        if isinstance(mlp := block.mlp, Mlp):
            update = Update(ops.project(mlp.gate_up, stream, mlp.gating), multiplier, block.mlp_output_norm)
            stream = ops.project_and_add(mlp.down, update, stream.total, next_norm)
        else:
            update = ops.mix(mlp, stream)._replace(multiplier=multiplier, norm=block.mlp_output_norm)
            stream = ops.add_rms_norm(stream.total, update, next_norm)
    return ops.project(model.head, stream)
