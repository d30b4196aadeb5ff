"""Prefill, and decode steps over a static KV cache that replay as CUDA graphs.

There are two decoders. `FusedDecoder` runs Llama-style blocks on fp4kit's fused kernels, in 9 launches a
block (14 with experts) where transformers needs dozens. `PlainDecoder` runs the model's own code, arranged so
that every step launches the same kernels.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import cache_utils

from fp4kit import nn
from fp4kit.checkpoints.errors import one_line
from fp4kit.core.environment import warn_once
from fp4kit.dispatch import concat, cuda_graphs, fused_ops, get_backend
from fp4kit.dispatch.select import has_cuda_bindings
from fp4kit.models import stacks
from fp4kit.ops.linear import linear
from fp4kit.reference.decode import AttentionLayer, DecodeState
from fp4kit.tensor import FP4Tensor

# --- Prefill, which both decoders leave to the model's own code


# transformers is renaming the argument.
CACHE_ARGUMENTS = ("cache", "past_key_values")


class Prompt(NamedTuple):
    # All are [sequences, length].
    tokens: Tensor
    mask: Tensor
    positions: Tensor

    def run(self, model: Any, cache: Any) -> Tensor:
        """Runs the model on the tokens, and returns the logits that follow the last one."""
        takes = inspect.signature(model.forward).parameters
        options = {next(filter(takes.__contains__, CACHE_ARGUMENTS)): cache, "use_cache": True}
        if "logits_to_keep" in takes:
            options["logits_to_keep"] = 1
        inputs = {"input_ids": self.tokens, "attention_mask": self.mask, "position_ids": self.positions}
        return model(**inputs, **options, return_dict=True).logits[:, -1]


class Prefilled:
    """The state after prefill, from which the decode steps continue."""

    def __init__(self, model: Any, prompt: Prompt) -> None:
        # With no config, the cache keeps the keys that have left a sliding window.
        cache = transformers.DynamicCache()
        self.model, self.prompt_logits = model, prompt.run(model, cache)
        # Each layer's keys and values, [sequences, heads, slots, size].
        self.cached: list[tuple[Tensor, Tensor]] = [(layer.keys, layer.values) for layer in cache.layers]
        self.positions = prompt.positions[:, -1:] + 1
        self._prompt_mask = prompt.mask

    def mask(self, capacity: int) -> Tensor:
        """Returns an attention mask that hides only the prompt's padding. Causality hides unfilled slots."""
        return F.pad(self._prompt_mask, (0, capacity - self._prompt_mask.shape[1]), value=1).contiguous()


# --- CUDA graph capture


Step = Callable[[Tensor], Tensor]


@dataclass
class _GraphResources:
    """The stream and memory pool that a device's graphs share.

    Otherwise cuBLAS would keep a workspace for every stream, and torch would keep every pool.
    """

    stream: torch.cuda.Stream
    # The last graph keeps the pool alive.
    last_graph: torch.cuda.CUDAGraph | None = None


@functools.cache
def _graph_resources(device: torch.device) -> _GraphResources:
    return _GraphResources(torch.cuda.Stream(device))


