"""Plans GEMMs whose epilogues do a decoder's gating, residual sum and RMS norm.

A caller asks `find` for the fusion that it wants, and runs the launches separately if there is none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core.activations import ActQuant
from fp4kit.core.packed import Packed
from fp4kit.dispatch import cuda_graphs, gemm, test_cases
from fp4kit.dispatch.backend import Backend, SelfTestCase
from fp4kit.dispatch.select import get_backend
from fp4kit.dispatch.self_test import RandomTensors, self_tested, status_of
from fp4kit.kernels.problem import Fusion, GemmProblem
from fp4kit.reference import decode, experts
from fp4kit.reference.decode import SQUARES_WIDTH, Residual, Rms


class Operands(NamedTuple):
    """A layer's part in a GEMM: the arguments of `linear` or `grouped_linear`, other than x and offsets."""

    w: Packed
    bias: Tensor | None
    activations: str | None
    input_scale: Tensor | None


# Takes x [M, K], the `Operands`, any offsets, and the `Rms` and `Residual` if the fusion needs them. Returns
# the output, or what `reference.decode.start_norm` does.
FusedGemm = Callable[[Tensor, Operands, Tensor | None, Rms | None, Residual | None], Any]


def find(x: Tensor, operands: Operands, fusion: Fusion) -> FusedGemm | None:
    """Returns the GEMM with this epilogue, if its kernel can take it. x's device must be the current one."""
    (w, bias, activations, input_scale), backend = operands, get_backend(x.device)
    if backend.gpu is None or (input_scale is not None and input_scale.dim()) or 0 in w.shape:
        return None
    count, n, k = (None, *w.shape)[-3:]
    act_quant = ActQuant(activations, w.rotation, input_scale is not None)
    dtypes = x.dtype, None if bias is None else bias.dtype
    fields = w.format, x.dtype, len(x), n, k, count, w.layout, w.exact_dtype, *dtypes, act_quant, None
    if (found := gemm.plan(backend, *fields)).fuse is None:
        return None
    fused = _self_tested(backend, found.fuse, fusion, w.shape)
    if fused and cuda_graphs.is_capturing(x.get_device()):
        cuda_graphs.record_capture(w, found.exact_dtype)
    return fused


@functools.lru_cache(maxsize=1 << 16)
def _self_tested(backend: Backend, fuse: Any, fusion: Fusion, shape: tuple[int, ...]) -> FusedGemm | None:
    if (run := fuse(fusion)) is None:
        return None
    case = SelfTestCase(functools.partial(_unfused, fusion), functools.partial(_test_inputs, backend))
    status = status_of(backend, "fused GEMM")
    return self_tested(status, functools.partial(_launch, run, fusion), case, shape=shape)


def _launch(
    run: Callable[..., None],
    fusion: Fusion,
    x: Tensor,
    operands: Operands,
    offsets: Tensor | None,
    rms: Rms | None,
    residual: Residual | None,
) -> Any:
    w, bias, _, input_scale = operands
    bias, m, n = None if bias is None else bias.contiguous(), len(x), w.shape[-2]
    result = out = x.new_empty((m, n // 2 if fusion.is_gated else n))
    if rms is None and residual is None:
        run(x, input_scale, w, bias, out, offsets)
        return out
    args: dict[str, Any] = (
        {} if rms is None else {"squares_ptr": rms.squares.data_ptr(), "epsilon": rms.epsilon}
    )
    if residual is not None:
        weighted, squares = torch.empty_like(out), x.new_empty((m, n // SQUARES_WIDTH), dtype=torch.float32)
        result = out, weighted, squares  # type: ignore[assignment]
        args |= {
            "residual.stream": residual.stream.data_ptr(),
            "residual.multiplier": residual.multiplier,
            "residual.norm_weight": residual.norm_weight.data_ptr(),
            "residual.weighted": weighted.data_ptr(),
            "residual.squares": squares.data_ptr(),
        }
    run(x, input_scale, w, bias, out, offsets, args)
    return result


def _unfused(
    fusion: Fusion,
    x: Tensor,
    operands: Operands,
    offsets: Tensor | None,
    rms: Rms | None,
    residual: Residual | None,
) -> Any:
    """Runs the plain GEMM, which has a self-test of its own, and then the epilogue in torch."""
    w, bias, activations, input_scale = operands
    if offsets is not None:
        y = gemm.grouped_linear(x, w, offsets, bias, activations, input_scale)
    elif rms is None:
        y = gemm.linear(x, w, bias, activations, input_scale, x.dtype if residual is None else torch.float32)
    else:
        y = decode.finish_norm(gemm.linear(x, w, None, None, None, torch.float32), rms)
        y = (y if bias is None else y + bias).to(x.dtype)
    if fusion.gating is not None:
        return experts.gate(y, fusion.gating)
    return y if residual is None else decode.start_norm(y, residual)


def _test_inputs(
    backend: Backend,
    random: RandomTensors,
    x: Tensor,
    operands: Operands,
    offsets: Tensor | None,
    rms: Rms | None,
    residual: Residual | None,
) -> tuple[Any, ...]:
    w, bias, activations, input_scale = operands
    act_quant = ActQuant(activations, w.rotation, input_scale is not None)
    problem = GemmProblem(w.format, x.dtype, len(x), w.shape[-2], w.shape[-1], act_quant=act_quant)
    x, input_scale, w, bias, _ = test_cases.gemm_inputs(
        backend, problem, random, x, input_scale, w, bias, None
    )
    offsets = None if offsets is None else test_cases.grouped_offsets(random, offsets, len(x))
    if rms is not None:
        rms = Rms(random.normal(rms.squares, 1, SQUARES_WIDTH).abs_(), rms.epsilon)
    if residual is not None:
        stream, norm_weight = map(random.normal, (residual.stream, residual.norm_weight))
        residual = Residual(stream, residual.multiplier, norm_weight)
    return x, Operands(w, bias, activations, input_scale), offsets, rms, residual
