"""FireEcho's interface, and the faults that it had."""

import copy
import pickle
import warnings

import pytest
import torch

import fp4kit
from fp4kit.compat import fireecho as fe
from fp4kit.dispatch import Backend
from tests import oracles
from tests.graphs import captured, compiled
from tests.oracles import SCALES, assert_gemm, assert_same, attended, relative_error, rotated
from tests.samples import varied

BF16 = torch.bfloat16
QUANTIZE = {"mxfp4": fe.quantize_to_mxfp4, "nvfp4": fe.quantize_to_nvfp4}
GEMM = {"mxfp4": fe.mxfp4_gemm, "nvfp4": fe.nvfp4_gemm}


@pytest.fixture(autouse=True)
def no_slow_path():
    with warnings.catch_warnings():
        warnings.simplefilter("error", fp4kit.SlowPathWarning)
        yield


def with_residual(weights):
    return fe.NVFP4Weights.from_float(weights, compute_residual=True)


def test_the_aliases():
    assert (fe.FP4Weights, fe.fp4_gemm, fe.quantize_to_fp4) == (
        fe.NVFP4Weights,
        fe.nvfp4_gemm,
        fe.quantize_to_nvfp4,
    )


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.float64], ids=str)
def test_default_arguments_on_normal_data(device, format, dtype):
    x, dense, bias = (
        torch.randn(shape, device=device, dtype=dtype) for shape in ((64, 512), (512, 200), (200,))
    )
    y = GEMM[format](x, QUANTIZE[format](dense), bias)
    assert (y.dtype, y.shape) == (BF16, (64, 200))
    assert (
        0.1 < relative_error(y, x.double() @ dense.double() + bias) <= {"nvfp4": 0.14, "mxfp4": 0.17}[format]
    )


@pytest.mark.parametrize(("format", "k", "size"), [("mxfp4", 96, 32), ("nvfp4", 96, 32), ("nvfp4", 48, 16)])
def test_what_becomes_of_the_activations(device, format, k, size):
    x, w = (
        (varied(40, k) * torch.logspace(-6, 6, 40)[:, None]).to(device),
        QUANTIZE[format](varied(24, k).T.to(device)),
    )
    values = w.to_float().double()
    assert_gemm(GEMM[format](x, w, use_hadamard=False), oracles.rounded_activations(x, format), values.T)
    exact = rotated(oracles.rounded_activations(rotated(x, size).float(), format), size) @ values
    assert max(map(relative_error, GEMM[format](x, w), exact)) < 6e-3


@pytest.mark.parametrize("use_hadamard", [True, False])
def test_the_legacy_and_native_gemms_agree(device, use_hadamard):
    x, bias = torch.randn(2, 9, 96, device=device, dtype=BF16), torch.randn(24, device=device, dtype=BF16)
    w = fe.quantize_to_mxfp4(torch.randn(96, 24, device=device))
    y = fe.mxfp4_gemm(x, w, bias, use_hadamard)
    assert_same(fe.mxfp4_gemm(x, w.to_native(), bias, use_hadamard), y)
    assert relative_error(fe.mxfp4_gemm_legacy(x, w, bias, use_hadamard), y) < 1e-3


@pytest.mark.parametrize("use_quest", [True, False])
def test_the_fields_mean_what_the_original_says(device, format, use_quest):
    dense = torch.randn(160, 200, device=device)
    w = QUANTIZE[format](dense, use_quest)
    rule = "search" if use_quest else {"mxfp4": "even", "nvfp4": "absmax"}[format]
    fields = (w.scales,) if format == "mxfp4" else (w.block_scales, w.tensor_scale)
    assert (w.shape, w.packed.shape, w.to_float().dtype) == ((160, 200), (80, 200), torch.float32)
    assert all(each.is_contiguous() for each in (w.packed, fields[0], w.to_float()))
    assert_same(w.to_float(), oracles.decode(w.packed.T, fields[0].T, format, *fields[1:]).T)
    assert_same(w.to_float(), fp4kit.quantize(dense.T, format, scale_rule=rule).dequantize().T)
    again = type(w)(w.packed, *fields, w.shape)
    assert_same(again.to_float(), w.to_float())
    assert again.clip_mask is None


def test_quest_lowers_the_error(format):
    dense = torch.randn(256, 256)
    with_it, without = (
        relative_error(QUANTIZE[format](dense, flag).to_float(), dense) for flag in (True, False)
    )
    assert with_it < without


def test_the_clip_mask_is_where_the_gradient_stops_and_is_counted(device, format):
    dense = torch.randn(512, 256, device=device, requires_grad=True)
    w = QUANTIZE[format](dense)
    fp4kit.fake_quantize(dense.T, format).sum().backward()
    assert w.clip_mask.any()
    assert_same(w.clip_mask, dense.grad == 0)
    bare = 2 * dense.numel() / w.tensor.nbytes
    assert 0.98 * bare < w.compression_ratio < bare


