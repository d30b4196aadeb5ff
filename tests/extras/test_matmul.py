"""The dense GEMM: the TMA kernel on a GPU and in the interpreter, and torch elsewhere."""

import itertools
import warnings
from importlib.metadata import version

import numpy as np
import pytest
import torch

import fp4kit
from fp4kit.dispatch import dense, get_backend, select
from fp4kit.extras import matmul
from fp4kit.kernels.problem import DenseProblem
from tests.conftest import INTERPRETING, described
from tests.graphs import captured, compiled
from tests.kernels.compiler import GPUS
from tests.oracles import DTYPES, assert_gemm, assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
try:
    from fp4kit.kernels.gemm_dense import TILES
except ImportError:
    TILES = {}  # It needs Triton and cuda-bindings.

BF16, FP16 = torch.bfloat16, torch.float16
ORDERS = list(itertools.product((False, True), repeat=2))


@pytest.fixture(autouse=True)
def cublas_sums_in_fp32():
    def allow_16_bit_sums(allowed):
        for dtype in ("bf16", "fp16"):
            setattr(torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction", allowed)

    allow_16_bit_sums(False)
    yield
    allow_16_bit_sums(True)


@pytest.fixture
def tma_gpu(fragment_gpu):
    """Where falling back to torch is an error."""
    if get_backend(fragment_gpu).gpu.capability not in dense.TMA_CAPABILITIES:
        pytest.skip("needs TMA")
    with warnings.catch_warnings():
        warnings.simplefilter("error", fp4kit.SlowPathWarning)
        yield fragment_gpu


def matrix(rows, columns, dtype, device, is_transposed=False):
    """A corner of a larger one, whose other elements are NaN."""
    if is_transposed:
        return matrix(columns, rows, dtype, device).T
    whole = torch.full((rows + 1, columns + 8 + -columns % 8), torch.nan, dtype=dtype, device=device)
    return whole[:rows, :columns].normal_()


def assert_result(y, a, b, alpha=1.0, beta=0.0, c=None):
    assert y.dtype == a.dtype
    assert_gemm(y, alpha * a.double(), b.T, None if c is None else beta * c.double())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (7, 24, 40), (130, 199, 77), (0, 8, 8), (8, 0, 8), (8, 8, 0)]
)
def test_any_shape(device, m, n, k, dtype):
    a, b, c = (torch.randn(shape, device=device, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
    kept = c.clone()
    assert_result(matmul(a, b), a, b)
    assert_result(matmul(a, b, alpha=-0.75, beta=3, c=c), a, b, -0.75, 3, c)
    assert_same(c, kept)


def test_c_is_not_read_when_beta_is_zero(device):
    a, b = matrix(16, 32, BF16, device), matrix(32, 8, BF16, device)
    assert_same(matmul(a, b, c=a.new_full((16, 8), torch.nan)), matmul(a, b))


def test_alpha_and_beta_apply_before_the_rounding(device):
    """The GEMM alone overflows fp16, and c takes all but its last bit away."""
    a, b = (
        torch.full((8, 16), 128.0, dtype=FP16, device=device),
        torch.zeros(16, 8, dtype=FP16, device=device),
    )
    b[:8], b[8] = 128, 2.0**-5
    assert (matmul(a, b, alpha=0.25, beta=-1, c=a.new_full((8, 8), 32768)) == 1).all()


@pytest.mark.parametrize("c_shape", [(), (24,), (5, 1), (2, 5, 24)], ids=str)
@pytest.mark.parametrize("c_dtype", [BF16, torch.float32], ids=str)
def test_a_stack_of_rows_and_a_c_that_broadcasts(device, c_shape, c_dtype):
    a, b = torch.randn(2, 5, 40, device=device, dtype=BF16), matrix(40, 24, BF16, device)
    c = torch.randn(c_shape, device=device, dtype=c_dtype)
    y = matmul(a, b, beta=0.5, c=c)
    assert_result(y.flatten(0, 1), a.flatten(0, 1), b, 1, 0.5, c.expand(2, 5, 24).flatten(0, 1))
    assert matmul(a[0, 0], b).shape == (24,)


STRIDES = {
    "rows": (lambda a: a, False),
    "columns": (lambda a: a.T, True),
    "every other column": (lambda a: a.repeat(1, 2)[:, ::2], "contiguous"),
    "a start that is not aligned": (lambda a: a.repeat(1, 2)[:, 1:41], "aligned"),
    "a pitch that is not aligned": (lambda a: torch.cat((a, a[:, :4]), 1)[:, :40], "aligned"),
    "one row spread out": (lambda a: a[:1].expand(40, 40), "contiguous"),
}


@pytest.mark.parametrize(("view", "expected"), STRIDES.values(), ids=STRIDES)
def test_what_tma_can_take(device, monkeypatch, view, expected):
    a, plain = (torch.randn(40, 40, device=device, dtype=BF16) for _ in range(2))
    a = view(a)
    for pair in ((a, plain), (plain, a)):
        assert_result(matmul(*pair), *pair)
        assert_result(matmul(*pair, beta=1, c=a), *pair, 1, 1, a)
    hopper = described("fragment", device, GPUS["sm_90"], is_tested=True)
    monkeypatch.setitem(select._backends, device, hopper)
    plans = dense.plan(a, plain, None), dense.plan(plain, a, None)
    if isinstance(expected, str):
        assert all(expected in plan for plan in plans)
    else:
        assert plans[0].a_is_transposed == plans[1].b_is_transposed == expected


@pytest.mark.parametrize(
    ("architecture", "dtype", "n", "reason"),
    [
        ("sm_89", BF16, 8, "this is sm_89"),
        ("gfx950", BF16, 8, "this is gfx950"),
        ("sm_90", torch.float32, 8, "are torch.float32"),
        ("sm_90", BF16, 7, "N to be a multiple of 8"),
        ("sm_100", BF16, 8, "failed its self-test on B200"),
    ],
)
def test_why_a_gemm_goes_to_torch(monkeypatch, architecture, dtype, n, reason):
    cpu = torch.device("cpu")
    backend = described("general", cpu, GPUS[architecture], is_tested=architecture == "sm_90")
    monkeypatch.setitem(select._backends, cpu, backend)
    dense._status(backend).failure = "it failed its self-test on B200" if architecture == "sm_100" else None
    assert reason in dense.plan(matrix(8, 8, dtype, cpu), matrix(8, n, dtype, cpu), None)


def test_going_to_torch_warns_once(tma_gpu):
    a = torch.ones(8, 8, device=tma_gpu)
    with pytest.warns(fp4kit.SlowPathWarning, match="torch's GEMM, because the operands are") as caught:
        assert_same(matmul(a, a)[:4], matmul(a[:4], a))
    assert len(caught) == 1


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize(
    ("order", "dtype"), list(zip(ORDERS, (BF16, FP16, FP16, BF16), strict=True)), ids=str
)
def test_each_tile_on_awkward_shapes(tma_gpu, tile, order, dtype):
    """The last has several tiles for each block, and a group of them that is cut short."""
    from fp4kit.kernels.gemm_dense import DenseLauncher

    for m, n, k in ((1, 8, 1), (127, 264, 65), (2300, 4104, 1100)):
        a, b = matrix(m, k, dtype, tma_gpu, order[0]), matrix(k, n, dtype, tma_gpu, order[1])
        for c in (None, matrix(m, n, dtype, tma_gpu)):
            launch = DenseLauncher(
                tile, DenseProblem(dtype, m, n, k, *order, c is not None), get_backend(tma_gpu).gpu
            )
            first, second = a.new_empty(m + 1, n), a.new_empty(m, n)
            for out in (first[:m], second):
                launch(a, b, c, 0.5, -2, out)
            assert_result(second, a, b, 0.5, -2, c)
            assert torch.equal(first[:m], second)
            assert first[m].isnan().all()


@pytest.mark.skipif(not INTERPRETING, reason="needs Triton with TRITON_INTERPRET=1")
@pytest.mark.parametrize(("tile", "order"), list(zip(itertools.cycle(TILES), ORDERS)), ids=str)
@pytest.mark.filterwarnings("ignore:Conversion of an array:DeprecationWarning")
def test_the_kernel_in_the_interpreter(tile, order):
    if version("triton").startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("this interpreter cannot loop to a bound given at run time with this NumPy")
    from triton.tools.tensor_descriptor import TensorDescriptor

    from fp4kit.kernels.gemm_dense import block_shapes, dense_gemm_kernel

    m, n, k = 17 * tile.block_m + 3, 264, 72
    a, b, c = (
        matrix(m, k, FP16, "cpu", order[0]),
        matrix(k, n, FP16, "cpu", order[1]),
        matrix(m, n, FP16, "cpu"),
    )
    out, blocks = c.new_empty(m, n), block_shapes(tile, DenseProblem(FP16, m, n, k, *order, True))
    stored = a.T if order[0] else a, b.T if order[1] else b, c, out
    descriptors = map(TensorDescriptor.from_tensor, stored, map(list, (*blocks, blocks[-1])))
    dense_gemm_kernel[(5,)](*descriptors, 0.5, -2.0, m, n, k, *order, tile, False)
    assert_result(out, a, b, 0.5, -2, c)


def test_each_launch_in_a_graph_sees_what_the_one_before_wrote(tma_gpu, clean_memory):
    x, b = matrix(2048, 1024, BF16, tma_gpu), matrix(1024, 1024, BF16, tma_gpu)

    def chain(between=lambda: None):
        y = x
        for _ in range(8):
            y, _ = matmul(y, b, alpha=0.02, beta=0.7, c=y), between()
        return y

    graph, y = captured(chain)
    x.normal_()
    graph.replay()
    assert_same(y, chain(torch.cuda.synchronize))


def test_gradients_and_compiling(device, clean_memory):
    def model(a, b, c):
        return matmul(a, b, alpha=0.5, beta=2.0, c=c)

    fast = compiled(model, device)
    for m, c_shape in ((8, (8, 24)), (40, (24,))):
        inputs = [
            torch.randn(shape, device=device, dtype=BF16).requires_grad_()
            for shape in ((m, 32), (32, 24), c_shape)
        ]
        a, b, c = exact = [each.detach().double().requires_grad_() for each in inputs]
        dy = torch.randn(m, 24, device=device, dtype=BF16)
        wanted = torch.autograd.grad(0.5 * a @ b + 2 * c, exact, dy.double())
        assert_same(fast(*inputs), model(*inputs))
        for function in (model, fast):
            gradients = torch.autograd.grad(function(*inputs), inputs, dy)
            assert max(map(relative_error, gradients, wanted)) < 2.0**-8


def test_derivatives_in_fp64(clean_memory):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 2), (2,))]
    assert torch.autograd.gradgradcheck(lambda a, b, c: matmul(a, b, alpha=0.5, beta=2, c=c), inputs)
    torch.library.opcheck(torch.ops.fp4kit.matmul, (*inputs, 0.5, 2.0))


def test_autocast(device):
    a, b = torch.randn(16, 32, device=device), torch.randn(32, 8, device=device, dtype=BF16)
    with torch.autocast(device.type, FP16):
        y = matmul(a, b)
    assert_result(y, a.half(), b.half())


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements(tma_gpu, clean_memory):
    a, b = torch.zeros(2**24 + 70, 128, dtype=BF16, device=tma_gpu), matrix(128, 128, BF16, tma_gpu)
    a[-70:].normal_()
    y = matmul(a, b, beta=1, c=a)
    assert_result(y[-70:], a[-70:], b, 1, 1, a[-70:])
    assert not y[:-70].any()
