"""W4A8 on the FP8 tensor cores: its tiles, its bound, and the public calls that reach it.

Hopper emulates Ada's FP8 MMA, so it runs that tile too.
"""

import functools
import math
import warnings

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor, reference
from fp4kit.core.activations import ActQuant
from fp4kit.dispatch import gemm, get_backend
from fp4kit.kernels.fragment import cost_model, heuristics
from fp4kit.kernels.fragment.config import MmaTile
from fp4kit.kernels.problem import SHUFFLED_FP8, DeviceInfo, GemmProblem
from tests.conftest import untested
from tests.kernels.configs import ways
from tests.oracles import (
    BLOCK,
    SCALES,
    assert_grouped,
    assert_same,
    assert_w4a8,
    relative_error,
    rotated,
    rounded_activations,
    values_in_fp8,
    values_of,
)
from tests.samples import every_scale, offsets_for, rows, stack, weight

BF16, FP16 = torch.bfloat16, torch.float16
TILES = [*cost_model.MMA_FP8_TILES, *cost_model.WGMMA_FP8_TILES]
each_tile = pytest.mark.parametrize("tile", TILES, ids=str, indirect=True)
each_grouped_tile = pytest.mark.parametrize(
    "tile", [*cost_model.MMA_FP8_TILES, heuristics.GROUPED_FP8_TILE], ids=str, indirect=True
)
each_kind = pytest.mark.parametrize(("format", "dtype"), [("nvfp4", BF16), ("mxfp4", FP16)], ids=str)


@pytest.fixture
def gpu(fragment_gpu):
    if not heuristics.fp8_tiles_for(DeviceInfo.of(fragment_gpu)):
        pytest.skip("needs FP8 tensor cores")
    return fragment_gpu


@pytest.fixture
def tile(request, gpu):
    if not isinstance(request.param, MmaTile) and not DeviceInfo.of(gpu).has_wgmma:
        pytest.skip("needs Hopper")
    return request.param


@pytest.fixture
def always(gpu, monkeypatch):
    """Makes the FP8 tensor cores seem faster, however small the GEMM."""
    monkeypatch.setattr(heuristics, "estimated_times", lambda *_: (0, 1))
    gemm.plan.cache_clear()
    yield
    gemm.plan.cache_clear()


def problem_of(x, w):
    experts, n, k = (None, *w.shape)[-3:]
    return GemmProblem(w._packed.format, x.dtype, len(x), n, k, experts, act_quant=ActQuant("fp8"))


def multiply(config, x, w, bias=None):
    out = x.new_empty(len(x), len(w))
    get_backend(x.device).plan_with(config, problem_of(x, w)).run(x, None, w._packed, bias, out)
    return out


def unsplit(tile, x, w):
    return ways(tile, x, w)[0]


# --- Each tile


@each_tile
@each_kind
def test_each_tile_on_awkward_shapes(gpu, tile, format, dtype):
    """Less than a tile and several groups of them, with rows that TMA can store and rows that it cannot."""
    for m, n in ((1, 1), (tile.block_m - 1, 48), (5 * tile.block_m + 1, 2 * tile.block_n + 80), (200, 199)):
        for k in (BLOCK[format], 192, 4672 + BLOCK[format]):
            w, x = weight(n, k, format, gpu), rows(m, k, dtype, gpu)
            bias, operands = (
                torch.randn(n, dtype=dtype, device=gpu),
                (rounded_activations(x, "fp8"), values_in_fp8(w)),
            )
            for config in ways(tile, x, w):
                assert_w4a8(multiply(config, x, w, bias), *operands, bias)


@each_tile
@each_kind
def test_each_tile_repeats_on_a_full_gpu(gpu, tile, format, dtype):
    """Races show when K is long, and when a CTA's stores overlap its next tile."""
    for n, k in ((70 * tile.block_n, 8192), (400 * tile.block_n, 128)):
        w, x = weight(n, k, format, gpu), rows(3 * tile.block_m - 3, k, dtype, gpu)
        bias, operands = (
            torch.randn(n, dtype=dtype, device=gpu),
            (rounded_activations(x, "fp8"), values_in_fp8(w)),
        )
        for config in ways(tile, x, w):
            assert_w4a8(first := multiply(config, x, w, bias), *operands, bias)
            for _ in range(3):
                multiply(config, torch.full_like(x, torch.nan), w, bias)
                assert torch.equal(multiply(config, x, w, bias), first)


