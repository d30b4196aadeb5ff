"""FP8 weights, and embeddings in any format, on every back end."""

import copy
import io

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F

import fp4kit
from fp4kit import FP8Tensor
from fp4kit.dispatch import cpu
from tests import oracles
from tests.graphs import captured, compiled
from tests.kernels import cpus
from tests.oracles import DTYPES, assert_gemm, assert_grouped, assert_same, values_of
from tests.samples import fp8, rows, weight

MORE_BACKENDS = cpus.as_parameters(
    ["cpu-torch", "cpu-avx2-expand", "cpu-avx512-fused", "cpu-amx-panels", "cpu-neon-fused"]
)
pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
FINITE = torch.tensor([byte for byte in range(256) if byte & 0x7F != 0x7F], dtype=torch.uint8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k", "block"),
    [
        (1, 1, 16, None),
        (1, 23, 2896, None),
        (1, 7, 400, 128),
        (3, 199, 48, None),
        (7, 24, 2880, 128),
        (17, 70, 208, 128),
        (130, 33, 336, None),
    ],
)
def test_awkward_shapes(backend, dtype, m, n, k, block):
    w, x = fp8(n, k, block=block, device=backend.device), rows(m, k, dtype, backend.device)
    bias = torch.randn(n).to(backend.device, dtype)
    assert_gemm(fp4kit.linear(x, w, bias), x, values_of(w), bias)


@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize(("k", "block"), [(37, None), (100, 24), (96, 32), (144, 48)])
def test_any_width_and_block(backend, m, k, block, monkeypatch):
    monkeypatch.setattr(cpu, "warn_once", lambda message: None)
    w, x = (
        fp8(9, k, block=block, device=backend.device),
        torch.randn(2 * k, m).to(backend.device, torch.bfloat16)[::2].T,
    )
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@pytest.mark.parametrize("m", [1, 16])
def test_every_code_is_exact(backend, m):
    codes = torch.zeros(len(FINITE), 32, dtype=torch.uint8)
    codes[:, 3] = FINITE
    w = FP8Tensor.from_packed(codes.to(backend.device), torch.ones(len(codes), 1))
    x = F.one_hot(torch.full((m,), 3), 32).to(backend.device, torch.bfloat16)
    assert_same(fp4kit.linear(x, w)[-1].double(), values_of(w)[:, 3])


@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("ends", [[0, 1, 1, 1, 1, 2, 2, 2], [5, 5, 40, 41]], ids=["one token", "many"])
def test_grouped(backend, block, ends):
    w, x = (
        fp8(len(ends), 21, 160, block=block, device=backend.device),
        rows(ends[-1] + 1, 160, torch.bfloat16, backend.device),
    )
    bias, offsets = torch.randn(len(ends), 21).to(x), torch.tensor(ends, dtype=torch.int32, device=x.device)
    assert_grouped(fp4kit.grouped_linear(x, w, offsets, bias), x, values_of(w), offsets, bias)


@pytest.mark.parametrize("m", [1, 4])
def test_quantised_activations(backend, m):
    w, x = fp8(20, 64, device=backend.device), rows(m, 64, torch.bfloat16, backend.device)
    y = fp4kit.linear(x, w, activations="fp8", out_dtype=torch.float32)
    assert_gemm(y, oracles.rounded_activations(x.cpu(), "fp8").to(x.device), values_of(w))


