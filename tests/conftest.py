"""The back ends that the conformance suite runs over, and dirty memory for every test."""

import gc
import importlib.util
import os
import uuid
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None

from fp4kit.core import environment
from fp4kit.core.layouts import FRAGMENT, PORTABLE
from fp4kit.dispatch import gemm, select, tuning
from fp4kit.kernels.problem import ActQuantConfig, DeviceInfo
from tests.kernels import cpus
from tests.kernels.compiler import GPUS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CPU = torch.device("cpu")
# With this variable set, the GPU's kernels check themselves, which shows up any false alarm.
IS_TESTED = not os.environ.get("FP4KIT_FORCE_SELF_TESTS")
if not IS_TESTED:
    select.TESTED_TRITON = "none"
ALLOCATORS = torch.empty, torch.Tensor.new_empty
BACKENDS = [
    "cpu",
    "interpreter-portable",
    "interpreter-fragment",
    "gpu-general",
    "gpu-fragment",
    "gpu-sm_120",
]
# The architectures with FP4 tensor cores. Their specs are in a module that needs Triton.
FP4_ARCHITECTURES = ("gfx950", "sm_100", "sm_120")
INTERPRETER = DeviceInfo("Triton's interpreter", "interpreter", 1, 0)


@dataclass
class Backend:
    name: str
    device: torch.device

    @property
    def is_interpreted(self):
        return self.name.startswith("interpreter")

    @property
    def dispatched_to(self):
        return select.get_backend(self.device).name


def pytest_configure():
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter takes a second for a small GEMM."""
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(each, str) and each.startswith("interpreter") for each in values):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # What the imports made lives to the end, so the collector need not walk it again and again.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def adjusted_interpreter():
    if INTERPRETING:
        from tests.kernels import interpreter

        interpreter.fuse_multiply_adds()
        interpreter.spare_idle_work()
        interpreter.remember_types()


def emulate_fp4_units(architecture, device, monkeypatch):
    """The scaled backend as that GPU would run it, less its converts, in the interpreter or on this GPU."""
    from fp4kit.dispatch.scaled import ScaledBackend
    from fp4kit.kernels import gemm_scaled
    from fp4kit.kernels.gemm_scaled import ARCH_SPECS
    from tests.kernels import stand_ins

    stand_ins.install(gemm_scaled, monkeypatch)
    units = ARCH_SPECS[architecture]
    # On Hopper, a pipelined dot with an operand in registers can race.
    tiles = {kind: tuple(replace(tile, stages=1) for tile in some) for kind, some in units.tiles.items()}
    monkeypatch.setitem(ARCH_SPECS, architecture, replace(units, fp4_cvt=None, options={}, tiles=tiles))
    info = replace(GPUS[architecture], name="emulated")
    monkeypatch.setitem(
        select._backends, device, ScaledBackend(device, "under test", info, IS_TESTED, layout=units.layout)
    )


def described(name, device, gpu, **fields):
    """The "general" or "fragment" backend of a GPU that need not be here."""
    pytest.importorskip("triton")
    from fp4kit.dispatch.fragment import FragmentBackend
    from fp4kit.dispatch.general import GeneralBackend

    return {"general": GeneralBackend, "fragment": FragmentBackend}[name](device, "under test", gpu, **fields)


def untested(name, monkeypatch):
    """A back end's device, on which no kernel has been checked yet."""
    device = use_backend(name, monkeypatch).device
    monkeypatch.setitem(select._backends, device, replace(select.get_backend(device), is_tested=False))
    return device


def with_changes(choose, **changes):
    return lambda *arguments, **options: replace(choose(*arguments, **options), **changes)


def use_backend(name, monkeypatch):
    if name == "cpu":
        return Backend(name, CPU)
    if name in cpus.BACKENDS:
        cpus.use(name, monkeypatch)
        return Backend(name, CPU)
    if name.startswith("interpreter"):
        if not INTERPRETING:
            pytest.skip("needs Triton with TRITON_INTERPRET=1")
        from fp4kit.kernels import gemm_general

        # Its time goes by the number of blocks and steps, whatever their size.
        monkeypatch.setattr(ActQuantConfig, "choose", with_changes(ActQuantConfig.choose, rows=32))
        larger = with_changes(gemm_general.choose_config, block_m=32, block_n=64, block_k=128)
        monkeypatch.setattr(gemm_general, "choose_config", larger)
        if (architecture := name.removeprefix("interpreter-")) in FP4_ARCHITECTURES:
            emulate_fp4_units(architecture, CPU, monkeypatch)
            return Backend(name, CPU)
        # A GPU keeps weights as fragments for the general backend too, when that is its fallback.
        layout = FRAGMENT if name == "interpreter-fragment" else PORTABLE
        monkeypatch.setitem(
            select._backends, CPU, described("general", CPU, INTERPRETER, is_tested=True, layout=layout)
        )
        return Backend(name, CPU)

    if not HAS_GPU or INTERPRETING:
        pytest.skip("needs a GPU")
    device = torch.device("cuda", torch.cuda.current_device())
    if (architecture := name.removeprefix("gpu-")) in FP4_ARCHITECTURES:
        emulate_fp4_units(architecture, device, monkeypatch)
    elif name == "gpu-general":
        general = described("general", device, DeviceInfo.of(device), is_tested=IS_TESTED)
        monkeypatch.setitem(select._backends, device, general)
    elif select.get_backend(device).name != "fragment":
        pytest.skip(select.get_backend(device).reason)
    return Backend(name, device)


