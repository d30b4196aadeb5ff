"""The Hadamard rotation, on every back end."""

import copy
import io
import math

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor, reference
from fp4kit.core.formats import FORMATS
from tests.oracles import assert_gemm, assert_same, relative_error, rotated, rounded_activations, values_of
from tests.samples import rows, varied

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
each_size = pytest.mark.parametrize("size", [16, 32, 64, 128])


@each_size
def test_the_reference_is_sylvesters_matrix(size):
    x = varied(5, 384)
    assert relative_error(reference.rotate(x, size), rotated(x, size)) < 2e-7


@each_size
def test_every_back_end_stores_the_same_bytes_and_undoes_the_rotation(backend, format, size):
    x, spec = varied(19, 384), FORMATS[format]
    w = fp4kit.quantize(x.to(backend.device), format, scale_rule=spec.activation_rule, rotation=size)
    turned = reference.rotate(x, size)
    global_scale = turned.abs().max() / 2688 if format == "nvfp4" else None
    codes, scales = reference.quantize(turned, spec, spec.activation_rule, global_scale)
    assert w.rotation == size
    assert_same(w.codes, codes)
    assert_same(w.scales, scales)
    assert relative_error(w.dequantize(), rotated(values_of(w), size)) < 2e-7


@pytest.mark.parametrize(
    ("size", "m", "dtype", "bound"),
    [(128, 16, BF16, 3e-3), (16, 70, BF16, 3e-3), (32, 16, FP16, 5e-4), (64, 16, FP32, 1e-4)],
)
def test_linear_rotates_x_to_match(backend, format, size, m, dtype, bound):
    w = fp4kit.quantize(
        torch.randn(128, 128).to(backend.device),
        format,
        scale_rule=FORMATS[format].activation_rule,
        rotation=size,
    )
    x = rows(m, 128, dtype, backend.device)
    y = fp4kit.linear(x, w)
    assert y.dtype == dtype
    assert relative_error(y, x.double() @ rotated(values_of(w), size).T) < bound


@pytest.mark.parametrize(("activations", "size", "m"), [("mxfp4", 32, 3), ("nvfp4", 128, 3), ("fp8", 16, 70)])
def test_x_is_rotated_before_it_is_quantised(backend, format, activations, size, m):
    w = fp4kit.quantize(
        varied(24, 256).to(backend.device), format, scale_rule=FORMATS[format].activation_rule, rotation=size
    )
    x = rows(m, 256, BF16, backend.device)
    expected = rounded_activations(reference.rotate(x, size), activations)
    assert_gemm(fp4kit.linear(x, w, activations=activations), expected, values_of(w))


def test_quantised_x_meets_a_weight_with_its_rotation(backend, format):
    x, w = (fp4kit.quantize(varied(n, 64).to(backend.device), format, rotation=32) for n in (3, 16))
    assert relative_error(fp4kit.linear(x, w), x.dequantize().double() @ w.dequantize().double().T) < 1e-5


def test_it_lowers_mxfp4s_error_on_activations_with_outliers(device):
    dense, x = torch.randn(256, 1024).to(device), torch.randn(128, 1024).to(device, BF16)
    x[:, torch.randperm(1024)[:32]] *= 20
    exact = x.double() @ dense.double().T
    plain, turned = (
        relative_error(
            fp4kit.linear(x, fp4kit.quantize(dense, "mxfp4", rotation=size), activations="mxfp4"), exact
        )
        for size in (None, 32)
    )
    assert turned < 0.85 * plain


def test_finite_values_saturate_and_others_spoil_only_their_group(backend, format):
    x = torch.full((3, 128), torch.finfo(FP32).max)
    x[1, 70], x[2, 3] = math.inf, math.nan
    values = fp4kit.quantize(x.to(backend.device), format, rotation=64).dequantize(BF16).view(6, 64)
    assert values.isfinite().sum(1).tolist() == [64, 64, 64, 0, 0, 64]


def test_the_gradient_is_that_of_the_dequantised_weight(device, format, monkeypatch):
    monkeypatch.setattr("fp4kit.dispatch.gemm.CPU_BAND_ELEMENTS", 1)
    monkeypatch.setattr("fp4kit.dispatch.gemm.GPU_BAND_ELEMENTS", 1)
    w = fp4kit.quantize(varied(24, 384).to(device), format, rotation=128)
    x, dy = rows(5, 384, FP32, device).requires_grad_(), torch.randn(5, 24, device=device)
    fp4kit.linear(x, w).backward(dy)
    assert relative_error(x.grad, dy.double() @ rotated(values_of(w), 128)) < 1e-5


def test_it_survives_every_kind_of_copy(device, format):
    w, file = fp4kit.quantize(varied(8, 64).to(device), format, rotation=32), io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    rebuilt = FP4Tensor.from_packed(
        w.codes, w.scales, format, global_scale=w.global_scale, rotation=32, dtype=FP32
    )
    for other in (
        w.clone(),
        w.detach(),
        w.cpu(),
        copy.deepcopy(w),
        torch.load(file, weights_only=True),
        rebuilt,
    ):
        assert other.rotation == 32
        assert_same(other.dequantize(), w.dequantize())
