"""Inline PTX for what Gluon lacks, mostly under PTX's own names. Shared addresses are plain 32-bit integers.

Gluon's own barriers and copies fix the number of stages and the size of each copy at compile time, put a
CTA-wide barrier around each arrival, and cannot reach another CTA's shared memory.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _constraints(types: gl.tuple_type) -> str:
    return ",".join(["=r", *({gl.int64: "l", gl.int1: "b"}.get(type, "r") for type in types.types)])


@gluon.jit
def execute(TEXT: gl.constexpr, operands: gl.tuple) -> None:
    """Runs instructions in every thread. The operands are integers or predicates, numbered from $1."""
    gl.inline_asm_elementwise("{ " + TEXT + "; }", _constraints(operands.type), operands, gl.int32, False, 1)


@gluon.jit
def evaluate(TEXT: gl.constexpr) -> gl.tensor:
    """Runs instructions that have no operands, and returns what they leave in this thread's $0."""
    return gl.inline_asm_elementwise("{ " + TEXT + "; }", "=r", [], gl.int32, False, 1)


# --- Threads and warps


@gluon.jit
def tid() -> gl.tensor:
    return evaluate("mov.u32 $0, %tid.x")


@gluon.jit
def warp_in_warpgroup() -> gl.tensor:
    """Returns 0 to 3. The shuffle tells ptxas that the value is warp-uniform."""
    return evaluate("mov.u32 $0, %tid.x; bfe.u32 $0, $0, 5, 2; shfl.sync.idx.b32 $0, $0, 0, 31, -1")


@gluon.jit
def elect_one() -> gl.tensor:
    """Returns true in one lane of each warp."""
    return evaluate(".reg .pred one; elect.sync _|one, -1; selp.u32 $0, 1, 0, one") != 0


@gluon.jit
def warp_uniform(value: gl.tensor) -> gl.tensor:
    """Returns lane 0's value, which tells ptxas that the result is warp-uniform."""
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def shfl_idx_quad(word: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    """Broadcasts one lane's word within each group of four lanes."""
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [word, LANE], gl.int32, False, 1)


@gluon.jit
def shfl_bfly(word: gl.tensor, MASK: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 0x1F, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [word, MASK], gl.int32, False, 1)


@gluon.jit
def bar_warp_sync() -> None:
    evaluate("bar.warp.sync -1")


@gluon.jit
def bar_sync() -> None:
    evaluate("bar.sync 0")


@gluon.jit
def warpgroup() -> gl.tensor:
    return warp_uniform(tid() >> 7)


@gluon.jit
def bar_sync_warpgroup() -> None:
    """Synchronises a consumer warpgroup, on a barrier above those that Triton uses."""
    execute("bar.sync $1, 128", (8 + warpgroup(),))


@gluon.jit
def griddepcontrol_launch_dependents() -> None:
    """PDL: lets the next kernel start, and run up to its own wait, while this one runs."""
    evaluate("griddepcontrol.launch_dependents")


@gluon.jit
def griddepcontrol_wait() -> None:
    """PDL: waits until the previous kernel has finished and its writes are visible."""
    evaluate("griddepcontrol.wait")


# --- Bits, and pairs of 16-bit floats in an int32

# Multiplying by this copies a number into both halves.
HALVES = gl.constexpr(0x00010001)
SIGNS = gl.constexpr(0x80008000 - (1 << 32))


@gluon.jit
def opaque(word: gl.tensor) -> gl.tensor:
    """Returns the word, which LLVM then keeps whole instead of redoing part of its arithmetic in a loop."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [word], gl.int32, True, 1)


@gluon.jit
def rotate_right(word: gl.tensor, bits: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "shf.r.wrap.b32 $0, $1, $1, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [word, bits], gl.int32, True, 1)


@gluon.jit
def lop3_select(MASK: gl.constexpr, where_set: gl.tensor, elsewhere: gl.tensor) -> gl.tensor:
    """Selects bit by bit in one instruction. The compiler would distribute later masks over both sides."""
    TEXT: gl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE4;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [where_set, elsewhere, MASK], gl.int32, True, 1)


@gluon.jit
def prmt(low: gl.tensor, high: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Permutes bytes. Each of the selector's low four nibbles picks one, or with 8 added, its sign."""
    TEXT: gl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [low, high, selector], gl.int32, True, 1)


