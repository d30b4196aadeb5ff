"""`load_tensors`, and the opening of a checkpoint in any dialect."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import companions, dialects, documents, kv_cache, shards, sources
from fp4kit.checkpoints.dialects import Dialect, Pool, gguf
from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.entries import Checkpoint, Entry
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.headers import Header, Stored
from fp4kit.core.formats import DTYPES_BY_NAME

# Early compressed-tensors used the second.
STATEMENT_KEYS = ("quantization_config", "compression_config")
_STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# A tensor named so means nothing apart from a quantised weight.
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
        tensors[entry.name] = entry.read()
        if (scale := entry.read_input_scale()) is not None:
            tensors[f"{entry.layer}.input_scale"] = scale
    return tensors


def open_checkpoint(
    source: str | os.PathLike[str],
    revision: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    headers_only: bool = False,
    tensors_only: bool = False,
    dense_only: bool = False,
) -> Checkpoint:
    """Checks all that the configs and headers can show. Weights are read only when an entry is asked to.

    With `headers_only` nothing else is read or downloaded, and the entries must stay unread.
    With `tensors_only` the caller does not take them for the whole model, so an adapter may lie beside them.
    """
    place = sources.locate(source, revision)
    folder, present = place.folder, place.names()
    in_gguf = [name for name in present if name.endswith(gguf.SUFFIX)]
    if in_gguf and not any(name.endswith((".safetensors", shards.INDEX)) for name in present):
        if dense_only:
            raise CheckpointError("is GGUF, and only safetensors can be quantised", folder / in_gguf[0])
        names, nothing = shards.only_set(in_gguf, folder), Section({}, folder)
        place.fetch(names)
        headers = {name: gguf.read_header(folder / name) for name in names}
        return _assembled(
            place, gguf.GGUF(nothing), headers, {}, nothing, dtype or torch.bfloat16, headers_only
        )

    if companions.ADAPTER_CONFIG in present and not (headers_only or tensors_only):
        cause = (
            "is a PEFT adapter's, which transformers would apply and fp4kit would not; "
            "merge the adapter into the model, or move it to a folder of its own"
        )
        raise CheckpointError(cause, folder / companions.ADAPTER_CONFIG)
    config = Section.read(folder / documents.CONFIG)
    statement = _statement(config)
    if dense_only and statement:
        method = statement.values.get("quant_method", "modelopt")
        raise CheckpointError(
            f"says that the model is already quantised ({method}); start from the original", statement.file
        )
    dialect = dialects.stated(statement) if statement else None
    names, index = place.select(config)
    if not headers_only:
        place.fetch(names)
    headers = {name: place.peek(name) for name in names}
    dialect = dialect or dialects.inferred(
        [key for each in headers.values() for key in each.tensors], statement
    )
    checkpoint = _assembled(place, dialect, headers, index, config, dtype, headers_only)
    for entry in checkpoint.entries.values():
        if dense_only and entry.is_quantised:
            raise entry.error(f"is already quantised ({entry.storage}); start from the original")
    return checkpoint


def _statement(config: Section) -> Section:
    """What the checkpoint says of its quantisation, wherever it says it."""
    for section in (config, config.child("text_config")):
        for key in STATEMENT_KEYS:
            if statement := section.child(key):
                is_vague = statement.values.get("quant_method") == "modelopt" and not (
                    {"quant_algo", "quantization"} & set(statement.values)
                )
                return (
                    is_vague and Section.read(config.file.with_name(companions.MODELOPT_CONFIG))
                ) or statement
    return Section.read(config.file.with_name(companions.MODELOPT_CONFIG))


def without_quantisation(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in STATEMENT_KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantisation(plain["text_config"])
    return plain


def _own_dtype(config: Section, tensors: Iterable[Stored]) -> torch.dtype:
    for section in (config, config.child("text_config")):
        for key in ("dtype", "torch_dtype"):
            if dtype := DTYPES_BY_NAME.get(str(section.values.get(key))):
                return dtype
    matrices = (each.dtype for each in tensors if len(each.shape) == 2 and each.name.endswith(".weight"))
    return next((_STORED_DTYPES[name] for name in matrices if name in _STORED_DTYPES), torch.bfloat16)


def _assembled(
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
    pool = Pool(tensors, dtype or _own_dtype(config, tensors.values()), config, metadata)
    files = [folder / name for name in headers]
    if not pool.tensors:
        raise CheckpointError("holds no tensors", files[0])
    weights = dialect.take_weights(pool)
    entries = [*weights, *_leftovers(pool, weights, dialect)]
    if not headers_only:
        pool.check_values()
    # One shard after another, so that whoever streams them needs one at a time.
    positions = {file: position for position, file in enumerate(files)}
    entries.sort(key=lambda entry: (positions[entry.file or files[0]], entry.name))
    return Checkpoint(
        source,
        dialect.name if weights else None,
        {entry.name: entry for entry in entries},
        files,
        without_quantisation(config.values),
        pool.dtype,
        dialect.has_fp8_cache,
    )


def _leftovers(pool: Pool, weights: list[Entry], dialect: Dialect) -> Iterator[Entry]:
    """The plain tensors. One that might change what a quantised layer computes is never among them."""
    quantised = {entry.layer: entry for entry in weights}
    for name, stored in pool.tensors.items():
        pieces = name.split(".")
        owners = [
            quantised[layer]
            for end in range(len(pieces))
            if (layer := ".".join(pieces[: end + 1])) in quantised
        ]
        if kv_cache.belongs(name):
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
