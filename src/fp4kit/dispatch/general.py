"""The "general" backend: portable Triton, for any GPU. The faster GPU backends build on it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

from fp4kit.dispatch import test_cases
from fp4kit.dispatch.backend import Backend, Plan, SelfTestCase, quantizing_first, x_prefix
from fp4kit.dispatch.cpu import CpuBackend
from fp4kit.dispatch.self_test import self_tested_functions
from fp4kit.kernels import act_quant, embedding, gemm_general, gemm_gradient, gemm_w8a16, quantize
from fp4kit.kernels.problem import DeviceInfo, GemmProblem


@dataclass(frozen=True, eq=False)
class GeneralBackend(Backend):
    name = "general"
    gpu: DeviceInfo

    @functools.cached_property
    def fallback(self) -> Backend:
        """This class for a subclass, and torch for this class. Both read the same weights in place."""
        kind = CpuBackend if type(self) is GeneralBackend else GeneralBackend
        return kind(**{field.name: getattr(self, field.name) for field in fields(self)})

    def unsupported_reason(self, problem: GemmProblem) -> str | None:
        if problem.format.block_size % gemm_w8a16.MIN_BLOCK_K:
            return f"the weight's blocks are not a multiple of {gemm_w8a16.MIN_BLOCK_K} wide"
        return None

    def plan(self, problem: GemmProblem) -> Plan:
        if problem.format.is_fp8:
            return self._plan_w8a16(problem)
        config, is_fallback = self._general_config(problem), self.device.type != "cpu"
        if problem.experts is not None:
            run = quantizing_first(functools.partial(gemm_general.grouped_linear, config), problem, act_quant)
            explanation = self._explain(f"{x_prefix(problem)}grouped {config}")
            return Plan(explanation, run, self._grouped_backward(problem), is_fallback)
        gemm = quantizing_first(functools.partial(gemm_general.linear, config), problem, act_quant)
        return Plan(self._explain(f"{x_prefix(problem)}{config}"), gemm, is_fallback=is_fallback)

    def _w8a16_kernel(self, problem: GemmProblem) -> tuple[Any, object]:
        """Returns the module of the kernel for an FP8 weight, and its config."""
        return gemm_w8a16, gemm_w8a16.choose_config(problem, self.gpu)

    def _plan_w8a16(self, problem: GemmProblem) -> Plan:
        (kernel, config), is_grouped = self._w8a16_kernel(problem), problem.experts is not None
        run = quantizing_first(functools.partial(kernel.linear, self.gpu, config), problem, act_quant)
        explanation = self._explain(f"{x_prefix(problem)}{'grouped ' * is_grouped}{config}")
        return Plan(explanation, run, self._grouped_backward(problem) if is_grouped else None)

    def test_cases(self, problem: GemmProblem, rounds_weight: bool) -> dict[str, SelfTestCase]:
        return test_cases.gemm_cases(self, problem, rounds_weight)

    def _general_config(self, problem: GemmProblem) -> gemm_general.GeneralConfig:
        return gemm_general.choose_config(problem.m // problem.num_matrices, problem.operand_dtype, self.gpu)

    def _grouped_backward(self, problem: GemmProblem) -> Any:
        config = gemm_gradient.choose_config(problem, self.gpu)
        return functools.partial(gemm_gradient.grouped_gradient, config)

    @functools.cached_property
    def _converters(self) -> Any:
        return SimpleNamespace(
            **self_tested_functions(self, quantize, test_cases.QUANTIZE_CASES),
            **self_tested_functions(self, act_quant, test_cases.ACT_QUANT_CASES),
            **self_tested_functions(self, embedding, test_cases.EMBEDDING_CASES),
        )
