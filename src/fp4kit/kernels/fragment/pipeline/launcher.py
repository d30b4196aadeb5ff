"""Launches the pipeline kernel."""

from __future__ import annotations

import secrets
from dataclasses import replace
from typing import Any

import torch
from triton.experimental.gluon import language as gl

from fp4kit.core.packed import Packed
from fp4kit.kernels.binary import TENSOR_MAP, Binary, Value, flatten
from fp4kit.kernels.cuda_driver import GridTooLarge
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.fragment.launcher import Launcher, Variant
from fp4kit.kernels.fragment.pipeline.depot import Depot
from fp4kit.kernels.fragment.pipeline.kernel import pipeline_kernel
from fp4kit.kernels.fragment.pipeline.schedule import Divisor, Schedule
from fp4kit.kernels.fragment.pipeline.tile import BARRIER_BYTES, GROUP_M, PipelineTile
from fp4kit.kernels.fragment.settings import PipelineSettings, Problem, ceil_div
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.tensor_maps import Matrix, describe_matrix

# What a raised flag holds; see `Depot`. No result depends on it.
TOKEN = secrets.randbits(63) | 1
DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}


def divisor(value: int) -> Divisor:
    return Divisor(value, ceil_div(1 << 62, value))


def matrix_of_strips(chunk_bytes: int, strips: int, k: int, tile: PipelineTile) -> Matrix:
    """A box is at most 256 elements wide, so these are TMA's largest."""
    width = chunk_bytes // 8
    shape = strips, ceil_div(k, 64) * width
    return Matrix(8, shape, (tile.strips, tile.chunks * width), is_swizzled=False)


class PipelineLauncher(Launcher):
    def __init__(self, settings: PipelineSettings, problem: Problem, gpu: DeviceInfo) -> None:
        format, _, m, n, k = problem
        self._settings, tile = settings, settings.tile
        tiles_m, tiles_n = ceil_div(m, tile.block_m), ceil_div(n, tile.block_n)
        # Tiles share x's rows evenly, since TMA is slow to fill rows past the edge.
        rows = ceil_div(m, tiles_m)
        self.schedule = Schedule(
            blocks=divisor(settings.blocks),
            steps=divisor(tile.steps(k)),
            group_size=divisor(GROUP_M * tiles_n),
            last_height=divisor(tiles_m % GROUP_M or GROUP_M),
            tiles_m=tiles_m,
            tiles=tiles_m * tiles_n,
            shared_tiles=settings.shared_tiles,
            rows=rows,
        )
        self._sizes = flatten(
            (m, n, ceil_div(k, 64), tile.stages(format, settings.shared_memory), self.schedule)
        )
        self._x = Matrix(2, (m, k), (rows, 64), is_swizzled=True)
        strips = ceil_div(n, 16)
        self._codes, self._corrections = (matrix_of_strips(size, strips, k, tile) for size in (512, 1024))
        if tile.layout == "aiter":
            shape = ceil_div(n, 32), ceil_div(k, 256) * 32
            self._scales = Matrix(8, shape, (tile.strips // 2, 32), is_swizzled=False)
        else:
            self._scales = matrix_of_strips(1024 // format.block_size, strips, k, tile)

        self._unsplit: PipelineLauncher | None = None
        scratch_bytes = settings.blocks * (tile.sum_bytes + 8) if settings.uses_scratch else 0
        super().__init__(problem, gpu, tile.layout, scratch_bytes)

    def binaries(self, variant: Variant) -> list[Binary]:
        format, dtype, _, n, _ = self._problem
        short, long = Value("i32"), Value("i64")
        pair = Divisor(short, long)
        values = {
            **dict.fromkeys(("x", "codes", "scales"), TENSOR_MAP),
            "corrections": TENSOR_MAP if self._settings.tile.corrects else None,
            **self._epilogue_values(variant),
            "depot": Depot(long, long),
            "m": short,
            "n": Value("i32", multiple_of_16=n % 16 == 0),
            "chunks": short,
            "stages": short,
            "plan": Schedule(pair, pair, pair, pair, short, short, short, short),
        }
        tile = self._settings.tile
        return [
            Binary(
                pipeline_kernel,
                tuple(values.values()),
                (format, DTYPES[dtype], tile),
                self._gpu.capability,
                tile.warps,
                overlap=True,
                registers=tile.registers,
                shared_memory_limit=tile.first_slot - BARRIER_BYTES,
            )
        ]

    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        settings, [binary] = self._settings, self.binaries(variant)
        grid, cooperative = (settings.blocks, 1), settings.uses_scratch
        return [Launch(binary, device_index, grid, settings.shared_memory, settings.cluster, cooperative)]

    def run(self, *arguments: Any) -> None:
        """MPS or a green context may leave too few multiprocessors for stream-K. K is then not split."""
        if self._unsplit is None:
            try:
                return super().run(*arguments)
            except GridTooLarge:
                blocks = min(self._settings.blocks, self.schedule.tiles)
                settings = replace(self._settings, blocks=blocks, shared_tiles=0)
                self._unsplit = PipelineLauncher(settings, self._problem, self._gpu)
        return self._unsplit.run(*arguments)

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
        launches[0](
            stream,
            describe_matrix(x, self._x, x_stride),
            describe_matrix(w.codes.data_ptr(), self._codes),
            describe_matrix(w.scales.data_ptr(), self._scales),
            0 if w.corrections is None else describe_matrix(w.corrections.data_ptr(), self._corrections),
            *epilogue,
            scratch,
            TOKEN,
            *self._sizes,
        )
