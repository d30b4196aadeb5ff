"""Compiles what dispatch can pick, for GPUs that are not here, and reads the machine code.

The fragment kernels take M, N and K at run time, so one compile covers short and long K alike.
"""

import dataclasses
import itertools
import multiprocessing
import os
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS, STORED_FORMATS
from fp4kit.core.layouts import LAYOUTS
from fp4kit.dispatch.select import TESTED_TRITON
from fp4kit.kernels import problem
from fp4kit.kernels.fragment import cost_model, heuristics
from fp4kit.kernels.fragment.config import MmaConfig, WgmmaConfig, WgmmaTile
from fp4kit.reference.experts import GATINGS, GELU_TANH
from tests.kernels import compiler, sass
from tests.kernels.compiler import GPUS
from tests.kernels.configs import format_for

triton = pytest.importorskip("triton")
gemm_dense = pytest.importorskip("fp4kit.kernels.gemm_dense")
gemm_scaled = pytest.importorskip("fp4kit.kernels.gemm_scaled")
w8a16_mma = pytest.importorskip("fp4kit.kernels.fragment.gemm_w8a16")
ARCH_SPECS = gemm_scaled.ARCH_SPECS
pytestmark = pytest.mark.compile
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(scope="module")
def build():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), compiler.start) as pool:
        yield lambda job, *args: pool.submit(job, *args).result()


def assert_sound(report, architecture):
    assert report.spilled_bytes == 0, report.name
    assert report.shared_memory <= GPUS[architecture].shared_memory, report.name
    assert not re.search(r"\bdesc\[UR\d*[13579]\]", report.listing), "ptxas has botched a cache hint"
    if GPUS[architecture].has_wgmma:
        assert not sass.wgmma_races(sass.parse(report.listing)), report.name


def some_of(tiles, variants):
    """The variants in turn, one for each tile. Other Tritons than the tested take a third of a long list."""
    if os.environ.get("FP4KIT_EVERY_VARIANT"):
        return [(tile, *variant) for tile in tiles for variant in variants]
    is_tested = triton.__version__.startswith(TESTED_TRITON)
    tiles = tiles if is_tested or len(tiles) <= 6 else tiles[::3]
    return [(tile, *variants[(index + is_tested) % len(variants)]) for index, tile in enumerate(tiles)]


def assert_fragment_kernel(build, architecture, tile, format, dtype, n, variant):
    is_pipeline = isinstance(tile, WgmmaTile)
    config = (
        WgmmaConfig(tile, 132, GPUS[architecture].shared_memory)
        if is_pipeline
        else MmaConfig(tile, 1 + tile.allows_split_k)
    )
    reports = build(compiler.fragment, architecture, config, format, dtype, n, variant)
    for report in reports:
        assert_sound(report, architecture)
    assert reports[0].registers <= tile.registers

    loop = sass.mma_loop(sass.parse(reports[0].listing))
    counts = Counter(op.name for op in loop)
    operands = counts["HGMMA"] if is_pipeline else counts["HMMA"] // (tile.block_m // 8)
    assert operands > 0
    # NVFP4 shuffles one pair of factors for each operand, and rounding twice for eight rows of a chunk.
    shuffles = operands * (format != "mxfp4") + tile.quantizes_x * 2 * counts["HMMA"] // (4 * tile.strips)
    assert counts["SHFL"] <= shuffles, "the weights left their registers"
    assert not counts.keys() & {"STS", "STSM", "MOVM"}, "the weights left their registers"
    assert ("BAR" in counts) == (not is_pipeline and tile.warps_k != tile.warps), "warps wait for each other"
    if is_pipeline:
        waits = {op.operands[1] for op in loop if op.opcode.startswith("WARPGROUP.DEPBAR")}
        assert waits == {"0x2", *["0x0"] * (format == "fp8-1x128")}, "decoding no longer overlaps the wgmma"
    else:
        assert reports[0].shared_memory <= tile.shared_memory(STORED_FORMATS[format])
        assert all(".128" in op.opcode for op in loop if op.name == "LDGSTS"), "a copy is narrow"


