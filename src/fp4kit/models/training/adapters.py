"""Teaches PEFT about packed layers. Each wrapper takes PEFT's own function first.

A plain LoRA layer only calls the layer under it, and `lora_layer` just speeds it up. The rest of PEFT reads
or writes the weight itself:

    merging             expands the layer, which is packed again if the adapter is unmerged
    PiSSA and its kin   see a dense copy; what they subtract from it becomes a frozen low-rank term
    DoRA                sees a dense copy, for its norms alone
    target_parameters   multiplies the layer's input by the two factors, and never forms their product
    modules_to_save     trains a dense copy
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners import tuners_utils
from peft.tuners.lora import dora
from peft.tuners.lora import layer as lora
from peft.utils import other
from torch import Tensor

from fp4kit import nn
from fp4kit.models import dequantize
from fp4kit.models.dequantize import PackedState, dense_form, dense_weight
from fp4kit.models.layers.linears import is_conv1d
from fp4kit.models.training import lora_layer
from fp4kit.models.wrapping import Stock, wrap
from fp4kit.nn import low_rank
from fp4kit.nn.low_rank import LowRank
from fp4kit.nn.state import FP4Module
from fp4kit.tensor import QuantizedTensor

# The values of `init_lora_weights` that never look at the weight.
BLIND_INITS = ("gaussian", "orthogonal", "eva", "nora")


def install() -> None:
    for kind in set(_subclasses(tuners_utils.BaseTunerLayer)):
        wrap(kind, "merge", _merge)
        wrap(kind, "unmerge", _unmerge)
    wrap(tuners_utils.BaseTuner, "_unload_and_optionally_merge", _unload)
    wrap(lora.Linear, "forward", lora_layer.forward)
    for kind in (lora.LoraLayer, lora.Embedding):
        wrap(kind, "update_layer", _initialise)
    for kind in (dora.DoraLinearLayer, dora.DoraEmbeddingLayer):
        wrap(kind, "forward", _dora_forward)
    if wrapper := getattr(lora, "ParamWrapper", None):
        wrap(wrapper, "get_param", _get_param)
        wrap(wrapper, "_activate_lora", _activate_lora)
    wrap(other.ModulesToSaveWrapper, "update", _copy_to_train)
    _wrap_in_place(other.prepare_model_for_kbit_training, _prepare_for_kbit_training)


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for each in children:
        yield from (each, *_subclasses(each))


# --- Merging


@dataclass
class _Merge:
    """A layer's packed state while adapters are merged into it. Experts may have one for each stack."""

    state: PackedState
    tuners: list[Any] = field(default_factory=list)
    # The calls of `merge` in progress. DoRA unmerges for a moment in one, and keeps the dense weight.
    depth: int = 0


def _merge(stock: Stock, tuner: Any, *args: Any, **kwargs: Any) -> None:
    base = tuner.get_base_layer()
    nested = [each for each in tuner.modules() if hasattr(each, "merged_adapters")]
    merge: _Merge | None = next(
        (each._fp4kit_merge for each in nested if "_fp4kit_merge" in vars(each)), None
    )
    if isinstance(base, FP4Module):
        dequantize.check_is_whole(base, "a layer with an adapter")
        _set_transposed(tuner, True)
        merge = _Merge(dequantize.expand(base))
    if merge is None:
        return stock(tuner, *args, **kwargs)
    merge.tuners += [each for each in nested if each not in merge.tuners]
    for each in merge.tuners:
        each._fp4kit_merge = merge
    merge.depth += 1
    try:
        stock(tuner, *args, **kwargs)
    finally:
        merge.depth -= 1
        _pack_if_unmerged(tuner)


def _unmerge(stock: Stock, tuner: Any, *args: Any, **kwargs: Any) -> None:
    stock(tuner, *args, **kwargs)
    _pack_if_unmerged(tuner)


def _pack_if_unmerged(tuner: Any) -> None:
    merge = vars(tuner).get("_fp4kit_merge")
    if merge is not None and not merge.depth and not any(each.merged for each in merge.tuners):
        dequantize.restore(tuner.get_base_layer(), merge.state)
        _set_transposed(tuner, False)
        for each in merge.tuners:
            del each._fp4kit_merge


def _set_transposed(tuner: Any, is_dense: bool) -> None:
    """Tells the adapter of a `Conv1D` which order its weight has. One on a parameter keeps the dense one."""
    if is_conv1d(tuner.get_base_layer()) and not hasattr(tuner, "parameter_name"):
        for each in tuner.modules():
            if hasattr(each, "fan_in_fan_out"):
                each.fan_in_fan_out = is_dense


