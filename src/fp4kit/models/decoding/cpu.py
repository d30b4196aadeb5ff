"""The forward pass on a CPU, launched into a graph. What has no kernel runs in torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.dispatch.cpu import CpuBackend
from fp4kit.kernels.cpu import attention, decode, gemv, launch, router
from fp4kit.kernels.cpu.config import CpuConfig
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.models.decoding.blocks import FusedModel, Mixture, Ops, Stream
from fp4kit.models.decoding.projection import Projection, is_plain_dense, is_plain_packed
from fp4kit.reference import decode as reference
from fp4kit.reference.decode import Heads, LayerCache, Norm, Update
from fp4kit.reference.experts import Gating

# Up to this many tokens of a sequence, the decode kernel attends faster than torch's GEMMs.
FEW_TOKENS = 256


def _mix_in_torch(mixture: Mixture, x: Tensor) -> Tensor:
    logits = reference.dense_linear(x, mixture.router_weight, mixture.router_bias)
    chosen, weights = reference.topk_softmax(logits, mixture.top_k, mixture.renormalizes)
    return mixture.experts(x, chosen, weights).to(x.dtype)


class CpuOps(Ops):
    def __init__(self, backend: CpuBackend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph

    def embed(self, model: FusedModel, tokens: Tensor) -> Tensor:
        return self._graph.call(model.embed, tokens)

    def add_rms_norm(self, residual: Tensor, update: Update | None, norm: Norm) -> Stream:
        return Stream(*decode.add_rms_norm(self._graph, residual, update, norm), norm)

    def _config(self, layer: Any, w: Packed, bias: Tensor | None, x: Tensor, rows: int) -> CpuConfig | None:
        """Returns the kernel for a packed layer's GEMM, if that takes x and its tensors as they are."""
        is_contiguous = all(each is None or each.is_contiguous() for each in (w.codes, w.scales, bias))
        is_plain = is_contiguous and layer.activations is None and w.rotation is None
        return self._backend.graph_config(w, x.dtype, rows) if is_plain else None

    def _launcher(self, layer: Any, x: Tensor) -> Callable[[Tensor], object] | None:
        """Returns a function that launches the layer into a given output, if it has a kernel."""
        if is_plain_dense(layer) and gemv.takes(x, layer.weight, layer.bias):
            return functools.partial(gemv.dense_linear, self._graph, x, layer.weight, layer.bias)
        if not is_plain_packed(layer):
            return None
        chosen = self._config(layer, w := layer.weight._packed, layer.bias, x, len(x))
        return chosen and functools.partial(launch.multiply_in, self._graph, chosen, x, w, layer.bias)

    def _linear(self, projection: Projection, x: Tensor) -> Tensor:
        launchers = [found for layer in projection.layers if (found := self._launcher(layer, x))]
        if len(launchers) < len(projection.layers):
            return self._graph.call(projection, x)
        widths = [len(layer.weight) for layer in projection.layers]
        out = self._graph.empty(len(x), sum(widths), x.dtype)
        for launcher, part in zip(launchers, out.split(widths, 1), strict=True):
            launcher(part)
        return out

    def project(self, projection: Projection, stream: Stream, gating: Gating | None = None) -> Tensor:
        y = self._linear(projection, stream.normed)
        return y if gating is None else decode.gate(self._graph, y, gating)

    def project_and_add(self, projection: Projection, update: Update, residual: Tensor, norm: Norm) -> Stream:
        return self.add_rms_norm(residual, update._replace(rows=self._linear(projection, update.rows)), norm)

    def _expert_gemms(self, mixture: Mixture, x: Tensor) -> list[tuple[Any, Packed, Tensor | None]] | None:
        """Returns the kernel, weight and bias of both grouped GEMMs, if all of the layer has kernels."""
        experts = mixture.experts
        if not (
            mixture.has_plain_fp4_experts
            and isinstance(experts._gating, Gating)
            and experts._output_norm is None
        ):
            return None
        rows = len(x) * mixture.top_k // len(mixture.router_weight)
        parts = [
            (getattr(experts, name)._packed, getattr(experts, f"{name}_bias"))
            for name in experts._input_scales
        ]
        gemms = [(self._config(experts, w, bias, x, rows), w, bias) for w, bias in parts]
        return gemms if all(chosen for chosen, _, _ in gemms) else None

    def mix(self, mixture: Mixture, stream: Stream) -> Update:
        graph, x = self._graph, stream.normed
        if (gemms := self._expert_gemms(mixture, x)) is None:
            return Update(graph.call(functools.partial(_mix_in_torch, mixture), x))
        if gemv.takes(x, weight := mixture.router_weight, bias := mixture.router_bias):
            logits = gemv.dense_linear(graph, x, weight, bias)
        else:
            logits = graph.call(lambda x: F.linear(x, weight, bias), x)
        (rows, offsets, places), weights = router.topk_route(
            graph, x, logits, mixture.top_k, mixture.renormalizes
        )

        def multiply(rows: Tensor, chosen: CpuConfig, w: Packed, bias: Tensor | None) -> Tensor:
            out = graph.empty(len(rows), w.shape[1], rows.dtype)
            launch.multiply_in(graph, chosen, rows, w, bias, out, offsets)
            return out

        gated = decode.gate(graph, multiply(rows, *gemms[0]), mixture.experts._gating)
        return Update(multiply(gated, *gemms[1]), places=places, weights=weights)

    def decode_attention(self, qkv: Tensor, heads: Heads, cache: LayerCache, length: Tensor) -> Tensor:
        return attention.decode_attention(self._graph, qkv, heads, cache, length)

    def prefill_attention(
        self, qkv: Tensor, heads: Heads, cache: LayerCache, length: int, is_padded: bool
    ) -> Tensor:
        if len(qkv) > FEW_TOKENS * len(cache.keys):
            return reference.prefill_attention(qkv, heads, cache, length, is_padded)
        first = torch.tensor([length], dtype=torch.int32, device="cpu")
        return self.decode_attention(qkv, heads, cache, first)
