"""What the tiles of both kernels share: how many cover a product, and where a step lies in its slot."""

from __future__ import annotations

from abc import ABC, abstractmethod


class Geometry(ABC):
    """A slot holds x, codes, any corrections, and scales."""

    block_m: int
    block_n: int
    corrects: bool

    @property
    @abstractmethod
    def step_chunks(self) -> int:
        """The chunks of 64 columns in one step."""

    @property
    def strips(self) -> int:
        return self.block_n // 16

    @property
    def x_bytes(self) -> int:
        return self.step_chunks * self.block_m * 128

    @property
    def code_bytes(self) -> int:
        return self.step_chunks * self.block_n * 32

    @property
    def corrections_place(self) -> int:
        return self.x_bytes + self.code_bytes

    @property
    def scales_place(self) -> int:
        return self.corrections_place + 2 * self.code_bytes * self.corrects

    def blocks(self, m: int, n: int) -> int:
        return -(-m // self.block_m) * -(-n // self.block_n)
