"""FireEcho's L2 manager."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.extras import L2Cache, Placement


class L2CacheManager:
    """Each method says whether it took effect, and `placement` has the details. With no GPU, none does."""

    def __init__(self, device: int | str | torch.device = 0) -> None:
        self._cache = L2Cache(device if torch.cuda.is_available() else "cpu")
        self.l2_size, self.max_persisting = self._cache.size, self._cache.max_persisting
        self.placement: Placement | None = None

    def _record(self, placement: Placement) -> bool:
        self.placement = placement
        return bool(placement)

    def pin(self, tensor: Tensor, hit_ratio: float = 1.0, stream: torch.cuda.Stream | None = None) -> bool:
        return self._record(self._cache.pin(tensor, hit_ratio=hit_ratio, stream=stream))

    def set_streaming(self, tensor: Tensor, stream: torch.cuda.Stream | None = None) -> bool:
        return self._record(self._cache.set_streaming(tensor, stream=stream))

    def configure_inference(
        self,
        embedding: Tensor | None = None,
        attention_weights: Tensor | None = None,
        kv_cache: Tensor | None = None,
        stream: torch.cuda.Stream | None = None,
    ) -> bool:
        """Pins the first that is given, and with it those of the rest that lie next to it in memory."""
        given = [tensor for tensor in (embedding, attention_weights, kv_cache) if tensor is not None]
        return bool(given) and self._record(self._cache.pin(*given, stream=stream))

    def reset(self) -> bool:
        """Restores the streams' windows and the device's limit."""
        self._cache.reset()
        self.placement = None
        return self.max_persisting > 0
