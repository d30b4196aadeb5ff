"""Which backend a GPU gets, and which kernel a GEMM. The GPUs are described, not present."""

import re

import pytest
import torch

import fp4kit
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS
from fp4kit.core.packed import ExactDtype
from fp4kit.dispatch import gemm, select
from fp4kit.kernels.problem import GemmProblem
from tests.kernels.compiler import GPUS

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("architecture", "triton", "name", "is_tested"),
    [
        ("sm_90", "3.6.0", "fragment", True),
        ("sm_90", "3.8.0", "fragment", False),
        ("sm_86", "3.6.0", "fragment", False),
        ("sm_100", "3.6.0", "scaled", False),
        ("sm_120", "3.6.0", "scaled", False),
        ("gfx950", "3.6.0", "scaled", False),
        ("gfx942", "3.6.0", "general", False),
    ],
)
def test_only_one_pair_is_trusted(monkeypatch, architecture, triton, name, is_tested):
    pytest.importorskip("triton")
    monkeypatch.setattr(select, "TESTED_TRITON", "3.6.")
    backend = select.choose_backend(CUDA, GPUS[architecture], triton)
    assert (backend.name, backend.is_tested) == (name, is_tested)
    layouts = {"sm_100": "blocked", "sm_120": "blocked", "gfx950": "aiter", "gfx942": "portable"}
    assert backend.layout.name == layouts.get(architecture, "fragment")


@pytest.mark.parametrize("architecture", GPUS)
def test_a_variable_forces_the_portable_kernels(monkeypatch, architecture):
    monkeypatch.setenv("FP4KIT_PORTABLE", "1")
    explanation = explained(architecture, "nvfp4", 16, None)
    assert (explanation.backend, explanation.reason) == ("general", "FP4KIT_PORTABLE is set")


def test_the_variable_holds_on_a_cpu_and_is_checked(monkeypatch):
    monkeypatch.setattr(select, "_backends", {})
    monkeypatch.setenv("FP4KIT_PORTABLE", "yes")
    with pytest.raises(ValueError, match="FP4KIT_PORTABLE must be 0 or 1, got 'yes'"):
        fp4kit.quantize(torch.ones(4, 32))
    monkeypatch.setenv("FP4KIT_PORTABLE", "1")
    x, w = torch.ones(2, 32), fp4kit.quantize(torch.ones(4, 32), "mxfp4")
    with pytest.warns(fp4kit.SlowPathWarning, match="FP4KIT_PORTABLE is set"):
        assert fp4kit.explain(x, w).kernel == "torch tiles"
    assert fp4kit.linear(x, w).unique().tolist() == [32]


@pytest.mark.parametrize(
    ("format", "exact_dtype", "dtype", "name", "reason"),
    [
        ("mxfp4", ExactDtype.FP16, torch.float16, "fragment", "tuned"),
        ("mxfp4", ExactDtype.BF16, torch.bfloat16, "fragment", "tuned"),
        ("mxfp4", ExactDtype.BF16, torch.float16, "general", "2^24 apart"),
        ("mxfp4", ExactDtype.FP32, torch.bfloat16, "general", "NaN or above 2^125"),
        ("nvfp4", ExactDtype.FP32, torch.bfloat16, "general", "NaN or negative"),
        ("nvfp4", ExactDtype.FP16, torch.float32, "general", "float32"),
        ("mxfp4", ExactDtype.UNKNOWN, torch.bfloat16, "general", "in a CUDA graph"),
    ],
)
def test_what_the_fragment_backend_hands_on(format, exact_dtype, dtype, name, reason):
    pytest.importorskip("triton")
    backend = select.choose_backend(CUDA, GPUS["sm_90"], "3.6.0")
    plan = gemm.plan(backend, FORMATS[format], dtype, 1, 4096, 4096, None, backend.layout, exact_dtype, dtype)
    assert (plan.explanation.backend, plan.is_fallback) == (name, name == "general")
    assert reason in plan.explanation.reason


def explained(architecture, format, m, rounding, *, k=4096, rotation=None, static=False, **changes):
    pytest.importorskip("triton")
    backend = select.choose_backend(CUDA, GPUS[architecture], "3.6.0")
    exact_dtype, act_quant = (
        ExactDtype.FP8 if format == "mxfp4" else ExactDtype.FP16,
        ActQuant(rounding, rotation, static),
    )
    problem = GemmProblem(FORMATS[format], torch.bfloat16, m, 4096, k, None, backend.layout, exact_dtype)
    return gemm.plan(backend, *problem._replace(act_quant=act_quant, **changes)).explanation


