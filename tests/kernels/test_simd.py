"""What the conformance suite does not ask of the CPU's kernels: their pieces, threads, memory and choice."""

import ctypes
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.dispatch import cpu
from fp4kit.extras import quantize_residual
from fp4kit.kernels.cpu import config, parallel
from tests.conftest import CPU, use_backend
from tests.kernels.cpus import KERNELS, as_parameters
from tests.oracles import BLOCK, DTYPES, assert_gemm, assert_grouped, assert_same, values_of
from tests.samples import identity, offsets_for, rows, stack, weight

BF16 = torch.bfloat16


@pytest.fixture(params=as_parameters(KERNELS))
def kernel(request, monkeypatch):
    use_backend(request.param, monkeypatch)
    return KERNELS[request.param]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["openmp", "pool"])
def team(request, monkeypatch):
    if request.param == "pool":
        monkeypatch.setattr(parallel, "_openmp", None)
    elif parallel._openmp is None:
        pytest.skip("torch's OpenMP cannot be reached")


def test_more_than_one_of_every_piece(kernel, format, set_threads):
    set_threads(1)
    k = 4 * config.TILE_SIDE + 3 * BLOCK[format]
    w, x = weight(config.TILE_SIDE + 35, k, format, CPU), rows(config.BLOCK_M + 31, k, BF16, CPU)
    bias = torch.randn(w.shape[0])
    assert fp4kit.explain(x, w).kernel == str(kernel)
    assert_gemm(fp4kit.linear(x, w, bias, out_dtype=torch.float32), x, values_of(w), bias)


def test_experts_that_straddle_groups_and_blocks(kernel, format):
    counts = [15, 2, 0, config.BLOCK_M + 14, 1, 33]
    w, x, offsets = (
        stack(6, 70, 96, format, CPU),
        rows(sum(counts) + 3, 96, BF16, CPU),
        offsets_for(counts, CPU),
    )
    assert fp4kit.explain(x, w).kernel == f"grouped {kernel}"
    assert_grouped(fp4kit.grouped_linear(x, w, offsets), x, values_of(w), offsets)


def test_a_subnormal_x_is_not_lost(kernel):
    codes, scales = weight(8, 32, "mxfp4", CPU).codes, torch.full((8, 1), 240, dtype=torch.uint8)
    w, x = FP4Tensor.from_packed(codes, scales, "mxfp4"), torch.eye(32, dtype=BF16) * 2.0**-130
    assert_same(
        fp4kit.linear(x.view(2, 16, 32), w).flatten(0, 1), (values_of(w).T.double() * 2.0**-130).to(BF16)
    )


def test_a_subnormal_weight_in_a_stack_is_not_lost(kernel):
    w = stack(2, 8, 32, "mxfp4", CPU)
    w = FP4Tensor.from_packed(w.codes, w.scales.index_fill(0, torch.tensor(1), 1), "mxfp4")
    x, offsets = rows(5, 32, BF16, CPU) * 2.0**100, offsets_for([2, 3], CPU)
    assert_grouped(fp4kit.grouped_linear(x, w, offsets), x, values_of(w), offsets)


