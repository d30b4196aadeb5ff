"""Turns a user's data into windows of tokens. The `datasets` library reads the files."""

from fp4kit.models.texts.records import FIELDS
from fp4kit.models.texts.source import FOR_CALIBRATION, FOR_EVALUATION, Source
from fp4kit.models.texts.windows import all_windows, padded_batches, read_windows, window_for

__all__ = [
    "FIELDS",
    "FOR_CALIBRATION",
    "FOR_EVALUATION",
    "Source",
    "all_windows",
    "padded_batches",
    "read_windows",
    "window_for",
]
