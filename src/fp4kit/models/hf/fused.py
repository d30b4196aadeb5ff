"""The architectures that generate on fused kernels, and how each maps onto `decoding.blocks`."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from fp4kit.core.formats import DTYPES
from fp4kit.models.decoding.blocks import Block, FusedModel, Mixture, Mlp, Rope
from fp4kit.models.decoding.decoder import Prompt
from fp4kit.models.decoding.projection import Projection
from fp4kit.models.decoding.survey import is_intercepted
from fp4kit.reference.decode import Heads, Norm
from fp4kit.reference.experts import GATINGS, GELU_TANH

# --- The records


@dataclass(frozen=True)
class Architecture:
    """Where an architecture differs from Llama. Each string is the name of an attribute.

    QK norms, sinks, biases and partial RoPE need no entry, since a layer that has them shows it.
    """

    # In the model: what holds the embedding, the layers, the final norm and the rotary embedding.
    body: str = "model"
    # In a layer: the norms before and after attention, and before and after the MLP.
    norms: tuple[str, str | None, str, str | None] = (
        "input_layernorm",
        None,
        "post_attention_layernorm",
        None,
    )
    # What is added to each norm's weight, and the name of its epsilon.
    norm_offset: float = 0.0
    epsilon: str = "variance_epsilon"
    # In attention, and in the MLP.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    router: str | None = None
    # Which layers have the config's `sliding_window`: all, or those that its `layer_types` say.
    window: Literal["all", "by type"] | None = None
    # Whether sliding and full layers each have a RoPE of their own.
    has_rope_per_layer_type: bool = False
    # In the config.
    embedding_multiplier: str | None = None
    residual_multiplier: str | None = None
    logits_divisor: str | None = None
    logits_cap: str | None = None


_GEMMA_3 = Architecture(
    norms=(
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    norm_offset=1.0,
    epsilon="eps",
    window="by type",
    has_rope_per_layer_type=True,
)
ARCHITECTURES = {
    "LlamaForCausalLM": Architecture(),
    "MistralForCausalLM": Architecture(window="all"),
    "MixtralForCausalLM": Architecture(window="all", router="gate"),
    "Qwen2ForCausalLM": Architecture(window="by type"),
    "Qwen3ForCausalLM": Architecture(window="by type"),
    "Qwen3MoeForCausalLM": Architecture(window="all", router="gate"),
    "GptOssForCausalLM": Architecture(window="by type", router="router"),
    "Gemma3ForCausalLM": replace(_GEMMA_3, logits_cap="final_logit_softcapping"),
    "Gemma3ForConditionalGeneration": replace(_GEMMA_3, body="model.language_model"),
    "Phi3ForCausalLM": Architecture(
        qkv=("qkv_proj",), gate_up=("gate_up_proj",), activation="activation_fn", window="all"
    ),
    "GraniteForCausalLM": Architecture(
        embedding_multiplier="embedding_multiplier",
        residual_multiplier="residual_multiplier",
        logits_divisor="logits_scaling",
    ),
}
# By the name of the activation's class.
ACTIVATIONS = {
    "SiLU": GATINGS["silu"],
    "SiLUActivation": GATINGS["silu"],
    "GELUTanh": GELU_TANH,
    "NewGELUActivation": GELU_TANH,
}
# All of these compute ordinary attention. A function that the user has registered may not.
IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention", "flex_attention", "kernels-community/")

# --- Whether a model computes what its record says

# Where the activations and dropout come from.
SHARED_SOURCES = ("transformers.activations", "torch.nn.modules.activation", "torch.nn.modules.dropout")
# The attributes that make a module random in training mode.
NOISE = ("attention_dropout", "p", "jitter_noise")
# The limits of what the GPU's kernels hold in registers, and of the CPU's vectors.
MAX_WIDTH, MAX_HEAD_SIZE, MAX_GROUP, HEAD_MULTIPLE = 16384, 256, 16, 8
# A head's cache is indexed in 32 bits, and rounded up by at most an eighth.
MAX_SLOTS = 2**30 // MAX_HEAD_SIZE


def _router_of(mlp: Any, record: Architecture) -> Any:
    """Returns the layer's MoE router, or None for a dense layer."""
    return record.router and getattr(mlp, record.router, None)