@pytest.mark.parametrize(
    ("tile", "format", "dtype", "n", "variant"),
    some_of(
        heuristics.tiles_for(GPUS["sm_90"]),
        [
            ("mxfp4", BF16, 4096, (BF16, None, False)),
            ("mxfp4", FP16, 4096, (FP16, FP16, False)),
            ("nvfp4", FP16, 4096, (FP16, None, False)),
            ("nvfp4", BF16, 199, (FP32, FP32, True)),
        ],
    ),
    ids=str,
)
def test_hopper(build, tile, format, dtype, n, variant):
    assert_fragment_kernel(build, "sm_90", tile, format, dtype, n, variant)


@pytest.mark.parametrize(
    ("tile", "architecture", "format", "dtype"),
    some_of(
        heuristics.tiles_for(GPUS["sm_80"]),
        [
            ("sm_80", "nvfp4", BF16),
            ("sm_89", "nvfp4", FP16),
            ("sm_86", "mxfp4", BF16),
            ("sm_80", "mxfp4", FP16),
        ],
    ),
    ids=str,
)
def test_ampere_and_ada(build, architecture, tile, format, dtype):
    assert_fragment_kernel(build, architecture, tile, format, dtype, 4096, (dtype, dtype, False))


@pytest.mark.parametrize(
    ("target", "dtype"),
    some_of(
        [(name, tile) for name in ("sm_90", "sm_80") for tile in heuristics.special_tiles_for(GPUS[name])],
        [(BF16,)],
    ),
    ids=str,
)
def test_tiles_that_round_x_or_read_aiters_layout(build, target, dtype):
    architecture, tile = target
    format, bias = ("mxfp4", None) if tile.layout == "aiter" else ("nvfp4", dtype)
    assert_fragment_kernel(build, architecture, tile, format, dtype, 4096, (dtype, bias, False))


@pytest.mark.parametrize(
    ("target", "dtype", "n", "variant"),
    some_of(
        [(name, tile) for name in ("sm_90", "sm_86") for tile in heuristics.residual_tiles_for(GPUS[name])],
        [(BF16, 4096, (BF16, None, False)), (FP16, 199, (BF16, FP32, False))],
    ),
    ids=str,
)
def test_tiles_that_add_corrections(build, target, dtype, n, variant):
    assert_fragment_kernel(build, *target, "nvfp4+fp8", dtype, n, variant)


@pytest.mark.parametrize(
    ("tile", "format", "dtype", "n", "variant"),
    some_of(
        list(cost_model.WGMMA_W8A16_TILES),
        [("nvfp4", BF16, 4096, (BF16, None, False)), ("mxfp4", FP16, 199, (FP16, FP32, True))],
    ),
    ids=str,
)
def test_w8a16_on_hopper(build, tile, format, dtype, n, variant):
    assert_fragment_kernel(build, "sm_90", tile, format_for(tile, format), dtype, n, variant)


def fused(tiles, fusions, **problem_fields):
    """Each tile with the epilogues that it takes, in turn."""
    gemm = problem.GemmProblem(FORMATS["nvfp4"], BF16, 1, 4096, 4096, **problem_fields)
    options = [
        [each for fusion in fusions if (each := heuristics.fused_tile(tile, gemm, fusion))] for tile in tiles
    ]
    if os.environ.get("FP4KIT_EVERY_VARIANT"):
        return list(itertools.chain(*options))
    return [own[index % len(own)] for index, own in enumerate(options)]


GATES = [problem.Fusion(gating) for gating in (*GATINGS.values(), GELU_TANH)]
NORMS = [problem.Fusion(starts_norm=True), dataclasses.replace(GATES[0], finishes_norm=True)]


@pytest.mark.parametrize(
    ("target", "format"),
    some_of(
        [
            *(("sm_90", tile) for tile in fused(cost_model.MMA_DECODE_TILES, NORMS)),
            *(("sm_90", tile) for tile in fused(list(cost_model.WGMMA_PLAIN_TILES)[::2], GATES)),
            *(
                ("sm_80", tile)
                for tile in fused(heuristics.tiles_for(GPUS["sm_80"])[-3:], [*NORMS, GATES[0]])
            ),
        ],
        [("nvfp4",), ("mxfp4",)],
    ),
    ids=str,
)
def test_fused_epilogues(build, target, format):
    assert_fragment_kernel(build, *target, format, BF16, 4096, (BF16, BF16, False))


