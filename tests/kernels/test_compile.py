"""Compiles what dispatch can pick, for cards that are not here, and reads the machine code.

The fragment kernels take M, N and K at run time, so one compile covers short and long K alike.
"""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from fp4kit.formats import FORMATS
from fp4kit.kernels.fragment import heuristic
from fp4kit.kernels.fragment.pipeline.tile import PipelineTile
from fp4kit.kernels.fragment.settings import PipelineSettings, WarpSettings
from tests.kernels import compiler, sass
from tests.kernels.compiler import CARDS

pytest.importorskip("triton")
pytestmark = pytest.mark.compile
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(scope="module")
def build():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), compiler.start) as pool:
        yield lambda job, *args: pool.submit(job, *args).result()


def assert_sound(report, architecture):
    assert report.spilled_bytes == 0, report.name
    assert report.shared_memory <= CARDS[architecture].shared_memory, report.name
    if report.ptx:
        assert not sass.wgmma_races(sass.parse(report.listing)), report.name


def assert_fragment_kernel(build, architecture, tile, format, dtype, n, variant):
    is_pipeline = isinstance(tile, PipelineTile)
    settings = (
        PipelineSettings(tile, 132, CARDS[architecture].shared_memory)
        if is_pipeline
        else WarpSettings(tile, 1 + tile.may_split)
    )
    reports = build(compiler.fragment, architecture, settings, format, dtype, n, variant)
    for report in reports:
        assert_sound(report, architecture)
    assert reports[0].registers <= tile.registers

    loop = sass.mma_loop(sass.parse(reports[0].listing))
    counts = Counter(op.name for op in loop)
    operands = counts["HGMMA"] if is_pipeline else counts["HMMA"] // (tile.block_m // 8)
    assert operands > 0
    # NVFP4 shuffles one pair of factors for each operand.
    assert counts["SHFL"] <= operands * (format == "nvfp4"), "the weights left their registers"
    assert not counts.keys() & {"STS", "STSM", "MOVM"}, "the weights left their registers"
    assert ("BAR" in counts) == (not is_pipeline and tile.may_split), "warps wait for each other"
    if is_pipeline:
        waits = {op.operands[1] for op in loop if op.opcode.startswith("WARPGROUP.DEPBAR")}
        assert waits == {"0x2"}, "decoding no longer overlaps the wgmma"
    else:
        assert reports[0].shared_memory <= tile.shared_memory(FORMATS[format])
        assert all(".128" in op.opcode for op in loop if op.name == "LDGSTS"), "a copy is narrow"


@pytest.mark.parametrize("tile", heuristic.tiles_for(CARDS["sm_90"]), ids=str)
@pytest.mark.parametrize(
    ("format", "dtype", "n", "variant"),
    [
        ("mxfp4", BF16, 4096, (BF16, None, False)),
        ("nvfp4", FP16, 4096, (FP16, None, False)),
        ("mxfp4", FP16, 4096, (FP16, FP16, False)),
        ("nvfp4", BF16, 199, (FP32, FP32, True)),
    ],
    ids=[
        "mxfp4 bf16",
        "nvfp4 fp16",
        "mxfp4 fp16 with bias",
        "nvfp4 bf16 with row scales and ragged fp32 output",
    ],
)
def test_hopper(build, tile, format, dtype, n, variant):
    assert_fragment_kernel(build, "sm_90", tile, format, dtype, n, variant)


@pytest.mark.parametrize("tile", heuristic.tiles_for(CARDS["sm_80"]), ids=str)
@pytest.mark.parametrize(
    ("architecture", "format", "dtype"),
    [("sm_80", "nvfp4", BF16), ("sm_80", "mxfp4", FP16), ("sm_86", "mxfp4", BF16), ("sm_89", "nvfp4", FP16)],
    ids=str,
)
def test_ampere_and_ada(build, architecture, tile, format, dtype):
    assert_fragment_kernel(build, architecture, tile, format, dtype, 4096, (dtype, dtype, False))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("m", [1, 4096])
def test_general_on_hopper(build, format, dtype, m):
    assert_sound(*build(compiler.general, "sm_90", format, "fragment", dtype, m), "sm_90")


@pytest.mark.parametrize("architecture", [name for name in CARDS if name != "sm_90"])
@pytest.mark.parametrize(("format", "dtype", "m"), [("nvfp4", BF16, 4096), ("mxfp4", FP16, 1)], ids=str)
def test_general_elsewhere(build, architecture, format, dtype, m):
    layout = "fragment" if CARDS[architecture].capability in (80, 86, 89) else "portable"
    assert_sound(*build(compiler.general, architecture, format, layout, dtype, m), architecture)


@pytest.mark.parametrize(
    ("architecture", "layout"), [("sm_90", "fragment"), ("sm_80", "fragment"), ("gfx950", "portable")]
)
def test_converters(build, architecture, layout, format):
    rules = FORMATS[format].scale_rules[:3] if architecture == "sm_90" else ["search"]
    for report in build(compiler.converters, architecture, format, layout, rules):
        assert_sound(report, architecture)
        assert ".ftz" not in report.ptx, "subnormal scales would be flushed"