@pytest.mark.parametrize("density", [0.0, 0.02, 0.5])
def test_any_clip_mask_costs_at_most_a_bit(device, density):
    w, mask = fe.quantize_to_mxfp4(torch.randn(64, 48, device=device)), torch.rand(64, 48) < density
    w = fe.MXFP4Weights(w.packed, w.scales, w.shape, mask.to(device))
    assert_same(w.clip_mask, mask)
    assert 2 / w.compression_ratio <= w.tensor.nbytes / mask.numel() + 1 / 8 + 1e-9


def test_native_scales_are_in_the_hardwares_order(device):
    w = fe.quantize_to_mxfp4(varied(200, 160).T.to(device))
    native, (block, n) = w.to_native(), torch.cartesian_prod(torch.arange(5), torch.arange(200)).T
    assert native.scales_5d.shape == (2, 2, 32, 4, 4)
    assert_same(native.scales_5d[n // 128, block // 4, n % 32, n % 128 // 32, block % 4], w.scales[block, n])
    assert_same(native.packed_t, w.packed.T)
    assert_same(fe.NativeMXFP4(native.packed_t, native.scales_5d, native.shape).to_float(), w.to_float())


def test_the_residual_is_small_and_used_everywhere(device):
    x, dense = torch.randn(32, 512, device=device, dtype=BF16), torch.randn(512, 128, device=device)
    w = with_residual(dense)
    assert 2 / w.compression_ratio <= 1.625
    assert relative_error(w.to_float(), dense) <= 0.003
    for each in (x, x.half(), x.float()):
        assert relative_error(fe.nvfp4_gemm(each, w), x.double() @ dense.double()) < 0.004
    fields = w.packed, w.block_scales, w.tensor_scale, w.shape
    correction = SCALES["nvfp4"].to(device)[w.residual.long()] * w.residual_scales.repeat_interleave(16, 0)
    assert relative_error(fe.NVFP4Weights(*fields).to_float() + correction, w.to_float()) < 1e-6
    assert_same(fe.NVFP4Weights(*fields, None, w.residual, w.residual_scales).to_float(), w.to_float())


def test_a_residual_with_scales_of_its_own(device):
    dense = torch.randn(256, 64, device=device)
    base = fe.quantize_to_nvfp4(dense)
    misses = (dense - base.to_float()).view(16, 16, 64)
    scales = misses.abs().amax(1) / 448
    residual = (misses / scales[:, None]).view(256, 64).to(torch.float8_e4m3fn).view(torch.uint8)
    w = fe.NVFP4Weights(base.packed, base.block_scales, base.tensor_scale, base.shape, None, residual, scales)
    assert relative_error(w.to_float(), dense) <= 0.003
    assert (base.residual, base.residual_scales) == (None, None)


@pytest.mark.parametrize("make", [*QUANTIZE.values(), with_residual])
def test_copies_and_moves(device, make):
    w = make(torch.randn(512, 40))
    for other in (copy.deepcopy(w), pickle.loads(pickle.dumps(w)), w.to(device)):
        assert type(other) is type(w)
        assert_same(other.to_float(), w.to_float())
        assert_same(other.clip_mask, w.clip_mask)


CALLS = {
    "mxfp4": (fe.quantize_to_mxfp4, fe.mxfp4_gemm),
    "nvfp4": (fe.quantize_to_nvfp4, fe.nvfp4_gemm),
    "unrotated": (fe.quantize_to_nvfp4, lambda x, w: fe.nvfp4_gemm(x, w, use_hadamard=False)),
    "residual": (with_residual, fe.nvfp4_gemm),
}
each_call = pytest.mark.parametrize(("make", "gemm"), CALLS.values(), ids=CALLS)


@each_call
def test_a_gemm_compiles_and_repacks_nothing(device, clean_memory, monkeypatch, make, gemm):
    w, fast = make(torch.randn(128, 48, device=device)), compiled(gemm, device)
    for name in ("repack", "scan"):
        monkeypatch.delattr(Backend, name)
    for m in (3, 20):
        x = torch.randn(m, 128, device=device, dtype=BF16)
        assert_same(fast(x, w), gemm(x, w))


@each_call
def test_a_gemm_never_syncs(fragment_gpu, clean_memory, make, gemm):
    w, x = make(torch.randn(1024, 512, device=fragment_gpu)), torch.randn(16, 1024, device=fragment_gpu)
    graph, y = captured(lambda: gemm(x, w))
    x.normal_(std=50)
    graph.replay()
    assert_same(y, gemm(x, w))


@pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.int32], ids=str)
def test_tma_matmul(device, dtype):
    a, b, c = ((4 * torch.randn(shape, device=device)).to(dtype) for shape in ((40, 64), (64, 56), (40, 56)))
    y = fe.tma_matmul(a, b, 0.5, 2.0, c)
    assert y.dtype == (dtype if dtype == torch.float16 else BF16)
    assert_gemm(y, a.to(y.dtype).double() / 2, b.to(y.dtype).T, 2 * c.to(y.dtype).double())
    assert_same(fe.tma_matmul(a, b, beta=1.0), fe.tma_matmul(a, b))


