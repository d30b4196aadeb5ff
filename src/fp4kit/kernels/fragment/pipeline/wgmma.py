"""wgmma with the weights in registers and x in shared memory.

Its width is any multiple of 8, where a Gluon tensor's is a power of two. So the sums are a tuple of
bands [n, 16], which one instruction takes side by side.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment.pipeline.tile import PipelineTile

# A descriptor's high word: 128-byte swizzle, and 1024 bytes from one eight rows to the next.
_SWIZZLED = 1 << 30 | 1024 >> 4


@gluon.constexpr_function
def band_layout(tile: PipelineTile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, 16, 16])


@gluon.constexpr_function
def _multiply_text(bands: int, operands: int, dtype: gl.dtype) -> str:
    """A thread has eight sums in each band, and four registers of each operand."""
    name = "bf16" if dtype == gl.bfloat16 else "f16"
    sums = ", ".join(f"${index}" for index in range(8 * bands))
    # The sums come out and go in. Then come the operands, and eight copies of x.
    first_operand, x = 16 * bands, 16 * bands + 4 * operands
    lines = ["{ .reg .b64 x;", "wgmma.fence.sync.aligned;"]
    for operand in range(operands):
        weights = ", ".join(f"${first_operand + 4 * operand + index}" for index in range(4))
        lines += [
            f"mov.b64 x, {{${x}, {_SWIZZLED}}}; add.u64 x, x, {operand * 32 >> 4};",
            f"wgmma.mma_async.sync.aligned.m64n{16 * bands}k16.f32.{name}.{name}",
            f"  {{{sums}}}, {{{weights}}}, x, 1, 1, 1, 0;",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 2; }"])


@gluon.constexpr_function
def _constraints(bands: int, other_registers: int) -> str:
    sums = range(8 * bands)
    return ",".join([*("=f" for _ in sums), *map(str, sums), *"r" * other_registers])


@gluon.jit
def zeros(BANDS: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for _band in gl.static_range(BANDS):
        sums += (gl.full([TILE.block_n, 16], 0, gl.float32, band_layout(TILE)),)
    return sums


@gluon.jit
def describe(address: gl.tensor) -> gl.tensor:
    """The low word of the descriptor for x at this address, to which offsets add in units of 16 bytes."""
    return (address & 0x3FFFF) >> 4


@gluon.jit
def multiply(sums: gl.tuple, operands: gl.tuple, x: gl.tensor) -> gl.tuple:
    """Starts adding the operands times x's next columns. It returns once two such batches are left running.

    The tensor cores go on reading their operands, so the next batch needs registers of its own.
    """
    return gl.inline_asm_elementwise(
        _multiply_text(len(sums), len(operands), operands[0].dtype),
        _constraints(len(sums), 4 * len(operands) + 8),
        sums + operands + (x,),
        [band.dtype for band in sums],
        False,
        8,
    )


@gluon.jit
def wait(sums: gl.tuple) -> gl.tuple:
    return gl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0;",
        _constraints(len(sums), 0),
        sums,
        [band.dtype for band in sums],
        False,
        8,
    )
