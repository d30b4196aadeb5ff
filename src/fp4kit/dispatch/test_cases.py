"""The self-test cases of the GPU backends' converters and GEMMs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import Format
from fp4kit.core.packed import BAND_ROWS, Packed, as_matrices
from fp4kit.dispatch.backend import Backend, SelfTestCase, quantizing_first
from fp4kit.dispatch.self_test import SAMPLED_ROWS, RandomTensors, empty_like
from fp4kit.kernels.cpu import torch_tiles
from fp4kit.kernels.problem import GemmProblem
from fp4kit.reference.gemm import FP8_SUMMING_ERROR

Inputs = tuple[Any, ...]

# --- Converters

# A global scale that suits standard normal values.
GLOBAL_SCALE = 2.0**-8
# Under these rules, devices may choose different scales where two errors tie within rounding.
SEARCHING_RULES, SEARCH_TIES = ("search", "four_over_six"), 0.01


def _top(stack: Tensor) -> Tensor:
    """Returns the first band of rows. A weight may be huge, and the variant does not depend on its height."""
    return stack[:1, :BAND_ROWS]


def _top_band(packed: Packed) -> Packed:
    return packed.band(0, 0, min(as_matrices(packed.shape)[1], BAND_ROWS))


def _zero_band(packed: Packed) -> Packed:
    band = _top_band(packed).with_parts(lambda part: empty_like(part).zero_())
    if band.global_scale is not None:
        band.global_scale.fill_(GLOBAL_SCALE)
    return band


def _random_band(random: RandomTensors, packed: Packed) -> Packed:
    band = _zero_band(packed)
    values = random.normal(band.codes.new_empty(as_matrices(band.shape), dtype=torch.float32))
    torch_tiles.quantize(values, band, band.format.activation_rule)
    return band


def _random_scales(random: RandomTensors, scales: Tensor | None) -> Tensor | None:
    return random.normal(scales, GLOBAL_SCALE / 16, GLOBAL_SCALE)


def _amax_inputs(random: RandomTensors, x: Tensor, rotation: int | None) -> Inputs:
    return random.normal(_top(x)), rotation


def _quantize_inputs(random: RandomTensors, x: Tensor, out: Packed, rule: str) -> Inputs:
    return random.normal(_top(x)), _zero_band(out), rule


def _repack_inputs(random: RandomTensors, packed: Packed, out: Packed) -> Inputs:
    return _random_band(random, packed), _zero_band(out)


def _dequantize_inputs(random: RandomTensors, packed: Packed, out: Tensor, first_column: int) -> Inputs:
    return _random_band(random, packed), random.normal(_top(out)), first_column


def _fake_quantize_inputs(
    random: RandomTensors,
    x: Tensor,
    format: Format,
    rule: str,
    scales: Tensor | None,
    rotation: int | None,
    *outputs: Tensor,
) -> Inputs:
    scales = None if scales is None else _random_scales(random, _top(scales))
    return random.normal(_top(x)), format, rule, scales, rotation, *map(_top, outputs)


def _drop_clipped_inputs(
    random: RandomTensors, dy: Tensor, clipped: Tensor, rotation: int | None, out: Tensor
) -> Inputs:
    return random.normal(_top(dy)), random.integers(_top(clipped), 256), rotation, _top(out)


def _act_quant_inputs(random: RandomTensors, x: Tensor, act_quant: ActQuant, scale: Tensor | None) -> Inputs:
    return random.normal(x), act_quant, _random_scales(random, scale)


def _gather_inputs(random: RandomTensors, w: Packed, indices: Tensor, out: Tensor) -> Inputs:
    band = _top_band(w)
    return band, random.integers(indices, band.shape[0]), out


def _ties(first: object, second: object, rule: str, *rest: object) -> float:
    return SEARCH_TIES * (rule in SEARCHING_RULES)


QUANTIZE_CASES = {
    "matrix_amax": SelfTestCase(torch_tiles.matrix_amax, _amax_inputs),
    "quantize": SelfTestCase(torch_tiles.quantize, _quantize_inputs, outputs=(1,), ties=_ties),
    "repack": SelfTestCase(torch_tiles.repack, _repack_inputs, outputs=(1,)),
    "scale_ranges": SelfTestCase(torch_tiles.scale_ranges, lambda *args: (_random_band(*args),)),
    "dequantize": SelfTestCase(torch_tiles.dequantize, _dequantize_inputs, outputs=(1,)),
    "fake_quantize": SelfTestCase(
        torch_tiles.fake_quantize, _fake_quantize_inputs, outputs=(5, 6), ties=_ties
    ),
    "drop_clipped": SelfTestCase(torch_tiles.drop_clipped, _drop_clipped_inputs, outputs=(3,)),
}
EXPAND_CASE = SelfTestCase(
    lambda w, out: torch_tiles.dequantize(w, out[None], 0),
    lambda random, w, out: (_random_band(random, w), random.normal(out[:BAND_ROWS])),
    outputs=(1,),
)
ACT_QUANT_CASES = {
    "quantize_activations": SelfTestCase(torch_tiles.quantize_activations, _act_quant_inputs, sampled=(0, 2)),
}
EMBEDDING_CASES = {
    "gather_rows": SelfTestCase(torch_tiles.gather_rows, _gather_inputs, outputs=(2,), sampled=(1, 2)),
}


# --- GEMMs

# A weight whose RMS is outside this range would show nothing, or would take fp16 out of its range.
USABLE_RMS = 2.0**-12, 2.0**4


def _random_packed(backend: Backend, random: RandomTensors, packed: Packed, deviation: float = 1.0) -> Packed:
    format = packed.format
    values = random.normal(packed.codes.new_empty(packed.shape, dtype=torch.bfloat16), deviation)
    if format.is_fp8:
        codes, scales = torch_tiles.quantize_fp8(values).codes, random.normal(packed.scales, 2 * GLOBAL_SCALE)
        return dataclasses.replace(packed, codes=codes, scales=scales)
    made = backend.quantize(values, format, format.activation_rule, None, packed.rotation, packed.layout)
    return made if packed.row_exponents is None else backend.scan(made)


def _test_weight(backend: Backend, random: RandomTensors, w: Packed, depth: int) -> tuple[Packed, float]:
    """Returns the caller's weight if it is usable, and the size of x that makes `depth`-long sums about 1."""
    band = _top_band(w)
    torch_tiles.dequantize(band, values := w.codes.new_empty(as_matrices(band.shape), dtype=torch.float32), 0)
    lowest, highest = USABLE_RMS
    if not lowest <= (rms := float(values.square().mean().sqrt())) <= highest:
        w, rms = _random_packed(backend, random, w), 1.0
    return w, 1 / (rms * math.sqrt(depth))