def test_attention_keeps_fp32_and_a_decode_step_sees_every_key(device):
    q, k, v = (torch.randn(2, heads, length, 16, device=device) for heads, length in ((4, 1), (2, 9), (2, 9)))
    exact = attended(q, k, v, 0.3, False)
    assert relative_error(fe.tma_gqa_attention(q, k, v, 2, 0.3, True), exact) < 1e-5
    assert relative_error(fe.tma_attention(q[:, ::2], k, v, 0.3, True), exact[:, ::2]) < 1e-5
    assert fe.tma_attention(q.half(), k, v).dtype == torch.float16
    assert not torch.equal(fe.tma_attention(q, k, v, dropout_p=0.5), fe.tma_attention(q, k, v))


def test_the_l2_manager():
    """With a GPU or without."""
    has_gpu, manager = torch.cuda.is_available(), fe.L2CacheManager()
    whole = torch.ones(3, 1 << 16, device="cuda" if has_gpu else "cpu")
    assert (manager.l2_size > manager.max_persisting > 0) is has_gpu
    assert (
        manager.pin(whole.cpu())
        is manager.set_streaming(whole.cpu())
        is manager.configure_inference()
        is False
    )
    assert manager.pin(whole, 0.5) is manager.set_streaming(whole) is has_gpu
    assert manager.configure_inference(whole[0], kv_cache=whole[2]) is has_gpu
    assert manager.placement.shares == (has_gpu, 0)
    assert fp4kit.extras.L2Cache().window().nbytes == whole[0].nbytes * has_gpu
    assert manager.reset() is has_gpu
    assert fp4kit.extras.L2Cache().window().nbytes == 0


def test_the_benchmarks_print_their_figures(clean_memory, capsys):
    fe.benchmark_tma_vs_cublas([(16, 24, 32), 8], warmup=1, iters=2)
    fe.benchmark_fp4_vs_fp16(16, 64, 128, warmup=1, iters=2)
    lines = capsys.readouterr().out.splitlines()
    errors = {
        line[:22].strip(): float(line.split()[-1]) for line in lines if not line.startswith(("M, N", " "))
    }
    assert "TFLOP/s" in lines[1]
    assert (
        errors["tma_matmul"] < 3e-3 < errors["NVFP4, kernel alone"] < errors["NVFP4, rotating x too"] < 0.15
    )
    assert errors["MXFP4, kernel alone"] < errors["MXFP4, quantising x"] < 0.18


X = torch.ones(64, 8)
MX, NV = fe.quantize_to_mxfp4(X), with_residual(X)
FIELDS = NV.packed, NV.block_scales, NV.tensor_scale, NV.shape, None
Q = torch.ones(1, 2, 3, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fe.quantize_to_mxfp4(X[:48]), ValueError, "block size 32, got K = 48"),
        (lambda: fe.quantize_to_nvfp4(X[0]), ValueError, r"matrix \[K, N\], got shape \[8\]"),
        (lambda: fe.quantize_to_nvfp4(X.int()), TypeError, "got torch.int32"),
        (lambda: fe.MXFP4Weights(MX.packed.T, MX.scales, MX.shape), ValueError, r"\[32, 8\], got \[8, 32\]"),
        (lambda: fe.MXFP4Weights(MX.packed, MX.scales, 64), ValueError, r"\(K, N\), got 64"),
        (
            lambda: fe.MXFP4Weights(MX.packed, MX.scales, MX.shape, X[0]),
            ValueError,
            r"clip_mask .* got \[8\]",
        ),
        (lambda: fe.NativeMXFP4(MX.packed.T, MX.scales, MX.shape), ValueError, r"\[1, 1, 32, 4, 4\], got"),
        (lambda: fe.NVFP4Weights(*FIELDS[:2], None, NV.shape), TypeError, "tensor_scale .* got NoneType"),
        (lambda: fe.NVFP4Weights(*FIELDS[:2], 0.0, NV.shape), ValueError, "got 0.0"),
        (lambda: fe.NVFP4Weights(*FIELDS, NV.residual), ValueError, "got residual_scales=None"),
        (
            lambda: fe.NVFP4Weights(*FIELDS, NV.residual | 0x7F, NV.residual_scales),
            ValueError,
            "got nan times",
        ),
        (lambda: fe.mxfp4_gemm(X.T, NV), TypeError, "MXFP4Weights or NativeMXFP4, got NVFP4Weights"),
        (lambda: fe.nvfp4_gemm(X, NV), ValueError, r"\[M, 64\] to match weights \[64, 8\], got \[64, 8\]"),
        (lambda: fe.mxfp4_gemm_legacy(X.T, MX, X[:, 0]), ValueError, r"bias .* \[8\], got \[64\]"),
        (lambda: fe.tma_gqa_attention(Q, Q, Q, 1), ValueError, "2 heads, got num_kv_heads=1"),
        (lambda: fe.L2CacheManager().pin(X, 2), ValueError, "from 0 to 1, got 2"),
        (lambda: fe.benchmark_tma_vs_cublas([(8, 8)]), ValueError, r"got \(8, 8\)"),
        (lambda: fe.benchmark_fp4_vs_fp16(iters=0), ValueError, "iters .* got 0"),
        (lambda: fe.benchmark_fp4_vs_fp16(M=0), ValueError, "at least 1, got M, N, K = 0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
