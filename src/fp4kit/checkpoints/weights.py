"""A checkpoint independent of its dialect: one `Entry` for each tensor of the unquantised model.

Entries are lazy. Opening a checkpoint reads only headers, and an entry's data is read when it is asked for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import aux_files
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.headers import Stored
from fp4kit.checkpoints.sources import Folder
from fp4kit.core import checks
from fp4kit.core.activations import ROTATIONS
from fp4kit.core.formats import FORMATS, FP32_MAX, FP32_MIN_NORMAL, MXFP4, MXFP8, Format, fp8_format
from fp4kit.tensor import FP4Tensor, QuantizedTensor, from_parts

FP8 = "fp8"
# Activations in FP8 under a stored scale. fp4kit does not run them, but keeps them for an FP8 layer.
STATIC_FP8 = "static float8 (tensor)"


@dataclass(frozen=True)
class Scheme:
    """How a layer with a packed weight should run: its format, activations and rotations."""

    # As `formats.stored_format` takes it, so FP8's says what shares a scale.
    format: str
    # "nvfp4" (always with a stored input scale), "mxfp4", "fp8", or a description of a kind that fp4kit
    # lacks.
    activations: str | None = None
    # The sizes of the block Hadamard rotations that must be run before and after the GEMM.
    input_rotation: int | None = None
    output_rotation: int | None = None

    @property
    def is_fp4(self) -> bool:
        return self.format in FORMATS

    @property
    def has_input_scale(self) -> bool:
        return self.activations == "nvfp4" or (self.activations == STATIC_FP8 and not self.is_fp4)

    @property
    def is_rotated(self) -> bool:
        return bool(self.input_rotation or self.output_rotation)

    @property
    def fused_rotation(self) -> int | None:
        """The input rotation, if the kernels can fuse it and an `FP4Tensor` can therefore carry it."""
        return self.input_rotation if self.input_rotation in ROTATIONS else None

    @property
    def has_unfused_rotations(self) -> bool:
        return self.output_rotation is not None or self.input_rotation != self.fused_rotation


def dense(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def _no_input_scale() -> None:
    return None


@dataclass(frozen=True)
class Entry:
    """One tensor of the model, dense or quantised, which has not been read yet."""

    name: str
    file: Path | None
    shape: tuple[int, ...]
    # "nvfp4", "mxfp4", "fp8" for scaled FP8, or how else the file holds it, such as "bf16".
    storage: str
    # Its size in the file, scales included.
    nbytes: int
    # Returns the tensor on the CPU. It is packed exactly when the entry has a scheme.
    read: Callable[[], Tensor]
    scheme: Scheme | None = None
    # Returns an fp32 multiplier, or None if the file has no scale or a placeholder of zero.
    read_input_scale: Callable[[], Tensor | None] = _no_input_scale

    @classmethod
    def of(cls, stored: Stored) -> Entry:
        return cls(stored.name, stored.file, stored.shape, stored.dtype.lower(), stored.nbytes, stored.read)

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_quantised(self) -> bool:
        return self.storage in (*FORMATS, FP8)

    @property
    def is_fp4(self) -> bool:
        return self.storage in FORMATS

    @property
    def is_layer_weight(self) -> bool:
        return self.name.endswith(".weight") and len(self.shape) == 2

    def expanded(self) -> Entry:
        """Returns the entry as one that reads dense."""
        return replace(self, scheme=None, read=lambda: dense(self.read())) if self.scheme else self

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(cause, self.file, self.name)


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint: its entries, config and files."""

    source: Folder
    # None, if nothing in it is quantised.
    dialect: str | None
    entries: dict[str, Entry]
    files: list[Path]
    # config.json without its quantisation config.
    config: dict[str, Any]
    # The dtype that its packed weights report.
    dtype: torch.dtype
    # Whether it has per-tensor FP8 scales for the KV cache.
    has_fp8_cache: bool

    @property
    def folder(self) -> Path:
        return self.source.folder

    def copy_aux_files(self, target: Path) -> None:
        aux_files.copy(self.folder, self.source.find_aux_files(self.files), target)


