"""`linear` with quantised x, on every back end."""

import math

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from tests.oracles import assert_gemm, assert_same, relative_error, rounded_activations, values_of
from tests.samples import identity, rows, varied, weight

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
RULE = {"mxfp4": "even", "nvfp4": "absmax"}
each_rounding = pytest.mark.parametrize("activations", ["mxfp4", "nvfp4", "fp8"])


@each_rounding
@pytest.mark.parametrize(("m", "dtype"), [(3, BF16), (40, BF16), (3, FP16), (70, FP32)], ids=str)
def test_quantised_activations(backend, format, activations, dtype, m):
    w, x = weight(120, 160, format, backend.device), rows(m, 160, dtype, backend.device)
    x[1] = 0
    # Enough large rows that the L2 error is still a mean over thousands of outputs.
    x[2::2] *= 100
    bias = torch.randn(120, device=backend.device)
    y = fp4kit.linear(x, w, bias, activations=activations)
    assert y.dtype == dtype
    assert_gemm(y, rounded_activations(x, activations), values_of(w), bias)


@pytest.mark.parametrize("scale", [0.01, 1e-4], ids=["roomy", "saturating"])
def test_static_input_scale(backend, format, scale):
    w, x = weight(24, 96, format, backend.device), rows(5, 96, torch.bfloat16, backend.device)
    for input_scale in (scale, torch.tensor(scale), torch.tensor([scale], device=backend.device)):
        y = fp4kit.linear(x, w, activations="nvfp4", input_scale=input_scale)
        assert_gemm(y, rounded_activations(x, "nvfp4", scale), values_of(w))


@each_rounding
@pytest.mark.parametrize("m", [8, 72])
def test_the_values_are_exact_at_every_size(backend, activations, m):
    """Small integers meet the ties, and each row has a size of its own."""
    x = torch.where(torch.rand(m, 128) < 0.5, torch.randint(-28, 29, (m, 128)), 4 * torch.randn(m, 128))
    x = (x * torch.exp2(torch.linspace(-50, 80, m).round())[:, None]).to(backend.device, BF16)
    w = identity(128, "nvfp4" if activations == "nvfp4" else "mxfp4", backend.device)
    y = fp4kit.linear(x, w, activations=activations, out_dtype=FP32)
    # The oracle multiplies NVFP4's two scales first, and a kernel applies the global one last.
    last_bit = 2.0**-22 if activations == "nvfp4" else 0
    torch.testing.assert_close(y, rounded_activations(x, activations), rtol=last_bit, atol=0)


@each_rounding
@pytest.mark.parametrize(("m", "k"), [(2, 4160), (3, 20000), (65, 20000), (2, 33024)])
def test_a_long_rows_peak_may_lie_anywhere(backend, activations, m, k):
    if backend.is_interpreted and (k > 4160 or backend.name == "interpreter-fragment"):
        pytest.skip("too slow in the interpreter")
    w, x = weight(5, k, "nvfp4", backend.device), rows(m, k, BF16, backend.device)
    x[0, -1], x[1, 0], x[-1, k // 2] = 300, -500, 77
    y = fp4kit.linear(x, w, activations=activations, out_dtype=FP32)
    assert relative_error(y, rounded_activations(x, activations).double() @ values_of(w).double().T) < 1e-4


def test_fp8_is_far_more_accurate_than_fp4(device, format):
    w, x = weight(64, 512, format, device), torch.randn(64, 512).to(device, BF16)
    exact = x.double() @ values_of(w).double().T
    fp8, fp4 = (relative_error(fp4kit.linear(x, w, activations=each), exact) for each in ("fp8", format))
    assert 3 * fp8 < fp4


@pytest.mark.parametrize("x_format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("batch", [(), (19,), (2, 5)], ids=str)
def test_x_that_is_quantised_already(backend, format, x_format, batch):
    dense, bias = varied(*batch, 96).to(backend.device, FP16), torch.randn(24, device=backend.device)
    x, w = fp4kit.quantize(dense, x_format), weight(24, 96, format, backend.device)
    y = fp4kit.linear(x, w, bias)
    assert (y.shape, y.dtype, type(y)) == ((*batch, 24), FP16, torch.Tensor)
    assert_gemm(y.view(-1, 24), values_of(x).view(-1, 96), values_of(w), bias)
    assert fp4kit.explain(x, w).backend == backend.dispatched_to


def test_quantising_first_gives_the_same_values(backend, format):
    x, w = rows(7, 64, BF16, backend.device), identity(64, format, backend.device)
    row_scales = x.abs().amax(-1, keepdim=True).cpu().float() / 2688 if format == "nvfp4" else None
    packed = fp4kit.quantize(x, format, scale_rule=RULE[format], global_scale=row_scales)
    assert_same(fp4kit.linear(packed, w, activations=format), fp4kit.linear(x, w, activations=format))


def test_a_nan_block_of_quantised_x_spoils_only_its_row(backend, format):
    dense, w = rows(3, 64, BF16, backend.device), weight(8, 64, format, backend.device)
    dense[1, 40] = math.inf
    assert fp4kit.linear(fp4kit.quantize(dense, format), w).isnan().sum(1).tolist() == [0, 8, 0]


def test_quantised_x_with_no_rows(backend, format):
    x = FP4Tensor.from_packed(*(torch.zeros(0, 2, k, dtype=torch.uint8) for k in (16, 1)), "mxfp4")
    assert fp4kit.linear(x.to(backend.device), weight(8, 32, format, backend.device)).shape == (0, 2, 8)
