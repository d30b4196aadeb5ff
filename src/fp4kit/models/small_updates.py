"""Keeps a small update to a dequantised weight, such as a merged adapter, when it is quantised again.

Such a weight lies near the values that it had, so rounding to nearest would take it back to them. Stochastic
rounding keeps the update on average, and moves only as many codes as the update is worth. The weight may have
come through any file or library, so it is recognised by its values alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core import formats
from fp4kit.core.formats import Format
from fp4kit.models.structure import is_from_transformers
from fp4kit.tensor import QuantizedTensor

BAND_ELEMENTS = 1 << 22
# Not a seed that users pick: a weight drawn from the same numbers would be rounded with a bias.
SEED = 0xE201F4
# A row is judged by its first columns. This is a multiple of every block and rotation.
SAMPLE_COLUMNS = 128
# Equal codes dequantise to equal values, so a row has been updated if this share of such pairs differ.
DIFFERING_SHARE = 1 / 6
# A matrix lies near the grid if its squared rounding error is under this share of an even spread's. Above it,
# rounding to nearest keeps two thirds of an update or more. NVFP4's search brings any weight down to 0.77.
NEAR_GRID = {"nvfp4": 0.7, "mxfp4": 0.85, "fp8": 0.85}
# A sample of n values must be under that by this over sqrt(n), which is four standard errors.
CHANCE = 4
# A block is E2M1 values under some scale if it fits them to within two bf16 roundings of the largest, and has
# more different values than the 7 of a 3-bit integer.
FIT_ERROR, FIT_VALUES = 0.05, 8
# Rows have been rescaled if their factors vary this many times more than by chance, and more than by bf16.
ROW_VARIANCE_RATIO, BF16_VARIANCE = 4, 2.0**-18
# The key in a transformers config that says that its weights were trained by `prepare_qat`.
QAT_KEY = "fp4kit_qat"


def keep(weight: Tensor, nearest: QuantizedTensor) -> QuantizedTensor:
    """Returns `nearest`, with the rows whose update it would lose rounded stochastically at its scales.

    A matrix gets the same codes whether it is alone or in a stack. `nearest` may be overwritten.
    """
    if weight.is_meta or not weight.numel():
        return nearest
    packed, weight = nearest._portable(), weight.detach()
    format, rotation = packed.format, packed.rotation
    outer = weight.new_ones((), dtype=torch.float32) if packed.global_scale is None else packed.global_scale
    parts = weight, packed.scales, outer.expand(*weight.shape[:-1], 1), packed.codes
    *inputs, codes = (each if each.dim() == 3 else each[None] for each in parts)

    chosen = _rows_to_keep(format, rotation, *inputs)
    if not (matrices := chosen.any(1).nonzero()[:, 0].tolist()):
        return nearest
    for index in matrices:
        generator = torch.Generator(weight.device).manual_seed(SEED)
        for *band, old, rows in _bands(*(each[index] for each in (*inputs, codes, chosen))):
            new = _encode(_scaled(format, rotation, *band).flatten(1), format, generator)
            old.copy_(torch.where(rows[:, None], new, old))
    return nearest._like(packed.codes, packed.scales, packed.global_scale)


def _rows_to_keep(
    format: Format, rotation: int | None, weight: Tensor, scales: Tensor, outer: Tensor
) -> Tensor:
    """Marks the updated rows [E, N] of each matrix in which those rows still lie near the grid."""
    columns = min(SAMPLE_COLUMNS, weight.shape[-1])
    sample = weight[..., :columns], scales[..., : 1 if format.is_fp8 else columns // format.block_size], outer
    # A rotation spreads the dtype's rounding errors, and fp32's own, over values that were equal.
    noise = 0.0 if rotation is None else max(2 * torch.finfo(weight.dtype).eps, 1e-5)
    bands = _bands(*(each.flatten(0, 1) for each in sample))
    measures = (_measure(_scaled(format, rotation, *band), format, noise) for band in bands)
    is_updated, errors, factors = (
        torch.cat(each).unflatten(0, weight.shape[:2]) for each in zip(*measures, strict=True)
    )
    is_updated |= _has_rescaled_rows(factors)[:, None]
    count = is_updated.sum(1, keepdim=True)
    error = (errors * is_updated).sum(1, keepdim=True) / count
    return is_updated & (error < NEAR_GRID[format.name] - CHANCE / (count * columns).sqrt())


def _measure(blocks: Tensor, format: Format, noise: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns whether each row has been updated, its squared rounding error over an even spread's, and the
    factor by which each block is off its E2M1 values. That is NaN for a block that is no multiple of them.
    """
    values = blocks.sort().values
    positions = _positions(values, format)
    nearest = positions.round()
    # Sparse and heavy-tailed weights crowd around zero by nature, so that code is no evidence.
    errors = torch.where(nearest == 0, 1.0, 12 * (positions - nearest).square())
    pairs = nearest.copysign(values).diff() == 0
    differing = pairs & (values.diff() > noise)
    is_updated = differing.sum((1, 2)) > DIFFERING_SHARE * pairs.sum((1, 2))

    elements = formats.round_to_e2m1(magnitudes := values.abs())
    factors = (magnitudes * elements).sum(-1) / elements.square().sum(-1)
    misfits = (magnitudes - factors[..., None] * elements).abs().amax(-1)
    fits = (misfits < FIT_ERROR) & ((~pairs).sum(-1) + 1 >= FIT_VALUES)
    return is_updated, errors.mean((1, 2)), factors.where(fits, torch.nan)


