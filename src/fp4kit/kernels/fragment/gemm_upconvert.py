"""Large W4A4 GEMMs in MXFP4, on the FP8 tensor cores of Hopper and Ada.

    1. `act_quant_kernel` writes x as E5M2, with a scale for each row.
    2. `upconvert_kernel` writes the weight as E4M3, with a scale for each row.
    3. `torch._scaled_mm` multiplies them, with fast accumulation off.
    4. `fix_up_kernel` recomputes any rows of x whose scales span more than E5M2 holds.

W4A4 promises that sums are promoted to fp32 every 128 columns. Doing so while also dequantising FP4 takes
longer than the wgmma that should hide it, so the weight is upconverted in a separate pass.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core.formats import MXFP4
from fp4kit.core.packed import FP8_MAX_EXPONENT, Packed, as_matrices
from fp4kit.kernels import act_quant, layouts, pdl
from fp4kit.kernels.fragment import dequant, ptx
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.launch import WORDS, ActQuantLauncher, aligned
from fp4kit.kernels.problem import FP8, DeviceInfo, GemmProblem, ceil_div
from fp4kit.kernels.runtime import I32, I32_X16, I64_X16, KernelSpec, Launch, address_of, pointer
from fp4kit.kernels.variants import record

FORMAT = gl.constexpr(MXFP4)

# --- Upconverting MXFP4 to E4M3

# A CTA takes two strips by eight chunks, and each of its eight warps takes one chunk of both strips.
STRIPS = gl.constexpr(2)
CHUNKS = gl.constexpr(8)
# A row's largest scale becomes 2^6. `dequant` leaves it at 2.
MAX_EXPONENT = gl.constexpr(FP8_MAX_EXPONENT)
# [chunks, strips, 8 r, 4 c, 1] as the tile is loaded, and [rows, columns] as it is stored.
LOAD_LAYOUT = gl.constexpr(
    gl.BlockedLayout([1] * 5, [1, 1, 8, 4, 1], [CHUNKS.value, 1, 1, 1, 1], [4, 3, 2, 1, 0])
)
STORE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [1, 32], [CHUNKS.value, 1], [1, 0]))


@gluon.jit
def _load_row_max_exp(row_exponents: gl.tensor, rows: gl.tensor, n: gl.tensor) -> gl.tensor:
    """Loads each row's largest scale byte, raised if necessary so that the row's scale is normal."""
    return gl.maximum(gl.load(row_exponents + gl.minimum(rows, n - 1)).to(gl.int32), MAX_EXPONENT + 1)


@gluon.jit
def upconvert_kernel(
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    row_exponents_ptr: gl.tensor,
    out_ptr: gl.tensor,
    row_scales_ptr: gl.tensor,
    n: gl.tensor,
    out_rows: gl.tensor,
    k: gl.tensor,
    PDL: gl.constexpr,
) -> None:
    """Writes fragment-layout MXFP4 as row-major E4M3, which is exact for a weight of `ExactDtype.FP8`.

    Each matrix has n rows, and `out_rows` in the output: as many, or padded with zeros to a whole strip.
    """
    k_chunks = gl.cdiv(k, 64)
    tiles_k, tiles_n = gl.cdiv(k_chunks, CHUNKS), gl.cdiv(n, 16 * STRIPS)
    band, first_chunk = gl.program_id(0) // tiles_k, gl.program_id(0) % tiles_k * CHUNKS
    matrix, first_strip = (band // tiles_n).to(gl.int64), band % tiles_n * STRIPS
    row_exponents_ptr += matrix * n
    if PDL:
        ptx.griddepcontrol_launch_dependents()
        ptx.griddepcontrol_wait()

    # Strips and chunks past the end repeat the last one, and are never stored.
    strips = gl.minimum(first_strip + indices(STRIPS, 1, LOAD_LAYOUT), (n - 1) // 16)
    chunks = gl.minimum(first_chunk + indices(CHUNKS, 0, LOAD_LAYOUT), k_chunks - 1)
    chunks += (matrix * gl.cdiv(n, 16) + strips) * k_chunks
    r, c = indices(8, 2, LOAD_LAYOUT), indices(4, 3, LOAD_LAYOUT)
    words = ptx.ld_global_v4(codes_ptr.to(gl.int64) + ((chunks * 8 + r) * 4 + c) * 16)
    upper = strips * 16 + r
    row_max_exp = _load_row_max_exp(row_exponents_ptr, upper, n)
    row_max_exp |= _load_row_max_exp(row_exponents_ptr, upper + 8, n) << 16
    factors = dequant.chunk_factors(gl.load(scales_ptr + chunks * 8 + r), row_max_exp, c, FORMAT, gl.float16)

    fragments: gl.tuple = ()
    for index in gl.static_range(4):
        weights = dequant.fragment(words[index], factors[index], gl.float16, "fragment")
        fragments += ((weights * 2.0 ** (MAX_EXPONENT - 1)).to(gl.float8e4nv),)
    # chunk, row, column, fragment  ->  row | chunk, fragment, column
    tile = gl.join(gl.join(fragments[0], fragments[2]), gl.join(fragments[1], fragments[3]))
    tile = gl.convert_layout(tile.permute(1, 0, 3, 4, 2).reshape(STRIPS * 16, CHUNKS * 64), STORE_LAYOUT)

    rows = first_strip * 16 + indices(STRIPS * 16, 0, STORE_LAYOUT)
    columns = first_chunk * 64 + indices(CHUNKS * 64, 1, STORE_LAYOUT)
    gl.store(out_ptr + (matrix * out_rows + rows) * k + columns, tile, (rows < out_rows) & (columns < k))
    if first_chunk == 0:
        own = first_strip * 16 + gl.arange(0, STRIPS * 16, gl.BlockedLayout([1], [32], [CHUNKS], [0]))
        bits = (_load_row_max_exp(row_exponents_ptr, own, n) - MAX_EXPONENT) << 23
        gl.store(row_scales_ptr + matrix * out_rows + own, bits.to(gl.float32, bitcast=True), own < out_rows)


# --- Recomputing the rows that overflowed

# Each CTA takes BLOCK_N rows of the weight, and scans all the flags, SCAN at a time.
BLOCK_M = tl.constexpr(16)
BLOCK_N = tl.constexpr(64)
BLOCK_K = tl.constexpr(128)
SCAN = tl.constexpr(4096)


@triton.jit
def _next_overflow_row(overflow_rows_ptr: tl.tensor, start: tl.tensor, m: tl.tensor) -> tl.tensor:
    """Returns the first flagged row from `start`, a multiple of 16, or m if there is none."""
    found = m
    while start < found:
        rows = tl.multiple_of(start, 16) + tl.arange(0, SCAN)
        # The flags are padded to whole vectors.
        is_flagged = tl.load(overflow_rows_ptr + rows, rows < tl.cdiv(m, 16) * 16, other=0) != 0
        found, start = tl.minimum(found, tl.min(tl.where(is_flagged, rows, m))), start + SCAN
    return found


@triton.jit
def fix_up_kernel(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    overflow_rows_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROTATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Recomputes the flagged rows in bf16. Only the device knows of any, so it is always launched."""
    first_n = tl.program_id(0) * BLOCK_N
    ns = first_n + tl.arange(0, BLOCK_N)
    pdl.pdl_wait(PDL)
    flagged = _next_overflow_row(overflow_rows_ptr, tl.full([], 0, tl.int32), m)
    while flagged < m:
        first_m = flagged // BLOCK_M * BLOCK_M
        rows = (first_m + tl.arange(0, BLOCK_M)).to(tl.int64)
        mask = tl.load(overflow_rows_ptr + rows, rows < m, other=0) != 0
        acc, step = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), 0
        while step < tl.cdiv(k, BLOCK_K):
            x = act_quant.load_rotated(
                x_ptr + rows * x_stride, None, mask, step * BLOCK_K, k, BLOCK_K, ROTATION
            )
            x = act_quant.quantize_to_values(x, tl.full([BLOCK_M], 1.0, tl.float32), "mxfp4")
            at = (tl.full([], 0, tl.int64), first_n, step * BLOCK_K)
            w = layouts.load_values(codes_ptr, scales_ptr, at, n, k, FORMAT, "fragment", BLOCK_N, BLOCK_K)
            acc, step = tl.dot(x.to(tl.bfloat16), w.to(tl.bfloat16).T, acc), step + 1
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + ns, ns < n, other=0.0).to(tl.float32)[None, :]
        layouts.store_rows(out_ptr, acc.to(out_ptr.dtype.element_ty), rows, mask, first_n, n)
        flagged = _next_overflow_row(overflow_rows_ptr, first_m + BLOCK_M, m)


