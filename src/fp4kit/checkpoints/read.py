"""Opens a checkpoint in any dialect: `load_tensors`, `open_checkpoint` and `summarise`."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import aux_files, dialects, drafts, kv_cache, shards, sources
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.dialects import Dialect, Pool, gguf
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.headers import Header, Stored
from fp4kit.checkpoints.weights import Checkpoint, Entry
from fp4kit.core.formats import DTYPES_BY_NAME

# Early compressed-tensors used the second.
QUANT_CONFIG_KEYS = ("quantization_config", "compression_config")
_STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A tensor with one of these endings is part of a quantised weight, and useless alone.
_PART_ENDINGS = (
    *("weight_packed", "weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale"),
    *("_qdata", "_proj_blocks", "_proj_scales", ".qweight", "pre_quant_scale", ".input_rotation"),
)


def load_tensors(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Reads a checkpoint onto the CPU, under the names that the unquantised model has.

    FP4 weights come as `FP4Tensor`s, FP8 ones as dense tensors, and input scales as multipliers named
    `<layer>.input_scale`. A GGUF file keeps its own names.

    Args:
        path: a folder, a safetensors or GGUF file, or a name on the Hugging Face Hub.
    """
    tensors = {}
    for entry in open_checkpoint(path, tensors_only=True).entries.values():
        if entry.scheme and entry.scheme.has_unfused_rotations:
            raise entry.error("has a Hadamard transform that an FP4Tensor cannot carry; load_model runs it")
        tensors[entry.name] = (entry if entry.is_fp4 else entry.expanded()).read()
        if entry.is_fp4 and (scale := entry.read_input_scale()) is not None:
            tensors[f"{entry.layer}.input_scale"] = scale
    return tensors


def open_checkpoint(
    source: str | os.PathLike[str],
    revision: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    headers_only: bool = False,
    tensors_only: bool = False,
    without_fp4: bool = False,
    **where: Any,
) -> Checkpoint:
    """Opens a checkpoint and checks its configs and headers. Weights are read later, entry by entry.

    Args:
        headers_only: reads and downloads nothing but headers. The entries must then stay unread.
        tensors_only: allows a PEFT adapter in the folder, as the caller does not need the whole model.
        without_fp4: refuses a checkpoint that has FP4 weights.
        where: a subfolder and the hub's options, as for `sources.locate`.
    """
    place = sources.locate(source, revision, **where)
    folder, present = place.folder, place.names()
    in_gguf = [name for name in present if name.endswith(gguf.SUFFIX)]
    if in_gguf and not any(name.endswith((".safetensors", shards.INDEX)) for name in present):
        if without_fp4:
            raise CheckpointError("is GGUF, and only safetensors can be quantised", folder / in_gguf[0])
        names, nothing = shards.only_set(in_gguf, folder), Section({}, folder)
        place.fetch(names)
        headers = {name: gguf.read_header(folder / name) for name in names}
        return _build_checkpoint(
            place, gguf.GGUF(nothing), headers, {}, nothing, dtype or torch.bfloat16, headers_only
        )

    if aux_files.ADAPTER_CONFIG in present and not (headers_only or tensors_only):
        cause = (
            "is a PEFT adapter's, which transformers would apply and fp4kit would not; "
            "merge the adapter into the model, or move it to a folder of its own"
        )
        raise CheckpointError(cause, folder / aux_files.ADAPTER_CONFIG)
    config = Section.read(folder / CONFIG_FILE)
    quant_config = find_quant_config(config)
    if without_fp4 and declares_fp4(config):
        method = quant_config.values.get("quant_method", "modelopt")
        raise CheckpointError(
            f"says that the model is already quantised ({method}); start from the original", quant_config.file
        )
    dialect = dialects.from_config(quant_config) if quant_config else None
    names, index = place.select(config)
    if not headers_only:
        place.fetch(names)
    headers = {name: place.peek(name) for name in names}
    dialect = dialect or dialects.from_tensor_names(
        [key for each in headers.values() for key in each.tensors], quant_config
    )
    checkpoint = _build_checkpoint(place, dialect, headers, index, config, dtype, headers_only)
    for entry in checkpoint.entries.values():
        if without_fp4 and entry.is_fp4:
            raise entry.error(f"is already quantised ({entry.storage}); start from the original")
    return checkpoint


def find_quant_config(config: Section) -> Section:
    """Returns the checkpoint's quantisation config, from whichever file and key holds it."""
    for section in (config, config.child("text_config")):
        for key in QUANT_CONFIG_KEYS:
            if quant_config := section.child(key):
                is_vague = quant_config.values.get("quant_method") == "modelopt" and not (
                    {"quant_algo", "quantization"} & set(quant_config.values)
                )
                return (
                    is_vague and Section.read(config.file.with_name(aux_files.MODELOPT_CONFIG))
                ) or quant_config
    return Section.read(config.file.with_name(aux_files.MODELOPT_CONFIG))


def declares_fp4(config: Section) -> bool:
    """Returns whether config.json, or ModelOpt's file beside it, says that there are FP4 weights."""
    quant_config = find_quant_config(config)
    # DeepSeek-V4 says so outside its quantisation config.
    return dialects.states_fp4(quant_config) or (
        bool(quant_config) and config.values.get("expert_dtype") == "fp4"
    )


