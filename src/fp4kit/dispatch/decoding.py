"""The kernels between a decoder's products on a platform, each with its self-check."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from fp4kit.dispatch import self_check
from fp4kit.dispatch.platforms import Platform
from fp4kit.dispatch.trials import Noise, Trial
from fp4kit.reference import decode
from fp4kit.reference.decode import AttentionLayer, DecodeState


def _for_attend(
    noise: Noise, q: Tensor, k: Tensor, v: Tensor, heads: AttentionLayer, context: DecodeState
) -> tuple[Any, ...]:
    return (
        noise(q),
        noise(k),
        noise(v),
        heads._replace(keys=noise(heads.keys), values=noise(heads.values)),
        context,
    )


def _all_noise(noise: Noise, *arguments: Any) -> list[Any]:
    return [noise(each) if isinstance(each, Tensor) else each for each in arguments]


TRIALS = {
    "decode_attention": Trial(decode.decode_attention, _for_attend, outputs=(3,)),
    **{
        name: Trial(getattr(decode, name), _all_noise)
        for name in ("fused_add_rms_norm", "silu_and_mul", "router_logits", "topk_softmax")
    },
}


@functools.cache
def kernels_for(platform: Platform) -> Any:
    """It has the functions of `reference.decoding`. None, if the platform runs no Triton."""
    if platform.gpu is None or platform.family == "cpu":
        return None
    return SimpleNamespace(**self_check.all_checked(platform, "fp4kit.kernels.decode", TRIALS, platform.gpu))
