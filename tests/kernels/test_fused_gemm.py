"""Runs every tile with every epilogue that it takes, against the same tile's plain GEMM and fp64."""

import dataclasses

import pytest
import torch

import fp4kit
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS
from fp4kit.core.layouts import FRAGMENT
from fp4kit.dispatch import fused_gemm, get_backend
from fp4kit.kernels.fragment import cost_model, heuristics
from fp4kit.kernels.problem import Fusion, GemmProblem
from fp4kit.reference.decode import Residual, Rms
from fp4kit.reference.experts import GATINGS, GELU_TANH
from tests.conftest import untested
from tests.kernels.compiler import GPUS
from tests.kernels.configs import format_for, ways
from tests.oracles import BLOCK, gated, relative_error, values_of
from tests.samples import offsets_for, rows, stack, weight

BF16, FP16 = torch.bfloat16, torch.float16
ROUNDING = {BF16: 2.0**-8, FP16: 2.0**-11}
KINDS = [("nvfp4", BF16, GATINGS["silu"]), ("mxfp4", BF16, GATINGS["gpt-oss"]), ("mxfp4", FP16, GELU_TANH)]
TILES = [*heuristics.tiles_for(GPUS["sm_90"]), *cost_model.MMA_WIDE_TILES, *cost_model.WGMMA_FP8_TILES]
# A tile of one strip gives way to a wider one.
TILES = [tile for tile in (*TILES, *cost_model.WGMMA_W8A16_TILES) if tile.strips > 1]
GROUPED_TILES = [
    *heuristics.grouped_tiles_for(GPUS["sm_90"]),
    *heuristics.GROUPED_MMA_TILES,
    heuristics.GROUPED_FP8_TILE,
    *heuristics.GROUPED_W8A16_TILES,
]


def problem_for(tile, x, w):
    experts, n, k = (None, *w.shape)[-3:]
    act_quant = ActQuant("fp8" if tile.is_fp8 else None)
    return GemmProblem(
        w._packed.format,
        x.dtype,
        len(x),
        n,
        k,
        experts,
        w._packed.layout,
        out_dtype=x.dtype,
        act_quant=act_quant,
    )


