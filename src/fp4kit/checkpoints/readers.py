"""What stock transformers and vLLM would get wrong in a checkpoint, with no error.

Each mistake is worded to follow "would". `models/hf/readers.py` finds those that depend on the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fp4kit.checkpoints import fused
from fp4kit.checkpoints.entries import Scheme
from fp4kit.checkpoints.experts import is_expert

TRANSFORMERS, VLLM = "transformers", "vLLM"


def by_architecture(config: Mapping[str, Any], dialect: str, has_dense_experts: bool) -> dict[str, str]:
    """vLLM does not look for missing tensors in a quantised model, so these of its loaders go wrong."""
    if dialect == "gpt-oss" and has_dense_experts:
        return {VLLM: "take the dense experts for MXFP4"}
    if dialect == "compressed-tensors" and config.get("model_type") == "gpt_oss":
        return {VLLM: "pass over gpt-oss's experts"}
    if config.get("architectures") == ["Glm4MoeForCausalLM"] and config.get("tie_word_embeddings"):
        return {VLLM: "leave the tied head empty"}
    return {}


def misreadings(schemes: Mapping[str, Scheme], global_scales: Mapping[str, float]) -> dict[str, str]:
    """By reader. Both arguments are by layer."""
    found = {}
    if rotated := [layer for layer, scheme in schemes.items() if scheme.is_rotated]:
        found[TRANSFORMERS] = "skip the Hadamard rotation"
    sets = fused.sets_among(global_scales)
    if any(map(is_expert, rotated)):
        found[VLLM] = "skip the experts' Hadamard rotation"
    elif unequal := [members for members in sets if len({global_scales[each] for each in members}) > 1]:
        found[VLLM] = f"keep only one of the global scales of {fused.describe(unequal)}"
    return found
