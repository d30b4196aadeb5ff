"""The fragment kernels' decoding arithmetic, run in torch with each PTX instruction emulated.

Gluon has no interpreter, so without a GPU this is as much of those kernels as can be run.
"""

import importlib
import types

import pytest
import torch

from fp4kit import reference
from fp4kit.core import formats, packed
from fp4kit.core.activations import ActQuant
from fp4kit.core.layouts import FRAGMENT
from fp4kit.core.packed import ExactDtype
from tests import oracles
from tests.kernels.emulation import as_python

gl = pytest.importorskip("triton.experimental.gluon.language")
TORCH_TYPES = {gl.bfloat16: torch.bfloat16, gl.float16: torch.float16}


def halves(value, dtype):
    return torch.as_tensor(value, dtype=torch.int32).unsqueeze(-1).contiguous().view(dtype)


def on_halves(operation, a, b, dtype):
    return operation(halves(a, dtype), halves(b, dtype)).contiguous().view(torch.int32).squeeze(-1)


def rotate_right(word, bits):
    unsigned = word.long() & 0xFFFFFFFF
    return ((unsigned << 32 | unsigned) >> bits % 32).int()


def on_bf16(operation, *pairs):
    """In fp64, and then rounded once."""
    result = operation(*(halves(pair, torch.bfloat16).double() for pair in pairs))
    return result.bfloat16().contiguous().view(torch.int32).squeeze(-1)


def multiply_by_half(pair, factors, half, dtype):
    return on_halves(lambda a, b: a * b[..., half, None], pair, factors, TORCH_TYPES[dtype])


def pick_bytes(low, high, picks):
    both = torch.cat([halves(word, torch.uint8) for word in (low, high + 0 * low)], -1)
    both = torch.cat((both, (both >> 7) * 0xFF), -1)
    return (
        both[..., [picks >> shift & 15 for shift in (0, 4, 8, 12)]].contiguous().view(torch.int32).squeeze(-1)
    )


def multiply_by_half_and_add(pair, factors, half, addend, dtype):
    a, b, c = (halves(each, TORCH_TYPES[dtype]).double() for each in (pair, factors, addend))
    return (a * b[..., half, None] + c).to(TORCH_TYPES[dtype]).view(torch.int32).squeeze(-1)


KERNEL_LANGUAGE = types.SimpleNamespace(
    bfloat16=gl.bfloat16,
    int32=torch.int32,
    maximum=torch.clamp_min,
    join=lambda a, b: torch.stack((a, b), -1),
    static_range=range,
)
PTX = types.SimpleNamespace(
    rotate_right=rotate_right,
    prmt=pick_bytes,
    min_f16x2=lambda a, b: on_halves(torch.fmin, a, b, torch.float16),
    abs_f16x2=lambda pair: pair & 0x7FFF7FFF,
    abs_bf16x2=lambda pair: pair & 0x7FFF7FFF,
    min_bf16x2=lambda a, b: on_bf16(torch.minimum, a, b),
    max_bf16x2=lambda a, b: on_bf16(torch.maximum, a, b),
    fma_bf16x2=lambda a, b, c: on_bf16(lambda a, b, c: a * b + c, a, b, c),
    lop3_select=lambda mask, where_set, elsewhere: where_set & mask | elsewhere & ~mask,
    mul_x2=lambda a, b, dtype: on_halves(torch.mul, a, b, TORCH_TYPES[dtype]),
    shfl_idx_quad=lambda word, lane: word[..., lane, None, :],
    shfl_bfly=lambda word, bit: word[..., torch.arange(4) ^ bit],
    mul_x2_by_half=multiply_by_half,
    fma_x2_by_half=multiply_by_half_and_add,
    unpack_x2=lambda pair, dtype: halves(pair, TORCH_TYPES[dtype]),
)


def emulated(name):
    """The module's functions as plain Python."""
    return as_python(importlib.import_module(f"fp4kit.kernels.fragment.{name}"), gl=KERNEL_LANGUAGE, ptx=PTX)


@pytest.fixture
def dequant():
    return emulated("dequant")


