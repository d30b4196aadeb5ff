"""compressed-tensors' way of naming layers: by name, by `re:` and a regular expression, or by class."""

from __future__ import annotations

import re

from fp4kit.checkpoints.documents import Section


def _spellings(layer: str) -> set[str]:
    """A config names layers as the model does, and a multimodal model's files may name them otherwise."""
    inner = layer.removeprefix("language_model.")
    moved = "model.language_model." + inner.removeprefix("model.")
    return {layer, f"model.{layer}"} | ({inner, moved} if inner != layer else set())


class Targets:
    def __init__(self, section: Section, key: str) -> None:
        patterns = section.strings(key)
        self.names = {pattern for pattern in patterns if not pattern.startswith("re:")}
        try:
            self.expressions = [re.compile(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
        except re.error as error:
            raise section.refusal(key, f"must hold valid regular expressions ({error})") from error

    def name(self, layer: str) -> bool:
        """Whether they pick out this layer, other than by its class."""
        spellings = _spellings(layer)
        return bool(spellings & self.names) or any(
            expression.match(each) for expression in self.expressions for each in spellings
        )

    def include(self, layer: str, is_linear: bool = True) -> bool:
        return (is_linear and "Linear" in self.names) or self.name(layer)
