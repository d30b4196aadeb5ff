"""Reads and writes FP4 checkpoints in other libraries' formats, called dialects. It needs no transformers."""

from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.read import load_tensors, open_checkpoint
from fp4kit.checkpoints.weights import Checkpoint, Entry, Scheme

__all__ = ["Checkpoint", "CheckpointError", "Entry", "Scheme", "load_tensors", "open_checkpoint"]
