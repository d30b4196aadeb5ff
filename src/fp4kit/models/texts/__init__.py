"""Reads as much of a user's text file as is needed, from bytes to characters, documents and tokens."""

from fp4kit.models.texts.source import check_readable
from fp4kit.models.texts.windows import padded_batches, read_windows, window_for

__all__ = ["check_readable", "padded_batches", "read_windows", "window_for"]
