"""The calls and the models that must use transformers' own loop. Each check raises `Unsupported`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fp4kit.models.decoding.kept import Kept
from fp4kit.models.decoding.loop import Unsupported
from fp4kit.models.hf.plain import CACHE_ARGUMENTS, LOOP_METHODS
from fp4kit.models.sharding import is_sharded

# What `_sample` may be given for the model. Only the stopping criteria use the tokenizer.
INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer", *CACHE_ARGUMENTS)


def check_options(config: Any) -> None:
    for name in ("return_dict_in_generate", "prefill_chunk_size", "guidance_scale"):
        if getattr(config, name, None):
            raise Unsupported(f"{name} was given")
    if config.cache_implementation not in (None, "dynamic", "static", "hybrid"):
        raise Unsupported(f"the {config.cache_implementation} cache was asked for")


def _is_given(model: Any, name: str, value: Any) -> bool:
    if name in INPUTS:
        # transformers has made a cache by now, and marks one that the user gave.
        return getattr(value, "_is_user_defined", False)
    if not isinstance(value, Tensor):
        return bool(value)
    # Gemma 3's processor marks the tokens of images, even if there are none.
    return (model.config.model_type, name) != ("gemma3", "token_type_ids") or bool(value.any())


def check_inputs(model: Any, tokens: Tensor, inputs: dict[str, Any]) -> None:
    if model.config.is_encoder_decoder:
        raise Unsupported("the model has an encoder")
    for name, value in inputs.items():
        if _is_given(model, name, value):
            raise Unsupported(f"{name} was given")
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if tokens.dim() != 2 or not tokens.numel():
        raise Unsupported("the prompt is not a batch of tokens")
    if positions is None or positions.shape[1:] != tokens.shape[1:]:
        raise Unsupported("the model does not take one position for each token")
    if mask is not None and mask.shape != tokens.shape:
        raise Unsupported("the attention mask is not the size of the prompt")


def check_model(model: Any, kept: Kept, is_asked: bool) -> None:
    # PEFT puts a method of its own in the place of the model's.
    owner = getattr(model.prepare_inputs_for_generation, "__self__", None)
    adapter = getattr(owner, "active_peft_config", None)
    if getattr(adapter, "is_prompt_learning", False):
        raise Unsupported("the adapter adds to the prompt")
    is_spread = len(kept.survey.devices) > 1 or (kept.fused is None and is_sharded(model))
    if is_spread or model.device.type not in ("cpu", "cuda"):
        raise Unsupported("the model is not all on one CPU or GPU")
    is_patched = any(name in vars(model) for name in LOOP_METHODS[1:])
    has_patches = is_patched or (owner is not model and adapter is None)
    if not is_asked and (has_patches or not kept.survey.is_known):
        raise Unsupported("the model has hooks, or code from elsewhere")
