"""Lets DDP and accelerate give every rank the first rank's packed weights. `ops/fsdp.py` has FSDP2's part."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp4kit.models.wrapping import Stock, wrap
from fp4kit.tensor import QuantizedTensor


def wrap_ddp(utils: Any) -> None:
    wrap(utils, "_sync_params_and_buffers", _sync_states)


def wrap_accelerate(accelerate: Any) -> None:
    wrap(accelerate.Accelerator, "_prepare_fsdp2", _prepare_fsdp2)


def _broadcast(tensor: Tensor, send: Callable[[list[Tensor]], None]) -> None:
    """Overwrites a tensor with what `send` leaves in its parts. Ranks may hold it in different layouts."""
    if not isinstance(tensor, QuantizedTensor):
        return send([tensor])
    send(parts := [each.clone() for each in tensor._portable().tensors.values()])
    tensor.copy_(tensor._like(parts[0], parts[1], parts[2] if tensor.global_scale is not None else None))


def _sync_states(stock: Stock, group: Any, states: list[Tensor], *args: Any, **kwargs: Any) -> None:
    stock(group, [each for each in states if not isinstance(each, QuantizedTensor)], *args, **kwargs)
    for weight in (each for each in states if isinstance(each, QuantizedTensor)):
        _broadcast(weight, lambda parts: stock(group, parts, *args, **kwargs))


def _prepare_fsdp2(stock: Stock, accelerator: Any, *objects: Any) -> Any:
    """Does the work of `cpu_ram_efficient_loading`, which expects sharding to keep the state dict's keys."""
    plugin = accelerator.state.fsdp_plugin
    models = [each for each in objects if isinstance(each, torch.nn.Module)]
    tensors = [each for model in models for each in itertools.chain(model.parameters(), model.buffers())]
    if not (plugin.cpu_ram_efficient_loading and any(isinstance(each, QuantizedTensor) for each in tensors)):
        return stock(accelerator, *objects)

    def send(parts: list[Tensor]) -> None:
        for part in parts:
            dist.broadcast(staged := part.to(accelerator.device).contiguous(), 0)
            part.copy_(staged)

    for tensor in tensors:
        _broadcast(tensor.detach(), send)
    plugin.cpu_ram_efficient_loading = False
    try:
        return stock(accelerator, *objects)
    finally:
        plugin.cpu_ram_efficient_loading = True
