"""A step of Llama and its like in nine launches a block, or fourteen with experts, in place of dozens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from fp4kit.dispatch import cuda_graphs, fused_ops, get_backend
from fp4kit.models import stacks
from fp4kit.models.hf.decoding.graph import Step, as_graph
from fp4kit.models.hf.decoding.prompt import Prefilled
from fp4kit.models.hf.decoding.siblings import is_intercepted, together
from fp4kit.reference.decode import AttentionLayer, DecodeState

ARCHITECTURES = tuple(
    f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "GptOss", "Mixtral", "Qwen3Moe")
)
# What the kernels hold in registers.
MAX_WIDTH, MAX_HEAD_SIZE, MAX_GROUP = 16384, 256, 16
# A sequence's cache is indexed in 32 bits.
MAX_CAPACITY = 2**31 // MAX_HEAD_SIZE


def suits(model: Any, max_length: int) -> bool:
    """Whether the step below is what the model's own code computes."""
    kind, config = type(model), model.config
    if kind.__name__ not in ARCHITECTURES or kind is not getattr(transformers, kind.__name__):
        return False
    bypassed = [model, model.model, model.model.norm]
    for block in model.model.layers:
        bypassed += [block, *block.children()]
        bypassed += [getattr(block.self_attn, name, block) for name in ("q_norm", "k_norm")]
        bypassed += [_router_of(block.mlp) or block]
    # The others' layers do not all say whether they slide.
    window = None if config.model_type == "gpt_oss" else getattr(config, "sliding_window", None)
    return (
        all(type(each).__module__ == kind.__module__ and not is_intercepted(each) for each in bypassed)
        and not any(is_intercepted(getattr(block.mlp, "act_fn", block)) for block in model.model.layers)
        and not torch.is_autocast_enabled(model.device.type)
        and len(model.model.layers) == config.num_hidden_layers
        and config.hidden_act == "silu"
        and max_length <= min(window or max_length, MAX_CAPACITY)
        and config.hidden_size <= MAX_WIDTH
        and model.model.layers[0].self_attn.head_dim <= MAX_HEAD_SIZE
        and config.num_attention_heads <= MAX_GROUP * config.num_key_value_heads
        and fused_ops.decode_kernels(get_backend(model.device)) is not None
    )


class Block(NamedTuple):
    modules: Any
    qkv: Callable[[Tensor], Sequence[Tensor]]
    heads: AttentionLayer
    mlp: Callable[[Tensor], Tensor]


def _router_of(mlp: Any) -> Any:
    """None, for a dense block."""
    return getattr(mlp, "router", None) or getattr(mlp, "gate", None)


def _mlp(mlp: Any, kernels: Any, may_move: Callable[[], bool]) -> Callable[[Tensor], Tensor]:
    if (router := _router_of(mlp)) is None:
        gate_and_up = together(may_move, mlp.gate_proj, mlp.up_proj)
        return lambda x: mlp.down_proj(kernels.silu_and_mul(*gate_and_up(x)))

    def mix(x: Tensor) -> Tensor:
        logits = kernels.router_logits(x, router.weight, getattr(router, "bias", None))
        renormalises = getattr(router, "norm_topk_prob", True)
        return mlp.experts(x, *kernels.topk_softmax(logits, router.top_k, renormalises))

    return mix


def _block(modules: Any, keys: Tensor, values: Tensor, kernels: Any, may_move: Callable[[], bool]) -> Block:
    attention = modules.self_attn
    norms = [getattr(attention, name).weight for name in ("q_norm", "k_norm") if hasattr(attention, name)]
    heads = AttentionLayer(keys, values, attention.scaling, *norms)._replace(
        epsilon=attention.config.rms_norm_eps,
        sinks=getattr(attention, "sinks", None),
        window=getattr(attention, "sliding_window", None),
    )
    qkv = together(may_move, attention.q_proj, attention.k_proj, attention.v_proj)
    return Block(modules, qkv, heads, _mlp(modules.mlp, kernels, may_move))


def _has_foreign_code(model: Any) -> bool:
    """Some of transformers' ways of running dense experts wait for the GPU."""
    known = type(model).__module__, "transformers.activations", "torch.nn.", "fp4kit."
    return any(
        is_intercepted(each) or stacks.is_stack(each) or not type(each).__module__.startswith(known)
        for each in model.modules()
    )


class FusedDecoder(Prefilled):
    def start(self, tokens: Tensor, capacity: int) -> tuple[Tensor, Step]:
        """Moves the cache, which is full, into a larger one, and takes a step."""
        filled = self.cached[0][0].shape[2]
        for index, (keys, values) in enumerate(self.cached):
            room = 0, 0, 0, capacity - filled
            self.cached[index] = F.pad(keys, room).contiguous(), F.pad(values, room).contiguous()
        kernels = fused_ops.decode_kernels(backend := get_backend(tokens.device))
        # A graph of the user's may hold the weights' addresses.
        may_move = functools.cache(lambda: not cuda_graphs.any_alive())
        blocks = [
            _block(each, *pair, kernels, may_move)
            for each, pair in zip(self.model.model.layers, self.cached, strict=True)
        ]
        length = tokens.new_full((1,), filled, dtype=torch.int32)
        step = functools.partial(self._step, kernels, blocks, length, self.mask(capacity).bool())
        # A self-check syncs too.
        return as_graph(step, tokens, not backend.is_tested or _has_foreign_code(self.model))

    def _step(
        self, kernels: Any, blocks: list[Block], length: Tensor, visible: Tensor, tokens: Tensor
    ) -> Tensor:
        body, size = self.model.model, blocks[0].heads.keys.shape[-1]
        # A rotary embedding answers in the dtype of its first argument.
        cos, sin = body.rotary_emb(tokens.new_empty(0, dtype=torch.float32), self.positions)
        # gpt-oss gives each angle once, and the others twice.
        angles = (
            each[:, 0].repeat(1, 2) if each.shape[-1] < size else each[:, 0].contiguous()
            for each in (cos, sin)
        )
        context = DecodeState(length, visible, *angles)
        residual, update = body.embed_tokens(tokens), None

        def normalised(update: Tensor | None, norm: Any) -> Tensor:
            nonlocal residual
            residual, rows = kernels.fused_add_rms_norm(residual, update, norm.weight, norm.variance_epsilon)
            return rows

        for modules, qkv, heads, mlp in blocks:
            q, k, v = qkv(normalised(update, modules.input_layernorm))
            update = modules.self_attn.o_proj(kernels.decode_attention(q, k, v, heads, context))
            update = mlp(normalised(update, modules.post_attention_layernorm))
        logits = self.model.lm_head(normalised(update, body.norm))
        length += 1
        self.positions += 1
        return logits
