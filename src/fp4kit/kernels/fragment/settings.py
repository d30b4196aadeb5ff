"""A product to be launched, and the ways to launch it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from fp4kit.core.formats import Format
from fp4kit.kernels.fragment.pipeline.tile import PipelineTile
from fp4kit.kernels.fragment.warp.tile import WarpTile
from fp4kit.kernels.problem import DeviceInfo, Request

if TYPE_CHECKING:
    from fp4kit.kernels.fragment.launcher import Launcher


class Problem(NamedTuple):
    format: Format
    dtype: torch.dtype
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, request: Request) -> Problem:
        """What is left once x has been treated."""
        return cls(request.format, request.operand_dtype, request.m, request.n, request.k)


@dataclass(frozen=True)
class WarpSettings:
    tile: WarpTile
    splits: int = 1
    # The most blocks that a multiprocessor may hold, the next launch's included. None is all that fit.
    room: int | None = None

    @property
    def uses_scratch(self) -> bool:
        return self.splits > 1

    def __str__(self) -> str:
        parts = f", K in {self.splits} parts" if self.splits > 1 else ""
        return f"{self.tile}{parts}" + (f", room for {self.room}" if self.room else "")

    def launcher(self, problem: Problem, gpu: DeviceInfo) -> Launcher:
        from fp4kit.kernels.fragment.warp.launcher import WarpLauncher

        return WarpLauncher(self, problem, gpu)


@dataclass(frozen=True)
class PipelineSettings:
    tile: PipelineTile
    blocks: int
    # What each block claims, and fills with its ring.
    shared_memory: int
    # The tiles whose K is cut between blocks. With a cluster, that is all of them, one to a cluster.
    shared_tiles: int = 0
    cluster: int = 1

    @property
    def uses_scratch(self) -> bool:
        return self.shared_tiles > 0 and self.cluster == 1

    def __str__(self) -> str:
        text = f"{self.tile}, {self.blocks} blocks of {self.shared_memory >> 10} KB"
        if self.cluster > 1:
            return f"{text} in clusters of {self.cluster}"
        return f"{text} sharing {self.shared_tiles} tiles" if self.shared_tiles else text

    def launcher(self, problem: Problem, gpu: DeviceInfo) -> Launcher:
        from fp4kit.kernels.fragment.pipeline.launcher import PipelineLauncher

        return PipelineLauncher(self, problem, gpu)


Tile = WarpTile | PipelineTile
Settings = WarpSettings | PipelineSettings


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
