"""`fp4kit.nn.Experts`."""

import copy
import io

import pytest
import torch
from safetensors.torch import load, save

import fp4kit
from fp4kit.nn import Experts
from fp4kit.nn.low_rank import LowRank
from tests.graphs import captured, compiled
from tests.oracles import mixture, relative_error, values_of

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
# Three results are rounded on the way.
BOUNDS = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}


def experts(device, format="nvfp4", gating="silu", count=5, hidden=64, inner=96, **options):
    """Their first GEMM often passes gpt-oss's limit."""
    shapes = (count, 2 * inner, hidden), (count, hidden, inner)
    weights = [
        fp4kit.quantize(torch.randn(shape, device=device) * 4 / shape[2] ** 0.5, format) for shape in shapes
    ]
    biases = [torch.randn(shape[:2], device=device) for shape in shapes] if gating == "gpt-oss" else []
    return Experts(*weights, *biases, gating=gating, **options).requires_grad_(False)


def tokens(count, module, dtype=torch.bfloat16, top_k=2):
    device, (total, width, _) = module.down_proj.device, module.down_proj.shape
    shares, chosen = torch.randn(count, total, device=device).softmax(-1).topk(top_k)
    return torch.randn(count, width, device=device).to(dtype), chosen, shares.to(dtype)


def expected(module, x, chosen, shares):
    weights = values_of(module.gate_up_proj), values_of(module.down_proj)
    gating = "silu" if module.down_proj_bias is None else "gpt-oss"
    return mixture(x, chosen, shares, *weights, module.gate_up_proj_bias, module.down_proj_bias, gating)


@pytest.mark.parametrize(
    ("format", "gating", "dtype"),
    [
        ("mxfp4", "gpt-oss", torch.bfloat16),
        ("nvfp4", "silu", torch.float16),
        ("nvfp4", "gpt-oss", torch.float32),
    ],
    ids=str,
)
def test_against_every_expert_on_every_token(backend, format, gating, dtype):
    module = experts(backend.device, format, gating, count=3)
    inputs = tokens(7, module, dtype)
    y = module(*inputs)
    assert y.dtype == dtype
    assert relative_error(y, expected(module, *inputs)) < BOUNDS[dtype]


