"""What the bits mean: the two formats, and codecs for their elements and scales."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

E2M1_MAX = 6.0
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
    """E2M1 elements in blocks along K, each block with a one-byte scale."""

    name: str
    block_size: int
    scale_type: str
    nan_scale_byte: int
    has_global_scale: bool
    scale_rules: tuple[str, ...]
    activation_rule: str

    def __repr__(self) -> str:
        return self.name

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float8_e8m0fnu if self.scale_type == "e8m0" else torch.float8_e4m3fn

    def decode_scales(self, scales: Tensor) -> Tensor:
        """Scale bytes to fp32."""
        return scales.view(self.scale_dtype).float()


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


def format_named(name: object, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{argument} must be 'mxfp4' or 'nvfp4', got {name!r}")
    return FORMATS[name]


def _e2m1_steps(magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest E2M1 magnitude as a count of steps, and the step: 0.5, then 1 from 2, 2 from 4."""
    magnitude = magnitude.clamp(max=E2M1_MAX)
    binade = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = binade.clamp_(min=1.0).mul_(0.5)
    return magnitude.div_(step).round_(), step


def round_to_e2m1(magnitude: Tensor) -> Tensor:
    """Non-negative fp32 to the nearest E2M1 value, ties to even, saturating."""
    count, step = _e2m1_steps(magnitude)
    return count.mul_(step)


def encode_e2m1(values: Tensor) -> Tensor:
    """Finite fp32 to one code a byte, ties to even, saturating."""
    count, step = _e2m1_steps(values.abs())
    codes = (count + 2 * step.floor()).to(torch.uint8)
    return codes | (values < 0).to(torch.uint8) * E2M1_SIGN


def decode_e2m1(codes: Tensor) -> Tensor:
    """One code a byte to fp32."""
    # An fp16 whose bits 15 and 11..9 hold a code equals its value times 2^-14, subnormals included.
    wide = codes.to(torch.int16)
    return ((wide << 12 & -0x8000) | (wide << 9 & 0x0E00)).view(torch.float16).float().mul_(2.0**14)


def encode_e4m3(scales: Tensor) -> Tensor:
    """Non-negative fp32 to the nearest positive E4M3 byte."""
    # Up to torch 2.11 the cast turns overflow into NaN, and a zero scale could not be divided by.
    return scales.clamp(E4M3_MIN, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def pack_nibbles(codes: Tensor) -> Tensor:
    """[..., K] codes to [..., K/2] bytes, the even element low."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 0xF, pairs >> 4), dim=-1).flatten(-2)
