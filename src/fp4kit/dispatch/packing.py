"""Puts quantised tensors into their device's layout, and takes them out again."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core import checks
from fp4kit.core.formats import Format
from fp4kit.core.layouts import FRAGMENT, PORTABLE, Layout
from fp4kit.core.packed import ExactDtype, Packed, as_matrices, scan_scales
from fp4kit.dispatch import captures
from fp4kit.dispatch.converters import converters_of
from fp4kit.dispatch.platforms import Platform, platform_of
from fp4kit.kernels.cpu import torch_tiles


def _has_data(packed: Packed) -> bool:
    return math.prod(packed.shape) > 0 and packed.device.type != "meta"


def quantize(
    x: Tensor,
    format: Format,
    rule: str,
    global_scale: Tensor | None,
    rotation: int | None,
    platform: Platform | None = None,
) -> Packed:
    platform = platform or platform_of(x.device)
    return sealed(quantize_into(platform.layout, x, format, rule, global_scale, rotation, platform), platform)


def quantize_into(
    layout: Layout,
    x: Tensor,
    format: Format,
    rule: str,
    global_scale: Tensor | None,
    rotation: int | None,
    platform: Platform,
) -> Packed:
    """Just the bytes and the global scale, with no sync."""
    shape = tuple(x.shape)
    matrices = x.reshape(as_matrices(shape))
    packed = Packed.empty(format, layout, shape, global_scale, x.device, rotation)
    with platform.current():
        if format.has_global_scale and global_scale is None:
            if _has_data(packed):
                amaxes = converters_of(platform).matrix_amax(matrices, rotation)
            else:
                amaxes = x.new_zeros(len(matrices), dtype=torch.float32)
            per_matrix = (*shape[:-2], 1, 1) if len(shape) > 2 else ()
            packed.global_scale = reference.global_scale_for(amaxes, rule).view(per_matrix)
        if _has_data(packed):
            converters_of(platform).quantize(matrices, packed, rule)
    return packed


def amax(matrix: Tensor, rotation: int | None) -> float:
    """The largest finite magnitude once rotated, from which `quantize` would take a global scale."""
    platform = platform_of(matrix.device)
    with platform.current():
        return converters_of(platform).matrix_amax(matrix.detach()[None], rotation).item()


def from_portable(
    codes: Tensor,
    scales: Tensor,
    format: Format,
    global_scale: Tensor | None,
    rotation: int | None,
    corrections: Tensor | None = None,
) -> Packed:
    platform = platform_of(codes.device)
    shape = (*codes.shape[:-1], codes.shape[-1] * 2)
    codes, scales = codes.contiguous(), scales.contiguous()
    packed = Packed(format, PORTABLE, shape, codes, scales, global_scale, rotation=rotation)
    packed.corrections = None if corrections is None else corrections.contiguous()
    return sealed(in_layout(packed, platform.layout), platform)


def to_portable(packed: Packed) -> Packed:
    return in_layout(packed, PORTABLE)


def in_layout(packed: Packed, layout: Layout, platform: Platform | None = None) -> Packed:
    """The same codes and scales, with nothing that a survey of them has found."""
    if packed.layout is layout:
        return packed
    out = Packed.empty(
        packed.format, layout, packed.shape, packed.global_scale, packed.device, packed.rotation
    )
    if _has_data(packed):
        platform = platform or platform_of(packed.device)
        with platform.current():
            converters_of(platform).repack(packed, out)
        torch_tiles.repack_corrections(packed, out)
    return out


def sealed(packed: Packed, platform: Platform) -> Packed:
    """Checks the global scale and finds the reach, for the price of one read from the device."""
    if not _has_data(packed):
        return packed
    facts: dict[str, Tensor] = {}
    if packed.global_scale is not None:
        facts["least"], facts["greatest"] = packed.global_scale.aminmax()
    if packed.layout is not PORTABLE:
        with platform.current():
            packed.row_exponents, facts["reach"] = scan_scales(
                packed.format, *converters_of(platform).scale_ranges(packed)
            )
    # A graph cannot wait for the answer. What is quantised in one is x, whose reach is not needed.
    if not facts or (packed.codes.is_cuda and torch.cuda.is_current_stream_capturing()):
        return packed

    values = dict(zip(facts, torch.stack([fact.float() for fact in facts.values()]).tolist(), strict=True))
    packed.exact_dtype = ExactDtype(int(values.pop("reach", ExactDtype.UNKNOWN)))
    checks.positive_global_scales(values.values())
    return packed


def fence(packed: Packed) -> None:
    """Kernels read weights before they wait for the launch ahead, which so must not be the writer."""
    if packed.layout is FRAGMENT:
        packed.codes.new_zeros(1)


def copy(packed: Packed, device: torch.device) -> Packed:
    """A copy that shares nothing, on any device."""
    if device != packed.device:
        source = to_portable(packed)
        codes, scales = source.codes.to(device), source.scales.to(device)
        global_scale, corrections = (
            None if part is None else part.to(device) for part in (source.global_scale, source.corrections)
        )
        return from_portable(codes, scales, source.format, global_scale, source.rotation, corrections)
    return copy_by(torch.clone, packed)


def copy_by(clone: Callable[[Tensor], Tensor], packed: Packed) -> Packed:
    """A copy on the same device. `clone` gets the parts in falling order of size."""
    fence(result := packed.with_parts(clone))
    return result


def copy_into(target: Packed, source: Packed) -> None:
    """Overwrites in place wherever shapes allow, so that a captured graph sees the new values."""
    if source.device != target.device:
        source = copy(source, target.device)
    held = target.tensors
    fits = {name: checks.broadcasts(part.shape, held[name].shape) for name, part in source.tensors.items()}
    captures.check_copy(target, source, all(fits.values()))
    if not all(fits.values()) and target.codes.is_cpu and target.codes.is_shared():
        raise RuntimeError("a tensor in shared memory has no room for more global scales than it had")
    for name, part in source.tensors.items():
        if fits[name]:
            held[name].copy_(part)
        else:
            setattr(target, name, part.clone())
    # Autograd saves the parts, and below a subclass's dispatch nothing counts their versions.
    torch.autograd.graph.increment_version(held.values())
    target.exact_dtype = source.exact_dtype
    fence(target)


def dequantize(packed: Packed, dtype: torch.dtype, columns: slice = slice(None)) -> Tensor:
    """The values, or a band of their columns that starts at a multiple of 128."""
    matrices, n, k = as_matrices(packed.shape)
    first, stop, _ = columns.indices(k)
    out = torch.empty((*packed.shape[:-1], stop - first), dtype=dtype, device=packed.device)
    if _has_data(packed):
        platform = platform_of(packed.device)
        with platform.current():
            if out.is_cuda and torch.cuda.is_current_stream_capturing():
                captures.note(packed, ExactDtype.UNKNOWN)
            converters_of(platform).dequantize(packed, out.view(matrices, n, stop - first), first)
    return out
