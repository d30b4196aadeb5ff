"""Whole models. Only `hf/` imports transformers, and nothing imports that until it is needed."""

from fp4kit.models.files import load_model, save_model
from fp4kit.models.generating import generate
from fp4kit.models.quantize import quantize_model
from fp4kit.models.sharding import shard_model

__all__ = ["generate", "load_model", "quantize_model", "save_model", "shard_model"]
