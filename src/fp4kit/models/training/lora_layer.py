"""Runs a PEFT LoRA layer and the packed layer under it as one step of autograd, where nothing could tell.

That wins back the host time that a packed layer costs. This runs for every layer of every step, so it reads
the modules' dicts directly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from fp4kit import nn
from fp4kit.ops import arguments
from fp4kit.ops.autograd import LoraLinear
from fp4kit.ops.library import compute_dtype, is_traced
from fp4kit.tensor import QuantizedTensor


def forward(stock: Callable[..., Tensor], tuner: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or torch.compiler.is_compiling():
        return stock(tuner, x, *args, **kwargs)
    if type(base := tuner._modules["base_layer"]) is not nn.Linear or not (
        adapter := _plain_adapter(tuner, base)
    ):
        return stock(tuner, x)
    (dropout, down, up, scaling), weight, bias = adapter, base._parameters["weight"], base._parameters["bias"]
    if not isinstance(weight, QuantizedTensor) or is_traced(x, down):
        return stock(tuner, x)
    # Outside autocast, the adapter and the layer may each compute in a dtype of their own.
    if (dtype := compute_dtype(x)) != compute_dtype(down) or (dtype == torch.float32 and base._compute_dtype):
        return stock(tuner, x)
    n, _ = arguments.check_operands(x, weight, base.activations)
    if bias is not None:
        arguments.check_bias(bias, (n,), x)
    x = x if x.dtype == dtype else x.to(dtype)
    dropped = None if type(dropout) is torch.nn.Identity else dropout(x)
    return LoraLinear.apply(x, bias, dropped, down, up, (weight._packed, base.activations, scaling))


def _plain_adapter(tuner: Any, base: Any) -> tuple[Any, Tensor, Tensor, float] | None:
    """Returns the dropout, factors and scaling of the active adapter, if there is no more to the layer."""
    parts, names = tuner._modules, tuner.active_adapters
    if len(names) != 1 or tuner.lora_variant or tuner.merged_adapters or tuner._disable_adapters:
        return None
    down, up = parts["lora_A"]._modules.get(name := names[0]), parts["lora_B"]._modules.get(name)
    if (
        not (type(down) is type(up) is torch.nn.Linear)
        or tuner.lora_bias[name]
        or base.input_scale is not None
    ):
        return None
    for each in (base, down, up):
        hooks = (
            each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks
        )
        if hooks or "forward" in each.__dict__:
            return None
    if torch_modules._has_any_global_hook():
        return None
    return parts["lora_dropout"]._modules[name], down.weight, up.weight, tuner.scaling[name]
