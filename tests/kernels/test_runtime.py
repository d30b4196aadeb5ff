"""Kernel arguments bind by name. A stand-in for the CUDA driver reads each launch as the real one does."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import STORED_FORMATS
from fp4kit.core.layouts import FRAGMENT
from fp4kit.core.packed import ExactDtype, Packed
from fp4kit.dispatch import fused_gemm
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.problem import DenseProblem, Fusion, GemmProblem
from fp4kit.reference.decode import Residual, Rms
from fp4kit.reference.experts import GATINGS
from tests.kernels.compiler import GPUS

runtime = pytest.importorskip("fp4kit.kernels.runtime")
from fp4kit.dispatch.fragment import FragmentBackend, make_launcher  # noqa: E402
from fp4kit.kernels import gemm_dense  # noqa: E402
from fp4kit.kernels.fragment import gemm_grouped, gemm_upconvert, gemm_wgmma, launch  # noqa: E402

BF16, STREAM, WORKSPACE = torch.bfloat16, 7, 0x7000_0000_0000
KERNEL = SimpleNamespace(arg_names=["a", "N", "b", "SYMBOLS"], __name__="kernel")


def read_arguments(params, table):
    """The driver takes the n-th parameter from the n-th pointer, and knows no names."""
    pointers, values = ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p)), {}
    position = 0
    for name, param in params.items():
        raw = ctypes.string_at(pointers[position], param.size)
        if param.is_tensor_map:
            assert pointers[position] % 64 == 0, f"{name} is misaligned"
        code = "q" if param.size > 4 else "f" if param.type == "fp32" else "i"
        values[name] = struct.unpack_from(code, raw)[0]
        position += 1 + len(param.tail_sizes)
    return values


@pytest.fixture
def launches(monkeypatch):
    """Collects each launch's arguments by name. A tensor map reads as the address of its matrix."""
    seen = []

    def call(function, config, spec, table, extra):
        assert int(config.hStream) == STREAM
        seen.append({**read_arguments(spec.params, table), "grid": config.gridDimX})

    monkeypatch.setattr(runtime, "call", call)
    monkeypatch.setattr(runtime, "load", lambda spec, device_index: (spec, spec.num_warps, 0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    monkeypatch.setattr(launch, "allocate", lambda size, stream: WORKSPACE)
    monkeypatch.setattr(launch, "free", lambda address: None)
    for module in (gemm_wgmma, gemm_grouped, gemm_dense):
        monkeypatch.setattr(module, "make_tma_desc", lambda address, *_: struct.pack("q120x", address))
    return seen


def operands(problem):
    """Nothing reads the tensors, so only their addresses matter."""
    format, shape = problem.format, (*filter(None, [problem.experts]), problem.n, problem.k)
    codes, scales, exponents, corrections = (torch.empty(16, dtype=torch.uint8) for _ in range(4))
    global_scale = torch.ones(()) if format.has_global_scale else None
    w = Packed(
        *(format, FRAGMENT, shape, codes, scales, global_scale, exponents),
        *(ExactDtype.FP8, None, corrections if format.name == "nvfp4+fp8" else None),
    )
    x, out = torch.empty(problem.m, problem.k, dtype=BF16), torch.empty(problem.m, problem.n, dtype=BF16)
    return x, w, torch.empty(problem.n, dtype=BF16), out


def assert_bound(arguments, problem, x, w, bias, out):
    expected = {
        **dict.fromkeys(("x_ptr", "x_map", "tall_x_map"), x),
        **dict.fromkeys(("codes_ptr", "codes_map"), w.codes.data_ptr()),
        **dict.fromkeys(("scales_ptr", "scales_map"), w.scales.data_ptr()),
        **dict.fromkeys(("corrections_ptr", "corrections_map"), runtime.address_of(w.corrections)),
        "global_scale_ptr": runtime.address_of(w.global_scale),
        "row_exponents_ptr": runtime.address_of(w.row_exponents),
        "bias_ptr": bias.data_ptr(),
        **dict.fromkeys(("out_ptr", "out_map"), out.data_ptr()),
        **{"m": problem.m, "n": problem.n, "k": problem.k, "x_stride": problem.k, "experts": problem.experts},
    }
    shared = expected.keys() & arguments.keys()
    assert len(shared) >= 8
    assert {name: arguments[name] for name in shared} == {name: expected[name] for name in shared}


def plan_for(architecture, problem):
    backend = FragmentBackend(torch.device("cuda", 0), "a test", gpu=GPUS[architecture])
    return backend.plan_fp8(problem) if problem.is_w4a8 else backend.plan(problem)


@pytest.mark.parametrize(("architecture", "m"), [("sm_90", 1), ("sm_90", 300), ("sm_80", 24)])
@pytest.mark.parametrize("format", STORED_FORMATS)
def test_every_dense_config_binds_its_arguments(launches, architecture, m, format):
    problem = GemmProblem(STORED_FORMATS[format], BF16, m, 528, 4160, layout=FRAGMENT)
    x, w, bias, out = operands(problem)
    for config in heuristics.tuning_candidates(problem, GPUS[architecture]):
        launches.clear()
        make_launcher(config, problem, GPUS[architecture])(x, None, w, bias, out)
        assert_bound(launches[0], problem, x.data_ptr(), w, bias, out)
        for reduce in launches[1:]:
            assert (reduce["workspace_ptr"], reduce["size"]) == (WORKSPACE, m * 528)


@pytest.mark.parametrize("m", [1, 300])
def test_a_fused_gemm_binds_its_arguments(launches, m):
    problem = GemmProblem(STORED_FORMATS["nvfp4"], BF16, m, 4096, 1024, layout=FRAGMENT)
    (x, w, bias, stream), plan = operands(problem), plan_for("sm_90", problem)

    def run(fusion, rms=None, residual=None):
        layer = fused_gemm.Operands(w, bias, None, None)
        return fused_gemm._launch(plan.fuse(fusion), fusion, x, layer, None, rms, residual)

    out = run(Fusion(GATINGS["silu"]))
    assert_bound(launches[0], problem, x.data_ptr(), w, bias, out)
    assert out.shape == (m, 2048)
    if m > 1:
        assert plan.fuse(Fusion(starts_norm=True)) is plan.fuse(Fusion(finishes_norm=True)) is None
        return
    total, weighted, squares = run(Fusion(starts_norm=True), None, Residual(stream, 0.25, bias))
    bound = [launches[1][name] for name in launches[1] if name.startswith("residual.")]
    assert bound == [stream.data_ptr(), 0.25, *(each.data_ptr() for each in (bias, weighted, squares))]
    assert launches[1]["out_ptr"] == total.data_ptr()
    run(Fusion(finishes_norm=True), Rms(squares, 0.5))
    assert (launches[2]["squares_ptr"], launches[2]["epsilon"]) == (squares.data_ptr(), 0.5)


@pytest.mark.parametrize(("architecture", "m"), [("sm_90", 8), ("sm_90", 4096), ("sm_80", 4096)])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_grouped_gemm_binds_its_arguments(launches, architecture, m, format):
    problem = GemmProblem(STORED_FORMATS[format], BF16, m, 528, 1024, experts=8, layout=FRAGMENT)
    (x, w, bias, out), offsets = operands(problem), torch.zeros(8, dtype=torch.int32)
    plan_for(architecture, problem).run(x, None, w, bias, out, offsets)
    [arguments] = launches
    assert_bound(arguments, problem, x.data_ptr(), w, bias, out)
    assert arguments["offsets_ptr"] == offsets.data_ptr()


@pytest.mark.parametrize("architecture", ["sm_90", "sm_89"])
@pytest.mark.parametrize("experts", [None, 2])
@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
def test_the_gemm_reads_what_the_quantiser_wrote(launches, architecture, experts, activations):
    sizes, act_quant = (2048, 4096, 1024, experts), ActQuant(activations, 32)
    problem = GemmProblem(
        STORED_FORMATS["nvfp4"], BF16, *sizes, FRAGMENT, ExactDtype.FP16, act_quant=act_quant
    )
    (x, w, bias, out), plan = operands(problem), plan_for(architecture, problem)
    assert plan.rounds_weight == problem.is_w4a8
    plan.run(x, None, w, bias, out, torch.zeros(2, dtype=torch.int32) if experts else None)
    quantise, gemm = launches[:2]
    assert (quantise["x_ptr"], quantise["m"], quantise["k"]) == (x.data_ptr(), 2048, 1024)
    assert_bound(gemm, problem, quantise["out_ptr"], w, bias, out)
    assert gemm["x_scales_ptr"] == quantise["row_scales_ptr"] != 0


def test_the_upconverting_gemm_binds_its_arguments(launches, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kwargs: None)
    problem = GemmProblem(
        STORED_FORMATS["mxfp4"], BF16, 512, 528, 1024, layout=FRAGMENT, act_quant=ActQuant("mxfp4")
    )
    x, w, bias, out = operands(problem)
    gemm_upconvert.UpconvertLauncher(problem, GPUS["sm_90"])(x, None, w, bias, out)
    quantise, upconvert, fix_up = launches
    assert upconvert["codes_ptr"] == w.codes.data_ptr()
    assert fix_up["overflow_rows_ptr"] == quantise["overflow_rows_ptr"] != 0
    assert_bound(fix_up, problem, x.data_ptr(), w, bias, out)


def test_the_dense_gemm_binds_descriptors_and_floats(launches):
    a, b, c, out = (torch.empty(64, 64, dtype=BF16) for _ in range(4))
    problem = DenseProblem(BF16, 64, 128, 256, False, False, True)
    gemm_dense.DenseLauncher(next(iter(gemm_dense.TILES)), problem, GPUS["sm_90"])(a, b, c, 0.5, -2.0, out)
    addresses = {"a": a.data_ptr(), "b": b.data_ptr(), "c": c.data_ptr(), "out": out.data_ptr()}
    assert launches == [{**addresses, "alpha": 0.5, "beta": -2.0, "m": 64, "n": 128, "k": 256, "grid": 1}]


@pytest.mark.parametrize("activations", [None, "fp8"])
@pytest.mark.parametrize("experts", [None, 4])
@pytest.mark.parametrize("architecture", ["sm_90", "sm_89"])
def test_one_plan_launches_each_m_with_a_grid_of_its_own(launches, architecture, experts, activations):
    sizes, act_quant = (1024, 512, 1024, experts), ActQuant(activations, 32)
    planned = GemmProblem(
        STORED_FORMATS["nvfp4"], BF16, *sizes, FRAGMENT, ExactDtype.FP16, act_quant=act_quant
    )
    plan, grids = plan_for(architecture, planned) or plan_for(architecture, planned._replace(m=8192)), []
    for m in (1024, 1, 1000, 1024):
        (x, w, bias, out), problem = operands(planned._replace(m=m)), planned._replace(m=m)
        launches.clear()
        plan.run(x, None, w, bias, out, torch.zeros(4, dtype=torch.int32) if experts else None)
        quantise, gemm = launches[:2]
        assert quantise["m"] == m
        assert_bound(gemm, problem, quantise["out_ptr"], w, bias, out)
        grids.append((quantise["grid"], gemm["grid"]))
    assert grids[0] == grids[3]
    assert all(few < many for few, many in zip(grids[1], grids[0], strict=True))


def test_arguments_take_the_kernels_order():
    spec = runtime.KernelSpec(KERNEL, {"b": runtime.TENSOR_MAP, "a": runtime.I32, "N": 4}, 90, 4, False)
    assert list(spec.params) == ["a", "b"]
    assert spec.symbols.symbol("b") == "kernel_param_1"


def test_a_missing_or_misspelt_argument_is_named():
    with pytest.raises(TypeError, match=r"kernel has missing arguments \['b'\] and unknown \['c'\]"):
        runtime.KernelSpec(KERNEL, {"a": runtime.I32, "N": 4, "c": runtime.I32}, 90, 4, False)
    with pytest.raises(TypeError, match=r"takes no arguments \['c'\]"):
        runtime.ArgBuffer({"a": runtime.I32, "b": runtime.I32}, {"c": 1})