# An FP8 tile's totals fill its registers. A few values may wait in memory, outside every main loop.
FP8_SPILL_BYTES = 64
FP8_VARIANTS = [
    ("nvfp4", BF16, 4096, (BF16, None, True)),
    ("mxfp4", FP16, 4096, (FP16, FP16, True)),
    ("nvfp4", FP16, 199, (FP16, FP32, True)),
]


def assert_fp8_kernel(report, architecture, tile, widths=1):
    program = sass.parse(report.listing)
    assert report.spilled_bytes <= FP8_SPILL_BYTES
    assert report.registers <= tile.registers
    loops = sass.mma_loops(program)
    assert len(loops) == widths
    for loop in loops:
        counts = Counter(op.name for op in loop)
        fragments = counts["QGMMA"] or counts["QMMA"] // (tile.block_m // 8)
        assert fragments > 0
        assert not counts.keys() & {"LDL", "STL", "STS", "STSM", "SHFL", "HMMA", "HGMMA", "F2FP"}
        # Ten permutes and nine logic operations make a fragment.
        assert counts["PRMT"] + counts["LOP3"] <= 20 * fragments
    if architecture == "sm_90":
        assert not sass.wgmma_races(program)
        waits = Counter(op.operands[1] for op in program if op.opcode.startswith("WARPGROUP.DEPBAR"))
        assert waits["0x0"] == widths, "decoding no longer overlaps the wgmma"
        assert not any(op.name == "R2UR" for op in itertools.chain(*loops)), "the stage is no longer uniform"


@pytest.mark.parametrize(
    ("target", "format", "dtype", "n", "variant"),
    some_of(
        [(name, tile) for name in ("sm_89", "sm_90") for tile in heuristics.fp8_tiles_for(GPUS[name])][::-1],
        FP8_VARIANTS,
    ),
    ids=str,
)
def test_fp8_tiles(build, target, format, dtype, n, variant):
    architecture, tile = target
    config = (
        WgmmaConfig(tile, 132, GPUS["sm_90"].shared_memory) if architecture == "sm_90" else MmaConfig(tile)
    )
    (report,) = build(compiler.fragment, architecture, config, format, dtype, n, variant)
    assert_fp8_kernel(report, architecture, tile)
    assert ("UTMASTG" in report.listing) == (n % 16 == 0 and getattr(tile, "staged_bands", 0) > 0)


@pytest.mark.parametrize(
    ("architecture", "format", "dtype", "n", "variant"), some_of(["sm_90", "sm_89"], FP8_VARIANTS), ids=str
)
def test_grouped_fp8_tiles(build, architecture, format, dtype, n, variant):
    tile = heuristics.grouped_fp8_tile(
        problem.GemmProblem(FORMATS[format], dtype, 64, n, 4096, 32), GPUS[architecture]
    )
    report = build(compiler.grouped, architecture, tile, format, dtype, n, variant)
    assert_fp8_kernel(report, architecture, tile, len(getattr(tile, "widths", [0])))


def test_on_ada_fp8_takes_fewer_instructions_than_16_bits(build, format):
    (fp8,) = heuristics.fp8_tiles_for(GPUS["sm_89"])
    sizes = []
    for tile in (fp8, dataclasses.replace(fp8, is_fp8=False)):
        (report,) = build(compiler.fragment, "sm_89", MmaConfig(tile), format, BF16, 4096, (BF16, None, True))
        # A NOP only fills time that an MMA takes anyway.
        sizes.append(sum(op.name != "NOP" for op in sass.mma_loop(sass.parse(report.listing))))
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize(
    ("target", "dtype", "order", "reads_c"),
    some_of(
        [(name, tile) for name in ("sm_90", "sm_100") for tile in gemm_dense.TILES],
        [(BF16, (False, False), True), (FP16, (True, True), False)],
    ),
    ids=str,
)
def test_the_dense_gemm_moves_everything_by_tma(build, target, dtype, order, reads_c):
    report, compiled_boxes, encoded_boxes = build(compiler.dense, *target, dtype, order, reads_c)
    assert_sound(report, target[0])
    assert compiled_boxes == encoded_boxes
    names = {op.name for op in sass.parse(report.listing)}
    assert names >= {
        "UTMALDG",
        "UTMASTG",
        {"sm_90": "HGMMA", "sm_100": "UTCHMMA"}[target[0]],
    }
    assert not names & {"LDG", "LDGSTS", "STG"}