@gluon.jit
def dp2a(halves: gl.tensor, word: gl.tensor, addend: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """Adds the dot product of two 16-bit integers and the word's "lo" or "hi" two bytes."""
    TEXT: gl.constexpr = "dp2a." + WHICH + ".u32.u32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [halves, word, addend], gl.int32, True, 1)


@gluon.jit
def cvt_e4m3x4(values: gl.tuple) -> gl.tensor:
    """Rounds four fp32 values to the bytes of a word, lowest first, and saturates."""
    TEXT: gl.constexpr = (
        "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=r,f,f,f,f", values, gl.int32, True, 1)


@gluon.jit
def min_f16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Returns the minimum of each half. It suits small integers too, which sort like fp16 subnormals."""
    return gl.inline_asm_elementwise("min.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def abs_f16x2(pair: gl.tensor) -> gl.tensor:
    """Returns the magnitude of each half, for free: it becomes a modifier on the next instruction."""
    return gl.inline_asm_elementwise("abs.f16x2 $0, $1;", "=r,r", [pair], gl.int32, True, 1)


@gluon.jit
def abs_bf16x2(pair: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("abs.bf16x2 $0, $1;", "=r,r", [pair], gl.int32, True, 1)


@gluon.jit
def min_bf16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("min.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def max_bf16x2(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def fma_bf16x2(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], gl.int32, True, 1)


@gluon.constexpr_function
def _mul_text(dtype: gl.dtype, result: str, a: str, b: str) -> str:
    if dtype == gl.float16:
        return f"mul.rn.f16x2 {result}, {a}, {b};"
    # Ampere has no bf16 multiply, and adding minus zero changes nothing.
    return f"{{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 {result}, {a}, {b}, zero; }}"


@gluon.jit
def mul_x2(a: gl.tensor, b: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(_mul_text(DTYPE, "$0", "$1", "$2"), "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.constexpr_function
def _broadcast_half(half: int, instruction: str) -> str:
    # The moves cost nothing: a multiply can read one half of a register twice.
    return (
        f"{{ .reg .b16 h0, h1; .reg .b32 both; mov.b32 {{h0, h1}}, $2; mov.b32 both, {{h{half}, h{half}}};"
        f"{instruction} }}"
    )


@gluon.jit
def mul_x2_by_half(pair: gl.tensor, factors: gl.tensor, HALF: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Multiplies both elements of the pair by one half of `factors`."""
    TEXT: gl.constexpr = _broadcast_half(HALF, _mul_text(DTYPE, "$0", "$1", "both"))
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [pair, factors], gl.int32, True, 1)


@gluon.jit
def fma_x2_by_half(
    pair: gl.tensor, factors: gl.tensor, HALF: gl.constexpr, addend: gl.tensor, DTYPE: gl.constexpr
) -> gl.tensor:
    FMA: gl.constexpr = "fma.rn.f16x2" if DTYPE == gl.float16 else "fma.rn.bf16x2"
    TEXT: gl.constexpr = _broadcast_half(HALF, FMA + " $0, $1, both, $3;")
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [pair, factors, addend], gl.int32, True, 1)


@gluon.jit
def unpack_x2(pair: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Splits a pair along a new last axis. It costs nothing, since an MMA takes one register again."""
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (gl.int16, gl.int16), True, 1
    )
    return gl.join(even, odd).to(DTYPE, bitcast=True)


@gluon.jit
def unpack_e4m3x4(word: gl.tensor) -> gl.tensor:
    """Splits a word's bytes along a new last axis, for free as `unpack_x2` does."""
    even = gl.join(word.to(gl.int8), (word >> 16).to(gl.int8))
    odd = gl.join((word >> 8).to(gl.int8), (word >> 24).to(gl.int8))
    return gl.join(even, odd).reshape(*word.shape, 4).to(gl.float8e4nv, bitcast=True)


@gluon.constexpr_function
def _mma_text(dtype: gl.dtype) -> str:
    kind = "bf16" if dtype == gl.bfloat16 else "f16"
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands}"


