"""Runs every grouped tile, whether or not `choose` would pick it. Hopper runs those of Ampere and Ada too."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4kit.core.checks import MAX_EXPERTS
from fp4kit.core.formats import NVFP4
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.fragment.config import GroupedWgmmaTile
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, max_m_tiles
from tests.kernels.compiler import GPUS
from tests.kernels.configs import format_for
from tests.oracles import BLOCK, assert_grouped, values_of
from tests.samples import offsets_for, rows, stack

TILES = list(
    dict.fromkeys(tile for name in ("sm_90", "sm_80") for tile in heuristics.grouped_tiles_for(GPUS[name]))
)


@pytest.fixture(params=[*TILES, *heuristics.GROUPED_W8A16_TILES], ids=str)
def tile(request, fragment_gpu):
    if isinstance(request.param, GroupedWgmmaTile) and not DeviceInfo.of(fragment_gpu).has_wgmma:
        pytest.skip("needs Hopper")
    return request.param


def multiply(tile, x, w, offsets, bias=None):
    from fp4kit.kernels.fragment.gemm_grouped import grouped_launcher

    (experts, n, k), out = w.shape, x.new_empty(len(x), w.shape[1])
    problem = GemmProblem(w._packed.format, x.dtype, len(x), n, k, experts)
    grouped_launcher(tile, problem, DeviceInfo.of(x.device))(x, None, w._packed, bias, out, offsets)
    return out


@pytest.mark.parametrize(("format", "dtype"), [("nvfp4", torch.bfloat16), ("mxfp4", torch.float16)], ids=str)
def test_each_tile_on_awkward_groups(fragment_gpu, tile, format, dtype):
    """Every height to beyond a tile, several windows of experts, and a tail."""
    format = format_for(tile, format)
    heights = [*range(0, tile.block_m + 18, 7), 0, 0, 5 * tile.block_m + 1]
    for counts, tail in (([1], 0), (heights, 3), ([0] * 127 + [2, 1] + [0] * 170 + [9], 0), ([0, 0], 700)):
        for n, k in ((1, BLOCK[format]), (2 * tile.block_n + 7, 4672 + BLOCK[format])):
            w, offsets = stack(len(counts), n, k, format, fragment_gpu), offsets_for(counts, fragment_gpu)
            x = rows(sum(counts) + tail, k, dtype, fragment_gpu)
            bias = torch.randn(len(counts), n, dtype=dtype, device=fragment_gpu)
            assert_grouped(multiply(tile, x, w, offsets, bias), x, values_of(w), offsets, bias)


def test_each_tile_repeats_on_a_full_gpu(fragment_gpu, tile, format):
    counts, format = torch.randint(3 * tile.block_m, (24,)).tolist(), format_for(tile, format)
    w, offsets = stack(24, 20 * tile.block_n, 1024, format, fragment_gpu), offsets_for(counts, fragment_gpu)
    x = rows(sum(counts), 1024, torch.bfloat16, fragment_gpu)
    first = multiply(tile, x, w, offsets)
    assert_grouped(first, x, values_of(w), offsets)
    for _ in range(3):
        multiply(tile, torch.full_like(x, torch.nan), w, offsets // 2)
        assert torch.equal(multiply(tile, x, w, offsets), first)


@pytest.mark.parametrize("architecture", ["sm_90", "sm_86"])
def test_the_choice_widens_with_the_load_and_fits_the_gpu(architecture):
    info = GPUS[architecture]
    for experts, n, k in ((1, 64, 64), (8, 28672, 4096), (128, 2048, 768), (MAX_EXPERTS, 512, 2048)):
        problems = [GemmProblem(NVFP4, torch.bfloat16, 1 << power, n, k, experts) for power in range(24)]
        tiles = [heuristics.choose_grouped_tile(problem, info) for problem in problems]
        assert tiles[0] == heuristics.GROUPED_DECODE_TILE
        assert tiles[-1] == heuristics.grouped_tiles_for(info)[-1]
        assert tiles == sorted(tiles, key=heuristics.grouped_tiles_for(info).index)
        for tile, problem in zip(tiles, problems, strict=True):
            assert not isinstance(tile, GroupedWgmmaTile) or tile.stages_for(problem, info) >= 3


@given(
    counts=st.lists(st.integers(0, 3) | st.integers(0, 600), min_size=1, max_size=40),
    block_m=st.sampled_from([8, 160]),
)
def test_the_grid_has_room_for_any_loads(counts, block_m):
    assert sum(-(-count // block_m) for count in counts) <= max_m_tiles(sum(counts), len(counts), block_m)