@pytest.mark.parametrize(
    ("architecture", "form", "m", "k", "act_quant", "dtype"),
    [
        ("sm_90", problem.VALUES, 16, 28672, ActQuant("nvfp4", 128), BF16),
        ("sm_90", problem.AITER_VALUES, 256, 1536, ActQuant("mxfp4"), BF16),
        ("sm_90", problem.FP8, 4096, 28672, ActQuant("mxfp4", 128), BF16),
        ("sm_90", problem.SHUFFLED_FP8, 4096, 14336, ActQuant("fp8"), FP16),
        ("sm_90", problem.SHUFFLED_FP8, 128, 28672, ActQuant("fp8", 128), BF16),
        ("sm_89", problem.SHUFFLED_FP8, 4096, 4096, ActQuant("fp8"), BF16),
        ("sm_89", problem.FP8, 4096, 65536, ActQuant("mxfp4"), FP32),
        ("sm_80", problem.VALUES, 4096, 14336, ActQuant("fp8", 32), BF16),
    ],
    ids=str,
)
def test_preparing_x(build, architecture, form, m, k, act_quant, dtype):
    report = build(compiler.preparation, architecture, form, m, k, act_quant, dtype)
    assert_sound(report, architecture)
    assert ".ftz" not in report.ptx, "subnormal values would be flushed"
    assert form.is_shuffled or report.shared_memory <= 256, "x goes through shared memory"


@pytest.mark.parametrize(("architecture", "rotation"), [("sm_90", 128), ("sm_89", None)])
def test_around_the_fp8_cores(build, architecture, rotation):
    for report in build(compiler.around_the_fp8_units, architecture, rotation):
        assert_sound(report, architecture)


NATIVE = {
    ("gfx950", "mxfp4"): r"v_mfma_scale_f32_16x16x128_f8f6f4 .* cbsz:4 blgp:4",
    ("sm_100", "mxfp4"): r"tcgen05\.mma\S*kind::mxf4\.block_scale",
    ("sm_100", "nvfp4"): r"tcgen05\.mma\S*kind::mxf4nvf4\.block_scale",
    ("sm_120", "mxfp4"): r"mma\.sync\S*m16n8k64\S*block_scale\S*e2m1\.e2m1\.f32\.ue8m0",
    ("sm_120", "nvfp4"): r"mma\.sync\S*m16n8k64\S*block_scale\S*e2m1\.e2m1\.f32\.ue4m3",
}
ANY_MMA = r"^\s*(?:@\S+ )?((?:v_mfma|tcgen05\.mma|mma\.sync).*)"


@pytest.mark.parametrize(
    ("product", "k", "splits", "dtype"),
    some_of(
        [
            (architecture, format, layout, x_kind, tile)
            for architecture, units in ARCH_SPECS.items()
            for format, layout in dict.fromkeys(
                [*((each.name, units.layout.name) for each in units.formats), ("mxfp4", "aiter")]
            )
            for x_kind, tiles in units.tiles.items()
            if layout == units.layout.name or x_kind != "values"
            for tile in tiles
            if tile.reads(LAYOUTS[layout])
        ],
        [(14336, 1, BF16), (720, 2, FP16)],
    ),
    ids=str,
)
def test_fp4_units(build, product, k, splits, dtype):
    architecture, format, layout, x_kind, tile = product
    k += k % FORMATS[format].block_size
    reports = build(
        compiler.scaled,
        architecture,
        gemm_scaled.ScaledConfig(x_kind, tile, splits),
        format,
        layout,
        k,
        dtype,
    )
    for report in reports:
        assert_sound(report, architecture)
    code = "\n".join(report.ptx or report.listing for report in reports)
    multiplies = re.findall(ANY_MMA, code, re.MULTILINE)
    assert multiplies
    if x_kind != "values":
        assert all(re.match(NATIVE[architecture, format], each) for each in multiplies), (
            "it fell back to bf16"
        )
        assert re.search(r"v_cvt_scalef32_pk_fp4_f32|cvt\.rn\.satfinite\.e2m1x2", code)


