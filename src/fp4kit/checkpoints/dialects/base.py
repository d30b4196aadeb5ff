"""The base classes of the dialects. A dialect checks its config, then picks out its quantised weights."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fp4kit.checkpoints import experts, kv_cache
from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.experts import Style
from fp4kit.checkpoints.headers import Stored
from fp4kit.checkpoints.weights import (
    FP8,
    FP8_DTYPES,
    Entry,
    Scheme,
    format_of,
    fp4_entry,
    fp8_entry,
    weight_shape,
)
from fp4kit.core.formats import FORMATS, MXFP8, Fp8Format
from fp4kit.tensor import QuantizedTensor


@dataclass
class Pool:
    """The tensors of a checkpoint that no dialect has claimed yet."""

    tensors: dict[str, Stored]
    # The dtype that packed weights report.
    dtype: torch.dtype
    config: Section
    # Each shard's metadata.
    metadata: list[Section]
    # Checks that must pass before any weight is used. They need tensor data, so they are deferred.
    conditions: list[tuple[Stored, Callable[[Tensor], bool], str]] = field(default_factory=list)

    def take(self, name: str) -> Stored | None:
        return self.tensors.pop(name, None)

    def require(self, name: str, found_part: Stored) -> Stored:
        if (stored := self.take(name)) is None:
            raise CheckpointError(f"is missing, though {found_part.name} is there", found_part.file, name)
        return stored

    def check_values(self) -> None:
        for stored, holds, cause in self.conditions:
            if not holds(stored.read()):
                raise stored.error(cause)


class Dialect(abc.ABC):
    """Reads one library's checkpoints.

    The tensors alone say which layers are quantised. The config's ignore list is never read, so it cannot
    disagree with them.
    """

    name: ClassVar[str]
    # The endings of tensor names that no other dialect uses.
    marker_suffixes: ClassVar[tuple[str, ...]] = ()
    has_fp8_cache = False

    def __init__(self, quant_config: Section) -> None:
        self.quant_config = quant_config

    @abc.abstractmethod
    def take_weights(self, pool: Pool) -> list[Entry]:
        """Returns the quantised weights, and removes their parts from the pool."""


@dataclass(frozen=True)
class Contents:
    """What the config must say about a checkpoint that is being written."""

    schemes: Mapping[str, Scheme]
    unquantized: Collection[str]
    has_fp8_cache: bool = False
    # transformers renames some layers as it loads them, and then matches the config against the new names.
    other_names: Mapping[str, str] = field(default_factory=dict)
    # The modules among `unquantized` that hold all of a layer's experts.
    dense_experts: Collection[str] = ()
    embeddings: Collection[str] = ()

    def with_aliases(self, layers: Collection[str]) -> list[str]:
        """Returns every name that a reader may use for the layers, as when it loads only the text model."""
        names = [name for layer in layers for name in (layer, self.other_names.get(layer, layer))]
        names += [name.replace("model.language_model.", "model.", 1) for name in names]
        return list(dict.fromkeys(names))

    @property
    def has_packed_embedding(self) -> bool:
        return not self.schemes.keys().isdisjoint(self.embeddings)

    def grouped(self) -> dict[tuple[str, str | None], list[str]]:
        """Groups the layers by (weight format, activation format)."""
        groups: dict[tuple[str, str | None], list[str]] = {}
        for layer, scheme in self.schemes.items():
            groups.setdefault((scheme.format, scheme.activations), []).append(layer)
        return groups


class Description(NamedTuple):
    quantization_config: dict[str, Any]
    files: dict[str, dict[str, Any]]
    tensors: dict[str, Tensor]


class WritableDialect(Dialect):
    """A dialect that fp4kit can also write. Its methods raise on what the dialect cannot express."""

    @classmethod
    @abc.abstractmethod
    def arrange(cls, entries: Sequence[Entry], style: Style) -> list[Entry]:
        """Returns the entries with packed experts stacked or separate, as the dialect stores them."""

    @classmethod
    @abc.abstractmethod
    def describe(cls, contents: Contents) -> Description: ...

    @classmethod
    @abc.abstractmethod
    def serialize(cls, entry: Entry, tensor: Tensor, has_fp8_cache: bool) -> dict[str, Tensor]:
        """Returns the tensors that store `entry` in a file. `tensor` is the entry's data."""

    @classmethod
    def can_express(cls, format: str, activations: str | None) -> bool:
        try:
            cls.describe(Contents({"layer": Scheme(format, activations)}, ()))
        except CheckpointError:
            return False
        return True

    @classmethod
    def stop(cls, quantization_config: dict[str, Any], misreadings: Mapping[str, str]) -> Mapping[str, str]:
        """Edits the config so that readers raise instead of going wrong. Returns those it cannot stop."""
        return misreadings

    @classmethod
    def inexpressible(cls, what: str, layer: str, advice: str = "") -> CheckpointError:
        return CheckpointError(
            f"has {what}, which the {cls.name} dialect cannot express{advice}", tensor=layer
        )


