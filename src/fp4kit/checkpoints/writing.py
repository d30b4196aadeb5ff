"""Writes entries as a checkpoint, holding one shard of them at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fp4kit.checkpoints import documents, fused, manifest, readers, shards, staging
from fp4kit.checkpoints.dialects import WritableDialect
from fp4kit.checkpoints.dialects.base import Contents
from fp4kit.checkpoints.entries import Entry
from fp4kit.checkpoints.errors import CheckpointError, in_a_line
from fp4kit.checkpoints.experts import Style, is_stack
from fp4kit.tensor import FP4Tensor

SHARD_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Layers:
    """What only the model knows of a checkpoint's layers."""

    other_names: Mapping[str, str] = field(default_factory=dict)
    embeddings: Collection[str] = ()
    # Linears that have no tensor of their own.
    tied: Collection[str] = ()
    experts: Style = field(default_factory=Style)
    # The model's names for its modules of experts that stay dense.
    dense_experts: Collection[str] = ()
    # What transformers would get wrong, given the dialect's name and the entries as it arranges them.
    misreading: Callable[[str, Sequence[Entry]], str | None] = lambda dialect, entries: None


@dataclass(frozen=True)
class Destination:
    path: Path
    dialect: type[WritableDialect]
    overwrite: bool = False
    shard_bytes: int = SHARD_BYTES
    # Called as each entry is read, with how many there are to write.
    advance: Callable[[int], None] = lambda total: None


def write(
    destination: Destination,
    entries: Sequence[Entry],
    config: dict[str, Any],
    layers: Layers,
    add_companions: Callable[[Path], None],
    has_fp8_cache: bool = False,
) -> None:
    """`add_companions` puts the tokenizer and the like into the folder that it is given."""
    dialect = destination.dialect
    entries = dialect.arrange(entries, layers.experts)
    contents = _contents(entries, layers, has_fp8_cache)
    description = dialect.describe(contents)

    with staging.staged(destination.path, destination.overwrite) as folder:
        add_companions(folder)
        global_scales: dict[str, float] = {}
        batches = _batches(destination, entries, dict(description.tensors), has_fp8_cache, global_scales)
        _write_shards(folder, batches, destination.path)
        misreadings = readers.misreadings(contents.schemes, global_scales)
        misreadings |= readers.by_architecture(config, dialect.name, bool(contents.dense_experts))
        if mistake := layers.misreading(dialect.name, entries):
            misreadings.setdefault(readers.TRANSFORMERS, mistake)
        _warn_of_readers(dialect.stop(description.quantization_config, misreadings), contents)
        for name, values in description.files.items():
            documents.write(folder / name, values)
        config = {key: value for key, value in config.items() if key != shards.WEIGHTS_KEY}
        # It comes last, since no loader takes a folder without it for a model.
        documents.write(
            folder / documents.CONFIG, {**config, "quantization_config": description.quantization_config}
        )


def _contents(entries: Sequence[Entry], layers: Layers, has_fp8_cache: bool) -> Contents:
    schemes = {entry.layer: entry.scheme for entry in entries if entry.scheme}
    dense = [entry for entry in entries if not entry.scheme]
    stacks = [entry.name.rpartition(".")[0] for entry in dense if is_stack(entry)]
    experts = list(dict.fromkeys((*stacks, *layers.dense_experts)))
    linears = [entry.layer for entry in dense if entry.is_layer_weight]
    left_alone = [layer for layer in (*linears, *experts, *layers.tied) if layer not in layers.embeddings]
    return Contents(schemes, left_alone, has_fp8_cache, layers.other_names, experts)


def _warn_of_readers(unstopped: Mapping[str, str], contents: Contents) -> None:
    for reader, mistake in unstopped.items():
        message = f"do not load this checkpoint in {reader}, which would {mistake}; use fp4kit.load_model"
        warnings.warn(f"fp4kit: {message}", stacklevel=3)
    formats = {layer: scheme.format for layer, scheme in contents.schemes.items()}
    if mixed := fused.mixed_warning({**dict.fromkeys(contents.left_alone), **formats}):
        warnings.warn(f"fp4kit: {mixed}", stacklevel=3)


def _batches(
    destination: Destination,
    entries: Sequence[Entry],
    batch: dict[str, Tensor],
    has_fp8_cache: bool,
    global_scales: dict[str, float],
) -> Iterator[dict[str, Tensor]]:
    """Yields each shard's tensors in one reused dict, and notes each layer's global scale as it passes.

    A shard ends where one of the source's does, or before it would pass the limit.
    """
    size, last_file = 0, None
    for entry in entries:
        parts = destination.dialect.spell(entry, tensor := entry.read(), has_fp8_cache)
        if isinstance(tensor, FP4Tensor) and tensor.global_scale is not None:
            global_scales[entry.layer] = float(tensor.global_scale.max())
        destination.advance(len(entries))
        added = sum(part.nbytes for part in parts.values())
        if size and (entry.file != last_file or size + added > destination.shard_bytes):
            yield batch
            batch.clear()
            size = 0
        batch.update(parts)
        size, last_file = size + added, entry.file
    yield batch


def _write_shards(folder: Path, batches: Iterable[dict[str, Tensor]], path: Path) -> None:
    contents: list[list[str]] = []
    total, listing = 0, manifest.metadata(folder)
    # With no index, vLLM would load a companion as a shard.
    needs_index = any(folder.glob("*.safetensors"))
    for batch in batches:
        try:
            save_file(
                batch, folder / f"{len(contents)}.shard", {"format": "pt", **({} if contents else listing)}
            )
        except SafetensorError as error:
            raise CheckpointError(f"could not be written: {in_a_line(error)}", path) from error
        contents.append(list(batch))
        total += sum(part.nbytes for part in batch.values())

    names = shards.numbered("model", len(contents), ".safetensors") if len(contents) > 1 else [shards.SINGLE]
    for number, name in enumerate(names):
        # safetensors makes its files private, whatever the umask.
        (folder / f"{number}.shard").rename(folder / name).chmod(folder.stat().st_mode & 0o666)
    if len(names) > 1 or needs_index:
        weight_map = {
            tensor: name for name, tensors in zip(names, contents, strict=True) for tensor in tensors
        }
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        documents.write(folder / shards.INDEX, index)