@pytest.mark.parametrize("architecture", ["sm_100", "sm_120"])
@pytest.mark.parametrize(("m", "k"), [(128, 14336), (4096, 8192)])
def test_encoding_long_rows_of_x(build, architecture, m, k):
    assert_sound(*build(compiler.encoder, architecture, m, k, ActQuant("nvfp4")), architecture)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("m", [1, 4096])
def test_general_on_hopper(build, format, dtype, m):
    assert_sound(*build(compiler.general, "sm_90", format, "fragment", dtype, m), "sm_90")


@pytest.mark.parametrize("architecture", [name for name in GPUS if name != "sm_90"])
@pytest.mark.parametrize(("format", "dtype", "m"), [("nvfp4", BF16, 4096), ("mxfp4", FP16, 1)], ids=str)
def test_general_elsewhere(build, architecture, format, dtype, m):
    layout = "fragment" if GPUS[architecture].capability in (80, 86, 89) else "portable"
    layout = ARCH_SPECS[architecture].layout.name if architecture in ARCH_SPECS else layout
    assert_sound(*build(compiler.general, architecture, format, layout, dtype, m), architecture)


@pytest.mark.parametrize(
    ("target", "format", "rotation"),
    some_of(
        [("sm_90", "fragment"), ("sm_80", "fragment"), ("gfx950", "aiter"), ("sm_100", "blocked")],
        [("mxfp4", None), ("nvfp4", 128)],
    ),
    ids=str,
)
def test_converters(build, target, format, rotation):
    architecture, layout = target
    rules = FORMATS[format].scale_rules[:3] if architecture == "sm_90" else ["search"]
    for report in build(compiler.converters, architecture, format, layout, rules, rotation):
        assert_sound(report, architecture)
        assert ".ftz" not in report.ptx, "subnormal scales would be flushed"


@pytest.mark.parametrize(("architecture", "layout"), [("sm_90", "fragment"), ("gfx950", "aiter")])
def test_corrections_in_the_triton_kernels(build, architecture, layout):
    reports = build(compiler.converters, architecture, "nvfp4+fp8", layout, ["absmax"], None)
    for report in reports + build(compiler.general, architecture, "nvfp4+fp8", layout, BF16, 4096):
        assert_sound(report, architecture)


@pytest.mark.parametrize(
    ("architecture", "format", "n", "rotation"),
    some_of(["sm_90", "gfx950"], [("nvfp4", 1, 32), ("mxfp4", 64, None)]),
    ids=str,
)
def test_fake_quantize(build, architecture, format, n, rotation):
    for report in build(compiler.training, architecture, format, n, rotation):
        assert_sound(report, architecture)
        assert ".ftz" not in report.ptx, "subnormal scales would be flushed"


@pytest.mark.parametrize(
    ("architecture", "dtype", "group", "size", "width"),
    [
        ("sm_90", BF16, 4, 128, 4096),
        ("sm_86", FP16, 16, 256, 16384),
        ("sm_100", BF16, 3, 80, 2880),
        ("gfx950", BF16, 8, 128, 8192),
    ],
    ids=str,
)
def test_the_kernels_between_a_decoders_gemms(build, architecture, dtype, group, size, width):
    for report in build(compiler.decoding, architecture, dtype, group, size, width):
        assert_sound(report, architecture)
        assert ("griddepcontrol.wait" in report.ptx) == (architecture == "sm_90")


@pytest.mark.parametrize(
    ("architecture", "format", "count"),
    [("sm_90", "nvfp4", 10), ("sm_90", "mxfp4", 1), ("gfx950", "mxfp4", 3)],
)
def test_gptq(build, architecture, format, count):
    assert_sound(*build(compiler.gptq, architecture, format, count), architecture)


