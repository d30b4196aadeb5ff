"""The dialects that keep a weight's parts side by side under its layer's name."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fp4kit.checkpoints import assembly, experts, kv_cache
from fp4kit.checkpoints.dialects.base import Dialect, Pool, WritableDialect
from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.entries import Entry, Scheme
from fp4kit.checkpoints.headers import Stored
from fp4kit.core.formats import FORMATS
from fp4kit.tensor import FP4Tensor

SCALES = "weight_scale"
# A multiplier, despite its name.
FP8_BLOCK_SCALES = "weight_scale_inv"


class Spelling(NamedTuple):
    codes: str
    global_scale: str
    input_scale: str
    holds_divisors: bool = False
    scalar_shape: tuple[int, ...] = ()


class LayeredDialect(Dialect):
    spelling: ClassVar[Spelling]

    def __init__(self, statement: Section) -> None:
        super().__init__(statement)
        # What the config says is in use. Where there is none, either format may be.
        self.formats: set[str] = set() if statement else set(FORMATS)
        self.fp8_blocks: list[tuple[int, int]] = []

    @abc.abstractmethod
    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        """What the config says of a layer that the tensors show to be FP4."""

    def take_weights(self, pool: Pool) -> list[Entry]:
        marks = {self.spelling.codes, self.spelling.global_scale, SCALES, FP8_BLOCK_SCALES} - {"weight"}
        witnesses: dict[str, Stored] = {}
        for name, stored in pool.tensors.items():
            layer, _, part = name.rpartition(".")
            if layer and (
                part in marks or (part == "weight" and stored.dtype in ("U8", *assembly.FP8_DTYPES))
            ):
                witnesses.setdefault(layer, stored)
        return [self._take_layer(pool, layer, witness) for layer, witness in witnesses.items()]

    def _take_layer(self, pool: Pool, layer: str, witness: Stored) -> Entry:
        for part in ("weight_zero_point", "input_zero_point"):
            if zero_point := pool.take(f"{layer}.{part}"):
                cause = "is not zero, and fp4kit reads only symmetric quantisation"
                pool.conditions.append((zero_point, lambda values: not values.float().any(), cause))
        name, spelling = f"{layer}.weight", self.spelling
        if name in pool.tensors and pool.tensors[name].dtype in assembly.FP8_DTYPES:
            # Its activations stay 16-bit, as its weight is expanded.
            pool.take(f"{layer}.input_scale")
            values = pool.tensors.pop(name)
            scales = pool.take(f"{layer}.{FP8_BLOCK_SCALES}") or pool.require(f"{layer}.{SCALES}", values)
            return assembly.fp8_entry(name, pool.dtype, values, scales, self.fp8_blocks)

        codes = pool.require(f"{layer}.{spelling.codes}", witness)
        scales = pool.require(f"{layer}.{SCALES}", codes)
        if not self.formats:
            raise codes.error(f"looks like FP4, but {self.statement.file.name} describes no FP4 weights")
        format = assembly.format_of(codes, scales, self.formats)
        global_scale = f"{layer}.{spelling.global_scale}"
        return assembly.fp4_entry(
            name,
            self.scheme(layer, format.name, assembly.weight_shape(codes)),
            pool.dtype,
            codes,
            scales,
            pool.require(global_scale, codes) if format.has_global_scale else pool.take(global_scale),
            pool.take(f"{layer}.{spelling.input_scale}"),
            holds_divisors=spelling.holds_divisors,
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
    def spell(cls, entry: Entry, tensor: Tensor, has_fp8_cache: bool) -> dict[str, Tensor]:
        spelling = cls.spelling
        if has_fp8_cache and (owner := kv_cache.scale_of(entry.name)):
            return {cls.cache_scale.format(*owner): tensor.float().reshape(spelling.scalar_shape)}
        if not isinstance(tensor, FP4Tensor):
            return {entry.name: tensor.contiguous()}

        scales = tensor.scales if tensor.global_scale is None else tensor.scales.view(torch.float8_e4m3fn)
        parts = {spelling.codes: tensor.codes, SCALES: scales}
        multipliers = {spelling.global_scale: tensor.global_scale}
        if entry.scheme and entry.scheme.activations == "nvfp4":
            multipliers[spelling.input_scale] = entry.read_input_scale()
        for part, multiplier in multipliers.items():
            if multiplier is None:
                continue
            value = multiplier.unique().reciprocal() if spelling.holds_divisors else multiplier.unique()
            if len(value) > 1 or not value.isfinite().all():
                what = "several global scales" if len(value) > 1 else f"a scale of {multiplier.max().item()}"
                raise cls.inexpressible(what, entry.layer)
            parts[part] = value.reshape(spelling.scalar_shape)
        return {f"{entry.layer}.{part}": values for part, values in parts.items()}
