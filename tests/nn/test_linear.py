"""`fp4kit.nn.Linear` as a module among others."""

import copy
import io

import pytest
import safetensors.torch
import torch

import fp4kit
from fp4kit.nn import Linear
from tests.graphs import compiled
from tests.oracles import assert_gemm, assert_same, relative_error, rotated, rounded_activations, values_of

N, K = 40, 96


def layer_on(device, format="nvfp4", bias=True, **options):
    return Linear.from_linear(torch.nn.Linear(K, N, bias, device, torch.bfloat16), format, **options)


def calibrated(device, scale=1e-9):
    layer = layer_on(device, activations="nvfp4")
    layer.input_scale = torch.tensor(scale, device=device)
    return layer


def rows(device, dtype=torch.bfloat16):
    return torch.randn(2, 3, K, device=device, dtype=dtype)


@pytest.mark.parametrize("bias", [True, False])
def test_it_multiplies_by_the_quantised_weight(device, format, bias):
    dense = torch.nn.Linear(K, N, bias, device, torch.bfloat16).eval()
    before = copy.deepcopy(dense.state_dict())
    layer, x = Linear.from_linear(dense, format), rows(device)
    assert isinstance(layer, torch.nn.Linear)
    assert (layer.in_features, layer.out_features, layer.training) == (K, N, False)
    assert_same(layer.weight.codes, fp4kit.quantize(dense.weight, format).codes)
    assert_gemm(layer(x), x, values_of(layer.weight), dense.bias)
    layer.half()
    assert type(dense) is torch.nn.Linear
    torch.testing.assert_close(dense.state_dict(), before, rtol=0, atol=0)


def test_its_options_reach_the_gemm(device):
    x = rows(device, torch.float32)
    layer = layer_on(device, "mxfp4", False, scale_rule="floor", rotation=32, activations="mxfp4")
    exact = rounded_activations(rotated(x, 32).float(), "mxfp4").double() @ values_of(layer.weight).double().T
    assert relative_error(layer(x), exact) < 1e-4
    assert "format=mxfp4, rotation=32, activations=mxfp4" in repr(layer)


def test_gradients_reach_the_input_and_the_bias_alone(device):
    layer, x = layer_on(device), rows(device).requires_grad_()
    layer(x).sum().backward()
    assert relative_error(x.grad, values_of(layer.weight).double().sum(0).expand_as(x)) < 1e-2
    assert layer.bias.grad.eq(6).all()
    assert not layer.weight.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_cast_leaves_the_bytes_and_the_scales_alone(device, dtype):
    layer = calibrated(device)
    before = copy.deepcopy(layer.state_dict())
    torch.nn.Sequential(layer).half().bfloat16().to(dtype)
    assert layer.weight.dtype == layer.bias.dtype == layer(rows(device, dtype)).dtype == dtype
    for key in before.keys() - {"bias"}:
        assert_same(layer.state_dict()[key], before[key])


def test_it_moves_between_devices_and_stays_tied(device):
    first, second = calibrated("cpu", 0.002), layer_on("cpu")
    second.weight = first.weight
    model, x = torch.nn.ModuleList([first, second]), rows("cpu")
    expected = first(x)
    model.to(device, torch.bfloat16)
    assert first.weight is second.weight
    assert first.weight.device == first.input_scale.device == device
    assert relative_error(first(x.to(device)).cpu(), expected.double()) < 4e-3
    assert_same(model.cpu()[0](x), expected)


