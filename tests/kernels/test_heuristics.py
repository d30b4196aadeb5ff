"""The fragment kernels' configs, for GPUs that are not here."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4kit.core.formats import FORMATS, NVFP4, RESIDUAL, fp8_format
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.fragment.config import MAX_SPLIT_K, MmaConfig
from fp4kit.kernels.problem import Fusion, GemmProblem
from tests.kernels.compiler import GPUS

H100 = GPUS["sm_90"]
SLICE = dataclasses.replace(H100, name="a seventh of an H100", num_sms=16)
each_card = pytest.mark.parametrize(
    "info",
    [*(GPUS[name] for name in ("sm_80", "sm_86", "sm_89", "sm_90")), SLICE],
    ids=lambda info: info.name,
)
each_weight = pytest.mark.parametrize(("n", "k"), [(576, 1536), (4096, 4096), (3584, 18944), (28672, 4096)])
sizes = st.integers(0, 24).flatmap(lambda power: st.integers(1 << power, 2 << power))


def gemm_problem(m, n, k, format=NVFP4):
    return GemmProblem(format, torch.bfloat16, m, n, k)


@each_card
@given(m=sizes, n=sizes, blocks=sizes)
def test_any_shape_gets_only_legal_configs(info, format, m, n, blocks):
    format = FORMATS[format]
    problem = gemm_problem(m, n, blocks * format.block_size, format)
    everything = heuristics.estimates(heuristics.tiles_for(info), problem, info)
    assert heuristics.tuning_candidates(problem, info)[0] == heuristics.best_config(problem, info)
    assert set(heuristics.tuning_candidates(problem, info)) <= everything.keys()
    assert len(set(map(str, everything))) == len(everything)
    for choice in everything:
        tile = choice.tile
        if isinstance(choice, MmaConfig):
            assert tile.shared_memory(format) <= info.shared_memory
            assert 1 <= choice.split_k <= min(MAX_SPLIT_K, -(-problem.k // 64))
            assert choice.split_k == 1 or (tile.allows_split_k and choice.split_k * m * n * 4 < 32e6)
        else:
            assert choice.shared_memory <= info.shared_memory
            assert tile.stages(format, choice.shared_memory) >= 3
            assert choice.num_ctas <= 2 * info.num_sms
            assert (choice.num_ctas + 1) * choice.split_tiles * tile.steps(problem.k) < 1 << 31


@each_card
@given(m=sizes, n=sizes, blocks=sizes)
def test_with_corrections_any_shape_is_one_launch_that_fits(info, m, n, blocks):
    choice = heuristics.best_config(gemm_problem(m, n, 16 * blocks, RESIDUAL), info)
    assert choice.tile.has_corrections
    if isinstance(choice, MmaConfig):
        assert choice.split_k == 1
        assert choice.tile.shared_memory(RESIDUAL) <= info.shared_memory
    else:
        assert choice.tile.stages(RESIDUAL, choice.shared_memory) >= 3


@pytest.mark.parametrize("info", [GPUS["sm_89"], H100, SLICE], ids=lambda info: info.name)
@given(m=sizes, n=sizes, blocks=sizes)
def test_any_shape_gets_an_fp8_config_that_fits(info, format, m, n, blocks):
    format = FORMATS[format]
    problem = gemm_problem(m, n, blocks * format.block_size, format).as_w4a8()
    everything = heuristics.tunable_configs(problem, info)
    assert heuristics.best_fp8_config(problem, info) in everything
    for choice in everything:
        assert choice.tile.is_fp8
        assert problem.k <= 1 << 16 or choice.tile.block_m <= 192
        if isinstance(choice, MmaConfig):
            assert choice.tile.shared_memory(format) <= info.shared_memory
        else:
            assert choice.tile.stages(format, choice.shared_memory) >= 3


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (3584, 18944), (28672, 4096)])
def test_fp8_is_estimated_faster_for_prefill_and_slower_for_decoding(architecture, n, k):
    for m in (1, 16, 32, 256, 300, 1000, 4096):
        fp8, sixteen = heuristics.estimated_times(gemm_problem(m, n, k), GPUS[architecture])
        assert (fp8 < sixteen) == (m > 32), m


@each_card
@each_weight
def test_every_batch_size_of_a_weight_takes_at_most_ten_compiles(info, n, k):
    choices = [
        heuristics.best_config(gemm_problem(m, n, k), info) for m in (*range(1, 300), *range(300, 9000, 29))
    ]
    adds_parts = any(isinstance(choice, MmaConfig) and choice.split_k > 1 for choice in choices)
    assert len({choice.tile for choice in choices}) + adds_parts <= 10


@each_weight
def test_the_estimated_time_has_no_cliff(n, k):
    def time(m):
        choice = heuristics.best_config(gemm_problem(m, n, k), H100)
        return heuristics.estimates([choice.tile], gemm_problem(m, n, k), H100)[choice]

    for m in (*range(8, 256, 8), *range(256, 2049, 32)):
        assert 0.9 < time(m + 1) / time(m) < 1.4, m


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 4096, 4096), (16, 2048, 8192), (64, 4096, 4096), (256, 1024, 14336)]
)
def test_a_small_gemm_is_spread_over_the_gpu(m, n, k):
    choice = heuristics.best_config(gemm_problem(m, n, k), H100)
    blocks = choice.tile.num_tiles(m, n) if isinstance(choice, MmaConfig) else choice.num_ctas
    assert blocks > 0.7 * H100.num_sms


@pytest.mark.parametrize("room", range(1, 8))
def test_a_claim_leaves_room_for_that_many_blocks_and_no_more(room):
    assert H100.max_ctas_per_sm(H100.shared_memory_per_cta(room)) == room
    assert H100.max_ctas_per_sm(H100.shared_memory_to_cap_ctas(room)) == room


@pytest.mark.parametrize("block", [0, 128])
def test_a_decoders_fp8_gemms_take_the_wgmma_kernel_with_no_room_beside_it(block):
    info = GPUS["sm_90"]
    problem = GemmProblem(fp8_format(1, block), torch.bfloat16, 1, 4096, 14336)
    assert heuristics.is_small_for_w8a16_wgmma(problem, info)
    config = heuristics.fused_config(heuristics.best_config(problem, info), problem, Fusion(), info)
    assert config.tile.is_w8a16
    assert config.num_ctas > info.num_sms or info.max_ctas_per_sm(config.shared_memory) == 1
