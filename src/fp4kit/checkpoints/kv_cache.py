"""Recognises the scales of a quantised KV cache. fp4kit's own cache is 16-bit, so it only copies them."""

from __future__ import annotations

import re

_ATTENTION = r"(?P<attention>(.*\.)?\w*(attn|attention|mixer)\w*)\."
# compressed-tensors puts them on the attention module, and ModelOpt and Quark on its projections.
_SCALE = re.compile(_ATTENTION + r"(([kv]_proj\.)?(?P<of>[kv])_scale|(?P<of_output>[kv])_proj\.output_scale)")
_ANY = re.compile(
    _ATTENTION
    + r"((\w*proj\.|attn\.)?(q|k|v|kv|prob|prob_output)_(scale|zero_point)"
    + r"|[kv]_proj\.[kv]_bias|(q|k|v|qkv)_proj\.output_(scale|zero_point)|[qkv]_bmm_quantizer\._amax)"
)


def is_kv_cache_tensor(name: str) -> bool:
    return _ANY.fullmatch(name) is not None


def scale_of(name: str) -> tuple[str, str] | None:
    """Returns the attention module's name and "k" or "v", if `name` is the scale of its keys or values."""
    match = _SCALE.fullmatch(name)
    return (match["attention"], match["of"] or match["of_output"]) if match else None
