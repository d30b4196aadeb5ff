"""Packed versions of other libraries' subclasses of `Linear` and `Embedding`, which keep their methods."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fp4kit.nn.embedding import Embedding
from fp4kit.nn.linear import Linear


@functools.cache
def fp4_subclass(own: type, keeps_forward: bool) -> Any:
    """Returns a class that derives from both. If `own` keeps its forward, `super()` there is fp4kit's."""

    def reduce(layer: Any, protocol: object) -> tuple[Any, ...]:
        return _unpickle, (own, keeps_forward), layer.__getstate__()

    packed = Embedding if issubclass(own, torch.nn.Embedding) else Linear
    bases = (own, packed) if keeps_forward else (packed, own)
    return type(own.__name__, bases, {"__module__": bases[0].__module__, "__reduce_ex__": reduce})


def _unpickle(own: type, keeps_forward: bool) -> Any:
    """Makes an empty layer. Pickles name this function and its module, so neither can change."""
    return object.__new__(fp4_subclass(own, keeps_forward))
