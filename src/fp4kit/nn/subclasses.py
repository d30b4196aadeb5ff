"""FP4 versions of other libraries' subclasses of `torch.nn.Linear`, which keep their methods."""

from __future__ import annotations

import functools
from typing import Any

from fp4kit.nn.linear import Linear


@functools.cache
def fp4_subclass(own: type, keeps_forward: bool) -> type[Linear]:
    """Returns a class that derives from both. If `own` keeps its forward, `super()` there is the FP4 GEMM."""

    def reduce(layer: Linear, protocol: object) -> tuple[Any, ...]:
        return _unpickle, (own, keeps_forward), layer.__getstate__()

    bases = (own, Linear) if keeps_forward else (Linear, own)
    return type(own.__name__, bases, {"__module__": bases[0].__module__, "__reduce_ex__": reduce})


def _unpickle(own: type, keeps_forward: bool) -> Linear:
    """Makes an empty layer. Pickles name this function and its module, so neither can change."""
    return object.__new__(fp4_subclass(own, keeps_forward))
