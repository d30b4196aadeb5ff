"""Where the tests have not run, each compiled variant is checked before its first result is returned."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fp4kit
from fp4kit import SlowPathWarning
from fp4kit.core.formats import NVFP4, RESIDUAL
from fp4kit.core.layouts import LAYOUTS
from fp4kit.dispatch import fused_ops, gemm, get_backend, packing, select, self_test
from fp4kit.dispatch.backend import SelfTestCase
from fp4kit.dispatch.moe import moe_kernels
from fp4kit.kernels import variants
from fp4kit.kernels.cpu import torch_tiles
from fp4kit.reference import decode
from fp4kit.reference.decode import Heads, LayerCache, Norm, Update
from fp4kit.reference.experts import GATINGS
from tests.conftest import described, untested
from tests.graphs import captured
from tests.kernels.compiler import GPUS
from tests.oracles import assert_gemm, assert_same, relative_error, values_of

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:fp4kit. using the slower")
FP16 = torch.float16


@pytest.fixture(params=["interpreter-fragment", "gpu-fragment"])
def where(request, monkeypatch):
    return untested(request.param, monkeypatch)


@pytest.fixture
def untested_gpu(monkeypatch):
    return untested("gpu-fragment", monkeypatch)


@pytest.fixture
def checks(monkeypatch):
    """The names of the kernels that have been checked, once for each time."""
    names, run = [], self_test.run_self_test
    monkeypatch.setattr(
        self_test, "run_self_test", lambda status, test: (names.append(status.name), run(status, test))
    )
    return names


def random(device, *shape, dtype=FP16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def quantised(device, *shape):
    return fp4kit.quantize(random("cpu", *shape), "mxfp4", scale_rule="even").to(device)


def experts(device):
    module = fp4kit.nn.Experts(quantised(device, 3, 64, 32), quantised(device, 3, 32, 32))
    return module(random(device, 5, 32), torch.arange(10, device=device).view(5, 2) % 3, random(device, 5, 2))


def gradient(function, x):
    return torch.autograd.grad(y := function(x.requires_grad_()), x, random(x.device, *y.shape))[0]


def grouped_gradient(device):
    w, offsets = quantised(device, 2, 32, 32), torch.tensor([3, 7], dtype=torch.int32, device=device)
    return gradient(lambda x: fp4kit.grouped_linear(x, w, offsets), random(device, 8, 32))


def trained_experts(device):
    module = fp4kit.nn.Experts(quantised(device, 3, 64, 32), quantised(device, 3, 32, 32))
    chosen, shares = torch.arange(10, device=device).view(5, 2) % 3, random(device, 5, 2)
    # In fp32, which the two sides round alike.
    return gradient(lambda x: module(x, chosen, shares), random(device, 5, 32).float())


def low_rank_gradient(device):
    x, offsets = random(device, 8, 32), torch.tensor([3, 7], dtype=torch.int32, device=device)
    return gradient(lambda w: torch.ops.fp4kit.grouped_mm(x, w, offsets).square(), random(device, 2, 8, 32))


def decoder(name, arguments):
    def call(device):
        backend = get_backend(device)
        kernels = fused_ops.decode_kernels(backend) if backend.gpu else decode
        result = getattr(kernels, name)(*arguments(device))
        return result[-1] if isinstance(result, tuple) else result

    return call


def attention(device, tokens=1):
    visible = torch.ones(2, 40, dtype=torch.bool, device=device)
    angles = random(device, 2, 40, 32).float().cos()
    cache = LayerCache(random(device, 2, 1, 40, 32), random(device, 2, 1, 40, 32), visible, angles)
    length = (torch.tensor([35], dtype=torch.int32, device=device),) if tokens == 1 else (35, False)
    return random(device, 2 * tokens, 128), Heads(0.2, window=30), cache, *length


def norm(device):
    return random(device, 3, 64), Update(random(device, 3, 64)), Norm(random(device, 64), 1e-6)


def gate(device):
    return moe_kernels(get_backend(device)).gate(random(device, 3, 128), GATINGS["silu"])


def best_block(device):
    ideal, factor = random(device, 16, 40).float(), torch.eye(16, device=device) + 0.1
    candidates = torch.tensor([[44], [46]], dtype=torch.uint8, device=device).repeat(1, 40)
    return fused_ops.gptq_best_block(ideal, factor.triu(), candidates, NVFP4)[0]


def per_expert_scales(device):
    offsets, scales = torch.tensor([3, 7], dtype=torch.int32, device=device), torch.tensor([0.002, 0.004])
    options = {"activations": "nvfp4", "input_scale": scales}
    return fp4kit.grouped_linear(random(device, 8, 32), quantised(device, 2, 32, 32), offsets, **options)


def fake(x):
    return fp4kit.fake_quantize(x, "nvfp4", scale_rule="absmax")


def requantised(device):
    return fp4kit.quantize(random(device, 20, 64), scale_rule="absmax").dequantize()


# Each with the Triton kernel to break, and a call that launches it.
CALLS = {
    "quantize.amax_kernel": requantised,
    "quantize.quantize_kernel": requantised,
    "quantize.dequantize_kernel": requantised,
    "quantize.repack_kernel": lambda device: quantised(device, 20, 64).codes.float(),
    "quantize.scale_range_kernel": lambda device: fp4kit.linear(
        random(device, 5, 64), quantised(device, 32, 64)
    ),
    "act_quant.act_quant_kernel": per_expert_scales,
    "quantize.fake_quantize_kernel": lambda device: fake(random(device, 9, 32)),
    "quantize.drop_clipped_kernel": lambda device: gradient(fake, random(device, 9, 32)),
    "gemm_general.general_gemm_kernel": lambda device: fp4kit.linear(
        random(device, 5, 64).float(), quantised(device, 32, 64)
    ),
    "gemm_gradient.grouped_gradient_kernel": grouped_gradient,
    "grouped_mm.grouped_mm_kernel": low_rank_gradient,
    "grouped_mm.grouped_outer_kernel": low_rank_gradient,
    "moe.combine_gradient_kernel": trained_experts,
    "gating.gate_gradient_kernel": trained_experts,
    "moe.route_few_kernel": experts,
    "moe.combine_kernel": experts,
    "gating.gate_kernel": gate,
    "decode.flash_decoding.merge_splits_kernel": decoder("decode_attention", attention),
    "decode.flash_attention.flash_attention_kernel": decoder(
        "prefill_attention", lambda device: attention(device, 3)
    ),
    "decode.norm.add_rms_norm_kernel": decoder("add_rms_norm", norm),
    "decode.gemv.gemv_kernel": decoder(
        "dense_linear", lambda device: (random(device, 8, 64), random(device, 16, 64), None)
    ),
    "decode.router.topk_softmax_kernel": decoder(
        "topk_softmax", lambda device: (random(device, 32, 16), 4, True)
    ),
    "gptq.best_block_kernel": best_block,
}


class Idle:
    """A kernel that compiles and writes nothing."""

    def __getitem__(self, grid):
        return lambda *arguments, **options: None


@pytest.mark.parametrize("kernel", CALLS)
def test_a_wrong_kernel_warns_once_and_its_result_is_never_returned(request, monkeypatch, kernel):
    expected = CALLS[kernel](torch.device("cpu")).double()
    device = untested("gpu-fragment" if torch.cuda.is_available() else "interpreter-fragment", monkeypatch)
    module, _, name = f"fp4kit.kernels.{kernel}".rpartition(".")
    monkeypatch.setattr(importlib.import_module(module), name, Idle())
    with pytest.warns(SlowPathWarning, match="failed its self-test") as caught:
        results = [CALLS[kernel](device) for _ in range(2)]
    assert all(relative_error(each.cpu(), expected) < 2e-3 for each in results)
    assert any("failed its self-test" in str(each.message) for each in caught)


@pytest.mark.parametrize("call", dict.fromkeys(CALLS.values()), ids=lambda call: "")
def test_a_sound_kernel_passes_once_and_leaves_the_random_state(where, checks, call):
    state = torch.get_rng_state()
    first, count = call(where), len(checks)
    assert_same(call(where), first)
    assert len(checks) == count > 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("activations", [None, "mxfp4"])
def test_x_of_any_rank_raises_no_false_alarm(where, leading, activations):
    x, w = random(where, *leading, 640, dtype=torch.bfloat16), quantised(where, 32, 640)
    y = fp4kit.linear(x, w, activations=activations)
    assert_same(y.view(-1, 32), fp4kit.linear(x.view(-1, 640), w, activations=activations))


@pytest.mark.parametrize("seed", [0, 1, 42, 123, 1234, 1337, 12345])
def test_its_inputs_are_unrelated_to_a_weight_from_a_common_seed(seed):
    """If they were alike, the FP8 tensor cores would sum products of one sign, and raise a false alarm."""
    torch.manual_seed(seed)
    w = torch.randn(16, 4096)
    x = self_test.RandomTensors(w.device).normal(w)
    assert (x @ w.T).abs().max() < 0.1 * w.shape[1]


def test_a_residuals_padding_raises_no_false_alarm(where):
    x = random(where, 20, 48)
    assert relative_error(fp4kit.extras.quantize_residual(x).dequantize(), x) < 0.01


def guarded(monkeypatch, kernel):
    """A doubling kernel of variants, on a platform that has not been tested."""
    status = self_test.status_of(get_backend(untested("interpreter-portable", monkeypatch)), "doubling")

    def run(x):
        variants.record.launched.add(x.dtype)
        return kernel(x)

    return self_test.self_tested(
        status, run, SelfTestCase(lambda x: 2 * x, lambda random_tensors, x: [random_tensors.normal(x)])
    ), status


def test_a_later_variant_is_checked_too_and_zeros_prove_nothing(monkeypatch):
    double, status = guarded(monkeypatch, lambda x: x * (2.02 if x.dtype == FP16 else 2))
    assert double(torch.ones(3)).tolist() == [2] * 3
    with pytest.warns(SlowPathWarning, match="the doubling failed its self-test .* was off by 1.0e-02"):
        double(torch.zeros(3, dtype=FP16))
    assert double(torch.ones(3, dtype=FP16)).tolist() == [2] * 3
    assert status.failure


def test_one_wrong_value_among_many_is_found(monkeypatch):
    double, _ = guarded(monkeypatch, lambda x: (2 * x).index_fill_(0, torch.tensor(7), 9))
    with pytest.warns(SlowPathWarning, match="was off by"):
        assert double(torch.ones(1 << 22, dtype=torch.bfloat16))[7] == 2


def test_an_exception_is_a_fault_unless_memory_ran_out(monkeypatch):
    errors = [ZeroDivisionError("source\ncause"), torch.OutOfMemoryError()]

    def fail(x):
        raise errors.pop()

    double, status = guarded(monkeypatch, fail)
    with pytest.raises(torch.OutOfMemoryError):
        double(torch.ones(1))
    assert status.failure is None
    with pytest.warns(SlowPathWarning, match="ZeroDivisionError: cause"):
        assert double(torch.ones(1)) == 2


def test_a_tensor_without_data_is_no_fault_of_the_kernel(monkeypatch):
    double, status = guarded(monkeypatch, lambda x: torch.from_numpy(2 * x.numpy()))
    with pytest.raises(RuntimeError):
        double(FakeTensorMode().from_tensor(torch.ones(3)))
    assert status.failure is None


def test_gluon_kernels_that_cannot_be_imported_step_down_to_the_general_backend(monkeypatch):
    x, values = random("cpu", 5, 64), values_of(quantised("cpu", 32, 64))
    device = untested("interpreter-fragment", monkeypatch)
    monkeypatch.setitem(select._backends, device, described("fragment", device, GPUS["sm_80"]))
    monkeypatch.setitem(sys.modules, "fp4kit.kernels.fragment.launch", None)
    with pytest.warns(SlowPathWarning, match="fragment GEMM failed its self-test .* ModuleNotFoundError"):
        y = fp4kit.linear(x, w := quantised(device, 32, 64))
    assert_gemm(y, x, values)
    assert (w._layout, fp4kit.explain(x, w).backend) == ("fragment", "general")


def test_a_gpu_whose_triton_kernels_cannot_be_imported_gets_torch(monkeypatch):
    monkeypatch.delattr("fp4kit.dispatch.general", raising=False)
    monkeypatch.setitem(sys.modules, "fp4kit.dispatch.general", None)
    backend = select.choose_backend(torch.device("cuda", 0), GPUS["sm_90"], "3.6.0")
    plan = gemm.plan(backend, NVFP4, FP16, 5, 32, 64)
    assert (plan.explanation.backend, plan.is_fallback) == ("cpu", True)
    assert "ModuleNotFoundError" in plan.explanation.reason


def test_a_weight_of_zeros_does_not_vouch_for_a_gemm(monkeypatch):
    from fp4kit.kernels import gemm_general

    device, sound = untested("interpreter-portable", monkeypatch), gemm_general.linear
    monkeypatch.setattr(gemm_general, "linear", lambda tile, x, *rest: sound(tile, x.flip(1), *rest))
    with pytest.warns(SlowPathWarning, match="general GEMM failed its self-test"):
        fp4kit.linear(torch.zeros(2, 3, 64, dtype=FP16), fp4kit.quantize(torch.zeros(32, 64, device=device)))


def test_a_capture_checks_nothing_and_remembers_nothing(monkeypatch):
    double, status = guarded(monkeypatch, lambda x: 2 * x)
    with monkeypatch.context() as patch:
        patch.setattr(status, "is_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="make the same call once before the capture"):
            double(torch.ones(3))
    assert (status.failure, double(torch.ones(1)).item()) == (None, 2)
    monkeypatch.setattr(status, "is_capturing", lambda: True)
    assert double(torch.ones(1)) == 2


@pytest.mark.usefixtures("clean_memory")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_first_call_in_a_real_capture(untested_gpu, is_dense):
    x, w = random(untested_gpu, 64, 256), quantised(untested_gpu, 128, 256)
    values = w.dequantize(FP16)
    call = (lambda: fp4kit.extras.matmul(x, values.T)) if is_dense else (lambda: fp4kit.linear(x, w))
    with pytest.raises(RuntimeError, match="before the capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call()
    graph, y = captured(call)
    graph.replay()
    assert_gemm(y, x, values_of(w))


def test_every_tile_bias_and_dtype_of_a_weight_is_checked(untested_gpu, checks):
    w, bias = quantised(untested_gpu, 1024, 2048), random(untested_gpu, 1024)
    for m, dtype, added in (
        (1, FP16, None),
        (512, FP16, None),
        (512, FP16, bias),
        (512, torch.bfloat16, bias),
    ):
        x, count = random(untested_gpu, m, 2048, dtype=dtype), checks.count("fragment GEMM")
        for _ in range(2):
            fp4kit.linear(x, w, added)
        assert checks.count("fragment GEMM") == count + 1


@pytest.mark.parametrize("name", ["linear", "grouped_linear", "matmul"])
def test_a_wrong_launch_through_the_driver_steps_down(untested_gpu, monkeypatch, name):
    from fp4kit.kernels import runtime

    x, w, stack = (
        random(untested_gpu, 8, 64),
        quantised(untested_gpu, 32, 64),
        quantised(untested_gpu, 1, 32, 64),
    )
    offsets = torch.tensor([8], dtype=torch.int32, device=untested_gpu)
    call, values = {
        "linear": (lambda: fp4kit.linear(x[None], w)[0], values_of(w)),
        "grouped_linear": (lambda: fp4kit.grouped_linear(x, stack, offsets), values_of(stack)[0]),
        "matmul": (lambda: fp4kit.extras.matmul(x, w.dequantize(FP16).T), values_of(w)),
    }[name]
    monkeypatch.setattr(
        runtime.Launch, "__call__", lambda self, *_: variants.record.launched.add(self._variant)
    )
    with pytest.warns(SlowPathWarning, match="failed its self-test"):
        assert_gemm(call(), x, values)


def test_no_triton_launch_goes_unrecorded():
    files = [file for file in Path(variants.__file__).parent.rglob("*.py") if file.name != "variants.py"]
    assert [file.name for file in files if re.search(r"kernel\[", file.read_text())] == []


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=str)
@pytest.mark.parametrize("format", [NVFP4, RESIDUAL], ids=str)
def test_a_band_is_its_rows_in_every_layout(layout, format):
    portable = packing.quantize(torch.randn(2, 530, 96), format, "absmax", None, None)
    stored = get_backend(portable.device).repack(portable, layout)
    assert_same(stored.codes, layout.from_portable(portable.codes, portable.scales, format)[0])
    for first, stop in ((0, 256), (256, 530)):
        torch_tiles.dequantize(stored.band(1, first, stop), band := torch.empty(1, stop - first, 96), 0)
        assert_same(band[0], packing.dequantize(portable, torch.float32)[1, first:stop])
