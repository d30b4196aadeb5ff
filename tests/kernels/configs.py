"""Every way of dealing out a tile's work, whether or not the heuristics would pick it."""

from fp4kit.core.formats import fp8_format
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.fragment.config import MAX_SPLIT_K, MmaConfig, MmaTile, WgmmaConfig
from fp4kit.kernels.problem import DeviceInfo


def format_for(tile, format):
    """What the tile reads in place of an FP4 format. For MXFP4, an FP8 weight has block scales if it may."""
    if not tile.is_w8a16:
        return "nvfp4+fp8" if tile.has_corrections else format
    return "fp8-1x128" if format == "mxfp4" and heuristics.takes_scales(tile, fp8_format(1, 128)) else "fp8"


def ways(tile, x, w):
    if isinstance(tile, MmaTile):
        return [MmaConfig(tile, splits) for splits in ((1, 3, MAX_SPLIT_K) if tile.allows_split_k else (1,))]
    tiles, steps = tile.num_tiles(len(x), len(w)), tile.steps(x.shape[1])
    claim = DeviceInfo.of(x.device).shared_memory_per_cta(tile.ctas_per_sm)
    whole = [WgmmaConfig(tile, blocks, claim) for blocks in {tiles, -(-tiles // 4)}]
    streamed = [
        WgmmaConfig(tile, blocks, claim, shared)
        for shared in {tiles, -(-tiles // 3)}
        for blocks in (2, shared + 1, 3 * shared + 1)
        if blocks <= shared * steps
    ]
    clustered = [
        WgmmaConfig(tile, tiles * size, claim, tiles, size)
        for size in heuristics.CLUSTER_SIZES
        if size <= steps and tile.fits_cluster_partials(size, claim)
    ]
    return whole + streamed + clustered
