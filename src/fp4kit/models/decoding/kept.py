"""What `generate` keeps between calls: a model's description, and idle decoders with their graphs."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fp4kit.dispatch import capture
from fp4kit.models.decoding.blocks import FusedModel
from fp4kit.models.decoding.decoder import Decoder
from fp4kit.models.decoding.survey import KEPT, Survey, survey

# The most that is kept for one model: decoders, their share of a GPU's memory, and their bytes on a CPU.
MAX_DECODERS = 8
GPU_SHARE = 1 / 32
CPU_BYTES = 512 << 20

# A finalizer may take it on a thread that holds it.
_lock = threading.RLock()
_all: weakref.WeakSet[Kept] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _max_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
    return CPU_BYTES


class Kept:
    """All that holds for one state of a model. It is an attribute of the model, and so is freed with it."""

    def __init__(self, model: Any, fused: FusedModel | None) -> None:
        self.fused, self.survey = fused, survey(model)
        # The least recently used comes first.
        self._idle: list[tuple[Hashable, Decoder]] = []
        # A model that moves or is cast frees its tensors' memory, and its caches should not outlive that.
        plain = (each for each in model.parameters() if type(each) is torch.nn.Parameter)
        if (first := next(plain, None)) is not None:
            clear = weakref.WeakMethod(self.clear)
            self._watch = weakref.ref(first.untyped_storage(), lambda _: (method := clear()) and method())
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets None in its place."""
        return type(None), ()

    def take(self, key: Hashable) -> Decoder | None:
        """Returns an idle decoder for the caller's sole use, if there is one."""
        with _lock:
            found = [pair for pair in self._idle if pair[0] == key][-1:]
            self._idle = [pair for pair in self._idle if pair not in found]
        return found[0][1] if found else None

    def put(self, key: Hashable, decoder: Decoder, device: torch.device) -> None:
        if decoder.nbytes > (limit := _max_bytes(device)):
            return
        with _lock:
            idle = [*self._idle, (key, decoder)][-MAX_DECODERS:]
            while sum(each.nbytes for _, each in idle) > limit:
                del idle[0]
            self._idle = idle

    def clear(self) -> None:
        """Frees the decoders. The next call describes the model afresh."""
        self._idle, self.fused, self.survey = [], None, self.survey._replace(fingerprint=[])


def kept_for(model: Any, describe: Callable[[Any, Survey], FusedModel | None]) -> Kept:
    """Returns what is kept for the model as it is now. `describe` may move weights, so threads take turns."""
    with _lock:
        now, kept = survey(model), vars(model).get(KEPT)
        if kept is None or (kept.survey.fingerprint, kept.survey.is_known) != (now.fingerprint, now.is_known):
            # The old caches are freed before any weight moves.
            vars(model)[KEPT] = kept = None
            vars(model)[KEPT] = kept = Kept(model, describe(model, now))
        return kept


def empty_cache() -> None:
    """Frees the KV caches and graphs that generating has kept, for every model.

    As with any tensor, torch then holds that GPU memory for reuse until `torch.cuda.empty_cache()`.
    """
    with _lock:
        for kept in list(_all):
            kept.clear()
    capture.release_pools()
