"""Converts a checkpoint from one dialect to another. Every code and block scale stays the same."""

from __future__ import annotations

from collections.abc import Sequence

from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, carry_over, kv_cache
from fp4kit.checkpoints.config import CONFIG_FILE
from fp4kit.checkpoints.dialects import CompressedTensors, GptOss
from fp4kit.checkpoints.experts import Style
from fp4kit.checkpoints.write import Destination, Layers, write_checkpoint


def convert(checkpoint: Checkpoint, destination: Destination) -> None:
    entries = list(checkpoint.entries.values())
    if not any(entry.scheme for entry in entries):
        raise CheckpointError(
            "holds no FP4 weights, and none in FP8; `fp4kit quantize` makes them", checkpoint.folder
        )
    if not checkpoint.config:
        cause = (
            "names its tensors as llama.cpp does" if checkpoint.dialect == "gguf" else f"has no {CONFIG_FILE}"
        )
        raise CheckpointError(f"{cause}, so no model could be built from the result", checkpoint.files[0])

    carry_over.warn_of_changes(checkpoint)
    kept = {entry.name for entry in carry_over.cache_scales(checkpoint)}
    entries = [
        carry_over.carry_entry(each)
        for each in entries
        if each.name in kept or not kv_cache.is_kv_cache_tensor(each.name)
    ]
    layers = _layers(checkpoint, entries)
    write_checkpoint(destination, entries, checkpoint.config, layers, checkpoint.copy_aux_files, bool(kept))


def _layers(checkpoint: Checkpoint, entries: list[Entry]) -> Layers:
    """Asks transformers about the layers. If it is absent or lacks the model, guesses from tensor names."""
    try:
        from fp4kit.models.hf import architecture, readers

        return readers.layers_of(architecture.skeleton(checkpoint, False), entries, checkpoint.config)
    except (ImportError, CheckpointError):
        has_head = any(entry.layer.endswith("lm_head") for entry in entries)
        style = Style(is_interleaved=checkpoint.config.get("model_type") == GptOss.model_type)
        return Layers(tied=() if has_head else ["lm_head"], experts=style, misreading=_likely_misreading)


def _likely_misreading(dialect: str, entries: Sequence[Entry]) -> str | None:
    has_experts = dialect == CompressedTensors.name and any(".experts." in each.name for each in entries)
    return "likely misread the experts" if has_experts else None
