"""The self-check's trials for GEMMs, dense and grouped. They use the caller's weight if it will serve."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.packed import BAND_ROWS, Packed, as_matrices
from fp4kit.dispatch import packing
from fp4kit.dispatch.platforms import platform_of
from fp4kit.dispatch.trials import SAMPLED_ROWS, Noise, Trial
from fp4kit.kernels.cpu import torch_tiles
from fp4kit.kernels.problem import Request, Route, after_conversion

# Weights whose root mean square is outside this would show nothing, or take fp16 out of its range.
USABLE_MAGNITUDES = 2.0**-12, 2.0**4


def _random_like(noise: Noise, packed: Packed, deviation: float = 1.0) -> Packed:
    platform, format = platform_of(packed.device), packed.format
    values = noise(packed.codes.new_empty(packed.shape, dtype=torch.bfloat16), deviation)
    made = packing.quantize_into(
        packed.layout, values, format, format.activation_rule, None, packed.rotation, platform
    )
    return made if packed.row_exponents is None else packing.sealed(made, platform)


def _weight(noise: Noise, w: Packed, depth: int) -> tuple[Packed, float]:
    """The weight to try, and the size of x at which sums over `depth` of its values are about 1."""
    band = w.band(0, 0, min(as_matrices(w.shape)[1], BAND_ROWS))
    torch_tiles.dequantize(band, values := w.codes.new_empty(as_matrices(band.shape), dtype=torch.float32), 0)
    least, greatest = USABLE_MAGNITUDES
    if not least <= (magnitude := float(values.square().mean().sqrt())) <= greatest:
        w, magnitude = _random_like(noise, w), 1.0
    return w, 1 / (magnitude * math.sqrt(depth))


def _for_linear(
    request: Request, noise: Noise, x: Any, scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
) -> tuple[Any, ...]:
    w, size = _weight(noise, w, request.k)
    x = _random_like(noise, x, size) if isinstance(x, Packed) else noise(x, size)
    # An input scale must suit x, and scales for its rows multiply the result.
    mean = size / 256 if request.act_quant.has_input_scale else 1.0
    return x, noise(scales, mean / 16, mean), w, noise(bias), noise(out)


def _first_rows_in_torch(
    x: Tensor, scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
) -> None:
    """x that was packed arrives whole."""
    torch_tiles.linear(x[: len(out)], None if scales is None else scales[: len(out)], w, bias, out)


def for_linear(request: Request) -> Trial:
    reference = after_conversion(Route("torch", _first_rows_in_torch), request, torch_tiles).run
    return Trial(reference, functools.partial(_for_linear, request), outputs=(4,), sampled=(0, 1, 4))


def _offsets(noise: Noise, offsets: Tensor, rows: int) -> Tensor:
    """The first expert and the last share the sampled rows, less a tail. The reference expands only those."""
    rows, ends = min(rows, SAMPLED_ROWS), noise.below(offsets, 1)
    ends[:-1], ends[-1] = rows // 3, rows - rows // 8
    return ends


def _for_grouped(
    noise: Noise,
    x: Tensor,
    scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor,
) -> tuple[Any, ...]:
    w, size = _weight(noise, w, x.shape[1])
    return (
        noise(x, size),
        noise(scales, 1 / 16, 1),
        w,
        noise(bias),
        noise(out),
        _offsets(noise, offsets, len(x)),
    )


def _for_gradient(noise: Noise, dy: Tensor, w: Packed, dx: Tensor, offsets: Tensor) -> tuple[Any, ...]:
    w, size = _weight(noise, w, dy.shape[1])
    return noise(dy, size), w, noise(dx), _offsets(noise, offsets, len(dy))


GROUPED = Trial(torch_tiles.grouped_linear, _for_grouped, outputs=(4,), sampled=(0, 1, 4))
GROUPED_GRADIENT = Trial(torch_tiles.grouped_gradient, _for_gradient, outputs=(2,), sampled=(0, 2))
