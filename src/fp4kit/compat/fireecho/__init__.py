"""The interface of FireEcho's `cutlass_kernels.py`. Weights are [K, N] here, the transpose of fp4kit's."""

from fp4kit.compat.fireecho.benchmarks import benchmark_fp4_vs_fp16, benchmark_tma_vs_cublas
from fp4kit.compat.fireecho.dense import tma_attention, tma_gqa_attention, tma_matmul
from fp4kit.compat.fireecho.gemm import mxfp4_gemm, mxfp4_gemm_legacy, nvfp4_gemm
from fp4kit.compat.fireecho.l2 import L2CacheManager
from fp4kit.compat.fireecho.weights import (
    MXFP4Weights,
    NativeMXFP4,
    NVFP4Weights,
    quantize_to_mxfp4,
    quantize_to_nvfp4,
)

FP4Weights = NVFP4Weights
fp4_gemm = nvfp4_gemm
quantize_to_fp4 = quantize_to_nvfp4

__all__ = [
    "FP4Weights",
    "L2CacheManager",
    "MXFP4Weights",
    "NVFP4Weights",
    "NativeMXFP4",
    "benchmark_fp4_vs_fp16",
    "benchmark_tma_vs_cublas",
    "fp4_gemm",
    "mxfp4_gemm",
    "mxfp4_gemm_legacy",
    "nvfp4_gemm",
    "quantize_to_fp4",
    "quantize_to_mxfp4",
    "quantize_to_nvfp4",
    "tma_attention",
    "tma_gqa_attention",
    "tma_matmul",
]