@pytest.mark.parametrize(
    ("target", "format", "dtype", "n", "variant"),
    some_of(
        [(name, tile) for name in ("sm_90", "sm_86") for tile in heuristics.grouped_tiles_for(GPUS[name])]
        + [("sm_90", tile) for tile in heuristics.GROUPED_W8A16_TILES]
        + [("sm_90", tile) for tile in fused(heuristics.grouped_tiles_for(GPUS["sm_90"]), GATES, experts=32)],
        [("mxfp4", FP16, 2880, (FP16, FP16, False)), ("nvfp4", BF16, 199, (BF16, FP32, True))],
    ),
    ids=str,
)
def test_grouped_tiles(build, target, format, dtype, n, variant):
    architecture, tile = target
    report = build(compiler.grouped, *target, format_for(tile, format), dtype, n, variant)
    assert_sound(report, architecture)
    assert report.registers <= tile.registers
    if isinstance(tile, WgmmaTile):
        ops = sass.parse(report.listing)
        waits = Counter(op.operands[1] for op in ops if op.opcode.startswith("WARPGROUP.DEPBAR"))
        assert waits["0x0"] == len(tile.widths), "decoding no longer overlaps the wgmma"
        # Only the zeroing of the tail may store less.
        assert n % 16 or sum(op.opcode.startswith("STG.E.U16") for op in ops) < tile.bands, (
            "stores are narrow"
        )
    else:
        assert report.shared_memory <= tile.shared_memory(FORMATS[format]) <= GPUS[architecture].shared_memory


@pytest.mark.parametrize(
    ("target", "format", "dtype", "m"),
    some_of([("sm_90", "fragment"), ("gfx950", "aiter")], [("nvfp4", BF16, 4096), ("mxfp4", FP16, 1)]),
    ids=str,
)
def test_the_triton_kernels_for_experts(build, target, format, dtype, m):
    architecture, layout = target
    for report in build(compiler.around_the_experts, architecture, format, layout, dtype, m):
        assert_sound(report, architecture)


@pytest.mark.parametrize(
    ("tile", "architecture", "block", "dtype", "experts"),
    some_of(
        list(dict.fromkeys(itertools.chain(*w8a16_mma.TILES.values()))),
        [("sm_90", 0, BF16, None), ("sm_86", 128, FP16, 32), ("sm_90", 128, BF16, None)],
    ),
    ids=str,
)
def test_fp8_weights_go_straight_to_registers(build, tile, architecture, block, dtype, experts):
    (report,) = build(compiler.w8a16, architecture, tile, block, dtype, 8, experts)
    assert_sound(report, architecture)
    assert "mma.sync" in report.ptx
    assert "cp.async" not in report.ptx


@pytest.mark.parametrize(
    ("architecture", "block", "dtype", "m", "experts"),
    some_of(
        ["sm_90", "sm_86", "sm_120", "gfx942", "sm_90", "sm_100"],
        [
            (0, BF16, 4096, None),
            (128, FP16, 4096, 8),
            (32, BF16, 1, 32),
            (0, FP16, 100, None),
            (0, FP32, 9, None),
        ],
    ),
    ids=str,
)
def test_the_triton_kernel_for_fp8_weights(build, architecture, block, dtype, m, experts):
    assert_sound(*build(compiler.w8a16, architecture, None, block, dtype, m, experts), architecture)


@pytest.mark.parametrize(
    ("architecture", "format", "layout"),
    [
        ("sm_90", "nvfp4", "fragment"),
        ("sm_80", "fp8", "portable"),
        ("sm_100", "nvfp4", "blocked"),
        ("gfx950", "mxfp4", "aiter"),
    ],
)
def test_embedding(build, architecture, format, layout):
    assert_sound(*build(compiler.embedding, architecture, format, layout), architecture)


@pytest.mark.parametrize(
    ("architecture", "format", "rotation", "dtype"),
    some_of(["sm_90", "sm_80"], [("nvfp4", None, BF16), ("mxfp4", 32, FP16)]),
    ids=str,
)
def test_expanding_for_the_backward_pass(build, architecture, format, rotation, dtype):
    assert_sound(build(compiler.expand, architecture, format, rotation, dtype), architecture)
