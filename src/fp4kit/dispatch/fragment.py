"""The "fragment" backend: the Gluon GEMMs for Hopper, Ada and Ampere.

The kernels are imported when a plan is made. So if Gluon's API has changed or `cuda-bindings` is missing,
that counts as a failed self-test, and the general backend takes over.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fp4kit.core.layouts import FRAGMENT, Layout
from fp4kit.core.packed import ExactDtype, exact_dtype_for, inexact_reason
from fp4kit.dispatch import tuning
from fp4kit.dispatch.backend import Plan, quantizing_first, x_prefix
from fp4kit.dispatch.general import GeneralBackend
from fp4kit.kernels import act_quant
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.fragment.config import Config, MmaConfig
from fp4kit.kernels.problem import DeviceInfo, GemmProblem

if TYPE_CHECKING:
    from fp4kit.kernels.fragment.launch import Launcher

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90")


def make_launcher(config: Config, problem: GemmProblem, gpu: DeviceInfo) -> Launcher:
    """Returns the launcher of a dense GEMM alone, without any launch that quantises x."""
    from fp4kit.kernels.fragment.gemm_mma import MmaLauncher
    from fp4kit.kernels.fragment.gemm_wgmma import WgmmaLauncher

    if isinstance(config, MmaConfig):
        return MmaLauncher(config, problem, gpu)
    return WgmmaLauncher(config, problem, gpu)


@dataclass(frozen=True, eq=False)
class FragmentBackend(GeneralBackend):
    name = "fragment"
    layout: Layout = FRAGMENT

    def unsupported_reason(self, problem: GemmProblem) -> str | None:
        if problem.layout is not FRAGMENT:
            # The kernels for aiter's layout take any scale byte.
            return None
        return inexact_reason(problem.format, problem.exact_dtype, problem.operand_dtype)

    def plan(self, problem: GemmProblem) -> Plan:
        if problem.experts is not None:
            return self._plan_grouped(problem)
        tuned = tuning.tuned_config(problem, self.gpu) if problem.layout is FRAGMENT else None
        if (config := heuristics.choose_config(problem, self.gpu, tuned)) is None:
            return self.plan_fp8(problem)
        return self.plan_with(config, problem)._replace(is_tuned=config == tuned)

    def plan_with(self, config: Config, problem: GemmProblem) -> Plan:
        """Returns the plan for a dense GEMM on the 16-bit tensor cores, with this config."""
        from fp4kit.kernels.fragment.launch import ActQuantThenGemm

        gemm = make_launcher(config, problem, self.gpu)
        plan = Plan(self._explain(str(config)), gemm, exact_dtype=exact_dtype_for(problem.operand_dtype))
        if config.tile.quantizes_x or not problem.act_quant.changes_x:
            return plan._replace(takes_any_rank=True)
        plan = plan.described(kernel=f"{x_prefix(problem)}{config}")
        if problem.x_is_packed:
            return plan._replace(run=quantizing_first(gemm, problem, act_quant))
        return plan._replace(run=ActQuantThenGemm(gemm, problem, self.gpu))

    def plan_fp8(self, problem: GemmProblem) -> Plan:
        from fp4kit.kernels.fragment.gemm_fp8 import Fp8Launcher

        explanation = self._explain(f"{x_prefix(problem)}FP8 tensor cores")
        return Plan(explanation, Fp8Launcher(problem, self.gpu), exact_dtype=ExactDtype.FP8)

    def _plan_grouped(self, problem: GemmProblem) -> Plan:
        from fp4kit.kernels.fragment.gemm_grouped import grouped_launcher

        tile = heuristics.choose_grouped_tile(problem, self.gpu)
        return Plan(
            self._explain(f"grouped {tile}"),
            grouped_launcher(tile, problem, self.gpu),
            self._grouped_backward(problem),
            exact_dtype=exact_dtype_for(problem.operand_dtype),
        )
