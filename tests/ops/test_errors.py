"""Bad input gets an error that names the cause and the value."""

import math

import pytest
import torch

from fp4kit import FP4Tensor, explain, linear, quantize

X = torch.ones(2, 48)
W = quantize(torch.ones(4, 48))
ROTATED = quantize(torch.ones(4, 48), rotation=16)
CODES, SCALES = W.codes, W.scales


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(X, "mxfp4"), ValueError, "block size 32, got K = 48"),
        (lambda: quantize(X[:, :24]), ValueError, "block size 16, got K = 24"),
        (lambda: quantize(X, "int4"), ValueError, "format must be .* got 'int4'"),
        (lambda: quantize(X, None), ValueError, "format must be .* got None"),
        (lambda: quantize(X, scale_rule="floor"), ValueError, "'absmax'.* got 'floor'"),
        (lambda: quantize(X.double()), TypeError, "got torch.float64"),
        (lambda: quantize(X.numpy()), TypeError, "got ndarray"),
        (lambda: quantize(X.to_sparse()), TypeError, "got a torch.sparse_coo"),
        (lambda: quantize(X[0, 0]), ValueError, "got a scalar"),
        (lambda: quantize(W), TypeError, "already nvfp4"),
        (lambda: quantize(X[:1].expand(2**30 + 1, 48)), ValueError, r"at most 2\^30, got shape \[1073741825"),
        (lambda: quantize(X[:, :32], "mxfp4", global_scale=2), ValueError, "no global scale, got .* 2"),
        (lambda: quantize(X, global_scale=0), ValueError, "positive and finite in fp32, got 0.0"),
        (lambda: quantize(X, global_scale=math.nan), ValueError, "got nan"),
        (lambda: quantize(X, global_scale=1e60), ValueError, r"got 1e\+60"),
        (lambda: quantize(X, global_scale=torch.tensor([[1], [-2]])), ValueError, "got -2.0"),
        (lambda: quantize(X, global_scale=torch.ones(2)), ValueError, r"to \[2, 1\], got shape \[2\]"),
        (lambda: quantize(X, global_scale="1"), TypeError, "got str"),
        (lambda: FP4Tensor(X, torch.float32), TypeError, "fp4kit.quantize"),
        (lambda: FP4Tensor.from_packed(CODES.int(), SCALES, "nvfp4"), TypeError, "codes .* got torch.int32"),
        (
            lambda: FP4Tensor.from_packed(CODES, SCALES.view(torch.float8_e8m0fnu), "nvfp4"),
            TypeError,
            "e4m3fn, got .*e8m0",
        ),
        (lambda: FP4Tensor.from_packed(CODES, SCALES[:, :2], "nvfp4"), ValueError, r"\[4, 3\], got \[4, 2\]"),
        (lambda: FP4Tensor.from_packed(CODES, SCALES, "mxfp4"), ValueError, "block size 32, got K = 48"),
        (lambda: FP4Tensor.from_packed(CODES, SCALES.to("meta"), "nvfp4"), ValueError, "scales are on meta"),
        (lambda: FP4Tensor.from_packed(CODES, SCALES, "nvfp4", global_scale=-1), ValueError, "got -1.0"),
        (lambda: W.dequantize(torch.int8), TypeError, "got torch.int8"),
        (lambda: W.double(), TypeError, "got torch.float64"),
        (lambda: W.clone().copy_(quantize(X)), ValueError, r"same format and shape, got .*\[2, 48\]"),
        (lambda: linear(X, X), TypeError, "w must be an FP4Tensor .* got Tensor"),
        (lambda: linear(W, W, activations="fp8"), ValueError, "already nvfp4, got activations='fp8'"),
        (lambda: linear(W, W, input_scale=2.0), ValueError, "scales of its own, got input_scale=2.0"),
        (lambda: linear(W, ROTATED), ValueError, "w's rotation=16, got rotation=None"),
        (lambda: W.clone().copy_(ROTATED), ValueError, "same rotation, got .*rotation=16"),
        (lambda: quantize(X, rotation=8), ValueError, "16, 32, 64, 128 or None, got 8"),
        (lambda: quantize(X, rotation=16.0), ValueError, "got 16.0"),
        (lambda: quantize(X, rotation=32), ValueError, "multiple of the rotation 32, got K = 48"),
        (lambda: FP4Tensor.from_packed(CODES, SCALES, "nvfp4", rotation=True), ValueError, "got True"),
        (lambda: linear(X, W, activations="fp8", input_scale=1.0), ValueError, "got activations='fp8'"),
        (lambda: linear(X.long(), W), TypeError, "got torch.int64"),
        (lambda: linear(X[:, :32], W), ValueError, r"\[\.\.\., 48\] .* got \[2, 32\]"),
        (lambda: explain(X[0, 0], W), ValueError, r"got \[\]"),
        (lambda: linear(X[:1].expand(2**30 + 1, 48), W), ValueError, r"at most 2\^30 rows"),
        (lambda: linear(X, quantize(X[None])), ValueError, r"matrix .* got shape \[1, 2, 48\]"),
        (lambda: linear(X.to("meta"), W), ValueError, "x is on meta, but w is on cpu"),
        (lambda: linear(X, W, torch.ones(5)), ValueError, r"\[4\], got \[5\]"),
        (lambda: linear(X, W, 1.0), TypeError, "bias must be a torch.Tensor, got float"),
        (lambda: linear(X, W, torch.ones(4, device="meta")), ValueError, "bias is on meta"),
        (lambda: linear(X, W, activations="int8"), ValueError, "activations.* got 'int8'"),
        (lambda: linear(X, W, activations="mxfp4"), ValueError, "block size 32, got K = 48"),
        (
            lambda: linear(X, W, input_scale=1.0),
            ValueError,
            "needs activations='nvfp4', got activations=None",
        ),
        (lambda: linear(X, W, activations="nvfp4", input_scale=0), ValueError, "positive.* got 0"),
        (lambda: linear(X, W, activations="nvfp4", input_scale=torch.tensor(-1.0)), ValueError, "got -1.0"),
        (
            lambda: linear(X, W, activations="nvfp4", input_scale=torch.ones(2)),
            ValueError,
            r"got shape \[2\]",
        ),
        (lambda: linear(X, W, out_dtype=torch.int32), TypeError, "out_dtype .* got torch.int32"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
