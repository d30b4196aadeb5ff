"""The pipeline kernel's schedule, run in Python on the arguments that its launcher passes."""

import types
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4kit.core.formats import MXFP4
from fp4kit.kernels.fragment.pipeline import choices
from fp4kit.kernels.fragment.settings import Problem
from tests.kernels.compiler import CARDS
from tests.kernels.emulation import as_python

pytest.importorskip("triton")
H100 = CARDS["sm_90"]


def divide(dividend, divisor):
    assert 0 <= dividend < 1 << 31
    return (dividend << 2) * divisor.reciprocal >> 64


def work_of(block, plan, block_n):
    from fp4kit.kernels.fragment.pipeline import schedule as module

    kernel_language = types.SimpleNamespace(
        program_id=lambda axis: block,
        minimum=min,
        maximum=max,
        to_tensor=int,
        where=lambda condition, a, b: a if condition else b,
    )
    schedule = as_python(module, gl=kernel_language, divide=divide)
    share = schedule.share_of_block(plan)
    stints = [schedule.stint(plan, share, index, block_n) for index in range(share.stints)]
    return stints, schedule.leaves_sums(plan, share), schedule.first_helper(plan, share)


@settings(max_examples=60)
@given(
    tile=st.sampled_from(list(choices.TILES)),
    m=st.integers(1, 3000),
    n=st.integers(1, 9000),
    blocks=st.integers(1, 300),
)
def test_every_step_is_done_once_and_every_sum_is_collected(tile, m, n, blocks):
    problem = Problem(MXFP4, torch.bfloat16, m, n, 32 * blocks)
    steps = tile.steps(problem.k)
    for choice in choices.candidates(tile, problem, H100):
        plan = choice.launcher(problem, H100).schedule
        done, awaited, left = defaultdict(list), {}, {}
        for block in range(choice.blocks):
            stints, leaves_sums, first_helper = work_of(block, plan, tile.block_n)
            assert stints
            assert choice.cluster == 1 or len(stints) == 1
            # Sums are left before anything is waited for.
            assert [index for index, stint in enumerate(stints) if stint.end_step < steps] == [
                0
            ] * leaves_sums
            for stint in stints:
                corner = stint.first_m, stint.first_n
                assert stint.first_step < stint.end_step
                done[corner] += range(stint.first_step, stint.end_step)
                if stint.end_step < steps:
                    left[block] = corner
                elif stint.first_step > 0:
                    awaited |= dict.fromkeys(range(first_helper, block), corner)
                    first_helper = block
            assert first_helper == block

        assert awaited == left
        assert done.keys() == {(i, j) for i in range(0, m, plan.rows) for j in range(0, n, tile.block_n)}
        assert plan.rows <= tile.block_m
        assert all(each == list(range(steps)) for each in done.values())


@given(dividend=st.integers(0, (1 << 31) - 1), value=st.integers(1, (1 << 31) - 1))
def test_reciprocals_divide_exactly(dividend, value):
    from fp4kit.kernels.fragment.pipeline.launcher import divisor

    just_below = max(0, dividend - dividend % value - 1)
    assert all(divide(each, divisor(value)) == each // value for each in (dividend, just_below))
