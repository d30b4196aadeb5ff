"""Writes entries as a checkpoint, with one shard in memory at a time."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fp4kit.checkpoints import aux_files, shards, staging
from fp4kit.checkpoints.config import CONFIG_FILE, write_json
from fp4kit.checkpoints.dialects import WritableDialect, default_for
from fp4kit.checkpoints.dialects.base import Contents
from fp4kit.checkpoints.errors import CheckpointError, one_line
from fp4kit.checkpoints.experts import Style, is_stack
from fp4kit.checkpoints.readers import (
    TRANSFORMERS,
    architecture_misreadings,
    mixed_set_warning,
    remedy,
    scheme_misreadings,
)
from fp4kit.checkpoints.weights import Entry
from fp4kit.tensor import FP4Tensor

SHARD_BYTES = 2_000_000_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: str, name: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?((?:[kmg]i?)?)b?", size.lower())
    if not match or not (count := int(float(match[1]) * _UNITS[match[2]])):
        raise ValueError(f"{name} must be a size such as 500MB or 2GB, got {size!r}")
    return count


@dataclass(frozen=True)
class Layers:
    """Facts about a checkpoint's layers that only the model can supply."""

    other_names: Mapping[str, str] = field(default_factory=dict)
    embeddings: Collection[str] = ()
    # Linears that have no tensor of their own.
    tied: Collection[str] = ()
    experts: Style = field(default_factory=Style)
    # The model's names for the expert modules that stay dense.
    dense_experts: Collection[str] = ()
    # Returns what transformers would get wrong, given the dialect's name and the arranged entries.
    misreading: Callable[[str, Sequence[Entry]], str | None] = lambda dialect, entries: None


@dataclass(frozen=True)
class Destination:
    """Where a checkpoint is written, and in which dialect."""

    path: Path
    # None leaves the choice to `dialects.default_for`.
    dialect: type[WritableDialect] | None
    overwrite: bool = False
    shard_bytes: int = SHARD_BYTES
    # Called as each entry is read, with the total number of entries.
    advance: Callable[[int], None] = lambda total: None
    # The files of a tokenizer or processor that the user has put there. They stay, and remain the user's.
    keeps: Sequence[str] = ()
    # The folder from `staging.staged`, if the caller has begun the write itself.
    staged: Path | None = None


def write_checkpoint(
    destination: Destination,
    entries: Sequence[Entry],
    config: dict[str, Any],
    layers: Layers,
    add_aux_files: Callable[[Path], None],
    has_fp8_cache: bool = False,
) -> None:
    """Writes the checkpoint atomically. `add_aux_files` puts the tokenizer and the like into a folder."""
    dialect = destination.dialect or default_for(config.get("model_type"), entries)
    entries = dialect.arrange(entries, layers.experts)
    contents = _contents(entries, layers, has_fp8_cache)
    description = dialect.describe(contents)

    with contextlib.ExitStack() as stack:
        folder = destination.staged or stack.enter_context(
            staging.staged(destination.path, destination.overwrite)
        )
        add_aux_files(folder)
        for kind in (aux_files.TOKENIZER, aux_files.PROCESSOR):
            if any(aux_files.matches(name, kind) for name in destination.keeps):
                for file in aux_files.find(folder, kind):
                    (folder / file).unlink()
        global_scales: dict[str, float] = {}
        batches = _shard_tensors(
            destination, dialect, entries, dict(description.tensors), has_fp8_cache, global_scales
        )
        _write_shards(folder, batches, destination.path)
        aux_files.copy(staging.resolved(destination.path), destination.keeps, folder)
        misreadings = scheme_misreadings(
            dialect.name, contents.schemes, global_scales, contents.has_packed_embedding
        )
        misreadings |= architecture_misreadings(config, dialect.name, bool(contents.dense_experts))
        if mistake := layers.misreading(dialect.name, entries):
            misreadings.setdefault(TRANSFORMERS, mistake)
        _warn_of_readers(dialect.stop(description.quantization_config, misreadings), contents)
        for name, values in description.files.items():
            write_json(folder / name, values)
        config = {key: value for key, value in config.items() if key != shards.WEIGHTS_KEY}
        # config.json is written last, because no loader opens a folder without it.
        write_json(folder / CONFIG_FILE, {**config, "quantization_config": description.quantization_config})


def _contents(entries: Sequence[Entry], layers: Layers, has_fp8_cache: bool) -> Contents:
    schemes = {entry.layer: entry.scheme for entry in entries if entry.scheme}
    dense = [entry for entry in entries if not entry.scheme]
    stacks = [entry.name.rpartition(".")[0] for entry in dense if is_stack(entry)]
    experts = list(dict.fromkeys((*stacks, *layers.dense_experts)))
    linears = [entry.layer for entry in dense if entry.is_layer_weight]
    unquantized = [layer for layer in (*linears, *experts, *layers.tied) if layer not in layers.embeddings]
    return Contents(
        schemes, unquantized, has_fp8_cache, layers.other_names, experts, sorted(layers.embeddings)
    )


def _warn_of_readers(unstopped: Mapping[str, str], contents: Contents) -> None:
    for reader, mistake in unstopped.items():
        message = f"do not load this checkpoint in {reader}, which would {mistake}; {remedy(mistake)}"
        warnings.warn(f"fp4kit: {message}", stacklevel=3)
    formats = {layer: scheme.format for layer, scheme in contents.schemes.items()}
    if mixed := mixed_set_warning({**dict.fromkeys(contents.unquantized), **formats}):
        warnings.warn(f"fp4kit: {mixed}", stacklevel=3)


def _shard_tensors(
    destination: Destination,
    dialect: type[WritableDialect],
    entries: Sequence[Entry],
    batch: dict[str, Tensor],
    has_fp8_cache: bool,
    global_scales: dict[str, float],
) -> Iterator[dict[str, Tensor]]:
    """Yields each shard's tensors in one reused dict, and records each layer's global scale.

    A shard ends where one of the source's shards ends, or before it would exceed the size limit.
    """
    size, last_file = 0, None
    for entry in entries:
        parts = dialect.serialize(entry, tensor := entry.read(), has_fp8_cache)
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
    total, listing = 0, staging.manifest_metadata(folder)
    # With no index, vLLM would load an auxiliary safetensors file as a shard.
    needs_index = any(folder.glob("*.safetensors"))
    for batch in batches:
        try:
            save_file(
                batch, folder / f"{len(contents)}.shard", {"format": "pt", **({} if contents else listing)}
            )
        except SafetensorError as error:
            raise CheckpointError(f"could not be written: {one_line(error)}", path) from error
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
        write_json(folder / shards.INDEX, index)
