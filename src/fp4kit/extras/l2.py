"""Keeps chosen tensors in the GPU's L2 cache, through CUDA's access policy windows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.environment import find_device
from fp4kit.kernels.l2.ledger import Ledger
from fp4kit.kernels.l2.window import Window, cover, extent, share_of
from fp4kit.tensor import PackedTensor

# The same alignment as cudaMalloc's, which is enough for any kernel.
ARENA_ALIGNMENT = 256
LYING_APART = "a stream has one window, and these bytes lie apart; copy them into an arena"


@dataclass(frozen=True)
class Placement:
    """What a call to `L2Cache` really did. It is true if the call set a window."""

    # The window as read back from the driver, or None if the stream's window was not changed.
    window: Window | None
    # For each tensor, the share of its bytes that is pinned, or streamed.
    shares: tuple[float, ...]
    # Why less was pinned than was asked for, if it was.
    reason: str = ""

    def __bool__(self) -> bool:
        return self.window is not None

    @property
    def pinned_bytes(self) -> int:
        return self.window.pinned_bytes if self.window else 0


@functools.cache
def _ledger_of(device: torch.device) -> Ledger | str:
    """Returns the device's ledger, or the reason why it has no L2 control."""
    if device.type != "cuda" or torch.version.hip:
        return "only an NVIDIA GPU's L2 can be controlled"
    try:
        from fp4kit.kernels.l2.driver import Driver
    except ImportError as error:
        return f"cuda-bindings cannot be imported ({error})"
    driver = Driver(device.index)
    return Ledger(driver) if driver.max_persisting else f"{device} cannot set aside any of its L2"


def _parts(tensor: Tensor) -> list[Tensor]:
    """Returns the plain tensors that hold this tensor's bytes, the largest first."""
    parts = tensor._packed.tensors.values() if isinstance(tensor, PackedTensor) else [tensor]
    return sorted((part for part in parts if part.numel()), key=lambda part: -part.nbytes)


def _share(window: Window, parts: list[Tensor]) -> float:
    return sum(share_of(part, window) * part.nbytes for part in parts) / (
        sum(part.nbytes for part in parts) or 1
    )


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ARENA_ALIGNMENT


