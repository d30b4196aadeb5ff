"""Recognises draft layers, which engines use for multi-token prediction. fp4kit only copies them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

# The keys by which a config counts them.
_COUNT = re.compile(r"num_nextn_predict_layers|mtp_num_\w*layers|num_mtp_(layers|modules)")
_NAMED = re.compile(r"(.*\.)?(mtp|nextn|draft)(_\w+)?\..*")
_NUMBERED = re.compile(r"(?:.*?\.)?layers\.(\d{1,9})\..*")


def counts(config: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each section of the config that claims draft layers, with the key that counts them."""
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            yield from ((section, key) for key, count in section.items() if count and _COUNT.fullmatch(key))


def is_draft(name: str, config: Mapping[str, Any]) -> bool:
    """Returns whether the tensor is a draft layer's: by its name, or as it follows the model's last layer."""
    if _NAMED.fullmatch(name):
        return True
    if not (match := _NUMBERED.fullmatch(name)):
        return False
    depths = (section.get("num_hidden_layers") for section, _ in counts(config))
    return any(isinstance(depth, int) and int(match[1]) >= depth for depth in depths)
