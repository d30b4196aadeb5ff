"""Runs every tile in every way of dealing out its work, whether or not `choose` would pick that.

A Hopper card runs the tiles of Ampere and Ada too.
"""

import pytest
import torch

from fp4kit.core.activations import ActQuant
from fp4kit.core.layouts import AITER
from fp4kit.core.packed import Packed
from fp4kit.kernels.fragment import routes
from fp4kit.kernels.fragment.pipeline import choices as pipeline
from fp4kit.kernels.fragment.settings import PipelineSettings, Problem, WarpSettings
from fp4kit.kernels.fragment.warp import choices as warp
from fp4kit.kernels.fragment.warp.tile import MAX_SPLITS, WarpTile
from fp4kit.kernels.problem import DeviceInfo, Request
from tests.oracles import BLOCK, assert_product, rounded_activations, values_of
from tests.samples import rows, weight

TILES = [*warp.TILES, *pipeline.TILES]
SPECIAL_TILES = [*warp.SPECIAL_TILES, *pipeline.AITER_TILES]


@pytest.fixture(params=[tile for tile in TILES if tile not in SPECIAL_TILES], ids=str)
def tile(request, fragment_gpu):
    if request.param in pipeline.TILES and not DeviceInfo.of(fragment_gpu).is_hopper:
        pytest.skip("needs Hopper")
    return request.param


