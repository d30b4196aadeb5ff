"""A stream's L2 access policy window, and how to place one over tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

# torch's allocator rounds sizes up to this, so tensors that are closer have nothing between them.
ADJACENT_BYTES = 512


@dataclass(frozen=True)
class Window:
    """The one range of addresses that a stream's kernels treat specially in the L2."""

    address: int = 0
    nbytes: int = 0
    # The share of the range that gets `policy`. The rest gets `miss_policy`.
    hit_ratio: float = 0.0
    # "persisting" lines are evicted last, "streaming" ones first, and others are "normal".
    policy: str = "normal"
    miss_policy: str = "normal"

    @property
    def pinned_bytes(self) -> int:
        return round(self.nbytes * self.hit_ratio) if self.policy == "persisting" else 0


def extent(tensor: Tensor) -> tuple[int, int]:
    """Returns the address range that a tensor spans, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * (tensor.numel() > 0)


def share_of(tensor: Tensor, window: Window) -> float:
    """Returns the fraction of the tensor that gets the window's policy."""
    start, stop = extent(tensor)
    inside = min(stop, window.address + window.nbytes) - max(start, window.address)
    return window.hit_ratio * inside / (stop - start) if inside > 0 else 0.0


def cover(extents: Iterable[tuple[int, int]], most_bytes: int) -> tuple[int, int]:
    """Returns the address and size of a range that starts as the first extent and absorbs adjacent ones."""
    (low, high), *others = extents
    high = min(high, low + most_bytes)
    for start, stop in others:
        if start - high < ADJACENT_BYTES and low - stop < ADJACENT_BYTES:
            high = max(high, min(stop, low + most_bytes))
            low = min(low, max(start, high - most_bytes))
    return low, high - low