def without_quantisation(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in QUANT_CONFIG_KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantisation(plain["text_config"])
    return plain


def _model_dtype(config: Section, tensors: Iterable[Stored]) -> torch.dtype:
    for section in (config, config.child("text_config")):
        for key in ("dtype", "torch_dtype"):
            if dtype := DTYPES_BY_NAME.get(str(section.values.get(key))):
                return dtype
    # A matrix is the best witness. A diffusers model may have no dense one.
    weights = sorted(
        (each for each in tensors if each.name.endswith((".weight", ".bias"))),
        key=lambda each: len(each.shape) != 2,
    )
    return next(
        (_STORED_DTYPES[name] for name in (each.dtype for each in weights) if name in _STORED_DTYPES),
        torch.bfloat16,
    )


def _build_checkpoint(
    source: sources.Folder,
    dialect: Dialect,
    headers: dict[str, Header],
    index: dict[str, str],
    config: Section,
    dtype: torch.dtype | None,
    headers_only: bool,
) -> Checkpoint:
    folder, metadata = source.folder, [header.metadata for header in headers.values()]
    tensors = shards.merge(headers, index, folder)
    dtype = dtype or _model_dtype(config, tensors.values())
    files = [folder / name for name in headers]
    if not tensors:
        raise CheckpointError("holds no tensors", files[0])

    def parse(raw: Collection[str]) -> list[Entry]:
        pool = Pool(
            {name: each for name, each in tensors.items() if name not in raw}, dtype, config, metadata
        )
        weights = dialect.take_weights(pool)
        entries = [*weights, *_plain_entries(pool, weights, dialect)]
        if not headers_only:
            pool.check_values()
        return entries + [Entry.of(tensors[name]) for name in raw]

    try:
        entries = parse(())
    except CheckpointError as error:
        if not drafts.is_draft(error.tensor or "", config.values):
            raise
        # Draft layers are only ever copied, so they need not be understood.
        entries = parse({name for name in tensors if drafts.is_draft(name, config.values)})
    # Sort by shard, so that a streaming reader needs one shard at a time.
    positions = {file: position for position, file in enumerate(files)}
    entries.sort(key=lambda entry: (positions[entry.file or files[0]], entry.name))
    return Checkpoint(
        source,
        dialect.name if any(entry.is_quantised for entry in entries) else None,
        {entry.name: entry for entry in entries},
        files,
        without_quantisation(config.values),
        dtype,
        dialect.has_fp8_cache,
    )


def _plain_entries(pool: Pool, weights: list[Entry], dialect: Dialect) -> Iterator[Entry]:
    """Yields the unquantised tensors. Raises on an unknown one that could change a quantised layer."""
    quantised = {entry.layer: entry for entry in weights}
    for name, stored in pool.tensors.items():
        pieces = name.split(".")
        owners = [
            quantised[layer]
            for end in range(len(pieces))
            if (layer := ".".join(pieces[: end + 1])) in quantised
        ]
        if kv_cache.is_kv_cache_tensor(name):
            pass
        elif owners and name != f"{owners[-1].layer}.bias":
            raise stored.error(f"is unknown to fp4kit, and {owners[-1].layer} would be wrong without it")
        elif owners and stored.shape != owners[-1].shape[:-1]:
            raise stored.error(f"must have shape {list(owners[-1].shape[:-1])}, got {list(stored.shape)}")
        elif name.endswith(_PART_ENDINGS) or stored.dtype.startswith(("F4", "F6", "F8")):
            raise stored.error(
                f"({stored.dtype}) belongs to a quantisation that fp4kit cannot read as {dialect.name}"
            )
        yield Entry.of(stored)


def summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    """Describes a checkpoint from its headers, as `fp4kit inspect --json` prints it."""
    entries = list(checkpoint.entries.values())
    schemes = [entry.scheme for entry in entries if entry.scheme and entry.is_fp4]
    by_storage: dict[str, list[Entry]] = {}
    for entry in entries:
        by_storage.setdefault(entry.storage, []).append(entry)
    sizes = {size for scheme in schemes for size in (scheme.input_rotation, scheme.output_rotation) if size}
    model_type = checkpoint.config.get("model_type")
    return {
        "path": str(checkpoint.folder),
        "dialect": checkpoint.dialect,
        "model_type": model_type if isinstance(model_type, str) else None,
        "formats": sorted({scheme.format for scheme in schemes}),
        "activations": sorted({scheme.activations for scheme in schemes if scheme.activations}),
        "rotations": sorted(sizes),
        "has_kv_cache_scales": any(kv_cache.is_kv_cache_tensor(entry.name) for entry in entries),
        "files": [str(file.relative_to(checkpoint.folder)) for file in checkpoint.files],
        "total": _totals(entries),
        "storage": {name: _totals(some) for name, some in sorted(by_storage.items())},
        "tensors": [
            {"name": entry.name, "storage": entry.storage, "shape": list(entry.shape), "bytes": entry.nbytes}
            for entry in entries
        ],
    }


def _totals(entries: list[Entry]) -> dict[str, int]:
    parameters = sum(math.prod(entry.shape) for entry in entries)
    return {
        "tensors": len(entries),
        "parameters": parameters,
        "bytes": sum(entry.nbytes for entry in entries),
    }
