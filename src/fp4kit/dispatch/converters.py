"""The kernels that quantise, repack and dequantise on a platform, each with its self-check."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import Format
from fp4kit.core.packed import BAND_ROWS, Packed, as_matrices
from fp4kit.dispatch import self_check
from fp4kit.dispatch.platforms import Platform
from fp4kit.dispatch.trials import Noise, Trial, like
from fp4kit.kernels.cpu import torch_tiles

# It suits standard normal values.
GLOBAL_SCALE = 2.0**-8
# Devices may choose other scales under these rules, where two errors tie within rounding.
SEARCHING_RULES, SEARCH_TIES = ("search", "four_over_six"), 0.01


def _top(stack: Tensor) -> Tensor:
    """A weight may be huge, and its variant does not depend on its height."""
    return stack[:1, :BAND_ROWS]


def _blank(packed: Packed) -> Packed:
    band = packed.band(0, 0, min(as_matrices(packed.shape)[1], BAND_ROWS))
    blank = band.with_parts(lambda part: like(part).zero_())
    if blank.global_scale is not None:
        blank.global_scale.fill_(GLOBAL_SCALE)
    return blank


def _filled(noise: Noise, packed: Packed) -> Packed:
    band = _blank(packed)
    values = noise(band.codes.new_empty(as_matrices(band.shape), dtype=torch.float32))
    torch_tiles.quantize(values, band, band.format.activation_rule)
    return band


def _scales(noise: Noise, scales: Tensor | None) -> Tensor | None:
    return noise(scales, GLOBAL_SCALE / 16, GLOBAL_SCALE)


def _for_prepare(noise: Noise, x: Tensor, act_quant: ActQuant, scale: Tensor | None) -> tuple[Any, ...]:
    return noise(x), act_quant, _scales(noise, scale)


def _for_fake_quantize(
    noise: Noise,
    x: Tensor,
    format: Format,
    rule: str,
    scales: Tensor | None,
    rotation: int | None,
    *outputs: Tensor,
) -> tuple[Any, ...]:
    scales = None if scales is None else _scales(noise, _top(scales))
    return noise(_top(x)), format, rule, scales, rotation, *map(_top, outputs)


def _for_drop_clipped(
    noise: Noise, dy: Tensor, clipped: Tensor, rotation: int | None, out: Tensor
) -> tuple[Any, ...]:
    return noise(_top(dy)), noise.below(_top(clipped), 256), rotation, _top(out)


def _ties(first: object, second: object, rule: str, *rest: object) -> float:
    return SEARCH_TIES * (rule in SEARCHING_RULES)


TRIALS = {
    "matrix_amax": Trial(torch_tiles.matrix_amax, lambda noise, x, rotation: (noise(_top(x)), rotation)),
    "quantize": Trial(
        torch_tiles.quantize,
        lambda noise, x, out, rule: (noise(_top(x)), _blank(out), rule),
        (1,),
        ties=_ties,
    ),
    "repack": Trial(
        torch_tiles.repack, lambda noise, packed, out: (_filled(noise, packed), _blank(out)), (1,)
    ),
    "scale_ranges": Trial(torch_tiles.scale_ranges, lambda noise, packed: (_filled(noise, packed),)),
    "dequantize": Trial(
        torch_tiles.dequantize,
        lambda noise, packed, out, first: (_filled(noise, packed), noise(_top(out)), first),
        (1,),
    ),
    "quantize_activations": Trial(torch_tiles.quantize_activations, _for_prepare, sampled=(0, 2)),
    "fake_quantize": Trial(torch_tiles.fake_quantize, _for_fake_quantize, (5, 6), ties=_ties),
    "drop_clipped": Trial(torch_tiles.drop_clipped, _for_drop_clipped, (3,)),
}


@functools.cache
def converters_of(platform: Platform) -> Any:
    """It has the functions of `kernels.convert`, or of `kernels.cpu`, that `TRIALS` names."""
    if platform.family == "cpu":
        return torch_tiles
    return SimpleNamespace(**self_check.all_checked(platform, "fp4kit.kernels.convert", TRIALS))
