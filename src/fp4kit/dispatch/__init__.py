"""Device, format, layout and shape to the kernel that runs, and the reason why."""

from fp4kit.core.environment import SlowPathWarning
from fp4kit.dispatch.packing import (
    amax,
    copy,
    copy_by,
    copy_into,
    dequantize,
    from_portable,
    quantize,
    quantize_into,
    to_portable,
)
from fp4kit.dispatch.platforms import Platform, platform_of
from fp4kit.dispatch.product import Explanation, explain, linear
from fp4kit.dispatch.training import drop_clipped, fake_quantize

__all__ = [
    "Explanation",
    "Platform",
    "SlowPathWarning",
    "amax",
    "copy",
    "copy_by",
    "copy_into",
    "dequantize",
    "drop_clipped",
    "explain",
    "fake_quantize",
    "from_portable",
    "linear",
    "platform_of",
    "quantize",
    "quantize_into",
    "to_portable",
]
