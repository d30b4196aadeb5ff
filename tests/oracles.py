"""Right answers from ml_dtypes and fp64, sharing no code with fp4kit."""

import math

import ml_dtypes
import numpy as np
import torch

BLOCK = {"mxfp4": 32, "nvfp4": 16, "nvfp4+fp8": 16}
# For FP8, it is what the fast kernels need K to be a multiple of.
BLOCK |= {"fp8": 16, "fp8-1x128": 16}
RULES = [
    *[("mxfp4", rule) for rule in ("floor", "even", "ceil", "rceil", "search")],
    *[("nvfp4", rule) for rule in ("absmax", "four_over_six", "search")],
]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
L2_BOUND = {torch.bfloat16: 2e-3, torch.float16: 5e-4, torch.float32: 1e-4}
# Where a code and its correction are added in x's dtype: what that adds to c, and the L2 bound.
WEIGHT_ROUNDING = {torch.bfloat16: (2.0**-8, 3e-3), torch.float16: (2.0**-10, 5e-4), torch.float32: (0, 1e-4)}


def _table(size, dtype):
    return torch.from_numpy(np.arange(size, dtype=np.uint8).view(dtype).astype(np.float32))


ELEMENTS = _table(16, ml_dtypes.float4_e2m1fn)
SCALES = {"mxfp4": _table(256, ml_dtypes.float8_e8m0fnu), "nvfp4": _table(256, ml_dtypes.float8_e4m3fn)}


def cast(values, dtype):
    return torch.from_numpy(values.float().numpy().astype(dtype).astype(np.float32))


def nearest_element(values):
    return cast(values.clamp(-6, 6), ml_dtypes.float4_e2m1fn)


