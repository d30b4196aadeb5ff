"""Checkpoints as other libraries write and read them. Nothing here needs transformers."""

from fp4kit.checkpoints.entries import Checkpoint, Entry, Scheme
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.reading import load_tensors, open_checkpoint

__all__ = ["Checkpoint", "CheckpointError", "Entry", "Scheme", "load_tensors", "open_checkpoint"]
