"""`linear` among torch's other machinery: autocast, autograd, tracing and compiling."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fp4kit
from fp4kit.tensor import operands
from tests.oracles import assert_gemm, assert_same, values_of
from tests.samples import varied

pytestmark = [
    pytest.mark.usefixtures("clean_memory"),
    pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning"),
]


@pytest.fixture
def w(device, format):
    torch.compiler.reset()
    return fp4kit.quantize(varied(48, 128).to(device, torch.bfloat16), format)


def inputs(device, m=5):
    return (torch.randn(shape).to(device, torch.bfloat16).requires_grad_() for shape in ((2, m, 128), (48,)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(w, device, dtype):
    x, bias = torch.randn(64, 128, device=device, requires_grad=True), torch.randn(48, device=device)
    with torch.autocast(device.type, dtype):
        y = F.linear(x, w, bias)
        assert fp4kit.explain(x, w) == fp4kit.explain(x.to(dtype), w)
        y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (dtype, torch.float32)
    assert_gemm(y.detach(), x.detach().to(dtype), values_of(w), bias)


def test_inference_mode(w, device, format):
    x, bias = inputs(device)
    with torch.inference_mode():
        made_inside = fp4kit.quantize(w.dequantize(), format)
        inside = F.linear(x, made_inside, bias)
    with torch.no_grad():
        assert_same(fp4kit.linear(x, made_inside, bias), inside)


def test_outputs_are_fresh(w, device):
    x = torch.randn(1, 128, device=device, dtype=torch.bfloat16)
    first = fp4kit.linear(x, w)
    kept = first.clone()
    fp4kit.linear(-x, w)
    assert_same(first, kept)


def test_only_the_bias_may_want_a_gradient(w, device):
    x, bias = inputs(device)
    fp4kit.linear(x.detach(), w, bias).sum().backward()
    assert (bias.grad == 10).all()


def test_second_derivatives(w, device):
    x = torch.randn(3, 128, device=device, requires_grad=True)

    def curvature(y):
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    ours, dense = curvature(fp4kit.linear(x, w)), curvature(x @ values_of(w).T)
    assert (ours - dense).norm() < 1e-4 * dense.norm()


def test_the_operators_keep_torchs_rules(w, device):
    x, bias = inputs(device)
    rows = x.detach()[0].requires_grad_()
    torch.library.opcheck(torch.ops.fp4kit.linear, (*operands(w), rows, bias, "mxfp4", None, torch.float32))
    torch.library.opcheck(torch.ops.fp4kit.dequantize, (*operands(w), torch.float16))


def test_quantised_x_compiles_and_gives_the_bias_its_gradient(w, device, format):
    def model(x, bias):
        return fp4kit.linear(x, w, bias).relu() + F.linear(x, w)

    dense, bias = inputs(device)
    x = fp4kit.quantize(dense, format)
    expected = model(x, bias)
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(x, bias), expected)
    assert_same(torch.autograd.grad(fp4kit.linear(x, w, bias).sum(), bias)[0], torch.full_like(bias, 10))
    torch.library.opcheck(
        torch.ops.fp4kit.linear_of_packed, (*operands(w), *operands(x), bias, torch.float32)
    )


def test_a_rotated_weight_compiles(device, format):
    torch.compiler.reset()
    w, (x, bias) = fp4kit.quantize(varied(48, 128).to(device), format, rotation=32), inputs(device)
    model = functools.partial(fp4kit.linear, activations="fp8")
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(x, w, bias), model(x, w, bias))


def test_tracing_records_the_operator(w, device):
    x, other = (torch.randn(4, 128, device=device, dtype=torch.bfloat16) for _ in range(2))
    assert_same(make_fx(lambda x: fp4kit.linear(x, w))(x)(other), fp4kit.linear(other, w))


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_compile_forward_and_backward(w, device, activations):
    def model(x, w, bias):
        scale = 0.01 if activations else None
        return fp4kit.linear(x * 2, w, bias, activations=activations, input_scale=scale).relu()

    compiled = torch.compile(
        model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for m in (5, 9, 40):
        x, bias = inputs(device, m)
        actual, expected = compiled(x, w, bias), model(x, w, bias)
        assert_same(actual, expected)
        for pair in zip(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (actual, expected)), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compile_a_module_with_reduced_overhead(w, device, mode):
    layer = torch.nn.Linear(128, 48, device=device, dtype=torch.bfloat16)
    layer.weight = torch.nn.Parameter(w, requires_grad=False)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with mode():
        for _ in range(4):
            x, _ = inputs(device)
            assert_same(compiled(x.detach()), layer(x))


def test_a_compiled_call_follows_a_change_of_weight(w, device, format):
    dense = varied(48, 128).to(device, torch.bfloat16)
    dense[3, 3] = torch.nan
    x = torch.randn(4, 128, device=device, dtype=torch.bfloat16)
    compiled = torch.compile(lambda x: F.linear(x, w), fullgraph=True, backend="aot_eager")
    assert compiled(x).isfinite().all()
    w.copy_(fp4kit.quantize(dense, format))
    assert_same(compiled(x), F.linear(x, w))
    assert compiled(x)[:, 3].isnan().all()


class LargestFloatTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not func.is_view:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(("n", "k"), [(2048, 2048), (2, 2**21)])
def test_the_cpu_never_expands_the_whole_matrix(format, n, k):
    dense, x = torch.randn(n, k, dtype=torch.bfloat16), torch.randn(1, k)
    with LargestFloatTensor() as largest:
        w = fp4kit.quantize(dense, format, scale_rule="even" if format == "mxfp4" else "absmax")
        y = fp4kit.dispatch.linear(x, w._packed, None, None, None, torch.float32)
    assert 0 < largest.elements <= n * k // 16
    assert_gemm(y, x, values_of(w))


def test_importing_and_the_cpu_need_neither_triton_nor_cuda():
    program = """
import sys, torch
sys.modules["triton"] = sys.modules["transformers"] = None
import fp4kit
y = fp4kit.linear(torch.ones(1, 32), fp4kit.quantize(torch.ones(2, 32), "mxfp4"))
assert y.tolist() == [[32, 32]] and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
