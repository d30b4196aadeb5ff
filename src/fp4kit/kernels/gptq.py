"""`reference/gptq.py` in one launch. In torch every column takes a dozen launches, which is host-bound."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.core.formats import Format
from fp4kit.kernels import codecs
from fp4kit.kernels.variants import launch

# A CTA's rows times candidates times columns.
TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["ideal_strides", "factor_strides", "n"])
def best_block_kernel(
    ideal_ptr: tl.tensor,
    ideal_strides: tl.tuple,
    factor_ptr: tl.tensor,
    factor_strides: tl.tuple,
    candidates_ptr: tl.tensor,
    elements_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    n: tl.tensor,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = FORMAT.block_size
    # Lanes past the last row or candidate repeat it.
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), n - 1)[
        :, None, None
    ]
    turns, columns = tl.arange(0, BLOCK_COUNT)[None, :, None], tl.arange(0, SIZE)[None, None, :]
    candidates = tl.load(candidates_ptr + tl.minimum(turns, COUNT - 1) * n + rows).to(tl.int32)
    scales = codecs.decode_scale(candidates, FORMAT)
    values = tl.div_rn(tl.load(ideal_ptr + columns * ideal_strides[0] + rows * ideal_strides[1]), scales)

    elements, losses = tl.zeros_like(values), tl.zeros_like(scales)
    for column in range(SIZE):
        weights = tl.load(factor_ptr + columns * factor_strides[0] + column * factor_strides[1])
        own = tl.load(factor_ptr + column * (factor_strides[0] + factor_strides[1]))
        wanted = tl.sum(weights * (values - elements), 2, keep_dims=True) / own
        element = codecs.nearest_e2m1(wanted)
        elements = tl.where(columns == column, element, elements)
        losses += (wanted - element) * (wanted - element) * (own * own)

    relative = tl.div_rn(scales, tl.min(scales, 1, keep_dims=True))
    is_best = turns == tl.argmin(losses * relative * relative, 1, keep_dims=True)
    tl.store(elements_ptr + columns * n + rows, tl.sum(tl.where(is_best, elements, 0.0), 1, keep_dims=True))
    tl.store(scales_ptr + rows, tl.sum(tl.where(is_best, candidates, 0), 1, keep_dims=True))


def best_block(ideal: Tensor, factor: Tensor, candidates: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    count, n = candidates.shape
    elements, scales = ideal.new_empty(ideal.shape), candidates.new_empty(n)
    block_count = triton.next_power_of_2(count)
    block_rows = TILE_ELEMENTS // (block_count * format.block_size)
    launch(
        best_block_kernel,
        (triton.cdiv(n, block_rows),),
        ideal_ptr=ideal,
        ideal_strides=ideal.stride(),
        factor_ptr=factor,
        factor_strides=factor.stride(),
        candidates_ptr=candidates.contiguous(),
        elements_ptr=elements,
        scales_ptr=scales,
        n=n,
        FORMAT=format,
        COUNT=count,
        BLOCK_ROWS=block_rows,
        BLOCK_COUNT=block_count,
        **codecs.OPTIONS,
    )
    return elements, scales
