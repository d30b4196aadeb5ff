"""Which weights the fast kernels decode exactly. `fragment/unpack.py` has the arithmetic."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit import formats
from fp4kit.formats import Format
from fp4kit.packed import Reach

# A row's largest scale decodes as 2, and fp16's last bit is 2^-24.
FP16_EXPONENT_SPREAD = 24
# In E4M3 it is 2^6, so that 6 of it fits, and the last bit is 2^-9.
FP8_EXPONENT_SPREAD = 14
# In bf16 a row is shifted only if it has a scale above 2. The limit then keeps its smallest
# weights, times x, clear of fp32's underflow.
BF16_UNSHIFTED_BYTE = 128
BF16_EXPONENT_SPREAD = 64


def survey(format: Format, lowest: Tensor, highest: Tensor) -> tuple[Tensor | None, Tensor]:
    """From each row's range of scale bytes, the row exponents and the tensor's reach."""
    if format.scale_type == "e4m3":
        # The bytes above are NaN or negative.
        return None, (highest.max() <= formats.E4M3_MAX_BYTE) * int(Reach.FP16)
    spread = highest.short() - lowest
    in_bf16 = (highest <= BF16_UNSHIFTED_BYTE) | (spread <= BF16_EXPONENT_SPREAD)
    in_bf16 &= highest <= formats.E8M0_MAX_FINITE_BYTE
    in_fp16 = in_bf16 & (spread <= FP16_EXPONENT_SPREAD)
    in_fp8 = in_bf16 & (spread <= FP8_EXPONENT_SPREAD)
    return highest, torch.stack((in_bf16, in_fp16, in_fp8)).all(1).sum()


def needed_for(dtype: torch.dtype) -> Reach:
    """The least with which a fast kernel takes x of this 16-bit dtype."""
    return Reach.FP16 if dtype == torch.float16 else Reach.BF16


def obstacle(format: Format, reach: Reach, dtype: torch.dtype) -> str | None:
    """Why these weights cannot meet x of this dtype in a fast kernel, or None if they can."""
    if dtype == torch.float32:
        return "x is float32, and the fast kernels take bfloat16 or float16"
    if reach == Reach.UNKNOWN:
        return "the weight was packed in a CUDA graph, where its scales could not be checked"
    if reach == Reach.FP32 and format.scale_type == "e4m3":
        return "the weight has a block scale that is NaN or negative"
    if reach == Reach.FP32:
        return (
            "the weight has a block scale that is NaN or above 2^125, "
            f"or a row whose scales are more than 2^{BF16_EXPONENT_SPREAD} apart"
        )
    if reach == Reach.BF16 and dtype == torch.float16:
        return (
            f"a row of the weight has scales more than 2^{FP16_EXPONENT_SPREAD} apart, "
            "which float16 cannot hold (bfloat16 can)"
        )
    return None
