"""The MXFP4, NVFP4 and FP8 formats, and torch codecs for their elements and scales."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}

E2M1_MAX = 6.0
# A value above this many block scales counts as clipped: it is half a step past `E2M1_MAX`.
CLIPPED_ABOVE = 7.0
E2M1_SIGN = 0x8
E4M3_MAX = 448.0
E4M3_MIN = 2.0**-9
E4M3_MAX_BYTE = 0x7E
E4M3_ONE_BYTE = 0x38
# 6 * 2^125 is the largest element times a power of two that fp32 holds.
E8M0_MAX_FINITE_BYTE = 252

FP32_MAX = torch.finfo(torch.float32).max
FP32_MIN_NORMAL = torch.finfo(torch.float32).tiny


@dataclass(frozen=True, eq=False)
class Format:
    """An FP4 format: E2M1 elements in blocks along K, with a one-byte scale for each block."""

    is_fp8: ClassVar[bool] = False

    name: str
    block_size: int
    scale_type: str
    nan_scale_byte: int
    has_global_scale: bool
    scale_rules: tuple[str, ...]
    # The scale rule with which activations are quantised.
    activation_rule: str
    # Whether each element also has an E4M3 correction, which is added to its code before the scales apply.
    has_corrections: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float8_e8m0fnu if self.scale_type == "e8m0" else torch.float8_e4m3fn

    def decode_scales(self, scales: Tensor) -> Tensor:
        """Converts scale bytes to fp32."""
        return scales.view(self.scale_dtype).float()

    def row_widths(self, k: int) -> tuple[int, int]:
        """Returns the bytes of codes and the number of scales in a row of K elements."""
        return k // 2, k // self.block_size

    def row_bytes(self, k: int) -> int:
        return sum(self.row_widths(k))


MXFP4 = Format(
    name="mxfp4",
    block_size=32,
    scale_type="e8m0",
    nan_scale_byte=0xFF,
    has_global_scale=False,
    scale_rules=("search", "floor", "even", "ceil", "rceil"),
    activation_rule="even",
)
NVFP4 = Format(
    name="nvfp4",
    block_size=16,
    scale_type="e4m3",
    nan_scale_byte=0x7F,
    has_global_scale=True,
    scale_rules=("search", "absmax", "four_over_six"),
    activation_rule="absmax",
)
FORMATS = {format.name: format for format in (MXFP4, NVFP4)}
FORMATS_BY_BLOCK_SIZE = {format.block_size: name for name, format in FORMATS.items()}
# A code's rounding error is at most about 2 block scales, so E4M3 holds it with no scale of its own.
RESIDUAL = replace(NVFP4, name="nvfp4+fp8", has_corrections=True)
STORED_FORMATS = {**FORMATS, RESIDUAL.name: RESIDUAL}


@dataclass(frozen=True, eq=False, repr=False)
class Fp8Format(Format):
    """E4M3 elements, with a scale for each block of `block_rows` by `block_size`. A side of 0 spans all.

    In memory each row has its own fp32 copy of its scales, so rows can be split, stacked and looked up.
    """

    is_fp8: ClassVar[bool] = True

    block_rows: int = 1

    def row_widths(self, k: int) -> tuple[int, int]:
        return k, -(-k // self.block_size) if self.block_size else 1

    def row_bytes(self, k: int) -> int:
        return k + 4 * self.row_widths(k)[1]


_FP8_NAMES = {(1, 0): "fp8", (0, 0): "fp8-tensor"}


@functools.cache
def fp8_format(rows: int, columns: int, /) -> Fp8Format:
    name = _FP8_NAMES.get((rows, columns), f"fp8-{rows}x{columns}")
    return Fp8Format(name, columns, "fp32", 0, False, ("search",), "search", block_rows=rows)


# fp4kit itself quantises to the first, which has a scale for each row.
FP8, FP8_PER_TENSOR = (fp8_format(*block) for block in _FP8_NAMES)
MXFP8 = replace(fp8_format(1, MXFP4.block_size), name="mxfp8", scale_type="e8m0")
WEIGHT_FORMATS: dict[str, Format] = {**FORMATS, FP8.name: FP8}
_NAMED: dict[str, Format] = {**STORED_FORMATS, **{each.name: each for each in (FP8, FP8_PER_TENSOR, MXFP8)}}


def stored_format(name: str) -> Format:
    """Returns the format that has this name, which for FP8 may give the blocks, as in "fp8-128x128"."""
    return _NAMED.get(name) or fp8_format(*map(int, name.removeprefix("fp8-").split("x")))


def format_named(name: object, argument: str = "format", known: dict[str, Format] = FORMATS) -> Format:
    if not isinstance(name, str) or name not in known:
        *first, last = map(repr, known)
        raise ValueError(f"{argument} must be {', '.join(first)} or {last}, got {name!r}")
    return known[name]


def _e2m1_steps(magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds to E2M1, and returns the number of grid steps and the step: 0.5, then 1 from 2, 2 from 4."""
    magnitude = magnitude.clamp(max=E2M1_MAX)
    binade = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = binade.clamp_(min=1.0).mul_(0.5)
    return magnitude.div_(step).round_(), step


def round_to_e2m1(magnitude: Tensor) -> Tensor:
    """Rounds non-negative fp32 to the nearest E2M1 value, ties to even, saturating."""
    count, step = _e2m1_steps(magnitude)
    return count.mul_(step)


def encode_e2m1(values: Tensor) -> Tensor:
    """Encodes finite fp32 as one E2M1 code per byte, ties to even, saturating."""
    count, step = _e2m1_steps(values.abs())
    codes = (count + 2 * step.floor()).to(torch.uint8)
    return codes | (values < 0).to(torch.uint8) * E2M1_SIGN


def decode_e2m1(codes: Tensor) -> Tensor:
    """Decodes one E2M1 code per byte to fp32."""
    # An fp16 whose bits 15 and 11..9 hold a code equals its value times 2^-14, subnormals included.
    wide = codes.to(torch.int16)
    return ((wide << 12 & -0x8000) | (wide << 9 & 0x0E00)).view(torch.float16).float().mul_(2.0**14)


def encode_e4m3(scales: Tensor) -> Tensor:
    """Encodes non-negative fp32 as the nearest positive E4M3 byte."""
    # Up to torch 2.11 the cast turns overflow into NaN, and a zero scale could not be divided by.
    return scales.clamp(E4M3_MIN, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def encode_fp8(values: Tensor) -> Tensor:
    """Encodes signed fp32 as the nearest E4M3 byte, saturating. NaN and minus zero become zero."""
    values = values.nan_to_num(nan=0.0).clamp_(-E4M3_MAX, E4M3_MAX).add_(0.0)
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def decode_fp8(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs codes [..., K] into bytes [..., K/2], with the even element in the low nibble."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 0xF, pairs >> 4), dim=-1).flatten(-2)


def pack_bits(mask: Tensor) -> Tensor:
    """Packs bool [..., K] into bytes [..., K/8], with the first element in the lowest bit."""
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask.unflatten(-1, (-1, 8)).to(torch.uint8) << places).sum(-1, dtype=torch.uint8)


def unpack_bits(bits: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unsqueeze(-1) >> places & 1).bool().flatten(-2)
