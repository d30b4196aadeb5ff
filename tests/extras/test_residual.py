"""NVFP4 with FP8 corrections, on every back end."""

import copy
import io
import pickle

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F

import fp4kit
from fp4kit.extras import ResidualTensor, quantize_residual, residual, residual_linear
from tests import oracles
from tests.graphs import captured, compiled
from tests.oracles import DTYPES, SCALES, assert_gemm, assert_same, relative_error, values_of
from tests.samples import rows, varied, weight

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16 = torch.bfloat16


def test_the_error_and_the_size(device):
    dense = torch.randn(256, 1024, device=device)
    for rule in ("search", "absmax"):
        w = quantize_residual(dense, scale_rule=rule)
        assert relative_error(w.dequantize(), dense.double()) <= 0.003
        assert w.nbytes <= 1.625 * dense.numel()


@pytest.mark.parametrize("shape", [(48,), (2, 19, 272), (0, 16)], ids=str)
def test_each_correction_is_the_nearest_to_what_its_code_misses(backend, shape):
    dense = varied(*shape).to(backend.device)
    w, base = quantize_residual(dense, scale_rule="absmax"), fp4kit.quantize(dense, scale_rule="absmax")
    assert_same(w.codes, base.codes)
    assert_same(w.scales, base.scales)
    factors = (SCALES["nvfp4"][w.scales.cpu().long()] * w.global_scale.cpu()).repeat_interleave(16, -1)
    misses = dense.cpu() / factors - oracles.ELEMENTS[oracles.nibbles(w.codes.cpu()).long()]
    assert_same(SCALES["nvfp4"][w.corrections.cpu().long()], oracles.cast(misses, ml_dtypes.float8_e4m3fn))
    assert_same(w.dequantize(), values_of(w))


def test_zeros_extremes_and_nans(backend):
    dense = varied(3, 32).half()
    dense[0, 0], dense[1], dense[2, :2] = torch.nan, -0.0, torch.tensor([65504, -65504])
    w = quantize_residual(dense.to(backend.device))
    values = w.dequantize()
    assert values[0, :16].isnan().all()
    assert values.isfinite().sum() == 80
    assert not w.corrections[1].any()
    y = residual_linear(torch.ones(1, 32, dtype=BF16, device=backend.device), w)
    assert y.isnan().tolist() == [[True, False, False]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 16), (5, 24, 48), (37, 199, 336), (0, 8, 16)])
def test_gemms(backend, m, n, k, dtype):
    w, x = weight(n, k, "nvfp4+fp8", backend.device), rows(m, k, dtype, backend.device)
    bias = torch.randn(n, device=backend.device)
    assert_gemm(residual_linear(x, w, bias), x, values_of(w), bias, rounds_weights=True)


@pytest.mark.parametrize("m", [1, 16, 100, 700])
def test_a_gemm_is_one_launch_and_expands_nothing(fragment_gpu, clean_memory, m):
    w, x = weight(2048, 4096, "nvfp4+fp8", fragment_gpu), rows(m, 4096, BF16, fragment_gpu)
    graph, y = captured(lambda: residual_linear(x, w))
    x.copy_(rows(m, 4096, BF16, fragment_gpu))
    graph.replay()
    assert_gemm(y, x, values_of(w), rounds_weights=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        assert_same(residual_linear(x, w), y)
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert [name for name in names if not name.startswith("Memcpy")] in (
        ["mma_gemm_kernel"],
        ["wgmma_gemm_kernel"],
    )


def test_a_negative_scale_under_codes_of_zero_keeps_its_sign(device):
    codes, scales = torch.zeros(1, 8, dtype=torch.uint8), torch.tensor([[0xB8]], dtype=torch.uint8)
    w = ResidualTensor.from_packed(codes, scales, torch.ones(1, 16).to(torch.float8_e4m3fn)).to(device)
    assert residual_linear(torch.ones(1, 16, dtype=BF16, device=device), w).item() == -16


def reloaded(w):
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "duplicate",
    [
        torch.clone,
        copy.deepcopy,
        reloaded,
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: w.cpu().to(w.device),
        lambda w: quantize_residual(torch.zeros(w.shape, device=w.device)).copy_(w),
    ],
)
def test_copies(device, duplicate):
    w = quantize_residual(varied(24, 80).to(device))
    other = duplicate(w)
    assert (type(other), other.nbytes) == (ResidualTensor, w.nbytes)
    assert_same(other.dequantize(), w.dequantize())


def test_a_version_1_pickle_opens_and_a_later_one_is_refused():
    state = {
        "codes": torch.full((1, 8), 0xF2, dtype=torch.uint8),
        "scales": torch.tensor([[0x40]], dtype=torch.uint8),
        "corrections": torch.full((1, 16), 0x28, dtype=torch.uint8),
        "global_scale": torch.tensor(0.25),
        "dtype": torch.float16,
        "requires_grad": False,
        "is_parameter": False,
    }
    assert residual._unpickle(1, state).dequantize().tolist() == [[0.625, -2.875] * 8]
    with pytest.raises(ValueError, match=r"version 1 of ResidualTensor.* got 2"):
        residual._unpickle(2, state)


def test_gradients_and_compiling(device, clean_memory):
    def model(x, w, bias):
        return residual_linear(x * 2, w, bias).relu()

    w, fast = quantize_residual(varied(48, 272).to(device)), compiled(model, device)
    for m in (5, 9):
        x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, m, 272), (48,)))
        ys = fast(x, w, bias), model(x, w, bias), F.linear(x * 2, values_of(w), bias).relu()
        assert_same(ys[0], ys[1])
        for *ours, exact in zip(*(torch.autograd.grad(y.sum(), (x, bias)) for y in ys), strict=True):
            assert max(relative_error(each, exact) for each in ours) < 1e-5


def test_as_a_modules_weight(device, clean_memory):
    layer, x = torch.nn.Linear(96, 24), torch.randn(3, 96, device=device, dtype=BF16)
    layer.weight = torch.nn.Parameter(quantize_residual(layer.weight), requires_grad=False)
    fast = compiled(layer.to(device, BF16), device, mode="reduce-overhead")
    with torch.inference_mode():
        for _ in range(3):
            assert_same(fast(x), residual_linear(x, layer.weight, layer.bias))
    with pytest.raises(NotImplementedError, match=r"ResidualTensor does not support .*\.dequantize\(\)"):
        layer.weight + 1


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_32_corrections(fragment_gpu, clean_memory):
    if torch.cuda.get_device_properties(fragment_gpu).total_memory < 32e9:
        pytest.skip("needs 32 GB")
    dense = torch.zeros(2**21 + 40, 2048, dtype=BF16, device=fragment_gpu)
    tail, w = quantize_residual(dense[-40:].normal_()), quantize_residual(dense)
    del dense
    assert_same(w.dequantize()[-40:], tail.dequantize())
    for m in (1, 100):
        x = rows(m, 2048, BF16, fragment_gpu)
        assert_gemm(residual_linear(x, w)[:, -40:], x, values_of(tail), rounds_weights=True)
