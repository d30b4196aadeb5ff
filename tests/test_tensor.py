"""FP4Tensor as a torch tensor."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F

import fp4kit
from fp4kit import FP4Tensor
from tests.oracles import assert_same
from tests.samples import varied


@pytest.fixture
def w(device, format):
    return fp4kit.quantize(varied(24, 96).to(device, torch.bfloat16), format)


@pytest.fixture
def x(device):
    return torch.randn(3, 96).to(device, torch.bfloat16)


def assert_equal_and_separate(a, b):
    assert (type(a), a.format, a.shape, a.dtype) == (FP4Tensor, b.format, b.shape, b.dtype)
    assert_same(a.codes, b.codes)
    assert_same(a.scales, b.scales)
    assert_same(a.dequantize(), b.dequantize())
    assert not {part.data_ptr() for part in a._packed.tensors.values()} & {
        part.data_ptr() for part in b._packed.tensors.values()
    }


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def test_it_looks_like_the_tensor_it_came_from(w, device, format):
    assert (w.shape, w.dtype, w.device, w.format, w.numel()) == (
        (24, 96),
        torch.bfloat16,
        device,
        format,
        24 * 96,
    )
    assert (w.codes.dtype, w.scales.dtype, w.dequantize().dtype) == (torch.uint8, torch.uint8, torch.bfloat16)
    assert (
        repr(w) == f"{w}" == f"FP4Tensor({format}, shape=[24, 96], dtype=torch.bfloat16, device='{device}')"
    )


def test_from_packed_takes_torchs_own_dtypes(w, format):
    scales = w.scales.view(torch.float8_e8m0fnu if format == "mxfp4" else torch.float8_e4m3fn)
    again = FP4Tensor.from_packed(
        w.codes.view(torch.float4_e2m1fn_x2), scales, format, global_scale=w.global_scale
    )
    assert_same(again.dequantize(), w.dequantize())


def test_from_packed_takes_slices(w, format):
    blocks = w.scales.shape[1] // 3
    part = FP4Tensor.from_packed(
        w.codes[1::2, 16:], w.scales[1::2, blocks:], format, global_scale=w.global_scale
    )
    assert_same(part.dequantize(), w.dequantize()[1::2, 32:])


@pytest.mark.parametrize(
    "duplicate", [torch.clone, copy.deepcopy, reloaded, lambda w: pickle.loads(pickle.dumps(w))]
)
def test_copies(w, x, duplicate):
    other = duplicate(w)
    assert_equal_and_separate(other, w)
    assert_same(fp4kit.linear(x, other), fp4kit.linear(x, w))


def test_pickles_hold_the_portable_layout(w, device):
    _, (version, state) = w.__reduce_ex__(2)
    assert version == 1
    assert_same(state["codes"], w.codes)
    assert_equal_and_separate(reloaded(w, map_location="cpu"), w)
    assert reloaded(w.cpu(), map_location=device).device == device


def test_a_version_1_pickle_opens_and_a_later_one_is_refused():
    state = {
        "codes": torch.full((1, 8), 0xF2, dtype=torch.uint8),
        "scales": torch.tensor([[0x40]], dtype=torch.uint8),
        "format": "nvfp4",
        "rotation": None,
        "global_scale": torch.tensor(0.25),
        "dtype": torch.float16,
        "requires_grad": False,
        "is_parameter": False,
    }
    assert fp4kit.tensor._unpickle(1, state).dequantize().tolist() == [[0.5, -3.0] * 8]
    with pytest.raises(ValueError, match=r"version 1 .* got 2"):
        fp4kit.tensor._unpickle(2, state)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cast_changes_only_the_dtype(w, device, mode):
    with mode():
        assert w.to(device) is w
        assert w.to(torch.bfloat16) is w
        for cast in (
            w.half(),
            w.float(),
            w.to("cpu", torch.float16),
            w.to(torch.ones(1)),
            w.float().bfloat16(),
        ):
            assert_same(cast.dequantize(torch.float32), w.dequantize(torch.float32))
        assert w.half().dtype == w.half().dequantize().dtype == torch.float16


def test_moving_between_devices(w, x, device):
    moved = w.cpu().to(device.type)
    assert moved.device == device
    assert_same(fp4kit.linear(x, moved), fp4kit.linear(x, w))


def test_the_meta_device(w, x, format):
    for shell in (w.to("meta"), fp4kit.quantize(torch.empty(24, 96, device="meta"), format)):
        assert fp4kit.linear(x.to("meta"), shell).shape == (3, 24)
        assert shell.dequantize().is_meta


def test_copy_into_shows_through_every_alias(w, x, format):
    dense = varied(24, 96)
    dense[0, 0] = torch.nan
    source, alias = fp4kit.quantize(dense, format), w.detach()
    assert w.data.copy_(source).shape == w.shape
    assert_equal_and_separate(alias, source.bfloat16())
    with pytest.warns(fp4kit.SlowPathWarning) if x.is_cuda else torch.no_grad():
        assert fp4kit.linear(x, w)[:, 0].isnan().all()


def test_copy_into_across_kinds_of_global_scale(device):
    shared = torch.tensor(0.01, device=device)
    per_tensor, sibling = (fp4kit.quantize(varied(8, 32).to(device), global_scale=shared) for _ in range(2))
    per_row = fp4kit.quantize(varied(8, 32).to(device), global_scale=torch.rand(8, 1) + 0.01)
    before = sibling.dequantize()
    assert_equal_and_separate(per_tensor.copy_(per_row), per_row)
    assert_equal_and_separate(per_row.copy_(sibling), sibling)
    assert_same(sibling.dequantize(), before)


def test_as_a_modules_weight(w, x, device, format):
    layer = torch.nn.Linear(96, 24)
    layer.weight = torch.nn.Parameter(w.cpu(), requires_grad=False)
    layer.to(device, torch.bfloat16)
    expected = fp4kit.linear(x, w, layer.bias)
    for each in (layer, copy.deepcopy(layer)):
        assert isinstance(each.weight, FP4Tensor)
        assert isinstance(each.weight, torch.nn.Parameter)
        assert_same(each(x), expected)

    state = reloaded(layer.state_dict())
    layer.weight.data = fp4kit.quantize(torch.zeros_like(x[:1]).expand(24, 96), format)
    assert_same(layer(x), layer.bias.expand(3, 24))
    layer.load_state_dict(state)
    with torch.inference_mode():
        assert_same(layer(x), expected)


@pytest.mark.parametrize(
    "operation",
    [
        lambda w: w + 1,
        lambda w: w.T,
        lambda w: w[0],
        lambda w: w.sum(),
        lambda w: w.zero_(),
        lambda w: torch.cat([w, w]),
        lambda w: w.dequantize() @ w.T,
        lambda w: w.dequantize().copy_(w),
        lambda w: w.copy_(w.dequantize()),
        lambda w: F.linear(w, w.dequantize()),
        lambda w: w.tolist(),
        lambda w: w.numpy(),
    ],
)
def test_anything_else_points_to_dequantize(w, operation):
    with pytest.raises(NotImplementedError, match=r"\.dequantize\(\)"):
        operation(w)
