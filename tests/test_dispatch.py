"""Which family a card gets, and how it steps down. The cards are described, not present."""

import pytest
import torch

import fp4kit
from fp4kit.dispatch import platforms, product, self_check
from fp4kit.formats import FORMATS
from fp4kit.kernels import cpu
from fp4kit.packed import Reach
from tests.kernels.compiler import CARDS

CUDA = torch.device("cuda", 0)


@pytest.fixture
def checked(monkeypatch):
    """The families that were asked to check themselves. Those in `.broken` fail."""

    class Log(list):
        broken = ()

    def find_fault(platform):
        log.append(platform.family)
        return "it was off by 1" if platform.family in log.broken else None

    log = Log()
    monkeypatch.setattr(self_check, "find_fault", find_fault)
    return log


@pytest.mark.parametrize(
    ("architecture", "triton", "family", "checks"),
    [
        ("sm_90", "3.6.0", "fragment", []),
        ("sm_90", "3.8.0", "fragment", ["fragment"]),
        ("sm_86", "3.6.0", "fragment", ["fragment"]),
        ("sm_120", "3.6.0", "general", ["general"]),
        ("gfx950", "3.6.0", "general", ["general"]),
    ],
)
def test_untested_pairs_check_themselves(checked, architecture, triton, family, checks):
    platform = platforms.choose_platform(CUDA, CARDS[architecture], triton)
    assert (platform.family, checked) == (family, checks)
    assert platform.layout.name == ("fragment" if family == "fragment" else "portable")


@pytest.mark.parametrize(("broken", "family"), [(["fragment"], "general"), (["fragment", "general"], "cpu")])
def test_a_failed_check_steps_down_with_a_warning(checked, broken, family):
    checked.broken = broken
    with pytest.warns(
        fp4kit.SlowPathWarning, match="failed their check on A100 with Triton 3.9.0: it was off by 1"
    ):
        platform = platforms.choose_platform(CUDA, CARDS["sm_80"], "3.9.0")
    assert (platform.family, platform.layout.name) == (family, "portable")
    assert "off by 1" in platform.reason


def test_the_self_check_finds_faults_and_leaves_the_random_state_alone(monkeypatch):
    def fault_with(kernel):
        monkeypatch.setattr(cpu, "linear", kernel)
        return self_check.find_fault(platforms.Platform(torch.device("cpu"), "cpu", "under test"))

    state, right = torch.get_rng_state(), cpu.linear
    assert fault_with(right) is None
    assert "was off by" in fault_with(lambda x, *rest: right(x * 1.01, *rest))
    assert "was off by nan" in fault_with(lambda *args: None)
    assert fault_with(lambda *args: 1 / 0) == "ZeroDivisionError: division by zero"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("format", "reach", "dtype", "backend", "reason"),
    [
        ("mxfp4", Reach.BF16_AND_FP16, torch.float16, "fragment", "tuned"),
        ("mxfp4", Reach.BF16, torch.bfloat16, "fragment", "tuned"),
        ("mxfp4", Reach.BF16, torch.float16, "general", "2^24 apart"),
        ("mxfp4", Reach.NEITHER, torch.bfloat16, "general", "NaN or above 2^125"),
        ("nvfp4", Reach.NEITHER, torch.bfloat16, "general", "NaN or negative"),
        ("nvfp4", Reach.BF16_AND_FP16, torch.float32, "general", "float32"),
    ],
)
def test_what_the_fragment_family_hands_on(format, reach, dtype, backend, reason):
    pytest.importorskip("triton")
    platform = platforms.choose_platform(CUDA, CARDS["sm_90"], "3.6.0")
    plan = product.plan(platform, FORMATS[format], reach, 1, 4096, 4096, dtype)
    assert (plan.explanation.backend, plan.is_fallback) == (backend, backend == "general")
    assert reason in plan.explanation.reason