def gemm_inputs(
    backend: Backend,
    problem: GemmProblem,
    random: RandomTensors,
    x: Any,
    scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor | None,
) -> Inputs:
    w, size = _test_weight(backend, random, w, problem.k)
    x = _random_packed(backend, random, x, size) if isinstance(x, Packed) else random.normal(x, size)
    # An input scale must suit x, whereas row scales only multiply the result.
    mean = size / 256 if problem.act_quant.has_input_scale else 1.0
    return x, random.normal(scales, mean / 16, mean), w, random.normal(bias), random.normal(out)


def _reference_gemm(x: Tensor, scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor) -> None:
    """Computes only the rows that `out` has, since an x that was packed is never sampled."""
    torch_tiles.linear(x[: len(out)], None if scales is None else scales[: len(out)], w, bias, out)


def _reference_fp8_gemm(x: Tensor, scales: Tensor, w: Packed, bias: Tensor | None, out: Tensor) -> None:
    n, rows = w.shape[0], x.double() * scales[:, None]
    for first in range(0, n, BAND_ROWS):
        band = torch_tiles.as_portable(w.band(0, first, stop := min(first + BAND_ROWS, n)))
        y = rows @ reference.round_weight_to_fp8(band.codes, band.scales, w.format, band.global_scale).T
        out[:, first:stop] = y if bias is None else y + bias[first:stop]


def grouped_offsets(random: RandomTensors, offsets: Tensor, rows: int) -> Tensor:
    """Gives the sampled rows to the first and last experts and a tail, so the reference reads only two."""
    rows, ends = min(rows, SAMPLED_ROWS), random.integers(offsets, 1)
    ends[:-1], ends[-1] = rows // 3, rows - rows // 8
    return ends


def _grouped_inputs(backend: Backend, problem: GemmProblem, random: RandomTensors, *arguments: Any) -> Inputs:
    *dense, offsets = arguments
    return *gemm_inputs(backend, problem, random, *dense), grouped_offsets(random, offsets, len(dense[-1]))


def _gradient_inputs(
    backend: Backend, random: RandomTensors, dy: Tensor, w: Packed, dx: Tensor, offsets: Tensor
) -> Inputs:
    w, size = _test_weight(backend, random, w, dy.shape[1])
    return random.normal(dy, size), w, random.normal(dx), grouped_offsets(random, offsets, len(dy))


def gemm_cases(backend: Backend, problem: GemmProblem, rounds_weight: bool) -> dict[str, SelfTestCase]:
    gemm: Callable[..., None] = (
        _reference_fp8_gemm if rounds_weight and not problem.format.is_fp8 else _reference_gemm
    )
    inputs: Callable[..., Inputs] = gemm_inputs
    if problem.experts is not None:
        gemm, inputs = functools.partial(torch_tiles.grouped_linear, gemm=gemm), _grouped_inputs
    forward = SelfTestCase(
        quantizing_first(gemm, problem, torch_tiles),
        functools.partial(inputs, backend, problem),
        outputs=(4,),
        sampled=(0, 1, 4),
        own_error=FP8_SUMMING_ERROR * rounds_weight,
    )
    backward = functools.partial(_gradient_inputs, backend)
    return {
        "run": forward,
        "run_backward": SelfTestCase(torch_tiles.grouped_gradient, backward, outputs=(2,), sampled=(0, 2)),
    }