def _trial_capture(step: Step, tokens: Tensor) -> str | None:
    """Returns why the step cannot be captured, or None if it can. The step does not run.

    It captures through the CUDA driver, because a failed torch capture leaves torch's allocator stuck.
    """
    if torch.version.hip or not has_cuda_bindings():
        return None
    from cuda.bindings import driver as cuda

    from fp4kit.kernels.cuda_driver import call

    stream = torch.cuda.current_stream().cuda_stream
    call(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        step(tokens)
    except RuntimeError as error:
        return one_line(error, 120)
    finally:
        status, graph = cuda.cuStreamEndCapture(stream)
        if status == cuda.CUresult.CUDA_SUCCESS:
            call(cuda.cuGraphDestroy, graph)
    return None


def as_graph(step: Step, tokens: Tensor, may_sync: bool) -> tuple[Tensor, Step]:
    """Takes one step, and returns its logits and the fastest function for further steps.

    That function's result is valid until its next call. `may_sync` says that the step runs unknown code.
    """
    if not tokens.is_cuda:
        return step(tokens), step
    resources, static_tokens = _graph_resources(tokens.device), torch.empty_like(tokens)
    # Unknown code may set things up on its first call, and that must not become part of the graph.
    first = step(tokens) if may_sync else None
    graph, pool = (
        torch.cuda.CUDAGraph(),
        None if resources.last_graph is None else resources.last_graph.pool(),
    )
    cuda_graphs.short_lived.add(graph)
    with torch.cuda.stream(resources.stream):
        if first is not None and (reason := _trial_capture(step, static_tokens)):
            warn_once(f"generate is running without a graph, as a step cannot be captured: {reason}")
            return first, step
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            logits = step(static_tokens)
        finally:
            graph.capture_end()
    resources.last_graph = graph

    # The graph holds only addresses, so `_in_use` keeps the step's tensors alive.
    def replay(tokens: Tensor, _in_use: Step = step) -> Tensor:
        static_tokens.copy_(tokens)
        graph.replay()
        return logits

    return replay(tokens) if first is None else first, replay


# --- Fusing the Linears that read the same input


def is_intercepted(module: torch.nn.Module) -> bool:
    """Returns whether calling the module does more than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def fuse_linears(may_move: Callable[[], bool], *layers: Any) -> Callable[[Tensor], Sequence[Tensor]]:
    """Returns a function that gives each layer's output, from one GEMM if the layers can be fused.

    The first call moves their weights into one allocation, if `may_move()` allows it. The values do not
    change.
    """
    if not (_can_fuse(layers) and (_are_adjacent(layers) or may_move())):
        return lambda x: [layer(x) for layer in layers]
    first, widths = layers[0], [layer.weight.shape[0] for layer in layers]
    bias = None if first.bias is None else torch.cat([layer.bias for layer in layers])
    if type(first) is torch.nn.Linear:
        dense = concat.concat_in_place([layer.weight for layer in layers]).view(sum(widths), -1)
        return lambda x: F.linear(x, dense, bias).split(widths, -1)
    weight = FP4Tensor(concat.concat_weights([layer.weight._packed for layer in layers]), first.weight.dtype)
    options = {"activations": first.activations, "input_scale": first.input_scale}
    return lambda x: linear(x, weight, bias, **options).split(widths, -1)


def _are_adjacent(layers: Sequence[Any]) -> bool:
    return concat.are_adjacent([getattr(layer.weight, "_codes", layer.weight) for layer in layers])


def _can_fuse(layers: Sequence[Any]) -> bool:
    if any(type(layer) is not type(layers[0]) or is_intercepted(layer) for layer in layers):
        return False
    if type(layers[0]) not in (torch.nn.Linear, nn.Linear):
        return False
    if len({(layer.weight.dtype, layer.bias is None) for layer in layers}) > 1:
        return False
    if type(layers[0]) is torch.nn.Linear:
        return all(type(layer.weight) is torch.nn.Parameter for layer in layers)
    scales = (None if layer.input_scale is None else float(layer.input_scale) for layer in layers)
    act_quants = {(layer.activations, scale) for layer, scale in zip(layers, scales, strict=True)}
    return len(act_quants) == 1 and concat.can_concat([layer.weight._packed for layer in layers])


# --- The fused step


ARCHITECTURES = tuple(
    f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "GptOss", "Mixtral", "Qwen3Moe")
)
# The limits of what the decode kernels hold in registers.
MAX_WIDTH, MAX_HEAD_SIZE, MAX_GROUP = 16384, 256, 16
# A sequence's cache is indexed in 32 bits.
MAX_CAPACITY = 2**31 // MAX_HEAD_SIZE


def can_fuse_step(model: Any, max_length: int) -> bool:
    """Returns whether `FusedDecoder` computes the same as the model's own code."""
    kind, config = type(model), model.config
    if kind.__name__ not in ARCHITECTURES or kind is not getattr(transformers, kind.__name__):
        return False
    bypassed = [model, model.model, model.model.norm]
    for block in model.model.layers:
        bypassed += [block, *block.children()]
        bypassed += [getattr(block.self_attn, name, block) for name in ("q_norm", "k_norm")]
        bypassed += [_router_of(block.mlp) or block]
    # Only gpt-oss's layers all say whether they use a sliding window.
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


class FusedBlock(NamedTuple):
    modules: Any
    qkv: Callable[[Tensor], Sequence[Tensor]]
    heads: AttentionLayer
    mlp: Callable[[Tensor], Tensor]


def _router_of(mlp: Any) -> Any:
    """Returns the block's MoE router, or None for a dense block."""
    return getattr(mlp, "router", None) or getattr(mlp, "gate", None)


def _fused_mlp(mlp: Any, kernels: Any, may_move: Callable[[], bool]) -> Callable[[Tensor], Tensor]:
    if (router := _router_of(mlp)) is None:
        gate_and_up = fuse_linears(may_move, mlp.gate_proj, mlp.up_proj)
        return lambda x: mlp.down_proj(kernels.silu_and_mul(*gate_and_up(x)))

    def mix(x: Tensor) -> Tensor:
        logits = kernels.router_logits(x, router.weight, getattr(router, "bias", None))
        renormalises = getattr(router, "norm_topk_prob", True)
        return mlp.experts(x, *kernels.topk_softmax(logits, router.top_k, renormalises))

    return mix


def _fused_block(
    modules: Any, keys: Tensor, values: Tensor, kernels: Any, may_move: Callable[[], bool]
) -> FusedBlock:
    attention = modules.self_attn
    norms = [getattr(attention, name).weight for name in ("q_norm", "k_norm") if hasattr(attention, name)]
    heads = AttentionLayer(keys, values, attention.scaling, *norms)._replace(
        epsilon=attention.config.rms_norm_eps,
        sinks=getattr(attention, "sinks", None),
        window=getattr(attention, "sliding_window", None),
    )
    qkv = fuse_linears(may_move, attention.q_proj, attention.k_proj, attention.v_proj)
    return FusedBlock(modules, qkv, heads, _fused_mlp(modules.mlp, kernels, may_move))


def _has_foreign_code(model: Any) -> bool:
    """Returns whether the model runs code that may sync, as some of transformers' dense experts do."""
    known = type(model).__module__, "transformers.activations", "torch.nn.", "fp4kit."
    return any(
        is_intercepted(each) or stacks.is_stack(each) or not type(each).__module__.startswith(known)
        for each in model.modules()
    )


class FusedDecoder(Prefilled):
    def start(self, tokens: Tensor, capacity: int) -> tuple[Tensor, Step]:
        """Grows the full KV cache to `capacity`, and takes a step."""
        filled = self.cached[0][0].shape[2]
        for index, (keys, values) in enumerate(self.cached):
            padding = 0, 0, 0, capacity - filled
            self.cached[index] = F.pad(keys, padding).contiguous(), F.pad(values, padding).contiguous()
        kernels = fused_ops.decode_kernels(backend := get_backend(tokens.device))
        # The user's own CUDA graphs may hold the weights' addresses.
        may_move = functools.cache(lambda: not cuda_graphs.any_alive())
        blocks = [
            _fused_block(each, *pair, kernels, may_move)
            for each, pair in zip(self.model.model.layers, self.cached, strict=True)
        ]
        length = tokens.new_full((1,), filled, dtype=torch.int32)
        step = functools.partial(self._step, kernels, blocks, length, self.mask(capacity).bool())
        # A self-test syncs too.
        return as_graph(step, tokens, not backend.is_tested or _has_foreign_code(self.model))

    def _step(
        self, kernels: Any, blocks: list[FusedBlock], length: Tensor, visible: Tensor, tokens: Tensor
    ) -> Tensor:
        body, size = self.model.model, blocks[0].heads.keys.shape[-1]
        # A rotary embedding returns the dtype of its first argument.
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


# --- The plain step


# These implementations use the mask on the GPU. FlashAttention reads it on the host.
IMPLEMENTATIONS = ("sdpa", "eager")


def plain_unsupported_reason(model: Any) -> str | None:
    name, takes = type(model).__name__, inspect.signature(model.forward).parameters
    is_usual = "position_ids" in takes and any(argument in takes for argument in CACHE_ARGUMENTS)
    if not (is_usual and model._can_compile_fullgraph and _has_only_keys_and_values(model.config)):
        return f"{name} cannot run on a static cache of keys and values"
    if (implementation := model.config.get_text_config()._attn_implementation) not in IMPLEMENTATIONS:
        return f"its attention is {implementation}, and a graph needs sdpa or eager"
    return None


def _has_only_keys_and_values(config: Any) -> bool:
    kinds = cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer
    return all(type(layer) in kinds for layer in cache_utils.StaticCache(config, 1).layers)


class _ConstantsByKernel(TorchFunctionMode):
    """Creates scalar constants with a kernel. transformers 5.17 uploads one each step, which no graph can."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and isinstance(args[0], (int, float)):
            func, args = torch.full, ((), *args)
        return func(*args, **(kwargs or {}))


class PlainDecoder(Prefilled):
    def start(self, tokens: Tensor, capacity: int) -> tuple[Tensor, Step]:
        """Grows the full KV cache to `capacity`, and takes a step."""
        # A sliding-window cache counts on the host, which a graph would freeze. The mask slides anyway.
        layers, mask = [cache_utils.StaticLayer(capacity) for _ in self.cached], self.mask(capacity)
        for index, layer in enumerate(layers):
            self.cached[index] = layer.update(*self.cached[index])
        cache = cache_utils.Cache(layers)

        def step(tokens: Tensor) -> Tensor:
            with _ConstantsByKernel():
                logits = Prompt(tokens[:, None], mask, self.positions).run(self.model, cache)
            self.positions += 1
            return logits

        return as_graph(step, tokens, may_sync=True)