# --- Dialects that store a weight's parts side by side, under its layer's name


SCALES = "weight_scale"
# A multiplier, despite its name.
FP8_BLOCK_SCALES = "weight_scale_inv"


def block_size(section: Section, key: str) -> list[tuple[int, int]]:
    """Returns the size of an FP8 weight's blocks, in a list that is empty if the config gives none."""
    if not (block := section.get(key, list)):
        return []
    if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
        raise section.invalid(key, "must be two positive sizes")
    return [(block[0], block[1])]


class PartNames(NamedTuple):
    """A dialect's names for the parts of a weight, and how it stores global scales."""

    codes: str
    global_scale: str
    input_scale: str
    holds_divisors: bool = False
    scalar_shape: tuple[int, ...] = ()


class LayeredDialect(Dialect):
    names: ClassVar[PartNames]

    def __init__(self, quant_config: Section) -> None:
        super().__init__(quant_config)
        # The formats that the config names. With no config, either format is allowed.
        self.formats: set[str] = set() if quant_config else set(FORMATS)
        self.fp8_blocks: list[tuple[int, int]] = []

    @abc.abstractmethod
    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        """Returns what the config says about a layer whose tensors are FP4."""

    @abc.abstractmethod
    def quantises_fp8_inputs(self, layer: str) -> bool:
        """Returns whether the config gives FP8 activations to a layer whose weight is FP8."""

    def take_weights(self, pool: Pool) -> list[Entry]:
        marks = {self.names.codes, self.names.global_scale, SCALES, FP8_BLOCK_SCALES} - {"weight"}
        found_parts: dict[str, Stored] = {}
        for name, stored in pool.tensors.items():
            layer, _, part = name.rpartition(".")
            if layer and (part in marks or (part == "weight" and stored.dtype in ("U8", *FP8_DTYPES))):
                found_parts.setdefault(layer, stored)
        return [self._take_layer(pool, layer, found_part) for layer, found_part in found_parts.items()]

    def _take_layer(self, pool: Pool, layer: str, found_part: Stored) -> Entry:
        for part in ("weight_zero_point", "input_zero_point"):
            if zero_point := pool.take(f"{layer}.{part}"):
                cause = "is not zero, and fp4kit reads only symmetric quantisation"
                pool.conditions.append((zero_point, lambda values: not values.float().any(), cause))
        name, names = f"{layer}.weight", self.names
        if name in pool.tensors and pool.tensors[name].dtype in FP8_DTYPES:
            values, input_scale = pool.tensors.pop(name), pool.take(f"{layer}.input_scale")
            scales = pool.take(f"{layer}.{FP8_BLOCK_SCALES}") or pool.require(f"{layer}.{SCALES}", values)
            activations = FP8 if self.quantises_fp8_inputs(layer) else None
            return fp8_entry(name, pool.dtype, values, scales, self.fp8_blocks, activations, input_scale)

        codes = pool.require(f"{layer}.{names.codes}", found_part)
        scales = pool.require(f"{layer}.{SCALES}", codes)
        if not self.formats:
            raise codes.error(f"looks like FP4, but {self.quant_config.file.name} describes no FP4 weights")
        format = format_of(codes, scales, self.formats)
        global_scale, input_scale = f"{layer}.{names.global_scale}", pool.take(f"{layer}.{names.input_scale}")
        scheme = self.scheme(layer, format.name, weight_shape(codes))
        if scheme.activations and scheme.activations.startswith("static"):
            # fp4kit has no such activations, so it never reads their scale.
            input_scale = pool.take(f"{layer}.input_scale") or input_scale
        return fp4_entry(
            name,
            scheme,
            pool.dtype,
            codes,
            scales,
            pool.require(global_scale, codes) if format.has_global_scale else pool.take(global_scale),
            input_scale,
            holds_divisors=names.holds_divisors,
        )