@each_tile
@pytest.mark.parametrize("kind", ["one sign", "mixed signs", "outliers"])
def test_the_error_does_not_grow_with_k(gpu, tile, kind):
    """Without promotion, sums of one sign would be 35% short at this K."""
    draw, k = torch.rand if kind == "one sign" else torch.randn, 28672
    w, x = fp4kit.quantize(draw(128, k, device=gpu), "nvfp4"), draw(tile.block_m, k, device=gpu).to(BF16)
    if kind == "outliers":
        x[:, [0, 2048, k - 1]] *= 1000
    values, weights = rounded_activations(x, "fp8"), values_in_fp8(w)
    y = multiply(unsplit(tile, x, w), x, w, torch.zeros(128, dtype=BF16, device=gpu))
    assert_w4a8(y, values, weights, l2_bound={"one sign": 0.04, "outliers": 5e-3}.get(kind))


@each_tile
def test_no_row_of_x_affects_another(gpu, tile):
    """In the widest tile, two rows' totals share a register."""
    w, x = weight(128, 8192, "nvfp4", gpu), rows(tile.block_m, 8192, BF16, gpu)
    bias, config = torch.zeros(128, dtype=BF16, device=gpu), unsplit(tile, x, w)
    expected = multiply(config, x, w, bias)
    x[0::4], x[3::4], expected[0::4], expected[3::4] = math.nan, 0, math.nan, 0
    assert_same(multiply(config, x, w, bias), expected)


@each_tile
def test_the_worst_case_keeps_the_bound(gpu, tile):
    """After each promotion comes one huge product, and then others that are just too small to count."""
    codes, scales = (
        torch.full((128, 4096), 0x77, dtype=torch.uint8),
        torch.full((128, 512), 0x7E, dtype=torch.uint8),
    )
    w, x = FP4Tensor.from_packed(codes, scales, "nvfp4").to(gpu), torch.full((tile.block_m, 8192), 0.03125)
    x[:, ::2048] = 448
    x = x.to(gpu, BF16)
    y = multiply(unsplit(tile, x, w), x, w, torch.zeros(128, dtype=BF16, device=gpu))
    assert_w4a8(y, x, values_of(w), l2_bound=1 / 3)


@each_tile
@each_kind
def test_each_weight_arrives_as_it_is_rounded(gpu, tile, format, dtype):
    """Every scale byte with every code, under every largest byte of a row that the output can show."""
    w = every_scale(format, gpu, (120, 135) if dtype == FP16 else None)
    x = torch.eye(w.shape[1], dtype=dtype, device=gpu) * 448
    y = multiply(unsplit(tile, x, w), x / 512, w, torch.zeros(len(w), dtype=dtype, device=gpu))
    assert_same(y, (values_in_fp8(w).T * 448 / 512).to(dtype))


def test_mxfp4_rows_of_every_size(gpu, always):
    w = every_scale("mxfp4", gpu)
    x = torch.eye(w.shape[1], dtype=BF16, device=gpu) * 448 / 512
    assert_same(fp4kit.linear(x, w, activations="fp8"), (values_in_fp8(w).T * 448 / 512).to(BF16))


def grouped(tile, x, w, offsets, bias):
    out = x.new_empty(len(x), w.shape[1])
    get_backend(x.device)._plan_grouped(tile, problem_of(x, w)).run(x, None, w._packed, bias, out, offsets)
    return out


@each_grouped_tile
@each_kind
def test_each_grouped_tile_on_awkward_groups(gpu, tile, format, dtype):
    heights = [*range(0, tile.block_m + 18, 7), 0, 0, 5 * tile.block_m + 1]
    for counts, tail in (([1], 0), (heights, 3), ([0] * 127 + [2, 1] + [0] * 170 + [9], 0), ([0, 0], 700)):
        for n, k in ((1, BLOCK[format]), (tile.block_n + 16, 2240 + BLOCK[format])):
            w, offsets = stack(len(counts), n, k, format, gpu), offsets_for(counts, gpu)
            x, bias = (
                rows(sum(counts) + tail, k, dtype, gpu),
                torch.randn(len(counts), n, dtype=dtype, device=gpu),
            )
            y = grouped(tile, x, w, offsets, bias)
            assert_grouped(y, rounded_activations(x, "fp8"), values_in_fp8(w), offsets, bias, assert_w4a8)


