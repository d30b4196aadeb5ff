"""`warm_up`: compiles, self-tests and plans all that a model's FP4 layers can run, ahead of their calls."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp4kit.core import checks
from fp4kit.dispatch import get_backend
from fp4kit.nn.embedding import Embedding
from fp4kit.nn.experts import Experts, PresortedExperts
from fp4kit.nn.linear import Linear
from fp4kit.nn.parallel import ParallelExperts, RowParallelLinear
from fp4kit.ops.linear import explain
from fp4kit.tensor import QuantizedTensor


def warm_up(
    model: torch.nn.Module, max_tokens: int, *, top_k: int | None = None, dtype: torch.dtype | None = None
) -> None:
    """Prepares a model's FP4 layers, so that no call of up to `max_tokens` tokens compiles or self-tests.

    It is never needed for speed or for a right result. It only moves the first calls' delays to start-up.

    Args:
        model: any module that is or holds `fp4kit.nn` layers, on the device where it will run.
        max_tokens: the most tokens in one call, over the whole batch.
        top_k: the experts that each token is sent to. By default it is the `top_k` of each layer's router.
        dtype: the dtype of the layers' inputs. By default it is the weights'.
    """
    checks.module(model)
    _check_count(max_tokens, "max_tokens")
    if top_k is not None:
        _check_count(top_k, "top_k")
    if dtype is not None:
        checks.float_dtype(dtype, "dtype")

    # Layers of one kind run the same kernels, so one stands for all.
    distinct: dict[object, tuple[Linear | Experts, torch.nn.Module, int]] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, (Linear, Experts)):
            parent = model.get_submodule(name.rpartition(".")[0])
            choices = (top_k or _top_k_of(model, name)) if isinstance(layer, Experts) else 1
            distinct[kind_of(layer), type(parent), choices] = layer, parent, choices
    if not distinct:
        raise ValueError(f"the {type(model).__name__} has no FP4 layers to warm up")

    with torch.no_grad():
        for embedding in (each for each in model.modules() if isinstance(each, Embedding)):
            for index_dtype in (torch.int32, torch.int64):
                embedding(torch.zeros(1, 1, dtype=index_dtype, device=embedding.weight.device))
        for layer, parent, choices in distinct.values():
            first = _weights_of(layer)[0]
            if first.is_cpu:
                _plan(layer, max_tokens * _rows_per_token(layer, choices), dtype or first.dtype)
            elif isinstance(layer, Experts):
                _run_experts(layer, parent, max_tokens, choices, dtype or first.dtype)
            else:
                _run_linear(layer, parent, max_tokens, dtype or first.dtype)


def kind_of(layer: Linear | Experts) -> object:
    """Returns all that the choice of a layer's kernels depends on, other than its input."""

    def describe(tensor: Tensor) -> object:
        if not isinstance(tensor, QuantizedTensor):
            return tensor.dtype, tensor.shape
        return tensor._constants, tensor.device, getattr(tensor.global_scale, "shape", None)

    tensors = (*layer.named_parameters(), *layer.named_buffers())
    options = type(layer), layer.activations, getattr(layer, "_gating", None)
    return options, tuple((name, describe(tensor)) for name, tensor in tensors)


def _check_count(value: object, name: str) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if not 1 <= value <= checks.MAX_EXTENT:
        raise ValueError(f"{name} must be from 1 to 2^30, got {value}")


def _weights_of(layer: Linear | Experts) -> list[QuantizedTensor]:
    return [getattr(layer, name) for name in layer._input_scales]


def _top_k_of(model: torch.nn.Module, name: str) -> int:
    """Returns the `top_k` of a module beside the experts, which is where transformers' routers keep it."""
    block = model.get_submodule(name.removesuffix(".local").rpartition(".")[0])
    for module in block.modules():
        if isinstance(top_k := getattr(module, "top_k", None), int):
            return top_k
    raise ValueError(f"no router says how many experts of {name or 'the layer'} a token takes; pass top_k")


def _rows_per_token(layer: Linear | Experts, top_k: int) -> int:
    return layer.down_proj._shape[0] if isinstance(layer, PresortedExperts) else top_k


def _token_counts(device: torch.device, max_tokens: int, rows_per_token: int = 1) -> Iterator[int]:
    """Yields one number of tokens for each range of M that has a plan of its own."""
    backend, tokens = get_backend(device), 0
    while tokens < max_tokens:
        tokens = min(backend.range_end((tokens + 1) * rows_per_token) // rows_per_token, max_tokens)
        yield tokens


def _plan(layer: Linear | Experts, max_rows: int, dtype: torch.dtype) -> None:
    """On a CPU, planning compiles and tests the kernel, and running large GEMMs would take minutes."""
    for weight in _weights_of(layer):
        # A bf16 kernel hands a call with subnormal operands to the one for fp32.
        sizes = [(1, torch.float32), *((m, dtype) for m in _token_counts(weight.device, max_rows))]
        for m, x_dtype in sizes:
            x = torch.empty((), dtype=x_dtype, device=weight.device).expand(m, weight._shape[-1])
            explain(x, weight, activations=layer.activations)


def _run_linear(layer: Linear, parent: torch.nn.Module, max_tokens: int, dtype: torch.dtype) -> None:
    x = torch.zeros(max_tokens, layer.weight._shape[1], dtype=dtype, device=layer.weight.device)
    for tokens in _token_counts(x.device, max_tokens):
        if isinstance(parent, RowParallelLinear):
            parent._partial(x[:tokens], None)
        else:
            Linear.forward(layer, x[:tokens])


def _run_experts(
    layer: Experts, parent: torch.nn.Module, max_tokens: int, top_k: int, dtype: torch.dtype
) -> None:
    if isinstance(layer, PresortedExperts):
        max_tokens, top_k = max_tokens * _rows_per_token(layer, top_k), 1
    first, out_dtype = _weights_of(layer)[0], torch.float32 if isinstance(parent, ParallelExperts) else None
    x = torch.zeros(max_tokens, first._shape[-1], dtype=dtype, device=first.device)
    chosen = torch.arange(max_tokens * top_k, device=x.device).view(-1, top_k) % first._shape[0]
    # Routers differ in their dtypes, on which only the kernels around the GEMMs depend.
    for index, weights, counts in (
        (chosen.int(), chosen.float(), _token_counts(x.device, max_tokens, top_k)),
        (chosen, chosen.to(dtype), (1, max_tokens)),
    ):
        for tokens in counts:
            layer._mix(x[:tokens], index[:tokens], weights[:tokens], out_dtype)