@pytest.mark.parametrize("count", [1, 64, 65, 1500])
def test_many_tokens_and_wide_rows(device, count):
    hidden = 4160 if device.type == "cuda" else 64
    module = experts(device, "mxfp4", "gpt-oss", count=11, hidden=hidden, inner=hidden // 2 + 32)
    x, chosen, shares = tokens(count, module, top_k=8)
    chosen[count // 2 :, 3] = torch.tensor([-1, 11, 2**40, 4], device=device).repeat(count)[
        : count - count // 2
    ]
    y = module(x, chosen, shares.float())
    assert relative_error(y, expected(module, x, chosen, shares)) < BOUNDS[x.dtype]
    assert torch.equal(module(x, chosen, shares.float()), y)


def test_an_index_that_is_no_experts_adds_nothing(backend):
    module = experts(backend.device, "mxfp4", "gpt-oss", count=2, hidden=32, inner=32)
    x, _, shares = tokens(3, module)
    chosen = torch.tensor([[2, 1], [-1, 2], [0, 0]], dtype=torch.int32, device=backend.device)
    y = module(x, chosen, shares.masked_fill(chosen == 2, torch.nan))
    assert not y[1].any()
    assert relative_error(y, expected(module, x, chosen, shares)) < BOUNDS[x.dtype]


def test_only_the_chosen_experts_are_read(device):
    module = experts(device, count=6)
    x, _, shares = tokens(1, module)
    chosen = torch.tensor([[4, 1]], device=device)
    y = module(x, chosen, shares)
    for weight in (module.gate_up_proj, module.down_proj):
        weight._packed.scales[[0, 2, 3, 5]] = 0x7F if device.type == "cpu" else -1
    assert torch.equal(module(x, chosen, shares), y)


def test_leading_dimensions_and_no_tokens(device):
    module = experts(device)
    inputs = tokens(6, module)
    assert torch.equal(module(*(each.unflatten(0, (2, 3)) for each in inputs)).flatten(0, 1), module(*inputs))
    assert module(*(each[:0] for each in inputs)).shape == (0, 64)


def test_gradients(device):
    module = experts(device, gating="gpt-oss").requires_grad_(False)
    x, chosen, shares = tokens(9, module, torch.float32)
    leaves = [each.requires_grad_() for each in (x, shares, module.gate_up_proj_bias, module.down_proj_bias)]
    dy = torch.randn_like(x)
    ours = torch.autograd.grad(module(x, chosen, shares), leaves, dy)
    exact = torch.autograd.grad(expected(module, x, chosen, shares), leaves, dy.double())
    assert max(relative_error(*pair) for pair in zip(ours, exact, strict=True)) < 1e-5


@pytest.mark.parametrize(("gating", "dtype"), [("silu", torch.bfloat16), ("gpt-oss", torch.float32)], ids=str)
def test_gradients_with_low_rank_terms(backend, gating, dtype):
    """One expert is idle, and some choices are no expert's."""
    sizes = {"hidden": 32, "inner": 32} if backend.is_interpreted else {"hidden": 1120, "inner": 1056}
    module = experts(backend.device, "mxfp4", gating, count=4, **sizes)
    x, chosen, shares = tokens(9 if backend.is_interpreted else 300, module, dtype)
    chosen = chosen.where(chosen != 2, -1)
    stacks = {"gate_up_proj": module.gate_up_proj, "down_proj": module.down_proj}
    terms = {
        name: LowRank(
            *(x.new_empty(shape).normal_() / 6 for shape in ((4, 5, w.shape[2]), (4, w.shape[1], 5)))
        )
        for name, w in stacks.items()
    }
    leaves = [each.requires_grad_() for each in (x, shares, *terms["gate_up_proj"], *terms["down_proj"])]
    with (
        module._adding("gate_up_proj", [terms["gate_up_proj"]]),
        module._adding("down_proj", [terms["down_proj"]]),
    ):
        y = module(x, chosen, shares)
        with torch.no_grad():
            assert torch.equal(module(x, chosen, shares), y)
    weights = [
        values_of(w) + (terms[name].up.double() @ terms[name].down.double()) for name, w in stacks.items()
    ]
    exact = mixture(x, chosen, shares, *weights, module.gate_up_proj_bias, module.down_proj_bias, gating)
    dy = torch.randn_like(y)
    if gating == "gpt-oss":
        # The gradient jumps at a clamp, so a token within fp32's rounding of one has no right answer.
        both = x.double() @ weights[0].mT + module.gate_up_proj_bias[:, None]
        dy[((both.abs() - 7).abs() < 1e-5).any(2).any(0)] = 0
    ours, theirs = torch.autograd.grad(y, leaves, dy), torch.autograd.grad(exact, leaves, dy.to(exact))
    errors = [relative_error(*pair) for pair in zip((y, *ours), (exact, *theirs), strict=True)]
    assert max(errors) < 2 * BOUNDS[dtype]


def test_second_derivatives(backend):
    module = experts(backend.device, count=3, hidden=32, inner=32)
    x, chosen, shares = tokens(5, module, torch.float32)
    leaves, found = [x.requires_grad_(), shares.requires_grad_()], []
    for y in (module(x, chosen, shares), expected(module, x, chosen, shares)):
        slopes = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(each.square().sum() for each in slopes), leaves))
    assert max(relative_error(*pair) for pair in zip(*found, strict=True)) < 1e-4


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_a_training_step_never_syncs(gpu, format):
    module = experts(gpu, format, "gpt-oss")
    x, chosen, shares = tokens(70, module)
    term = LowRank(
        *(torch.randn(shape, device=gpu, requires_grad=True) for shape in ((5, 4, 96), (5, 64, 4)))
    )

    def step():
        leaves = [each.detach().requires_grad_() for each in (x, *term)]
        with module._adding("down_proj", [LowRank(*leaves[1:])]):
            return torch.autograd.grad(module(leaves[0], chosen, shares).square().sum(), leaves)

    graph, gradients = captured(step)
    chosen.random_(5)
    graph.replay()
    assert all(map(torch.equal, gradients, step()))


