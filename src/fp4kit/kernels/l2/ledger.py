"""Tracks which owner changed which L2 setting, so that the changes can be undone in any order."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from fp4kit.kernels.l2.window import Window

if TYPE_CHECKING:
    from fp4kit.kernels.l2.driver import Driver


class Ledger:
    """One GPU's windows, by stream and owner. The streams share one limit, kept large enough for all."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        # Held from `room_for` until `set_window`.
        self.lock = threading.Lock()
        # For each stream, each owner's window. The last one is in force. The original window's owner is None.
        self._windows: dict[int, dict[object, Window]] = {}
        self._found_limit = 0

    def _pinned_bytes(self, but_for: int | None = None) -> int:
        streams = self._windows.keys() - {but_for}
        return sum(self.driver.window(stream).pinned_bytes for stream in streams)

    def room_for(self, stream: int) -> int:
        """Returns the bytes that this stream's window could pin."""
        most = self.driver.limit() if self.driver.is_capturing() else self.driver.max_persisting
        return max(0, most - self._pinned_bytes(but_for=stream))

    def _fit_limit(self) -> None:
        if not self.driver.is_capturing():
            self.driver.set_limit(
                min(self.driver.max_persisting, max(self._found_limit, self._pinned_bytes()))
            )

    def set_window(self, owner: object, stream: int, window: Window) -> None:
        if not self._windows:
            self._found_limit = self.driver.limit()
        found = self.driver.window(stream)
        self.driver.set_window(stream, window)
        windows = self._windows.setdefault(stream, {None: found})
        windows.pop(owner, None)
        windows[owner] = window
        self._fit_limit()

    def release(self, owner: object) -> None:
        streams = [stream for stream, windows in self._windows.items() if owner in windows]
        if not streams:
            return
        is_capturing = self.driver.is_capturing()
        is_last = all(windows.keys() <= {None, owner} for windows in self._windows.values())
        if is_capturing and is_last and self.driver.limit() != self._found_limit:
            raise RuntimeError("the L2's limit cannot be restored while a CUDA graph is being captured")
        for stream in streams:
            if not is_capturing:
                # Queued kernels still need the set-aside, and would pin their lines again.
                self.driver.synchronize(stream)
            windows = self._windows[stream]
            del windows[owner]
            self.driver.set_window(stream, next(reversed(windows.values())))
            if len(windows) == 1:
                del self._windows[stream]
        self._fit_limit()
        if not is_capturing:
            self.driver.release_lines()