def _bypassed(model: Any, body: Any, record: Architecture) -> Iterator[Any]:
    """Yields the modules whose work the kernels do, without calling them."""
    yield from (model, model.model, body, body.norm)
    for layer in body.layers:
        attention, mlp = layer.self_attn, layer.mlp
        yield from layer.children()
        yield from (getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name))
        yield _router_of(mlp, record) or getattr(mlp, record.activation, mlp)


def _is_stock(module: Any, sources: tuple[str, ...]) -> bool:
    """Returns whether the module does just what transformers' own does in eval mode."""
    kind, tensors = type(module), module.parameters(recurse=False)
    return (
        kind.__module__ in sources
        and kind.forward.__module__ in sources
        and not is_intercepted(module)
        and not (module.training and any(getattr(module, name, 0) for name in NOISE))
        and all(type(each) is torch.nn.Parameter and each.is_contiguous() for each in tensors)
    )


def _is_as_recorded(model: Any, body: Any, record: Architecture, dtype: torch.dtype) -> bool:
    config, layers, sources = body.config, body.layers, (type(model).__module__, *SHARED_SOURCES)
    # The layers come first, as one of another kind has other parts.
    modules = itertools.chain(layers, _bypassed(model, body, record))
    if getattr(config, "is_heterogeneous", False) or not all(_is_stock(each, sources) for each in modules):
        return False
    routers = [router for layer in layers if (router := _router_of(layer.mlp, record))]
    activations = [
        getattr(layer.mlp, record.activation) for layer in layers if not _router_of(layer.mlp, record)
    ]
    dense = [each for each in (*body.modules(), model.lm_head) if type(each) is torch.nn.Linear]
    return (
        len(layers) == config.num_hidden_layers
        and all(type(each).__name__ in ACTIVATIONS for each in activations)
        and all(tensor.dtype == dtype for each in (*routers, *dense) for tensor in each.parameters())
        and all(layer.self_attn.is_causal for layer in layers)
        and getattr(config, "is_causal", True)
        and not getattr(config, "attn_logit_softcapping", None)
        and config._attn_implementation.startswith(IMPLEMENTATIONS)
        and "dynamic" not in str(body.rotary_emb.rope_type)
    )


def _fits_the_kernels(body: Any) -> bool:
    config, sizes = body.config, {layer.self_attn.head_dim for layer in body.layers}
    return (
        len(sizes) == 1
        and all(size <= MAX_HEAD_SIZE and size % HEAD_MULTIPLE == 0 for size in sizes)
        and config.hidden_size <= MAX_WIDTH
        and config.num_attention_heads <= MAX_GROUP * config.num_key_value_heads
        and all(parameter.dtype in DTYPES for parameter in body.parameters())
    )


def uses_long_rope(model: Any, prompt: Prompt) -> tuple[bool, bool]:
    """Returns whether the prompt has LongRoPE's long angles, and whether the last step could.

    Changing over alters the angles of every token, and so spoils the cache.
    """
    stated = model.config.get_text_config().rope_parameters
    for each in (stated, *(value for value in stated.values() if isinstance(value, dict))):
        if each.get("rope_type") == "longrope":
            room = each["original_max_position_embeddings"] - int(prompt.positions.max())
            return room <= 0, room <= prompt.max_slots - prompt.tokens.shape[1]
    return False, False


# --- Describing a model


def _norm(module: Any, record: Architecture) -> Any:
    return module and Norm(module.weight, getattr(module, record.epsilon), record.norm_offset)


