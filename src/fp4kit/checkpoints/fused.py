"""The layers that vLLM fuses into one matrix, by the names that checkpoints give them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fp4kit.checkpoints.errors import some_of

# Fused wherever they are siblings. Some architectures add to a set, so quantising goes by structure instead.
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


def sets_among(layers: Iterable[str]) -> list[list[str]]:
    found: dict[object, list[str]] = {}
    for layer in layers:
        parent, _, leaf = layer.rpartition(".")
        if leaf in _SET_OF:
            found.setdefault((parent, _SET_OF[leaf]), []).append(layer)
    return [members for members in found.values() if len(members) > 1]


def describe(sets: list[list[str]]) -> str:
    def spelt(members: list[str]) -> str:
        parent, dot, _ = members[0].rpartition(".")
        return f"{parent}{dot}{{{', '.join(sorted(each.rpartition('.')[2] for each in members))}}}"

    return some_of(sorted(map(spelt, sets)))


def mixed_warning(formats: Mapping[str, str | None]) -> str | None:
    """Names the sets whose members differ in format, with None for a dense layer."""
    mixed = [members for members in sets_among(formats) if len({formats[each] for each in members}) > 1]
    if not mixed:
        return None
    return (
        "vLLM refuses a fused set that is part dense or of two formats; "
        f"to serve the model, treat each of these alike: {describe(mixed)}"
    )
