"""What Gluon has no name for: a single thread, plain shared addresses, and dependent launch."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _constraints(types: gl.tuple_type) -> str:
    return ",".join(["=r", *("l" if type == gl.int64 else "r" for type in types.types)])


@gluon.jit
def execute(TEXT: gl.constexpr, operands: gl.tuple) -> None:
    """Every thread runs the instructions. Their operands are integers, and count from $1."""
    gl.inline_asm_elementwise("{ " + TEXT + "; }", _constraints(operands.type), operands, gl.int32, False, 1)


@gluon.jit
def evaluate(TEXT: gl.constexpr) -> gl.tensor:
    """Runs instructions that have no operands, and returns what they leave in $0 for this thread."""
    return gl.inline_asm_elementwise("{ " + TEXT + "; }", "=r", [], gl.int32, False, 1)


@gluon.jit
def thread() -> gl.tensor:
    return evaluate("mov.u32 $0, %tid.x")


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The shuffle tells ptxas that all lanes agree."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1
    )


@gluon.jit
def sync_warp() -> None:
    evaluate("bar.warp.sync -1")


@gluon.jit
def sync_block() -> None:
    evaluate("bar.sync 0")


@gluon.jit
def shared_memory() -> gl.tensor:
    return evaluate("mov.u32 $0, global_smem")


@gluon.jit
def load_byte(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.u8 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@gluon.jit
def load_word(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@gluon.jit
def store_two_words(address: gl.tensor, first: gl.tensor, second: gl.tensor, mask: gl.tensor) -> None:
    TEXT: gl.constexpr = "@$4 st.shared.v2.b32 [$1], {$2, $3};"
    gl.inline_asm_elementwise(TEXT, "=r,r,r,r,b", [address, first, second, mask], gl.int32, False, 1)


@gluon.jit
def _load_four(TEXT: gl.constexpr, address: gl.tensor) -> gl.tuple:
    CONSTRAINTS: gl.constexpr = "=r,=r,=r,=r,l" if address.dtype == gl.int64 else "=r,=r,=r,=r,r"
    return gl.inline_asm_elementwise(
        TEXT, CONSTRAINTS, [address], (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
    )


@gluon.jit
def load_four_words(address: gl.tensor) -> gl.tuple:
    return _load_four("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", address)


@gluon.jit
def load_four_global_words(address: gl.tensor) -> gl.tuple:
    return _load_four("ld.global.v4.b32 {$0, $1, $2, $3}, [$4];", address)


@gluon.jit
def load_matrices(address: gl.tensor) -> gl.tuple:
    """Each lane names a row of 16 bytes. Lane 4r + c gets word c of rows r, 8 + r, 16 + r and 24 + r."""
    return _load_four("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", address)


@gluon.jit
def start_next_launch() -> None:
    """Lets the next kernel start, up to its own wait, while this one runs."""
    evaluate("griddepcontrol.launch_dependents")


@gluon.jit
def wait_for_previous_launch() -> None:
    evaluate("griddepcontrol.wait")