@each_grouped_tile
@each_kind
@pytest.mark.parametrize("k", [128, 1024])
def test_each_grouped_tile_repeats_on_a_full_gpu(gpu, tile, format, dtype, k):
    counts = torch.randint(3 * tile.block_m, (24,)).tolist()
    w, offsets = stack(24, 20 * tile.block_n, k, format, gpu), offsets_for(counts, gpu)
    x, bias = rows(sum(counts), k, dtype, gpu), torch.randn(w.shape[:2], dtype=dtype, device=gpu)
    first = grouped(tile, x, w, offsets, bias)
    assert_grouped(first, rounded_activations(x, "fp8"), values_in_fp8(w), offsets, bias, assert_w4a8)
    for _ in range(3):
        grouped(tile, torch.full_like(x, torch.nan), w, offsets // 2, bias)
        assert torch.equal(grouped(tile, x, w, offsets, bias), first)


# --- Quantising x


@pytest.mark.parametrize(("m", "k"), [(4096, 2064), (200, 14336), (100, 20000), (7, 5008), (500, 33008)])
def test_x_is_the_references_in_the_order_of_the_weight(gpu, m, k):
    from fp4kit.kernels.fragment.launch import ActQuantLauncher

    x = torch.where(torch.rand(m, k) < 0.5, torch.randint(-56, 57, (m, k)), 8 * torch.randn(m, k))
    x = (x * torch.exp2(torch.linspace(-135, 120, m))[:, None]).to(gpu, BF16)
    width, scales = SHUFFLED_FP8.row_length(k), x.new_empty(m, dtype=torch.float32)
    values = x.new_full((m, width), 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn)
    launch = ActQuantLauncher(problem_of(x, weight(1, k, "nvfp4", gpu)), SHUFFLED_FP8, DeviceInfo.of(gpu))
    launch(torch.cuda.current_stream().cuda_stream, x, None, values.data_ptr(), scales.data_ptr(), 0)
    expected, expected_scales = reference.quantize_activations(x.cpu(), ActQuant("fp8"), None)
    in_order = values.bfloat16().view(m, -1, 4, 4, 2, 2).permute(0, 1, 3, 5, 2, 4).reshape(m, width)
    assert_same(in_order, torch.nn.functional.pad(expected, (0, width - k)))
    assert_same(scales, expected_scales)


# --- The public calls


@pytest.mark.parametrize("activations", ["fp8", "auto"])
def test_a_large_gemm_takes_them_and_replays_in_a_graph(gpu, format, activations):
    w = fp4kit.quantize(torch.randn(4096, 7168, device=gpu), format)
    x = torch.randn(2, 1024, 7168, dtype=BF16, device=gpu)
    assert "quantise x to fp8, then FP8" in fp4kit.explain(x, w, activations=activations).kernel
    y, rounded = fp4kit.linear(x, w, activations=activations), rounded_activations(x[1, -256:], "fp8")
    assert_w4a8(y[1, -256:], rounded, values_in_fp8(w))
    unrounded = rounded.double() @ values_of(w).double().T
    assert relative_error(y[1, -256:], unrounded) < (0.02 if format == "nvfp4" else 3e-3)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        again = fp4kit.linear(x, w, activations=activations)
    graph.replay()
    assert torch.equal(again, y)


def test_many_tokens_of_experts_take_them(gpu, format):
    w, offsets = stack(8, 2048, 2048, format, gpu), offsets_for([700, 0, 900, 500, 1, 999, 600, 390], gpu)
    x = rows(4096, 2048, BF16, gpu)
    assert "then grouped FP8" in fp4kit.explain(x, w, activations="auto").kernel
    y = fp4kit.grouped_linear(x, w, offsets, activations="auto")
    assert_grouped(y, rounded_activations(x, "fp8"), values_in_fp8(w), offsets, None, assert_w4a8)


@pytest.mark.parametrize("shape", [(), (199, 1), (3, 1, 1), (3, 199, 1)], ids=str)
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_every_kind_of_global_scale(gpu, always, shape, size):
    plain = stack(3, 199, 96, "nvfp4", gpu) if len(shape) == 3 else weight(199, 96, "nvfp4", gpu)
    w = FP4Tensor.from_packed(
        plain.codes, plain.scales, "nvfp4", global_scale=(torch.rand(shape) + 0.5) * size
    )
    x, offsets = rows(70, 96, BF16, gpu), offsets_for([30, 1, 39], gpu)
    operands = rounded_activations(x, "fp8"), values_in_fp8(w)
    if len(shape) == 3:
        assert_grouped(
            fp4kit.grouped_linear(x, w, offsets, activations="fp8"), *operands, offsets, None, assert_w4a8
        )
    else:
        assert_w4a8(fp4kit.linear(x, w, activations="fp8"), *operands)


@pytest.mark.parametrize("size", [16, 128])
def test_rotation(gpu, always, format, size):
    plain, x = weight(208, 384, format, gpu), rows(150, 384, BF16, gpu)
    w = FP4Tensor.from_packed(
        plain.codes, plain.scales, format, global_scale=plain.global_scale, rotation=size
    )
    y = fp4kit.linear(x, w, activations="auto")
    assert_w4a8(y, rounded_activations(reference.rotate(x, size), "fp8"), values_in_fp8(plain))
    assert relative_error(y, rotated(x, size) @ values_of(plain).double().T) < 0.04


def test_strides_and_dtypes(gpu, always, format):
    w, bias = weight(48, 160, format, gpu), torch.randn(49, device=gpu)[1:]
    for x in (
        rows(160, 64, BF16, gpu).T,
        rows(64, 176, FP16, gpu)[:, 3:163],
        rows(64, 160, torch.float32, gpu),
    ):
        y = fp4kit.linear(x, w, bias, activations="fp8", out_dtype=FP16)
        assert_w4a8(y, rounded_activations(x, "fp8"), values_in_fp8(w), bias)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_input_spoils_only_its_row(gpu, always, format, poison):
    w, x = weight(32, 4096, format, gpu), rows(300, 4096, BF16, gpu)
    x[3] = 0
    expected = fp4kit.linear(x, w, activations="fp8")
    assert not expected[3].any()
    x[2, 5], expected[2] = poison, math.nan
    assert_same(fp4kit.linear(x, w, activations="fp8"), expected)


def test_a_block_of_zeros_may_have_any_finite_scale(gpu, always, format):
    w, x = weight(256, 128, format, gpu), rows(70, 128, BF16, gpu)
    codes, scales = w.codes, w.scales
    codes[:, 32:48], scales[:, 64 // BLOCK[format]] = (
        0x80,
        torch.arange(256).where(SCALES[format].isfinite(), 0),
    )
    w = FP4Tensor.from_packed(codes, scales, format, global_scale=w.global_scale)
    assert "FP8" in fp4kit.explain(x, w, activations="fp8").kernel
    assert_w4a8(fp4kit.linear(x, w, activations="fp8"), rounded_activations(x, "fp8"), values_in_fp8(w))


def test_a_graph_sees_a_weight_of_another_size_copied_in(gpu, always, format):
    dense, x = torch.randn(64, 256, device=gpu), rows(70, 256, BF16, gpu)
    one = 1.0 if format == "nvfp4" else None
    w, tiny = (fp4kit.quantize(dense * size, format, global_scale=one) for size in (100, 0.02))
    fp4kit.linear(x, w, activations="fp8")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fp4kit.linear(x, w, activations="fp8")
    w.copy_(tiny)
    graph.replay()
    assert_w4a8(y, rounded_activations(x, "fp8"), values_in_fp8(tiny))


def test_gradients_autocast_and_compile(gpu, always):
    w, x = weight(48, 64, "nvfp4", gpu), rows(70, 64, torch.float32, gpu).requires_grad_()
    bias = torch.randn(48, dtype=BF16, device=gpu, requires_grad=True)
    with torch.autocast("cuda", BF16):
        y = torch.compile(fp4kit.linear, backend="aot_eager", fullgraph=True)(x, w, bias, activations="auto")
    y.sum().backward()
    assert_w4a8(y.detach(), rounded_activations(x.detach().to(BF16), "fp8"), values_in_fp8(w), bias.detach())
    assert (bias.grad == 70).all()
    assert relative_error(x.grad, values_of(w).double().sum(0).expand(70, 64)) < 4e-3


@pytest.mark.parametrize("experts", [None, 3])
@pytest.mark.parametrize("is_broken", [False, True])
def test_the_self_test_passes_or_steps_down_to_16_bits(gpu, always, monkeypatch, experts, is_broken):
    from fp4kit.kernels.fragment.launch import Launcher

    def run(self, *args, real=Launcher.run):
        real(self, *args)
        if is_broken and self.tile.is_fp8:
            args[7].mul_(1.01)

    monkeypatch.setattr(Launcher, "run", run)
    untested("gpu-fragment", monkeypatch)
    x, offsets = rows(600, 4096, FP16, gpu), offsets_for([200, 0, 400], gpu)
    w = stack(experts, 272, 4096, "nvfp4", gpu) if experts else weight(272, 4096, "nvfp4", gpu)
    call = (
        functools.partial(fp4kit.grouped_linear, x, w, offsets)
        if experts
        else functools.partial(fp4kit.linear, x, w)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = call(activations="auto")
    assert sum("the FP8 GEMM failed its self-test" in str(each.message) for each in caught) == is_broken
    assert torch.equal(y, call()) == is_broken
    assert fp4kit.explain(x, w, activations="auto").backend == "fragment"


def test_an_output_past_two_billion_elements(gpu):
    if torch.cuda.mem_get_info(gpu)[0] < 12e9:
        pytest.skip("needs 12 GB")
    w, x = weight(1 << 16, 1024, "nvfp4", gpu), rows((1 << 15) + 21, 1024, BF16, gpu)
    assert "FP8" in fp4kit.explain(x, w, activations="fp8").kernel
    y = fp4kit.linear(x, w, activations="fp8")
    assert_w4a8(y[-40:], rounded_activations(x[-40:], "fp8"), values_in_fp8(w))