def against_a_wall(tensor):
    """A copy whose last byte is followed by a page that cannot be touched."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(("m", "n", "blocks"), [(1, 1, 1), (3, 5, 3), (19, 33, 35), (48, 130, 1)])
def test_nothing_is_touched_past_the_end(kernel, format, m, n, blocks, dirty_memory):
    k, allocate = blocks * BLOCK[format], torch.empty
    w, x, bias = weight(n, k, format, CPU), rows(m, k, BF16, CPU), torch.randn(n).half()
    expected = fp4kit.linear(x, w, bias)
    w._packed.codes, w._packed.scales = against_a_wall(w.codes), against_a_wall(w.scales)
    dirty_memory.setattr(torch, "empty", lambda *size, **options: against_a_wall(allocate(*size, **options)))
    assert_same(fp4kit.linear(against_a_wall(x), w, against_a_wall(bias)), expected)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_value_is_read_exactly(dtype):
    x = torch.zeros(1 << 16, 16, dtype=dtype)
    x[:, 0] = torch.arange(1 << 16).to(torch.int16).view(dtype)
    w = identity(16, "nvfp4", CPU)
    # In parts too short for torch to be given them.
    y = torch.cat([fp4kit.linear(part, w, out_dtype=torch.float32) for part in x.split(32)])
    assert_same(y[:, 0], x[:, 0].float())


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_results_round_to_nearest_even(dtype):
    """On every value, on every tie, and a bit to either side of each. The bias carries them."""
    values = torch.arange(1 << 16).to(torch.int16).view(dtype).double()
    steps = values.diff(append=values[:1])
    steps = torch.where(steps.isinf(), steps.roll(1), steps)
    centres = torch.cat((values, values + steps / 2)).float().view(torch.int32)
    bias = torch.cat((centres - 1, centres, centres + 1)).view(torch.float32)
    y = fp4kit.linear(torch.zeros(16), weight(len(bias), 16, "nvfp4", CPU), bias, out_dtype=dtype)
    assert_same(y, bias.to(dtype))


@pytest.mark.parametrize("m", [1, 7, 40])
def test_bits_do_not_depend_on_the_threads(team, set_threads, format, m):
    w, x = weight(700, 1056, format, CPU), rows(m, 1056, BF16, CPU)
    results = []
    for threads in 1, 2, 5:
        set_threads(threads)
        results.append(fp4kit.linear(x, w, out_dtype=torch.float32))
    assert_gemm(results[0], x, values_of(w))
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize(("n", "expected"), [(512, [1, 3, 2]), (8, [1, 1, 1])])
def test_as_many_threads_as_torch_has(set_threads, monkeypatch, n, expected):
    w, x, sizes, run = weight(n, 512, "nvfp4", CPU), rows(1, 512, BF16, CPU), [], parallel.parallel_for
    fp4kit.explain(x, w)
    monkeypatch.setattr(
        parallel, "parallel_for", lambda *arguments: sizes.append(arguments[-1]) or run(*arguments)
    )
    for threads in 1, 3, 2:
        set_threads(threads)
        fp4kit.linear(x, w)
    assert sizes == expected


def test_calls_that_share_a_plan_differ_in_strides_and_scales():
    w, x = weight(40, 64, "nvfp4", CPU), rows(6, 64, BF16, CPU)
    by_row = FP4Tensor.from_packed(w.codes, w.scales, "nvfp4", global_scale=torch.rand(40, 1) + 0.5)
    for operand in x, x.T.contiguous().T, x.repeat(1, 2)[:, :64], x.view(2, 3, 64), x[:1].expand(6, 64):
        for matrix in w, by_row, w:
            y = fp4kit.linear(operand, matrix)
            assert_gemm(y.view(6, 40), operand.reshape(6, 64), values_of(matrix))


def test_a_gemm_leaves_nothing_behind_for_the_next():
    fp4kit.linear(torch.full((40, 512), torch.nan, dtype=BF16), weight(300, 512, "nvfp4", CPU))
    w, x = weight(33, 48, "nvfp4", CPU), rows(7, 48, BF16, CPU)
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


def test_concurrent_callers(team, set_threads):
    set_threads(3)
    w, inputs = weight(300, 1024, "nvfp4", CPU), [rows(m, 1024, BF16, CPU) for m in (1, 2, 5, 17, 40)]
    expected = [fp4kit.linear(x, w) for x in inputs]
    with ThreadPoolExecutor(5) as callers:
        results = list(callers.map(lambda x: fp4kit.linear(x, w), inputs * 20))
    assert all(map(torch.equal, results, expected * 20))


def test_a_pool_that_starts_no_thread_leaves_the_work_to_the_caller(set_threads, monkeypatch):
    with ThreadPoolExecutor() as closed:
        monkeypatch.setattr(parallel, "_pool", lambda: closed)
    monkeypatch.setattr(parallel, "_openmp", None)
    set_threads(4)
    w, x = weight(512, 512, "mxfp4", CPU), rows(2, 512, BF16, CPU)
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


def test_torchs_matmul_is_not_used_where_it_may_round(monkeypatch):
    w, x = weight(64, 256, "nvfp4", CPU), rows(config.EXPANDING_ROWS, 256, torch.float32, CPU)
    assert "torch's matmul" in fp4kit.explain(x, w).kernel
    monkeypatch.setattr(torch.Tensor, "addmm_", None)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert_gemm(fp4kit.linear(x, w), x, values_of(w))
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("present", "dtype", "m", "expected"),
    [
        (config.ISAS[:5], BF16, 16, "amx panels"),
        (config.ISAS[:5], BF16, 1, "avx512 fused"),
        (config.ISAS[:5], torch.float16, 16, "avx512 fused"),
        (config.ISAS[1:5], BF16, 1, "avx512-bf16 fused"),
        (config.ISAS[1:5], BF16, 4096, "avx512-bf16 panels"),
        (config.ISAS[1:5], torch.float32, 4096, "avx512 tiles into torch's matmul"),
        (config.ISAS[3:5], BF16, 16, "avx2 fused"),
        ([config.NEON], BF16, 1, "neon fused"),
    ],
)
def test_the_first_choice(present, dtype, m, expected):
    assert str(next(config.candidates(present, dtype, m))) == expected


@pytest.fixture
def unchecked():
    cpu._failure_of.cache_clear()
    yield
    cpu._failure_of.cache_clear()


@pytest.mark.parametrize("fault", ["was off by nan", "RuntimeError: no such instruction"])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_kernel_that_fails_its_check_steps_down(unchecked, monkeypatch, fault, is_grouped):
    def run(*_):
        if "RuntimeError" in fault:
            raise RuntimeError("no such instruction")

    monkeypatch.setattr(parallel, "parallel_for", run)
    w, x = stack(1, 8, 32, "mxfp4", CPU), rows(2, 32, BF16, CPU)
    matrix = FP4Tensor.from_packed(w.codes[0], w.scales[0], "mxfp4")
    with pytest.warns(fp4kit.SlowPathWarning, match=f"failed its self-test on this CPU: .*{fault}"):
        y = fp4kit.grouped_linear(x, w, offsets_for([2], CPU)) if is_grouped else fp4kit.linear(x, matrix)
    assert_gemm(y, x, values_of(matrix))
    explanation = fp4kit.explain(x, w if is_grouped else matrix)
    assert explanation.kernel.startswith("torch tiles")
    assert fault in explanation.reason


def test_the_check_is_blind_to_the_callers_modes(unchecked):
    w, x = weight(8, 32, "nvfp4", CPU), rows(2, 32, BF16, CPU)
    state = torch.get_rng_state()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"), torch.autocast("cpu"):
        assert fp4kit.explain(x, w).kernel.endswith("fused")
    assert torch.equal(torch.get_rng_state(), state)


def test_a_residual_stays_with_torch_and_says_so():
    w, x = quantize_residual(torch.randn(8, 32)), rows(2, 32, BF16, CPU)
    explanation = fp4kit.dispatch.plan_for(x, w._packed, None, BF16).explanation
    assert explanation.kernel == "torch tiles"
    assert "nvfp4+fp8" in explanation.reason
