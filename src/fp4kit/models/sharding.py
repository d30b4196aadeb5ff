"""`shard_model`: tensor parallelism for Llama-style models."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from fp4kit import nn
from fp4kit.checkpoints.errors import abbreviate
from fp4kit.core import checks
from fp4kit.models.structure import Model
from fp4kit.nn import collectives, parallel, slicing
from fp4kit.nn.embedding import Embedding
from fp4kit.nn.experts import PresortedExperts
from fp4kit.nn.parallel import (
    ColumnParallelLinear,
    OneHead,
    ParallelEmbedding,
    ParallelExperts,
    RowParallelLinear,
)
from fp4kit.nn.state import FP4Module

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")


class Limit(NamedTuple):
    """A constraint that one layer puts on the number of ranks."""

    layer: str
    what: str
    # How many indivisible pieces the layer has: heads, experts or blocks of K.
    pieces: int
    # Whether ranks may replicate a piece when there are more ranks than pieces.
    may_repeat: bool = False

    def allows(self, ranks: int) -> bool:
        return self.pieces % ranks == 0 or (self.may_repeat and ranks % self.pieces == 0)


def shard_model(model: Model, mesh: Any) -> Model:
    """Splits a Llama- or Qwen-style model over a device mesh, in place, and returns it.

    Each rank keeps its own attention heads, columns of each MLP, experts and slice of the vocabulary, and
    moves them to its device. All ranks must then make the same calls, and all get the same results. If a
    layer cannot be split, the model is left as it was.

    Args:
        model: from `load_model` or `quantize_model`, the same on every rank, and best on the CPU.
        mesh: a `torch.distributed.DeviceMesh` of one dimension.
    """
    checks.module(model)
    ranks = parallel.share_in(mesh).ranks
    if is_sharded(model):
        raise ValueError("the model is already sharded")
    for name, module in model.named_modules():
        if hasattr(module, "_hf_hook"):
            raise ValueError(f"{name or 'the model'} is placed by a device_map; load the model on one device")
    splits = list(_splits(model))
    limits = [limit for _, _, own in splits for limit in own]
    for limit in limits:
        if not limit.allows(ranks):
            sizes = slicing.divisors(min(each.pieces for each in limits if not each.may_repeat))
            raise slicing.cannot_split(
                *limit[:2], ranks, (n for n in sizes if all(each.allows(n) for each in limits))
            )

    while splits:
        name, split, _ = splits.pop()
        if (replacement := split(model.get_submodule(name), mesh)) is not None:
            model.set_submodule(name, replacement)
    _split_vocabulary(model, mesh)
    whole = [
        name
        for name, each in model.named_modules()
        if isinstance(each, FP4Module) and not name.endswith(".local")
    ]
    if whole:
        warnings.warn(f"fp4kit: every rank keeps all of {abbreviate(whole)}", stacklevel=2)
    return model.to(mesh.device_type)


def is_sharded(model: Module) -> bool:
    return any(isinstance(module, parallel.Sharded) for module in model.modules())


def _splits(model: Module) -> Iterator[tuple[str, Callable[[Any, Any], Module | None], list[Limit]]]:
    """Yields each module to split, the function that splits it, and its limits."""
    has_attention = False
    for name, module in model.named_modules():
        if isinstance(module, nn.Experts):
            # Their own routing or norm is not known to survive a split.
            if isinstance(module, PresortedExperts) or module._output_norm:
                continue
            count = len(module.down_proj)
            yield name, ParallelExperts, [Limit(name, f"{count} experts", count)]
        elif module._modules.keys() >= set(MLP):
            _check_members(name, module, MLP, {})
            yield name, _split_mlp, [_columns_of(f"{name}.down_proj", module.down_proj)]
        elif module._modules.keys() >= set(ATTENTION) and hasattr(module, "head_dim"):
            has_attention = True
            yield name, _split_attention, _attention_limits(name, module)
    if not has_attention:
        raise TypeError(
            f"{type(model).__name__} has no attention with {', '.join(ATTENTION)}, as Llama's has"
        )


def _check_members(
    name: str, module: Any, layers: tuple[str, ...], others: dict[str, tuple[int, ...]]
) -> None:
    """Raises on any parameter that is not known, since it might mix values that the ranks have split."""
    for layer in layers:
        parallel.check_layer(getattr(module, layer), f"{name}.{layer}")
    for member, parameter in module.named_parameters():
        if member.partition(".")[0] not in layers and others.get(member) != parameter.shape:
            raise TypeError(
                f"{name}.{member}, of shape {list(parameter.shape)}, is not known to survive a split"
            )


def _columns_of(name: str, layer: Any) -> Limit:
    k, multiple = layer.in_features, slicing.k_multiple(layer)
    return Limit(name, f"{k} inputs in blocks of {multiple}", k // multiple)


def _head_counts(attention: Any) -> tuple[int, int]:
    return (
        attention.o_proj.in_features // attention.head_dim,
        attention.k_proj.out_features // attention.head_dim,
    )


def _attention_limits(name: str, attention: Any) -> list[Limit]:
    (heads, key_heads), size = _head_counts(attention), attention.head_dim
    _check_members(
        name, attention, ATTENTION, {"q_norm.weight": (size,), "k_norm.weight": (size,), "sinks": (heads,)}
    )
    return [
        Limit(f"{name}.q_proj", f"{heads} heads", heads),
        Limit(f"{name}.k_proj", f"{key_heads} heads", key_heads, may_repeat=True),
        _columns_of(f"{name}.o_proj", attention.o_proj),
    ]


def _split_attention(attention: Any, mesh: Any) -> None:
    (heads, key_heads), share = _head_counts(attention), parallel.share_in(mesh)
    attention.q_proj = ColumnParallelLinear(attention.q_proj, mesh)
    attention.k_proj, attention.v_proj = (
        OneHead(layer, mesh, key_heads) if key_heads < share.ranks else ColumnParallelLinear(layer, mesh)
        for layer in (attention.k_proj, attention.v_proj)
    )
    attention.o_proj = RowParallelLinear(attention.o_proj, mesh)
    for name in attention._modules.keys() & {"q_norm", "k_norm"}:
        collectives.sum_gradients(getattr(attention, name), mesh.get_group())
    if (sinks := getattr(attention, "sinks", None)) is not None:
        attention.sinks = torch.nn.Parameter(slicing.shard_of(sinks, 0, share), sinks.requires_grad)
    heads, key_heads = heads // share.ranks, max(1, key_heads // share.ranks)
    counts = {
        "num_heads": heads,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "num_key_value_groups": heads // key_heads,
    }
    vars(attention).update({name: count for name, count in counts.items() if name in vars(attention)})


def _split_mlp(mlp: Any, mesh: Any) -> None:
    mlp.gate_proj, mlp.up_proj = (
        ColumnParallelLinear(mlp.gate_proj, mesh),
        ColumnParallelLinear(mlp.up_proj, mesh),
    )
    mlp.down_proj = RowParallelLinear(mlp.down_proj, mesh)


def _split_vocabulary(model: Any, mesh: Any) -> None:
    """Shards the embedding and the head where the vocabulary divides evenly. A tied head stays tied."""
    if not hasattr(model, "get_input_embeddings"):
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    is_tied = head is not None and head.weight is embedding.weight
    if type(embedding) in (torch.nn.Embedding, Embedding) and len(embedding.weight) % mesh.size() == 0:
        model.set_submodule(names[embedding], embedding := ParallelEmbedding(embedding, mesh))
    elif is_tied:
        return
    if type(head) in (torch.nn.Linear, nn.Linear) and head.out_features % mesh.size() == 0:
        model.set_submodule(names[head], head := ColumnParallelLinear(head, mesh, gather_output=True))
        if is_tied:
            head.local.weight = embedding.weight
