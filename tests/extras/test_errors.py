"""Bad input to the extras gets an error that names the cause and the value."""

import math

import pytest
import torch

from fp4kit import fake_quantize, linear, quantize
from fp4kit.extras import L2Cache, ResidualTensor, attention, matmul, quantize_residual, residual_linear

X = torch.ones(2, 48)
W, R = quantize(X), quantize_residual(X)
Q = torch.ones(1, 4, 3, 8)
CACHE = L2Cache("cpu")


def packed(corrections):
    return ResidualTensor.from_packed(R.codes, R.scales, corrections)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fake_quantize(X, "mxfp4"), ValueError, "block size 32, got K = 48"),
        (lambda: fake_quantize(X, "nvfp4+fp8"), ValueError, r"got 'nvfp4\+fp8'"),
        (lambda: fake_quantize(X, "nvfp4", scale_rule="even"), ValueError, "got 'even'"),
        (lambda: fake_quantize(X, "nvfp4", rotation=32), ValueError, "rotation 32, got K = 48"),
        (lambda: fake_quantize(X, "nvfp4", global_scale=-1), ValueError, "got -1.0"),
        (lambda: fake_quantize(X, "nvfp4", global_scale=torch.zeros(2, 1)), ValueError, "got 0.0"),
        (lambda: fake_quantize(W, "nvfp4"), TypeError, "already nvfp4"),
        (lambda: quantize_residual(X[:, :24]), ValueError, "block size 16, got K = 24"),
        (lambda: quantize_residual(R), TypeError, r"already nvfp4\+fp8"),
        (lambda: residual_linear(X, W), TypeError, "ResidualTensor .* got FP4Tensor"),
        (
            lambda: residual_linear(W, R),
            TypeError,
            r"x is nvfp4, which cannot be multiplied by a weight in nvfp4\+fp8",
        ),
        (lambda: residual_linear(X[:, :32], R), ValueError, r"got \[2, 32\]"),
        (lambda: residual_linear(X, R, R), TypeError, "bias must not be quantised"),
        (lambda: linear(X, R), TypeError, "FP4Tensor .* got ResidualTensor"),
        (lambda: linear(R, W), TypeError, r"x is nvfp4\+fp8"),
        (lambda: W.clone().copy_(R), ValueError, "same format and shape, got ResidualTensor"),
        (lambda: packed(R.corrections[:1]), ValueError, r"\[2, 48\], got \[1, 48\]"),
        (lambda: packed(X), TypeError, "corrections .* got torch.float32"),
        (lambda: packed(R.corrections.to("meta")), ValueError, "corrections are on meta"),
        (lambda: packed(R.corrections | 0x7F), ValueError, "got 96 that are NaN"),
        (lambda: matmul(X, X), ValueError, r"got \[2, 48\] and \[2, 48\]"),
        (lambda: matmul(X, X.T[None]), ValueError, r"and \[1, 48, 2\]"),
        (lambda: matmul(X, X.T.half()), TypeError, "got torch.float32 and torch.float16"),
        (lambda: matmul(X.int(), X.T.int()), TypeError, "a must be .* got torch.int32"),
        (lambda: matmul(X.T, W), TypeError, "b must not be quantised, got FP4Tensor"),
        (lambda: matmul(X, X.T.to("meta")), ValueError, "b is on meta"),
        (lambda: matmul(X, None), TypeError, "b must be a torch.Tensor, got NoneType"),
        (lambda: matmul(X[:1].expand(2**30 + 1, 48), X.T), ValueError, r"at most 2\^30"),
        (lambda: matmul(X, X.T, alpha="2"), TypeError, "alpha must be a number, got str"),
        (lambda: matmul(X, X.T, alpha=1e60), ValueError, r"finite in fp32, got 1e\+60"),
        (lambda: matmul(X, X.T, beta=math.nan, c=X), ValueError, "beta .* got nan"),
        (lambda: matmul(X, X.T, beta=2), ValueError, "beta=2.0 needs a c"),
        (lambda: matmul(X, X.T, beta=1, c=X), ValueError, r"to \[2, 2\], got shape \[2, 48\]"),
        (lambda: matmul(X, X.T, beta=1, c=X[0, 0].to("meta")), ValueError, "c is on meta"),
        (lambda: attention(Q[0], Q, Q), ValueError, r"q must be .* got shape \[4, 3, 8\]"),
        (lambda: attention(Q, Q[:, :3], Q[:, :3]), ValueError, "multiple of k's, got 4 and 3"),
        (lambda: attention(Q, Q[:, :0], Q[:, :0]), ValueError, "got 4 and 0"),
        (lambda: attention(Q, Q, Q[:, :2]), ValueError, r"got \[1, 4, 3, 8\] and \[1, 2, 3, 8\]"),
        (lambda: attention(Q, Q[..., :4], Q), ValueError, r"same batch and dim, got .* \[1, 4, 3, 4\]"),
        (lambda: attention(Q, Q, Q.half()), TypeError, "v is torch.float16"),
        (lambda: attention(Q, Q.to("meta"), Q), ValueError, "k is on meta"),
        (lambda: attention(Q, Q[:, :, :2], Q[:, :, :2], is_causal=True), ValueError, "3 queries and 2 keys"),
        (lambda: attention(Q, Q, Q, dropout_p=1.5), ValueError, "from 0 to 1, got 1.5"),
        (lambda: attention(Q, Q, Q, scale=math.inf), ValueError, "scale .* got inf"),
        (lambda: L2Cache("tpu"), ValueError, "got 'tpu'"),
        (lambda: L2Cache(99), ValueError, "no device 'cuda:99'"),
        (lambda: CACHE.pin(), ValueError, "at least one tensor"),
        (lambda: CACHE.pin(X, 0.5), TypeError, "tensor 1 must be a torch.Tensor, got float"),
        (lambda: CACHE.pin(X, hit_ratio=1.5), ValueError, "hit_ratio must be from 0 to 1, got 1.5"),
        (lambda: CACHE.pin(X, stream=0), TypeError, "stream must be .* got int"),
        (lambda: L2Cache.arena(X, X.to("meta")), ValueError, "on cpu and meta"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
