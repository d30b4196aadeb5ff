"""`activations="auto"`, and the rounding of the weight that it may bring."""

import pytest
import torch

import fp4kit
from fp4kit import nn, reference
from fp4kit.core.formats import FORMATS
from tests.oracles import BLOCK, SCALES, assert_same, nibbles, relative_error, values_in_fp8, values_of
from tests.samples import every_scale, offsets_for, rows, stack, weight

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16 = torch.bfloat16


@pytest.mark.parametrize("rotation", [None, 32])
def test_a_few_rows_get_the_exact_result(backend, format, rotation):
    w = fp4kit.quantize(torch.randn(24, 96, device=backend.device), format, rotation=rotation)
    x, bias = rows(3, 96, BF16, backend.device), torch.randn(24, device=backend.device)
    assert fp4kit.explain(x, w, activations="auto") == fp4kit.explain(x, w)
    assert_same(fp4kit.linear(x, w, bias, activations="auto"), fp4kit.linear(x, w, bias))


def test_so_do_a_few_rows_of_experts(backend, format):
    w, x = stack(3, 24, 96, format, backend.device), rows(5, 96, BF16, backend.device)
    offsets = offsets_for([2, 0, 3], backend.device)
    assert fp4kit.explain(x, w, activations="auto") == fp4kit.explain(x, w)
    assert_same(
        fp4kit.grouped_linear(x, w, offsets, activations="auto"), fp4kit.grouped_linear(x, w, offsets)
    )


def test_a_cpu_never_quantises_x(format):
    w, x = weight(256, 256, format, "cpu"), rows(1024, 256, BF16, "cpu")
    assert_same(fp4kit.linear(x, w, activations="auto"), fp4kit.linear(x, w))


def test_x_that_is_quantised_already_stays_so(device, format):
    w, x = weight(24, 96, format, device), fp4kit.quantize(rows(3, 96, BF16, device), format)
    assert_same(fp4kit.linear(x, w, activations="auto"), fp4kit.linear(x, w))


def test_a_layer_takes_it_and_trains(device):
    layer, x = nn.Linear(64, 32, device=device, activations="auto"), torch.randn(3, 64, device=device)
    assert "auto" in repr(layer)
    (dx,) = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    assert relative_error(dx, values_of(layer.weight).double().sum(0).expand(3, 64)) < 1e-5


def test_it_takes_no_input_scale():
    with pytest.raises(ValueError, match="input_scale needs activations='nvfp4', got activations='auto'"):
        fp4kit.linear(torch.ones(1, 32), weight(8, 32, "nvfp4", "cpu"), activations="auto", input_scale=1.0)


def rounded(w):
    return reference.round_weight_to_fp8(w.codes, w.scales, FORMATS[w.format], w.global_scale)


def test_the_reference_rounds_a_weight_as_documented(format):
    w = every_scale(format, "cpu")
    exact, scales = values_of(w).double(), SCALES[format][w.scales.long()].double()
    assert_same(rounded(w), values_in_fp8(w))

    largest, error = scales.amax(-1, keepdim=True), (rounded(w) - exact).abs()
    scales = scales.repeat_interleave(BLOCK[format], -1)
    if format == "nvfp4":
        assert (error <= 2**-4 * exact.abs() + 2**-10 * largest).all()
        is_exact = torch.isin(nibbles(w.codes) % 8, torch.tensor([0, 3, 5, 7])) & (scales >= largest / 64)
    else:
        largest = largest.clamp(min=2.0**-120)
        assert (error <= 2**-16 * largest).all()
        is_exact = scales >= largest * 2**-14
    assert is_exact.any()
    assert not error[is_exact].any()


@pytest.mark.parametrize("global_scale", [None, 1.0])
def test_rounding_changes_normal_nvfp4_weights_little_wherever_their_scales_lie(global_scale):
    w = fp4kit.quantize(torch.randn(64, 1024) * 0.02, "nvfp4", global_scale=global_scale)
    assert relative_error(rounded(w), values_of(w).double()) < 0.02
