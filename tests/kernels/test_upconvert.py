"""Large W4A4 GEMMs in MXFP4, on the FP8 tensor cores."""

import math

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor, reference
from fp4kit.dispatch import gemm, get_backend
from fp4kit.kernels.fragment import cost_model, heuristics
from tests.oracles import assert_gemm, assert_same, relative_error, rounded_activations, values_of
from tests.samples import identity, rows, weight

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture
def gpu(fragment_gpu):
    if get_backend(fragment_gpu).gpu.capability not in heuristics.FP8_CAPABILITIES:
        pytest.skip("needs FP8 tensor cores")
    return fragment_gpu


@pytest.fixture
def linear(gpu, monkeypatch):
    """On the FP8 tensor cores, however small the GEMM."""
    monkeypatch.setattr(cost_model, "upconvert_time", lambda *_: 0)
    gemm.plan.cache_clear()

    def on_fp8_cores(x, w, bias=None, activations=None):
        assert "FP8 tensor cores" in fp4kit.explain(x, w, activations=activations).kernel
        return fp4kit.linear(x, w, bias, activations=activations)

    return on_fp8_cores


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 32), (70, 199, 96), (131, 48, 2880), (300, 256, 33056)])
def test_awkward_shapes(gpu, linear, dtype, m, n, k):
    w, x = weight(n, k, "mxfp4", gpu), rows(m, k, dtype, gpu)
    bias = torch.randn(n + 1, dtype=dtype, device=gpu)[1:]
    y = linear(x, w, bias, "mxfp4")
    assert_gemm(y, rounded_activations(x, "mxfp4"), values_of(w), bias, on_fp8_cores=True)


def test_dispatch_takes_them_for_a_large_gemm(gpu):
    w = fp4kit.quantize(torch.randn(4096, 7168, device=gpu), "mxfp4")
    x = torch.randn(2048, 7168, dtype=BF16, device=gpu)
    assert "FP8 tensor cores" in fp4kit.explain(x, w, activations="mxfp4").kernel
    y, rounded = fp4kit.linear(x, w, activations="mxfp4"), rounded_activations(x[:256], "mxfp4")
    assert_gemm(y[:256], rounded, values_of(w), on_fp8_cores=True)
    exact = rounded.double() @ values_of(w).double().T
    torch.testing.assert_close(y[:256].double(), exact, rtol=0.01, atol=0.01)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        again = fp4kit.linear(x, w, activations="mxfp4")
    graph.replay()
    assert torch.equal(again, y)


def test_weights_are_exact_up_to_the_spread_that_e4m3_holds(gpu, linear):
    tops, x = torch.arange(40, 220)[:, None], torch.eye(480, dtype=BF16, device=gpu)
    codes = torch.randint(0, 256, (len(tops), 240), dtype=torch.uint8)
    w = FP4Tensor.from_packed(codes, (tops - torch.arange(15)).to(torch.uint8), "mxfp4").to(gpu)
    assert_same(linear(x, w, None, "mxfp4").float(), values_of(w).T)

    scales = w.scales
    scales[7, -1] -= 1
    too_wide = FP4Tensor.from_packed(w.codes, scales, "mxfp4")
    assert "FP8 tensor cores" not in fp4kit.explain(x, too_wide, activations="mxfp4").kernel
    assert_same(fp4kit.linear(x, too_wide, activations="mxfp4").float(), values_of(too_wide).T)


@pytest.mark.parametrize("outlier", [1e6, 1e8, 3e9, 1e20])
@pytest.mark.parametrize("rotation", [None, 32])
def test_an_outlier_does_not_cost_its_row_the_other_values(gpu, linear, outlier, rotation):
    x = torch.randn(4200, 256, dtype=BF16, device=gpu)
    x[[0, 17, 18, 4199], [3, 100, 255, 40]] = outlier
    one = identity(256, "mxfp4", gpu)
    w = FP4Tensor.from_packed(one.codes, one.scales, "mxfp4", rotation=rotation)
    expected = rounded_activations(reference.rotate(x, rotation), "mxfp4")
    assert_same(linear(x, w, None, "mxfp4").float(), expected)


