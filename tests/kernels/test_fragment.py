"""Runs every tile in every way of dealing out its work, whether or not `choose` would pick that.

A Hopper GPU runs the tiles of Ampere and Ada too.
"""

import pytest
import torch

from fp4kit.core.activations import ActQuant
from fp4kit.core.layouts import AITER
from fp4kit.core.packed import Packed
from fp4kit.dispatch import get_backend
from fp4kit.kernels.fragment import cost_model
from fp4kit.kernels.fragment.config import MmaTile, WgmmaConfig
from fp4kit.kernels.problem import DeviceInfo, GemmProblem
from tests.kernels.configs import format_for, ways
from tests.oracles import BLOCK, assert_gemm, rounded_activations, values_of
from tests.samples import rows, weight

make_launcher = pytest.importorskip("fp4kit.dispatch.fragment").make_launcher
TILES = [*cost_model.MMA_COSTS, *cost_model.WGMMA_COSTS]
SPECIAL_TILES = [*cost_model.MMA_SPECIAL_TILES, *cost_model.WGMMA_AITER_TILES]


@pytest.fixture(params=[tile for tile in TILES if tile not in SPECIAL_TILES and not tile.is_fp8], ids=str)
def tile(request, fragment_gpu):
    if request.param in cost_model.WGMMA_COSTS and not DeviceInfo.of(fragment_gpu).has_wgmma:
        pytest.skip("needs Hopper")
    return request.param


def multiply(config, x, w, bias=None, planned_m=None):
    problem = GemmProblem(w._packed.format, x.dtype, planned_m or len(x), *w.shape)
    out = x.new_empty(len(x), len(w))
    make_launcher(config, problem, DeviceInfo.of(x.device))(x, None, w._packed, bias, out)
    return out


def columns_in_a_lap(tile):
    return 64 * (tile.warps_k * tile.stages if isinstance(tile, MmaTile) else tile.chunks * 16)


@pytest.fixture(params=["nvfp4", "mxfp4"])
def format(request, tile):
    return format_for(tile, request.param)


@pytest.mark.parametrize(
    ("format", "dtype"), [("nvfp4", torch.bfloat16), ("mxfp4", torch.float16)], ids=str, indirect=["format"]
)
def test_each_tile_on_awkward_shapes(fragment_gpu, tile, format, dtype):
    """Less than a tile, and more than one group of them; K from one block to more than a lap of the ring."""
    shapes = [(1, 1), (tile.block_m - 1, tile.block_n - 1), (9 * tile.block_m + 1, 2 * tile.block_n + 7)]
    # TMA stores only rows that are aligned.
    for m, n in shapes + [(2 * tile.block_m + 9, tile.block_n + 16)] * bool(getattr(tile, "staged_bands", 0)):
        for k in (BLOCK[format], 192, columns_in_a_lap(tile) + 576 + BLOCK[format]):
            w, x = weight(n, k, format, fragment_gpu), rows(m, k, dtype, fragment_gpu)
            bias = torch.randn(n, dtype=dtype, device=fragment_gpu)
            for config in ways(tile, x, w):
                assert_gemm(
                    multiply(config, x, w, bias), x, values_of(w), bias, rounds_weights=tile.has_corrections
                )


def test_each_tile_repeats_on_a_full_gpu(fragment_gpu, tile, format):
    """Races show when blocks share a SM and K is long. Some of these grids exceed the GPU."""
    m, n, k = 3 * tile.block_m - 3, 70 * tile.block_n, 8192
    w, x = weight(n, k, format, fragment_gpu), rows(m, k, torch.bfloat16, fragment_gpu)
    values = values_of(w)
    for config in ways(tile, x, w):
        first = multiply(config, x, w)
        assert_gemm(first, x, values, rounds_weights=tile.has_corrections)
        # In between, other sums go through the same scratch memory.
        for _ in range(3):
            multiply(config, -x, w)
            assert torch.equal(multiply(config, x, w), first)


