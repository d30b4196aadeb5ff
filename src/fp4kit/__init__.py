"""MXFP4 and NVFP4 quantisation and matrix multiplication for PyTorch."""

from fp4kit import compat, extras
from fp4kit._version import __version__
from fp4kit.dispatch import Explanation, SlowPathWarning
from fp4kit.ops import explain, fake_quantize, linear, quantize
from fp4kit.tensor import FP4Tensor

__all__ = [
    "Explanation",
    "FP4Tensor",
    "SlowPathWarning",
    "__version__",
    "compat",
    "explain",
    "extras",
    "fake_quantize",
    "linear",
    "quantize",
]
