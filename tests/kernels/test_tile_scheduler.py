"""The pipeline kernel's schedule, run in Python on the arguments that its launcher passes."""

import types
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4kit.core.formats import MXFP4
from fp4kit.kernels.fragment import cost_model, heuristics
from fp4kit.kernels.problem import GemmProblem
from tests.kernels.compiler import GPUS
from tests.kernels.emulation import as_python

module = pytest.importorskip("fp4kit.kernels.fragment.tile_scheduler")
H100 = GPUS["sm_90"]


def divide(dividend, divisor):
    assert 0 <= dividend < 1 << 31
    return (dividend << 2) * divisor.reciprocal >> 64


def work_of(block, plan, block_n):
    kernel_language = types.SimpleNamespace(
        program_id=lambda axis: block,
        minimum=min,
        maximum=max,
        to_tensor=int,
        where=lambda condition, a, b: a if condition else b,
    )
    schedule = as_python(module, gl=kernel_language, divide=divide)
    share = schedule.cta_range(plan)
    work_tiles = [schedule.work_tile(plan, share, index, block_n) for index in range(share.work_tiles)]
    return work_tiles, schedule.has_partial(plan, share), schedule.first_peer(plan, share)


@settings(max_examples=100)
@given(
    tile=st.sampled_from(list(cost_model.WGMMA_COSTS)),
    m=st.integers(1, 3000),
    n=st.integers(1, 9000),
    blocks=st.integers(1, 300),
    more_rows=st.just(0) | st.integers(1, 600),
)
def test_every_step_is_done_once_and_every_sum_is_collected(tile, m, n, blocks, more_rows):
    problem = GemmProblem(MXFP4, torch.bfloat16, m, n, 32 * blocks)
    steps = tile.steps(problem.k)
    for planned in heuristics.wgmma_candidates(tile, problem._replace(m=m + more_rows), H100):
        choice = heuristics.shrink_grid(planned, problem)
        assert more_rows or choice == planned
        assert (choice.cluster_size, choice.num_ctas <= planned.num_ctas) == (planned.cluster_size, True)
        assert planned.is_stream_k or not choice.is_stream_k
        plan = module.make_schedule(choice, problem)
        done, awaited, left = defaultdict(list), {}, {}
        for block in range(choice.num_ctas):
            work_tiles, has_partial, first_peer = work_of(block, plan, tile.block_n)
            assert work_tiles
            assert choice.cluster_size == 1 or len(work_tiles) == 1
            # Sums are left before anything is waited for.
            assert [index for index, work in enumerate(work_tiles) if work.end_step < steps] == [
                0
            ] * has_partial
            for work in work_tiles:
                corner = work.first_m, work.first_n
                assert work.first_step < work.end_step
                done[corner] += range(work.first_step, work.end_step)
                if work.end_step < steps:
                    left[block] = corner
                elif work.first_step > 0:
                    awaited |= dict.fromkeys(range(first_peer, block), corner)
                    first_peer = block
            assert first_peer == block

        assert awaited == left
        assert done.keys() == {(i, j) for i in range(0, m, plan.rows) for j in range(0, n, tile.block_n)}
        assert plan.rows <= tile.block_m
        assert all(each == list(range(steps)) for each in done.values())


@given(dividend=st.integers(0, (1 << 31) - 1), value=st.integers(1, (1 << 31) - 1))
def test_reciprocals_divide_exactly(dividend, value):
    from fp4kit.kernels.fragment.tile_scheduler import fast_divmod

    just_below = max(0, dividend - dividend % value - 1)
    assert all(divide(each, fast_divmod(value)) == each // value for each in (dividend, just_below))
