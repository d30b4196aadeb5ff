"""Random operands."""

import torch

from fp4kit import FP4Tensor, FP8Tensor
from fp4kit.extras import ResidualTensor
from tests.oracles import BLOCK

FP8_BLOCKS = {"fp8": None, "fp8-1x128": 128}


def varied(*shape):
    """Normal values whose size changes from block to block, so that a misplaced scale shows."""
    *rows, k = shape
    return torch.randn(shape) * torch.exp2(torch.randint(-3, 2, (*rows, k // 16))).repeat_interleave(16, -1)


def fp8(*shape, block=None, device="cpu"):
    *leading, k = shape
    codes = (torch.randn(shape, device=device) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.exp2(torch.rand(*leading, -(-k // (block or k)), device=device) * 3 - 12)
    return FP8Tensor.from_packed(codes, scales, block_size=block)


def weight(n, k, format, device):
    """Packed from random bytes, so that it does not rest on the quantiser."""
    if format in FP8_BLOCKS:
        return fp8(n, k, block=FP8_BLOCKS[format], device=device)
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device=device)
    low, high = (120, 126) if format == "mxfp4" else (0x28, 0x50)
    scales = torch.randint(low, high, (n, k // BLOCK[format]), dtype=torch.uint8, device=device)
    global_scale = None if format == "mxfp4" else 0.037
    if format == "nvfp4+fp8":
        corrections = torch.randn(n, k, device=device).to(torch.float8_e4m3fn)
        return ResidualTensor.from_packed(codes, scales, corrections, global_scale=global_scale)
    return FP4Tensor.from_packed(codes, scales, format, global_scale=global_scale)


def identity(k, format, device):
    """A GEMM with it shows exactly what became of x."""
    ones = torch.eye(k, dtype=torch.uint8, device=device) * 2
    scales = torch.full((k, k // BLOCK[format]), 127 if format == "mxfp4" else 0x38, dtype=torch.uint8)
    return FP4Tensor.from_packed(ones[:, ::2] | ones[:, 1::2] << 4, scales.to(device), format)


def every_scale(format, device, largest_bytes=None):
    """A row for each largest scale byte, with the bytes below it and every code."""
    largest = torch.arange(*largest_bytes or (0, 253 if format == "mxfp4" else 127))
    below = torch.arange(32 if format == "mxfp4" else 128)
    scales = (largest[:, None] - below).clamp(min=0).to(torch.uint8)
    codes = torch.arange(scales.shape[1] * BLOCK[format]).add(largest[:, None]).mul(7) % 16
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return FP4Tensor.from_packed(pairs, scales, format).to(device)


def rows(m, k, dtype, device):
    return varied(m, k).to(device, dtype)


def stack(experts, n, k, format, device, global_scale_shape=None):
    """NVFP4's global scales differ from expert to expert, or have the shape that is given."""
    if format in FP8_BLOCKS:
        return fp8(experts, n, k, block=FP8_BLOCKS[format], device=device)
    tall = weight(experts * n, k, format, device)
    global_scale = torch.rand(global_scale_shape or (experts, 1, 1)) / 8 + 0.01 if format == "nvfp4" else None
    parts = (part.unflatten(0, (experts, n)) for part in (tall.codes, tall.scales))
    return FP4Tensor.from_packed(*parts, format, global_scale=global_scale)


def offsets_for(counts, device):
    return torch.tensor(counts).cumsum(0).to(device, torch.int32)