def pytest_generate_tests(metafunc):
    """A module that tests GEMMs asks for each of the CPU's kernels too, by setting `MORE_BACKENDS`."""
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize(
            "backend", BACKENDS + getattr(metafunc.module, "MORE_BACKENDS", []), indirect=True
        )


@pytest.fixture
def backend(request, monkeypatch):
    dtype = request.node.callspec.params.get("dtype", torch.bfloat16)
    if request.param == "interpreter-fragment" and dtype != torch.bfloat16:
        pytest.skip("the interpreter is slow, and a layout does not depend on the dtype")
    if (
        request.param in cpus.KERNELS
        and cpus.KERNELS[request.param].isa.takes_bf16
        and dtype != torch.bfloat16
    ):
        pytest.skip("the unit takes bf16 alone")
    return use_backend(request.param, monkeypatch)


@pytest.fixture(
    params=[
        f"{where}-{architecture}" for where in ("interpreter", "gpu") for architecture in FP4_ARCHITECTURES
    ]
)
def fp4_units(request, monkeypatch):
    """Each architecture that has them."""
    return use_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "gpu-fragment"])
def device(request, monkeypatch):
    """Each real device, with the back end that it gets by itself."""
    return use_backend(request.param, monkeypatch).device


@pytest.fixture(params=["gpu-general", "gpu-fragment"])
def gpu(request, monkeypatch):
    return use_backend(request.param, monkeypatch).device


@pytest.fixture(params=["gpu-fragment"])
def fragment_gpu(request, monkeypatch):
    return use_backend(request.param, monkeypatch).device


@pytest.fixture(params=["mxfp4", "nvfp4"])
def format(request):
    return request.param


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """Fresh tensors start as all ones, which is NaN in every float type and as a scale byte."""

    def soiled(allocate):
        def allocate_dirty(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and not tensor.is_meta and not torch.compiler.is_compiling():
                tensor.untyped_storage().fill_(0xFF)
            return tensor

        return allocate_dirty

    # `monkeypatch` is undone after this fixture, so it would put a soiled allocator back for good.
    assert (torch.empty, torch.Tensor.new_empty) == ALLOCATORS, "patch them through `dirty_memory`"
    # `with torch.device(...)` notes once which functions it applies to, and must note the real ones.
    with CPU:
        torch.empty(0)
    torch.manual_seed(0)
    monkeypatch.setattr(environment, "_warned", set())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", soiled(torch.empty))
        patch.setattr(torch.Tensor, "new_empty", soiled(torch.Tensor.new_empty))
        yield patch


@pytest.fixture(autouse=True)
def no_failed_check():
    """A fixture's filter outranks the marks with which modules ignore slow paths."""
    warnings.filterwarnings("error", "fp4kit: the .* failed its self-test")


@pytest.fixture(autouse=True)
def shared_gpu():
    """Every worker would keep its largest test's memory, and together they would fill the GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 29:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """No test sees the user's tuning file, or another test's."""
    folder = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(folder))
    yield folder
    forget_tuning()


def forget_tuning():
    """As a new process would."""
    tuning.entries.cache_clear()
    tuning.tuned_sizes.cache_clear()
    gemm.plan.cache_clear()


@pytest.fixture
def clean_memory(dirty_memory):
    """For tests that trace or count what a call does."""
    dirty_memory.undo()


@pytest.fixture(scope="session")
def golden():
    """Loads a file of vectors that other libraries wrote."""
    if not os.environ.get("FP4KIT_GOLDEN_DIR"):
        pytest.skip("FP4KIT_GOLDEN_DIR is not set")
    from safetensors.torch import load_file

    root = Path(os.environ["FP4KIT_GOLDEN_DIR"])
    return lambda name, folder="formats/vectors": load_file(root / folder / f"{name}.safetensors")
