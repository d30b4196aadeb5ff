"""The "scaled" backend: `tl.dot_scaled`, on the FP4 tensor cores of MI355X and Blackwell."""

from __future__ import annotations

import functools

from fp4kit.core.packed import exact_dtype_for
from fp4kit.dispatch.backend import Plan, quantizing_first, x_prefix
from fp4kit.dispatch.general import GeneralBackend
from fp4kit.kernels import act_quant, gemm_scaled
from fp4kit.kernels.gemm_scaled import ARCH_SPECS, ScaledConfig
from fp4kit.kernels.problem import GemmFn, GemmProblem


class ScaledBackend(GeneralBackend):
    name = "scaled"

    def unsupported_reason(self, problem: GemmProblem) -> str | None:
        if problem.format.is_fp8:
            return super().unsupported_reason(problem)
        if problem.experts is not None:
            return "the kernel for FP4 tensor cores takes one matrix, and not a stack of experts"
        return gemm_scaled.unsupported_reason(problem, self.gpu)

    def plan(self, problem: GemmProblem) -> Plan:
        if problem.format.is_fp8:
            return self._plan_w8a16(problem)
        return self.plan_with(gemm_scaled.choose_config(problem, self.gpu), problem)

    def plan_with(self, config: ScaledConfig, problem: GemmProblem) -> Plan:
        spec = ARCH_SPECS[self.gpu.architecture]
        run: GemmFn = functools.partial(gemm_scaled.gemm, config, spec)
        if config.x_kind == "fused_quant":
            prefix = ""
        elif config.x_kind == "values":
            prefix, run = x_prefix(problem), quantizing_first(run, problem, act_quant)
        else:
            prefix = "repack x, then " if problem.x_is_packed else x_prefix(problem)
            run = functools.partial(gemm_scaled.quantize_then_gemm, config, spec, problem.act_quant)
        return Plan(
            self._explain(f"{prefix}{config}"), run, exact_dtype=exact_dtype_for(problem.operand_dtype)
        )
