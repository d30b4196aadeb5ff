"""How the blocks that prepare x share it out."""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.kernels.forms import Form
from fp4kit.treatment import Treatment

# Up to this many elements the time is latency, and a thread takes one vector. Past it, it takes more.
FEW_ELEMENTS = 1 << 21
# Fewer rows than this leave most multiprocessors idle, unless clusters share them.
FEW_ROWS = 64
MAX_CLUSTER = 8
# A thread holds at most 32 elements. AMD's blocks have at most 16 warps.
COLUMNS_PER_WARP = 1024
MAX_WARPS, MAX_HOPPER_WARPS = 16, 32
LOOP_COLUMNS = 8192


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class Spans:
    """A block's tile. Unless it loops over the rest of its rows, other blocks take their other tiles."""

    rows: int
    columns: int
    warps: int
    # Whether those blocks are a cluster, which finds the row's peak together.
    in_cluster: bool = False
    loops: bool = False

    @classmethod
    def choose(cls, m: int, k: int, treatment: Treatment, form: Form, is_hopper: bool) -> Spans:
        width, is_small = max(256, _power_of_two_from(k)), m * k <= FEW_ELEMENTS
        needs_peak = form.has_row_scales(treatment) and not treatment.has_input_scale
        if not needs_peak or width <= 2048:
            columns = min(width, 1024 if is_small and not needs_peak else 2048)
            return cls(1, columns, columns // 256) if is_small else cls(2048 // columns, columns, 4)

        most_warps = MAX_HOPPER_WARPS if is_hopper else MAX_WARPS
        if width > most_warps * COLUMNS_PER_WARP:
            return cls(1, LOOP_COLUMNS, MAX_WARPS, loops=True)
        if width > LOOP_COLUMNS and not is_small and treatment.rotation is None:
            # Small blocks that read twice, from L2, keep memory busier than large ones that take turns.
            return cls(1, LOOP_COLUMNS, LOOP_COLUMNS // COLUMNS_PER_WARP, loops=True)
        if is_hopper and m <= FEW_ROWS and not form.has_misfits(treatment):
            columns = max(1024, width // MAX_CLUSTER)
            return cls(1, columns, columns // 256, in_cluster=True)
        return cls(1, width, max(width // COLUMNS_PER_WARP, MAX_WARPS if is_small else 0))

    def splits(self, k: int) -> int:
        return 1 if self.loops else -(-k // self.columns)

    def blocks(self, m: int, k: int) -> int:
        return -(-m // self.rows) * self.splits(k)
