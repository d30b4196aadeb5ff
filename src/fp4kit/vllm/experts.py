"""The method that runs one rank's share of vLLM's routed experts as an `fp4kit.nn.Experts`.

vLLM routes, runs any shared experts, and sums over the ranks. It calls the gate and up projections w1 and w3,
their stack w13, and the down projection w2.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation

from fp4kit.checkpoints import Scheme
from fp4kit.checkpoints.dialects import GptOss
from fp4kit.checkpoints.dialects.base import PartNames
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS
from fp4kit.kernels.problem import ceil_div
from fp4kit.nn.experts import CustomGating, Experts, UngatedExperts
from fp4kit.reference.experts import GATINGS, Gating
from fp4kit.vllm import operators
from fp4kit.vllm.engine import Engine, refusal
from fp4kit.vllm.parts import Loader, Parts, plain_parameter

STACKS = ("w13_", "w2_")
# The activations that fp4kit has no kernel for, and that vLLM runs with no parameters.
PLAIN_ACTIVATIONS = ("gelu", "gelu_tanh", "silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul")
# This gathers every rank's tokens before the experts. The others hand them to a kernel of vLLM's own.
ALL2ALL_BACKEND = "allgather_reducescatter"


class Fp4kitExpertsMethod(FusedMoEMethodBase):
    """Takes a scheme for each of the two stacks. They differ at most in their rotations."""

    def __init__(self, engine: Engine, layer: Any, names: PartNames, schemes: Sequence[Scheme]) -> None:
        super().__init__(layer.moe_config)
        self.engine, self.label, self.gating = engine, layer.layer_name, _gating_of(layer)
        self.stacks = [
            Parts(self.label, names, FORMATS[scheme.format], stack)
            for stack, scheme in zip(STACKS, schemes, strict=True)
        ]
        self.rotations = [scheme.input_rotation for scheme in schemes]
        self.activations, self.handle_name = engine.activations_for(schemes[0]), STACKS[1] + names.codes
        # gpt-oss's loader gives ranks whole blocks, if this says that the weights are MXFP4.
        self.weight_dtype = schemes[0].format
        self.is_gpt_oss = engine.config.model_config.hf_config.model_type == GptOss.model_type
        self._refuse_unsupported()

    def _refuse_unsupported(self) -> None:
        parallel, lora = self.moe.moe_parallel_config, self.engine.config.lora_config
        if parallel.enable_eplb:
            raise refusal("moving experts between ranks", "leave out --enable-eplb")
        if parallel.use_all2all_kernels and (backend := parallel.all2all_backend) != ALL2ALL_BACKEND:
            raise refusal(f"--all2all-backend {backend}", f"pass --all2all-backend {ALL2ALL_BACKEND}")
        if parallel.use_ep and self.is_gpt_oss and self.engine.config.quant_config.get_name() == "quark":
            raise refusal("--enable-expert-parallel for Quark's gpt-oss", "vLLM's loader cannot split it")
        own_names = {self.label, self.label.rpartition(".")[2]}
        if lora and (lora.target_modules is None or own_names & set(lora.target_modules)):
            advice = "name the dense layers with --lora-target-modules, such as qkv_proj o_proj"
            raise refusal(f"LoRA adapters on the experts of {self.label}", advice)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        block = self.stacks[1].format.block_size if self.is_gpt_oss else 1
        return hidden_size, ceil_div(intermediate_size_per_partition, block) * block

    # Loading

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        room, loader, self.dtype = intermediate_size_per_partition, attributes["weight_loader"], params_dtype
        # If the ranks take whole blocks, the last has room to spare.
        self.width = min(room, self.moe.intermediate_size - self.moe.tp_rank * room)
        self.matrices = 2 if self.moe.is_act_and_mul else 1
        shapes = (num_experts, self.matrices * room, hidden_size), (num_experts, hidden_size, room)
        for parts, shape, rotation in zip(self.stacks, shapes, self.rotations, strict=True):
            multiple = ActQuant(self.activations, rotation).k_multiple(parts.format.name)
            if shape[2] % multiple or self.width <= 0:
                what = f"{self.label} with {shape[2]} inputs on each rank, in blocks of {multiple}"
                raise refusal(what, "pass --enable-expert-parallel, or a smaller --tensor-parallel-size")
            blocks = functools.partial(plain_parameter, quant_method="block")
            parts.create(layer, shape, blocks, functools.partial(self._load_blocks, layer, loader))
            if parts.format.has_global_scale:
                count = (num_experts, self.matrices) if parts is self.stacks[0] else (num_experts,)
                unloaded = torch.full(count, torch.nan, dtype=torch.float32)
                scales = plain_parameter(unloaded, loader, quant_method="tensor")
                parts.register(layer, parts.names.global_scale, scales)
            if self.moe.has_bias:
                bias = plain_parameter(torch.zeros(shape[:2], dtype=params_dtype), loader)
                layer.register_parameter(f"{parts.prefix}bias", bias)

    def _load_blocks(
        self, layer: Any, loader: Loader, param: Tensor, values: Tensor, *where: Any, **named: Any
    ) -> Any:
        """Llama 4's loader passes ModelOpt's scales whole: for all experts, and for gate and up together."""
        shard, count = named.get("shard_id"), self.moe.num_experts
        if shard is None or values.dim() != 3:
            return loader(param, values, *where, **named)
        if len(values) == count and layer.expert_map is not None:
            [local] = (layer.expert_map.cpu() >= 0).nonzero(as_tuple=True)
            values, named["expert_id"] = values.view(torch.uint8)[local].view(values.dtype), int(local[0])
        is_fused = shard == "w1" and values.shape[1] == 2 * self.moe.intermediate_size
        halves = zip(("w1", "w3"), values.chunk(2, 1), strict=True) if is_fused else [(shard, values)]
        for name, half in halves:
            is_loaded = loader(param, half, *where, **{**named, "shard_id": name})
        return is_loaded

    def process_weights_after_loading(self, layer: Any) -> None:
        (first, second), is_dummy, width = self.stacks, self.engine.has_dummy_weights, self.width
        codes, scales, multipliers = first.take(layer, is_dummy)
        rows, heights = self.matrices * width, [width] * self.matrices
        used = codes[:, :rows], scales[:, :rows]
        w13 = first.to_weight(*used, multipliers, heights, self.rotations[0], self.dtype)
        codes, scales, multipliers = second.take(layer, is_dummy)
        used = codes[..., : width // 2], scales[..., : width // second.format.block_size]
        w2 = second.to_weight(*used, multipliers, [codes.shape[1]], self.rotations[1], self.dtype)

        kind, module = Experts if self.moe.is_act_and_mul else UngatedExperts, torch.nn.Module()
        if self.moe.has_bias:
            module.gate_up_proj_bias = plain_parameter(layer.w13_bias.data[:, :rows].contiguous())
            module.down_proj_bias = plain_parameter(layer.w2_bias.data)
        self.fp4 = kind._adopt(module, (w13, w2), self.gating, self.activations)
        layer.register_parameter(self.handle_name, operators.handle_for(self.fp4, w2))
        self.engine.warm_up(self.fp4, self.moe.experts_per_token, self.moe.dp_size * self.moe.pcp_size)

    # Running

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """vLLM 0.26 asks this, and gathers the ranks' tokens itself if it gets None."""
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        chosen, weights = topk_ids.int(), topk_weights.float()
        if layer.expert_map is not None:
            # The map gives -1 for another rank's expert, and a row of padding may have -1 already.
            chosen = layer.expert_map[chosen].where(chosen >= 0, -1)
        if layer.apply_router_weight_on_input:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        return operators.run_experts(getattr(layer, self.handle_name), x, chosen, weights)


def _gating_of(layer: Any) -> Gating | CustomGating:
    activation, limit = layer.activation, layer.swiglu_limit
    if layer.apply_router_weight_on_input and layer.top_k > 1:
        what = f"weighting the inputs of {layer.top_k} experts in {layer.layer_name}"
        raise refusal(what, "as in Llama 4, a token can take only one")
    if activation.value == "swigluoai":
        return GATINGS["gpt-oss"]
    if activation.value == "silu":
        return Gating(limit=limit or math.inf)
    if activation.value == "swigluoai_uninterleave":
        return Gating(False, layer.swiglu_alpha or 1.0, limit, layer.swiglu_beta or 0.0)
    if activation.value not in PLAIN_ACTIVATIONS or limit is not None:
        what = f"the activation {activation.value} in {layer.layer_name}"
        raise refusal(what, "serve this model without --quantization")
    return _activation_of_vllm(activation)


@functools.cache
def _activation_of_vllm(activation: Any) -> CustomGating:
    def activate(module: Experts, rows: Tensor) -> Tensor:
        out = rows.new_empty((len(rows), module.down_proj._shape[2]))
        apply_moe_activation(activation, out, rows)
        return out

    return activate
