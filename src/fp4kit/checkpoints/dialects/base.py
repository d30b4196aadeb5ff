"""What every dialect has: it checks a config, and then picks its quantised weights out of the tensors."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.entries import Entry, Scheme
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.experts import Style
from fp4kit.checkpoints.headers import Stored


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


@dataclass(frozen=True)
class Contents:
    """What a config must say of a checkpoint that is about to be written."""

    schemes: Mapping[str, Scheme]
    left_alone: Collection[str]
    has_fp8_cache: bool = False
    # transformers renames some layers as it loads them, and then matches the config against the new names.
    other_names: Mapping[str, str] = field(default_factory=dict)
    # The modules among `left_alone` that hold all of a layer's experts.
    dense_experts: Collection[str] = ()

    def spelt(self, layers: Collection[str]) -> list[str]:
        """Under each name that a reader may have for them. A text model may be loaded without its towers."""
        names = [name for layer in layers for name in (layer, self.other_names.get(layer, layer))]
        names += [name.replace("model.language_model.", "model.", 1) for name in names]
        return list(dict.fromkeys(names))

    def grouped(self) -> dict[tuple[str, str | None], list[str]]:
        """The layers of each format and kind of activations."""
        groups: dict[tuple[str, str | None], list[str]] = {}
        for layer, scheme in self.schemes.items():
            groups.setdefault((scheme.format, scheme.activations), []).append(layer)
        return groups


class Description(NamedTuple):
    quantization_config: dict[str, Any]
    files: dict[str, dict[str, Any]]
    tensors: dict[str, Tensor]


class WritableDialect(Dialect):
    """Its methods refuse what it cannot express."""

    default_format: ClassVar[str] = "nvfp4"

    @classmethod
    @abc.abstractmethod
    def arrange(cls, entries: Sequence[Entry], style: Style) -> list[Entry]:
        """With FP4 experts stacked or separate, as it keeps them. Nothing is read."""

    @classmethod
    @abc.abstractmethod
    def describe(cls, contents: Contents) -> Description: ...

    @classmethod
    @abc.abstractmethod
    def spell(cls, entry: Entry, tensor: Tensor, has_fp8_cache: bool) -> dict[str, Tensor]:
        """The tensors that stand in a file for an entry, which has been read as `tensor`."""

    @classmethod
    def can_state(cls, format: str, activations: str | None) -> bool:
        try:
            cls.describe(Contents({"layer": Scheme(format, activations)}, ()))
        except CheckpointError:
            return False
        return True

    @classmethod
    def stop(cls, quantization_config: dict[str, Any], misreadings: Mapping[str, str]) -> Mapping[str, str]:
        """Edits the config so that readers raise where they would go wrong. Returns those it cannot stop."""
        return misreadings

    @classmethod
    def inexpressible(cls, what: str, layer: str, advice: str = "") -> CheckpointError:
        return CheckpointError(
            f"has {what}, which the {cls.name} dialect cannot express{advice}", tensor=layer
        )