def test_copies_and_pickles_are_whole_and_separate(device):
    layer, x = calibrated(device, 0.002), rows(device)
    file = io.BytesIO()
    torch.save(layer, file)
    twins = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = layer(x)
    layer.reset_parameters()
    assert not torch.equal(layer(x), expected)
    for twin in twins:
        assert_same(twin(x), expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("rotation", [None, 32])
def test_the_state_dict_is_plain_and_portable(device, format, rotation, assign):
    layer, x = layer_on(device, format, rotation=rotation), rows(device)
    state = torch.nn.Sequential(layer).state_dict()
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    assert state["0.weight_codes"].shape == (N, K // 2)
    assert state["0.version"] == 1

    fresh = Linear(
        K, N, device="meta" if assign else device, dtype=torch.bfloat16, format=format, rotation=rotation
    )
    stored = safetensors.torch.load(safetensors.torch.save(state))
    model = torch.nn.Sequential(fresh)
    model.load_state_dict(stored, assign=assign)
    assert stored.keys() == state.keys()
    assert_same(model.to(device)(x), layer(x))
    assert not fresh.weight.requires_grad


def test_a_state_of_version_1_loads(device):
    """These names and meanings are promised for good."""
    codes, scales = torch.randint(256, (N, K // 2), dtype=torch.uint8), torch.full((N, K // 16), 0x40).byte()
    state = {
        "weight_codes": codes,
        "weight_scales": scales,
        "weight_global_scale": torch.tensor(0.25),
        "weight_rotation": torch.tensor(0),
        "version": torch.tensor(1),
        "input_scale": torch.tensor(0.01),
    }
    layer, x = Linear(K, N, False, device, activations="nvfp4"), rows(device, torch.float32)
    layer.load_state_dict(state)
    weight = fp4kit.FP4Tensor.from_packed(codes, scales, "nvfp4", global_scale=0.25)
    assert_gemm(layer(x), rounded_activations(x, "nvfp4", 0.01), values_of(weight).to(device))
    assert layer.state_dict().keys() == state.keys()


def test_an_fp4_tensor_loads_as_the_weight():
    source, layer = layer_on("cpu"), layer_on("cpu")
    layer.load_state_dict({"weight": source.weight, "bias": source.bias})
    assert_same(layer.weight.codes, source.weight.codes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("weight_scales"), 'Missing key.*"weight_scales"'),
        (lambda state: state.pop("weight_global_scale"), 'Missing key.*"weight_global_scale"'),
        (lambda state: state.pop("input_scale"), 'Missing key.*"input_scale"'),
        (lambda state: state.update(extra=torch.ones(1)), 'Unexpected key.*"extra"'),
        (lambda state: state.update(version=torch.tensor(2)), "reads version 1 .* got 2"),
        (lambda state: state.update(weight_rotation=torch.tensor(32)), "rotation=None, got rotation=32"),
        (lambda state: state.update(layer_on("cpu", "mxfp4").state_dict()), "is nvfp4, got mxfp4"),
        (lambda state: state.update(Linear(K, N + 1).state_dict()), "size mismatch"),
        (lambda state: state.update(weight=torch.ones(N, K)), "not quantised"),
        (lambda state: state.update(input_scale=torch.tensor(0.0)), "positive"),
    ],
)
def test_a_wrong_state_is_refused(change, message):
    state = calibrated("cpu").state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        calibrated("cpu").load_state_dict(state)


@pytest.mark.usefixtures("clean_memory")
def test_it_compiles_whole_and_can_still_be_cast(device):
    model = torch.nn.Sequential(
        calibrated(device, 0.002), torch.nn.ReLU(), torch.nn.Linear(N, 64, device=device)
    )
    model = model.append(Linear(64, 8, device=device, format="mxfp4", rotation=32)).bfloat16()
    fast = compiled(model, device)
    for dtype in (torch.bfloat16, torch.float16):
        x = rows(device, dtype)
        with torch.no_grad():
            assert relative_error(fast.to(dtype)(x), model(x).double()) < 1e-2


def test_bad_arguments():
    dense = torch.nn.Linear(48, 8)
    with pytest.raises(TypeError, match="got Conv1d"):
        Linear.from_linear(torch.nn.Conv1d(1, 1, 1))
    with pytest.raises(ValueError, match="K = 48"):
        Linear.from_linear(dense, activations="mxfp4")
    with pytest.raises(TypeError, match="already nvfp4"):
        Linear.from_linear(Linear(48, 8))
    dense.weight.data[3, 5] = torch.nan
    with pytest.raises(ValueError, match="weight holds NaN"):
        Linear.from_linear(dense)
