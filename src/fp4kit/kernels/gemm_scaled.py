"""The GEMM on `tl.dot_scaled`, for the FP4 tensor cores of MI355X and Blackwell.

It computes the output transposed, with the weight as the left operand, because sm_100 needs 128 rows there.
The kernel has been compiled for these GPUs but never run or timed on them. The tiles are those that compile
to the native instruction without spilling.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.core import packed
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import MXFP4, NVFP4, Format
from fp4kit.core.layouts import AITER, BLOCKED, PORTABLE, Layout
from fp4kit.core.packed import ExactDtype, Packed, row_scales
from fp4kit.kernels import act_quant, codecs, epilogue, layouts
from fp4kit.kernels.act_quant import SCALE_VECTOR, encode_activations
from fp4kit.kernels.layouts import tiling_of
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, ceil_div
from fp4kit.kernels.quantize import repack
from fp4kit.kernels.variants import launch

# --- Configs


MAX_SPLIT_K = 16
# Each split of K has at least this many steps, so that its loads overlap and it repays the second launch.
MIN_STEPS_PER_SPLIT = 2


@dataclass(frozen=True)
class ScaledTile:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int

    def reads(self, layout: Layout) -> bool:
        """Whether a step covers whole tiles of the layout's scales. aiter's are 256 columns wide."""
        return layout is not AITER or self.block_k % 256 == 0

    def num_tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)


@dataclass(frozen=True)
class ArchSpec:
    """What one architecture's FP4 tensor cores take, and the tiles compiled for them."""

    layout: Layout
    formats: tuple[Format, ...]
    # Whose FP4 `cvt` instructions to use. None converts in software.
    fp4_cvt: str | None
    # Tiles by the kind of x, narrowest first: 16-bit x that the kernel quantises ("fused_quant"), FP4
    # "codes", or 16-bit "values" that stay 16-bit.
    tiles: Mapping[str, tuple[ScaledTile, ...]]
    # CTAs go round-robin to this many dies, each with its own L2.
    chiplets: int = 1
    options: Mapping[str, int] = field(default_factory=dict)


ARCH_SPECS = {
    "gfx950": ArchSpec(
        AITER,
        (MXFP4,),
        "cdna4",
        {
            "fused_quant": (ScaledTile(16, 64, 256, 4, 2), ScaledTile(32, 64, 256, 4, 2)),
            "codes": (
                ScaledTile(16, 64, 256, 4, 2),
                ScaledTile(64, 64, 256, 4, 2),
                ScaledTile(128, 128, 256, 8, 2),
            ),
            "values": (ScaledTile(16, 64, 256, 4, 2), ScaledTile(64, 64, 256, 4, 2)),
        },
        chiplets=8,
        # Triton would pick the 32x32x64 instruction for the larger tiles.
        options={"matrix_instr_nonkdim": 16},
    ),
    # Tensor memory has 128 lanes. The weight's rows fill them, however small M is.
    "sm_100": ArchSpec(
        BLOCKED,
        (MXFP4, NVFP4),
        "blackwell",
        {
            "fused_quant": (ScaledTile(16, 128, 256, 4, 3),),
            "codes": (ScaledTile(16, 128, 256, 4, 4), ScaledTile(128, 128, 256, 4, 4)),
            "values": (ScaledTile(16, 128, 128, 8, 3), ScaledTile(128, 128, 128, 8, 3)),
        },
    ),
    "sm_120": ArchSpec(
        BLOCKED,
        (MXFP4, NVFP4),
        "blackwell",
        {
            "fused_quant": (ScaledTile(16, 128, 256, 4, 3),),
            "codes": (
                ScaledTile(16, 128, 256, 4, 4),
                ScaledTile(64, 128, 256, 8, 3),
                ScaledTile(128, 128, 128, 8, 4),
            ),
            "values": (ScaledTile(16, 128, 128, 8, 3), ScaledTile(64, 128, 128, 8, 3)),
        },
        # Without this, ptxas spills to fit a second CTA.
        options={"maxnreg": 255},
    ),
}


