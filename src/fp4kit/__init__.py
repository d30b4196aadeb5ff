"""MXFP4 and NVFP4 quantisation and GEMM for PyTorch."""

from fp4kit import compat, extras, nn
from fp4kit._version import __version__
from fp4kit.checkpoints import CheckpointError, load_tensors
from fp4kit.core.environment import SlowPathWarning
from fp4kit.dispatch import Explanation
from fp4kit.models import (
    FP4Config,
    convert_qat,
    dequantize_model,
    empty_cache,
    generate,
    load_model,
    prepare_qat,
    quantize_model,
    register,
    save_model,
    shard_model,
)
from fp4kit.nn.warm_up import warm_up
from fp4kit.ops import explain, fake_quantize, grouped_linear, linear, quantize
from fp4kit.tensor import FP4Tensor, FP8Tensor

__all__ = [
    "CheckpointError",
    "Explanation",
    "FP4Config",
    "FP4Tensor",
    "FP8Tensor",
    "SlowPathWarning",
    "__version__",
    "compat",
    "convert_qat",
    "dequantize_model",
    "empty_cache",
    "explain",
    "extras",
    "fake_quantize",
    "generate",
    "grouped_linear",
    "linear",
    "load_model",
    "load_tensors",
    "nn",
    "prepare_qat",
    "quantize",
    "quantize_model",
    "register",
    "save_model",
    "shard_model",
    "warm_up",
]
