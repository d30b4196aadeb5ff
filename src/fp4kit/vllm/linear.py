"""The method that runs one of vLLM's linear layers, or its output head, on an FP4 weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import ModelWeightParameter

from fp4kit.checkpoints import Scheme
from fp4kit.checkpoints.dialects.base import PartNames
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS
from fp4kit.nn import Linear
from fp4kit.vllm import operators
from fp4kit.vllm.engine import Engine, refusal
from fp4kit.vllm.parts import Loader, Parts, plain_parameter


@register_weight_loader_v2_supported_method
class Fp4kitLinearMethod(LinearMethodBase):
    """Each matrix of a fused layer keeps its own global scale, where vLLM's methods keep only the largest."""

    def __init__(self, engine: Engine, prefix: str, names: PartNames, scheme: Scheme) -> None:
        self.engine, self.parts = engine, Parts(prefix, names, FORMATS[scheme.format])
        self.rotation, self.activations = scheme.fused_rotation, engine.activations_for(scheme)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        parts, k = self.parts, input_size_per_partition
        self.heights, self.dtype = list(output_partition_sizes), params_dtype
        self.n, self.handle_name = sum(self.heights), parts.names.codes
        if k % (multiple := ActQuant(self.activations, self.rotation).k_multiple(parts.format.name)):
            what = f"{parts.label} with {k} inputs on each rank, in blocks of {multiple}"
            raise refusal(what, "choose a smaller --tensor-parallel-size, or other activations")

        def sharded(data: Tensor, loader: Loader) -> torch.nn.Parameter:
            return ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=loader)

        parts.create(layer, (self.n, k), sharded, attributes["weight_loader"])
        if parts.format.has_global_scale:
            self.shard_ids = getattr(layer, "shard_ids", ("q", "k", "v"))
            unloaded = torch.full((len(self.heights),), torch.nan, dtype=torch.float32)
            parts.register(
                layer, parts.names.global_scale, plain_parameter(unloaded, self._load_global_scale)
            )

    def _load_global_scale(
        self, param: Tensor, loaded_weight: Tensor, shard_id: str | int | tuple[int, ...] | None = None
    ) -> None:
        """A checkpoint's matrix is one of the layer's, a run of them, or all of them."""
        if loaded_weight.numel() != 1:
            cause = f"must hold one scale, got shape {list(loaded_weight.shape)}"
            raise self.parts.error(self.parts.names.global_scale, cause)
        index = self.shard_ids.index(shard_id) if isinstance(shard_id, str) else shard_id
        param.data[list(index) if isinstance(index, tuple) else index] = loaded_weight.item()

    def process_weights_after_loading(self, layer: Any) -> None:
        taken = self.parts.take(layer, self.engine.has_dummy_weights)
        weight = self.parts.to_weight(*taken, self.heights, self.rotation, self.dtype)
        empty = torch.nn.Linear(weight.shape[1], self.n, bias=False, device="meta")
        self.fp4 = Linear._adopt(empty, weight, self.activations)
        if _adds_bias(layer):
            self.fp4.bias = plain_parameter(layer.bias.data)
        layer.register_parameter(self.handle_name, operators.handle_for(self.fp4, weight))
        self.engine.warm_up(self.fp4)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return operators.run_linear(getattr(layer, self.handle_name), x, bias, self.n)


def _adds_bias(layer: Any) -> bool:
    """Whether vLLM will pass the bias to `apply`, which selects other kernels."""
    is_added_elsewhere = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    return layer.bias is not None and not (is_added_elsewhere or getattr(layer, "skip_bias_add", False))
