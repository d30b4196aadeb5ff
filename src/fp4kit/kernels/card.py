"""The facts about a GPU that launch settings depend on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

# CUDA keeps this much of a multiprocessor's shared memory for each block, and hands the rest out in units.
RESERVED_BYTES = 1024
ALLOCATION_UNIT = 128


@dataclass(frozen=True)
class Card:
    name: str
    # "sm_90" or "gfx950"; "interpreter" stands for Triton's interpreter on the CPU.
    architecture: str
    multiprocessors: int
    # The most that one block may use, in bytes.
    shared_memory: int

    @classmethod
    def of(cls, device: torch.device) -> Card:
        facts: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            architecture, shared = facts.gcnArchName.split(":")[0], facts.shared_memory_per_block
        else:
            architecture, shared = f"sm_{facts.major}{facts.minor}", facts.shared_memory_per_block_optin
        return cls(facts.name, architecture, facts.multi_processor_count, shared)

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, and 0 for anything else."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else 0

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    def blocks_that_fit(self, shared_memory: int) -> int:
        """On one multiprocessor, if each claims this many bytes."""
        return (self.shared_memory + RESERVED_BYTES) // (shared_memory + RESERVED_BYTES)

    def share_of_shared_memory(self, blocks: int) -> int:
        """The most that each of this many blocks on a multiprocessor can claim."""
        share = (self.shared_memory + RESERVED_BYTES) // blocks - RESERVED_BYTES
        return share - share % ALLOCATION_UNIT

    def least_claim_for(self, blocks: int) -> int:
        """A claim at which no more than this many blocks fit, and that leaves the rest to other kernels."""
        return self.share_of_shared_memory(blocks + 1) + RESERVED_BYTES
