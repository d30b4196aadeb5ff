"""`fake_quantize` gives `quantize`'s values, and QuEST's gradient."""

import pytest
import torch

import fp4kit
from tests import oracles
from tests.oracles import BLOCK, DTYPES, RULES, SCALES, assert_same, relative_error, rotated
from tests.samples import varied


def clipped_in(x, w):
    """From the stored scales, in fp64. x is rotated already."""
    factors = SCALES[w.format].to(x.device)[w.scales.long()].double()
    factors = factors if w.global_scale is None else factors * w.global_scale
    return x.abs() > 7 * factors.repeat_interleave(BLOCK[w.format], -1)


def gradient(x, dy, *args, **options):
    x = x.detach().requires_grad_()
    y = fp4kit.fake_quantize(x, *args, **options)
    return y.detach(), torch.autograd.grad(y, x, dy)[0]


@pytest.fixture
def backend(backend):
    if backend.name in ("interpreter-fragment", "gpu-general", "gpu-sm_120"):
        pytest.skip("no packed layout or product is involved")
    return backend


@pytest.mark.parametrize(("format", "rule"), RULES)
def test_values_and_gradient_under_each_rule(backend, format, rule):
    x, dy = (varied(2, 19, 288).to(backend.device) for _ in range(2))
    w = fp4kit.quantize(x, format, scale_rule=rule)
    y, dx = gradient(x, dy, format, scale_rule=rule)
    assert_same(y, oracles.values_of(w))
    assert_same(dx, dy.masked_fill(clipped_in(x.double(), w), 0))
    assert (dx == 0).any() or rule != "floor"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(32,), (3, 1, 1056), (0, 32), (4, 0)], ids=str)
def test_awkward_shapes_and_strides(backend, format, shape, dtype):
    x = torch.randn(*shape, 2).to(backend.device, dtype)[..., 1]
    y, dx = gradient(x, x.new_ones(()).expand(shape), format, scale_rule="search")
    w = fp4kit.quantize(x, format)
    assert (y.dtype, dx.dtype) == (dtype, dtype)
    assert_same(y, w.dequantize())
    assert_same(dx, (~clipped_in(x.double(), w)).to(dtype))


def test_the_gradient_stops_just_above_seven_scales(backend):
    x = torch.zeros(2, 32)
    x[:, :6] = torch.tensor([6.0, 6.5, 7.0, 7.0000005, 7.99, 0.1]) * torch.tensor([[1], [-(2.0**-20)]])
    _, dx = gradient(
        x.to(backend.device), torch.ones_like(x, device=backend.device), "mxfp4", scale_rule="floor"
    )
    assert dx[:, :6].tolist() == [[1, 1, 1, 0, 0, 1]] * 2


@pytest.mark.parametrize(
    "global_scale", [2.0**-10, torch.exp2(-8 - torch.arange(9.0))[:, None]], ids=["one", "rows"]
)
def test_a_given_global_scale_clips(backend, global_scale):
    x, dy = (3 * torch.randn(9, 48, device=backend.device) for _ in range(2))
    w = fp4kit.quantize(x, global_scale=global_scale, scale_rule="absmax")
    y, dx = gradient(x, dy, "nvfp4", global_scale=global_scale, scale_rule="absmax")
    assert_same(y, oracles.values_of(w))
    assert_same(dx, dy.masked_fill(clipped_in(x.double(), w), 0))
    assert 0.1 < (dx == 0).float().mean() < 0.95


@pytest.mark.parametrize("size", [16, 128])
def test_under_a_rotation_the_mask_is_rotated_too(backend, size):
    x, dy = (torch.randn(20, 384, device=backend.device) for _ in range(2))
    w = fp4kit.quantize(x, "mxfp4", scale_rule="floor", rotation=size)
    y, dx = gradient(x, dy, "mxfp4", scale_rule="floor", rotation=size)
    clipped = clipped_in(rotated(x, size), w)
    assert_same(y, w.dequantize())
    assert clipped.any()
    assert relative_error(dx, rotated(rotated(dy, size).masked_fill(clipped, 0), size)) < 1e-6


def test_what_is_not_finite_stays_in_its_block(backend, format):
    x = varied(2, 96).to(backend.device)
    x[0, 0], x[1, 40], x[1, 64:] = torch.nan, torch.inf, 0
    y = fp4kit.fake_quantize(x, format)
    assert_same(y, fp4kit.quantize(x, format).dequantize())
    assert y.isnan().sum() == 2 * BLOCK[format]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_finite_input_saturates(backend, format, dtype):
    x = torch.full((1, 32), torch.finfo(dtype).max, dtype=dtype, device=backend.device)
    assert fp4kit.fake_quantize(x, format, rotation=32).isfinite().all()