@pytest.mark.parametrize("m", [2, 16, 40, 100, 300, 1100])
@pytest.mark.parametrize("block", [None, 32, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_tile_on_a_gpu(fragment_gpu, m, block, dtype):
    w, x = fp8(4200, 2880, block=block, device=fragment_gpu), rows(m, 2880, dtype, fragment_gpu)
    assert_gemm(y := fp4kit.linear(x, w), x, values_of(w))
    assert all(torch.equal(fp4kit.linear(x, w), y) for _ in range(5))


@pytest.mark.parametrize("m", [3, 100, 400, 2000])
@pytest.mark.parametrize("block", [None, 128])
def test_every_grouped_tile_on_a_gpu(fragment_gpu, m, block):
    w, x = fp8(8, 1100, 720, block=block, device=fragment_gpu), rows(m + 1, 720, torch.bfloat16, fragment_gpu)
    offsets = torch.randint(m, (8,)).sort().values.to(x.device, torch.int32)
    bias = torch.randn(8, 1100).to(x)
    assert_grouped(fp4kit.grouped_linear(x, w, offsets, bias), x, values_of(w), offsets, bias)


@pytest.mark.parametrize("m", [300, 1001])
@pytest.mark.parametrize("has_bias", [False, True])
def test_w8a8_on_hopper(fragment_gpu, m, has_bias):
    if torch.cuda.get_device_capability(fragment_gpu)[0] != 9:
        pytest.skip("it needs Hopper")
    w, x = fp8(1104, 2880, device=fragment_gpu), rows(m, 2880, torch.bfloat16, fragment_gpu)
    bias = torch.randn(1104).to(x) if has_bias else None
    assert "W8A8" in str(fp4kit.explain(x, w, activations="auto"))
    rounded = oracles.rounded_activations(x.cpu(), "fp8").to(x.device)
    oracles.assert_w4a8(fp4kit.linear(x, w, bias, activations="auto"), rounded, values_of(w), bias)


def test_a_graph_sees_a_weight_that_was_just_written(fragment_gpu):
    w, x = fp8(4096, 4096, device=fragment_gpu), rows(1, 4096, torch.bfloat16, fragment_gpu)
    graph, y = captured(lambda: fp4kit.linear(x, w))
    w.copy_(other := fp8(4096, 4096, device=fragment_gpu))
    graph.replay()
    assert_gemm(y, x, values_of(other))


def test_quantising_rounds_to_nearest_under_the_rows_scale(device):
    x = torch.randn(40, 50) * torch.exp2(torch.arange(-20.0, 20.0))[:, None]
    x[3] = 0
    w = fp4kit.quantize(x.to(device), "fp8")
    scales = w.scales.cpu()
    assert (type(w), w.format, w.block_size, w.nbytes) == (FP8Tensor, "fp8", None, 40 * 54)
    assert torch.equal(scales.bfloat16().float(), scales)
    tops = (x / scales).abs().amax(1)
    assert ((tops > 444) & (tops <= 448)).tolist() == [row != 3 for row in range(40)]
    assert_same(w.dequantize(), oracles.cast(x / scales, ml_dtypes.float8_e4m3fn) * scales)


def test_a_row_that_is_not_finite_gives_nan_and_spoils_no_other(device):
    x = torch.ones(3, 32, device=device)
    x[0, 1], x[2, 5] = torch.nan, torch.inf
    y = fp4kit.linear(x[1], fp4kit.quantize(x, "fp8"))
    assert y.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize("block", [None, 48])
def test_gradients_copies_and_pickles(device, block):
    w, x = fp8(24, 272, block=block, device=device), rows(5, 272, torch.float32, device).requires_grad_()
    (dx,) = torch.autograd.grad(y := F.linear(x, w), x, dy := torch.randn_like(y))
    assert_gemm(dx, dy, values_of(w).T)
    torch.save(w, file := io.BytesIO())
    file.seek(0)
    for other in (torch.load(file), copy.deepcopy(w), w.cpu().half().to(device)):
        assert (type(other), other.block_size) == (FP8Tensor, block)
        assert_same(other.dequantize(torch.float32), values_of(w).float())


def test_grouped_gradient(device):
    w, x = fp8(2, 24, 64, block=32, device=device), rows(5, 64, torch.float32, device).requires_grad_()
    y = fp4kit.grouped_linear(x, w, offsets := torch.tensor([2, 4], dtype=torch.int32, device=device))
    (dx,) = torch.autograd.grad(y, x, dy := torch.randn_like(y))
    assert_grouped(dx, dy, values_of(w).mT, offsets)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", None, 128])
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
def test_an_embedding_gives_the_dequantised_rows(backend, kind, index_dtype):
    device = backend.device
    w = weight(37, 288, kind, device) if isinstance(kind, str) else fp8(37, 288, block=kind, device=device)
    tokens = torch.tensor([[36, 0, 17], [15, 16, 36]], dtype=index_dtype, device=device).T
    assert_same(F.embedding(tokens, w), values_of(w).float().to(w.dtype)[tokens.long()])
    assert F.embedding(tokens[:0], w).shape == (0, 2, 288)


def test_a_rotated_embedding_is_rotated_back(backend):
    w = fp4kit.quantize(torch.randn(20, 64, device=backend.device), "mxfp4", rotation=32)
    tokens = torch.tensor([19, 2], device=backend.device)
    torch.testing.assert_close(F.embedding(tokens, w), w.dequantize()[tokens])


@pytest.mark.parametrize("token", [-1, 20, 1 << 32])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_token_out_of_range_is_an_error_or_nan(backend, format, token):
    w, tokens = fp4kit.quantize(torch.ones(20, 64, device=backend.device), format), torch.tensor([1, token])
    if backend.dispatched_to == "cpu":
        with pytest.raises(IndexError):
            F.embedding(tokens, w)
    else:
        assert F.embedding(tokens.to(w.device), w).isnan().all(1).tolist() == [False, True]


@pytest.mark.usefixtures("clean_memory")
def test_compiles_without_a_break(device):
    w, tokens = fp8(24, 64, block=32, device=device), torch.tensor([3, 23], device=device)

    def tied(tokens):
        return F.linear(F.embedding(tokens, w), w)

    assert_same(compiled(tied, device)(tokens), tied(tokens))


CODES, SCALES = torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FP8Tensor.from_packed(CODES + 0x7F, SCALES), "128 that are NaN"),
        (lambda: FP8Tensor.from_packed(CODES + 0xFF, SCALES), "128 that are NaN"),
        (
            lambda: FP8Tensor.from_packed(CODES, SCALES, block_size=16),
            r"scales of shape \[4, 2\], got \[4, 1\]",
        ),
        (lambda: FP8Tensor.from_packed(CODES, SCALES, block_size=0), "block_size must be .* got 0"),
        (lambda: FP8Tensor.from_packed(CODES, SCALES, block_size=10**30), "block_size must be .* got 1000"),
        (lambda: F.embedding([1], fp8(4, 32)), "indices must be a torch.Tensor, got list"),
        (lambda: FP8Tensor.from_packed(CODES.float(), SCALES), "codes must be .* got torch.float32"),
        (lambda: FP8Tensor.from_packed(CODES, SCALES.int()), "scales must be .* got torch.int32"),
        (lambda: fp4kit.quantize(SCALES, "fp8", rotation=32), "fp8 takes no rotation"),
        (lambda: fp4kit.quantize(SCALES, "fp8", global_scale=2), "fp8 has no global scale"),
        (lambda: fp4kit.fake_quantize(SCALES, "fp8"), "must be 'mxfp4' or 'nvfp4', got 'fp8'"),
        (lambda: F.embedding(SCALES, fp8(4, 32)), "indices must be .* got torch.float32"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
