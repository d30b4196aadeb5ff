"""Fills in a CPU kernel's `Job`, and runs the kernel on torch's threads."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core.formats import DTYPES
from fp4kit.core.packed import Packed, global_scale_strides
from fp4kit.kernels.cpu import compiler, config, gemm, parallel, torch_tiles
from fp4kit.kernels.cpu.config import CACHE_LINE, STEP, CpuConfig, Isa
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.kernels.cpu.job import COUNTERS_BYTES, SUBNORMALS, Job, address_of, words_of

EXPANDED_ROWS_EACH = 16
# Allocating costs about as much as a small GEMM, so scratch buffers of this size are reused.
KEPT_BYTES = 1 << 20

_ADDRESSES = struct.Struct(f"{Job._fields.index('scratch') + 1}q")
# Grows to the number of buffers that have been in use at once.
_kept: list[Tensor] = []


class _Launch(NamedTuple):
    function: Any
    threads: int
    # The counters and the job, without its addresses.
    job: Job
    words: array[int]
    packed_x_bytes: int
    all_bytes: int


def _prepare(
    method: str,
    isa: Isa,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    threads: int | None = None,
) -> _Launch:
    experts, n, k = (1, *w.shape)[-3:]
    m = x.numel() // k
    threads = threads or config.threads_for(m, n, k)
    block_m, block_n = config.blocks_for(m, n, experts, threads)
    x_row_stride, x_column_stride = x.stride() if x.dim() == 2 else (k, 1)
    expert_stride, row_stride = global_scale_strides(w)
    job = Job(
        scratch_bytes=gemm.SCRATCH_BYTES[method](block_m, block_n),
        experts=experts,
        m=m,
        n=n,
        k=k,
        block_m=block_m,
        block_n=block_n,
        # The extra line keeps a tile's rows of x out of each other's sets in L1.
        pitch=(k + -k % STEP) * isa.operand_bytes + CACHE_LINE,
        x_dtype=DTYPES.index(x.dtype),
        bias_dtype=0 if bias is None else DTYPES.index(bias.dtype),
        out_dtype=DTYPES.index(out.dtype),
        x_row_stride=x_row_stride,
        x_column_stride=x_column_stride,
        x_scale_stride=0 if x_scales is None else x_scales.stride(0),
        out_stride=n,
        global_scale_expert_stride=expert_stride,
        global_scale_row_stride=row_stride,
    )
    function, packed_x_bytes = compiler.compiled(method, isa, w.format), (m + -m % gemm.PACK_ROWS) * job.pitch
    return _Launch(
        function, threads, job, words_of(job), packed_x_bytes, packed_x_bytes + threads * job.scratch_bytes
    )


class _Launcher:
    """Runs one kernel, and reuses the last job, since Python is slow on a model's cold caches."""

    def __init__(self, method: str, isa: Isa) -> None:
        self._prepare = functools.partial(_prepare, method, isa)
        self._last: tuple[Any, Any] = None, None

    def multiply(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        w: Packed,
        bias: Tensor | None,
        out: Tensor,
        offsets: Tensor | None = None,
    ) -> bool:
        """Runs the GEMM. Returns False if the ISA flushed a subnormal operand, so the result is invalid."""
        global_scale = w.outer_scale
        key = (
            (w.format, w.shape, None if global_scale is None else global_scale.shape),
            (x.shape, x.stride(), x.dtype, None if x_scales is None else x_scales.stride()),
            (None if bias is None else bias.dtype, out.dtype, torch.get_num_threads()),
        )
        last_key, launch = self._last
        if key != last_key:
            launch = self._prepare(x, x_scales, w, bias, out)
            self._last = key, launch

        function, threads, _, words, packed_x_bytes, all_bytes = launch
        spares = _kept if all_bytes <= KEPT_BYTES else []
        try:
            memory = spares.pop()
        except IndexError:
            memory = torch.empty(max(all_bytes, KEPT_BYTES), dtype=torch.uint8, device="cpu")
        codes, scales, words = w.codes.contiguous(), w.scales.contiguous(), words[:]
        tensors = codes, scales, global_scale, x, x_scales, bias, offsets, out, memory
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        _ADDRESSES.pack_into(words, COUNTERS_BYTES, *addresses, addresses[-1] + packed_x_bytes)
        parallel.parallel_for(function, words.buffer_info()[0], threads)
        spares.append(memory)
        return not words[SUBNORMALS]


def multiply_in(
    graph: Graph,
    cpu_config: CpuConfig,
    x: Tensor,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor | None = None,
) -> None:
    """Launches a GEMM in a graph. Only `out` may have a row stride, and only if the GEMM is dense.

    Nothing is redone if the ISA flushes a subnormal operand. That is far below the rounding of any logit.
    """
    launch = _prepare(*cpu_config, x, None, w, bias, out, graph.threads)
    tensors = dict(
        codes=w.codes, scales=w.scales, global_scales=w.outer_scale, x=x, bias=bias, offsets=offsets, out=out
    )
    addresses = {name: address_of(each) for name, each in tensors.items()}
    memory = graph.scratch(launch.all_bytes)
    job = launch.job._replace(
        **addresses, packed_x=memory, scratch=memory + launch.packed_x_bytes, out_stride=out.stride(0)
    )
    graph.launch(launch.function, job)


def _expanded_tiles(isa: Isa, w: Packed) -> torch_tiles.ExpandedTiles:
    """Yields the weight's tiles in fp32. They share one buffer, so each overwrites the last."""
    (n, k), (tallest, widest) = w.shape, config.expanded_tile()
    function = compiler.compiled("expand", isa, w.format)
    codes, scales = w.codes.contiguous(), w.scales.contiguous()
    room = torch.empty(min(n, tallest), min(k + -k % STEP, widest), dtype=torch.float32, device="cpu")
    for rows in torch_tiles.slices(0, n, tallest):
        for columns in torch_tiles.slices(0, k, widest):
            height, width = rows.stop - rows.start, columns.stop - columns.start
            job = Job(
                n=height,
                k=k,
                codes=codes[rows].data_ptr(),
                scales=scales[rows].data_ptr(),
                block_n=EXPANDED_ROWS_EACH,
                out=room.data_ptr(),
                pitch=room.stride(0) * 4,
                first_step=columns.start // STEP,
                end_step=-(-columns.stop // STEP),
            )
            words = words_of(job)
            parallel.parallel_for(function, words.buffer_info()[0], config.threads_for(1, height, width))
            yield rows, columns, room[:height, :width]


def _through_torch(
    isa: Isa,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor | None = None,
) -> bool:
    """Multiplies expanded tiles with torch. Returns False if torch is set to round fp32 operands."""
    if torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):  # type: ignore[attr-defined]
        return False
    multiply = functools.partial(torch_tiles.linear, expand=functools.partial(_expanded_tiles, isa))
    if offsets is None:
        multiply(x.reshape(-1, w.shape[1]), x_scales, w, bias, out.view(-1, w.shape[0]))
    else:
        torch_tiles.grouped_linear(x, x_scales, w, bias, out, offsets, multiply)
    return True


def launcher_for(cpu_config: CpuConfig) -> Callable[..., bool]:
    """Returns a function that takes a `GemmFn`'s arguments and any offsets.

    Contiguous x and its output may have any rank. If the function returns False, another kernel must redo the
    GEMM.
    """
    if cpu_config.method == "expand":
        return functools.partial(_through_torch, cpu_config.isa)
    return _Launcher(cpu_config.method, cpu_config.isa).multiply
