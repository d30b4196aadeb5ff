"""The single instructions that decoding is made of. A "pair" is two 16-bit floats in an int32."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Times this, a number lands in both halves.
HALVES = gl.constexpr(0x00010001)
SIGNS = gl.constexpr(0x80008000 - (1 << 32))
# The bits in which a code reads as its value times 2^-126.
BF16_CODES = gl.constexpr(0x81C081C0 - (1 << 32))


@gluon.jit
def from_lane(word: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    """Within each four adjacent lanes."""
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [word, LANE], gl.int32, False, 1)


@gluon.jit
def from_partner(word: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """From the lane whose number differs in this bit."""
    TEXT: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 0x1F, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [word, BIT], gl.int32, False, 1)


@gluon.jit
def rotate_right(word: gl.tensor, bits: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "shf.r.wrap.b32 $0, $1, $1, $2;", "=r,r,r", [word, bits], gl.int32, True, 1
    )


@gluon.jit
def select(MASK: gl.constexpr, where_set: gl.tensor, elsewhere: gl.tensor) -> gl.tensor:
    """Bit by bit, in one instruction. Left to itself, the compiler spreads later masks over both sides."""
    return gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", [where_set, elsewhere, MASK], gl.int32, True, 1
    )


@gluon.jit
def pick_bytes(low: gl.tensor, high: gl.tensor, PICKS: gl.constexpr) -> gl.tensor:
    """Each hexadecimal digit of PICKS names one of the eight bytes, or with 8 added, its sign."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, PICKS], gl.int32, True, 1
    )


@gluon.jit
def min_of_halves(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """As fp16. Small integers order as the subnormal numbers with their bits do."""
    return gl.inline_asm_elementwise("min.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def abs_of_halves(pair: gl.tensor) -> gl.tensor:
    """It costs nothing: the next instruction takes it as a flag."""
    return gl.inline_asm_elementwise("abs.f16x2 $0, $1;", "=r,r", [pair], gl.int32, True, 1)


@gluon.jit
def abs_of_bf16(pair: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("abs.bf16x2 $0, $1;", "=r,r", [pair], gl.int32, True, 1)


@gluon.jit
def min_of_bf16(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("min.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def max_of_bf16(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def multiply_add_bf16(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], gl.int32, True, 1
    )


@gluon.constexpr_function
def _multiply(dtype: gl.dtype, result: str, a: str, b: str) -> str:
    if dtype == gl.float16:
        return f"mul.rn.f16x2 {result}, {a}, {b};"
    # Ampere has no bf16 multiply, and adding minus zero changes nothing.
    return f"{{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 {result}, {a}, {b}, zero; }}"


@gluon.jit
def multiply_pairs(a: gl.tensor, b: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_multiply(DTYPE, "$0", "$1", "$2"), "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.constexpr_function
def _with_half(half: int, instruction: str) -> str:
    # The moves cost nothing: a multiply can read one half of a register twice.
    return (
        f"{{ .reg .b16 h0, h1; .reg .b32 both; mov.b32 {{h0, h1}}, $2; mov.b32 both, {{h{half}, h{half}}};"
        f"{instruction} }}"
    )


@gluon.jit
def multiply_by_half(
    pair: gl.tensor, factors: gl.tensor, HALF: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """Both elements of the pair times one half of `factors`."""
    TEXT: gl.constexpr = _with_half(HALF, _multiply(DTYPE, "$0", "$1", "both"))
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [pair, factors], gl.int32, True, 1)


@gluon.jit
def multiply_by_half_and_add(
    pair: gl.tensor, factors: gl.tensor, HALF: gl.constexpr, addend: gl.tensor, DTYPE: gl.constexpr
) -> gl.tensor:
    FMA: gl.constexpr = "fma.rn.f16x2" if DTYPE == gl.float16 else "fma.rn.bf16x2"
    TEXT: gl.constexpr = _with_half(HALF, FMA + " $0, $1, both, $3;")
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [pair, factors, addend], gl.int32, True, 1)


@gluon.jit
def elements_of(pair: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Appends an axis with the pair's two elements. An MMA takes them as one register again."""
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16, gl.int16), True, 1
    )
    return gl.join(even, odd).to(DTYPE, bitcast=True)
