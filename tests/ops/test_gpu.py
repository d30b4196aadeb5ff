"""What only a real GPU shows: graphs, streams, syncs, memory, and offsets past 32 bits."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp4kit
from fp4kit.dispatch import get_backend
from tests.graphs import captured
from tests.oracles import BLOCK, assert_gemm, assert_same, decode, rounded_activations, values_of
from tests.samples import rows, weight

pytestmark = [
    pytest.mark.usefixtures("clean_memory"),
    pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning"),
]
BF16 = torch.bfloat16


@pytest.mark.parametrize("m", [1, 64])
@pytest.mark.parametrize(
    "options", [{}, {"activations": "mxfp4"}, {"activations": "nvfp4", "input_scale": 0.01}], ids=str
)
def test_a_multiply_neither_syncs_nor_uploads(gpu, format, m, options):
    w, x = weight(512, 4096, format, gpu), rows(m, 4096, BF16, gpu)
    graph, y = captured(lambda: fp4kit.linear(x, w, **options))
    x.copy_(rows(m, 4096, BF16, gpu))
    graph.replay()
    assert_same(y, fp4kit.linear(x, w, **options))


def test_one_quantisation_feeds_two_gemms_in_a_graph(gpu, format):
    ws, x = [weight(n, 512, format, gpu) for n in (64, 200)], rows(5, 512, BF16, gpu)

    def gemms():
        quantised = fp4kit.quantize(x, format)
        return torch.cat([fp4kit.linear(quantised, w) for w in ws], 1)

    graph, y = captured(gemms)
    x.copy_(rows(5, 512, BF16, gpu))
    graph.replay()
    assert_same(y, gemms())


@pytest.mark.parametrize("global_scale", [None, 0.5])
def test_packing_syncs_at_most_once(gpu, global_scale):
    dense = torch.randn(64, 256, device=gpu)
    fp4kit.quantize(dense, global_scale=global_scale)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fp4kit.quantize(dense, global_scale=global_scale)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(("m", "n", "way"), [(256, 4096, "clusters"), (128, 9216, "stream-K")])
def test_two_graphs_replayed_at_once_with_split_k(fragment_gpu, format, m, n, way):
    w = weight(n, 14336, format, fragment_gpu)
    xs = [rows(m, 14336, BF16, fragment_gpu) for _ in range(2)]
    info = get_backend(fragment_gpu).gpu
    if info.has_wgmma and info.num_sms == 132:
        assert way in fp4kit.explain(xs[0], w).kernel
    expected = [fp4kit.linear(x, w) for x in xs]
    graphs = [captured(lambda x=x: [fp4kit.linear(x, w) for _ in range(20)]) for x in xs]
    streams = [torch.cuda.Stream() for _ in xs]
    torch.cuda.synchronize()
    for _ in range(10):
        for (graph, _), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for (_, ys), wanted in zip(graphs, expected, strict=True):
        assert all(torch.equal(y, wanted) for y in ys)


@pytest.mark.parametrize("m", [1, 64])
def test_work_goes_to_the_current_stream(gpu, format, m):
    w, x = weight(512, 4096, format, gpu), rows(m, 4096, BF16, gpu)
    expected, late = fp4kit.linear(x, w), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        assert_same(fp4kit.linear(late.copy_(x), w), expected)


@pytest.mark.parametrize("m", [1, 16, 64, 300, 4096])
@pytest.mark.parametrize("activations", [None, "mxfp4", "nvfp4"])
def test_each_launch_sees_what_the_one_before_wrote(fragment_gpu, format, m, activations):
    """Launches overlap, and each here reads the last one's output, or weights copied just before."""
    ws = [fp4kit.quantize(torch.randn(2048, 2048, device=fragment_gpu) / 45, format) for _ in range(3)]
    x, scratch = rows(m, 2048, BF16, fragment_gpu), ws[0].clone()
    linear = functools.partial(fp4kit.linear, activations=activations)

    def chain(between):
        y = x
        for w in ws * 4:
            y = between(linear(between(linear(y, w)), between(scratch.copy_(w))))
        return y

    expected = chain(lambda value: (torch.cuda.synchronize(), value)[1])
    graph, y = captured(lambda: chain(lambda value: value))
    for _ in range(5):
        graph.replay()
        assert_same(y, expected)