def test_what_a_ring_held_before_does_not_leak(fragment_gpu, tile, format):
    """Rows and chunks that a tile does not use are never filled."""
    w = weight(264 * tile.block_n, columns_in_a_lap(tile), format, fragment_gpu)
    nans = torch.full((tile.block_m, w.shape[1]), torch.nan, dtype=torch.bfloat16, device=fragment_gpu)
    small, x = weight(4 * tile.block_n, 96, format, fragment_gpu), rows(3, 96, torch.bfloat16, fragment_gpu)
    for config in ways(tile, x, small):
        multiply(ways(tile, nans, w)[0], nans, w)
        assert_gemm(multiply(config, x, small), x, values_of(small), rounds_weights=tile.has_corrections)


def rounded_product(config, x, w):
    """With "mxfp4" activations, and the weight in the tile's layout."""
    packed = w._packed
    if config.tile.layout == "aiter":
        codes, scales = AITER.from_portable(w.codes, w.scales, packed.format)
        is_padding = AITER.scales.tile(torch.ones_like(w.scales)) == 0
        packed = Packed(packed.format, AITER, packed.shape, codes, scales.masked_fill(is_padding, 255), None)
    sizes, out = (len(x), *w.shape), x.new_empty(len(x), len(w))
    problem = GemmProblem(
        packed.format, x.dtype, *sizes, layout=packed.layout, out_dtype=x.dtype, act_quant=ActQuant("mxfp4")
    )
    get_backend(x.device).plan_with(config, problem).run(x, None, packed, None, out)
    return out


@pytest.mark.parametrize("tile", SPECIAL_TILES, ids=str, indirect=True)
def test_special_tiles_on_awkward_shapes(fragment_gpu, tile):
    format = "mxfp4" if tile.layout == "aiter" else "nvfp4"
    for m, n in ((1, 16), (tile.block_m - 1, 48), (5 * tile.block_m + 1, 2 * tile.block_n + 16)):
        for k in (64, 320, columns_in_a_lap(tile) + 704):
            w, x = weight(n, k, format, fragment_gpu), rows(m, k, torch.bfloat16, fragment_gpu)
            rounded, values = rounded_activations(x, "mxfp4"), values_of(w)
            for config in ways(tile, x, w):
                assert_gemm(rounded_product(config, x, w), rounded, values)


@pytest.mark.parametrize("tile", SPECIAL_TILES, ids=str, indirect=True)
def test_special_tiles_on_a_full_gpu(fragment_gpu, tile):
    w = weight(70 * tile.block_n, 8192, "mxfp4", fragment_gpu)
    x = rows(3 * tile.block_m - 3, 8192, torch.bfloat16, fragment_gpu)
    rounded, values = rounded_activations(x, "mxfp4"), values_of(w)
    for config in ways(tile, x, w):
        first = rounded_product(config, x, w)
        assert_gemm(first, rounded, values)
        assert torch.equal(rounded_product(config, x, w), first)


@pytest.mark.parametrize("format", ["nvfp4"], indirect=True)
def test_a_config_serves_any_smaller_m(fragment_gpu, tile, format):
    w = weight(2 * tile.block_n + 16, 1024, format, fragment_gpu)
    x = rows(3 * tile.block_m, 1024, torch.bfloat16, fragment_gpu)
    for config in ways(tile, x, w):
        for m in (1, tile.block_m + 1, len(x) - 1):
            y = multiply(config, x[:m], w, planned_m=len(x))
            assert_gemm(y, x[:m], values_of(w), rounds_weights=tile.has_corrections)


def test_stream_k_never_waits_for_a_block_that_is_not_resident(fragment_gpu):
    """More blocks than the GPU holds stand for a process that is allowed only part of it."""
    if not (info := DeviceInfo.of(fragment_gpu)).has_wgmma:
        pytest.skip("needs Hopper")
    tile = next(tile for tile in cost_model.WGMMA_PLAIN_TILES if tile.ctas_per_sm == 1)
    w, x = weight(1024, 8192, "nvfp4", fragment_gpu), rows(100, 8192, torch.bfloat16, fragment_gpu)
    for blocks in (info.num_sms, info.num_sms + 1):
        config = WgmmaConfig(tile, blocks, info.shared_memory_per_cta(1), tile.num_tiles(100, 1024))
        launcher = make_launcher(config, GemmProblem(w._packed.format, x.dtype, 100, *w.shape), info)
        launcher(x, None, w._packed, None, y := x.new_empty(100, 1024))
        assert_gemm(y, x, values_of(w))
        assert (launcher._unsplit is not None) == (blocks > info.num_sms)
