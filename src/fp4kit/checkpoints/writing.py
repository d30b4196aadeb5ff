"""Writes entries as a checkpoint, holding one shard of them at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fp4kit.checkpoints import documents, shards, staging
from fp4kit.checkpoints.dialects import WritableDialect
from fp4kit.checkpoints.dialects.base import Contents
from fp4kit.checkpoints.entries import Entry
from fp4kit.checkpoints.errors import CheckpointError, in_a_line
from fp4kit.checkpoints.experts import Style, is_stack

SHARD_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Layers:
    """What only the model knows of a checkpoint's layers."""

    other_names: Mapping[str, str] = field(default_factory=dict)
    embeddings: Collection[str] = ()
    # Linears that have no tensor of their own.
    tied: Collection[str] = ()
    experts: Style = field(default_factory=Style)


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
    schemes = {entry.layer: entry.scheme for entry in entries if entry.scheme}
    dense = [entry.layer for entry in entries if entry.is_layer_weight and not entry.scheme]
    dense += {
        entry.name.rpartition(".")[0]: None for entry in entries if is_stack(entry) and not entry.scheme
    }
    left_alone = [layer for layer in (*dense, *layers.tied) if layer not in layers.embeddings]
    description = dialect.describe(Contents(schemes, left_alone, has_fp8_cache, layers.other_names))

    with staging.staged(destination.path, destination.overwrite) as folder:
        add_companions(folder)
        batches = _batches(destination, entries, dict(description.tensors), has_fp8_cache)
        _write_shards(folder, batches, destination.path)
        for name, values in description.files.items():
            documents.write(folder / name, values)
        # It comes last, since no loader takes a folder without it for a model.
        documents.write(
            folder / documents.CONFIG, {**config, "quantization_config": description.quantization_config}
        )


def _batches(
    destination: Destination, entries: Sequence[Entry], batch: dict[str, Tensor], has_fp8_cache: bool
) -> Iterator[dict[str, Tensor]]:
    """A shard ends where one of the source's does, or before it would pass the limit. The dict is reused."""
    size, last_file = 0, None
    for entry in entries:
        parts = destination.dialect.spell(entry, has_fp8_cache)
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
    total = 0
    for batch in batches:
        try:
            save_file(batch, folder / f"{len(contents)}.shard", {"format": "pt"})
        except SafetensorError as error:
            raise CheckpointError(f"could not be written: {in_a_line(error)}", path) from error
        contents.append(list(batch))
        total += sum(part.nbytes for part in batch.values())

    names = shards.numbered("model", len(contents), ".safetensors") if len(contents) > 1 else [shards.SINGLE]
    for number, name in enumerate(names):
        # safetensors makes its files private, whatever the umask.
        (folder / f"{number}.shard").rename(folder / name).chmod(folder.stat().st_mode & 0o666)
    if len(names) > 1:
        weight_map = {
            tensor: name for name, tensors in zip(names, contents, strict=True) for tensor in tensors
        }
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        documents.write(folder / shards.INDEX, index)