@pytest.mark.parametrize(
    ("product", "changes", "kernel"),
    [
        (("sm_90", "mxfp4", 4, "mxfp4"), {"k": 512}, "^fused-quant mma .* along K"),
        (("sm_90", "nvfp4", 4, "mxfp4"), {"k": 512}, "^fused-quant mma .* along K"),
        (("sm_90", "mxfp4", 4, "mxfp4"), {"k": 28672}, "^quantise x to mxfp4, then"),
        (("sm_90", "mxfp4", 4, "mxfp4"), {"k": 512, "dtype": torch.float16}, "^quantise x to mxfp4, then"),
        (
            ("sm_90", "mxfp4", 4, "mxfp4"),
            {"k": 512, "rotation": 32},
            "^rotate x .Hadamard 32. and quantise x to mxfp4",
        ),
        (("sm_90", "mxfp4", 4096, "mxfp4"), {}, "FP8 tensor cores"),
        (("sm_89", "mxfp4", 4096, "mxfp4"), {}, "FP8 tensor cores"),
        (("sm_90", "mxfp4", 4096, "mxfp4"), {"exact_dtype": ExactDtype.FP16}, "then wgmma"),
        (("sm_90", "mxfp4", 4096, "mxfp4"), {"bias_dtype": torch.float32}, "then wgmma"),
        (("sm_90", "mxfp4", 4096, "fp8"), {}, "^quantise x to fp8, then FP8 wgmma"),
        (("sm_89", "mxfp4", 4096, "fp8"), {}, "^quantise x to fp8, then FP8 mma"),
        (("sm_90", "nvfp4", 4096, "fp8"), {"experts": 8}, "^quantise x to fp8, then grouped FP8 wgmma"),
        (("sm_89", "nvfp4", 4096, "auto"), {"experts": 8}, "^quantise x to fp8, then grouped FP8 mma"),
        (("sm_90", "nvfp4", 4096, "fp8"), {"experts": 512}, "^quantise x to fp8, then grouped wgmma"),
        (("sm_90", "nvfp4", 4096, "auto"), {"experts": 512}, "^grouped wgmma"),
        (("sm_90", "nvfp4", 512, "auto"), {}, "^quantise x to fp8, then FP8 wgmma"),
        (("sm_90", "nvfp4", 512, "auto"), {"rotation": 32}, "^rotate x .* and quantise x to fp8, then FP8"),
        (("sm_90", "nvfp4", 16, "auto"), {}, "^mma"),
        (("sm_90", "nvfp4", 16, "auto"), {"rotation": 32}, r"^rotate x \(Hadamard 32\), then mma"),
        (("sm_90", "nvfp4", 4096, "auto"), {"out_dtype": torch.float32}, "^wgmma"),
        (("sm_90", "nvfp4", 4096, "auto"), {"exact_dtype": ExactDtype.FP32}, "^general"),
        (("sm_90", "nvfp4", 4096, "auto"), {"k": 1 << 17}, "FP8 wgmma 192x"),
        (("sm_86", "nvfp4", 4096, "auto"), {}, "^mma"),
        (("sm_100", "nvfp4", 4096, "auto"), {}, "^16-bit dot"),
        (("gfx942", "nvfp4", 4096, "auto"), {}, "^general"),
        (
            ("sm_90", "mxfp4", 4096, "mxfp4"),
            {"x_exact_dtype": ExactDtype.FP8},
            "^unpack x, then FP8 tensor cores",
        ),
        (("sm_86", "mxfp4", 4096, "fp8"), {}, "then mma .*warps, "),
        (("sm_90", "mxfp4", 1, "fp8"), {}, "^quantise x to fp8, then mma"),
        (("sm_90", "nvfp4", 4096, "fp8"), {}, "then FP8 wgmma"),
        (("sm_90", "mxfp4", 4096, "nvfp4"), {}, "then wgmma"),
        (("sm_90", "mxfp4", 4096, "fp8"), {"exact_dtype": ExactDtype.BF16}, "then FP8 wgmma"),
        (("sm_90", "mxfp4", 4096, "fp8"), {"out_dtype": torch.float32}, "then wgmma"),
        (("sm_90", "mxfp4", 4096, "fp8"), {"bias_dtype": torch.float32}, "then FP8 wgmma"),
        (("sm_90", "mxfp4", 4096, "mxfp4"), {"x_exact_dtype": ExactDtype.FP16}, "^unpack x, then wgmma"),
        (("gfx950", "mxfp4", 16, "mxfp4"), {}, "^fused-quant FP4 dot 16x.*split-K 4"),
        (("gfx950", "mxfp4", 16, "mxfp4"), {"exact_dtype": ExactDtype.UNKNOWN}, "^fused-quant FP4 dot"),
        (("gfx950", "mxfp4", 4096, "mxfp4"), {}, r"^quantise x to mxfp4, then FP4 dot 128x128x\d+$"),
        (("gfx950", "mxfp4", 16, None), {}, "^16-bit dot"),
        (("gfx950", "mxfp4", 16, "nvfp4"), {}, "^quantise x to nvfp4, then 16-bit dot"),
        (("gfx950", "nvfp4", 16, "nvfp4"), {}, "then general"),
        (("sm_100", "nvfp4", 1, "nvfp4"), {}, "^quantise x to nvfp4, then FP4 dot 16x128"),
        (("sm_100", "nvfp4", 1, "nvfp4"), {"static": True}, "^fused-quant FP4 dot 16x128"),
        (("sm_120", "nvfp4", 1, "nvfp4"), {"x_exact_dtype": ExactDtype.FP16}, "^repack x, then FP4 dot"),
        (("sm_120", "nvfp4", 1, "nvfp4"), {"x_exact_dtype": ExactDtype.FP32}, "^unpack x, then 16-bit dot"),
        (("sm_120", "nvfp4", 1, "nvfp4"), {"exact_dtype": ExactDtype.FP32}, "then general"),
        (("sm_120", "mxfp4", 1, None), {"dtype": torch.float32}, "^general"),
    ],
    ids=str,
)
def test_where_x_is_rounded_and_which_units_multiply(product, changes, kernel):
    assert re.search(kernel, explained(*product, **changes).kernel)
