"""The contest's contract."""

import pytest
import torch

from fp4kit.bench.cases import CONTEST_SHAPES
from fp4kit.compat import layouts
from fp4kit.compat.gpumode import custom_kernel, generate_input
from fp4kit.core.layouts import AITER
from fp4kit.dispatch import get_backend
from tests import oracles
from tests.oracles import assert_same, rounded_activations

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
GOLDEN = ["mxfp4_m4_n256_k512", "mxfp4_m16_n128_k2048", "mxfp4_m64_n192_k320"]
TEST_SHAPES = [(8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512)]
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


def golden_result(tensors, device):
    a, b, codes, shuffled, scales = (
        tensors[name].to(device) for name in ("A", "B", "B_q", "B_shuffle", "B_scale_sh")
    )
    return custom_kernel((a, b, codes.view(FP4), shuffled.view(FP4), scales.view(E8M0)))


def assert_passes(y, data):
    a, b = (rounded_activations(matrix, "mxfp4").double() for matrix in data[:2])
    torch.testing.assert_close(y, (a @ b.T).bfloat16(), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("name", GOLDEN)
def test_the_golden_results_bit_for_bit(backend, golden, name):
    if backend.name == "interpreter-fragment":
        pytest.skip("the weight keeps the contest's layout")
    tensors = golden(name, "contest")
    assert_same(golden_result(tensors, backend.device), tensors["C"])


@pytest.mark.parametrize("name", GOLDEN)
def test_the_golden_results_on_fp4_units(fp4_units, golden, name):
    tensors = golden(name, "contest")
    assert_same(golden_result(tensors, fp4_units.device), tensors["C"])


def test_the_widest_tile_of_the_fp4_units(fp4_units, monkeypatch):
    from fp4kit.kernels.gemm_scaled import ARCH_SPECS, ScaledConfig

    info = get_backend(fp4_units.device).gpu
    widest = ScaledConfig(
        "codes", [tile for tile in ARCH_SPECS[info.architecture].tiles["codes"] if tile.reads(AITER)][-1]
    )
    monkeypatch.setattr("fp4kit.kernels.gemm_scaled.choose_config", lambda *_: widest)
    data = generate_input(9, 144, 320, 0, device=fp4_units.device)
    assert_passes(custom_kernel(data), data)


@pytest.mark.parametrize("shape", [*TEST_SHAPES, *CONTEST_SHAPES, (1, 16, 64), (4100, 272, 832)], ids=str)
def test_the_ten_cases_and_two_more(fragment_gpu, shape):
    data = generate_input(*shape, seed=sum(shape))
    assert_passes(custom_kernel(data), data)


def test_generated_inputs_agree_with_each_other(device):
    data = a, b, codes, shuffled, scales = generate_input(5, 48, 320, 7, device=device)
    assert [each.dtype for each in data] == [torch.bfloat16, torch.bfloat16, FP4, FP4, E8M0]
    assert [tuple(each.shape) for each in data] == [(5, 320), (48, 320), (48, 160), (48, 160), (256, 16)]
    plain_scales = layouts.unshuffle_scales(scales, 48, 10).view(torch.uint8)
    assert_same(
        oracles.decode(codes.view(torch.uint8), plain_scales, "mxfp4"), rounded_activations(b, "mxfp4")
    )
    assert_same(layouts.shuffle_weight(codes).view(torch.uint8), shuffled.view(torch.uint8))
    assert torch.equal(generate_input(5, 48, 320, 7, device=device)[0], a)
    assert not torch.equal(generate_input(5, 48, 320, 8, device=device)[0], a)


@pytest.mark.parametrize("shape", [(4, 64, 128), (8, 64, 8192), (200, 512, 1024)], ids=str)
def test_weights_may_change_in_place_and_results_are_fresh(device, shape):
    held = [each.view(torch.uint8) for each in generate_input(*shape, 0, device=device)]
    results = []
    for data in [generate_input(*shape, seed, device=device) for seed in (1, 2, 3)]:
        for target, source in zip(held, data, strict=True):
            target.copy_(source.view(torch.uint8))
        results.append((custom_kernel((held[0].view(torch.bfloat16), data[1], *held[2:])), data))
    for y, data in results:
        assert_passes(y, data)


@pytest.mark.parametrize("m", [8, 64])
def test_every_scale_byte(device, m):
    codes = torch.randint(0, 256, (256, 32), dtype=torch.uint8, device=device)
    scales = torch.arange(256, device=device).to(torch.uint8)[:, None].repeat(1, 2)
    codes[253:] &= 0x99
    values, a = oracles.decode(codes, scales, "mxfp4"), torch.eye(64, dtype=torch.bfloat16, device=device)[:m]
    y = custom_kernel((a, values, codes, layouts.shuffle_weight(codes), layouts.shuffle_scales(scales)))
    assert_same(y, values.T[:m].bfloat16())


def test_strided_and_empty_inputs(device):
    a, b, codes, shuffled, scales = data = generate_input(3, 32, 64, 0, device=device)
    shuffled = torch.cat([shuffled.view(torch.uint8)] * 2, 1)[:, 32:]
    assert_passes(custom_kernel([a.T.contiguous().T, b, codes, shuffled, scales]), data)
    assert custom_kernel((a[:0], b, codes, shuffled, scales)).shape == (0, 32)


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda a: a.float(), TypeError, "A must be torch.bfloat16, got torch.float32"),
        (0, lambda a: a[:, :32], ValueError, r"got \[2, 32\] and \[32, 64\]"),
        (1, lambda b: b[:24], ValueError, "got N = 24, K = 64"),
        (1, lambda b: None, TypeError, "B must be a torch.Tensor, got NoneType"),
        (3, lambda codes: codes[:16], ValueError, r"B_shuffle must have shape \[32, 32\], got \[16, 32\]"),
        (
            4,
            lambda scales: scales[:32, :2],
            ValueError,
            r"B_scale_sh must have shape \[256, 8\], got \[32, 2\]",
        ),
        (4, lambda scales: scales.float(), TypeError, "B_scale_sh must be .* got torch.float32"),
        (4, lambda scales: scales.to("meta"), ValueError, "A is on cpu, but B_scale_sh is on meta"),
    ],
)
def test_bad_input(index, change, error, message):
    data = list(generate_input(2, 32, 64, 0, device="cpu"))
    with pytest.raises(TypeError, match=r"five tensors .* got 4 items"):
        custom_kernel(data[:4])
    data[index] = change(data[index])
    with pytest.raises(error, match=message):
        custom_kernel(data)
