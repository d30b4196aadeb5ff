"""llama.cpp's GGUF, which keeps each block's scale beside its codes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp4kit.checkpoints.config import Section, check_content
from fp4kit.checkpoints.dialects.base import Dialect, Pool
from fp4kit.checkpoints.errors import CheckpointError, one_line
from fp4kit.checkpoints.headers import Header, Stamp, Stored, check_unchanged, stamp_of
from fp4kit.checkpoints.weights import SCALE_DTYPES, Entry, Scheme, fp4_entry
from fp4kit.core import environment
from fp4kit.core.formats import MXFP4, NVFP4, Format, pack_nibbles

SUFFIX = ".gguf"
# Each type's format, and how many blocks have their scales stored together ahead of their codes.
_RUNS = {"MXFP4": (MXFP4, 1), "NVFP4": (NVFP4, 4)}
_PLAIN = ("F16", "F32", "F64", "I8", "I16", "I32", "I64")


def read_header(file: Path) -> Header:
    """Lists a GGUF file's tensors. FP4 tensors read as bytes, and ggml's other quantised types as fp32."""
    gguf = environment.require("gguf", "gguf", f"Reading {file}")
    check_content(file)
    stamp = stamp_of(file)
    try:
        reader = gguf.GGUFReader(file)
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"is truncated, or is not a GGUF file: {one_line(error)}", file) from error
    if reader.byte_order != "I":
        raise CheckpointError("is in another machine's byte order", file)
    tensors = {}
    for tensor in reader.tensors:
        kind = tensor.tensor_type.name
        shape = tensor.data.shape if kind in _RUNS else tuple(reversed(tensor.shape.tolist()))
        # The reader's own arrays would each keep the file open.
        read_data = functools.partial(
            _data, file, stamp, tensor.data_offset, tensor.data.dtype, tensor.data.shape
        )
        read = functools.partial(_read, gguf, read_data, tensor.tensor_type, file, tensor.name)
        tensors[tensor.name] = Stored(tensor.name, file, kind, shape, int(tensor.n_bytes), read)
    return Header(tensors, Section({}, file))


def _data(file: Path, stamp: Stamp, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    check_unchanged(file, stamp)
    return np.fromfile(file, dtype, math.prod(shape), offset=offset).reshape(shape)


def _read(gguf: Any, read_data: Callable[[], np.ndarray], kind: Any, file: Path, name: str) -> Tensor:
    if kind.name in (*_PLAIN, *_RUNS, "BF16"):
        values = torch.from_numpy(read_data())
        return values.view(torch.bfloat16) if kind.name == "BF16" else values
    try:
        return torch.from_numpy(gguf.dequantize(read_data(), kind))
    except NotImplementedError as error:
        raise CheckpointError(f"has type {kind.name}, which gguf cannot decode", file, name) from error


class GGUF(Dialect):
    name = "gguf"

    def take_weights(self, pool: Pool) -> list[Entry]:
        return [_take(raw, pool) for raw in list(pool.tensors.values()) if raw.dtype in _RUNS]


def _take(raw: Stored, pool: Pool) -> Entry:
    del pool.tensors[raw.name]
    format, run = _RUNS[raw.dtype]
    half = format.block_size // 2
    rows, blocks = raw.shape[:-1], raw.shape[-1] // (1 + half)

    def split(tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.unflatten(-1, (-1, run * (1 + half))).tensor_split([run], -1)

    def read_codes(tensor: Tensor) -> Tensor:
        # Byte j of a block holds element j in its low nibble, and element j + half in its high nibble.
        pairs = split(tensor)[1].reshape(*rows, blocks, half)
        return pack_nibbles(torch.cat((pairs & 0xF, pairs >> 4), -1).flatten(-2))

    codes = raw.viewed_as((*rows, blocks * half), read_codes, "U8")
    scale_dtype = SCALE_DTYPES[format.scale_type][0]
    scales = raw.viewed_as(
        (*rows, blocks), lambda tensor: _scales(split(tensor)[0].flatten(-2), format), scale_dtype
    )
    layer = raw.name.removesuffix(".weight")
    outer = (
        pool.take(f"{layer}.{part}") or pool.take(f"{raw.name}.{part}") for part in ("scale", "input_scale")
    )
    return fp4_entry(raw.name, Scheme(format.name), pool.dtype, codes, scales, *outer)


def _scales(scales: Tensor, format: Format) -> Tensor:
    if format is MXFP4:
        return scales.contiguous()
    # ggml's E4M3 has no sign, and reads the byte that is elsewhere NaN as zero.
    return torch.where(scales == NVFP4.nan_scale_byte, 0, scales & 0x7F)
