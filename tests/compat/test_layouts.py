"""Other libraries' layouts."""

import pytest
import torch

import fp4kit
from fp4kit.compat import layouts
from tests.compat.test_gpumode import GOLDEN
from tests.oracles import assert_same, without_minus_zero
from tests.samples import varied

BYTES = torch.zeros(24, 32, dtype=torch.uint8)


@pytest.mark.parametrize("name", GOLDEN)
def test_aiters_bytes_both_ways(device, golden, name):
    peer = {key: value.to(device) for key, value in golden(name, "contest").items()}
    assert_same(layouts.shuffle_weight(peer["B_q"]), peer["B_shuffle"])
    assert_same(layouts.unshuffle_weight(peer["B_shuffle"]), peer["B_q"])
    for side in "AB":
        plain, shuffled = peer[f"{side}_scale"], peer[f"{side}_scale_sh"]
        assert_same(layouts.shuffle_scales(plain), shuffled * peer[f"{side}_scale_sh_valid"])
        assert_same(layouts.unshuffle_scales(shuffled, *plain.shape), plain)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (199, 6), (300, 90)], ids=str)
def test_blocked_scales_are_torchaos(shape):
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    scales = torch.randint(0, 127, shape, dtype=torch.uint8)
    theirs, ours = to_blocked(scales), layouts.block_scales(scales.view(torch.float8_e4m3fn))
    assert ours.dtype == torch.float8_e4m3fn
    assert_same(ours.view(torch.uint8).flatten(), theirs.flatten())
    assert_same(layouts.unblock_scales(theirs, *shape), scales)


def test_the_quantiser_writes_aiters_bytes(backend, golden):
    peer = golden(GOLDEN[2], "contest")
    for side, layout, expected in (("A", "aiter-activations", "A_q"), ("B", "aiter", "B_shuffle")):
        codes, scales, _ = layouts.quantize(
            peer[side].to(backend.device), "mxfp4", layout=layout, scale_rule="even"
        )
        assert_same(without_minus_zero(codes.view(torch.uint8)), without_minus_zero(peer[expected]))
        assert_same(scales.view(torch.uint8), peer[f"{side}_scale_sh"] * peer[f"{side}_scale_sh_valid"])


def test_the_quantiser_writes_blocked_scales(backend):
    x = varied(2, 130, 80).to(backend.device)
    w = fp4kit.quantize(x, scale_rule="absmax", rotation=16)
    codes, scales, global_scale = layouts.quantize(x, layout="blocked", scale_rule="absmax", rotation=16)
    assert (codes.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e4m3fn)
    assert_same(codes.view(torch.uint8), w.codes)
    assert_same(scales.view(torch.uint8), layouts.block_scales(w.scales))
    assert_same(global_scale, w.global_scale)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layouts.shuffle_weight(BYTES), ValueError, "multiple of 16 and K of 64, got N = 24, K = 64"),
        (lambda: layouts.unshuffle_weight(BYTES[:16, :16]), ValueError, "got N = 16, K = 32"),
        (lambda: layouts.shuffle_scales(BYTES[0]), ValueError, r"two dimensions, got shape \[32\]"),
        (lambda: layouts.block_scales(BYTES.int()), TypeError, "got torch.int32"),
        (lambda: layouts.unshuffle_scales(BYTES, 24, 32), ValueError, r"\[256, 32\], got shape \[24, 32\]"),
        (lambda: layouts.unblock_scales(BYTES, -1, 4), ValueError, "got -1 and 4"),
        (lambda: layouts.quantize(BYTES.float(), layout="fragment"), ValueError, "'blocked', got 'fragment'"),
        (lambda: layouts.quantize(BYTES.float(), layout="aiter"), ValueError, "got N = 24, K = 32"),
        (lambda: layouts.quantize(BYTES.float(), layout="blocked", global_scale=0), ValueError, "got 0.0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