# --- Launcher

# The most of a weight that is ever held as FP8. A larger weight is multiplied in bands of rows.
BAND_BYTES = 1 << 28


def upconvert_spec(gpu: DeviceInfo) -> KernelSpec:
    params = {
        "codes_ptr": WORDS,
        "scales_ptr": WORDS,
        "row_exponents_ptr": pointer(torch.uint8),
        "out_ptr": pointer(torch.float8_e4m3fn, aligned=True),
        "row_scales_ptr": pointer(torch.float32),
        "n": I32,
        "out_rows": I32,
        "k": I32_X16,
        "PDL": gpu.has_pdl,
    }
    return KernelSpec(upconvert_kernel, params, gpu.capability, CHUNKS.value, gpu.has_pdl)


def fix_up_spec(problem: GemmProblem, gpu: DeviceInfo) -> KernelSpec:
    params = {
        "x_ptr": pointer(problem.dtype, aligned=True),
        "x_stride": I64_X16,
        "overflow_rows_ptr": pointer(torch.uint8, aligned=True),
        "codes_ptr": WORDS,
        "scales_ptr": WORDS,
        "bias_ptr": pointer(problem.bias_dtype),
        "out_ptr": pointer(problem.out_dtype),
        "m": I32,
        "n": I32,
        "k": I32_X16,
        "ROTATION": problem.act_quant.rotation,
        "PDL": gpu.has_pdl,
    }
    return KernelSpec(fix_up_kernel, params, gpu.capability, 4, gpu.has_pdl)


