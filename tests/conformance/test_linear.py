"""`linear`, on every back end."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4kit
from fp4kit import FP4Tensor
from tests import oracles
from tests.kernels import cpus
from tests.oracles import BLOCK, DTYPES, assert_gemm, assert_same, values_of
from tests.samples import rows, varied, weight

MORE_BACKENDS = cpus.as_parameters(cpus.BACKENDS)
pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

AWKWARD_SHAPES = [
    (1, 1, 16),
    (2, 24, 48),
    (3, 199, 32),
    (7, 1, 2880),
    (16, 24, 2880),
    (17, 199, 96),
    (33, 130, 208),
    (65, 24, 416),
    (130, 33, 64),
]


def in_batches(x, w, backend):
    """The GEMM at each batch size that has a kernel of its own."""
    sizes = (1, 8, 16, 32, 64, len(x)) if backend.name == "gpu-fragment" else (16, len(x))
    return [torch.cat([fp4kit.linear(part, w) for part in x.split(size)]) for size in sizes]


@each_dtype
@pytest.mark.parametrize(("m", "n", "k"), AWKWARD_SHAPES)
def test_awkward_shapes(backend, format, dtype, m, n, k):
    k += k % BLOCK[format]
    w, x = weight(n, k, format, backend.device), rows(m, k, dtype, backend.device)
    bias = torch.randn(n).to(backend.device, dtype)
    y = fp4kit.linear(x, w, bias)
    assert (y.dtype, y.device, y.is_contiguous()) == (dtype, x.device, True)
    assert_gemm(y, x, values_of(w), bias)


@given(m=st.integers(1, 70), n=st.integers(1, 70), blocks=st.integers(1, 9))
def test_random_shapes(backend, format, m, n, blocks):
    k = blocks * BLOCK[format]
    w, x = weight(n, k, format, backend.device), rows(m, k, torch.bfloat16, backend.device)
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@each_dtype
def test_quantised_weights_meet_the_l2_bound(backend, format, dtype):
    w = fp4kit.quantize(torch.randn(96, 256).to(backend.device, dtype) * 0.02, format)
    x = rows(48, 256, dtype, backend.device)
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@functools.cache
def long_weight(format):
    """With its values, which the oracle is slow to decode."""
    torch.manual_seed(1)
    w = weight(328, 28672 + BLOCK[format], format, "cpu")
    return w, values_of(w).double()


@pytest.mark.parametrize("m", [1, 16, 100])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_long_k_repeats_bit_for_bit(backend, format, dtype, m):
    if backend.is_interpreted:
        pytest.skip("too slow in the interpreter, which has no races to find")
    w, values = (each.to(backend.device) for each in long_weight(format))
    torch.manual_seed(0)
    x = rows(m, w.shape[1], dtype, backend.device)
    first = fp4kit.linear(x, w)
    assert_gemm(first, x, values)
    assert all(torch.equal(fp4kit.linear(x, w), first) for _ in range(20 if x.is_cuda else 1))


def test_the_expected_backend_runs(backend, format):
    w, x = weight(32, 64, format, backend.device), rows(4, 64, torch.float16, backend.device)
    names = {"gpu-fragment": "fragment", "gpu-sm_120": "scaled"}
    expected = "cpu" if backend.name.startswith("cpu") else names.get(backend.name, "general")
    for activations in (None, format):
        explanation = fp4kit.explain(x, w, activations=activations)
        assert explanation.backend == expected
        assert explanation.kernel
        assert explanation.reason


def one_row_for_each(scale_bytes, format, device):
    """64 columns of every code, a different one first in each block, under each of the bytes."""
    codes = ((torch.arange(64) + torch.arange(64) // 16 * 5) % 16).to(torch.uint8)
    codes = (codes[::2] | codes[1::2] << 4).repeat(len(scale_bytes), 1)
    scales = torch.tensor(scale_bytes, dtype=torch.uint8)[:, None].repeat(1, 64 // BLOCK[format])
    return FP4Tensor.from_packed(codes.to(device), scales.to(device), format)


@each_dtype
def test_every_ordinary_scale_byte_is_exact(backend, format, dtype):
    w = one_row_for_each(range(253 if format == "mxfp4" else 127), format, backend.device)
    x = torch.eye(64, dtype=dtype, device=backend.device)
    if backend.name == "gpu-fragment" and dtype != torch.float32:
        assert fp4kit.explain(x, w).backend == "fragment"
    assert_same(fp4kit.linear(x, w, out_dtype=torch.float32), values_of(w).T)
    for y in in_batches(x, w, backend):
        assert_same(y, values_of(w).T.to(dtype))


@each_dtype
def test_negative_and_nan_scale_bytes(backend, dtype):
    w = one_row_for_each(range(256), "nvfp4", backend.device)
    for y in in_batches(torch.eye(64, dtype=dtype, device=backend.device), w, backend):
        assert_same(y, values_of(w).T.to(dtype))


@each_dtype
@pytest.mark.parametrize("spread", [0, 23, 24, 25, 64, 65, 140])
@pytest.mark.parametrize("top", [100, 128, 129, 200])
def test_scales_far_apart_in_one_row(backend, dtype, top, spread):
    codes = torch.randint(0, 256, (3, 32), dtype=torch.uint8, device=backend.device)
    low = max(top - spread, 0)
    scales = torch.tensor([[top, low], [low, top], [120, 121]], dtype=torch.uint8, device=backend.device)
    w = FP4Tensor.from_packed(codes, scales, "mxfp4")
    x = torch.eye(64, dtype=dtype, device=backend.device)
    assert_same(fp4kit.linear(x, w, out_dtype=torch.float32), values_of(w).T)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_zero_blocks_scale_does_not_matter(backend, format, dtype):
    scales = weight(255, 128, format, "cpu").scales
    scales[:, 1] = torch.arange(255).masked_fill(oracles.SCALES[format][:255].isnan(), 0)
    codes = torch.randint(0, 256, (255, 64), dtype=torch.uint8)
    codes[:, BLOCK[format] // 2 : BLOCK[format]] &= 0x88
    codes[7] = 0
    w = FP4Tensor.from_packed(codes.to(backend.device), scales.to(backend.device), format)
    x = rows(5, 128, dtype, backend.device)
    assert backend.name != "gpu-fragment" or fp4kit.explain(x, w).backend == "fragment"
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@pytest.mark.parametrize("m", [3, 70])
def test_global_scales_for_each_row_apply_in_fp32(backend, m):
    base = weight(40, 64, "nvfp4", backend.device)
    # Some of these are zero or infinite in fp16, while the results are not.
    global_scale = torch.logspace(-10, -5, 40)[:, None]
    for multiplier, x_size in ((global_scale, 4e3), (global_scale * 1e11, 2e-6)):
        w = FP4Tensor.from_packed(base.codes, base.scales, "nvfp4", global_scale=multiplier)
        x = (torch.randn(m, 64) * x_size).to(backend.device, torch.float16)
        assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@pytest.mark.parametrize(("w_size", "x_size"), [(1e-30, 1e25), (1e25, 1e-25), (1e-12, 1e-12)])
def test_extreme_magnitudes(backend, format, w_size, x_size):
    w = fp4kit.quantize((varied(20, 64) * w_size).to(backend.device), format)
    x = rows(5, 64, torch.bfloat16, backend.device) * x_size
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@pytest.mark.parametrize("activations", [None, "mxfp4", "nvfp4", "fp8"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("m", [4, 70])
def test_a_non_finite_input_spoils_only_its_row(backend, format, activations, poison, m):
    w, x = weight(24, 96, format, backend.device), rows(m, 96, torch.bfloat16, backend.device)
    expected = fp4kit.linear(x, w, activations=activations)
    x[2, 5] = poison
    expected[2] = math.nan if activations else poison * values_of(w)[:, 5]
    assert_same(fp4kit.linear(x, w, activations=activations), expected)


def test_a_nan_weight_spoils_only_its_column(backend, format):
    dense = varied(24, 96)
    dense[9, 40] = math.nan
    w, x = fp4kit.quantize(dense.to(backend.device), format), rows(4, 96, torch.bfloat16, backend.device)
    y, others = fp4kit.linear(x, w), torch.arange(24) != 9
    assert y[:, 9].isnan().all()
    assert_gemm(y[:, others], x, values_of(w)[others])


@pytest.mark.parametrize("activations", [None, "nvfp4"])
@pytest.mark.parametrize("m", [5, 70])
def test_strides_and_alignment_among_nans(backend, format, activations, m):
    w, x = weight(24, 96, format, backend.device), rows(m, 96, torch.bfloat16, backend.device)
    bias = torch.randn(49, dtype=torch.bfloat16, device=backend.device)[1::2]
    expected = fp4kit.linear(x, w, bias.clone(), activations=activations)
    for view in (
        lambda arena: arena[8 : 8 + m, 16:112],
        lambda arena: arena[1 : 1 + m, 3:99],
        lambda arena: arena.T[:m, :96],
        lambda arena: arena[: 2 * m : 2, :192:2],
        lambda arena: arena.as_strided((m, 96), (100, 1)),
        lambda arena: arena.as_strided((m, 96), (96, 1), 1),
    ):
        strided = view(x.new_full((200, 200), math.nan)).copy_(x)
        assert_same(fp4kit.linear(strided, w, bias, activations=activations), expected)
        if not backend.is_interpreted:
            assert_same(fp4kit.linear(strided[:, None], w, bias, activations=activations), expected[:, None])
    repeated = x[:1].expand(m, 96)
    assert_gemm(fp4kit.linear(repeated, w), repeated, values_of(w))


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 2), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize("activations", [None, "mxfp4"])
def test_any_rank(backend, format, batch, activations):
    w, x = weight(24, 64, format, backend.device), torch.randn(*batch, 64).to(backend.device, torch.bfloat16)
    y = fp4kit.linear(x, w, activations=activations)
    assert y.shape == (*batch, 24)
    assert_same(y.reshape(-1, 24), fp4kit.linear(x.reshape(-1, 64), w, activations=activations))


def test_empty_weights(backend, format):
    x, bias = rows(3, 32, torch.bfloat16, backend.device), torch.ones(5, device=backend.device)
    assert fp4kit.linear(x, weight(0, 32, format, backend.device)).shape == (3, 0)
    no_columns = weight(5, 0, format, backend.device)
    assert_same(fp4kit.linear(x[:, :0], no_columns), torch.zeros(3, 5, dtype=torch.bfloat16))
    assert_same(fp4kit.linear(x[:, :0], no_columns, bias), torch.ones(3, 5, dtype=torch.bfloat16))


@each_dtype
@pytest.mark.parametrize("m", [4, 70])
def test_out_dtype_rounds_once(backend, dtype, m):
    w, x = weight(40, 64, "nvfp4", backend.device), rows(m, 64, torch.float16, backend.device)
    bias = torch.randn(40, device=backend.device)
    y = fp4kit.linear(x, w, bias, out_dtype=dtype)
    assert y.dtype == dtype
    assert_gemm(y, x, values_of(w), bias)


@each_dtype
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_gradients(backend, format, dtype, activations, monkeypatch):
    monkeypatch.setattr("fp4kit.dispatch.gemm.CPU_BAND_ELEMENTS", 1)
    monkeypatch.setattr("fp4kit.dispatch.gemm.GPU_BAND_ELEMENTS", 1)
    w = weight(40, 160, format, backend.device)
    x = rows(6, 160, dtype, backend.device).view(2, 3, 160).requires_grad_()
    bias = torch.randn(40, device=backend.device, requires_grad=True)
    dy = torch.randn(2, 3, 40).to(backend.device, dtype)
    fp4kit.linear(x, w, bias, activations=activations).backward(dy)
    exact = dy.double() @ values_of(w).double()
    # The weights are rounded to x's dtype too, as a dense layer's are.
    assert (x.grad - exact).norm() <= 2 * oracles.L2_BOUND[dtype] * exact.norm()
    torch.testing.assert_close(bias.grad, dy.float().sum((0, 1)))
