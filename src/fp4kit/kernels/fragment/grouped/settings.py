"""A grouped product to be launched, and the ways to launch it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.core.formats import Format
from fp4kit.kernels.fragment.pipeline.tile import PipelineTile
from fp4kit.kernels.fragment.warp.tile import WarpTile
from fp4kit.kernels.problem import DeviceInfo


class GroupedProblem(NamedTuple):
    format: Format
    dtype: torch.dtype
    m: int
    n: int
    k: int
    experts: int


@dataclass(frozen=True)
class ElasticTile(PipelineTile):
    """Its main loop also comes in narrower widths."""

    narrower: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"wgmma {'/'.join(map(str, self.widths))}x{self.block_n}x{64 * self.chunks}"

    @property
    def widths(self) -> tuple[int, ...]:
        return *self.narrower, self.block_m

    @property
    def grain(self) -> int:
        """x is dealt out and copied in this many rows."""
        return math.gcd(*self.widths)

    @property
    def batch(self) -> int:
        """ptxas gives each width registers of its own for two batches, and serialises if they run out."""
        return 1 if self.narrower else super().batch

    def stages_beside(self, problem: GroupedProblem, gpu: DeviceInfo) -> int:
        """The roster comes after the slots."""
        room = gpu.shared_memory_per_cta(self.resident) - 8 * (problem.experts + 1)
        return self.stages(problem.format, room)


GroupedTile = WarpTile | ElasticTile
