"""These tests need vLLM, which `make test-vllm` installs. They use a GPU if there is one."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.conftest import HAS_GPU

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]

ENVIRONMENT = {
    "FP4KIT_VLLM_TEST_DEVICE": "cuda" if HAS_GPU else "cpu",
    # Nothing leaves this machine.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # The engine stays in the process that made it, so that its errors arrive as themselves.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Set to anything, this lets data-parallel ranks share one NUMA node.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "OMP_NUM_THREADS": "1",
    # These would compile kernels of their own for minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
CPU_PLUGINS = """
[vllm.platform_plugins]
cpu_for_tests = tests.vllm:cpu_platform_name
[vllm.general_plugins]
cpu_for_tests = tests.vllm.cpu_platform:patch_vllm
"""


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """The variables of every process that runs vLLM."""
    folder = tmp_path_factory.mktemp("vllm")
    if not HAS_GPU:
        (plugins := folder / "cpu_for_tests-0.dist-info").mkdir()
        (plugins / "METADATA").write_text("Name: cpu_for_tests\nVersion: 0\n")
        (plugins / "entry_points.txt").write_text(CPU_PLUGINS)
    paths = str(folder), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
    own = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "VLLM_CACHE_ROOT": str(folder / "cache")}
    return {**os.environ, **ENVIRONMENT, **own, "TRITON_INTERPRET": "0"}


def _call(name, *arguments, **options):
    try:
        return getattr(importlib.import_module("tests.vllm.engine"), name)(*arguments, **options)
    except ValueError as error:
        # vLLM wraps some in pydantic's errors, which cannot be pickled.
        raise ValueError(str(error)) from error


@pytest.fixture(scope="session")
def engine(environment):
    """Calls a function of `engine.py`, by its name, in a fresh process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.vllm.engine"])

    def call(name, *arguments, **options):
        with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, context) as pool:
            patch.syspath_prepend(environment["PYTHONPATH"].split(os.pathsep)[0])
            for variable, value in environment.items():
                patch.setenv(variable, value)
            return pool.submit(_call, name, *arguments, **options).result()

    return call
