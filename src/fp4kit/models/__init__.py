"""Quantises, loads, saves, shards, trains and runs models. Only `hf/` imports transformers, and lazily."""

from fp4kit.models.api import generate, load_model, save_model
from fp4kit.models.decoding.kept import empty_cache
from fp4kit.models.dequantize import dequantize_model
from fp4kit.models.pretrained import register
from fp4kit.models.quantize import quantize_model
from fp4kit.models.recipe import FP4Config
from fp4kit.models.sharding import shard_model
from fp4kit.models.training import convert_qat, prepare_qat

__all__ = [
    "FP4Config",
    "convert_qat",
    "dequantize_model",
    "empty_cache",
    "generate",
    "load_model",
    "prepare_qat",
    "quantize_model",
    "register",
    "save_model",
    "shard_model",
]