def nibbles(codes):
    return torch.stack((codes % 16, codes // 16), -1).flatten(-2)


def without_minus_zero(codes):
    codes = nibbles(codes.cpu())
    return codes.masked_fill(codes == 8, 0)


def decode(codes, scales, format, global_scale=None, corrections=None):
    """fp32 values, on the device of the bytes."""
    factors = SCALES[format].to(scales.device)[scales.long()]
    if global_scale is not None:
        factors = factors * global_scale
    elements = ELEMENTS.to(codes.device)[nibbles(codes).long()]
    if corrections is not None:
        elements += SCALES["nvfp4"].to(codes.device)[corrections.long()]
    return elements * factors.repeat_interleave(BLOCK[format], -1)


def decode_fp8(codes, scales, block_size=None):
    """fp64 values."""
    spread = scales.repeat_interleave(block_size, -1)[..., : codes.shape[-1]] if block_size else scales
    return SCALES["nvfp4"].to(codes.device)[codes.long()].double() * spread


def values_of(w):
    if getattr(w, "format", None) == "fp8":
        return decode_fp8(w.codes, w.scales, w.block_size)
    if hasattr(w, "corrections"):
        return decode(w.codes, w.scales, "nvfp4", w.global_scale, w.corrections)
    return decode(w.codes, w.scales, w.format, w.global_scale)


def values_in_fp8(w):
    """What the FP8 tensor cores make of a weight, in fp64. Here a row's unit comes from values, not bytes."""
    scales, elements = SCALES[w.format].to(w.device)[w.scales.long()].double(), ELEMENTS.to(w.device)
    blocks = elements[nibbles(w.codes).long()].unflatten(-1, (-1, BLOCK[w.format]))
    largest = scales.where(blocks.ne(0).any(-1), 0).amax(-1, keepdim=True)
    if w.format == "mxfp4":
        unit = largest.clamp(min=2.0**-120) / 64
    else:
        unit = 6 / 64.0 ** ((largest * 64 <= 448).double() + (largest * 64**2 <= 448))
    # E4M3 has three bits of mantissa, down to 2^-6.
    units = (blocks * scales[..., None]).flatten(-2) / unit
    step = (1 << (torch.frexp(units).exponent - 4).clamp(min=-9) + 9).double() / 512
    return (units / step).round() * step * unit * (1 if w.global_scale is None else w.global_scale.double())


def rounded_activations(x, format, input_scale=None):
    """What finite x means once quantised, in fp32."""
    if format == "fp8":
        scale = x.cpu().float().abs().amax(-1, keepdim=True) / 448
        scale = scale.masked_fill(scale == 0, 1)
        return (cast((x.cpu() / scale).clamp(-448, 448), ml_dtypes.float8_e4m3fn) * scale).to(x.device)
    blocks = x.cpu().float().unflatten(-1, (-1, BLOCK[format]))
    peak = blocks.abs().amax(-1, keepdim=True)
    if format == "mxfp4":
        mantissa, exponent = torch.frexp(peak)
        scale = torch.exp2((exponent - 3 + (mantissa >= 0.875)).clamp(min=-127).double()).float()
    else:
        outer = peak.amax(-2, keepdim=True) / 2688 if input_scale is None else torch.tensor(input_scale)
        outer = outer.masked_fill(outer == 0, 1)
        scale = cast((peak / (6 * outer)).clamp(2**-9, 448), ml_dtypes.float8_e4m3fn) * outer
    return (nearest_element(blocks / scale) * scale).flatten(-2).to(x.device)


def rotated(x, size):
    """In fp64, by the matrix itself."""
    index = torch.arange(size)
    signs = [[(-1) ** int(both).bit_count() for both in row] for row in index[:, None] & index]
    matrix = torch.tensor(signs, dtype=torch.float64, device=x.device) / size**0.5
    return (x.double().unflatten(-1, (-1, size)) @ matrix).flatten(-2)


def attended(q, k, v, scale, is_causal):
    """In fp64, with the last query level with the last key."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        queries, keys = (torch.arange(-length, 0, device=q.device) for length in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None], -torch.inf)
    return scores.softmax(-1) @ v


def relative_error(y, exact):
    return ((y.double() - exact).norm() / exact.norm()).item()


def assert_gemm(y, x, weight, bias=None, *, on_fp8_cores=False, rounds_weights=False):
    """Holds y to the documented bounds, element by element and, given enough elements, in L2."""
    weight_error, l2_bound = WEIGHT_ROUNDING[x.dtype] if rounds_weights else (0, 0)
    _assert_within(y, x, weight, bias, on_fp8_cores * 2.0**-6 + weight_error, l2_bound)


def _assert_within(y, x, weight, bias, added_to_c, l2_bound):
    x, weight = x.double(), weight.double()
    bias = x.new_zeros(()) if bias is None else bias.double()
    exact = x @ weight.T + bias
    assert y.shape == exact.shape
    info = torch.finfo(y.dtype)
    c = (x.shape[-1] + 8) * 2.0 ** (-23 if y.is_cuda else -24) + added_to_c
    summing = c * (x.abs() @ weight.abs().T + bias.abs())
    half_ulp = torch.exp2((exact.abs() + summing).clamp(min=info.tiny).log2().floor()) * info.eps / 2
    error = y.double() - exact
    wrong = ~(error.abs() <= half_ulp + summing)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {y.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}"
    )
    if y.numel() >= 2000:
        assert error.norm() <= max(L2_BOUND[y.dtype], l2_bound) * exact.norm()


def assert_w4a8(y, x, weight, bias=None, *, l2_bound=None):
    """Holds y to the bounds of W4A8 on the FP8 tensor cores, given both operands as they are rounded."""
    _assert_within(y, x, weight, bias, 1 / 3, l2_bound or math.hypot(L2_BOUND[y.dtype], 1.5e-3))


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_grouped(y, x, weights, ends, bias=None, check=assert_gemm):
    """Each expert's rows are held to the bounds of a GEMM, and the rest are zero."""
    assert y.shape == (len(x), weights.shape[1])
    first = 0
    for expert, end in enumerate(ends.tolist()):
        if first < end:
            check(y[first:end], x[first:end], weights[expert], None if bias is None else bias[expert])
        first = end
    assert not y[first:].any()


def gated(both, gating):
    """In fp64, with GELU by torch's own tanh form."""
    both, limit = both.double(), gating.limit
    gates, ups = (both[:, ::2], both[:, 1::2]) if gating.is_interleaved else both.chunk(2, 1)
    if gating.cubic:
        return torch.nn.functional.gelu(gates, approximate="tanh") * ups
    gates = gates.clamp(max=limit)
    return gates * (gating.alpha * gates).sigmoid() * (ups.clamp(-limit, limit) + gating.shift)


def mixture(x, chosen, shares, gate_up, down, gate_up_bias=None, down_bias=None, gating="silu"):
    """In fp64, with every expert run on every token."""
    both = x.double() @ gate_up.double().mT + (0 if gate_up_bias is None else gate_up_bias.double()[:, None])
    if gating == "silu":
        gates, ups = both.chunk(2, -1)
        hidden = gates / (1 + torch.exp(-gates)) * ups
    else:
        gates, ups = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        hidden = gates / (1 + torch.exp(-1.702 * gates)) * (ups + 1)
    outputs = hidden @ down.double().mT + (0 if down_bias is None else down_bias.double()[:, None])
    is_chosen = chosen == torch.arange(len(down), device=x.device)[:, None, None]
    return ((is_chosen * shares.double()).sum(-1, keepdim=True) * outputs).sum(0)