def _mlp(mlp: Any, record: Architecture) -> Mlp | Mixture:
    if router := _router_of(mlp, record):
        renormalizes = getattr(router, "norm_topk_prob", True)
        return Mixture(router.weight, getattr(router, "bias", None), router.top_k, renormalizes, mlp.experts)
    gate_up = Projection(*(getattr(mlp, name) for name in record.gate_up))
    gating = ACTIVATIONS[type(getattr(mlp, record.activation)).__name__]
    return Mlp(gate_up, gating, Projection(mlp.down_proj))


def _block(layer: Any, rope: int, record: Architecture) -> Block:
    attention = layer.self_attn
    before, after, before_mlp, after_mlp = (
        _norm(name and getattr(layer, name), record) for name in record.norms
    )
    query_norm, key_norm = (_norm(getattr(attention, name, None), record) for name in ("q_norm", "k_norm"))
    config, index = attention.config, attention.layer_idx
    slides = record.window == "all" or (record.window and config.layer_types[index] == "sliding_attention")
    window = config.sliding_window if slides else None
    heads = Heads(attention.scaling, query_norm, key_norm, getattr(attention, "sinks", None), window)
    qkv = Projection(*(getattr(attention, name) for name in record.qkv))
    out, mlp = Projection(attention.o_proj), _mlp(layer.mlp, record)
    return Block(before, qkv, heads, rope, out, after, before_mlp, mlp, after_mlp)


def _rope(rotary: Any, *layer_type: str) -> Rope:
    half = len(getattr(rotary, "_".join((*layer_type, "inv_freq"))))

    def angles(positions: Tensor) -> Tensor:
        # It returns the dtype of its first argument. gpt-oss gives each angle once, and the others twice.
        cos, sin = rotary(positions.new_empty(0, dtype=torch.float32), positions, *layer_type)
        return torch.cat((cos[..., :half], sin[..., :half]), -1)

    return Rope(2 * half, angles)


def _embed(embedding: Callable[[Tensor], Tensor], multiplier: float, tokens: Tensor) -> Tensor:
    rows = embedding(tokens).flatten(0, 1).contiguous()
    return rows if multiplier == 1 else rows * multiplier


def _finish(divisor: float, cap: float | None, logits: Tensor) -> Tensor:
    logits = logits if divisor == 1 else logits / divisor
    return logits if cap is None else (logits / cap).tanh() * cap


def describe(model: Any) -> FusedModel | None:
    """Returns the model as the fused kernels take it, or None if they would not compute what it does."""
    name = type(model).__name__
    if (record := ARCHITECTURES.get(name)) is None or type(model) is not getattr(transformers, name):
        return None
    body = operator.attrgetter(record.body)(model)
    config, dtype = body.config, next(body.embed_tokens.parameters()).dtype
    if not (_is_as_recorded(model, body, record, dtype) and _fits_the_kernels(body)):
        return None

    def setting(name: str | None, default: Any) -> Any:
        return default if name is None else getattr(config, name)

    kinds: list[tuple[str, ...]] = [()] * len(body.layers)
    if record.has_rope_per_layer_type:
        kinds = [(each,) for each in config.layer_types]
    distinct = list(dict.fromkeys(kinds))
    described = FusedModel(
        embed=functools.partial(_embed, body.embed_tokens, setting(record.embedding_multiplier, 1)),
        blocks=[
            _block(layer, distinct.index(each), record)
            for layer, each in zip(body.layers, kinds, strict=True)
        ],
        norm=_norm(body.norm, record),
        head=Projection(model.lm_head),
        finish=functools.partial(
            _finish, setting(record.logits_divisor, 1), setting(record.logits_cap, None)
        ),
        ropes=[_rope(body.rotary_emb, *each) for each in distinct],
        residual_multiplier=float(setting(record.residual_multiplier, 1)),
        key_heads=config.num_key_value_heads,
        head_size=body.layers[0].self_attn.head_dim,
        dtype=dtype,
        device=body.norm.weight.device,
    )
    return described if described.has_sizes(config.hidden_size, config.num_attention_heads) else None
