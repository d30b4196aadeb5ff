"""The "fragment" backend: the Gluon GEMMs for Hopper, Ada and Ampere.

The kernels are imported when a plan is made. So if Gluon's API has changed or `cuda-bindings` is missing,
that counts as a failed self-test, and the general backend takes over.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp4kit.core.activations import NO_ACT_QUANT
from fp4kit.core.layouts import FRAGMENT, Layout
from fp4kit.core.packed import ExactDtype, Packed, exact_dtype_for, inexact_reason
from fp4kit.dispatch import test_cases, tuning
from fp4kit.dispatch.backend import Plan, quantizing_first, x_prefix
from fp4kit.dispatch.general import GeneralBackend
from fp4kit.dispatch.self_test import self_tested, status_of
from fp4kit.kernels import act_quant, gemm_w8a8
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.fragment.config import Config, GroupedTile, MmaConfig
from fp4kit.kernels.problem import DeviceInfo, Fusion, GemmProblem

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


def _as_w4a16(problem: GemmProblem) -> GemmProblem:
    """Returns the GEMM that the 16-bit tensor cores run once x has been converted."""
    return problem._replace(dtype=problem.operand_dtype, act_quant=NO_ACT_QUANT)


@dataclass(frozen=True, eq=False)
class FragmentBackend(GeneralBackend):
    name = "fragment"
    layout: Layout = FRAGMENT

    def unsupported_reason(self, problem: GemmProblem) -> str | None:
        if problem.layout is not FRAGMENT:
            # The kernels for FP8 and for aiter's layout take any scale.
            return super().unsupported_reason(problem)
        return inexact_reason(problem.format, problem.exact_dtype, problem.operand_dtype)

    def range_end(self, m: int) -> int:
        """Each M in the tuning file ends a range too, so that its config is used."""
        end = super().range_end(m)
        return min((each for each in tuning.tuned_sizes(self.gpu) if m <= each < end), default=end)

    def plan(self, problem: GemmProblem) -> Plan:
        if problem.format.is_fp8 and not heuristics.supports_w8a16_wgmma(problem, self.gpu):
            return self._plan_w8a16(problem)
        if problem.experts is not None:
            return self._plan_grouped(heuristics.choose_grouped_tile(problem, self.gpu), problem)
        tuned = tuning.tuned_config(_as_w4a16(problem), self.gpu) if problem.layout is FRAGMENT else None
        if (config := heuristics.choose_config(problem, self.gpu, tuned)) is None:
            return self.plan_upconvert(problem)
        plan = self.plan_with(config, problem)._replace(is_tuned=config == tuned)
        if problem.format.is_fp8 and heuristics.is_small_for_w8a16_wgmma(problem, self.gpu):
            return self._plan_w8a16(problem)._replace(fuse=plan.fuse)
        return plan

    def plan_fp8(self, problem: GemmProblem) -> Plan | None:
        if problem.format.is_fp8:
            if not gemm_w8a8.takes(problem, self.gpu):
                return None
            run = quantizing_first(gemm_w8a8.linear, problem := problem.as_w4a8(), act_quant)
            return Plan(
                self._explain(f"{x_prefix(problem)}W8A8 on cuBLAS's FP8 GEMM"), run, rounds_weight=True
            )
        if not heuristics.supports_fp8(problem, self.gpu) or not self._is_faster_in_fp8(problem):
            return None
        problem = problem.as_w4a8()
        if problem.experts is not None:
            tile = heuristics.grouped_fp8_tile(problem, self.gpu)
            return None if tile is None else self._plan_grouped(tile, problem)
        tuned = tuning.tuned_config(problem, self.gpu)
        config = tuned or heuristics.best_fp8_config(problem, self.gpu)
        return self.plan_with(config, problem)._replace(is_tuned=tuned is not None)

    def expand(self, w: Packed, dtype: torch.dtype) -> Tensor:
        if w.layout is not FRAGMENT or w.format.has_corrections or 0 in w.shape:
            return super().expand(w, dtype)
        with self.current():
            self._expand(w, out := torch.empty(w.shape, dtype=dtype, device=self.device))
        return out

    @functools.cached_property
    def _expand(self) -> Callable[[Packed, Tensor], None]:
        def launch(w: Packed, out: Tensor) -> None:
            from fp4kit.kernels.fragment.expand import expand

            expand(self.gpu, w, out)

        return self_tested(status_of(self, "expanding kernel"), launch, test_cases.EXPAND_CASE)

    def _w8a16_kernel(self, problem: GemmProblem) -> tuple[Any, object]:
        from fp4kit.kernels.fragment import gemm_w8a16

        tile = gemm_w8a16.choose_tile(problem, self.gpu)
        return (gemm_w8a16, tile) if tile else super()._w8a16_kernel(problem)

    def _is_faster_in_fp8(self, problem: GemmProblem) -> bool:
        """Compares the tuning file's times if it has both, and else the cost model's."""
        other = problem._replace(act_quant=problem.act_quant.without_auto())
        fp8, sixteen = (tuning.tuned_time(each, self.gpu) for each in (problem.as_w4a8(), _as_w4a16(other)))
        if fp8 is None or sixteen is None or problem.experts is not None:
            fp8, sixteen = heuristics.estimated_times(problem, self.gpu)
        return heuristics.is_faster_in_fp8(problem, fp8, sixteen)

    def plan_with(self, config: Config, problem: GemmProblem) -> Plan:
        """Returns the plan for a dense GEMM with this config."""
        plan = self._plan_around(make_launcher(config, problem, self.gpu), str(config), problem)
        return plan._replace(
            takes_any_rank=config.tile.quantizes_x or not problem.act_quant.changes_x,
            fuse=functools.partial(self._fuse, config, problem),
        )

    def _fuse(self, config: Config, problem: GemmProblem, fusion: Fusion) -> Callable[..., None] | None:
        fused = heuristics.fused_config(config, problem, fusion, self.gpu)
        return None if fused is None else self.plan_with(fused, problem).run

    def plan_upconvert(self, problem: GemmProblem) -> Plan:
        from fp4kit.kernels.fragment.gemm_upconvert import UpconvertLauncher

        explanation = self._explain(f"{x_prefix(problem)}FP8 tensor cores")
        return Plan(explanation, UpconvertLauncher(problem, self.gpu), exact_dtype=ExactDtype.FP8)

    def _plan_grouped(self, tile: GroupedTile, problem: GemmProblem) -> Plan:
        from fp4kit.kernels.fragment.gemm_grouped import grouped_launcher

        plan = self._plan_around(grouped_launcher(tile, problem, self.gpu), f"grouped {tile}", problem)
        fuse = functools.partial(self._fuse_grouped, tile, problem)
        return plan._replace(run_backward=self._grouped_backward(problem), fuse=fuse)

    def _fuse_grouped(
        self, tile: GroupedTile, problem: GemmProblem, fusion: Fusion
    ) -> Callable[..., None] | None:
        fused: Any = heuristics.fused_tile(tile, problem, fusion)
        return None if fused is None else self._plan_grouped(fused, problem).run

    def _plan_around(self, gemm: Launcher, kernel: str, problem: GemmProblem) -> Plan:
        """Returns the plan that runs this GEMM, after any launch that converts x for it."""
        from fp4kit.kernels.fragment.launch import ActQuantThenGemm

        exact_dtype = ExactDtype.UNKNOWN if problem.format.is_fp8 else exact_dtype_for(problem.operand_dtype)
        plan = Plan(self._explain(kernel), gemm, exact_dtype=exact_dtype, rounds_weight=gemm.tile.is_fp8)
        if gemm.tile.quantizes_x or not problem.act_quant.changes_x:
            return plan
        plan = plan.described(kernel=x_prefix(problem) + kernel)
        if problem.x_is_packed:
            return plan._replace(run=quantizing_first(gemm, problem, act_quant))
        return plan._replace(run=ActQuantThenGemm(gemm, problem, self.gpu))
