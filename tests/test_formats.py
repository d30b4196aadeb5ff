"""The codecs and the layouts, in plain torch."""

import ml_dtypes
import pytest
import torch

from fp4kit.core import formats
from fp4kit.core.layouts import FRAGMENT, LAYOUTS
from tests import oracles
from tests.oracles import assert_same

EVERY_FP16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
FINITE = EVERY_FP16[EVERY_FP16.isfinite()]


def test_elements_against_ml_dtypes():
    assert_same(formats.decode_e2m1(torch.arange(16, dtype=torch.uint8)), oracles.ELEMENTS)
    assert_same(formats.decode_e2m1(formats.encode_e2m1(FINITE)), oracles.nearest_element(FINITE))
    assert_same(formats.round_to_e2m1(FINITE.abs()), oracles.nearest_element(FINITE.abs()))


def test_scales_against_ml_dtypes(format):
    assert_same(
        formats.FORMATS[format].decode_scales(torch.arange(256, dtype=torch.uint8)), oracles.SCALES[format]
    )


def test_e4m3_scales_are_never_zero_or_nan():
    scales = formats.NVFP4.decode_scales(formats.encode_e4m3(FINITE.abs()))
    assert_same(scales, oracles.cast(FINITE.abs().clamp(2**-9, 448), ml_dtypes.float8_e4m3fn))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=str)
@pytest.mark.parametrize("shape", [(32,), (16, 64), (199, 96), (2, 3, 17, 160)], ids=str)
def test_layouts_are_invertible(layout, format, shape):
    spec = formats.FORMATS[format]
    codes, scales = (
        torch.randint(0, 256, (*shape[:-1], shape[-1] // per), dtype=torch.uint8)
        for per in (2, spec.block_size)
    )
    stored = layout.from_portable(codes, scales, spec)
    assert tuple(part.shape for part in stored) == layout.storage_shapes(shape, spec)
    for back, original in zip(layout.to_portable(*stored, shape, spec), (codes, scales), strict=True):
        assert_same(back, original)


@pytest.mark.parametrize(("row", "column"), [(0, 0), (3, 21), (12, 47), (15, 56)])
def test_a_fragment_is_in_the_lane_that_ptx_gives_it(row, column):
    codes = torch.zeros(16, 64, dtype=torch.uint8)
    codes[row, column] = 0xF
    words, _ = FRAGMENT.from_portable(formats.pack_nibbles(codes), codes[:, :2], formats.MXFP4)
    lane = row % 8 * 4 + column % 8 // 2
    assert words.view(32, 4).nonzero().tolist() == [[lane, column // 16]]