class WritableLayeredDialect(LayeredDialect, WritableDialect):
    # Formatted with the attention module's name, and "k" or "v".
    cache_scale: ClassVar[str]

    @classmethod
    def arrange(cls, entries: Sequence[Entry], style: experts.Style) -> list[Entry]:
        arranged = experts.separated(entries, style)
        for entry in arranged:
            if entry.scheme and not entry.is_layer_weight:
                raise cls.inexpressible(
                    f"FP4 weights of shape {list(entry.shape)} outside a Linear", entry.name
                )
        return arranged

    @classmethod
    def fp8_scales(cls, format: Fp8Format, grid: Tensor, dtype: torch.dtype) -> Tensor:
        """Gives an FP8 weight's scales, one for each block, the form that the dialect stores."""
        return grid if format.block_rows else grid.view(cls.names.scalar_shape)

    @classmethod
    def serialize(cls, entry: Entry, tensor: Tensor, has_fp8_cache: bool) -> dict[str, Tensor]:
        names = cls.names
        if has_fp8_cache and (owner := kv_cache.scale_of(entry.name)):
            return {cls.cache_scale.format(*owner): tensor.float().reshape(names.scalar_shape)}
        if not (entry.scheme and isinstance(tensor, QuantizedTensor)):
            return {entry.name: tensor.contiguous()}

        if isinstance(format := tensor._packed.format, Fp8Format):
            if format.name != entry.scheme.format:
                raise cls.inexpressible("FP8 blocks that its rows no longer line up with", entry.layer)
            names = names._replace(input_scale="input_scale", holds_divisors=False)
            grid = tensor.scales[:: format.block_rows or len(tensor)].contiguous()
            grid = grid.to(torch.float8_e8m0fnu).view(torch.uint8) if format is MXFP8 else grid
            parts = {
                "weight": tensor.codes.view(torch.float8_e4m3fn),
                SCALES: cls.fp8_scales(format, grid, tensor.dtype),
            }
        else:
            scales = tensor.scales if tensor.global_scale is None else tensor.scales.view(torch.float8_e4m3fn)
            parts = {names.codes: tensor.codes, SCALES: scales}
        multipliers = {names.global_scale: tensor.global_scale}
        if entry.scheme.has_input_scale:
            multipliers[names.input_scale] = entry.read_input_scale()
        for part, multiplier in multipliers.items():
            if multiplier is None:
                continue
            value = multiplier.unique().reciprocal() if names.holds_divisors else multiplier.unique()
            if len(value) > 1 or not value.isfinite().all():
                what = "several global scales" if len(value) > 1 else f"a scale of {multiplier.max().item()}"
                raise cls.inexpressible(what, entry.layer)
            parts[part] = value.reshape(names.scalar_shape)
        return {f"{entry.layer}.{part}": values for part, values in parts.items()}