@gluon.jit
def mma_m16n8k16(a: gl.tuple, b: gl.tuple, acc: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """Runs one MMA on each lane's own registers: four pairs of A, two of B, and four fp32 sums."""
    CONSTRAINTS: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    return gl.inline_asm_elementwise(
        _mma_text(DTYPE), CONSTRAINTS, a + b + acc, (gl.float32, gl.float32, gl.float32, gl.float32), False, 1
    )


# --- Loads and stores


@gluon.jit
def smem_base() -> gl.tensor:
    return evaluate("mov.u32 $0, global_smem")


@gluon.jit
def ld_shared_u8(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.u8 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@gluon.jit
def ld_shared_u16(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@gluon.jit
def ld_shared_b32(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@gluon.jit
def ld_shared_v2(address: gl.tensor) -> gl.tuple:
    TEXT: gl.constexpr = "ld.shared.v2.b32 {$0, $1}, [$2];"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r", [address], (gl.int32, gl.int32), False, 1)


@gluon.jit
def st_shared_v2(address: gl.tensor, first: gl.tensor, second: gl.tensor, mask: gl.tensor) -> None:
    TEXT: gl.constexpr = "@$4 st.shared.v2.b32 [$1], {$2, $3};"
    gl.inline_asm_elementwise(TEXT, "=r,r,r,r,b", [address, first, second, mask], gl.int32, False, 1)


@gluon.jit
def st_shared_v4(address: gl.tensor, words: gl.tuple) -> None:
    execute("st.shared.v4.b32 [$1], {$2, $3, $4, $5}", (address, words[0], words[1], words[2], words[3]))


@gluon.jit
def _load_four(TEXT: gl.constexpr, address: gl.tensor) -> gl.tuple:
    CONSTRAINTS: gl.constexpr = "=r,=r,=r,=r,l" if address.dtype == gl.int64 else "=r,=r,=r,=r,r"
    return gl.inline_asm_elementwise(
        TEXT, CONSTRAINTS, [address], (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
    )


@gluon.jit
def ld_shared_v4(address: gl.tensor) -> gl.tuple:
    return _load_four("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", address)


@gluon.jit
def ld_global_v4(address: gl.tensor) -> gl.tuple:
    return _load_four("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", address)


@gluon.jit
def ld_global_v4_or_zeros(address: gl.tensor, mask: gl.tensor, IS_READ_ONCE: gl.constexpr) -> gl.tuple:
    """Loads 16 bytes. What is read once and never written stays out of L1, and leaves L2 first."""
    TEXT: gl.constexpr = _masked_load_text(IS_READ_ONCE)
    return gl.inline_asm_elementwise(
        TEXT, "=r,=r,=r,=r,l,b", [address, mask], (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
    )


@gluon.constexpr_function
def _masked_load_text(is_read_once: bool) -> str:
    zeros = "".join(f"mov.b32 ${word}, 0; " for word in range(4))
    load = "@$5 ld.global" + ".nc.L1::no_allocate" * is_read_once + "{hint}.v4.b32 {$0, $1, $2, $3}, [$4]"
    return "{ " + zeros + _with_policy(load, is_read_once) + "; }"


@gluon.jit
def ldmatrix_x4(address: gl.tensor) -> gl.tuple:
    """Loads four 8x8 matrices from shared memory. Each lane gives the address of a 16-byte row.

    Lane 4r + c gets word c of rows r, 8 + r, 16 + r and 24 + r.
    """
    return _load_four("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", address)


@gluon.jit
def stmatrix_x4_trans(address: gl.tensor, values: gl.tensor) -> None:
    """Stores a warp's four 8x8 matrices of 16 bits, transposed. Each lane gives the address of a row."""
    TEXT: gl.constexpr = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r" + ",r" * 12, [values, address], gl.int16, False, 8)


@gluon.jit
def ld_shared_f32x2(addresses: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "ld.shared.v2.f32 {$0, $1}, [$2];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,r,r", [addresses], gl.float32, False, 2)


@gluon.jit
def ld_shared_f32x4(addresses: gl.tensor) -> gl.tensor:
    """Loads each four consecutive registers of an fp32 tensor from the first one's address."""
    TEXT: gl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,=f,=f,r,r,r,r", [addresses], gl.float32, False, 4)


@gluon.jit
def ld_global_f32x4(addresses: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,=f,=f,l,l,l,l", [addresses], gl.float32, False, 4)


@gluon.jit
def st_global_f32x4(addresses: gl.tensor, values: gl.tensor) -> None:
    TEXT: gl.constexpr = "st.global.cg.v4.f32 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,f,f,f,f,l,l,l,l", [values, addresses], gl.int32, False, 4)


@gluon.jit
def copy_shared_to_global_16(target: gl.tensor, source: gl.tensor, mask: gl.tensor) -> None:
    # Without the zeros, ptxas would keep these registers' old values alive through the whole kernel.
    execute(
        ".reg .b64 a, b; mov.b64 a, 0; mov.b64 b, 0; @$3 ld.shared.v2.b64 {a, b}, [$2];"
        "@$3 st.global.v2.b64 [$1], {a, b}",
        (target, source, mask),
    )


@gluon.jit
def cp_async_4(target: gl.tensor, source: gl.tensor, mask: gl.tensor) -> None:
    TEXT: gl.constexpr = "@$3 cp.async.ca.shared.global [$1], [$2], 4;"
    gl.inline_asm_elementwise(TEXT, "=r,r,l,b", [target, source, mask], gl.int32, False, 1)


@gluon.constexpr_function
def _with_policy(copy: str, evicts_first: bool) -> str:
    """Fills in the place of a copy's `{hint}`, and adds the L2 policy as its last operand."""
    if not evicts_first:
        return copy.replace("{hint}", "")
    create = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
    return create + copy.replace("{hint}", ".L2::cache_hint") + ", policy"


@gluon.jit
def cp_async_16(target: gl.tensor, source: gl.tensor, mask: gl.tensor, EVICTS_FIRST: gl.constexpr) -> None:
    """Copies 16 bytes to shared memory where `mask` is set, and prefetches their line into L2."""
    COPY: gl.constexpr = _with_policy(
        "@$3 cp.async.cg.shared.global{hint}.L2::128B [$1], [$2], 16", EVICTS_FIRST
    )
    gl.inline_asm_elementwise("{ " + COPY + "; }", "=r,r,l,b", [target, source, mask], gl.int32, False, 1)


@gluon.jit
def cp_async_16_zfill(target: gl.tensor, source: gl.tensor, mask: gl.tensor, is_zero: gl.tensor) -> None:
    """Copies 16 bytes to shared memory where `mask` is set, or writes zeros where `is_zero` is too."""
    TEXT: gl.constexpr = "@$3 cp.async.cg.shared.global [$1], [$2], 16, $4;"
    gl.inline_asm_elementwise(TEXT, "=r,r,l,b,b", [target, source, mask, is_zero], gl.int32, False, 1)


@gluon.jit
def cp_async_commit_group() -> None:
    evaluate("cp.async.commit_group")


@gluon.jit
def cp_async_wait_group(PENDING: gl.constexpr) -> None:
    evaluate(gl.constexpr(f"cp.async.wait_group {PENDING}"))


# --- Hopper: mbarriers and TMA


@gluon.jit
def mbarrier_init(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    execute("mbarrier.init.shared::cta.b64 [$1], $2", (barrier, arrivals))


@gluon.jit
def fence_mbarrier_init() -> None:
    """Makes new barriers visible to TMA and to the cluster."""
    evaluate("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta")


@gluon.jit
def mbarrier_arrive_warp(barrier: gl.tensor) -> None:
    """Arrives once for the whole warp."""
    execute(".reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared::cta.b64 _, [$1]", (barrier,))


@gluon.jit
def mbarrier_arrive_warp_if_nonzero(barrier: gl.tensor) -> None:
    """Arrives unless the address is 0. It uses a predicate and no branch, so it can sit between wgmmas."""
    execute(
        ".reg .pred one; elect.sync _|one, -1; setp.ne.and.u32 one, $1, 0, one;"
        "@one mbarrier.arrive.shared::cta.b64 _, [$1]",
        (barrier,),
    )


@gluon.jit
def mbarrier_arrive_expect_tx(barrier: gl.tensor, size: gl.tensor) -> None:
    execute("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2", (barrier, size))


@gluon.jit
def mbarrier_wait(barrier: gl.tensor, phase: gl.tensor) -> None:
    """Spins until this phase completes. `bra.uni` lets the outer loop stay in uniform registers."""
    execute(
        ".reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;"
        "@!done bra.uni again",
        (barrier, phase),
    )


@gluon.jit
def mbarrier_test_wait(barrier: gl.tensor, phase: gl.tensor) -> gl.tensor:
    """Returns whether this phase has completed, without waiting. The vote makes that warp-uniform."""
    TEXT: gl.constexpr = (
        "mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2; vote.sync.all.pred $0, $0, -1;"
    )
    return gl.inline_asm_elementwise(TEXT, "=b,r,r", [barrier, phase], gl.int1, False, 1)


@gluon.constexpr_function
def _cvta_param_text(symbols: gl.constexpr, name: str) -> str:
    return f"cvta.param.u64 $0, {symbols.symbol(name)};"


@gluon.jit
def prefetch_tensormap(SYMBOLS: gl.constexpr, NAME: gl.constexpr) -> gl.tensor:
    """Prefetches the tensor map in the kernel argument with this name, and returns its address."""
    address = gl.inline_asm_elementwise(_cvta_param_text(SYMBOLS, NAME), "=l", [], gl.int64, True, 1)
    execute("prefetch.tensormap [$1]", (address,))
    return address


@gluon.jit
def tma_load_2d(
    target: gl.tensor,
    tensor_map: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    barrier: gl.tensor,
    EVICTS_FIRST: gl.constexpr = False,
) -> None:
    """Copies one box to shared memory. Elements past the matrix's edges arrive as zeros."""
    COPY: gl.constexpr = (
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes{hint}"
        " [$1], [$2, {$3, $4}], [$5]"
    )
    execute(_with_policy(COPY, EVICTS_FIRST), (target, tensor_map, column, row, barrier))


@gluon.jit
def tma_load_3d(
    target: gl.tensor, tensor_map: gl.tensor, matrix: gl.tensor, row: gl.tensor, barrier: gl.tensor
) -> None:
    """Copies one box of whole rows from a stack of matrices."""
    execute(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [$1], [$2, {0, $3, $4}], [$5]",
        (target, tensor_map, row, matrix, barrier),
    )


@gluon.jit
def fence_proxy_async() -> None:
    """Makes this thread's writes to shared memory visible to TMA."""
    evaluate("fence.proxy.async.shared::cta")


@gluon.jit
def tma_store_2d(
    tensor_map: gl.tensor, row: gl.tensor, column: gl.tensor, source: gl.tensor, mask: gl.tensor
) -> None:
    """Has one lane start copying a box from shared memory. Elements past the matrix's edges are dropped."""
    execute(
        ".reg .pred one; elect.sync _|one, -1; and.pred one, one, $5;"
        "@one cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$4]",
        (tensor_map, column, row, source, mask),
    )


@gluon.jit
def tma_store_wait_read() -> None:
    """Waits until TMA has read all that this thread told it to store."""
    evaluate("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0")


# --- Hopper: clusters


@gluon.jit
def cluster_size() -> gl.tensor:
    return evaluate("mov.u32 $0, %cluster_nctarank")


@gluon.jit
def cluster_rank() -> gl.tensor:
    return evaluate("mov.u32 $0, %cluster_ctarank")


@gluon.jit
def mapa(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """Returns the same shared address in another CTA of the cluster."""
    TEXT: gl.constexpr = "mapa.shared::cluster.u32 $0, $1, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [address, rank], gl.int32, True, 1)


@gluon.jit
def cluster_arrive_relaxed() -> None:
    """Arrives without ordering memory, since a release would wait for the whole memory system."""
    evaluate("barrier.cluster.arrive.relaxed.aligned")


@gluon.jit
def cluster_wait() -> None:
    evaluate("barrier.cluster.wait.aligned")


@gluon.jit
def st_async_f32x4(addresses: gl.tensor, values: gl.tensor, barrier: gl.tensor) -> None:
    """Stores to another CTA's shared memory. Its barrier counts the bytes, so no fence is needed."""
    gl.inline_asm_elementwise(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$8], {$4, $5, $6, $7}, [$12];",
        "=r,=r,=r,=r,f,f,f,f,r,r,r,r,r,r,r,r",
        [values, addresses, barrier],
        gl.int32,
        False,
        4,
    )


# --- Hopper: wgmma, with A in registers and B in shared memory
# wgmma's N is any multiple of 8, but a Gluon tensor's sides are powers of two. So the accumulator is a
# tuple of bands of 16 columns, which one instruction takes side by side.

# A descriptor's high word: 128-byte swizzle, and 1024 bytes from one group of eight rows to the next.
_DESCRIPTOR_HIGH = 1 << 30 | 1024 >> 4
_WGMMA_TYPES = {"bf16": "k16.f32.bf16.bf16", "fp16": "k16.f32.f16.f16", "fp8e4nv": "k32.f32.e4m3.e4m3"}


@gluon.constexpr_function
def _wgmma_text(bands: int, fragments: int, dtype: gl.dtype, pending: int) -> str:
    """Returns the PTX of one group of wgmmas.

    A thread has eight accumulator registers in each band, and four registers of each A fragment.
    """
    acc = ", ".join(f"${index}" for index in range(8 * bands))
    # The operands are the accumulator as output and as input, the fragments, and eight copies each of B's
    # word and of `accumulates`.
    # An FP8 fragment lists each register twice.
    copies = 2 if dtype.is_fp8() else 1
    first_a, b = 16 * bands, 16 * bands + 4 * copies * fragments
    # Only 16-bit wgmmas say whether B is transposed.
    modifiers = "1, 1" if dtype.is_fp8() else "1, 1, 0"
    lines = [f"{{ .reg .b64 b; .reg .pred adds; setp.ne.b32 adds, ${b + 8}, 0;", "wgmma.fence.sync.aligned;"]
    for fragment in range(fragments):
        a = ", ".join(f"${first_a + (4 * fragment + index) * copies}" for index in range(4))
        lines += [
            f"mov.b64 b, {{${b}, {_DESCRIPTOR_HIGH}}}; add.u64 b, b, {fragment * 32 >> 4};",
            f"wgmma.mma_async.sync.aligned.m64n{16 * bands}{_WGMMA_TYPES[dtype.name]}",
            f"  {{{acc}}}, {{{a}}}, b, {1 if fragment else 'adds'}, {modifiers};",
        ]
    return "\n".join(
        [*lines, "wgmma.commit_group.sync.aligned;", f"wgmma.wait_group.sync.aligned {pending}; }}"]
    )


@gluon.constexpr_function
def _wgmma_constraints(bands: int, other_registers: int) -> str:
    acc = range(8 * bands)
    return ",".join([*("=f" for _ in acc), *map(str, acc), *"r" * other_registers])


@gluon.jit
def wgmma_descriptor(address: gl.tensor) -> gl.tensor:
    """Returns the low word of B's descriptor. Offsets are added to it in units of 16 bytes."""
    return (address & 0x3FFFF) >> 4


@gluon.jit
def wgmma_group(
    acc: gl.tuple,
    fragments: gl.tuple,
    descriptor: gl.tensor,
    accumulates: gl.tensor,
    DTYPE: gl.constexpr,
    PENDING: gl.constexpr,
) -> gl.tuple:
    """Issues and commits one wgmma per A fragment, along K, and waits until at most PENDING groups are left.

    wgmma reads its A registers after it is issued, so the next group needs registers of its own. Unless
    `accumulates` is set, the group starts from zero.
    """
    return gl.inline_asm_elementwise(
        _wgmma_text(len(acc), len(fragments), DTYPE, PENDING),
        _wgmma_constraints(len(acc), fragments[0].dtype.primitive_bitwidth // 4 * len(fragments) + 16),
        acc + fragments + (descriptor, gl.to_tensor(accumulates).to(gl.int32)),
        [band.dtype for band in acc],
        False,
        8,
    )


@gluon.jit
def wgmma_wait_all(acc: gl.tuple) -> gl.tuple:
    TEXT: gl.constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(
        TEXT, _wgmma_constraints(len(acc), 0), acc, [band.dtype for band in acc], False, 8
    )