def _unload(stock: Stock, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    dequantize.forget_decoders(tuner)
    model = stock(tuner, *args, **kwargs)
    # No checkpoint could hold what PiSSA leaves of a packed layer.
    for layer in filter(low_rank.attached, model.modules()):
        dequantize.expand(layer)
    dequantize.forget_quantisation(model)
    return model


# --- Adapters that read the weight


def _initialise(stock: Stock, tuner: Any, adapter: str, *args: Any, **kwargs: Any) -> None:
    """Runs `update_layer`. If that looks at the weight, it sees a dense copy."""
    base, config = tuner.get_base_layer(), kwargs.get("config")
    options = kwargs if config is None else vars(config)
    method = options.get("init_lora_weights")
    reads_weight = options.get("use_dora") or (isinstance(method, str) and method not in BLIND_INITS)
    if not (isinstance(base, FP4Module) and reads_weight):
        return stock(tuner, adapter, *args, **kwargs)
    if method == "loftq":
        raise ValueError(
            'init_lora_weights="loftq" is for bitsandbytes\' formats; use "pissa" over packed weights'
        )
    dequantize.check_is_whole(base, "a layer that needs its weight to start an adapter")
    packed, values = base.weight, dense_weight(base)
    base.weight = dense = torch.nn.Parameter(values.clone(), False)
    try:
        stock(tuner, adapter, *args, **kwargs)
    finally:
        base.weight = packed
    if not dense.is_meta and not torch.equal(dense, values):
        down, up = tuner.lora_A[adapter].weight.float(), tuner.lora_B[adapter].weight.float()
        low_rank.attach(base, LowRank(down, -tuner.scaling[adapter] * up))


def _dora_forward(stock: Stock, magnitude: Any, x: Tensor, *, base_layer: Any, **kwargs: Any) -> Any:
    if isinstance(base_layer, FP4Module):
        # After dropout PEFT would multiply by the dense copy, and autograd would keep that.
        if isinstance(base_layer, nn.Linear) and kwargs.get("base_result") is None:
            kwargs["base_result"] = base_layer(x.to(base_layer.weight.dtype))
        base_layer = types.SimpleNamespace(
            weight=dense_weight(base_layer), bias=getattr(base_layer, "bias", None)
        )
    return stock(magnitude, x, base_layer=base_layer, **kwargs)


def _copy_to_train(stock: Stock, wrapper: Any, adapter: str, *args: Any, **kwargs: Any) -> None:
    stock(wrapper, adapter, *args, **kwargs)
    copy = wrapper.modules_to_save[adapter]
    for layer in [each for each in copy.modules() if isinstance(each, FP4Module)]:
        dequantize.expand(layer, is_trainable=next(layer.parameters()).requires_grad)


# --- Adapters on parameters, which is how PEFT reaches stacked experts


def _is_packed(tuner: Any) -> bool:
    base = tuner.get_base_layer()
    return isinstance(base, FP4Module) and tuner.parameter_name in base._input_scales


def _get_param(stock: Stock, tuner: Any) -> Tensor:
    """Shows PEFT the dense weight's shape, so that an adapter is the same over either."""
    weight = stock(tuner)
    if not _is_packed(tuner):
        return weight
    if not isinstance(base := tuner.get_base_layer(), (nn.Linear, nn.Experts)):
        raise ValueError(f"name a packed embedding in target_modules, not in target_parameters; got {base}")
    stand_in = torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)
    return stand_in.mT if dense_form(base)[1] else stand_in


def _factors(tuner: Any, adapter: str) -> LowRank:
    """Returns an adapter's factors. PEFT holds all experts' A in one matrix, and their B in another."""
    a, b = tuner.lora_A[adapter].weight, tuner.scaling[adapter] * tuner.lora_B[adapter].weight
    is_transposed = dense_form(base := tuner.get_base_layer())[1]
    if isinstance(base, nn.Experts):
        a = a.unflatten(0, (tuner.num_experts, -1))
        b = b.unflatten(1, (-1, tuner.num_experts)).permute(2, 0, 1)
        # B @ A has the dense stack's order if PEFT swapped the stack's two sides, and else the other.
        is_transposed ^= not getattr(tuner, "_did_swap_in_out_features", False)
    return LowRank(b.mT, a.mT) if is_transposed else LowRank(a, b)


@contextlib.contextmanager
def _activate_lora(stock: Stock, tuner: Any, adapters: list[str]) -> Iterator[None]:
    if not _is_packed(tuner):
        with stock(tuner, adapters):
            yield
        return
    base, terms = tuner.get_base_layer(), [_factors(tuner, each) for each in adapters if each in tuner.lora_A]
    if isinstance(base, nn.Experts):
        with base._adding(tuner.parameter_name, terms):
            yield
        return
    with base.register_forward_hook(lambda _, inputs, y: sum((each.linear(*inputs) for each in terms), y)):
        yield


# --- prepare_model_for_kbit_training


def _prepare_for_kbit_training(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    """As for bitsandbytes, the model is cast to fp32 and its packed layers still multiply in 16 bits."""
    layers: list[Any] = [each for each in model.modules() if isinstance(each, FP4Module)]
    if not layers:
        return stock(model, *args, **kwargs)
    for layer in layers:
        dtype = next(each for each in layer.parameters() if isinstance(each, QuantizedTensor)).dtype
        if dtype != torch.float32:
            layer._compute_dtype = dtype
    # Only while PEFT looks: transformers and accelerate take the flag to mean bitsandbytes.
    vars(model)["is_loaded_in_4bit"] = True
    try:
        return stock(model, *args, **kwargs)
    finally:
        del vars(model)["is_loaded_in_4bit"]


def _wrap_in_place(function: Any, wrapper: Stock) -> None:
    """Wraps a function by replacing its code, since programs import it by name before they load a model."""

    def forward(*args: Any, _wrapper: Stock, **kwargs: Any) -> Any:
        return _wrapper(*args, **kwargs)

    stock = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    stock.__kwdefaults__, function.__wrapped__ = function.__kwdefaults__, stock
    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_wrapper": functools.partial(wrapper, stock)}
