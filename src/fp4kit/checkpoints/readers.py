"""What stock transformers and vLLM would silently get wrong in a checkpoint.

Each mistake is worded to follow "would", as in "vLLM would skip the rotation". The mistakes that depend on
the model's modules are found in `models/hf/readers.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fp4kit.checkpoints.errors import abbreviate
from fp4kit.checkpoints.experts import is_expert
from fp4kit.checkpoints.weights import Scheme
from fp4kit.core.formats import FP8

# The layers that vLLM fuses into one GEMM wherever they are siblings. Some architectures add to a set, so the
# quantiser finds fused sets from the model's structure and not from this list.
FUSED_SETS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("linear_q", "linear_k", "linear_v"),
    ("query_net", "key_net", "value_net"),
    ("key_proj", "value_proj"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wgate"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
)
_SET_OF = {name: names for names in FUSED_SETS for name in names}


def fused_sets_among(layers: Iterable[str]) -> list[list[str]]:
    """Groups the layers into the sets that vLLM would fuse."""
    found: dict[object, dict[str, str]] = {}
    for layer in layers:
        parent, _, leaf = layer.rpartition(".")
        if leaf in _SET_OF:
            found.setdefault((parent, _SET_OF[leaf]), {})[leaf] = layer
    # RWKV's MLP has a key and a value, and no query.
    return [
        list(each.values()) for each in found.values() if len(each) > 1 and each.keys() != {"key", "value"}
    ]


def describe_fused_sets(sets: list[list[str]]) -> str:
    def describe(members: list[str]) -> str:
        parent, dot, _ = members[0].rpartition(".")
        return f"{parent}{dot}{{{', '.join(sorted(each.rpartition('.')[2] for each in members))}}}"

    return abbreviate(sorted(map(describe, sets)))


def mixed_set_warning(formats: Mapping[str, str | None]) -> str | None:
    """Returns a warning about the fused sets whose members differ in format. None stands for dense."""
    mixed = [members for members in fused_sets_among(formats) if len({formats[each] for each in members}) > 1]
    if not mixed:
        return None
    return (
        "vLLM refuses a fused set that is part dense or of two formats; "
        f"to serve the model, treat each of these alike: {describe_fused_sets(mixed)}"
    )


TRANSFORMERS, VLLM = "transformers", "vLLM"
# These mistakes are made by vLLM's own kernels, and not by its loaders.
_SKIP_ROTATION, _KEEP_ONE_SCALE = "skip the experts' Hadamard rotation", "keep only one of the global scales"
_RAW_EMBEDDING = "take the embedding's codes for its values"


def remedy(mistake: str) -> str:
    has_plugin = mistake.startswith((_SKIP_ROTATION, _KEEP_ONE_SCALE, _RAW_EMBEDDING))
    return "use fp4kit.load_model" + " or --quantization fp4kit" * has_plugin


def architecture_misreadings(
    config: Mapping[str, Any], dialect: str, has_dense_experts: bool
) -> dict[str, str]:
    """Returns the mistakes of particular vLLM loaders, which do not check for missing tensors."""
    if dialect == "gpt-oss" and has_dense_experts:
        return {VLLM: "take the dense experts for MXFP4"}
    if dialect == "compressed-tensors" and config.get("model_type") == "gpt_oss":
        return {VLLM: "pass over gpt-oss's experts"}
    if config.get("architectures") == ["Glm4MoeForCausalLM"] and config.get("tie_word_embeddings"):
        return {VLLM: "leave the tied head empty"}
    return {}


def scheme_misreadings(
    dialect: str,
    schemes: Mapping[str, Scheme],
    global_scales: Mapping[str, float],
    has_packed_embedding: bool,
) -> dict[str, str]:
    """Returns each reader's mistake, given each layer's scheme and global scale."""
    found = {}
    if rotated := [layer for layer, scheme in schemes.items() if scheme.is_rotated]:
        found[TRANSFORMERS] = "skip the Hadamard rotation"
    sets = fused_sets_among(global_scales)
    if dialect == "modelopt" and any(
        is_expert(layer) and each.format == FP8.name for layer, each in schemes.items()
    ):
        found[VLLM] = "take FP8 experts with row scales for dense ones, as it does not in compressed-tensors"
    elif has_packed_embedding:
        found[VLLM] = _RAW_EMBEDDING
    elif any(map(is_expert, rotated)):
        found[VLLM] = _SKIP_ROTATION
    elif unequal := [members for members in sets if len({global_scales[each] for each in members}) > 1]:
        found[VLLM] = f"{_KEEP_ONE_SCALE} of {describe_fused_sets(unequal)}"
    return found
