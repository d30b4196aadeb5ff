"""A platform plugin under which vLLM's wheel for GPUs runs on a CPU, with the compiler that GPUs get."""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from tests.vllm import cpu_operators


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        cpu_operators.install()

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """The other runner needs Triton for CPUs."""
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        wanted = compilation.mode, compilation.backend
        # Only on x86 does vLLM insist on that Triton.
        with mock.patch.object(cls, "get_cpu_architecture", return_value=CpuArchEnum.OTHER):
            super().check_and_update_config(vllm_config)
        compilation.mode, compilation.backend = wanted
        compilation.compile_sizes = compilation.compile_sizes or []
        # That would call every sampling operator.
        vllm_config.kernel_config.enable_jit_warmup = False


def patch_vllm():
    """Runs as a general plugin, since these modules cannot be imported until the platform is known."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    cpu_operators.install()
    CpuCommunicator.all_gatherv = cpu_operators.all_gatherv
    CpuCommunicator.reduce_scatterv = cpu_operators.reduce_scatterv
    # The pass only tidies calls of operators that are missing here.
    FixFunctionalizationPass.__call__ = lambda self, graph: None
