"""The residual format: NVFP4 plus an FP8 correction for each value, in 1.56 bytes, with 1/40 of the error."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.formats import NVFP4, RESIDUAL
from fp4kit.ops.linear import packed_linear
from fp4kit.ops.quantize import check_arguments
from fp4kit.tensor import PackedTensor, finish_unpickling

PICKLE_VERSION = 1


class ResidualTensor(PackedTensor):
    """A tensor [..., N, K] whose values are `(code + correction) * block scale * global scale`.

    Like an FP4Tensor, it supports `F.linear`, `detach`, `clone`, `to` and `copy_`.
    """

    _factory = "fp4kit.extras.quantize_residual"

    @classmethod
    def from_packed(
        cls,
        codes: Tensor,
        scales: Tensor,
        corrections: Tensor,
        *,
        global_scale: float | Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> ResidualTensor:
        """Wraps NVFP4's bytes as `FP4Tensor.from_packed` takes them, and E4M3 corrections [..., N, K]."""
        checks.float_dtype(dtype, "dtype")
        codes, scales, multiplier = checks.portable_parts(codes, scales, NVFP4, global_scale)
        corrections = checks.as_bytes(corrections, "corrections", torch.float8_e4m3fn)
        if list(corrections.shape) != (wanted := [*codes.shape[:-1], 2 * codes.shape[-1]]):
            raise ValueError(f"corrections must have shape {wanted}, got {list(corrections.shape)}")
        if corrections.device != codes.device:
            raise ValueError(f"codes are on {codes.device}, but corrections are on {corrections.device}")
        checks.finite_fp8(corrections, "corrections")
        return cls(dispatch.from_portable(codes, scales, RESIDUAL, multiplier, None, corrections), dtype)

    @property
    def corrections(self) -> Tensor:
        """The E4M3 corrections as uint8 [..., N, K], in units of the block's scale."""
        return self._packed.layout.corrections.untile(self._corrections, self._shape)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _unpickle, (PICKLE_VERSION, self._pickled_state())


def quantize_residual(x: Tensor, *, scale_rule: str = "search") -> ResidualTensor:
    """Quantises x [..., N, K] as `quantize` does to NVFP4, and keeps what each code misses in E4M3."""
    x, _, rule, _, _ = check_arguments(x, NVFP4.name, scale_rule, None, None)
    return ResidualTensor(dispatch.quantize(x, RESIDUAL, rule, None, None), x.dtype)


def residual_linear(
    x: Tensor, w: ResidualTensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Computes `x @ w.T + bias` like `linear`. On a GPU, one kernel adds the corrections and multiplies."""
    if not isinstance(w, ResidualTensor):
        raise TypeError(f"w must be a ResidualTensor from quantize_residual, got {type(w).__name__}")
    return packed_linear(x, w, bias, None, None, out_dtype)


def _unpickle(version: int, state: dict[str, Any]) -> ResidualTensor:
    """Rebuilds a pickled tensor. Pickles name this function and its module, so neither can change."""
    checks.pickle_version(version, PICKLE_VERSION, "ResidualTensor")
    parts = state["codes"], state["scales"], state["corrections"]
    tensor = ResidualTensor.from_packed(*parts, global_scale=state["global_scale"], dtype=state["dtype"])
    return finish_unpickling(tensor, state)


torch.serialization.add_safe_globals([_unpickle])
