"""The MoE kernels around the two grouped GEMMs: routing, the weighted sum and its gradient.

They mirror `reference/experts.py`. All tensors are contiguous.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, pdl
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch
from fp4kit.reference.experts import Routing

# Up to this many pairs, each finds its sorted position by comparing with all others, which saves a launch.
FEW_PAIRS = 512
SORT_BLOCK = 4096
ROW_BLOCK = 4096
COLUMN_BLOCK = 1024


@triton.jit
def _load_keys(chosen_ptr: tl.tensor, at: tl.tensor, pairs: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Loads the pairs' experts. An invalid expert sorts last."""
    chosen = tl.load(chosen_ptr + at, at < pairs, other=-1)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, experts).to(tl.int32)


@triton.jit
def _copy_row(source_ptr: tl.tensor, target_ptr: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    first = 0
    while first < width:
        columns = first + tl.arange(0, BLOCK)
        tl.store(target_ptr + columns, tl.load(source_ptr + columns, columns < width), columns < width)
        first += BLOCK


@triton.jit(do_not_specialize=["pairs", "experts", "top_k"])
def route_few_kernel(
    x_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    places_ptr: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    width: tl.tensor,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sorts and gathers in one launch. CTA i writes expert i's offset and pair i's row."""
    index, others = tl.program_id(0), tl.arange(0, PAIRS)
    pdl.pdl_wait(PDL)
    keys, key = _load_keys(chosen_ptr, others, pairs, experts), _load_keys(chosen_ptr, index, pairs, experts)
    if index < experts:
        tl.store(offsets_ptr + index, tl.sum((keys <= index).to(tl.int32)))
    place = tl.sum(((keys < key) | ((keys == key) & (others < index))).to(tl.int32))
    tl.store(places_ptr + index, tl.where(key < experts, place, -1), index < pairs)
    if key < experts:
        _copy_row(
            x_ptr + (index // top_k).to(tl.int64) * width, rows_ptr + place.to(tl.int64) * width, width, BLOCK
        )


@triton.jit(do_not_specialize=["pairs", "experts"])
def sort_kernel(
    chosen_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    places_ptr: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A counting sort with one CTA per expert, and so no atomics. One more CTA marks invalid experts."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    pdl.pdl_wait(PDL)
    earlier, first = tl.zeros([BLOCK], tl.int32), 0
    while first < pairs:
        earlier += (_load_keys(chosen_ptr, first + lanes, pairs, experts) < expert).to(tl.int32)
        first += BLOCK
    end, first = tl.sum(earlier), 0
    while first < pairs:
        is_mine = _load_keys(chosen_ptr, first + lanes, pairs, experts) == expert
        places = tl.where(expert < experts, end + tl.cumsum(is_mine.to(tl.int32), 0) - 1, -1)
        tl.store(places_ptr + first + lanes, places, is_mine & (first + lanes < pairs))
        end += tl.sum(is_mine.to(tl.int32))
        first += BLOCK
    tl.store(offsets_ptr + expert, end, expert < experts)


@triton.jit
def scatter_kernel(
    x_ptr: tl.tensor,
    places_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl.pdl_wait(PDL)
    values = tl.load(x_ptr + token * width + columns, columns < width)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places_ptr + token * TOP_K + choice).to(tl.int64)
        tl.store(rows_ptr + place * width + columns, values, (place >= 0) & (columns < width))


def route(gpu: DeviceInfo, x: Tensor, chosen: Tensor, experts: int) -> Routing:
    """Sorts the tokens by expert. The rows of pairs with an invalid expert are left unwritten."""
    (tokens, width), top_k, pairs = x.shape, chosen.shape[1], chosen.numel()
    rows, options = x.new_empty((pairs, width)), pdl_options(gpu)
    offsets, places = (x.new_empty(shape, dtype=torch.int32) for shape in (experts, chosen.shape))
    sort = dict(chosen_ptr=chosen, offsets_ptr=offsets, places_ptr=places, pairs=pairs, experts=experts)
    copy = dict(x_ptr=x, rows_ptr=rows, width=width, **options)
    if pairs <= FEW_PAIRS:
        grid = (max(pairs, experts),)
        launch(route_few_kernel, grid, **sort, **copy, top_k=top_k, PAIRS=FEW_PAIRS, BLOCK=ROW_BLOCK)
    else:
        launch(sort_kernel, (experts + 1,), **sort, BLOCK=SORT_BLOCK, num_warps=16, **options)
        launch(
            scatter_kernel, _grid(tokens, width), **copy, places_ptr=places, TOP_K=top_k, BLOCK=COLUMN_BLOCK
        )
    return Routing(rows, offsets, places)


def _grid(rows: int, width: int) -> tuple[int, int]:
    return rows, triton.cdiv(width, COLUMN_BLOCK)


@triton.jit
def weighted_sum(
    rows_ptr: tl.tensor,
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """Gathers and sums a token's rows in the order of its choices, so the result is deterministic."""
    total = tl.zeros(columns.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places_ptr + token * TOP_K + choice).to(tl.int64)
        weight = codecs.widen(tl.load(weights_ptr + token * TOP_K + choice))
        row = tl.load(rows_ptr + place * width + columns, (place >= 0) & (columns < width), other=0.0)
        total += tl.where(place >= 0, weight, 0.0) * codecs.widen(row)
    return total


@triton.jit
def combine_kernel(
    rows_ptr: tl.tensor,
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl.pdl_wait(PDL)
    total = weighted_sum(rows_ptr, places_ptr, weights_ptr, token, columns, width, TOP_K)
    tl.store(
        out_ptr + token * width + columns, codecs.narrow(total, out_ptr.dtype.element_ty), columns < width
    )


def combine(gpu: DeviceInfo, rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, top_k), width = places.shape, rows.shape[1]
    out = rows.new_empty((tokens, width), dtype=dtype)
    launch(
        combine_kernel,
        _grid(tokens, width),
        rows_ptr=rows,
        places_ptr=places,
        weights_ptr=weights,
        out_ptr=out,
        width=width,
        TOP_K=top_k,
        BLOCK=COLUMN_BLOCK,
        **pdl_options(gpu),
    )
    return out


@triton.jit(do_not_specialize=["top_k"])
def combine_gradient_kernel(
    dy_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    drows_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    top_k: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One CTA for each pair writes its row's gradient, and sums its weight's."""
    pair = tl.program_id(0).to(tl.int64)
    place, weight = tl.load(places_ptr + pair).to(tl.int64), codecs.widen(tl.load(weights_ptr + pair))
    products, first = tl.zeros([BLOCK], tl.float32), 0
    while first < width:
        columns = first + tl.arange(0, BLOCK)
        mask = (place >= 0) & (columns < width)
        dy = codecs.widen(tl.load(dy_ptr + pair // top_k * width + columns, mask, other=0.0))
        products += dy * codecs.widen(tl.load(rows_ptr + place * width + columns, mask, other=0.0))
        tl.store(
            drows_ptr + place * width + columns, codecs.narrow(weight * dy, drows_ptr.dtype.element_ty), mask
        )
        first += BLOCK
    tl.store(dweights_ptr + pair, codecs.narrow(tl.sum(products), dweights_ptr.dtype.element_ty))


def combine_gradient(
    gpu: DeviceInfo, dy: Tensor, rows: Tensor, places: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    drows, dweights = rows.new_zeros(rows.shape), weights.new_empty(weights.shape)
    launch(
        combine_gradient_kernel,
        (places.numel(),),
        dy_ptr=dy,
        rows_ptr=rows,
        places_ptr=places,
        weights_ptr=weights,
        drows_ptr=drows,
        dweights_ptr=dweights,
        top_k=places.shape[1],
        width=rows.shape[1],
        BLOCK=COLUMN_BLOCK,
    )
    return drows, dweights
