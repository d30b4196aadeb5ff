"""Runs every launch setting, whether or not `choose` would pick it for these shapes.

A Hopper card runs the tiles of Ampere and Ada too.
"""

import pytest
import torch

from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment import settings
from fp4kit.kernels.fragment.tile import MAX_SPLITS
from tests.kernels.compiler import CARDS
from tests.oracles import BLOCK, assert_product, values_of
from tests.samples import rows, weight

TILES = dict.fromkeys(tile for name in ("sm_90", "sm_89") for tile in settings.tiles_for(CARDS[name]))


@pytest.fixture(params=TILES, ids=str)
def tile(request, fragment_gpu):
    if request.param not in settings.tiles_for(CARDS["sm_89"]) and not Card.of(fragment_gpu).is_hopper:
        pytest.skip("needs Hopper")
    return request.param


def multiply(tile, splits, x, w):
    from fp4kit.kernels.fragment.launcher import Launcher

    choice = settings.Settings(tile, splits)
    out = x.new_empty(len(x), len(w))
    Launcher(choice, w._packed.format, len(x), *w.shape, x.dtype, Card.of(x.device))(
        x, None, w._packed, None, out
    )
    return out


@pytest.mark.parametrize(("format", "dtype"), [("nvfp4", torch.bfloat16), ("mxfp4", torch.float16)], ids=str)
def test_each_tile_on_awkward_shapes(fragment_gpu, tile, format, dtype):
    """Less than a tile, and more than one group of them; K from one block to more than a lap of the ring."""
    for m, n in (
        (1, 1),
        (max(1, tile.block_m - 1), tile.block_n - 1),
        (9 * tile.block_m + 1, 2 * tile.block_n + 7),
    ):
        for k in (BLOCK[format], 192, 64 * tile.slices * (tile.stages + 2) + BLOCK[format]):
            w, x = weight(n, k, format, fragment_gpu), rows(m, k, dtype, fragment_gpu)
            for splits in (1, 3, MAX_SPLITS) if tile.may_split else (1,):
                assert_product(multiply(tile, splits, x, w), x, values_of(w))


def test_each_tile_repeats_on_a_full_card(fragment_gpu, tile, format):
    """Races show when blocks share a multiprocessor and K is long."""
    m, n, k = 4 * tile.block_m - 3, 100 * tile.block_n, 8192
    w, x = weight(n, k, format, fragment_gpu), rows(m, k, torch.bfloat16, fragment_gpu)
    for splits in (1, 2) if tile.may_split else (1,):
        first = multiply(tile, splits, x, w)
        assert_product(first, x, values_of(w))
        assert all(torch.equal(multiply(tile, splits, x, w), first) for _ in range(10))
