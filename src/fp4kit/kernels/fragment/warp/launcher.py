"""Launches the warp kernel, and after it the sum of its parts if K is split over blocks."""

from __future__ import annotations

import torch

from fp4kit.core.packed import Packed
from fp4kit.kernels.binary import Binary, Value, pointer
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.fragment.launcher import Launcher, Variant, address_of
from fp4kit.kernels.fragment.settings import Problem, WarpSettings
from fp4kit.kernels.fragment.warp.kernel import sum_parts_kernel, warp_kernel
from fp4kit.kernels.fragment.warp.tile import SUM_BLOCK
from fp4kit.kernels.problem import DeviceInfo


class WarpLauncher(Launcher):
    def __init__(self, settings: WarpSettings, problem: Problem, gpu: DeviceInfo) -> None:
        _, _, m, n, k = problem
        chunks = -(-k // 64)
        chunks_per_split = -(-chunks // settings.splits)
        self._settings, self._splits = settings, -(-chunks // chunks_per_split)
        self._part_size = m * n if self._splits > 1 else 0
        self._sizes = self._part_size, m, n, k, chunks_per_split
        super().__init__(problem, gpu, settings.tile.layout, self._splits * self._part_size * 4)

    def binaries(self, variant: Variant) -> list[Binary]:
        words, parts = pointer(torch.int32, aligned=True), pointer(torch.float32, aligned=True)
        multiple_of_n = Value("i32", multiple_of_16=self._problem.n % 16 == 0)
        values = {
            "x": pointer(self._problem.dtype, aligned=True),
            "x_stride": Value("i64", multiple_of_16=True),
            "codes": words,
            "scales": words,
            "corrections": words if self._settings.tile.corrects else None,
            **self._epilogue_values(variant),
            "parts": parts,
            "part_stride": multiple_of_n,
            "m": Value("i32"),
            "n": multiple_of_n,
            "k": Value("i32", multiple_of_16=True),
            "chunks_per_split": Value("i32"),
        }
        tile, capability, overlap = self._settings.tile, self._gpu.capability, self._gpu.is_hopper
        product_values, constants = tuple(values.values()), (self._problem.format, tile, overlap)
        binaries = [
            Binary(warp_kernel, product_values, constants, capability, tile.warps, overlap, tile.registers)
        ]
        if self._splits > 1:
            sum_values = parts, Value("i32"), values["out"], multiple_of_n
            binaries.append(Binary(sum_parts_kernel, sum_values, (overlap,), capability, 4, overlap))
        return binaries

    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        product, *sums = self.binaries(variant)
        tile, room = self._settings.tile, self._settings.room
        grid = tile.blocks(self._problem.m, self._problem.n), self._splits
        claim = self._gpu.shared_memory_to_cap_ctas(room) if room else 0
        shared_memory = max(claim, tile.shared_memory(self._problem.format))
        return [
            Launch(product, device_index, grid, shared_memory),
            *(Launch(binary, device_index, (-(-self._part_size // SUM_BLOCK), 1)) for binary in sums),
        ]

    def _launch(
        self,
        launches: list[Launch],
        stream: int,
        x: int,
        x_stride: int,
        w: Packed,
        epilogue: tuple[int, ...],
        scratch: int,
    ) -> None:
        weight = w.codes.data_ptr(), w.scales.data_ptr(), address_of(w.corrections)
        launches[0](stream, x, x_stride, *weight, *epilogue, scratch, *self._sizes)
        if scratch:
            launches[1](stream, scratch, self._splits, epilogue[-1], self._part_size)
