"""Launches a product whose x is first rotated or rounded, into scratch memory."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.kernels.act_quant import act_quant_kernel
from fp4kit.kernels.binary import Binary, Value, pointer
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.fragment.launcher import address_of, aligned, allocate, free
from fp4kit.kernels.fragment.settings import Problem, Settings
from fp4kit.kernels.problem import FEW_ROWS, ActFormat, ActQuantConfig, DeviceInfo, Request

# An early launch piles onto the first multiprocessors to come free. So a small one claims enough shared
# memory that none takes more than this many warps. Any fewer, and it would keep the product from starting.
MOST_WARPS = 32


def _claim(m: int, blocks: int, warps: int, gpu: DeviceInfo) -> int:
    is_small = m <= FEW_ROWS and warps < MOST_WARPS and 2 * blocks * warps <= MOST_WARPS * gpu.num_sms
    return gpu.shared_memory_to_cap_ctas(MOST_WARPS // warps) if gpu.is_hopper and is_small else 0


class Preparation:
    """The launch that treats x. Like a product, it goes through the driver and overlaps its neighbours."""

    def __init__(self, request: Request, form: ActFormat, gpu: DeviceInfo) -> None:
        act_quant = request.act_quant
        spans = ActQuantConfig.choose(request.m, request.k, act_quant, form, gpu.is_hopper)
        values = {
            "x": pointer(request.dtype, aligned=True),
            "row_stride": Value("i64", multiple_of_16=True),
            "column_stride": None,
            "input_scale": pointer(torch.float32 if act_quant.has_input_scale else None),
            "input_scale_stride": None,
            "out": pointer(form.dtype(act_quant, request.dtype), aligned=True),
            "row_scales": pointer(torch.float32 if form.has_row_scales(act_quant) else None),
            "block_scales": None,
            "misfits": pointer(torch.uint8 if form.can_overflow(act_quant) else None),
            "m": Value("i32"),
            "k": Value("i32", multiple_of_16=True),
            "splits": Value("i32"),
        }
        constants = act_quant.format, act_quant.rotation, form, spans, gpu.is_hopper
        arguments, overlap = tuple(values.values()), gpu.is_hopper
        self.binary = Binary(act_quant_kernel, arguments, constants, gpu.capability, spans.warps, overlap)
        blocks, splits = spans.num_ctas(request.m, request.k), spans.splits(request.k)
        claim = _claim(request.m, blocks, spans.warps, gpu)
        self._grid = (blocks, 1), claim, splits if spans.in_cluster else 1
        self._sizes = request.m, request.k, splits
        self._launch: Launch | None = None

    def __call__(
        self,
        stream: int,
        x: Tensor,
        input_scale: Tensor | None,
        out: int,
        row_scales: int,
        overflow_rows: int,
    ) -> None:
        """x is aligned, and the rest are addresses."""
        if self._launch is None:
            self._launch = Launch(self.binary, x.get_device(), *self._grid)
        given = x.data_ptr(), x.stride(0), 0, address_of(input_scale), 0
        self._launch(stream, *given, out, row_scales, 0, overflow_rows, *self._sizes)


class TreatedLauncher:
    def __init__(self, settings: Settings, request: Request, gpu: DeviceInfo) -> None:
        self.preparation = Preparation(request, settings.tile.act_format, gpu)
        self.product = settings.launcher(Problem.of(request), gpu)
        # Scratch holds the values, and then any row scales.
        self._value_bytes = request.m * request.k * request.operand_dtype.itemsize
        self._scale_bytes = 4 * request.m * request.act_quant.has_row_scales

    def __call__(
        self, x: Tensor, input_scale: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        x, device_index = aligned(x), x.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        values = allocate(self._value_bytes + self._scale_bytes, stream)
        row_scales = self._scale_bytes and values + self._value_bytes
        try:
            self.preparation(stream, x, input_scale, values, row_scales, 0)
            self.product.run(device_index, stream, values, x.shape[1], row_scales, w, bias, out)
        finally:
            free(values)