@pytest.mark.parametrize("outlier", [1e6, 1e12])
def test_outliers_that_meet_zero_weights_leave_the_rest_accurate(gpu, linear, outlier):
    dense, x = torch.randn(200, 1024, device=gpu), torch.randn(100, 1024, dtype=BF16, device=gpu)
    dense[:, 70], x[::3, 70] = 0, outlier
    w, bias = fp4kit.quantize(dense, "mxfp4"), torch.randn(200, dtype=BF16, device=gpu)
    exact = rounded_activations(x, "mxfp4").double() @ values_of(w).double().T + bias
    assert relative_error(linear(x, w, bias, "mxfp4")[::3], exact[::3]) < 2e-3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_input_spoils_only_its_row(gpu, linear, poison):
    w, x = weight(32, 4096, "mxfp4", gpu), rows(70, 4096, BF16, gpu)
    x[3] = 0
    expected = linear(x, w, None, "mxfp4")
    assert not expected[3].any()
    x[2, 5], expected[2] = poison, math.nan
    assert_same(linear(x, w, None, "mxfp4"), expected)


@pytest.mark.parametrize("batch", [(70,), (3, 32), (3, 41), (70, 1)], ids=str)
def test_x_that_is_quantised_already(gpu, linear, batch):
    w, x = (
        weight(48, 160, "mxfp4", gpu),
        fp4kit.quantize(torch.randn(*batch, 160, dtype=BF16, device=gpu), "mxfp4"),
    )
    assert_gemm(linear(x, w).view(-1, 48), values_of(x).view(-1, 160), values_of(w), on_fp8_cores=True)


def test_a_large_weight_goes_in_bands(gpu, linear, monkeypatch):
    w, x = weight(1000, 512, "mxfp4", gpu), rows(70, 512, BF16, gpu)
    bias = torch.randn(1000, dtype=BF16, device=gpu)
    monkeypatch.setattr("fp4kit.kernels.fragment.gemm_upconvert.BAND_BYTES", 96 * 512)
    y = linear(x, w, bias, "mxfp4")
    assert_gemm(y, rounded_activations(x, "mxfp4"), values_of(w), bias, on_fp8_cores=True)


def test_gradients_and_autocast(gpu, linear):
    w, x = weight(48, 64, "mxfp4", gpu), rows(70, 64, torch.float32, gpu).requires_grad_()
    bias = torch.randn(48, dtype=BF16, device=gpu, requires_grad=True)
    with torch.autocast("cuda", BF16):
        y = linear(x, w, bias, "mxfp4")
    y.sum().backward()
    assert_gemm(
        y.detach(), rounded_activations(x.detach().to(BF16), "mxfp4"), values_of(w), bias, on_fp8_cores=True
    )
    assert (bias.grad == 70).all()
    assert relative_error(x.grad, values_of(w).double().sum(0).expand(70, 64)) < 4e-3


def test_fp16_is_right_where_torch_picks_the_output_type_by_the_bias(gpu, linear, monkeypatch):
    """As its CUTLASS kernels do in 2.11, which run on Ada, and on Hopper before CUDA 12.9."""

    def scaled_mm(*operands, out, out_dtype, real=torch._scaled_mm, **options):
        dtype = BF16 if operands[4] is None else operands[4].dtype
        real(*operands, out=out.view(dtype), out_dtype=dtype, **options)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    w, x = weight(199, 96, "mxfp4", gpu), rows(70, 96, FP16, gpu)
    y = linear(x, w, None, "mxfp4")
    assert_gemm(y, rounded_activations(x, "mxfp4"), values_of(w), on_fp8_cores=True)