@functools.cache
def _upconvert_launch(gpu: DeviceInfo, device_index: int) -> Launch:
    return Launch(upconvert_spec(gpu), device_index, {})


def _upconvert(
    source: Packed, rows: range, out_rows: int, gpu: DeviceInfo, stream: int
) -> tuple[Tensor, Tensor]:
    """Returns these rows of each matrix as E4M3, and a column of their scales. They must start on a strip."""
    matrices, _, k = as_matrices(source.shape)
    values = source.codes.new_empty((matrices * out_rows, k), dtype=torch.float8_e4m3fn)
    scales = source.codes.new_empty((matrices * out_rows, 1), dtype=torch.float32)
    ctas = matrices * ceil_div(len(rows), 16 * STRIPS.value) * ceil_div(k, 64 * CHUNKS.value)
    chunks_before = rows.start // 16 * ceil_div(k, 64)
    args = {
        "codes_ptr": source.codes.data_ptr() + 512 * chunks_before,
        "scales_ptr": source.scales.data_ptr() + 32 * chunks_before,
        "row_exponents_ptr": address_of(source.row_exponents) + rows.start,
        "out_ptr": values.data_ptr(),
        "row_scales_ptr": scales.data_ptr(),
        "n": len(rows),
        "out_rows": out_rows,
        "k": k,
    }
    _upconvert_launch(gpu, values.get_device())(stream, ctas, args)
    return values, scales


class UpconvertLauncher:
    def __init__(self, problem: GemmProblem, gpu: DeviceInfo) -> None:
        self._problem, self._gpu = problem, gpu
        self._act_quant = ActQuantLauncher(problem, FP8, gpu)
        self._fix_up_launch: Launch | None = None

    def __call__(
        self, x: Tensor | Packed, input_scale: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        m, k, quant = out.shape[0], self._problem.k, self._problem.act_quant
        stream = torch._C._cuda_getCurrentRawStream(out.get_device())
        if isinstance(x, Packed):
            rows = as_matrices(x.shape)[1]
            self._scaled_mm(stream, *_upconvert(x, range(rows), rows, self._gpu, stream), w, bias, out)
            return

        x, values = aligned(x), out.new_empty((m, k), dtype=FP8.dtype(quant, x.dtype))
        x_scales = out.new_empty((m, 1), dtype=torch.float32)
        flags = out.new_empty(ceil_div(m, 16) * 16, dtype=torch.uint8)
        self._act_quant(stream, x, None, values.data_ptr(), x_scales.data_ptr(), flags.data_ptr())
        self._scaled_mm(stream, values, x_scales, w, bias, out)
        self._fix_up(stream, x, flags, w, bias, out)

    def _scaled_mm(
        self, stream: int, x: Tensor, x_scales: Tensor, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        n, k = w.shape
        band = max(1, BAND_BYTES // k // 16) * 16
        # Without cuBLAS, torch takes the output dtype from the bias, or else writes bf16 (pytorch#187569).
        if bias is None and out.dtype == torch.float16:
            bias = out.new_zeros(n)
        record.launched.add((torch._scaled_mm, x.dtype, out.dtype, bias is None))
        # cuBLAS needs N and the bias's address to be multiples of 16.
        if bias is not None and (n % 16 or bias.data_ptr() % 16):
            bias = torch.cat((bias, bias.new_zeros(-n % 16)))
        for first in range(0, n, band):
            rows = range(first, min(first + band, n))
            padded = ceil_div(len(rows), 16) * 16
            weights, scales = _upconvert(w, rows, padded, self._gpu, stream)
            part = out if padded == len(rows) == n else out.new_empty((len(out), padded))
            band_bias = None if bias is None else bias[first : first + padded]
            torch._scaled_mm(
                *(x, weights.T, x_scales, scales.view(1, padded), band_bias),
                out_dtype=out.dtype,
                use_fast_accum=False,
                out=part,
            )
            if part is not out:
                out[:, first : rows.stop] = part[:, : len(rows)]
            # The next band can then reuse their memory.
            del weights, part

    def _fix_up(
        self, stream: int, x: Tensor, overflow_rows: Tensor, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        problem = self._problem
        if self._fix_up_launch is None:
            sizes = {"n": problem.n, "k": problem.k}
            self._fix_up_launch = Launch(fix_up_spec(problem, self._gpu), out.get_device(), sizes)
        args = {
            "m": out.shape[0],
            "x_ptr": x.data_ptr(),
            "x_stride": x.stride(0),
            "overflow_rows_ptr": overflow_rows.data_ptr(),
            "codes_ptr": w.codes.data_ptr(),
            "scales_ptr": w.scales.data_ptr(),
            "bias_ptr": address_of(bias),
            "out_ptr": out.data_ptr(),
        }
        self._fix_up_launch(stream, ceil_div(problem.n, BLOCK_N.value), args)
