"""Quantises, repacks, copies and dequantises tensors, each on its own device's backend and layout."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fp4kit.core import checks
from fp4kit.core.formats import Format
from fp4kit.core.layouts import FRAGMENT, PORTABLE
from fp4kit.core.packed import ExactDtype, Packed
from fp4kit.dispatch import cuda_graphs
from fp4kit.dispatch.backend import Backend
from fp4kit.dispatch.select import get_backend
from fp4kit.kernels.cpu import torch_tiles


def quantize(
    x: Tensor, format: Format, rule: str, global_scale: Tensor | None, rotation: int | None
) -> Packed:
    if format.is_fp8:
        fence(packed := torch_tiles.quantize_fp8(x))
        return packed
    backend = get_backend(x.device)
    return backend.scan(backend.quantize(x, format, rule, global_scale, rotation, backend.layout))


def amax(matrix: Tensor, rotation: int | None) -> float:
    """Returns the largest finite magnitude after the rotation, from which a global scale is computed."""
    return get_backend(matrix.device).matrix_amax(matrix.detach()[None], rotation).item()


def from_portable(
    codes: Tensor,
    scales: Tensor,
    format: Format,
    global_scale: Tensor | None,
    rotation: int | None,
    corrections: Tensor | None = None,
) -> Packed:
    backend, codes, scales = get_backend(codes.device), codes.contiguous(), scales.contiguous()
    if format.is_fp8:
        # Every backend reads FP8 in the portable layout, and a GPU does so 16 bytes at a time.
        codes = codes.clone() if codes.is_cuda and codes.data_ptr() % 16 else codes
        fence(packed := Packed(format, PORTABLE, tuple(codes.shape), codes, scales, None))
        return packed
    shape = (*codes.shape[:-1], codes.shape[-1] * 2)
    packed = Packed(format, PORTABLE, shape, codes, scales, global_scale, rotation=rotation)
    packed.corrections = None if corrections is None else corrections.contiguous()
    return backend.scan(backend.repack(packed, backend.layout))


def to_portable(packed: Packed) -> Packed:
    return get_backend(packed.device).repack(packed, PORTABLE)


def repack_into(target: Packed, source: Packed) -> None:
    """Rewrites `target`'s codes and scales with the values that it was scanned with, unseen by autograd."""
    if target.layout is not source.layout:
        get_backend(target.device).repack_into(target.with_parts(lambda part: part.data), source)
    fence(target)


def _backend_reading(packed: Packed) -> Backend:
    """Returns the tensor's backend, and notes if a CUDA graph is capturing what comes next."""
    backend = get_backend(packed.device)
    # The default stream is never capturing, and is quick to rule out.
    if packed.codes.is_cuda and torch._C._cuda_getCurrentRawStream(backend.device.index):
        with backend.current():
            if torch.cuda.is_current_stream_capturing():
                cuda_graphs.record_capture(packed, ExactDtype.UNKNOWN)
    return backend


def dequantize(packed: Packed, dtype: torch.dtype, columns: slice = slice(None)) -> Tensor:
    """Returns the values, or a band of their columns that starts at a multiple of 128."""
    return _backend_reading(packed).dequantize(packed, dtype, columns)


def expand(w: Packed, dtype: torch.dtype) -> Tensor:
    return _backend_reading(w).expand(w, dtype)


def gather_rows(w: Packed, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return _backend_reading(w).gather_rows(w, indices, dtype)


def fake_quantize(
    x: Tensor, format: Format, rule: str, global_scale: Tensor | None, rotation: int | None
) -> tuple[Tensor, Tensor]:
    return get_backend(x.device).fake_quantize(x, format, rule, global_scale, rotation)


def drop_clipped(dy: Tensor, clipped: Tensor, rotation: int | None) -> Tensor:
    return get_backend(dy.device).drop_clipped(dy, clipped, rotation)


def fence(packed: Packed) -> None:
    """Launches a trivial kernel, after weights have been written.

    With PDL the GEMM prefetches weights before `griddepcontrol.wait`, so it would race with a writer just
    before it.
    """
    if packed.layout is FRAGMENT or (packed.format.is_fp8 and packed.codes.is_cuda):
        packed.codes.new_zeros(1)


def copy(packed: Packed, device: torch.device) -> Packed:
    """Returns a copy on any device, which shares no memory with the original."""
    if device != packed.device:
        source = to_portable(packed)
        codes, scales = source.codes.to(device), source.scales.to(device)
        global_scale, corrections = (
            None if part is None else part.to(device) for part in (source.global_scale, source.corrections)
        )
        return from_portable(codes, scales, source.format, global_scale, source.rotation, corrections)
    return copy_by(torch.clone, packed)


def copy_by(clone: Callable[[Tensor], Tensor], packed: Packed) -> Packed:
    """Returns a copy on the same device, made by calling `clone` on each part, largest first."""
    fence(result := packed.with_parts(clone))
    return result


def copy_into(target: Packed, source: Packed) -> None:
    """Overwrites `target`, in place wherever shapes allow, so that a captured graph sees the new values."""
    if source.device != target.device:
        source = copy(source, target.device)
    held = target.tensors
    fits = {name: checks.broadcasts(part.shape, held[name].shape) for name, part in source.tensors.items()}
    cuda_graphs.check_copy(target, source, all(fits.values()))
    if not all(fits.values()) and target.codes.is_cpu and target.codes.is_shared():
        raise RuntimeError("a tensor in shared memory has no room for more global scales than it had")
    for name, part in source.tensors.items():
        if fits[name]:
            held[name].copy_(part)
        else:
            setattr(target, name, part.clone())
    # Autograd saves the parts, and below a subclass's dispatch nothing else bumps their version counters.
    torch.autograd.graph.increment_version(held.values())
    target.exact_dtype, target.stamp = source.exact_dtype, None
    fence(target)
