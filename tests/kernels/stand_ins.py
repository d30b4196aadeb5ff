"""What takes the place of a dot that neither the interpreter nor Hopper's emulation gets right."""

import triton
import triton.language as tl

from fp4kit.kernels import codecs
from fp4kit.kernels.gemm_scaled import dot_fp4 as real_dot


@triton.jit
def decoded(pairs, scales, FORMAT: tl.constexpr):
    pairs = pairs.to(tl.int32)
    codes = tl.join(pairs & 0xF, pairs >> 4).reshape(pairs.shape[0], 2 * pairs.shape[1])
    factors = codecs.decode_scale(scales.to(tl.int32), FORMAT)
    return codecs.apply_scales(codecs.decode_e2m1(codes), factors).to(tl.float16)


@triton.jit
def dot_fp4(w, w_scales, x, x_scales, acc, FORMAT: tl.constexpr):
    """Only NVFP4's is replaced, by a decode and a plain dot."""
    if FORMAT.scale_type == "e8m0":
        return real_dot(w, w_scales, x, x_scales, acc, FORMAT)
    else:
        return tl.dot(decoded(w, w_scales, FORMAT), decoded(x, x_scales, FORMAT).T, acc)


def install(gemm_scaled, monkeypatch):
    monkeypatch.setattr(gemm_scaled, "dot_fp4", dot_fp4)
    if not triton.knobs.runtime.interpret:
        return
    import pytest
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    if not hasattr(builder, "create_dot_scaled"):
        pytest.skip("this Triton's interpreter has no dot_scaled")
    plain_dot = builder.create_dot

    def widened(operand):
        """The interpreter would multiply a bf16's bits as an integer."""
        if operand.dtype != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype("uint32") << 16).view("float32"), tl.float32)

    monkeypatch.setattr(builder, "create_dot", lambda a, b, *rest: plain_dot(widened(a), widened(b), *rest))
