"""The fragment kernels' decoding arithmetic, run in torch with each PTX instruction emulated.

Gluon has no interpreter, so without a GPU this is as much of those kernels as can be run.
"""

import types

import pytest
import torch

from fp4kit import formats
from fp4kit.kernels.fragment import reach
from fp4kit.layouts import FRAGMENT
from fp4kit.packed import Reach
from tests import oracles

gl = pytest.importorskip("triton.experimental.gluon.language")
TORCH_TYPES = {gl.bfloat16: torch.bfloat16, gl.float16: torch.float16}


def halves(value, dtype):
    return torch.as_tensor(value, dtype=torch.int32).unsqueeze(-1).contiguous().view(dtype)


def on_halves(operation, a, b, dtype):
    return operation(halves(a, dtype), halves(b, dtype)).contiguous().view(torch.int32).squeeze(-1)


def multiply_by_half(pair, factors, half, dtype):
    return halves(pair, TORCH_TYPES[dtype]) * halves(factors, TORCH_TYPES[dtype])[..., half, None]


@pytest.fixture
def unpack():
    """The module's functions as plain Python."""
    from fp4kit.kernels.fragment import unpack as module

    scope = {name: value.value for name, value in vars(module).items() if isinstance(value, gl.constexpr)}
    for name, value in vars(module).items():
        if hasattr(value, "fn"):
            scope[name] = types.FunctionType(value.fn.__code__, scope)
    scope["gl"] = types.SimpleNamespace(
        bfloat16=gl.bfloat16,
        int32=torch.int32,
        where=torch.where,
        maximum=torch.clamp_min,
        join=lambda a, b: torch.stack((a, b), -1),
    )
    scope["ptx"] = types.SimpleNamespace(
        rotate_right=lambda word, bits: (word >> bits & (1 << 32 - bits) - 1) | word << 32 - bits,
        spread_bytes=lambda word, byte: word >> 8 * byte & 0x00FF00FF,
        min_of_halves=lambda a, b: on_halves(torch.minimum, a, b, torch.float16),
        max_of_halves=lambda a, b: on_halves(torch.maximum, a, b, torch.float16),
        multiply_pairs=lambda a, b, dtype: on_halves(torch.mul, a, b, TORCH_TYPES[dtype]),
        multiply_by_half=multiply_by_half,
    )
    return types.SimpleNamespace(**scope)


STEP = torch.arange(4, dtype=torch.int32)


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_every_positive_e4m3_scale(unpack, dtype):
    codes = torch.randint(0, 256, (1024, 32), dtype=torch.uint8)
    scales = (torch.arange(4096) % 127).to(torch.uint8).view(1024, 4)
    words, scale_words = (part[:, :, 0] for part in FRAGMENT.from_portable(codes, scales, formats.NVFP4))
    factors = unpack.e4m3_factors(scale_words.repeat_interleave(2, -1)[..., None, :], STEP % 2, dtype)
    operand = unpack.operand(words, factors, dtype)[0]
    assert torch.equal(operand.float() * 2**8, oracles.decode(codes, scales, "nvfp4"))


@pytest.mark.parametrize(
    ("dtype", "needed"), [(gl.bfloat16, Reach.BF16), (gl.float16, Reach.BF16_AND_FP16)], ids=str
)
def test_every_pair_of_e8m0_scales_within_reach(unpack, dtype, needed):
    top, other = torch.cartesian_prod(torch.arange(256), torch.arange(256)).to(torch.uint8).T
    codes = torch.randint(0, 256, (len(top), 32), dtype=torch.uint8)
    # A scale above the row's top one can only belong to a block of zeros.
    codes[other > top, 16:] &= 0x88
    scales = torch.stack((top, other), 1)
    words, scale_words = (part[:, :, 0] for part in FRAGMENT.from_portable(codes, scales, formats.MXFP4))

    tops = unpack.top_exponent(top, dtype)
    upper, lower = tops.view(1, -1, 2, 8, 1, 1).unbind(2)
    factors = unpack.e8m0_factors(scale_words[..., None], STEP // 2, upper | lower << 16, dtype)
    values = unpack.operand(words, factors, dtype)[0].double() * torch.exp2(tops.double() - 128)[:, None]

    rows = zip(torch.minimum(top, other)[:, None], top[:, None], strict=True)
    in_reach = torch.tensor([reach.survey(formats.MXFP4, *row)[1] >= needed for row in rows]) & (other < 255)
    assert in_reach.sum() > 30_000
    assert torch.equal(values[in_reach], oracles.decode(codes, scales, "mxfp4").double()[in_reach])
