"""The fused kernels between a decoder's GEMMs. They mirror `reference/decode.py`, on contiguous tensors.

With PDL, each lets the next GEMM start at once and prefetch its weights.
"""

from fp4kit.kernels.decode.flash_attention import prefill_attention
from fp4kit.kernels.decode.flash_decoding import decode_attention
from fp4kit.kernels.decode.gemv import dense_linear
from fp4kit.kernels.decode.norm import add_rms_norm
from fp4kit.kernels.decode.router import topk_softmax

__all__ = ["add_rms_norm", "decode_attention", "dense_linear", "prefill_attention", "topk_softmax"]