@dataclass(frozen=True)
class ScaledConfig:
    x_kind: str
    tile: ScaledTile
    split_k: int = 1

    def __str__(self) -> str:
        kind = {"fused_quant": "fused-quant FP4", "codes": "FP4", "values": "16-bit"}[self.x_kind]
        split = f", split-K {self.split_k}" if self.split_k > 1 else ""
        return f"{kind} dot {self.tile.block_m}x{self.tile.block_n}x{self.tile.block_k}{split}"


def _is_native(problem: GemmProblem) -> bool:
    """Whether the GEMM is W4A4 on the FP4 tensor cores, which take any E8M0 byte but no negative E4M3."""
    has_odd_scales = problem.format is NVFP4 and ExactDtype.FP32 in (
        problem.exact_dtype,
        problem.x_exact_dtype,
    )
    return problem.act_quant.format == problem.format.name and not has_odd_scales


def unsupported_reason(problem: GemmProblem, gpu: DeviceInfo) -> str | None:
    """Returns why this kernel cannot run the problem, or None if it can."""
    if problem.format not in ARCH_SPECS[gpu.architecture].formats:
        return f"{gpu.architecture}'s FP4 tensor cores do not take {problem.format}"
    return (
        None
        if _is_native(problem)
        else packed.inexact_reason(problem.format, problem.exact_dtype, problem.operand_dtype)
    )


def _x_kind(problem: GemmProblem, spec: ArchSpec) -> str:
    if not _is_native(problem):
        return "values"
    # Every CTA that shares x quantises it again, so fuse only for small M, and only if a tile needs no row
    # amax.
    act_quant = problem.act_quant
    is_local = act_quant.rotation is None and act_quant.has_row_scales == act_quant.has_input_scale
    is_16_bit = problem.dtype != torch.float32 and not problem.x_is_packed
    return (
        "fused_quant"
        if is_local and is_16_bit and problem.m <= spec.tiles["fused_quant"][-1].block_m
        else "codes"
    )


