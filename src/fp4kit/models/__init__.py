"""Quantises, loads, saves, shards and runs whole models. Only `hf/` imports transformers, and only lazily."""

from fp4kit.models.api import generate, load_model, save_model
from fp4kit.models.decoding.kept import empty_cache
from fp4kit.models.pretrained import register
from fp4kit.models.quantize import quantize_model
from fp4kit.models.recipe import FP4Config
from fp4kit.models.sharding import shard_model

__all__ = [
    "FP4Config",
    "empty_cache",
    "generate",
    "load_model",
    "quantize_model",
    "register",
    "save_model",
    "shard_model",
]
