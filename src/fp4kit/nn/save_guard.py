"""Stops `save_pretrained` from writing FP4 layers, which `from_pretrained` would load as random weights.

A layer cannot notify the model that holds it, and transformers and diffusers have no hook before a save. So
the first FP4 layer to be built wraps their `save_pretrained`. A model without FP4 weights saves as usual.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from fp4kit.tensor import PackedTensor

_MODEL_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "save_pretrained cannot write FP4 weights, which would reload as random ones; "
        "use fp4kit.save_model for a transformers model, and the state dict for any other"
    )


def install() -> None:
    """Wraps `save_pretrained` in each of the libraries that has been imported."""
    for module, name in _MODEL_CLASSES.items():
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and not hasattr(kind.save_pretrained, "_refuses_fp4"):
            kind.save_pretrained = _guarded(kind.save_pretrained)


def _guarded(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        # transformers itself refuses a model with fp4kit's quantiser, and saves only a PEFT model's adapters.
        is_safe = getattr(model, "quantization_method", None) == "fp4kit" or (
            getattr(model, "_hf_peft_config_loaded", False) and hasattr(model, "get_adapter_state_dict")
        )
        if not is_safe and any(isinstance(weight, PackedTensor) for weight in model.parameters()):
            refuse()
        return save(model, *args, **kwargs)

    save_pretrained._refuses_fp4 = True  # type: ignore[attr-defined]
    return save_pretrained
