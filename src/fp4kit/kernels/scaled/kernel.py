"""The scaled kernel, and the sum of its parts when K is split."""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.kernels import codecs, epilogue
from fp4kit.kernels.convert import operand
from fp4kit.kernels.convert.activations import SCALE_VECTOR
from fp4kit.kernels.scaled import dots, loads
from fp4kit.kernels.tiles import tiling_of

# Blocks run through this many tiles of x before the next tile of the weight, so both stay in L2.
GROUP_M = tl.constexpr(8)
SUM_BLOCK = tl.constexpr(512)


@triton.jit
def locate(
    block: tl.tensor, blocks: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, CHIPLETS: tl.constexpr
) -> tl.tuple:
    """The block's part of K, tile of x and tile of the weight.

    Block b runs on chiplet b % CHIPLETS. Each chiplet gets one unbroken run of the work, so that blocks
    which share a tile share an L2.
    """
    chiplet, turn = block % CHIPLETS, block // CHIPLETS
    place = chiplet * (blocks // CHIPLETS) + tl.minimum(chiplet, blocks % CHIPLETS) + turn
    split, tile = place // (tiles_m * tiles_n), place % (tiles_m * tiles_n)
    group, within = tile // (GROUP_M * tiles_n), tile % (GROUP_M * tiles_n)
    height = tl.minimum(tiles_m - group * GROUP_M, GROUP_M)
    return split, group * GROUP_M + within % height, within // height


@triton.jit(do_not_specialize=["m", "global_scale_stride", "code_width", "scale_width", "steps_per_split"])
def scaled_kernel(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    x_block_scales_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_exponents_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    global_scale_stride: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    code_width: tl.tensor,
    scale_width: tl.tensor,
    steps_per_split: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    X_KIND: tl.constexpr,
    TILE: tl.constexpr,
    CONVERTS: tl.constexpr,
    CHIPLETS: tl.constexpr,
    CODE_ALIGNMENT: tl.constexpr,
) -> None:
    """The widths are the bytes in a row of codes and of scales. Each part of K has an output of its own."""
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_K: tl.constexpr = TILE.block_k
    BLOCKS: tl.constexpr = BLOCK_K // FORMAT.block_size
    # Saying so lets the loads be wide.
    code_width = code_width // CODE_ALIGNMENT * CODE_ALIGNMENT
    split, tile_m, tile_n = locate(
        tl.program_id(0), tl.num_programs(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), CHIPLETS
    )
    ms = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    ns = (tile_n * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    tops = tl.zeros([BLOCK_N], tl.int32)
    if row_exponents_ptr is not None:
        tops = tl.load(row_exponents_ptr + ns, ns < n, other=0).to(tl.int32)
    input_scales = tl.full([BLOCK_M], 1.0, tl.float32)
    if input_scale_ptr is not None:
        input_scales *= tl.load(input_scale_ptr)

    first_step = split * steps_per_split
    end_step = tl.minimum(first_step + steps_per_split, tl.cdiv(code_width, BLOCK_K // 2))
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(first_step, end_step):
        w = loads.load_bytes(codes_ptr, ns, n, step, code_width, BLOCK_K // 2, tiling_of(LAYOUT, 2))
        w_scales = loads.load_tiled_scales(
            scales_ptr, tile_n * BLOCK_N, n, step, scale_width, BLOCK_N, BLOCKS, tiling_of(LAYOUT, 32)
        )
        if X_KIND == "codes":
            x = loads.load_bytes(x_ptr, ms, m, step, code_width, BLOCK_K // 2, "row major")
            padded = tl.cdiv(scale_width, SCALE_VECTOR) * SCALE_VECTOR
            x_scales = loads.load_bytes(x_block_scales_ptr, ms, m, step, padded, BLOCKS, "row major")
            sums = dots.with_codes(w, w_scales, x, x_scales, sums, FORMAT)
        else:
            values = loads.load_values(x_ptr + ms * x_stride, ms < m, step, 2 * code_width, BLOCK_K)
            if X_KIND == "rounds":
                x, x_scales = operand.encoded(
                    codecs.widen(values), input_scales, tl.constexpr(FORMAT.name), CONVERTS
                )
                sums = dots.with_codes(w, w_scales, x, x_scales, sums, FORMAT)
            else:
                sums = dots.with_values(w, w_scales, tops, values, sums, FORMAT, CONVERTS)

    if row_exponents_ptr is not None:
        sums = dots.unshifted(sums, tops, FORMAT)
    if input_scale_ptr is not None:
        sums *= input_scales[None, :]
    own_out = out_ptr + split.to(tl.int64) * m * n
    epilogue.store(
        own_out, sums.T, ms, ns, m, n, x_scales_ptr, global_scale_ptr, global_scale_stride, bias_ptr
    )


@triton.jit(do_not_specialize=["splits"])
def sum_parts_kernel(
    parts_ptr: tl.tensor,
    splits: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    n: tl.tensor,
) -> None:
    """Adds the fp32 parts in order, so the bits repeat."""
    offsets = tl.program_id(0) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    total = tl.zeros([SUM_BLOCK], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts_ptr + split * size + offsets, offsets < size, other=0.0)
    if bias_ptr is not None:
        total += codecs.widen(tl.load(bias_ptr + offsets % n))
    tl.store(out_ptr + offsets, codecs.narrow(total, out_ptr.dtype.element_ty), offsets < size)
