"""Quantises, loads, saves, shards and runs whole models. Only `hf/` imports transformers, and only lazily."""

from fp4kit.models.api import generate, load_model, save_model
from fp4kit.models.quantize import quantize_model
from fp4kit.models.sharding import shard_model

__all__ = ["generate", "load_model", "quantize_model", "save_model", "shard_model"]
