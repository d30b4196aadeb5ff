"""Each of the CPU's kernels as a back end. Plain LLVM stands in for AVX-512 and AMX where they are absent."""

import platform

import pytest
import torch
from numba.core import cgutils

from fp4kit.dispatch import cpu
from fp4kit.kernels.cpu import compiler, config, ir, launch
from fp4kit.kernels.cpu.config import CpuConfig
from fp4kit.kernels.cpu.ir import F32, I64, U32, vector

KERNELS = {
    f"cpu-{isa}-{method}": CpuConfig(method, isa)
    for isa, methods in {
        config.NEON: ["fused", "expand"],
        config.SSSE3: ["fused"],
        config.AVX2: ["fused", "expand"],
        config.AVX512: ["fused", "expand"],
        config.AVX512_BF16: ["fused", "panels"],
        config.AMX: ["panels"],
    }.items()
    for method in methods
}
BACKENDS = ["cpu-torch", *KERNELS]


def as_parameters(names):
    """A kernel's tests go to one worker, so that only one has to compile it."""
    return [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]


def permute(instruction, table, indices):
    assert "permvar" in instruction
    builder, result = table.builder, table.like(None).raw
    for lane in range(len(table)):
        index = builder.extract_element((indices & len(table) - 1).raw, U32(lane))
        result = builder.insert_element(result, builder.extract_element(table.raw, index), U32(lane))
    return table.wrap(result)


def flushed(bits):
    builder, zero = bits.builder, bits.like(0).raw
    is_subnormal = builder.icmp_unsigned("==", (bits & 0x7F800000).raw, zero)
    return bits.wrap(builder.select(is_subnormal, zero, bits.raw)).view(F32)


def dpbf16ps(total, left, right):
    for half in (lambda pairs: pairs & 0xFFFF0000), (lambda pairs: pairs << 16):
        total = total.fma(flushed(half(left.view(U32))), flushed(half(right.view(U32))))
    return flushed(total.view(U32))


class AmxTiles:
    """The registers are on the stack."""

    def __init__(self, anchor):
        room = cgutils.alloca_once(anchor.builder, U32, size=8 * 256)
        self.start = anchor.wrap(anchor.builder.ptrtoint(room, I64))

    def configure(self, saved):
        saved.store(saved.constant(vector(U32, 16), 1))

    def restore(self, saved):
        pass

    def each_row(self):
        return ir.loop(self.start.like(0), self.start.like(16))

    def row(self, tile, row):
        return self.start + 1024 * tile + row * 64

    def load(self, tile, address, stride):
        with self.each_row() as row:
            self.row(tile, row).store(address.load(vector(U32, 16), row * stride))

    def store(self, tile, address, stride):
        with self.each_row() as row:
            address.store(self.row(tile, row).load(vector(U32, 16)), row * stride)

    def add_product(self, total, left, right):
        with self.each_row() as row, self.each_row() as pair:
            one = self.row(left, row).load(vector(U32, 1), pair * 4).repeat(16)
            sums, others = self.row(total, row), self.row(right, pair).load(vector(U32, 16))
            sums.store(dpbf16ps(sums.load(vector(F32, 16)), one, others))


def emulate(chosen, monkeypatch):
    """Compiles the kernel for this process alone, so that the cache on disk never holds it."""

    def emulated(*key):
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "_through_cache", lambda entry: compiler._build(entry, cache=False))
            for stand_in in permute, dpbf16ps, AmxTiles:
                patch.setattr(ir, stand_in.__name__, stand_in)
            return compiled(*key)

    compiled = compiler.compiled
    monkeypatch.setattr(
        compiler, "compiled", lambda *key: (emulated if key[:2] == chosen else compiled)(*key)
    )


def use(name, monkeypatch):
    """Every GEMM that the kernel can take then goes to it, whatever its size."""
    if name == "cpu-torch":
        monkeypatch.setattr(cpu, "available_isas", lambda: ((), "under test"))
        return
    chosen, usual = KERNELS[name], config.candidates
    if chosen.isa not in compiler.host_isas():
        if "avx512f" not in chosen.isa.features or platform.machine() != "x86_64":
            pytest.skip(f"needs {chosen.isa}")
        emulate(chosen, monkeypatch)

    def candidates(present, dtype, rows):
        others = list(usual(present, dtype, rows))
        # The others take the weights that this kernel does not read.
        return others if chosen.isa.takes_bf16 and dtype != torch.bfloat16 else [chosen, *others]

    monkeypatch.setattr(config, "candidates", candidates)
    # Each call then gets fresh scratch memory, which is dirty and no larger than it asked for.
    monkeypatch.setattr(launch, "KEPT_BYTES", 0)
    # A kernel that failed its self-test would step down, and leave the test to torch.
    monkeypatch.setattr(cpu, "warn_once", pytest.fail)
