"""The forward pass on a GPU. Each GEMM takes over as much of the work around it as its tile can."""

from __future__ import annotations

from torch import Tensor

from fp4kit.dispatch import Backend, fused_gemm, fused_ops
from fp4kit.dispatch.fused_gemm import Operands
from fp4kit.dispatch.moe import moe_kernels
from fp4kit.kernels.problem import Fusion
from fp4kit.models.decoding.blocks import FusedModel, Mixture, Ops, Stream
from fp4kit.models.decoding.projection import Projection
from fp4kit.reference.decode import Heads, LayerCache, Norm, Residual, Rms, Update
from fp4kit.reference.experts import Gating


class GpuOps(Ops):
    def __init__(self, backend: Backend) -> None:
        self._kernels, self._moe = fused_ops.decode_kernels(backend), moe_kernels(backend)

    def embed(self, model: FusedModel, tokens: Tensor) -> Tensor:
        return model.embed(tokens)

    def add_rms_norm(self, residual: Tensor, update: Update | None, norm: Norm) -> Stream:
        total, normed = self._kernels.add_rms_norm(residual, update, norm)
        return Stream(total, normed, norm)

    def _normed(self, stream: Stream) -> Tensor:
        """Returns the finished norm, for a consumer that cannot divide by the RMS itself."""
        return (stream if stream.rms is None else self.add_rms_norm(stream.total, None, stream.norm)).normed

    def project(self, projection: Projection, stream: Stream, gating: Gating | None = None) -> Tensor:
        x, operands = stream.normed, projection.operands
        finishing = Fusion(gating, finishes_norm=True)
        if operands and stream.rms and (gemm := fused_gemm.find(x, operands, finishing)):
            return gemm(x, operands, None, stream.rms, None)
        return self._linear(projection, operands, self._normed(stream), gating)

    def _linear(
        self, projection: Projection, operands: Operands | None, x: Tensor, gating: Gating | None
    ) -> Tensor:
        if operands and (gemm := fused_gemm.find(x, operands, Fusion(gating))):
            return gemm(x, operands, None, None, None)
        y = self._kernels.dense_linear(x, *dense) if (dense := projection.dense) else projection(x)
        return y if gating is None else self._moe.gate(y, gating)

    def project_and_add(self, projection: Projection, update: Update, residual: Tensor, norm: Norm) -> Stream:
        x, operands = update.rows, projection.operands
        is_usual = update.norm is None and not norm.offset and norm.weight.dtype == x.dtype
        if operands and is_usual and (gemm := fused_gemm.find(x, operands, Fusion(starts_norm=True))):
            addend = Residual(residual, update.multiplier, norm.weight)
            total, weighted, squares = gemm(x, operands, None, None, addend)
            return Stream(total, weighted, norm, Rms(squares, norm.epsilon))
        rows = self._linear(projection, operands, x, None)
        return self.add_rms_norm(residual, update._replace(rows=rows), norm)

    def mix(self, mixture: Mixture, stream: Stream) -> Update:
        x = self._normed(stream)
        logits = self._kernels.dense_linear(x, mixture.router_weight, mixture.router_bias)
        chosen, weights = self._kernels.topk_softmax(logits, mixture.top_k, mixture.renormalizes)
        if not mixture.has_plain_fp4_experts:
            return Update(mixture.experts(x, chosen, weights).contiguous())
        rows, places = mixture.experts._expert_outputs(self._moe, x, chosen)
        return Update(rows, places=places, weights=weights)

    def decode_attention(self, qkv: Tensor, heads: Heads, cache: LayerCache, length: Tensor) -> Tensor:
        return self._kernels.decode_attention(qkv, heads, cache, length)

    def prefill_attention(
        self, qkv: Tensor, heads: Heads, cache: LayerCache, length: int, is_padded: bool
    ) -> Tensor:
        return self._kernels.prefill_attention(qkv, heads, cache, length, is_padded)