# --- Building an entry from its parts. Headers are checked at once, and values when they are read


FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")
FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
SCALE_DTYPES = {"e8m0": ("U8", "F8_E8M0"), "e4m3": ("F8_E4M3",)}
# DeepSeek's, and the default of every writer of block-scaled FP8.
FP8_BLOCK = 128


def weight_shape(codes: Stored) -> tuple[int, ...]:
    codes.expect_dtype("U8")
    if len(codes.shape) < 2 or 0 in codes.shape or max(codes.shape) > checks.MAX_EXTENT // 2:
        raise codes.error(f"must have shape [N, K/2], got {list(codes.shape)}")
    return (*codes.shape[:-1], 2 * codes.shape[-1])


def format_of(codes: Stored, scales: Stored, allowed: Collection[str]) -> Format:
    """Returns the format, among `allowed`, that the shapes of the codes and the row-major scales imply."""
    *rows, k = weight_shape(codes)
    sizes = {name: FORMATS[name].block_size for name in sorted(allowed)}
    wanted = {name: (*rows, k // size) for name, size in sizes.items() if k % size == 0}
    if not wanted:
        raise codes.error(f"has shape {list(codes.shape)}, whose K = {k} is not a whole number of blocks")
    for name, shape in wanted.items():
        if scales.shape == shape:
            scales.expect_dtype(*SCALE_DTYPES[FORMATS[name].scale_type])
            return FORMATS[name]
    shapes = " or ".join(f"{list(shape)} for {name}" for name, shape in wanted.items())
    raise scales.error(
        f"has shape {list(scales.shape)}, but {codes.name} of {list(codes.shape)} needs {shapes}"
    )


def scale_bytes(scales: Tensor, format: Format, origin: Stored) -> Tensor:
    scales = scales.view(torch.uint8)
    is_nan = (scales & format.nan_scale_byte) == format.nan_scale_byte
    if is_nan.any():
        raise origin.error(f"holds a NaN scale, at {is_nan.nonzero()[0].tolist()}")
    return scales


def global_scale_reader(
    stored: Stored, shape: tuple[int, ...], is_divisor: bool = False
) -> Callable[[], Tensor]:
    """Returns a reader of the global scale: one value, one for each row, or one for each expert."""
    stored.expect_dtype(*FLOAT_DTYPES)
    shapes = {math.prod(shape[:-1]): (*shape[:-1], 1), math.prod(shape[:-2]): (*shape[:-2], 1, 1), 1: ()}
    if (count := math.prod(stored.shape)) not in shapes:
        raise stored.error(
            f"must hold one scale, or one for each of {shape[-2]} rows, got {list(stored.shape)}"
        )

    def read() -> Tensor:
        values = stored.read().float().reshape(shapes[count])
        multipliers = values.reciprocal() if is_divisor else values
        if (is_bad := ~((multipliers > 0) & multipliers.isfinite())).any():
            raise stored.error(f"must be positive and finite, got {_format_number(values[is_bad][0].item())}")
        return multipliers

    return read


def input_scale_reader(stored: Stored | None, is_divisor: bool = False) -> Callable[[], Tensor | None]:
    """Returns a reader of the input scale. It checks only on reading, as W4A16 never needs the scale."""

    def read() -> Tensor | None:
        if stored is None:
            return None
        stored.expect_dtype(*FLOAT_DTYPES)
        values = stored.read().float().unique()
        if len(values) > 1 and not values.isnan().any():
            raise stored.error(f"must hold one scale, got shape {list(stored.shape)}")
        # A writer that saw no calibration data leaves an amax of zero.
        if not len(values) or values[-1] == 0 or (is_divisor and values[-1] == math.inf):
            return None
        multiplier = values[-1].reciprocal() if is_divisor else values[-1]
        if not FP32_MIN_NORMAL <= multiplier <= FP32_MAX:
            raise stored.error(f"must be positive and finite, got {_format_number(values[-1].item())}")
        return multiplier

    return read


def _format_number(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)


def fp4_entry(
    name: str,
    scheme: Scheme,
    dtype: torch.dtype,
    codes: Stored,
    scales: Stored,
    global_scale: Stored | None = None,
    input_scale: Stored | None = None,
    *,
    holds_divisors: bool = False,
) -> Entry:
    """Builds the entry of an FP4 weight. `codes` and `scales` must read in the portable layout."""
    format, shape = format_of(codes, scales, [scheme.format]), weight_shape(codes)
    if global_scale and not format.has_global_scale:
        raise global_scale.error(f"is a global scale, which {format} does not have")
    read_global_scale = global_scale and global_scale_reader(global_scale, shape, holds_divisors)

    def read() -> Tensor:
        return FP4Tensor.from_packed(
            codes.read(),
            scale_bytes(scales.read(), format, scales),
            format.name,
            global_scale=read_global_scale() if read_global_scale else None,
            rotation=scheme.fused_rotation,
            dtype=dtype,
        )

    nbytes = sum(part.nbytes for part in (codes, scales, global_scale, input_scale) if part)
    read_input_scale = input_scale_reader(input_scale, holds_divisors)
    return Entry(name, codes.file, shape, format.name, nbytes, read, scheme, read_input_scale)


def fp8_entry(
    name: str,
    dtype: torch.dtype,
    values: Stored,
    scales: Stored,
    blocks: Collection[tuple[int, int]] = (),
    activations: str | None = None,
    input_scale: Stored | None = None,
) -> Entry:
    """Builds the entry of an FP8 weight, with scales for the tensor, its rows or its blocks.

    `blocks` are the sizes that the config states. E5M2, which no writable dialect has, reads as dense.
    """
    values.expect_dtype(*FP8_DTYPES)
    scales.expect_dtype(*FLOAT_DTYPES, *SCALE_DTYPES["e8m0"])
    if len(values.shape) != 2 or 0 in values.shape:
        raise values.error(f"must have shape [N, K], got {list(values.shape)}")
    n, k = values.shape
    # ModelOpt gives block scales the shape [rows, 1, columns, 1].
    grid = (scales.shape[0] if scales.shape else 1, math.prod(scales.shape[1:]))
    # A weight that is smaller than one block still belongs with the others.
    stated = blocks if len(scales.shape) > 1 else ()
    candidates = [*stated, (0, 0), (1, 0), *blocks, (1, MXFP8.block_size), (FP8_BLOCK, FP8_BLOCK)]
    fitting = [each for each in candidates if (-(-n // (each[0] or n)), -(-k // (each[1] or k))) == grid]
    if not fitting:
        raise scales.error(
            f"has shape {list(scales.shape)}, which matches no block size for an FP8 weight of {[n, k]}"
        )
    is_e8m0, is_e4m3 = scales.dtype not in FLOAT_DTYPES, values.dtype == "F8_E4M3"
    format = MXFP8 if is_e8m0 and (1, MXFP8.block_size) in fitting else fp8_format(*fitting[0])

    def read() -> Tensor:
        factors = scales.read().reshape(grid)
        factors = MXFP4.decode_scales(factors.view(torch.uint8)) if is_e8m0 else factors.float()
        if not factors.isfinite().all():
            raise scales.error("holds a NaN or infinite scale")
        factors = factors[torch.arange(n) // (format.block_rows or n)]
        if not is_e4m3:
            return (
                values.read().float().mul_(factors[:, torch.arange(k) // (format.block_size or k)]).to(dtype)
            )
        try:
            return from_parts(format, values.read(), factors, None, None, dtype)
        except CheckpointError:
            raise
        except ValueError as error:
            raise values.error(f"cannot be used: its {error}") from None

    nbytes = sum(part.nbytes for part in (values, scales, input_scale) if part)
    scheme = Scheme(format.name, STATIC_FP8 if input_scale else activations) if is_e4m3 else None
    return Entry(name, values.file, (n, k), FP8, nbytes, read, scheme, input_scale_reader(input_scale))
