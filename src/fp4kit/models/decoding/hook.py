"""Puts the fast loop under transformers' `generate`.

`generate` prepares the inputs, the logits processors and the stopping criteria, and then calls `_sample` for
greedy search or sampling. Wrapping that one method leaves every argument to transformers.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp4kit.core.environment import warn_once
from fp4kit.models.decoding.loop import Conversation, Unsupported
from fp4kit.models.wrapping import Stock, once_needed, wrap
from fp4kit.nn.state import FP4Module

_MODULE = "transformers.generation.utils"


@dataclass
class _Request:
    """A call of `fp4kit.generate`."""

    model: Any
    conversation: Conversation | None
    # Why it did not take the fast loop, or None if it did.
    reason: str | None = "the fast loop has only greedy search and sampling, with no beams or assistant"


_request: contextvars.ContextVar[_Request | None] = contextvars.ContextVar("request", default=None)


@functools.cache
def _wrap_sample(utils: Any) -> None:
    wrap(utils.GenerationMixin, "_sample", _sample)


def _sample(stock: Stock, model: Any, *args: Any, **options: Any) -> Any:
    # An assistant model, or a logits processor, may generate inside the call that was asked for.
    if (request := _request.get()) and not any(each is model for each in request.model.modules()):
        request = None
    if request is None and not any(isinstance(each, FP4Module) for each in model.modules()):
        return stock(model, *args, **options)
    from fp4kit.models.hf.generate import sample

    is_asked, conversation, reason = request is not None, request.conversation if request else None, None
    try:
        result = sample(model, is_asked, conversation, *args, **options)
    except Unsupported as unsupported:
        reason = str(unsupported)
    if request is not None:
        request.reason = reason
    # By now the exception has let go of any decoder's memory.
    return result if reason is None else stock(model, *args, **options)


def generate(
    model: Any, inputs: Tensor | None, options: dict[str, Any], conversation: Conversation | None = None
) -> Any:
    """Runs `model.generate` on the fast loop, for a dense model too. On a GPU, it warns if it cannot."""
    if utils := sys.modules.get(_MODULE):
        _wrap_sample(utils)
    token = _request.set(request := _Request(model, conversation))
    try:
        result = model.generate(inputs=inputs, **options)
    finally:
        _request.reset(token)
    if request.reason is not None and model.device.type == "cuda":
        warn_once(f"generate is using transformers' slower loop, because {request.reason}")
    return result


once_needed(_MODULE, _wrap_sample)
