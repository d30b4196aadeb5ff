"""What stock transformers and vLLM would get wrong in a checkpoint, with no error.

Each mistake is worded to follow "would". `models/hf/readers.py` finds those that depend on the model.
"""

from __future__ import annotations

from collections.abc import Mapping

from fp4kit.checkpoints import fused
from fp4kit.checkpoints.entries import Scheme
from fp4kit.checkpoints.experts import is_expert

TRANSFORMERS, VLLM = "transformers", "vLLM"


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