def test_autocast(device):
    module = experts(device)
    x, chosen, shares = tokens(9, module, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        y = module(x, chosen, shares)
    assert y.dtype == torch.float32
    assert torch.equal(y.bfloat16(), module(x.bfloat16(), chosen, shares))


def test_compiles_whole(device, clean_memory):
    module = experts(device, "mxfp4", "gpt-oss")
    run = compiled(module, device)
    for count in (9, 20):
        x, chosen, shares = tokens(count, module)
        y = run(x.requires_grad_(), chosen, shares)
        exact = expected(module, x, chosen, shares)
        assert relative_error(y, exact) < BOUNDS[x.dtype]
        assert relative_error(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, exact))) < 0.1


@pytest.mark.parametrize(("count", "activations"), [(1, None), (16, "nvfp4"), (700, None)])
def test_a_graph_follows_the_routing(gpu, count, activations):
    module = experts(gpu, count=8, activations=activations)
    if activations:
        module.down_proj_input_scale = torch.rand(8, device=gpu) / 10 + 0.01
    slots = tokens(count, module)
    graph, y = captured(lambda: module(*slots))
    for is_lopsided in (False, True, False):
        for slot, values in zip(slots, tokens(count, module), strict=True):
            slot.copy_(values)
        if is_lopsided:
            slots[1].fill_(7)
        graph.replay()
        assert torch.equal(y, module(*slots))
        assert activations or relative_error(y, expected(module, *slots)) < BOUNDS[y.dtype]


def test_state_dicts_and_copies(device, format):
    module, other = (experts(device, format, "gpt-oss", activations="nvfp4") for _ in range(2))
    module.gate_up_proj_input_scale = torch.tensor(3e-9, device=device)
    module.down_proj_input_scale = torch.rand(5, device=device) / 10 + 0.01
    inputs = tokens(4, module)
    y = module.half()(*inputs)
    other.half().load_state_dict(load(save({name: each.cpu() for name, each in module.state_dict().items()})))
    torch.save(module, pickled := io.BytesIO())
    for twin in (
        other,
        copy.deepcopy(module),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
    ):
        assert torch.equal(twin(*inputs), y)

    state = module.state_dict()
    del state["down_proj_scales"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"down_proj_scales"'):
        other.load_state_dict(state)
    with pytest.raises(RuntimeError, match="or one for each expert"):
        other.load_state_dict(module.state_dict() | {"down_proj_input_scale": torch.ones(2)})


def test_accelerate_can_offload_them():
    hooks, module = pytest.importorskip("accelerate.hooks"), experts("cpu", gating="gpt-oss")
    inputs = tokens(3, module)
    y = module(*inputs)
    hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu", offload=True))
    assert module.down_proj.is_meta
    assert torch.equal(module(*inputs), y)


def test_errors():
    module = experts("cpu")
    first, second, (x, chosen, shares) = module.gate_up_proj, module.down_proj, tokens(3, module)
    for call, kind, message in (
        (lambda: Experts(first.dequantize(), second), TypeError, "gate_up_proj must be an FP4Tensor"),
        (lambda: Experts(first, first), ValueError, r"must have shape \[5, 128, 192\] to match"),
        (lambda: Experts(first, second, None, torch.ones(64)), ValueError, r"down_proj_bias .* \[5, 64\]"),
        (lambda: Experts(first, second, gating="gelu"), ValueError, "'silu' or 'gpt-oss', got 'gelu'"),
        (lambda: Experts(first, second, activations="int8"), ValueError, "got 'int8'"),
        (lambda: module(x[:, :32], chosen, shares), ValueError, r"\[..., 64\], got \[3, 32\]"),
        (lambda: module(x, shares, chosen), TypeError, "top_k_weights must be .* got torch.int64"),
        (lambda: module(x, chosen.short(), shares), TypeError, "top_k_index .* got torch.int16"),
        (lambda: module(x, chosen[:2], shares[:2]), ValueError, r"a row for each token .* got \[2, 2\]"),
        (lambda: module(x, chosen.to("meta"), shares), ValueError, "top_k_index is on meta"),
    ):
        with pytest.raises(kind, match=message):
            call()
