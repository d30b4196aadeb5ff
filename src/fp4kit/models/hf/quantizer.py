"""Registers fp4kit as a transformers quantiser, under a method name that no checkpoint uses."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4kit.models import stacks
from fp4kit.models.structure import owner_of

METHOD = "fp4kit"


class Plan(QuantizationConfigMixin):
    """The quantisation config for loading. Pickled models name this class, so it cannot move."""

    def __init__(
        self, bytes_per_weight: Mapping[str, float] | None = None, untied: Collection[str] = ()
    ) -> None:
        self.quant_method = METHOD
        # The size of each parameter that will arrive packed.
        self.bytes_per_weight = dict(bytes_per_weight or {})
        self.untied = sorted(untied)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """The weights arrive as `FP4Tensor`s in the shape of dense ones, so there is nothing to convert."""

    quantization_config: Plan
    is_trainable = True
    is_compileable = True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and (
            on_disk := [key for key, to in device_map.items() if to == "disk"]
        ):
            raise ValueError(
                f"device_map puts {on_disk[0] or 'the model'} on disk, where FP4 weights cannot go"
            )

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        """Returns a weight's size in bytes, by which `device_map="auto"` divides the model."""
        return self.quantization_config.bytes_per_weight.get(param_name, param.element_size())

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        plan = self.quantization_config
        for name in plan.bytes_per_weight:
            module, leaf = model.get_submodule(owner_of(name)), name.rpartition(".")[2]
            # Some initialisers compute with a weight before they notice that it was loaded.
            module._is_hf_initialized = True
            if stacks.is_stack(module):
                # An FP4 stack is [E, N, K], whichever way round the dense one is.
                setattr(module, leaf, torch.nn.Parameter(stacks.to_nk_order(module, getattr(module, leaf))))
        for target, source in list(model.all_tied_weights_keys.items()):
            if target in plan.untied and source in plan.untied:
                del model.all_tied_weights_keys[target]

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        logging.getLogger(METHOD).warning(
            "Save an FP4 model with fp4kit.save_model, not with save_pretrained."
        )
        return False


def mark(model: Any) -> None:
    """Tells transformers and PEFT that the model is quantised, and that `save_pretrained` must refuse it."""
    model.hf_quantizer = Quantizer(Plan(), pre_quantized=False)
    model.quantization_method = METHOD
    # transformers refuses `half()` and `float()` under this flag, and an FP4 weight survives any cast.
    model.is_quantized = False