def test_quantise_then_multiply(gpu, format):
    x = rows(1, 1024, BF16, gpu)
    for _ in range(5):
        w = fp4kit.quantize(torch.randn(4096, 1024, device=gpu, dtype=BF16), format)
        assert_gemm(fp4kit.linear(x, w), x, values_of(w))


def test_nothing_is_expanded_or_held_twice(gpu, format):
    dense, x = torch.randn(4096, 4096, device=gpu, dtype=BF16).T, rows(1, 4096, BF16, gpu)
    # On an untested GPU, the first call's self-test takes memory.
    fp4kit.linear(x, fp4kit.quantize(dense, format))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    w = fp4kit.quantize(dense, format)
    fp4kit.linear(x, w)
    assert torch.cuda.max_memory_allocated() - before < 1.2 * w.nbytes


def test_a_fallback_warns_once_and_says_why(fragment_gpu):
    w, x = weight(32, 64, "nvfp4", fragment_gpu), rows(2, 64, torch.float32, fragment_gpu)
    with pytest.warns(fp4kit.SlowPathWarning, match="general kernel, because x is float32") as caught:
        assert_same(fp4kit.linear(x, w), fp4kit.linear(x, w))
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", fp4kit.SlowPathWarning)
        fp4kit.linear(x.bfloat16(), w)


def test_a_device_that_is_not_the_current_one(format):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    w, x = weight(64, 256, format, "cuda:0").to("cuda:1"), rows(4, 256, BF16, "cuda:1")
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@pytest.fixture
def roomy_gpu(gpu):
    if torch.cuda.get_device_properties(gpu).total_memory < 32e9:
        pytest.skip("needs 32 GB")
    return gpu


@pytest.mark.xdist_group("large")
def test_a_weight_of_more_than_2_to_the_32_elements(roomy_gpu, format):
    n, k = 2**21 + 40, 2048
    dense = torch.zeros(n, k, dtype=BF16, device=roomy_gpu)
    dense[-40:].normal_()
    w, tail = fp4kit.quantize(dense, format), fp4kit.quantize(dense[-40:], format)
    del dense
    assert_same(w.dequantize()[-40:], tail.dequantize())
    assert_same(decode(w.codes[-40:], w.scales[-40:], format, w.global_scale), values_of(tail))
    for m in (1, 40):
        x = rows(m, k, BF16, roomy_gpu)
        y = fp4kit.linear(x, w)
        assert_gemm(y[:, -40:], x, values_of(tail))
        assert not y[:, :-40].any()


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("activations", [None, "mxfp4", "nvfp4"])
def test_an_input_and_output_of_more_than_2_to_the_31_elements(roomy_gpu, activations):
    w = weight(128, 128, "mxfp4", roomy_gpu)
    x = torch.zeros(2**24 + 70, 128, dtype=BF16, device=roomy_gpu)
    x[-70:] = values_of(weight(70, 128, "mxfp4", roomy_gpu))
    y = fp4kit.linear(x, w, activations=activations)
    tail = rounded_activations(x[-70:], activations) if activations else x[-70:]
    on_fp8_cores = "FP8 tensor cores" in fp4kit.explain(x, w, activations=activations).kernel
    assert_gemm(y[-70:], tail, values_of(w), on_fp8_cores=on_fp8_cores)
    assert not y[:-70].any()


def test_more_matrices_than_a_grids_second_axis_holds(gpu, format):
    dense = torch.randn(70_000, 1, BLOCK[format], dtype=BF16)
    rule = "even" if format == "mxfp4" else "absmax"
    w = fp4kit.quantize(dense.to(gpu), format, scale_rule=rule)
    assert_same(w.dequantize(), fp4kit.quantize(dense, format, scale_rule=rule).dequantize())


@pytest.mark.parametrize("m", [1, 200])
def test_new_threads_share_a_shape(gpu, format, m):
    """Each starts with no CUDA context, and all fill in the same launch."""
    w, xs = weight(512, 4096, format, gpu), [rows(m, 4096, BF16, gpu) for _ in range(4)]
    expected = [fp4kit.linear(x.clone(), w) for x in xs]
    with ThreadPoolExecutor(len(xs)) as pool:
        results = list(pool.map(lambda x: [fp4kit.linear(x, w) for _ in range(100)], xs))
    for ys, wanted in zip(results, expected, strict=True):
        assert all(torch.equal(y, wanted) for y in ys)