def decode_chunk(dequant, words, scale_words, row_max_exp, format, dtype):
    """Words [1, strips, 8, 4, 4] and scale words [1, strips, 8, count] to weights [rows, 64]."""
    c = torch.arange(4, dtype=torch.int32)[:, None]
    factors = dequant.chunk_factors(
        scale_words[..., c * scale_words.shape[-1] // 4], row_max_exp, c, format, dtype
    )
    operands = [
        dequant.fragment(*pair, dtype, "fragment")[0]
        for pair in zip(words.split(1, -1), factors, strict=True)
    ]
    return torch.cat(operands, 1)


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_every_positive_e4m3_scale(dequant, dtype):
    codes = torch.randint(0, 256, (1024, 32), dtype=torch.uint8)
    scales = (torch.arange(4096) % 127).to(torch.uint8).view(1024, 4)
    words, scale_words = (part[:, :, 0] for part in FRAGMENT.from_portable(codes, scales, formats.NVFP4))
    operand = decode_chunk(dequant, words, scale_words, None, formats.NVFP4, dtype)
    assert torch.equal(operand.float() * 2**8, oracles.decode(codes, scales, "nvfp4"))


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_every_correction_under_every_positive_scale(dequant, dtype):
    codes = torch.randint(0, 256, (2032, 32), dtype=torch.uint8)
    scales = (torch.arange(8128) % 127).to(torch.uint8).view(2032, 4)
    corrections = (torch.arange(2032 * 64) // (127 * 16) * 16 + torch.arange(2032 * 64) % 16).view(2032, 64)
    corrections = corrections.to(torch.uint8).masked_fill_(corrections % 128 == 127, 0)
    words, scale_words = (part[:, :, 0] for part in FRAGMENT.from_portable(codes, scales, formats.NVFP4))
    upper, lower = FRAGMENT.corrections.tile(corrections).view(torch.int32).view(1, -1, 2, 8, 4, 4).unbind(2)

    c = torch.arange(4, dtype=torch.int32)[:, None]
    factors = dequant.chunk_factors(scale_words[..., c // 2], None, c, formats.NVFP4, dtype)
    steps = zip(*(each.split(1, -1) for each in (words, upper, lower)), strict=True)
    operands = [dequant.corrected_fragment(*pair, dtype)[0] for pair in zip(steps, factors, strict=True)]
    exact = oracles.decode(codes, scales, "nvfp4", None, corrections) / 2**8
    assert torch.equal(torch.cat(operands, 1), exact.to(TORCH_TYPES[dtype]))


@pytest.mark.parametrize(
    ("dtype", "needed"), [(gl.bfloat16, ExactDtype.BF16), (gl.float16, ExactDtype.FP16)], ids=str
)
def test_every_pair_of_e8m0_scales_within_reach(dequant, dtype, needed):
    top, other = torch.cartesian_prod(torch.arange(256), torch.arange(256)).to(torch.uint8).T
    codes = torch.randint(0, 256, (len(top), 32), dtype=torch.uint8)
    # A scale above the row's top one can only belong to a block of zeros.
    codes[other > top, 16:] &= 0x88
    scales = torch.stack((top, other), 1)
    words, scale_words = (part[:, :, 0] for part in FRAGMENT.from_portable(codes, scales, formats.MXFP4))

    row_max_exp = dequant.max_exponent(top, dtype)
    upper, lower = row_max_exp.view(1, -1, 2, 8, 1, 1).unbind(2)
    operand = decode_chunk(dequant, words, scale_words, upper | lower << 16, formats.MXFP4, dtype)
    values = operand.double() * torch.exp2(row_max_exp.double() - 128)[:, None]

    reaches = torch.vmap(lambda *row: packed.scan_scales(formats.MXFP4, FRAGMENT, *row)[1])
    in_reach = (reaches(torch.minimum(top, other)[:, None], top[:, None]) >= needed) & (other < 255)
    assert in_reach.sum() > 30_000
    assert torch.equal(values[in_reach], oracles.decode(codes, scales, "mxfp4").double()[in_reach])


@pytest.mark.parametrize("dtype", TORCH_TYPES, ids=str)
def test_any_bytes_decode_to_finite_weights(dequant, format, dtype):
    """Past the end of K, the warp kernel multiplies zeros by whatever its ring held."""
    format = formats.FORMATS[format]
    words, scale_words = (
        torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)
        for shape in ((1, 4096, 8, 4, 4), (1, 4096, 8, 32 // format.block_size))
    )
    upper, lower = dequant.max_exponent(torch.randint(0, 253, (2, 1, 4096, 8, 1, 1)), dtype)
    assert decode_chunk(dequant, words, scale_words, upper | lower << 16, format, dtype).isfinite().all()


def test_aiters_codes_under_every_scale_byte():
    dequant, byte = emulated("dequant"), torch.arange(256, dtype=torch.int32)[:, None]
    words = torch.randint(-(1 << 31), 1 << 31, (256, 64), dtype=torch.int32)
    factors = dequant.aiter_factors(byte | byte.flip(0) << 16)
    codes = oracles.nibbles(halves(words, torch.uint8)).long()
    for index, (pair, nibble) in enumerate(zip(dequant.aiter_code_pairs(words), (0, 2, 1, 3), strict=True)):
        scales = oracles.SCALES["mxfp4"][byte.flip(0) if index % 2 else byte]
        values = halves(multiply_by_half(pair, factors, index % 2, gl.bfloat16), torch.bfloat16)
        oracles.assert_same(values.float(), oracles.ELEMENTS[codes[..., nibble::4]] * scales[..., None])


def test_rounding_in_registers_under_every_peak():
    peaks = torch.arange(1 << 16, dtype=torch.int32).short().view(torch.bfloat16)[:, None]
    x = (peaks * torch.randint(-56, 57, (len(peaks), 32)).div(56)).bfloat16()
    x.scatter_(1, torch.randint(0, 32, peaks.shape), peaks)
    # chunk, block, pair, lane
    pairs = x.view(torch.int32).view(-1, 2, 4, 4)
    rounded = emulated("gemm_mma").quantize_x_to_mxfp4(*(block.unbind(1) for block in pairs.unbind(1)))
    expected, _ = reference.quantize_activations(x, ActQuant("mxfp4"), None)
    oracles.assert_same(torch.stack(rounded, 1).view(torch.bfloat16).view(x.shape), expected)
