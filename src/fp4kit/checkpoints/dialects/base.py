"""What every dialect has: it checks a config, and then picks its quantised weights out of the tensors."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.entries import Entry
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.shards import Stored


@dataclass
class Pool:
    """The tensors that nothing has accounted for yet."""

    tensors: dict[str, Stored]
    # What the weights report, and what FP8 expands to.
    dtype: torch.dtype
    config: Section
    # Each shard's own.
    metadata: list[Section]
    # These must hold before any weight is trusted. They wait, because a header does not settle them.
    conditions: list[tuple[Stored, Callable[[Tensor], bool], str]] = field(default_factory=list)

    def take(self, name: str) -> Stored | None:
        return self.tensors.pop(name, None)

    def require(self, name: str, witness: Stored) -> Stored:
        if (stored := self.take(name)) is None:
            raise CheckpointError(f"is missing, though {witness.name} is there", witness.file, name)
        return stored

    def check_values(self) -> None:
        for stored, holds, cause in self.conditions:
            if not holds(stored.read()):
                raise stored.error(cause)


class Dialect(abc.ABC):
    """The tensors say which layers are quantised. No ignore list is consulted, so none can disagree."""

    name: ClassVar[str]
    # The endings of tensor names that no other dialect uses.
    telltales: ClassVar[tuple[str, ...]] = ()
    has_fp8_cache = False

    def __init__(self, statement: Section) -> None:
        self.statement = statement

    @abc.abstractmethod
    def take_weights(self, pool: Pool) -> list[Entry]:
        """The quantised weights. Their parts leave the pool."""
