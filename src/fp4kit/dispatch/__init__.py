"""Device, format, layout and shape to the kernel that runs, and the reason why."""

from fp4kit.dispatch.packing import (
    copy,
    copy_into,
    dequantize,
    from_portable,
    quantize,
    quantize_into,
    to_portable,
)
from fp4kit.dispatch.platforms import Platform, SlowPathWarning, platform_of
from fp4kit.dispatch.product import Explanation, explain, linear

__all__ = [
    "Explanation",
    "Platform",
    "SlowPathWarning",
    "copy",
    "copy_into",
    "dequantize",
    "explain",
    "from_portable",
    "linear",
    "platform_of",
    "quantize",
    "quantize_into",
    "to_portable",
]