def _check_tensors(tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise ValueError("give at least one tensor, got none")
    for index, tensor in enumerate(tensors):
        checks.dense_tensor(tensor, f"tensor {index}")


def _check_stream(stream: object) -> None:
    if stream is not None and not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream must be a torch.cuda.Stream, got {type(stream).__name__}")


class L2Cache:
    """Controls a GPU's L2 cache. As a context manager, it restores everything that it changed.

    A stream has one window, so each call replaces the last one's on that stream. Where nothing can be
    pinned, as on a CPU, the calls change nothing and say so.

    Attributes:
        size: the L2's bytes.
        max_persisting: the most that can be pinned, by all streams together.
        max_window: the longest range of addresses that a window can cover.
    """

    def __init__(self, device: torch.device | str | int | None = None) -> None:
        name = None if device is None else f"cuda:{device}" if isinstance(device, int) else str(device)
        self.device = find_device(name)
        is_gpu = self.device.type == "cuda"
        self.size: int = torch.cuda.get_device_properties(self.device).L2_cache_size if is_gpu else 0
        self._ledger = _ledger_of(self.device)
        driver = self._ledger.driver if isinstance(self._ledger, Ledger) else None
        self.max_persisting, self.max_window = (
            (driver.max_persisting, driver.max_window) if driver else (0, 0)
        )
        # A window covers addresses, so keep the tensors alive or their addresses could pass to others.
        self._held: dict[int, Sequence[Tensor]] = {}

    def __enter__(self) -> L2Cache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reset()

    def pin(
        self, *tensors: Tensor, hit_ratio: float = 1.0, stream: torch.cuda.Stream | None = None
    ) -> Placement:
        """Makes the stream's kernels keep these tensors in the L2, as far as they fit.

        Args:
            tensors: in falling priority. The window goes to the first, and takes in each later one
                that lies next to it in memory; see `arena`.
            hit_ratio: the share of the window's lines to pin.
            stream: by default the current one. A CUDA graph keeps the window that it was captured under.
        """
        return self._place(tensors, "persisting", checks.fraction(hit_ratio, "hit_ratio"), stream)

    def set_streaming(self, *tensors: Tensor, stream: torch.cuda.Stream | None = None) -> Placement:
        """Marks tensors that are read once, to be evicted first. Like `pin`, it takes the stream's window."""
        return self._place(tensors, "streaming", 1.0, stream)

    def window(self, stream: torch.cuda.Stream | None = None) -> Window:
        """Returns the stream's window, as the driver reports it."""
        _check_stream(stream)
        if isinstance(self._ledger, str):
            return Window()
        with torch.cuda.device(self.device):
            return self._ledger.driver.window(self._handle(stream))

    def reset(self) -> None:
        """Waits for the streams that were used, and restores their windows and the device's limit."""
        if isinstance(self._ledger, Ledger):
            with torch.cuda.device(self.device), self._ledger.lock:
                self._ledger.release(self)
        self._held.clear()

    @staticmethod
    def arena(*tensors: Tensor) -> list[Tensor]:
        """Returns contiguous copies that are adjacent in memory, so that one window can cover them all."""
        _check_tensors(tensors)
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise ValueError(f"an arena is on one device, got tensors on {' and '.join(sorted(devices))}")
        sizes = (part.nbytes for tensor in tensors for part in _parts(tensor))
        free = torch.empty(sum(map(_aligned, sizes)), dtype=torch.uint8, device=tensors[0].device)

        def moved(part: Tensor) -> Tensor:
            nonlocal free
            place, free = free[: part.nbytes], free[_aligned(part.nbytes) :]
            return place.view(part.dtype).view(part.shape).copy_(part.detach())

        return [
            type(each)(dispatch.copy_by(moved, each._packed), each.dtype)
            if isinstance(each, PackedTensor)
            else moved(each)
            for each in tensors
        ]

    def _handle(self, stream: torch.cuda.Stream | None) -> int:
        stream = torch.cuda.current_stream(self.device) if stream is None else stream
        if stream.device != self.device:
            raise ValueError(f"this is the L2 of {self.device}, but the stream is on {stream.device}")
        return stream.cuda_stream

    def _place(
        self, tensors: Sequence[Tensor], policy: str, hit_ratio: float, stream: torch.cuda.Stream | None
    ) -> Placement:
        _check_tensors(tensors)
        _check_stream(stream)
        declined = functools.partial(Placement, None, (0.0,) * len(tensors))
        if isinstance(ledger := self._ledger, str):
            return declined(ledger)
        handle = self._handle(stream)
        local = [_parts(tensor) if tensor.device == self.device else [] for tensor in tensors]
        if not any(local):
            return declined(f"no tensor has any bytes on {self.device}")
        if hit_ratio == 0:
            return declined("hit_ratio is 0")

        with torch.cuda.device(self.device), ledger.lock:
            most_bytes = self.max_window
            if policy == "persisting":
                # With a higher hit ratio, the pinned lines would evict each other.
                most_bytes = min(most_bytes, int(ledger.room_for(handle) / hit_ratio))
            if not most_bytes:
                return declined("none of the L2 is left to set aside")
            extents = [extent(part) for parts in local for part in parts]
            ledger.set_window(self, handle, Window(*cover(extents, most_bytes), hit_ratio, policy))
            window = ledger.driver.window(handle)
        self._held[handle] = tensors

        reasons = [] if all(local) else [f"a tensor has no bytes on {self.device}"]
        if any(start < window.address or stop > window.address + window.nbytes for start, stop in extents):
            reasons.append(f"only {most_bytes} bytes fit" if window.nbytes == most_bytes else LYING_APART)
        return Placement(window, tuple(_share(window, parts) for parts in local), "; ".join(reasons))