def ways(tile, x, w):
    if isinstance(tile, WarpTile):
        return [WarpSettings(tile, splits) for splits in ((1, 3, MAX_SPLITS) if tile.may_split else (1,))]
    tiles, steps = tile.blocks(len(x), len(w)), tile.steps(x.shape[1])
    claim = DeviceInfo.of(x.device).shared_memory_per_cta(tile.resident)
    whole = [PipelineSettings(tile, blocks, claim) for blocks in {tiles, -(-tiles // 4)}]
    streamed = [
        PipelineSettings(tile, blocks, claim, shared)
        for shared in {tiles, -(-tiles // 3)}
        for blocks in (2, shared + 1, 3 * shared + 1)
        if blocks <= shared * steps
    ]
    clustered = [
        PipelineSettings(tile, tiles * size, claim, tiles, size)
        for size in pipeline.CLUSTER_SIZES
        if size <= steps and tile.has_inbox(size, claim)
    ]
    return whole + streamed + clustered


def multiply(settings, x, w, bias=None):
    problem, out = Problem(w._packed.format, x.dtype, len(x), *w.shape), x.new_empty(len(x), len(w))
    settings.launcher(problem, DeviceInfo.of(x.device))(x, None, w._packed, bias, out)
    return out


def columns_in_a_lap(tile):
    return 64 * (tile.slices * tile.stages if isinstance(tile, WarpTile) else tile.chunks * 16)


@pytest.fixture(params=["nvfp4", "mxfp4"])
def format(request, tile):
    return "nvfp4+fp8" if tile.corrects else request.param


@pytest.mark.parametrize(
    ("format", "dtype"), [("nvfp4", torch.bfloat16), ("mxfp4", torch.float16)], ids=str, indirect=["format"]
)
def test_each_tile_on_awkward_shapes(fragment_gpu, tile, format, dtype):
    """Less than a tile, and more than one group of them; K from one block to more than a lap of the ring."""
    for m, n in ((1, 1), (tile.block_m - 1, tile.block_n - 1), (9 * tile.block_m + 1, 2 * tile.block_n + 7)):
        for k in (BLOCK[format], 192, columns_in_a_lap(tile) + 576 + BLOCK[format]):
            w, x = weight(n, k, format, fragment_gpu), rows(m, k, dtype, fragment_gpu)
            bias = torch.randn(n, dtype=dtype, device=fragment_gpu)
            for settings in ways(tile, x, w):
                assert_product(
                    multiply(settings, x, w, bias), x, values_of(w), bias, rounds_weights=tile.corrects
                )


def test_each_tile_repeats_on_a_full_card(fragment_gpu, tile, format):
    """Races show when blocks share a multiprocessor and K is long. Some of these grids exceed the card."""
    m, n, k = 3 * tile.block_m - 3, 70 * tile.block_n, 8192
    w, x = weight(n, k, format, fragment_gpu), rows(m, k, torch.bfloat16, fragment_gpu)
    values = values_of(w)
    for settings in ways(tile, x, w):
        first = multiply(settings, x, w)
        assert_product(first, x, values, rounds_weights=tile.corrects)
        # In between, other sums go through the same scratch memory.
        for _ in range(3):
            multiply(settings, -x, w)
            assert torch.equal(multiply(settings, x, w), first)


def test_what_a_ring_held_before_does_not_leak(fragment_gpu, tile, format):
    """Rows and chunks that a tile does not use are never filled."""
    w = weight(264 * tile.block_n, columns_in_a_lap(tile), format, fragment_gpu)
    nans = torch.full((tile.block_m, w.shape[1]), torch.nan, dtype=torch.bfloat16, device=fragment_gpu)
    small, x = weight(4 * tile.block_n, 96, format, fragment_gpu), rows(3, 96, torch.bfloat16, fragment_gpu)
    for settings in ways(tile, x, small):
        multiply(ways(tile, nans, w)[0], nans, w)
        assert_product(multiply(settings, x, small), x, values_of(small), rounds_weights=tile.corrects)


def rounded_product(settings, x, w):
    """With "mxfp4" activations, and the weight in the tile's layout."""
    packed = w._packed
    if settings.tile.layout == "aiter":
        codes, scales = AITER.from_portable(w.codes, w.scales, packed.format)
        is_padding = AITER.scales.tile(torch.ones_like(w.scales)) == 0
        packed = Packed(packed.format, AITER, packed.shape, codes, scales.masked_fill(is_padding, 255), None)
    sizes, out = (len(x), *w.shape), x.new_empty(len(x), len(w))
    request = Request(
        packed.format, packed.layout, packed.exact_dtype, *sizes, x.dtype, x.dtype, None, ActQuant("mxfp4")
    )
    routes.on_16_bit_units(settings, request, DeviceInfo.of(x.device)).run(x, None, packed, None, out)
    return out


@pytest.mark.parametrize("tile", SPECIAL_TILES, ids=str, indirect=True)
def test_special_tiles_on_awkward_shapes(fragment_gpu, tile):
    format = "mxfp4" if tile.layout == "aiter" else "nvfp4"
    for m, n in ((1, 16), (tile.block_m - 1, 48), (5 * tile.block_m + 1, 2 * tile.block_n + 16)):
        for k in (64, 320, columns_in_a_lap(tile) + 704):
            w, x = weight(n, k, format, fragment_gpu), rows(m, k, torch.bfloat16, fragment_gpu)
            rounded, values = rounded_activations(x, "mxfp4"), values_of(w)
            for settings in ways(tile, x, w):
                assert_product(rounded_product(settings, x, w), rounded, values)


@pytest.mark.parametrize("tile", SPECIAL_TILES, ids=str, indirect=True)
def test_special_tiles_on_a_full_card(fragment_gpu, tile):
    w = weight(70 * tile.block_n, 8192, "mxfp4", fragment_gpu)
    x = rows(3 * tile.block_m - 3, 8192, torch.bfloat16, fragment_gpu)
    rounded, values = rounded_activations(x, "mxfp4"), values_of(w)
    for settings in ways(tile, x, w):
        first = rounded_product(settings, x, w)
        assert_product(first, rounded, values)
        assert torch.equal(rounded_product(settings, x, w), first)


def test_stream_k_never_waits_for_a_block_that_is_not_resident(fragment_gpu):
    """More blocks than the card holds stand for a process that is allowed only part of it."""
    if not (card := DeviceInfo.of(fragment_gpu)).is_hopper:
        pytest.skip("needs Hopper")
    tile = next(tile for tile in pipeline.PLAIN_TILES if tile.resident == 1)
    w, x = weight(1024, 8192, "nvfp4", fragment_gpu), rows(100, 8192, torch.bfloat16, fragment_gpu)
    for blocks in (card.num_sms, card.num_sms + 1):
        settings = PipelineSettings(tile, blocks, card.shared_memory_per_cta(1), tile.blocks(100, 1024))
        launcher = settings.launcher(Problem(w._packed.format, x.dtype, 100, *w.shape), card)
        launcher(x, None, w._packed, None, y := x.new_empty(100, 1024))
        assert_product(y, x, values_of(w))
        assert (launcher._unsplit is not None) == (blocks > card.num_sms)
