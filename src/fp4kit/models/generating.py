"""`generate`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fp4kit.core.environment import warn_once


def generate(model: Any, inputs: Tensor | None = None, **options: Any) -> Any:
    """As `model.generate(inputs, **options)`, but on a GPU it replays a CUDA graph over a static cache.

    The model may be FP4 or dense, with or without PEFT's adapters. What a graph cannot do, such as beam
    search, goes to `model.generate` with a `SlowPathWarning`. On a CPU everything does, with no warning.
    """
    model = getattr(model, "_orig_mod", model)
    if not (hasattr(model, "generate") and hasattr(model, "generation_config")):
        raise TypeError(f"model must be a transformers model that generates, got {type(model).__name__}")
    if model.device.type == "cuda":
        from fp4kit.models.hf.decoding import loop

        try:
            return loop.generate(model, inputs, options)
        except loop.NeedsOwnLoop as reason:
            warn_once(f"generate is using transformers' slower loop, because {reason}")
    return model.generate(inputs=inputs, **options)