def assert_gate_of_plain_gemm(plan, gating, x, w, bias, *offsets, block_n=None):
    """The plain GEMM has tests of its own. The gate is taken from its rounded result, and rounded once more.

    Stream-K cuts each tile's K elsewhere. So with `block_n`, each plain tile gets the gated one's rows.
    """
    if (run := plan.fuse(Fusion(gating))) is None:
        return False
    n = w.shape[-2]
    both, out = x.new_empty(len(x), n), x.new_empty(len(x), n // 2)
    run(x, None, w._packed, bias, out, *offsets)
    order = torch.arange(n, device=x.device)
    if block_n and not gating.is_interleaved:
        order = torch.cat([pair.flatten() for pair in order.view(2, -1).split(block_n // 2, 1)])
        w = w._like(w.codes[order], w.scales[order], w.global_scale)
    plan.run(x, None, w._packed, bias[..., order].contiguous(), both, *offsets)
    exact = gated(both[:, order.argsort()], gating)
    torch.testing.assert_close(out.double(), exact, rtol=1.02 * ROUNDING[x.dtype], atol=1e-6)
    return True


def kinds_for(tiles):
    """Every tile pairs halves, and the tiles take turns at the rest."""
    return [
        pytest.param(tile, format_for(tile, kind[0]), *kind[1:], id=f"{tile}-{kind[0]}")
        for at, tile in enumerate(tiles)
        for kind in (KINDS[0], KINDS[1 + at % 2])
    ]


@pytest.mark.parametrize(("tile", "format", "dtype", "gating"), kinds_for(TILES))
def test_each_tile_gates(fragment_gpu, tile, format, dtype, gating):
    """Halves that end inside a tile, with K split in every way."""
    backend, fused = get_backend(fragment_gpu), 0
    for m, n, k in (
        (1, 32, BLOCK[format]),
        (tile.block_m - 1, 96, 192),
        (2 * tile.block_m + 3, 5 * tile.block_n + 32, 1120),
    ):
        w, x = weight(n, k, format, fragment_gpu), rows(m, k, dtype, fragment_gpu) / 4
        bias = torch.randn(n, dtype=dtype, device=fragment_gpu)
        for config in ways(tile, x, w):
            plan = backend.plan_with(config, problem_for(tile, x, w))
            fused += assert_gate_of_plain_gemm(plan, gating, x, w, bias, block_n=tile.block_n)
    is_unaligned = (tile.chunks_per_step * tile.block_n, format, gating.is_interleaved) == (
        64,
        "mxfp4",
        False,
    )
    assert bool(fused) != is_unaligned


@pytest.mark.parametrize(("tile", "format", "dtype", "gating"), kinds_for(GROUPED_TILES))
def test_each_grouped_tile_gates(fragment_gpu, tile, format, dtype, gating):
    for counts, tail in ([1, 0, 2], 0), ([*range(0, tile.block_m + 18, 23), 0, 2 * tile.block_m + 1], 5):
        for n, k in (32, BLOCK[format]), (2 * tile.block_n + 32, 1120):
            w, x = (
                stack(len(counts), n, k, format, fragment_gpu),
                rows(sum(counts) + tail, k, dtype, fragment_gpu) / 4,
            )
            bias = torch.randn(len(counts), n, dtype=dtype, device=fragment_gpu)
            plan = get_backend(fragment_gpu)._plan_grouped(tile, problem_for(tile, x, w))
            assert assert_gate_of_plain_gemm(plan, gating, x, w, bias, offsets_for(counts, fragment_gpu))


@pytest.mark.parametrize("tile", cost_model.MMA_DECODE_TILES, ids=str)
def test_two_decode_tiles_share_a_norm(fragment_gpu, tile, format):
    """Widths up to several loads of squares, and rows from far below 1 to far above fp16's range."""
    backend = get_backend(fragment_gpu)

    def run(fusion, x, w, bias, rms, residual):
        (config,) = ways(tile, x, w)
        launch = backend.plan_with(config, problem_for(tile, x, w)).fuse(fusion)
        return fused_gemm._launch(
            launch, fusion, x, fused_gemm.Operands(w._packed, bias, None, None), None, rms, residual
        )

    for m, width in (1, 64), (tile.block_m - 1, 4160), (2 * tile.block_m + 1, 8768):
        first, second = weight(width, 192, format, fragment_gpu), weight(200, width, format, fragment_gpu)
        sizes = torch.logspace(-3, 6, m, device=fragment_gpu)[:, None]
        x, stream = ((rows(m, k, BF16, fragment_gpu) * sizes).bfloat16() for k in (192, width))
        gain, bias, second_bias = (
            torch.randn(n, dtype=BF16, device=fragment_gpu) for n in (width, width, 200)
        )
        fusion = Fusion(starts_norm=True)
        total, weighted, squares = run(fusion, x, first, bias, None, Residual(stream, 0.3, gain))
        y = run(Fusion(finishes_norm=True), weighted, second, second_bias, Rms(squares, 0.5), None)

        exact = stream.double() + 0.3 * (x.double() @ values_of(first).double().T + bias.double())
        normed = (
            total.double() * (total.double().square().mean(1, keepdim=True) + 0.5).rsqrt() * gain.double()
        )
        after = normed @ values_of(second).double().T + second_bias.double()
        for row in range(m):
            assert relative_error(total[row], exact[row]) < ROUNDING[BF16] * 0.7
            assert relative_error(y[row], after[row]) < ROUNDING[BF16]


@pytest.mark.filterwarnings("ignore:fp4kit. using the slower")
@pytest.mark.parametrize(
    "fusion",
    [Fusion(starts_norm=True), Fusion(GATINGS["silu"], finishes_norm=True)],
    ids=["starts", "finishes"],
)
def test_a_wrong_epilogue_is_caught_by_its_self_test(fragment_gpu, monkeypatch, fusion):
    def call(device):
        torch.manual_seed(0)
        w, x = weight(2048, 512, "nvfp4", device), rows(2, 512, BF16, device)
        stream, operands = rows(2, 2048, BF16, device), fused_gemm.Operands(w._packed, None, None, None)
        rms = Rms(torch.rand(2, 32, device=device), 0.1) if fusion.finishes_norm else None
        residual = Residual(stream, 1.0, stream[0]) if fusion.starts_norm else None
        return fused_gemm.find(x, operands, fusion)(x, operands, None, rms, residual)[1].double()

    expected, launch = call(untested("gpu-fragment", monkeypatch)), fused_gemm._launch
    monkeypatch.setattr(
        fused_gemm, "_launch", lambda run, fusion, x, *rest: launch(run, fusion, 2 * x, *rest)
    )
    with pytest.warns(fp4kit.SlowPathWarning, match="fused GEMM failed its self-test"):
        assert relative_error(call(untested("gpu-fragment", monkeypatch)), expected) < 0.01


@pytest.mark.parametrize(
    ("changes", "fusion"),
    [
        ({"dtype": FP16}, Fusion(starts_norm=True)),
        ({"n": 80}, Fusion(starts_norm=True)),
        ({"k": 80}, Fusion(finishes_norm=True)),
        ({"act_quant": ActQuant(None, 32)}, Fusion(finishes_norm=True)),
        ({"n": 80}, Fusion(GATINGS["silu"])),
        ({"m": 9}, Fusion()),
    ],
    ids=str,
)
def test_a_tile_declines_what_it_would_get_wrong(changes, fusion):
    tile, problem = (
        heuristics.GROUPED_DECODE_TILE,
        GemmProblem(FORMATS["nvfp4"], BF16, 1, 128, 128, layout=FRAGMENT),
    )
    assert heuristics.fused_tile(tile, problem, fusion).fusion == dataclasses.replace(
        fusion, streams_weight=True
    )
    assert heuristics.fused_tile(tile, problem._replace(**changes), fusion) is None
