"""Compiles kernels for a GPU that is not here. It runs in a process that has the interpreter off."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass

import torch

from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS, STORED_FORMATS, fp8_format, stored_format
from fp4kit.core.layouts import LAYOUTS
from fp4kit.core.packed import ExactDtype, Packed
from fp4kit.kernels.problem import DeviceInfo, GemmProblem

KB = 1024
GPUS = {
    info.architecture: info
    for info in (
        DeviceInfo("A100", "sm_80", 108, 163 * KB),
        DeviceInfo("RTX 3090", "sm_86", 82, 99 * KB),
        DeviceInfo("RTX 4090", "sm_89", 128, 99 * KB),
        DeviceInfo("H100", "sm_90", 132, 227 * KB),
        DeviceInfo("B200", "sm_100", 148, 227 * KB),
        DeviceInfo("RTX 5090", "sm_120", 170, 99 * KB),
        DeviceInfo("MI300X", "gfx942", 304, 64 * KB),
        DeviceInfo("MI355X", "gfx950", 256, 160 * KB),
    )
}


@dataclass
class Report:
    name: str
    shared_memory: int
    spilled_bytes: int
    registers: int
    # SASS, or AMD's assembly.
    listing: str
    ptx: str


def start():
    os.environ.pop("TRITON_INTERPRET", None)


def _report(compiled, disassembles=True):
    if assembly := compiled.asm.get("amdgcn"):
        scratch, registers = (
            int(re.search(rf"\.{key}:\s+(\d+)", assembly)[1])
            for key in ("private_segment_fixed_size", "vgpr_count")
        )
        return Report(compiled.name, compiled.metadata.shared, scratch, registers, assembly, "")

    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        disassemble = knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow"
        listing = subprocess.check_output([*disassemble, cubin.name], text=True) if disassembles else ""
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Report(compiled.name, compiled.metadata.shared, stack, registers, listing, compiled.asm["ptx"])


def fragment(architecture, config, format, dtype, n, variant):
    from fp4kit.dispatch.fragment import make_launcher

    launcher = make_launcher(
        config, GemmProblem(stored_format(format), dtype, 64, n, 4096), GPUS[architecture]
    )
    return [_report(spec.compile()) for spec in launcher.kernel_specs(variant)]


def dense(architecture, tile, dtype, order, reads_c):
    """Also the box of each descriptor: as Triton compiled it, and as the launcher encodes it."""
    from fp4kit.kernels.gemm_dense import DenseLauncher
    from fp4kit.kernels.problem import DenseProblem

    launcher = DenseLauncher(tile, DenseProblem(dtype, 4096, 4096, 4096, *order, reads_c), GPUS[architecture])
    compiled = launcher.spec.compile()
    swizzle_128 = 3
    wanted = [
        (tuple(meta["block_size"]), meta["swizzle"] == swizzle_128)
        for meta in compiled.metadata.tensordesc_meta
    ]
    matrices = launcher._a, launcher._b, *[launcher._out] * (1 + reads_c)
    return _report(compiled), wanted, [(matrix.box, matrix.is_swizzled) for matrix in matrices]


def problem_for(format, layout, m, k, act_quant, dtype=torch.bfloat16, bias_dtype=None):
    exact = ExactDtype.FP8 if format == "mxfp4" else ExactDtype.FP16
    return GemmProblem(
        FORMATS[format], dtype, m, 256, k, None, LAYOUTS[layout], exact, dtype, bias_dtype, act_quant
    )


def preparation(architecture, form, m, k, act_quant, dtype):
    from fp4kit.kernels.fragment.launch import ActQuantLauncher

    problem = problem_for("mxfp4", "fragment", m, k, act_quant, dtype)
    return _report(ActQuantLauncher(problem, form, GPUS[architecture]).spec.compile(), disassembles=False)


def around_the_fp8_units(architecture, rotation):
    from fp4kit.kernels.fragment.gemm_upconvert import fix_up_spec, upconvert_spec

    info, act_quant = GPUS[architecture], ActQuant("mxfp4", rotation)
    problem = problem_for("mxfp4", "fragment", 4096, 4096, act_quant, bias_dtype=torch.bfloat16)
    return [_report(spec.compile()) for spec in (upconvert_spec(info), fix_up_spec(problem, info))]


def _compiled_by(architecture, launch):
    """The kernels that `launch` would start, each compiled for its real arguments and not run."""
    from unittest import mock

    import triton
    from triton.backends.compiler import GPUTarget

    capability = GPUS[architecture].capability
    target = GPUTarget("cuda", capability, 32) if capability else GPUTarget("hip", architecture, 64)
    driver = mock.Mock(get_current_device=lambda: architecture, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, []

    def compile_only(self, *args, **kwargs):
        compiled.append(run(self, *args, **{**kwargs, "warmup": True}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch()
    # Only wgmma is looked for in these kernels' SASS, and disassembling takes as long as compiling.
    return [_report(kernel, "wgmma" in kernel.asm.get("ptx", "")) for kernel in compiled]


def _weight(format, layout, k=2048):
    global_scale = torch.ones(()) if format != "mxfp4" else None
    w = Packed.empty(STORED_FORMATS[format], LAYOUTS[layout], (256, k), global_scale, torch.device("cpu"))
    w.row_exponents = None if format != "mxfp4" else torch.empty(256, dtype=torch.uint8)
    return w


def scaled(architecture, config, format, layout, k, dtype):
    from fp4kit.dispatch.scaled import ScaledBackend

    m, is_static = config.tile.block_m, config.x_kind == "fused_quant"
    input_scale = torch.ones(()) if is_static and format == "nvfp4" else None
    act_quant = ActQuant(None if config.x_kind == "values" else format, None, input_scale is not None)
    plan = ScaledBackend(torch.device("cpu"), "", GPUS[architecture]).plan_with(
        config, problem_for(format, layout, m, k, act_quant, dtype)
    )
    x, w, out = torch.empty(m, k, dtype=dtype), _weight(format, layout, k), torch.empty(m, 256, dtype=dtype)
    return _compiled_by(architecture, lambda: plan.run(x, input_scale, w, out[0], out))


def encoder(architecture, m, k, act_quant):
    from fp4kit.kernels.act_quant import encode_activations
    from fp4kit.kernels.gemm_scaled import ARCH_SPECS

    x, converts = torch.empty(m, k, dtype=torch.bfloat16), ARCH_SPECS[architecture].fp4_cvt
    return _compiled_by(architecture, lambda: encode_activations(x, act_quant, None, converts))


def general(architecture, format, layout, dtype, m):
    from fp4kit.kernels import gemm_general
    from fp4kit.kernels.gemm_general import linear

    x, out = torch.empty(m, 2048, dtype=dtype), torch.empty(m, 256, dtype=dtype)
    config = gemm_general.choose_config(m, dtype, GPUS[architecture])
    return _compiled_by(architecture, lambda: linear(config, x, None, _weight(format, layout), out[0], out))


def converters(architecture, format, layout, rules, rotation):
    from fp4kit.kernels import quantize
    from fp4kit.kernels.act_quant import unpack_activations

    w, x = _weight(format, layout), torch.empty(1, 256, 2048, dtype=torch.bfloat16)

    def launch():
        w.rotation = rotation
        quantize.matrix_amax(x, rotation)
        for rule in rules:
            quantize.quantize(x, w, rule)
        quantize.dequantize(w, x, 0)
        quantize.scale_ranges(w)
        if len(rules) > 1:
            unpack_activations(w)
            quantize.repack(w, _weight(format, "portable"))
            quantize.repack(_weight(format, "portable"), w)

    return _compiled_by(architecture, launch)


def training(architecture, format, n, rotation):
    from fp4kit.kernels import quantize

    x, clipped = torch.empty(1, n, 2048, dtype=torch.bfloat16), torch.empty(1, n, 256, dtype=torch.uint8)

    def launch():
        quantize.fake_quantize(x, FORMATS[format], "search", None, rotation, x, clipped)
        quantize.drop_clipped(x, clipped, rotation, x)

    return _compiled_by(architecture, launch)


def decoding(architecture, dtype, group, size, width):
    from fp4kit.kernels import decode
    from fp4kit.reference.decode import Heads, LayerCache, Norm, Update

    info, rows, is_unusual = GPUS[architecture], torch.empty(1, width, dtype=dtype), size == 80
    qkv, keys = torch.empty(1, 2 * (group + 2) * size, dtype=dtype), torch.empty(1, 2, 999, size, dtype=dtype)
    cache = LayerCache(
        keys, keys, torch.empty(1, 999, dtype=torch.bool), torch.empty(1, 999, size - 20 * is_unusual)
    )
    norm, places = Norm(rows[0], 1e-6), torch.empty(1, 4, dtype=torch.int32)
    heads = Heads(0.1, norm, norm, *((rows, 128) if is_unusual else ()))

    def launch():
        decode.decode_attention(info, qkv, heads, cache, torch.empty(1, dtype=torch.int32))
        decode.prefill_attention(info, qkv, heads, cache, 0, False)
        decode.dense_linear(info, rows, rows, rows[0] if is_unusual else None)
        decode.topk_softmax(info, rows[:, :size], 8, is_unusual)
        decode.add_rms_norm(
            info, rows, Update(rows, 0.5, *((norm, places, rows) if is_unusual else ())), norm
        )

    return _compiled_by(architecture, launch)


def gptq(architecture, format, count):
    from fp4kit.kernels.gptq import best_block

    size, candidates = FORMATS[format].block_size, torch.empty(count, 999, dtype=torch.uint8)
    ideal, factor = torch.empty(size, 999), torch.empty(size, size)
    return _compiled_by(architecture, lambda: best_block(ideal, factor, candidates, FORMATS[format]))


def grouped(architecture, tile, format, dtype, n, variant):
    from fp4kit.kernels.fragment.gemm_grouped import grouped_launcher
    from fp4kit.kernels.problem import GemmProblem

    problem = GemmProblem(stored_format(format), dtype, 64, n, 4096, 32)
    return _report(grouped_launcher(tile, problem, GPUS[architecture]).kernel_specs(variant)[0].compile())


def around_the_experts(architecture, format, layout, dtype, m):
    """The general kernels and the routing."""
    from fp4kit.kernels import gating, gemm_general, gemm_gradient, grouped_mm, moe
    from fp4kit.kernels.gemm_general import grouped_linear
    from fp4kit.reference.experts import GATINGS

    info, x = GPUS[architecture], torch.empty(m, 2048, dtype=dtype)
    w = Packed.empty(FORMATS[format], LAYOUTS[layout], (128, 2048, 2048), None, torch.device("cpu"))
    w.global_scale = torch.ones(128, 1, 1) if format == "nvfp4" else None
    config = gemm_general.choose_config(m, dtype, info)

    def launch():
        _, offsets, places = moe.route(info, x, torch.empty(m, 8, dtype=torch.int64), 128)
        grouped_linear(config, x, None, w, x, x, offsets)
        for weight in (w, Packed.empty(fp8_format(1, 128), LAYOUTS["portable"], w.shape, None, x.device)):
            backward = gemm_gradient.choose_config(
                GemmProblem(weight.format, dtype, m * 128, 2048, 2048, 128), info
            )
            gemm_gradient.grouped_gradient(backward, x, weight, x, offsets)
        for rank in (8, 256):
            thin = torch.empty(128, rank, 2048, dtype=dtype)
            low = grouped_mm.grouped_mm(info, x, thin, offsets)
            grouped_mm.grouped_mm(info, low, thin.mT, offsets)
            grouped_mm.grouped_outer(info, low, x, offsets)
            grouped_mm.grouped_outer(info, x, low, offsets)
        moe.combine_gradient(info, x, x, places, x)
        gating.gate_gradient(info, x, x, GATINGS["silu" if format == "nvfp4" else "gpt-oss"])
        gating.gate(info, x, GATINGS["silu" if format == "nvfp4" else "gpt-oss"])
        moe.combine(info, x, places, x, dtype)

    return _compiled_by(architecture, launch)


def w8a16(architecture, tile, block, dtype, m, experts):
    """Without a tile, it is the portable kernel."""
    from fp4kit.kernels import gemm_w8a16
    from fp4kit.kernels.fragment import gemm_w8a16 as mma

    info, format, shape = GPUS[architecture], fp8_format(1, block), (*[experts] * bool(experts), 4096, 4096)
    w = Packed.empty(format, LAYOUTS["portable"], shape, None, torch.device("cpu"))
    x, offsets = torch.empty(m, 4096, dtype=dtype), experts and torch.empty(experts, dtype=torch.int32)
    config = tile or gemm_w8a16.choose_config(GemmProblem(format, dtype, m, 4096, 4096, experts), info)
    linear = (mma if tile else gemm_w8a16).linear
    return _compiled_by(architecture, lambda: linear(info, config, x, None, w, x[0], x, offsets))


def expand(architecture, format, rotation, dtype):
    from fp4kit.kernels.fragment.expand import kernel_spec

    return _report(kernel_spec(GPUS[architecture], FORMATS[format], rotation, dtype).compile(), False)


def embedding(architecture, format, layout):
    from fp4kit.kernels.embedding import gather_rows

    w = Packed.empty(stored_format(format), LAYOUTS[layout], (256, 2048), None, torch.device("cpu"))
    w.global_scale = torch.ones(()) if format == "nvfp4" else None
    indices, out = torch.empty(4, dtype=torch.int64), torch.empty(4, 2048, dtype=torch.bfloat16)
    return _compiled_by(architecture, lambda: gather_rows(w, indices, out))
