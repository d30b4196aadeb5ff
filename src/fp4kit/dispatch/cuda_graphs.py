"""Keeps a weight valid for the user's CUDA graphs, which hold its addresses and a choice of kernel."""

from __future__ import annotations

import gc
import weakref

import torch

from fp4kit.core.packed import ExactDtype, Packed

# The graphs of `generate`, which checks for itself whether the weights have changed.
own: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


def any_alive() -> bool:
    """Whether the user holds a graph. torch keeps no list, so this search takes tens of milliseconds."""
    graphs = (each for each in gc.get_referrers(torch.cuda.CUDAGraph) if type(each) is torch.cuda.CUDAGraph)
    return any(graph not in own for graph in graphs)


def is_capturing(device_index: int) -> bool:
    """Whether the current stream is capturing. The default stream never is, and is cheap to rule out."""
    return (
        bool(torch._C._cuda_getCurrentRawStream(device_index)) and torch._C._cuda_isCurrentStreamCapturing()
    )


def record_capture(packed: Packed, needed: ExactDtype) -> None:
    """Records that a graph has captured a kernel which needs the weight to have this `ExactDtype`."""
    # Stored on the codes, because an operator gets the parts and not the `Packed`.
    attributes = vars(packed.codes)
    attributes["_captured_exact_dtype"] = max(int(needed), attributes.get("_captured_exact_dtype", -1))


def check_copy(target: Packed, source: Packed, is_in_place: bool) -> None:
    """Raises if copying `source` into `target` would make a live graph compute a wrong result."""
    needed = vars(target.codes).get("_captured_exact_dtype")
    if needed is None or (is_in_place and source.exact_dtype >= needed) or not any_alive():
        return
    cause = (
        "block scales that its kernel cannot dequantise"
        if is_in_place
        else "more global scales than it reads"
    )
    raise RuntimeError(
        f"a CUDA graph has captured this tensor, and the new values have {cause}; "
        "delete the graph first, or assign a new tensor, and capture again"
    )