def _has_rescaled_rows(factors: Tensor) -> Tensor:
    """Marks the matrices [E] whose rows have only been rescaled, as by IA³, from factors [E, N, blocks].

    Equal codes then still have equal values. Another global scale also moves blocks off the grid, but not row
    by row, so this is an analysis of variance. FP8 has one block in a row, whose scale takes any factor.
    """
    counts, means = factors.isfinite().sum(2), factors.nanmean(2)
    within = (factors - means[..., None]).square().nansum((1, 2)) / (counts - 1).clamp(min=0).sum(1)
    between = (counts * (means - means.nanmean(1, keepdim=True)).square()).nanmean(1)
    is_e2m1 = 3 * counts.sum(1) > factors[0].numel()
    return is_e2m1 & (between > ROW_VARIANCE_RATIO * within + BF16_VARIANCE)


def _bands(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, BAND_ELEMENTS // matrices[0].shape[1])
    return zip(*(each.split(rows) for each in matrices), strict=True)


def _scaled(format: Format, rotation: int | None, weight: Tensor, scales: Tensor, outer: Tensor) -> Tensor:
    """Returns the values that are rounded, as [rows, blocks, block]."""
    blocks = reference.rotate(weight, rotation).float().unflatten(1, (scales.shape[1], -1))
    factors = scales if format.is_fp8 else format.decode_scales(scales)
    return (blocks / (factors * outer)[..., None]).nan_to_num_()


def _positions(values: Tensor, format: Format) -> Tensor:
    """Returns each magnitude's code, with a fraction for how far it lies towards the next one."""
    smallest_normal, codes_per_binade = (2.0**-6, 8) if format.is_fp8 else (1.0, 2)
    magnitudes = values.abs().div_(smallest_normal)
    mantissa, exponent = torch.frexp(magnitudes)
    return torch.where(magnitudes < 1, magnitudes, 2 * mantissa + (exponent - 1)).mul_(codes_per_binade)


def _encode(values: Tensor, format: Format, generator: torch.Generator) -> Tensor:
    """Chooses between the codes either side of each value, the nearer more often, and so without bias."""
    largest = formats.E4M3_MAX if format.is_fp8 else formats.E2M1_MAX
    positions = _positions(values.clamp(-largest, largest), format)
    uniform = torch.rand(values.shape, generator=generator, device=values.device, dtype=values.dtype)
    codes, signs = positions.to(torch.uint8) + (positions.frac() > uniform), (values < 0).to(torch.uint8)
    return codes | signs << 7 if format.is_fp8 else formats.pack_nibbles(codes | signs << 3)


# --- Quantisation-aware training leaves the same kind of weight, but has trained what it rounds to


def mark_qat(model: torch.nn.Module, is_qat: bool) -> None:
    """Notes in the model's config, and so in its checkpoints, whether it must be rounded to nearest."""
    for config in _configs(model):
        vars(config).pop(QAT_KEY, None)
        if is_qat:
            setattr(config, QAT_KEY, True)


def is_marked_qat(model: torch.nn.Module) -> bool:
    return any(getattr(config, QAT_KEY, False) for config in _configs(model))


def _configs(model: torch.nn.Module) -> list[Any]:
    return [each.config for each in model.modules() if is_from_transformers(each)]