def choose_config(problem: GemmProblem, gpu: DeviceInfo) -> ScaledConfig:
    """Widens the tile while x fills most of it and CTAs are plenty, then splits K to fill the GPU."""
    spec, m, n = ARCH_SPECS[gpu.architecture], problem.m, problem.n
    x_kind = _x_kind(problem, spec)
    tile, *wider = (each for each in spec.tiles[x_kind] if each.reads(problem.layout))
    for candidate in wider:
        if m > max(tile.block_m, candidate.block_m // 2) and tile.num_tiles(m, n) > gpu.num_sms // 2:
            tile = candidate
    steps = ceil_div(problem.k, tile.block_k)
    splits = max(1, min(gpu.num_sms // tile.num_tiles(m, n), steps // MIN_STEPS_PER_SPLIT, MAX_SPLIT_K))
    # Equal splits may cover K with fewer of them.
    return ScaledConfig(x_kind, tile, ceil_div(steps, ceil_div(steps, splits)))


# --- Loads


@triton.jit
def _load_bytes(
    base: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    BYTES: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Loads one step [rows, BYTES] of a byte matrix, with zeros past the edges."""
    columns = step * BYTES + tl.arange(0, BYTES)[None, :]
    offsets = layouts.byte_offsets(0, rows[:, None], columns, row_count, width, TILING)
    return tl.load(base + offsets, (rows < row_count)[:, None] & (columns < width), other=0)


@triton.jit
def _load_values(
    row_ptrs: tl.tensor, row_mask: tl.tensor, step: tl.tensor, k: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(row_ptrs[:, None] + columns, row_mask[:, None] & (columns < k), other=0.0)


@triton.jit
def _load_tiled_scales(
    base: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Loads one step of scales [ROWS, BLOCKS]. They are stored in MMA order, so the permute is free."""
    HEIGHT: tl.constexpr = 32 if TILING == "aiter scales" else 128
    WIDTH: tl.constexpr = 8 if TILING == "aiter scales" else 4
    bands = first_row // HEIGHT + tl.arange(0, ROWS // HEIGHT)[:, None]
    places = step * (BLOCKS * HEIGHT) + tl.arange(0, BLOCKS * HEIGHT)[None, :]
    band_bytes = tl.cdiv(width, WIDTH) * (WIDTH * HEIGHT)
    mask = (bands * HEIGHT < row_count) & (places < band_bytes)
    stored = tl.load(base + bands.to(tl.int64) * band_bytes + places, mask, other=0)
    if TILING == "aiter scales":
        digits = stored.reshape(ROWS // 32, BLOCKS // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
        # aiter leaves its padding uninitialised, and a NaN scale would survive the zero codes.
        within_k = step * BLOCKS + tl.arange(0, BLOCKS)[None, :] < width
        return tl.where(within_k, digits.reshape(ROWS, BLOCKS), 0).to(tl.uint8)
    else:
        return stored.reshape(ROWS // 128, BLOCKS // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(ROWS, BLOCKS)


# --- MMA


# With 16-bit x, a row's scales are shifted so that the largest is 4. fp16 then holds every weight, and the
# smallest byte stays above 0.
MAX_SCALE_BYTE = tl.constexpr(129)


@triton.jit
def dot_fp4(
    w: tl.tensor,
    w_scales: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    acc: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Accumulates one W4A4 step into acc [n, m]."""
    if FORMAT.scale_type == "e4m3":
        w_scales = w_scales.to(tl.float8e4nv, bitcast=True)
        x_scales = x_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(w, w_scales, "e2m1", x.T, x_scales, "e2m1", acc)


@triton.jit
def _dequantize_nvfp4(w: tl.tensor, scales: tl.tensor, FP4_CVT: tl.constexpr) -> tl.tensor:
    """Dequantises to fp16, which holds every code times every scale exactly."""
    if FP4_CVT == "blackwell":
        TEXT: tl.constexpr = """{ .reg .b8 pair; .reg .b32 both; cvt.u8.u16 pair, $2;
            cvt.rn.f16x2.e2m1x2 both, pair; mov.b32 {$0, $1}, both; }"""
        even, odd = tl.inline_asm_elementwise(
            TEXT, "=h,=h,h", [w.to(tl.int16)], (tl.float16, tl.float16), True, 1
        )
        elements = tl.join(even, odd)
    else:
        pairs = w.to(tl.int32)
        elements = codecs.decode_e2m1(tl.join(pairs & 0xF, pairs >> 4)).to(tl.float16)
    factors = scales.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return (elements.reshape(w.shape[0], scales.shape[1], 16) * factors[:, :, None]).reshape(
        w.shape[0], 2 * w.shape[1]
    )


@triton.jit
def dot_16bit(
    w: tl.tensor,
    w_scales: tl.tensor,
    row_max_exp: tl.tensor,
    x: tl.tensor,
    acc: tl.tensor,
    FORMAT: tl.constexpr,
    FP4_CVT: tl.constexpr,
) -> tl.tensor:
    """Accumulates one W4A16 step into acc [n, m]."""
    if FORMAT.scale_type == "e4m3":
        return tl.dot(_dequantize_nvfp4(w, w_scales, FP4_CVT).to(tl.float32).to(x.dtype), x.T, acc)
    else:
        # A block of zeros may have any scale byte, so clamp it.
        shifted = tl.maximum(
            tl.minimum(w_scales.to(tl.int32) - row_max_exp[:, None], 0) + MAX_SCALE_BYTE, 1
        ).to(tl.uint8)
        X_FORMAT: tl.constexpr = "bf16" if x.dtype == tl.bfloat16 else "fp16"
        return tl.dot_scaled(w, shifted, "e2m1", x.T, None, X_FORMAT, acc, fast_math=True)


@triton.jit
def _undo_shift(acc: tl.tensor, row_max_exp: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return acc * 2.0 ** (127 - MAX_SCALE_BYTE) * codecs.decode_scale(row_max_exp, FORMAT)[:, None]


# --- Kernels


# CTAs cover this many tiles of x before the next tile of the weight, so both stay in L2.
GROUP_M = tl.constexpr(8)
REDUCE_BLOCK = tl.constexpr(512)


@triton.jit
def locate_cta(
    block: tl.tensor, blocks: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, CHIPLETS: tl.constexpr
) -> tl.tuple:
    """Returns a CTA's split of K, its tile of x and its tile of the weight.

    CTA b runs on chiplet b % CHIPLETS. Each chiplet gets a contiguous range of the work, so that CTAs which
    share an operand share an L2.
    """
    chiplet, turn = block % CHIPLETS, block // CHIPLETS
    place = chiplet * (blocks // CHIPLETS) + tl.minimum(chiplet, blocks % CHIPLETS) + turn
    split, tile = place // (tiles_m * tiles_n), place % (tiles_m * tiles_n)
    group, within = tile // (GROUP_M * tiles_n), tile % (GROUP_M * tiles_n)
    height = tl.minimum(tiles_m - group * GROUP_M, GROUP_M)
    return split, group * GROUP_M + within % height, within // height


@triton.jit(do_not_specialize=["m", "global_scale_stride", "code_width", "scale_width", "steps_per_split"])
def scaled_gemm_kernel(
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
    FP4_CVT: tl.constexpr,
    CHIPLETS: tl.constexpr,
    CODE_ALIGNMENT: tl.constexpr,
) -> None:
    """Computes one tile over one split of K. The widths are the bytes in a row of codes and of scales."""
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    BLOCK_K: tl.constexpr = TILE.block_k
    BLOCKS: tl.constexpr = BLOCK_K // FORMAT.block_size
    # Telling the compiler the alignment lets it vectorise the loads.
    code_width = code_width // CODE_ALIGNMENT * CODE_ALIGNMENT
    split, tile_m, tile_n = locate_cta(
        tl.program_id(0), tl.num_programs(0), tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N), CHIPLETS
    )
    ms = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    ns = (tile_n * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    row_max_exp = tl.zeros([BLOCK_N], tl.int32)
    if row_exponents_ptr is not None:
        row_max_exp = tl.load(row_exponents_ptr + ns, ns < n, other=0).to(tl.int32)
    input_scales = tl.full([BLOCK_M], 1.0, tl.float32)
    if input_scale_ptr is not None:
        input_scales *= tl.load(input_scale_ptr)

    first_step = split * steps_per_split
    end_step = tl.minimum(first_step + steps_per_split, tl.cdiv(code_width, BLOCK_K // 2))
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(first_step, end_step):
        w = _load_bytes(codes_ptr, ns, n, step, code_width, BLOCK_K // 2, tiling_of(LAYOUT, 2))
        w_scales = _load_tiled_scales(
            scales_ptr, tile_n * BLOCK_N, n, step, scale_width, BLOCK_N, BLOCKS, tiling_of(LAYOUT, 32)
        )
        if X_KIND == "codes":
            x = _load_bytes(x_ptr, ms, m, step, code_width, BLOCK_K // 2, "row major")
            padded = tl.cdiv(scale_width, SCALE_VECTOR) * SCALE_VECTOR
            x_scales = _load_bytes(x_block_scales_ptr, ms, m, step, padded, BLOCKS, "row major")
            acc = dot_fp4(w, w_scales, x, x_scales, acc, FORMAT)
        else:
            values = _load_values(x_ptr + ms * x_stride, ms < m, step, 2 * code_width, BLOCK_K)
            if X_KIND == "fused_quant":
                x, x_scales = act_quant.quantize_to_codes(
                    codecs.widen(values), input_scales, tl.constexpr(FORMAT.name), FP4_CVT
                )
                acc = dot_fp4(w, w_scales, x, x_scales, acc, FORMAT)
            else:
                acc = dot_16bit(w, w_scales, row_max_exp, values, acc, FORMAT, FP4_CVT)

    if row_exponents_ptr is not None:
        acc = _undo_shift(acc, row_max_exp, FORMAT)
    if input_scale_ptr is not None:
        acc *= input_scales[None, :]
    own_out = out_ptr + split.to(tl.int64) * m * n
    epilogue.store(
        own_out, acc.T, ms, ns, m, n, x_scales_ptr, global_scale_ptr, global_scale_stride, bias_ptr
    )


@triton.jit(do_not_specialize=["splits"])
def split_k_reduce_kernel(
    partials_ptr: tl.tensor,
    splits: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    n: tl.tensor,
) -> None:
    """Adds the fp32 partials in a fixed order, so the result is deterministic."""
    offsets = tl.program_id(0) * REDUCE_BLOCK + tl.arange(0, REDUCE_BLOCK)
    total = tl.zeros([REDUCE_BLOCK], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(partials_ptr + split * size + offsets, offsets < size, other=0.0)
    if bias_ptr is not None:
        total += codecs.widen(tl.load(bias_ptr + offsets % n))
    tl.store(out_ptr + offsets, codecs.narrow(total, out_ptr.dtype.element_ty), offsets < size)


# --- Launcher


def gemm(
    config: ScaledConfig,
    spec: ArchSpec,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    x_block_scales: Tensor | None = None,
) -> None:
    """Launches the GEMM, and the reduction if K is split.

    `x_scales` has one scale per row, unless the kernel quantises x. It is then the static input scale.
    """
    (m, n), k, tile, splits = out.shape, w.shape[1], config.tile, config.split_k
    x, is_fused = x if x.stride(1) == 1 else x.contiguous(), config.x_kind == "fused_quant"
    partials = out.new_empty((splits, m, n), dtype=torch.float32) if splits > 1 else None
    launch(
        scaled_gemm_kernel,
        (tile.num_tiles(m, n) * splits,),
        x_ptr=x,
        x_stride=x.stride(0),
        x_block_scales_ptr=x_block_scales,
        x_scales_ptr=None if is_fused else x_scales,
        input_scale_ptr=x_scales if is_fused else None,
        codes_ptr=w.codes,
        scales_ptr=w.scales,
        row_exponents_ptr=w.row_exponents if config.x_kind == "values" else None,
        global_scale_ptr=w.global_scale,
        global_scale_stride=int(w.global_scale is not None and w.global_scale.numel() > 1),
        bias_ptr=bias if partials is None else None,
        out_ptr=out if partials is None else partials,
        m=m,
        n=n,
        code_width=k // 2,
        scale_width=k // w.format.block_size,
        steps_per_split=triton.cdiv(triton.cdiv(k, tile.block_k), splits),
        FORMAT=w.format,
        LAYOUT=w.layout.name,
        X_KIND=config.x_kind,
        TILE=tile,
        FP4_CVT=spec.fp4_cvt,
        CHIPLETS=spec.chiplets,
        CODE_ALIGNMENT=8 if k % 32 else 16,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **spec.options,
        **codecs.OPTIONS,
    )
    if partials is not None:
        launch(
            split_k_reduce_kernel,
            (triton.cdiv(m * n, REDUCE_BLOCK.value),),
            partials_ptr=partials,
            splits=splits,
            bias_ptr=bias,
            out_ptr=out,
            size=m * n,
            n=n,
            **codecs.OPTIONS,
        )


def _quantize_to_codes(
    x: Tensor | Packed, act_quant: ActQuant, input_scale: Tensor | None, spec: ArchSpec
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns x's codes, block scales and row scales, row-major since M may be below a tile of scales."""
    if isinstance(x, Tensor):
        return encode_activations(x, act_quant, input_scale, spec.fp4_cvt)
    portable = Packed.empty(x.format, PORTABLE, x.shape, None, x.device)
    repack(x, portable)
    scales = row_scales(x.global_scale, x.shape)
    codes, block_scales = (part.view(-1, part.shape[-1]) for part in (portable.codes, portable.scales))
    if padding := -block_scales.shape[1] % SCALE_VECTOR.value:
        block_scales = F.pad(block_scales, (0, padding))
    return codes, block_scales, None if scales is None else scales.flatten().contiguous()


def quantize_then_gemm(
    config: ScaledConfig,
    spec: ArchSpec,
    quant: ActQuant,
    x: Tensor | Packed,
    input_scale: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Launches a W4A4 GEMM, after a launch that writes x as FP4 codes."""
    codes, block_scales, x_scales = _quantize_to_codes(x, quant, input_scale, spec)
    gemm(config, spec, codes, x_scales, w, bias, out, block_scales)
